"""The folder of `evaluate(out=)`: finished chunks, which are reused only if a witness agrees.

    out/model-REQUEST-VERSION/                  one for each model, with its witness
        attack-REQUEST-VERSION/                 one for each attack of the user's, with its witness
        chunk-REQUEST.safetensors

An edit starts a new version beside the old one, so several models can share a folder.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import Attack
from reit_audit.target import Target
from reit_audit.witnesses import WITNESS_IMAGES, attack_witness, code_digest, model_witness
from reit_core.runtime import ranks
from reit_core.runtime.deadline import stop_if_out_of_time
from reit_core.runtime.files import (
    DamagedFileError,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import digest, seeded
from reit_core.runtime.witness import Witness, differences, revisions, sketch

Tensors = dict[str, Tensor]
KIND, WITNESS_FILE = "attack state", "witness.json"
REPLAYED_IMAGES = 8  # attacked images that each chunk keeps, to show them to the model again


def model_folder(out: Path, target: Target, sample: Tensor, ball: Ball) -> Path:
    """The folder for this model, its stand-in and its surrogates, as they behave now."""
    models: dict[str, nn.Module] = {"model": target.model}
    if target.stand_in is not None:
        models["stand-in"] = target.stand_in
    for number, surrogate in enumerate(target.surrogates, 1):
        models[f"surrogate {number}"] = surrogate.get_submodule("model")
    x = target.padded(sample[:WITNESS_IMAGES])
    witness = revisions("layer", "attack")
    for role, model in models.items():
        witness[f"the {role}'s weights"] = digest([*model.parameters(), *model.buffers()])
        witness[f"the {role}'s code and attributes"] = code_digest(model)
        witness |= model_witness(model, x, ball.per_pixel(x), role)
    if any(out.glob("*/chunk-*")) and not any(out.glob("model-*")):
        notice(f"Attacking again: the chunks in {out} were stored without a witness.")
    return _version(out, f"model-{digest(list(models), x, ball.eps, ball.norm)}", witness)


def attack_folder(
    folder: Path, attack: Attack, settings: Mapping[str, Any], target: Target, x: Tensor, ball: Ball
) -> Path:
    """The folder for a user's attack, as it behaves now."""
    witness = attack_witness(attack, settings, target, x, ball.eps, ball.norm)
    return _version(folder, f"attack-{digest(attack.label, ball.eps, ball.norm)}", witness)


def _version(parent: Path, request: str, witness: Witness) -> Path:
    """The stored version whose witness agrees, or else a new one, with a line that says why."""

    def find() -> Path:
        changes = []
        for path in sorted(parent.glob(f"{request}-*/{WITNESS_FILE}")):
            try:
                changes.append(differences(read_json(path, KIND), witness))
            except DamagedFileError as error:
                notice(f"{error} Its witness is computed again.")
                continue
            if not changes[-1]:
                return path.parent
        if changes:
            notice(f"Attacking again, because of a change in {min(changes, key=len)[0]}.")
        folder = parent / f"{request}-{digest(witness)}"
        write_json(folder / WITNESS_FILE, KIND, witness)
        return folder

    return ranks.on_first_rank(find)


def stored(path: Path, compute: Callable[[], Tensors], target: Target, keep: bool) -> Tensors:
    """The chunk in `path` if it can be trusted. Otherwise compute it, and store it there.

    The attacked "images" are stored whole only with `keep`.
    """
    try:
        tensors, witness = read_tensors(path, KIND)
    except FileNotFoundError:
        pass
    except DamagedFileError as error:
        notice(f"{error} Computing that part again.")
    else:
        if keep and "images" not in tensors:
            notice("Attacking a chunk again, because its images are needed and were not kept.")
        elif changed := differences(witness, _replayed(target, tensors.pop("replayed", None))):
            notice(f"Attacking a chunk again, because of a change in {changed[0]}.")
        else:
            return tensors
    tensors = compute()
    to_store = {key: value for key, value in tensors.items() if keep or key != "images"}
    if "images" in tensors:
        to_store["replayed"] = tensors["images"][:REPLAYED_IMAGES]
    write_tensors(path, KIND, to_store, _replayed(target, to_store.get("replayed")))
    stop_if_out_of_time()
    return tensors


@torch.no_grad()
def _replayed(target: Target, images: Tensor | None) -> Witness:
    """This sees an edit that only attacked images reach, such as a detector's threshold."""
    if images is None:
        return {}
    with seeded("witness", model=target.model):
        return {"the model's logits on attacked images": sketch(target(images.to(target.device)))}
