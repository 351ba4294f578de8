"""Which tokens a forward pass gets: the modes, the model's own generator and the coin."""

import math
import secrets
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.method.tokens import OPTIMIZERS, Opposition, split_heads

MODES = ("paired", "single", "mean", "off")
MEAN_FIELD_SAMPLES = 4096


@dataclass(frozen=True)
class TokenSettings:
    """The arguments of `entangle`."""

    std: float = 0.1
    steps: int = 10
    step_size: float = 0.01
    optimizer: str = "sign"
    inference: str = "entangled"
    renormalize: bool = True

    def __post_init__(self) -> None:
        for name in ("std", "step_size"):
            value = getattr(self, name)
            if not isinstance(value, int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")
        if not isinstance(self.steps, int) or self.steps < 0:
            raise ValueError(f"steps must be a whole number, 0 or more, not {self.steps!r}")
        for name, choices in (("optimizer", OPTIMIZERS), ("inference", ("entangled", "token"))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}")


class Draw(NamedTuple):
    """What one layer adds in one forward pass."""

    # "entangled": R of tokens (rows, C). "token": the tokens themselves, (rows or 1, C).
    # "mean": R of an expected k vᵀ, (H, D, D). "off": nothing.
    kind: str
    values: Any = None


class Sampler:
    """One model's source of tokens. It never touches torch's global generators."""

    def __init__(self, settings: TokenSettings, seed: int | None) -> None:
        self.settings = settings
        self.mode: str | None = None  # None follows train() and eval()
        self.reseed(secrets.randbits(63) if seed is None else seed)

    def reseed(self, seed: int) -> None:
        self.seed = seed
        self.coins = torch.Generator().manual_seed(seed + 1)  # on the host, so no GPU is awaited
        self.generators: dict[torch.device, torch.Generator] = {}

    def mode_of(self, layer: Any) -> str:
        if self.settings.std == 0:
            return "off"
        return self.mode or ("single" if layer.training else "paired")

    def draw(self, layers: Sequence[Any], rows: Sequence[int]) -> list[Draw]:
        """A draw for each layer, of as many tokens as its `rows`. Like layers share one search."""
        if torch._C._current_graph_task_id() != -1 and self.mode_of(layers[0]) != "off":
            raise RuntimeError(
                "An entangled layer was run again during backward and would draw other tokens. "
                "Use the model's set_grad_checkpointing() in place of torch.utils.checkpoint."
            )
        alike = defaultdict(list)
        for layer, count in zip(layers, rows, strict=True):
            weight = layer.qkv.weight
            shape = (weight.shape, weight.device, layer.num_heads)
            alike[self.mode_of(layer), count, shape].append(layer)
        draws: dict[Any, Draw] = {}
        for (mode, count, _), group in alike.items():
            if mode in ("off", "mean"):
                draws |= {layer: layer.mean if mode == "mean" else Draw("off") for layer in group}
                continue
            tokens = self._normal(group[0], len(group), count)
            if mode == "paired":
                self._replace_half_by_partners(group, tokens)
            kind = self.settings.inference if mode == "paired" else "entangled"
            tokens = tokens.to(group[0].qkv.weight.dtype)
            for layer, values in zip(group, tokens.unbind(), strict=True):
                draws[layer] = Draw(kind, values)
        return [draws[layer] for layer in layers]

    def _normal(self, layer: Any, *shape: int) -> Tensor:
        weight = layer.qkv.weight
        if weight.device not in self.generators:
            generator = torch.Generator("cpu" if weight.is_meta else weight.device)
            self.generators[weight.device] = generator.manual_seed(self.seed)
        dtype = torch.promote_types(weight.dtype, torch.float32)
        tokens = weight.new_empty((*shape, weight.shape[1]), dtype=dtype)
        return tokens.normal_(0, self.settings.std, generator=self.generators[weight.device])

    def _partners(self, layers: Sequence[Any], count: int) -> Tensor:
        """Searched r₂ of shape (layers, count, C), each against an r₁ of its own."""
        r1, r2 = self._normal(layers[0], 2, len(layers), count)
        s = self.settings
        # Inference mode spares the many small operations autograd's bookkeeping.
        with torch.inference_mode(), torch.autocast(r1.device.type, enabled=False):
            objective = Opposition.to(r1, [layer.qkv for layer in layers], layers[0].num_heads)
            return objective.descend(r2, s.std, s.steps, s.step_size, s.optimizer, s.renormalize)

    def _replace_half_by_partners(self, layers: Sequence[Any], tokens: Tensor) -> None:
        # The coin is independent of the pair, so it may be flipped first and spare half the search.
        coins = torch.rand(tokens.shape[:2], generator=self.coins, device="cpu") < 0.5
        chosen = [[row for row, coin in enumerate(flips) if coin] for flips in coins.tolist()]
        searching = [index for index, rows in enumerate(chosen) if rows]
        if not searching:
            return
        most, (_, count, width) = max(map(len, chosen)), tokens.shape
        partners = self._partners([layers[index] for index in searching], most)
        moves = [
            (place * most + rank, index * count + row)
            for place, index in enumerate(searching)
            for rank, row in enumerate(chosen[index])
        ]
        source, target = torch.tensor(moves, device="cpu").to(tokens.device, non_blocking=True).T
        tokens.view(-1, width).index_copy_(
            0, target, partners.view(-1, width).index_select(0, source)
        )

    @torch.no_grad()
    def expectation(self, layer: Any) -> Draw:
        """The mean of what `layer` adds at inference: exact for r₁, sampled for r₂."""
        if self.mode in ("mean", "off"):
            return layer.mean if self.mode == "mean" else Draw("off")
        weight, bias, heads = layer.qkv.weight, layer.qkv.bias, layer.num_heads
        _, wk, wv = split_heads(weight.T, heads)  # (C, H, D)
        _, bk, bv = split_heads(F.linear(torch.zeros_like(weight[:1]), weight, bias), heads)
        moment = self.settings.std**2 * _outer_sum(wk, wv) + _outer_sum(bk, bv)
        if self.mode == "single":
            return Draw("mean", moment)
        # A sampler of its own, so that the mean field is one fixed model.
        r2 = Sampler(self.settings, 0)._partners([layer], MEAN_FIELD_SAMPLES)[0].to(weight.dtype)
        if self.settings.inference == "token":
            return Draw("token", r2.mean(0, keepdim=True) / 2)
        _, k, v = split_heads(F.linear(r2, weight, bias), heads)
        return Draw("mean", (moment + _outer_sum(k, v) / len(r2)) / 2)


def _outer_sum(k: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("nhd,nhe->hde", k, v)


def entangled_layers(model: nn.Module) -> list[Any]:
    """The attention layers that `entangle` changed, in order."""
    return [m for m in model.modules() if isinstance(vars(m).get("sampler"), Sampler)]


def samplers(model: nn.Module) -> list[Sampler]:
    """One for each entangled model inside `model`."""
    return list(dict.fromkeys(layer.sampler for layer in entangled_layers(model)))


def seed_tokens(model: nn.Module, seed: int) -> None:
    """Restart the model's token generator. A plain model is left alone."""
    for index, sampler in enumerate(samplers(model)):
        sampler.reseed(seed + 2 * index)


@contextmanager
def token_mode(model: nn.Module, mode: str) -> Iterator[None]:
    """Fix what the layers add, whatever train() and eval() say. A plain model is left alone.

    "paired" is inference, "single" is training's one token, and "off" adds nothing. "mean" is a
    fixed model that adds the expectation of "paired", or of an enclosing "single", taken from
    the weights as they are on entry.
    """
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, not {mode!r}")
    layers = entangled_layers(model)
    before = [(layer.sampler.mode, layer.mean) for layer in layers]
    try:
        if mode == "mean":
            for layer in layers:
                layer.mean = layer.sampler.expectation(layer)
        for layer in layers:
            layer.sampler.mode = mode
        yield
    finally:
        for layer, (previous_mode, previous_mean) in zip(layers, before, strict=True):
            layer.sampler.mode, layer.mean = previous_mode, previous_mean
