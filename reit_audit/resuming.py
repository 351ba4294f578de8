"""The folder of `evaluate(out=)`: finished chunks, which are reused if their identity agrees.

    out/model-REQUEST-VERSION/                  one for each model, with its identity
        attack-REQUEST-VERSION/                 one for each attack of the user's, with its identity
        chunk-REQUEST.safetensors

An edit starts a new version beside the old one, so several models can share a folder.
"""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.target import Target, like_weights
from reit_support import ranks
from reit_support.files import (
    DamagedFileError,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from reit_support.identity import Identity, code_identity, differences, probe, revisions
from reit_support.progress import notice
from reit_support.seeds import digest
from reit_support.stopping import OutOfTime, has_passed

Tensors = dict[str, Tensor]
KIND, IDENTITY_FILE = "attack state", "witness.json"
PROBED_IMAGES = 4
OUR_CODE = ("reit_support", "reit_core", "reit_audit")
# What earlier releases stored as the code of a model that had no module of the user's.
_NO_CODE = digest(digest([]), [])


def model_folder(out: Path, target: Target, sample: Tensor, ball: Ball) -> Path:
    """The folder for this model, its stand-in and its surrogates, as they are now."""
    models: dict[str, nn.Module] = {"model": target.model}
    if target.stand_in is not None:
        models["stand-in"] = target.stand_in
    for number, surrogate in enumerate(target.surrogates, 1):
        models[f"surrogate {number}"] = surrogate.get_submodule("model")
    x = target.padded(sample[:PROBED_IMAGES])
    identity = revisions("layer", "attack")
    for role, model in models.items():
        identity[f"the {role}'s weights"] = digest([*model.parameters(), *model.buffers()])
        identity |= probed(model, x[:PROBED_IMAGES], role)
    named = {f"the {role}'s code and attributes": model for role, model in models.items()}
    identity |= code_identity(named, OUR_CODE)
    if any(out.glob("*/chunk-*")) and not any(out.glob("model-*")):
        notice(f"Attacking again: the chunks in {out} do not say which code made them.")
    return _version(out, f"model-{digest(list(models), x, ball.eps, ball.norm)}", identity)


def probed(model: nn.Module, images: Tensor, role: str) -> Identity:
    logits, gradient = probe(model, like_weights(model, images))
    return {f"the {role}'s logits": logits, f"the {role}'s input gradient": gradient}


def definition(attack: Attack, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    """What a user has given of an attack."""
    return attack.search, attack.images, attack.perform, sorted(settings.items())


def own_attack_folder(folder: Path, attack: Attack, settings: Mapping[str, Any]) -> Path:
    """The folder for a user's attack, as it is now."""
    named = {f"the code and values of {attack.label}": definition(attack, settings)}
    return _version(folder, f"attack-{digest(attack.label)}", code_identity(named, ()))


def _version(parent: Path, request: str, identity: Identity) -> Path:
    """The stored version whose identity agrees, or else a new one, with a line that says why."""

    def find() -> Path:
        folder, changes = parent / f"{request}-{digest(identity)}", []
        for path in sorted(parent.glob(f"{request}-*/{IDENTITY_FILE}")):
            try:
                known = {k: v for k, v in read_json(path, KIND).items() if v != _NO_CODE}
            except DamagedFileError as error:
                notice(f"{error} It is written again.")
                continue
            changes.append(differences(known, identity))
            if not changes[-1]:
                if identity.keys() - known.keys():  # an older release's, which gains the new parts
                    write_json(path, KIND, identity | known)
                return path.parent
        if changes:
            fewest = min(changes, key=len)
            notice(f"Attacking again, because of a change in {', '.join(fewest)}.")
        write_json(folder / IDENTITY_FILE, KIND, identity)
        return folder

    return ranks.on_first_rank(find)


def stored_chunk(
    path: Path, compute: Callable[[], Tensors], keep: bool, deadline: float | None
) -> Tensors:
    """The chunk in `path`, or else a new one, which is stored there.

    The attacked "images" are stored only with `keep`.
    """
    try:
        tensors, _ = read_tensors(path, KIND)
    except FileNotFoundError:
        pass
    except DamagedFileError as error:
        notice(f"{error} Computing that part again.")
    else:
        if "images" in tensors or not keep:
            return tensors
        notice("Attacking a chunk again, because its images are needed and were not kept.")
    start = time.monotonic()
    tensors = compute()
    to_store = {key: value for key, value in tensors.items() if keep or key != "images"}
    seconds = (time.monotonic() - start) / ranks.world_size()  # ranks work side by side
    write_tensors(path, KIND, to_store, {"seconds": seconds})
    if has_passed(deadline):
        raise OutOfTime
    return tensors
