"""What a training run needs to go on: weights, optimisers, the best epoch and the history."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.runtime.files import DamagedFileError, read_tensors, write_tensors
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import digest
from reit_core.runtime.witness import Witness, differences, weights_witness
from reit_core.training.muon import Muon
from reit_core.training.settings import TrainSettings

STATE, PREVIOUS_STATE = "state.safetensors", "state.previous.safetensors"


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


class RunState:
    """No generator is saved, because every step derives its seeds from its number."""

    def __init__(self, model: nn.Module, settings: TrainSettings, identity: dict[str, Any]):
        self.model, self.identity = model, identity
        self.optimizers = build_optimizers(model, settings)
        self.start = digest(model.state_dict())
        self.take_witness: Callable[[], Witness] = dict
        self.witness: Witness = {}
        self.start_weights: dict[str, Tensor] = {}  # on which the witness is taken
        self.step = 0
        self.seconds = 0.0
        self.epoch_loss = 0.0  # summed over the steps of the current epoch
        self.history: list[dict[str, float]] = []
        self.best_epoch = 0
        self.best_weights: dict[str, Tensor] = {}

    _PLAIN = ("identity", "start", "step", "seconds", "epoch_loss", "history", "best_epoch")

    def save(self, folder: Path) -> None:
        tensors = {f"model/{key}": value for key, value in self.model.state_dict().items()}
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

    def restore(self, folder: Path, keep: bool = False) -> None:
        """Go on from the newest whole state in `folder`, if there is one."""
        self.start_weights = {k: v.cpu().clone() for k, v in self.model.state_dict().items()}
        saved = _newest_state(folder)
        if saved is None:
            self.witness = self.take_witness()
            return
        tensors, content = saved
        if changed := [k for k, v in self.identity.items() if content["identity"].get(k) != v]:
            raise ValueError(
                f"{folder} holds a run that differs in {', '.join(changed)}. "
                "Choose another folder, or delete that one."
            )
        # An unseeded script starts from other weights each time, and must resume too.
        ours, theirs = self.start_weights, _under("start/", tensors)
        self.model.load_state_dict(theirs or ours)
        try:
            self.witness = self.take_witness()
        finally:
            self.model.load_state_dict(ours)
        # A state without a witness has at most the digests of its data.
        stored = content.get("witness") or content.get("digests", {})
        if (changed := differences(stored, self.witness)) and not keep:
            raise ValueError(
                f"{folder} holds a run that differs in {', '.join(changed)}. Choose another "
                "folder, or pass keep=True if that cannot change the result."
            )
        rounded = not differences(weights_witness(theirs), weights_witness(ours))
        if content["start"] != self.start and not rounded:
            notice(f"{folder} began from other weights than this model's, and replaces them.")
        self.start_weights = theirs or ours
        self._load(tensors, content)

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
