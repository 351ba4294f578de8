"""The losses of natural, FGSM, PGD and TRADES training."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.acceleration.fast_pass import FastPass
from reit_core.runtime.classifiers import classify
from reit_core.runtime.devices import frozen
from reit_core.training.settings import TrainSettings


def ascend(
    loss: Callable[[Tensor], Tensor], x: Tensor, start: Tensor, eps: float, size: float, steps: int
) -> Tensor:
    """Sign steps up `loss` from x + start, inside the ε-ball and [0, 1]."""
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    adversarial = (x + start).clamp(low, high)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(adversarial.requires_grad_()), adversarial)
        adversarial = adversarial.detach().add(gradient.sign(), alpha=size).clamp(low, high)
    return adversarial


def pgd(model: Callable[[Tensor], Tensor], x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    start = torch.empty_like(x).uniform_(-eps, eps)
    return ascend(lambda z: F.cross_entropy(model(z), y), x, start, eps, eps / 4, steps)


def divergence(logits: Tensor, target: Tensor) -> Tensor:
    """KL(target ‖ logits), averaged over the batch."""
    return F.kl_div(
        logits.log_softmax(1), target.log_softmax(1), reduction="batchmean", log_target=True
    )


class Objective(nn.Module):
    """The attack and the loss as one forward pass, as DistributedDataParallel wants them."""

    def __init__(
        self, model: nn.Module, settings: TrainSettings, bf16: bool = False, compile: bool = False
    ) -> None:
        super().__init__()
        self.model, self.settings, self.bf16 = model, settings, bf16
        self.fast = FastPass(model, autocast=torch.bfloat16 if bf16 else None) if compile else None

    def logits(self, x: Tensor) -> Tensor:
        if self.fast is not None:
            return self.fast(x)
        # Only the model is cast: in bf16, an ε of 8/255 would round to as much as 8.47/255.
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            return classify(self.model, x).to(x.dtype)

    def attack(self, x: Tensor, y: Tensor, eps: float) -> Tensor:
        trainer, steps = self.settings.trainer, self.settings.attack_steps
        if trainer == "pgd":
            return pgd(self.logits, x, y, eps, steps)
        if trainer == "trades":
            clean, start = self.logits(x), 0.001 * torch.randn_like(x)
            return ascend(
                lambda z: divergence(self.logits(z), clean), x, start, eps, eps / 4, steps
            )
        start, size = torch.zeros_like(x), eps
        if trainer == "fgsm_rs":
            start, size = start.uniform_(-eps, eps), 1.25 * eps
        return ascend(lambda z: F.cross_entropy(self.logits(z), y), x, start, eps, size, 1)

    def forward(self, x: Tensor, y: Tensor, eps: float) -> Tensor:
        if self.settings.trainer == "natural" or eps == 0:
            return F.cross_entropy(self.logits(x), y)
        with frozen(self.model):
            adversarial = self.attack(x, y, eps)
        if self.settings.trainer != "trades":
            return F.cross_entropy(self.logits(adversarial), y)
        clean = self.logits(x)
        robustness = divergence(self.logits(adversarial), clean)
        return F.cross_entropy(clean, y) + self.settings.beta * robustness
