"""Published defences that go round a trained classifier and need no training.

Each takes the model and a strength, and leaves the model itself as it is. The random ones draw
separately for each image, from torch's global generator. Three follow their authors' idea and not
their code, and each of those says how it differs.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_audit.examination import look
from reit_audit.target import Target
from reit_support.classifiers import answers, classify
from reit_support.modes import frozen
from reit_support.seeds import seeded

DRAWS = 16  # of each image, to measure a cost
BISECTIONS = 10  # over four decades, these find a strength to 1%


class PixelNoise(nn.Module):
    """Gaussian noise on the input, which is not clipped afterwards (Qin et al., NeurIPS 2021)."""

    def __init__(
        self, model: nn.Module, std: float, generator: torch.Generator | None = None
    ) -> None:
        super().__init__()
        self.model, self.std, self.generator = model, std, generator

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x + self.std * torch.empty_like(x).normal_(generator=self.generator))


class FeatureNoise(nn.Module):
    """Gaussian noise on the output of each of the model's `layers` (after Nguyen et al., 2024).

    The authors' code adds it before each block. For that, give as `layers` the module that feeds
    the first block, and every block but the last.
    """

    def __init__(self, model: nn.Module, std: float, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.model, self.std, self.layers = model, std, list(layers)
        if not self.layers or not set(self.layers) <= set(model.modules()):
            raise ValueError(
                "Give as `layers` some of the model's own modules, as in model.blocks."
            )

    def forward(self, x: Tensor) -> Tensor:
        with ExitStack() as hooks:  # for this call only, so that the plain model stays plain
            for layer in self.layers:
                hooks.enter_context(layer.register_forward_hook(self._add_noise))
            return self.model(x)

    def _add_noise(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return output + self.std * torch.randn_like(output)


class ResizeAndPad(nn.Module):
    """Shrink the image at random, and pad it with black at a random place (after Xie et al., 2018).

    The authors enlarge the image, by nearest neighbour, which needs a model that takes any size.
    Here the sides shrink bilinearly by up to the share `shrink`, and the padding restores the size.
    Size and place need not be whole pixels, so the defence can be gentle on small images.
    """

    def __init__(self, model: nn.Module, shrink: float) -> None:
        super().__init__()
        if not 0 <= shrink < 1:
            raise ValueError(f"`shrink` is a share of the side, from 0 to under 1, not {shrink}.")
        self.model, self.shrink = model, shrink

    def forward(self, x: Tensor) -> Tensor:
        zoom = 1 / (1 - self.shrink * x.new_empty(len(x), 1, 1).uniform_())
        shift = (zoom - 1) * x.new_empty(len(x), 2, 1).uniform_(-1, 1)
        transform = torch.cat([zoom * torch.eye(2, device=x.device), shift], dim=2)
        grid = F.affine_grid(transform, list(x.shape), align_corners=False)
        return self.model(F.grid_sample(x, grid, align_corners=False))


class LogitNoise(nn.Module):
    """Gaussian noise on the logits."""

    def __init__(self, model: nn.Module, std: float) -> None:
        super().__init__()
        self.model, self.std = model, std

    def forward(self, x: Tensor) -> Tensor:
        logits = classify(self.model, x)
        return logits + self.std * torch.randn_like(logits)


class AAA(nn.Module):
    """The adversarial attack on attackers (after Chen et al., 2022). No prediction changes.

    The top class's lead m is mirrored inside its interval of width τ = `period`, to
    (2⌊m/τ⌋ + 1)τ − m. It seems to rise where it falls, so a search by scores walks the wrong way.
    The authors' code has a period of 6, and a step that recalibrates the scores, which ours lacks.
    """

    def __init__(self, model: nn.Module, period: float = 4.0) -> None:
        super().__init__()
        if not period > 0:
            raise ValueError(f"`period` must be above 0, not {period}.")
        self.model, self.period = model, period

    def forward(self, x: Tensor) -> Tensor:
        logits = classify(self.model, x)
        first, second = logits.topk(2).values.split(1, dim=1)
        lead = first - second
        mirrored = (2 * (lead / self.period).floor() + 1) * self.period - lead
        return logits.scatter(1, logits.argmax(1, keepdim=True), second + mirrored)


def disagreement(model: nn.Module, images: Tensor, batch_size: int = 256) -> float:
    """How often two draws of the model give an image different classes. It needs no labels."""
    votes = _predictions(model, images, batch_size)
    return (votes[:, None] != votes).sum().item() / (votes.numel() * (DRAWS - 1))


def error_rate(model: nn.Module, images: Tensor, labels: Tensor, batch_size: int = 256) -> float:
    """How often the model is wrong, over images and draws."""
    votes = _predictions(model, images, batch_size)
    return (votes != labels.to(votes.device)).sum().item() / votes.numel()


def match_strength(
    defence: Callable[[float], nn.Module],
    cost: Callable[[nn.Module], float],
    wanted: float,
    between: tuple[float, float] = (1e-4, 1.0),
) -> float:
    """The largest strength at which `cost(defence(strength))` is at most `wanted`, by bisection.

    `cost` should use validation images, as in `lambda model: disagreement(model, validation)`. If
    the weakest strength in `between` already costs too much, that is the one returned.
    """
    low, high = between
    if not 0 < low < high:
        raise ValueError(f"`between` takes two rising strengths above 0, not {between}.")
    for _ in range(BISECTIONS):
        middle = (low * high) ** 0.5
        low, high = (middle, high) if cost(defence(middle)) <= wanted else (low, middle)
    return low


def _predictions(model: nn.Module, images: Tensor, batch_size: int) -> Tensor:
    """(draws, images). Every call has the same seed, so that a cost rises smoothly with noise."""
    with frozen(model), seeded("clean cost", model=model):
        is_examined = isinstance(model, Target)
        target: Any = model if is_examined else look(Target(model, batch_size, images), images[:2])
        return answers(target.draw_logits(images.to(target.device, target.dtype), DRAWS))
