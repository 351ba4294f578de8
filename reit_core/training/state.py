"""What a training run needs to go on: weights, optimisers, the best epoch and the history."""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.entangle import token_mode, weights_of
from reit_core.training.muon import Muon
from reit_core.training.settings import TrainSettings
from reit_support import ranks
from reit_support.files import DamagedFileError, read_tensors, write_tensors
from reit_support.identity import Identity, differences, probe, start_identity
from reit_support.progress import notice
from reit_support.seeds import digest, seeded

STATE, PREVIOUS_STATE = "state.safetensors", "state.previous.safetensors"
# On a mounted Google Drive, every replaced state may stay in the Trash and use up the quota.
BYTES_AN_HOUR = 500_000_000
COPIES = 5  # of the weights in a state: the present, the best and the first, and two of Adam's
# Digests of a start, and of the unsaved weights that an error left in its model in this process.
_LEFT_BY_AN_ERROR: set[tuple[str, str]] = set()


def build_optimizers(model: nn.Module, s: TrainSettings) -> list[torch.optim.Optimizer]:
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    common: dict[str, Any] = {"lr": s.lr, "weight_decay": s.weight_decay}
    if s.optimizer == "sgd":
        return [torch.optim.SGD(named.values(), momentum=s.momentum, **common)]
    if s.optimizer == "adamw":
        return [torch.optim.AdamW(named.values(), **common)]
    # Muon is made for the matrices inside the blocks. AdamW takes the rest, at the same rate.
    in_block = re.compile(r"blocks.*weight|layers?\..*weight")
    hidden = {name: p for name, p in named.items() if p.ndim == 2 and in_block.search(name)}
    if any("blocks" in name for name in hidden):  # between Swin's blocks lie its merging layers
        hidden = {name: p for name, p in hidden.items() if "blocks" in name}
    if not hidden:
        raise ValueError("optimizer=muon needs `blocks` or `layers` in the model. Use adamw.")
    muon = Muon(list(hidden.values()), **common)
    rest = [p for name, p in named.items() if name not in hidden]  # none, with adapters alone
    return [muon, torch.optim.AdamW(rest, **common)] if rest else [muon]


def start_probe(model: nn.Module, images: Tensor, eps: float) -> Identity:
    """The probe of an untrained model, on two images and a random corner of their ε-balls."""
    x = images[:2]
    with seeded("witness"):
        corners = (x + eps * torch.randn_like(x).sign()).clamp(0, 1)
    with token_mode(model, "single"):  # without the search, whose signs rounding could flip
        logits, gradient = probe(model, torch.cat([x, corners]))
    # A GPU draws other random numbers than a CPU, so their parts are named apart.
    return {
        f"the model's first logits on {x.device.type}": logits,
        f"the model's first input gradient on {x.device.type}": gradient,
    }


