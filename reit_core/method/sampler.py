"""Each layer's settings and randomness, and the modes that decide which tokens it gets."""

import math
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reit_core.method import mean_field
from reit_core.method.architectures import Layout
from reit_core.method.noise import new_stream, normal
from reit_core.method.projections import Projections, read_projections
from reit_core.method.tokens import OPTIMIZERS, Factors
from reit_core.runtime.seeds import Stream, derive_seed

MODES = ("paired", "single", "mean", "off")
MEAN_FIELD_SAMPLES = mean_field.SAMPLES


@dataclass(frozen=True)
class TokenSettings:
    """The arguments of `entangle`, for one layer."""

    std: float = 0.1
    steps: int = 10
    step_size: float = 0.01
    optimizer: str = "sign"
    inference: str = "entangled"
    renormalize: bool = True
    bias: bool = True

    def __post_init__(self) -> None:
        for name in ("std", "step_size"):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
        if not isinstance(self.steps, Integral) or self.steps < 0:
            raise ValueError(f"steps must be a whole number, 0 or more, not {self.steps!r}")
        choices: dict[str, tuple[Any, ...]] = {
            "optimizer": OPTIMIZERS,
            "inference": ("entangled", "token"),
            "renormalize": (True, False),
            "bias": (True, False),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")


class Draw(NamedTuple):
    """What one layer adds in one forward pass."""

    # "entangled": R of tokens (rows, C). "token": the tokens themselves, (rows or 1, C).
    # "mean": R of an expected k vᵀ, (H, D, D). "off": nothing.
    kind: str
    values: Any = None
    factors: Factors | None = None  # of R, if they were computed with the tokens

    def __fingerprint__(self) -> Any:
        return None  # a layer's latest draw decides nothing, and `mean` follows from its weights


class Sampler(Stream):
    """All that one entangled layer keeps. It never touches torch's global generators."""

    layout: Layout

    def __init__(self, settings: TokenSettings, seed: int | None) -> None:
        self.settings = settings
        self.mode: str | None = None  # None follows train() and eval()
        self.peers: list[Any] = []  # the model's entangled layers, in order
        self.given: list[Tensor] | None = None  # noise that a FixedPass has drawn beforehand
        self.filed: dict[int, Any] | None = None  # the draws for the block's present input
        self.reseed(secrets.randbits(63) if seed is None else seed)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self.stream = new_stream(seed)
        self.ahead: tuple[Any, Draw] | None = None  # drawn by an earlier layer, and for what call
        self.reserve: Any = None

    def get_state(self) -> Any:
        return self.seed, self.stream, self.ahead, self.reserve

    def set_state(self, state: Any) -> None:
        self.seed, self.stream, self.ahead, self.reserve = state

    def __fingerprint__(self) -> Any:
        return self.settings, self.mode, self.layout

    def mode_of(self, layer: Any) -> str:
        if self.settings.std == 0:
            return "off"
        return self.mode or ("single" if layer.training else "paired")

    def normal(self, rows: int, width: int, like: Tensor) -> Tensor:
        if self.given is not None:
            return self.given.pop(0)
        return normal(self.stream, [rows, width], like)

    def projections(self, layer: Any) -> Projections:
        try:
            return read_projections(layer, self.layout)
        except ValueError as error:  # `entangle` accepted the layer, so it has changed since
            raise ValueError(f"An entangled {type(layer).__name__} now {error}.") from None

    @torch.no_grad()
    def expectation(self, layer: Any) -> Draw:
        """The mean of what `layer` adds at inference, or with one token if that is the mode."""
        if self.mode == "mean":
            return layer.mean
        if self.mode == "off" or self.settings.std == 0:
            return Draw("off")
        weights = self.projections(layer).weights(self.settings.bias)
        if self.mode == "single":
            return Draw("mean", mean_field.expected_single(weights, self.settings))
        if self.settings.inference == "token":
            return Draw("token", mean_field.expected_token(weights, self.settings))
        return Draw("mean", mean_field.expected_pair(weights, self.settings))


def entangled_layers(model: nn.Module) -> list[Any]:
    """The attention layers that `entangle` changed, in order."""
    return [m for m in model.modules() if isinstance(vars(m).get("sampler"), Sampler)]


def samplers(model: nn.Module) -> list[Sampler]:
    """One for each entangled layer."""
    return [layer.sampler for layer in entangled_layers(model)]


def seed_tokens(model: nn.Module, seed: int) -> None:
    """Restart the model's token generators. A plain model is left alone."""
    for index, sampler in enumerate(samplers(model)):
        sampler.reseed(derive_seed("tokens", int(seed), index))


@contextmanager
def token_mode(model: nn.Module, mode: str) -> Iterator[None]:
    """Fix what the layers add, whatever train() and eval() say. A plain model is left alone.

    "paired" is inference, "single" is training's one token, and "off" adds nothing. "mean" is a
    fixed model that adds the expectation of "paired", or of an enclosing "single", taken from
    the weights as they are on entry.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    with _in_mode(model, mode, expectations(model) if mode == "mean" else None):
        yield


def expectations(model: nn.Module) -> list[Draw]:
    """What each entangled layer would add inside token_mode(model, "mean")."""
    return [layer.sampler.expectation(layer) for layer in entangled_layers(model)]


def mean_mode(model: nn.Module, means: list[Draw]) -> AbstractContextManager[None]:
    """token_mode(model, "mean") with `expectations` that were taken before."""
    return _in_mode(model, "mean", means)


@contextmanager
def _in_mode(model: nn.Module, mode: str, means: list[Draw] | None) -> Iterator[None]:
    layers = entangled_layers(model)
    before = [(layer.sampler.mode, layer.mean) for layer in layers]
    for index, layer in enumerate(layers):
        layer.sampler.mode = mode
        if means is not None:
            layer.mean = means[index]
    try:
        yield
    finally:
        for layer, (previous_mode, previous_mean) in zip(layers, before, strict=True):
            layer.sampler.mode, layer.mean = previous_mode, previous_mean
