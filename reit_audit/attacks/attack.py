"""What an attack is: its defaults, its cost, its bound, and the function that performs it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reit_audit.attacks import own, stock
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.turns import Search, in_turn, on_a_budget
from reit_audit.target import Target
from reit_support.classifiers import answers
from reit_support.devices import any_kernel

Values = Mapping[str, Any]
SIGHT = ("nothing", "labels", "logits", "weights")  # what an attacker sees, from the least
# Three assumptions behind the expected costs. They affect only progress bars and time estimates.
RIGHT_WHEN_CLEAN = 0.75  # the share of images that need any attack
UNBROKEN = 0.5  # the share of images on which an attack that stops early uses its whole budget
OWN_ATTACK_PASSES = 100


class Passes(NamedTuple):
    """Passes through the model for one image. An input gradient includes its forward pass."""

    forward: float = 0
    gradient: float = 0
    scoring: float = 0  # through the model's own pass, which is never compiled


def no_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes()


@dataclass(frozen=True)
class Attack:
    """For an attack of your own, give a `label` and either `search` or `images`.

    `search(model, images, labels, eps, **settings)` returns images. With `sees="logits"` the model
    gives it no gradient, with `sees="labels"` only one-hot rows, and either way it joins
    `query_adaptive`. With `bounded=False` it may leave the ε ball, and joins no worst case.
    """

    label: str
    defaults: dict[str, Any] = field(default_factory=dict)
    stock: str | None = None  # a class of torchattacks, whose arguments are the defaults
    sees: str = "weights"  # or "logits", or "labels"
    bounded: bool = True  # whether it stays within the ε ball
    misleads: str | None = None  # why it overstates the accuracy of a random model, if it does
    search: Callable[..., Any] | None = None
    images: Any = field(default=None, repr=False, compare=False)  # attacked images made elsewhere
    parts: tuple[str, ...] = ()  # of a worst case. plan.py says which of them run on a model.
    needs: tuple[str, ...] = ()  # of "gradient", "mean field", "members" and "surrogates"
    passes: Callable[[Values, int, bool], Passes] = field(default=no_passes, repr=False)
    share: float = 1  # the fraction of those passes that it should need inside a worst case
    call_size: int | None = None  # images in each call to the model, if not the batch size
    limits: tuple[tuple[str, int], ...] = ()  # the largest value of each setting that takes memory
    # It inherits this attack's settings, with `n_queries` scaled by the ratio of their defaults.
    follows: str | None = None
    # An attack of this package has one of these. A worst case is made of its parts' searches.
    searches: Callable[..., list[Search]] | None = field(default=None, repr=False)
    perform: Callable[..., Tensor] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if self.sees not in SIGHT:
            raise ValueError(f'An attack sees "weights", "logits" or "labels", not {self.sees!r}.')

    @property
    def is_own(self) -> bool:
        """Whether a user supplied its search or its images."""
        return callable(self.search) or self.images is not None

    def cost(
        self, settings: Values | None = None, classes: int = 10, random: bool = True
    ) -> Passes:
        """What it is expected to spend on an image. For a worst case, add up its parts."""
        if callable(self.search):
            return Passes(OWN_ATTACK_PASSES)
        return self.passes({**self.defaults, **(settings or {})}, classes, random)

    def run(self, target: Target, x: Tensor, y: Tensor, ball: Ball, settings: Values) -> Tensor:
        """The attacked images."""
        with target.register_forward_hook(lambda _, __, logits: self._seen(logits)):
            if target.abstain is None or own.is_a_function(self.search):
                return self._run(target, x, y, ball, settings)
            found = x.clone()
            for rows in target.groups(torch.arange(len(x), device=x.device), y):
                found[rows] = self._run(target, x[rows], y[rows], ball, settings).to(x)
            return found

    def _seen(self, logits: Tensor) -> Tensor:
        if self.sees == "labels":
            classes = torch.arange(logits.shape[1], device=logits.device)
            return (answers(logits)[:, None] == classes).to(logits)
        return logits.detach() if self.sees == "logits" else logits

    def _run(self, target: Target, x: Tensor, y: Tensor, ball: Ball, settings: Values) -> Tensor:
        if self.search is not None:
            with any_kernel():
                return own.run_search(self.label, self.search, target, x, y, ball, settings)
        if self.searches is not None:
            by_name = in_turn if self.sees == "weights" else on_a_budget
            return by_name(self.searches, target, x, y, ball, **settings)
        if self.stock is not None:
            settings = stock.arguments_for(target, ball, settings, self.bounded)
        return self.perform(target, x, y, ball, **settings) if self.perform else x
