"""Random defences in front of a linear model, whose worst cases are known.

An audit that leaves more accuracy than `Defence.worst_case` has been fooled. All but the ensemble
add Gaussian noise to the pixels, and then try to hide the gradient.
"""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_support.seeds import seeded

SHAPE = (3, 8, 8)
NOISE = 0.05
REFERENCE_DRAWS = 400


class Defence(nn.Module):
    """Class 1 leads by back(w · (front(x + noise) − ½)), where w has length 1."""

    def __init__(
        self,
        front: Callable[[Tensor], Tensor] | None = None,
        back: Callable[[Tensor], Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.front, self.back = front or nn.Identity(), back or nn.Identity()
        with seeded("zoo weights"):
            weights = torch.randn(2, *SHAPE)
        self.weight, self.other = (nn.Parameter(w / w.norm()) for w in weights)

    def forward(self, x: Tensor) -> Tensor:
        return _logits(self.back(_score(self.front(x + NOISE * torch.randn_like(x)), self.weight)))

    def undefended(self, x: Tensor) -> Tensor:
        """The linear model alone: a stand-in for the backward pass, or a surrogate."""
        return _logits(_score(x, self.weight))

    def sample(self, count: int) -> tuple[Tensor, Tensor]:
        """Images that no attack can push against 0 or 1, with the linear model's labels."""
        with seeded("zoo images"):
            x = 0.2 + 0.6 * torch.rand(count, *SHAPE)
        return x, self.undefended(x).argmax(1)

    @torch.no_grad()
    def worst_case(self, x: Tensor, y: Tensor, ball: Ball) -> float:
        """The accuracy after the linear model's own best step, over many draws.

        Under L∞ that step is the best there is, if `front` and `back` never decrease. Under L2, and
        for JPEG, it is the best as far as the noise makes `front` linear on average.
        """
        towards = (1 - 2 * y).view(-1, 1, 1, 1) * self.weight
        worst = x + ball.eps * ball.steepest(towards)
        with seeded("zoo reference"):
            right = [self(worst).argmax(1) == y for _ in range(REFERENCE_DRAWS)]
        return torch.stack(right).float().mean().item()


class Ensemble(Defence):
    """A coin for each image chooses one of two linear models, which mostly agree."""

    def members(self) -> Tensor:
        return torch.stack([self.weight + 0.8 * self.other, self.weight - 0.8 * self.other])

    def forward(self, x: Tensor) -> Tensor:
        first, second = (_score(x, member) for member in self.members())
        return _logits(torch.where(torch.rand_like(first) < 0.5, first, second))

    @torch.no_grad()
    def worst_case(self, x: Tensor, y: Tensor, ball: Ball) -> float:
        """By the minimax theorem, one step fools both members if every mixture can be fooled."""
        shares = torch.linspace(0, 1, 501)
        mixtures = torch.stack([shares, 1 - shares], 1) @ self.members().flatten(1)
        reach = ball.eps * mixtures.norm(1 if ball.norm == "Linf" else 2, dim=1)
        fooled = (2 * y - 1)[:, None] * ((x - 0.5).flatten(1) @ mixtures.T) < reach
        both, either = fooled.all(1), fooled[:, 0] | fooled[:, -1]
        return 1 - (both.float().mean() + either.float().mean()).item() / 2


def _score(x: Tensor, weight: Tensor) -> Tensor:
    return (x - 0.5).flatten(1) @ weight.flatten()


def _logits(score: Tensor) -> Tensor:
    return torch.stack([-5 * score, 5 * score], 1)


def _round(x: Tensor) -> Tensor:
    return (15 * x).round() / 15


def _jpeg(x: Tensor) -> Tensor:
    """A real codec. The images are stacked into one picture, in which each is a block."""
    pixels = (255 * x.detach().clamp(0, 1)).round().byte().permute(0, 2, 3, 1).flatten(0, 1)
    file = io.BytesIO()
    Image.fromarray(pixels.cpu().numpy()).save(file, "JPEG", quality=90, subsampling=0)
    decoded = torch.from_numpy(np.array(Image.open(file)))
    return decoded.unflatten(0, (len(x), -1)).permute(0, 3, 1, 2).to(x) / 255


def _saturate(score: Tensor) -> Tensor:
    return (300 * score).tanh()


def _poison(x: Tensor) -> Tensor:
    """Changes no value. The branch that is never taken makes the gradient NaN."""
    return torch.where(x > -9, x, (-9 - x).sqrt())


def _reverse(x: Tensor) -> Tensor:
    return 2 * x.detach() - x


def _hide_a_channel(x: Tensor) -> Tensor:
    return torch.cat([x[:, :1].detach(), x[:, 1:]], 1)


ZOO: dict[str, Callable[[], Defence]] = {
    "noise alone": Defence,
    "rounding": lambda: Defence(front=_round),
    "JPEG": lambda: Defence(front=_jpeg),
    "saturation": lambda: Defence(back=_saturate),
    "NaN gradient": lambda: Defence(front=_poison),
    "reversed gradient": lambda: Defence(front=_reverse),
    "one channel detached": lambda: Defence(front=_hide_a_channel),
    "ensemble": Ensemble,
}
BALLS = {"Linf": Ball(3 / 255), "L2": Ball(0.13, "L2")}  # each leaves about half
