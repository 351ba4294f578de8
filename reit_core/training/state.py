"""What a training run needs to go on: weights, optimisers, the best epoch and the history."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.runtime.files import DamagedFileError, read_tensors, write_tensors
from reit_core.runtime.fingerprints import changed_code
from reit_core.runtime.progress import notice
from reit_core.runtime.seeds import digest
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
    """Generators are absent: every step derives its seeds from its number."""

    def __init__(self, model: nn.Module, settings: TrainSettings, identity: dict[str, Any]):
        self.model, self.identity = model, identity
        self.optimizers = build_optimizers(model, settings)
        self.start = digest(model.state_dict())
        # Of the model's code, ours and all the data. The first release's states have none.
        self.digests: dict[str, str] = {}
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
        for number, optimizer in enumerate(self.optimizers):
            for index, slots in optimizer.state_dict()["state"].items():
                tensors |= {f"optimizer{number}/{index}/{k}": v for k, v in slots.items()}
        content = {name: getattr(self, name) for name in self._PLAIN} | {"digests": self.digests}
        backup = folder / PREVIOUS_STATE
        write_tensors(folder / STATE, "training state", tensors, content, backup=backup)

    def restore(self, folder: Path, keep: bool = False) -> None:
        """Go on from the newest whole state in `folder`, if there is one."""
        for path in (folder / STATE, folder / PREVIOUS_STATE):
            try:
                tensors, content = read_tensors(path, "training state")
            except FileNotFoundError:
                continue
            except DamagedFileError as error:
                notice(f"{error} Going back to the state before it.")
                path.unlink(missing_ok=True)  # or the next save would make it the backup
                continue
            if changed := [k for k, v in self.identity.items() if content["identity"].get(k) != v]:
                raise ValueError(
                    f"{folder} holds a run that differs in {', '.join(changed)}. "
                    "Choose another folder, or delete that one."
                )
            stale = changed_code(content.get("digests") or self.digests, self.digests)
            if stale and not keep:
                raise ValueError(
                    f"{folder} holds a run that differs in {', '.join(stale)}. Choose another "
                    "folder, or pass keep=True if that cannot change the result."
                )
            if content["start"] != self.start:  # no error: an unseeded script must resume too
                notice(f"{folder} began from other weights than this model's, and replaces them.")
            self._load(tensors, content)
            return

    def _load(self, tensors: dict[str, Tensor], content: dict[str, Any]) -> None:
        def under(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

        vars(self).update({name: content[name] for name in self._PLAIN})
        self.model.load_state_dict(under("model/"))
        self.best_weights = under("best/")
        for number, optimizer in enumerate(self.optimizers):
            slots: dict[int, dict[str, Tensor]] = {}
            for key, value in under(f"optimizer{number}/").items():
                index, name = key.split("/")
                slots.setdefault(int(index), {})[name] = value
            optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
