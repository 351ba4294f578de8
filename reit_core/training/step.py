"""One step's attack and loss (objectives.py) on a real model: in bf16, and compiled, if asked."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from reit_core.acceleration.fast_pass import FastPass
from reit_core.training import objectives
from reit_core.training.guards import Quirks
from reit_core.training.settings import TrainSettings
from reit_support.classifiers import classify
from reit_support.modes import frozen

LARGE_MODEL = 1_000_000  # weights. A smaller model spends little of its time on products.


class Objective(nn.Module):
    """The attack and the loss as one forward pass, as DistributedDataParallel wants them."""

    def __init__(
        self,
        model: nn.Module,
        settings: TrainSettings,
        bf16: bool = False,
        compile: bool = False,
        quirks: Quirks | None = None,
    ) -> None:
        super().__init__()
        self.model, self.settings, self.bf16 = model, settings, bf16
        self.quirks = quirks or Quirks()
        self.fast = FastPass(model, autocast=torch.bfloat16 if bf16 else None) if compile else None

    def logits(self, x: Tensor) -> Tensor:
        if self.fast is not None:
            return self.quirks.logits(self.fast(x))
        # Only the model is cast: in bf16, an ε of 8/255 would round to as much as 8.47/255.
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.bf16):
            return self.quirks.logits(classify(self.model, x).to(x.dtype))

    def attack(self, x: Tensor, y: Tensor, eps: float) -> Tensor:
        match self.settings.trainer:
            case "pgd":
                return objectives.pgd(self.logits, x, y, eps, self.settings.attack_steps)
            case "trades":
                return objectives.trades_attack(self.logits, x, eps, self.settings.attack_steps)
            case "fgsm_rs":
                return objectives.fgsm_from_random_start(self.logits, x, y, eps)
            case "n_fgsm":
                return objectives.noisy_fgsm(self.logits, x, y, eps)
        return objectives.fgsm(self.logits, x, y, eps)

    def forward(self, x: Tensor, y: Tensor, eps: float) -> Tensor:
        if self.settings.trainer == "natural" or eps == 0:
            return objectives.cross_entropy(self.logits, x, y)
        with frozen(self.model, weights=not self.quirks.needs_trainable_weights):
            adversarial = self.attack(x, y, eps)
        if self.settings.trainer == "trades":
            return objectives.trades_loss(self.logits, x, adversarial, y, self.settings.beta)
        return objectives.cross_entropy(self.logits, adversarial, y)


def uses_bf16(precision: str, model: nn.Module, device: torch.device) -> bool:
    """`auto` takes bf16 where it is faster. Older processors and GPUs only emulate it."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()  # not in torch 2.9
    is_large = sum(weight.numel() for weight in model.parameters()) >= LARGE_MODEL
    return is_large and bool(features.get("avx512_bf16") or features.get("amx_bf16"))


@contextmanager
def unfused_attention(model: nn.Module) -> Iterator[None]:
    """Compute timm's attention as plain matrix products for the length of a `with` block.

    On a CPU the fused kernel's gradient is slow in bf16. DeiT-T trains 1.8 times as fast without.
    """
    with ExitStack() as undo:
        for module in model.modules():
            if getattr(module, "fused_attn", False):
                module.fused_attn = False  # type: ignore[assignment]
                undo.callback(setattr, module, "fused_attn", True)
        yield
