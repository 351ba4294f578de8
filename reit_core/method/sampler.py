"""What an entangled layer keeps between passes: its settings, and a random stream of its own.

Attacks reseed torch's global generator, under which a model would replay its noise, and a compiled
graph cannot hold a torch.Generator. So a stream's state is one integer, and drawing from it is an
operator that the compiler does not look into.
"""

import secrets
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reit_core.method.architectures import Layout
from reit_core.method.projections import Projections, read_projections
from reit_core.method.replay import is_concrete, refuse_new_tokens_in_backward
from reit_core.method.tokens import OPTIMIZERS, Factors
from reit_core.runtime.seeds import Stream, derive_seed
from reit_core.runtime.settings import Number, Steps, read_value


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
        for name, kind in (("std", Number), ("step_size", Number), ("steps", Steps)):
            object.__setattr__(self, name, read_value(name, getattr(self, name), kind))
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


class Sampler(Stream):
    """The state of one entangled layer. It never touches torch's global generators."""

    layout: Layout

    def __init__(self, settings: TokenSettings, seed: int | None) -> None:
        self.settings = settings
        self.mode: str | None = None  # None follows train() and eval()
        self.peers: list[Any] = []  # the model's entangled layers, in order
        self.given: list[Tensor] | None = None  # noise that a FixedPass has drawn beforehand
        self.filed: dict[int, Any] | None = None  # where replay.py files the next draw
        self.reseed(secrets.randbits(63) if seed is None else seed)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self.stream = new_stream(seed)
        # Tokens that fast_draws.py has made ahead: for this pass, and for many small ones.
        self.ahead: tuple[Any, Draw] | None = None
        self.reserve: Any = None

    def get_state(self) -> Any:
        return self.seed, self.stream, self.ahead, self.reserve

    def set_state(self, state: Any) -> None:
        self.seed, self.stream, self.ahead, self.reserve = state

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


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the compiler, since torch 2.9 answers True inside any torch.compile."""
    return torch.compiler.is_exporting()


def new_stream(seed: int) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(seed % 2**63, device="cpu")


def normal(stream: Tensor, shape: list[int], like: Tensor) -> Tensor:
    """Standard normal values on the device of `like`, in float32 or better."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    if is_exporting():  # an exported program must run without this package
        return torch.randn(shape, dtype=dtype, device=like.device)
    if like.is_meta:
        return like.new_empty(shape, dtype=dtype)
    # An operator's dispatch takes as long as the drawing.
    draw = _draw if is_concrete(like) else torch.ops.reit.normal
    return draw(stream, shape, dtype, like.device)


@cache
def _generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


def _draw(stream: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    refuse_new_tokens_in_backward()
    state = stream.numpy()  # on the host, so no GPU is awaited
    seed = int(state)
    state[()] = (6364136223846793005 * seed + 1442695040888963407) % 2**63  # Knuth's generator
    generator = _generator(device).manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)


_operator = torch.library.custom_op("reit::normal", _draw, mutates_args=("stream",))


@_operator.register_fake
def _(stream: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
