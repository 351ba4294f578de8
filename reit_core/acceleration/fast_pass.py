"""A model's pass, compiled whole for one batch size and checked against the eager pass."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch._dynamo
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.acceleration.fixed_pass import FixedPass, token_state
from reit_core.acceleration.trial import Run, Trial
from reit_core.method.entangle import entangled_layers
from reit_support.classifiers import classify, logits_of
from reit_support.progress import notice
from reit_support.seeds import seeded

LEAST_FILL = 1 / 4  # a smaller share of a batch is not worth padding, and runs eagerly


def wants_compile(choice: bool | None, device: torch.device) -> bool:
    return device.type == "cuda" if choice is None else choice


@dataclass
class Variant:
    """One kind of pass, and how it came to run."""

    name: str
    state: tuple[Any, ...]  # what it was built from, beside its kind
    fixed: FixedPass | None = None
    run: Run | None = None  # None if it runs eagerly
    error: float = 0.0  # against the eager float32 pass, on its first batch
    fallback: str | None = None  # why it runs eagerly


class FastPass:
    """`fast(images)` gives the model's logits, whatever its mode and whichever gradients are due.

    Each kind of pass is compiled when it first comes, for `batch_size` images (by default, as many
    as the first call has), and is checked against the eager pass on that batch. If it fails, the
    eager pass takes its place, with a notice.

    A pass in eval mode over frozen weights, as in any attack, is split and padded to that size.
    Weights may change in value; a model that gains or loses a parameter or a module needs a new
    FastPass.

    `autocast` lowers the precision, as training does with bf16.
    """

    def __init__(
        self,
        model: nn.Module,
        batch_size: int | None = None,
        autocast: torch.dtype | None = None,
    ) -> None:
        self.model, self.batch_size, self.autocast = model, batch_size, autocast
        self.variants: dict[tuple[Any, ...], Variant] = {}
        self._modules, self._layers = list(model.modules()), entangled_layers(model)
        self._weights = list(model.parameters())
        self._said: set[str] = set()

    def __call__(self, images: Tensor) -> Tensor:
        count = len(images)
        size = self.batch_size = self.batch_size or count
        learning = torch.is_grad_enabled() and any(w.requires_grad for w in self._weights)
        pure = not learning and not any(module.training for module in self._modules)
        if pure and count > size:
            return torch.cat([self(piece) for piece in images.split(size)])
        if not (count == size or (pure and LEAST_FILL * size <= count < size)):
            return self._eager(images)
        needs_gradient = learning or (torch.is_grad_enabled() and images.requires_grad)
        with (
            torch.set_grad_enabled(needs_gradient),
            torch.autocast(images.device.type, enabled=False),
        ):
            # A copy with the usual strides, since the compiler tells layouts apart.
            batch = images.clone(memory_format=torch.contiguous_format)
            if count < size:
                batch = F.pad(batch, [0, 0] * (batch.ndim - 1) + [0, size - count])
            variant = self._variant(batch, learning, pure)
            if variant.run is None or variant.fixed is None:
                return self._eager(images)
            return variant.run(batch, variant.fixed.draw())[:count]

    def _eager(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, self.autocast, self.autocast is not None):
            return classify(self.model, images).to(images.dtype)

    def _variant(self, images: Tensor, learning: bool, pure: bool) -> Variant:
        modes = tuple(layer.sampler.mode_of(layer) for layer in self._layers)
        kind = (images.shape, images.dtype, images.requires_grad, learning, pure, modes)
        state = (
            [(weight.device, weight.requires_grad) for weight in self._weights],
            [module.training for module in self._modules],
            token_state(self._layers),
        )
        if kind not in self.variants or self.variants[kind].state != state:
            what = "input gradient" if images.requires_grad else "logits"
            name = "weight gradient" if learning else what
            variant = self.variants[kind] = Variant(name, state)
            try:
                self._build(variant, images, pure)
            except BaseException:  # an interrupted build is begun again
                del self.variants[kind]
                raise
        return self.variants[kind]

    def _build(self, variant: Variant, images: Tensor, pure: bool) -> None:
        fixed = variant.fixed = FixedPass(self.model, images.detach())
        with seeded("trial", model=self.model):
            noise = fixed.draw()
        trial = Trial(self.model, partial(_logits, fixed, None), images, noise)
        # What the lower precision costs without the compiler.
        eager_errors = trial.errors(partial(_logits, fixed, self.autocast)) if self.autocast else 0
        if pure and (impurity := trial.impurity()):
            self._fall_back(variant, impurity)
            return
        compiled = _compiled(fixed, self.autocast)
        try:
            variant.error = trial.require_close(compiled, eager_errors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers fail in many ways; the eager pass has just run
            self._fall_back(variant, f"torch.compile failed ({_first_line(error)})")
            return
        variant.run = compiled

    def _fall_back(self, variant: Variant, cause: str) -> None:
        variant.fallback = cause
        message = f"The pass for the {variant.name} falls back to eager: {cause}."
        if message not in self._said:
            self._said.add(message)
            notice(message)


def _logits(
    fixed: FixedPass, autocast: torch.dtype | None, images: Tensor, noise: Tensor
) -> Tensor:
    with torch.autocast(images.device.type, autocast, autocast is not None):
        return logits_of(fixed(images.clone(), noise)).to(images.dtype)


def _compiled(fixed: FixedPass, autocast: torch.dtype | None) -> Run:
    # With eager's own dropout masks, the two passes can be compared.
    whole = torch.compile(_logits, fullgraph=True, dynamic=False, options={"fallback_random": True})

    def run(images: Tensor, noise: Tensor) -> Tensor:
        # All models and kinds share one function, whose compiled forms the limit counts.
        with torch._dynamo.config.patch(recompile_limit=256, optimize_ddp=False):
            return whole(fixed, autocast, images, noise)

    return run


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]
