"""The folder of `evaluate(out=)`: finished chunks, which are reused if their identity agrees.

    out/model-REQUEST-VERSION/                  one for each model, with its identity
        attack-REQUEST-VERSION/                 one for each attack of the user's, with its identity
        chunk-REQUEST.safetensors

An edit starts a new version beside the old one, so several models can share a folder.
"""

import os
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.plan import Task
from reit_audit.target import Target
from reit_support import ranks
from reit_support.files import (
    DamagedFileError,
    read_json,
    read_tensors,
    write_json,
    write_tensors,
)
from reit_support.identity import (
    Identity,
    Settled,
    code_identity,
    differences,
    model_identity,
    revisions,
)
from reit_support.progress import notice
from reit_support.seeds import digest
from reit_support.stopping import OutOfTime, has_passed

Tensors = dict[str, Tensor]
KIND, IDENTITY_FILE = "attack state", "witness.json"
PROBED_IMAGES = 4
OUR_CODE = ("reit_support", "reit_core", "reit_audit")
# What earlier releases stored as the code of a model that had no module of the user's.
_NO_CODE = digest(digest([]), [])


def _model_folder(out: Path, target: Target, sample: Tensor, ball: Ball) -> Path:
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
        identity |= model_identity(model, x[:PROBED_IMAGES], role)
    named = {f"the {role}'s code and attributes": model for role, model in models.items()}
    identity |= code_identity(named, OUR_CODE, x)
    if any(out.glob("*/chunk-*")) and not any(out.glob("model-*")):
        notice(f"Attacking again: the chunks in {out} do not say which code made them.")
    return _version(out, f"model-{digest(list(models), x, ball.eps, ball.norm)}", identity)


def definition(attack: Attack, settings: Mapping[str, Any]) -> tuple[Any, ...]:
    """What a user has given of an attack."""
    return attack.search, attack.images, attack.perform, sorted(settings.items())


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


@dataclass
class Chunks:
    """Stores each piece of work in `folder`, or gives the stored one. Without one, it computes."""

    folder: Path | None = None
    deadline: float | None = None  # a value of time.time()
    is_settled: bool = False  # whether a study has already decided on the user's code
    _places: dict[str, str] = field(default_factory=dict)
    # The files with images, of the block in hand.
    _singles: list[Path] = field(default_factory=list)
    _turns: list[Path] = field(default_factory=list)

    def place_of(self, task: Task, name: str) -> str:
        """The subfolder of an attack. Only a user's has one, for the version that it now is."""
        attack, self._places[name] = task.catalog[name], ""
        if attack.is_own and self.folder is not None and not self.is_settled:
            given = definition(attack, task.settings[name])
            identity = code_identity({f"the code and values of {attack.label}": given}, ())
            version = _version(self.folder, f"attack-{digest(attack.label)}", identity)
            self._places[name] = version.name
        return self._places[name]

    def single(
        self, name: str, request: str, compute: Callable[[], Tensors], keep: bool
    ) -> Tensors:
        """The attacked "images" are stored only with `keep`."""
        if self.folder is None:
            return compute()
        self._singles.append(self.folder / self._places[name] / f"chunk-{request}.safetensors")
        return self._stored(self._singles[-1], compute, keep)

    def turn(self, request: str, compute: Callable[[], Tensors]) -> Tensors:
        if self.folder is None:
            return compute()
        self._turns.append(self.folder / f"chunk-{request}.safetensors")
        return self._stored(self._turns[-1], compute, keep=True)

    def block(self, request: str, compute: Callable[[], dict[str, Tensors]]) -> dict[str, Tensors]:
        """The outcomes of a worst case and its rivals, which replace their copies of the images."""
        if self.folder is None:
            return compute()
        path = self.folder / f"chunk-{request}.safetensors"
        done: dict[str, Tensors] = {}
        for key, tensor in _read(path)[0].items():
            name, _, part = key.rpartition("/")
            done.setdefault(name, {})[part] = tensor
        if done:
            return done
        self._singles, self._turns = [], []
        done = compute()
        flat = {f"{name}/{part}": t for name, each in done.items() for part, t in each.items()}
        seconds = sum(_read(turn)[1].get("seconds", 0) for turn in self._turns)
        write_tensors(path, KIND, flat, {"seconds": seconds})
        for turn in self._turns:
            turn.unlink(missing_ok=True)
        for single in self._singles:
            tensors, content = _read(single)
            write_tensors(single, KIND, _without_images(tensors), content)
        return done

    def _stored(self, path: Path, compute: Callable[[], Tensors], keep: bool) -> Tensors:
        if tensors := _read(path)[0]:
            if "images" in tensors or not keep:
                return tensors
            if tensors["distance"].any():  # clean images cost nothing
                notice("Attacking a chunk again, because its images are needed and were not kept.")
        start = time.monotonic()
        tensors = compute()
        seconds = (time.monotonic() - start) / ranks.world_size()  # ranks work side by side
        write_tensors(
            path, KIND, tensors if keep else _without_images(tensors), {"seconds": seconds}
        )
        if has_passed(self.deadline):
            raise OutOfTime
        return tensors


def chunks_in(
    out: str | os.PathLike[str] | None,
    target: Target,
    sample: Tensor,
    ball: Ball,
    deadline: float | None,
) -> Chunks:
    if out is None:
        return Chunks()
    if isinstance(out, Settled):
        return Chunks(Path(out), deadline, is_settled=True)
    return Chunks(_model_folder(Path(out).expanduser(), target, sample, ball), deadline)


def _read(path: Path) -> tuple[Tensors, dict[str, Any]]:
    try:
        return read_tensors(path, KIND)
    except DamagedFileError as error:
        notice(f"{error} Computing that part again.")
    except FileNotFoundError:
        pass
    return {}, {}


def _without_images(tensors: Tensors) -> Tensors:
    return {key: value for key, value in tensors.items() if key != "images"}