class RunState:
    """No generator is saved, because every step derives its seeds from its number."""

    def __init__(self, model: nn.Module, settings: TrainSettings, identity: dict[str, Any]):
        self.model = model
        self.identity = identity  # the settings, the seed and the data, which no `keep` overrules
        self.optimizers = build_optimizers(model, settings)
        self.start = digest(weights_of(model))
        self.witness: Identity = {}  # what decides the run beside its settings
        self.start_weights: dict[str, Tensor] = {}  # on which the witness is taken
        self.step = 0
        self.seconds = 0.0
        self.epoch_loss = 0.0  # summed over the steps of the current epoch
        self.history: list[dict[str, float]] = []
        self.best_epoch = 0
        self.best_weights: dict[str, Tensor] = {}

    _PLAIN = ("identity", "start", "step", "seconds", "epoch_loss", "history", "best_epoch")

    def usual_pause(self) -> float:
        """The seconds between two saves, from a minute to an hour."""
        size = COPIES * sum(weight.nbytes for weight in weights_of(self.model).values())
        return min(max(3600 * size / BYTES_AN_HOUR, 60), 3600)

    def save(self, folder: Path) -> None:
        tensors = {f"model/{key}": value for key, value in weights_of(self.model).items()}
        if not all(value.isfinite().all() for value in tensors.values()):
            raise FloatingPointError(f"The weights are not finite at step {self.step}. Lower lr.")
        tensors |= {f"best/{key}": value for key, value in self.best_weights.items()}
        tensors |= {f"start/{key}": value for key, value in self.start_weights.items()}
        for number, optimizer in enumerate(self.optimizers):
            for index, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{index}/{k}": v for k, v in slots.items()}
        content = {name: getattr(self, name) for name in self._PLAIN} | {"witness": self.witness}
        backup = folder / PREVIOUS_STATE
        write_tensors(folder / STATE, "training state", tensors, content, backup=backup)

    def restore(
        self, folder: Path, take_witness: Callable[[], Identity] | None, keep: bool
    ) -> None:
        """Go on from the newest whole state in `folder`, if there is one.

        There is no witness to take if a study has decided that the state belongs to this run.
        """
        self.start_weights = {k: v.cpu().clone() for k, v in weights_of(self.model).items()}
        saved = _newest_state(folder)
        if saved is None:
            self.witness = take_witness() if take_witness else {}
            return
        tensors, content = saved
        began = TrainSettings().recipe() | content["identity"]  # a newer setting had its default
        began.setdefault("micro_batch", self.identity.get("micro_batch"))
        if changed := [k for k, v in self.identity.items() if began.get(k) != v]:
            raise ValueError(
                f"{folder} holds a run that differs in {', '.join(changed)}. "
                "Choose another folder, or delete that one."
            )
        ours, theirs = self.start_weights, _under("start/", tensors)
        if take_witness is None:
            self.start_weights, self.witness = theirs or ours, content.get("witness", {})
            self._load(tensors, content)
            return
        self.model.load_state_dict(theirs or ours)
        try:
            self.witness = take_witness()
        finally:
            self.model.load_state_dict(ours)
        # Older releases stored only digests of the data, or no code for a model of library modules.
        stored = content.get("witness") or content.get("digests", {})
        changed = differences({k: v for k, v in stored.items() if v != digest([])}, self.witness)
        if not self._belongs_to_the_run(tensors, content["start"]):
            changed.append("the starting weights (seed torch before you build the model)")
        if changed and not keep:
            raise ValueError(
                f"{folder} holds a run that differs in {', '.join(changed)}. Choose another "
                "folder, or pass keep=True to go on with that run all the same."
            )
        self.start_weights = theirs or ours
        self._load(tensors, content)
        if changed or self.witness.keys() - stored.keys():  # a finished run saves no more
            ranks.on_first_rank(lambda: self.save(folder))

    def note_an_error(self) -> None:
        """The same call may resume with the model as the error has left it."""
        with suppress(RuntimeError):  # after some errors a GPU cannot be read
            _LEFT_BY_AN_ERROR.add((self.start, digest(weights_of(self.model))))

    def _belongs_to_the_run(self, tensors: dict[str, Tensor], start: str) -> bool:
        """Whether the model is at the run's start, or where the run left it."""
        if start == self.start or (start, self.start) in _LEFT_BY_AN_ERROR:
            return True
        ours = start_identity(self.start_weights)
        stages = (_under(prefix, tensors) for prefix in ("start/", "model/", "best/"))
        return any(each and not differences(start_identity(each), ours) for each in stages)

    def _load(self, tensors: dict[str, Tensor], content: dict[str, Any]) -> None:
        vars(self).update({name: content[name] for name in self._PLAIN})
        self.model.load_state_dict(_under("model/", tensors))
        self.best_weights = _under("best/", tensors)
        for number, optimizer in enumerate(self.optimizers):
            slots: dict[int, dict[str, Tensor]] = {}
            for key, value in _under(f"optimizer{number}/", tensors).items():
                index, name = key.split("/")
                slots.setdefault(int(index), {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})


def _newest_state(folder: Path) -> tuple[dict[str, Tensor], dict[str, Any]] | None:
    for path in (folder / STATE, folder / PREVIOUS_STATE):
        try:
            return read_tensors(path, "training state")
        except FileNotFoundError:
            continue
        except DamagedFileError as error:
            notice(f"{error} Going back to the state before it.")
            path.unlink(missing_ok=True)  # or the next save would make it the backup
    return None


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): v for key, v in tensors.items() if key.startswith(prefix)}
