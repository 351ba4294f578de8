"""What `train` must know of a model to give the right number. `evaluate` has the same tests."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from reit_core.method.entangle import token_mode
from reit_core.training.settings import TrainSettings
from reit_support.classifiers import are_probabilities, classify, without_softmax
from reit_support.devices import true_float32
from reit_support.gradients import (
    FAULTS,
    Finding,
    examine_gradient,
    has_gradient,
    needs_trainable_weights,
)
from reit_support.modes import frozen, in_mode
from reit_support.seeds import seeded

EXAMINED_IMAGES = 4
BPDA = "Give the step that blocks it a gradient, as x + (step(x) - x).detach() does"


class Quirks(NamedTuple):
    ends_in_softmax: bool = False
    needs_trainable_weights: bool = False  # for its input gradient

    def logits(self, outputs: Tensor) -> Tensor:
        return without_softmax(outputs) if self.ends_in_softmax else outputs


@dataclass(frozen=True)
class Guard:
    model: nn.Module
    images: Tensor
    settings: TrainSettings
    quirks: Quirks

    @classmethod
    def of(cls, model: nn.Module, sample: Tensor, settings: TrainSettings) -> Self:
        x = sample[:EXAMINED_IMAGES]
        with frozen(model), seeded("guard", model=model), torch.no_grad():
            ends_in_softmax = are_probabilities(classify(model, x))
        return cls(model, x, settings, Quirks(ends_in_softmax, needs_trainable_weights(model, x)))

    def logits(self, x: Tensor) -> Tensor:
        return self.quirks.logits(classify(self.model, x))

    def frozen(self) -> AbstractContextManager[None]:
        return frozen(self.model, weights=not self.quirks.needs_trainable_weights)

    def is_blind(self) -> bool:
        """Whether an attack has no gradient to follow, although the images move the outputs."""
        x = self.images.clone().requires_grad_()
        with self.frozen(), token_mode(self.model, "off"), seeded("guard", model=self.model):
            if not has_gradient(self.model, x):
                return True
            logits = self.logits(x)
            loss = (logits * torch.linspace(-1, 2, logits.shape[1]).to(logits)).sum()
            (gradient,) = torch.autograd.grad(loss, x)
        return not gradient.nan_to_num(0, 0, 0).any() and not (logits == logits[0]).all()

    def require_a_gradient(self) -> None:
        if self.settings.trainer != "natural" and self.is_blind():
            raise ValueError(
                f"Adversarial training needs the model's input gradient, and that "
                f"{self._finding().detail}. {BPDA}, or set trainer=natural."
            )

    def doubts(self) -> list[str]:
        """About the accuracy under PGD on the validation split."""
        if self.is_blind():
            return [f"The model has no input gradient, so PGD did not run. {BPDA}."]
        if (finding := self._finding()).word not in FAULTS:
            return []
        return [
            f"The model's input gradient {finding.detail}, so PGD may overstate its accuracy. "
            "Check that with reit_audit.evaluate."
        ]

    def _finding(self) -> Finding:
        model, x = self.model, self.images
        with self.frozen(), token_mode(model, "off"), true_float32(x.device):
            return examine_gradient(self.logits, model, x, self.settings.eps, random=True)


def uses_batch_statistics(model: nn.Module) -> bool:
    """Whether training mixes the images of a pass, so that `micro_batch` changes the result."""
    with in_mode(model, training=True):
        kind = nn.modules.batchnorm._BatchNorm
        return any(isinstance(module, kind) and module.training for module in model.modules())
