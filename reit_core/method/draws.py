"""Where a layer's tokens come from: its own random stream, and the fast ways to call layer.py.

`draw` is the way in. In the mode "single" (training) it draws r₁, and in the mode "paired"
(inference) it also searches for r₂.

A search is about a hundred small operations, and needs the weights but no
image, so it can run early, for many layers or many passes together. Each such shortcut gives the
time of a pass's draws with it and without it, from benchmarks/draws.py on one Zen 4 core.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from reit_core.method.architectures import Projections
from reit_core.method.layer import Factors, Weights, factors, inference_token, training_token
from reit_core.method.settings import TokenSettings

SMALL_BATCH = 8  # on a CPU, up to this many rows take their tokens from a reserve
RESERVE_SIZE = 128

Group = list[tuple[Any, Projections]]  # entangled layers that share one search


class Draw(NamedTuple):
    """What one layer adds in one forward pass."""

    # "entangled": R of the tokens in `values`, (rows, C). A row is an image, or in Swin a window.
    # "token": the tokens themselves. "mean": R's expectation, from that of k vᵀ. "off": nothing.
    kind: str
    values: Any = None
    factors: Factors | None = None  # of R, if they were computed with the tokens


def draw(layer: Any, x: Tensor) -> Draw:
    """What `layer` adds in this call: one token for each image of x, or in Swin for each window."""
    sampler, rows = layer.sampler, x.shape[0]
    mode = sampler.mode_of(layer)
    if mode in ("off", "mean"):
        return sampler.mean if mode == "mean" else Draw("off")
    if mode == "paired" and sampler.ahead is not None:
        # A pass that ended early leaves draws behind, which may be for another batch.
        (made_for, drawn), sampler.ahead = sampler.ahead, None
        if made_for == (rows, sampler.settings):
            return drawn
    projections = sampler.projections(layer)
    if mode == "single":
        noise = sampler.normal(rows, x.shape[-1], x)
        tokens = training_token(noise, sampler.settings.std)
        return Draw("entangled", tokens.to(projections.out.dtype))
    # A GPU would have to wait for the coins, and a compiler needs shapes that do not follow them.
    may_read = x.is_cpu and is_concrete(x) and sampler.given is None
    full_precision = projections.out.dtype in (torch.float32, torch.float64)
    if may_read and rows <= SMALL_BATCH and full_precision:
        return from_reserve(sampler, projections, rows)
    return _for_all_layers(_alike(layer, projections, rows), rows, may_read)


def pair_width(width: int) -> int:
    """How many normal values a token takes at inference: r₁, the start of r₂, and the coin."""
    return 2 * width + 1


def inference_tokens(
    noise: Tensor, layers: Sequence[Weights], settings: Sequence[TokenSettings]
) -> Tensor:
    """The tokens (L, images, C) of L layers of one shape. They are constants to autograd."""
    with without_autocast(noise):
        return inference_token(noise, **search_arguments(layers, settings, noise))


def search_arguments(
    layers: Sequence[Weights], settings: Sequence[TokenSettings], like: Tensor
) -> dict[str, Any]:
    """What `layer.search` takes beside the tokens. Only σ and the step may differ by layer."""
    stacks = (
        parts[0].detach()[None] if len(parts) == 1 else torch.stack([p.detach() for p in parts])
        for parts in zip(*layers, strict=True)
    )
    step_size = _by_layer([each.step_size for each in settings], like)
    return {
        "w": Weights(*[stack.to(like.dtype) for stack in stacks]),
        "std": _by_layer([each.std for each in settings], like),
        "steps": settings[0].steps,
        "step_size": step_size if isinstance(step_size, Tensor) else like.new_full((), step_size),
        "optimizer": settings[0].optimizer,
        "renormalize": settings[0].renormalize,
    }


def _by_layer(values: list[float], like: Tensor) -> float | Tensor:
    if all(value == values[0] for value in values):
        return values[0]
    return torch.stack([like.new_full((1, 1), value) for value in values])  # no copy from the host


# The shortcuts.


def _for_all_layers(group: Group, rows: int, may_read: bool) -> Draw:
    """One search for several layers. The first gets its draw now, and the others keep theirs.

    DeiT-T at batch 64: 13 ms, and 34 without.
    """
    samplers = [layer.sampler for layer, _ in group]
    settings = [sampler.settings for sampler in samplers]
    weights = [projections.weights(layer.sampler.settings.bias) for layer, projections in group]
    like = weights[0].q
    noise = torch.stack([each.normal(rows, pair_width(like.shape[-1]), like) for each in samplers])
    if may_read:
        tokens = skipping_unused_searches(noise, weights, settings).to(like.dtype)
    else:
        tokens = inference_tokens(noise, weights, settings).to(like.dtype)
    for index, sampler in enumerate(samplers[1:], 1):
        sampler.ahead = (rows, sampler.settings), Draw(sampler.settings.inference, tokens[index])
    return Draw(settings[0].inference, tokens[0])


def _alike(first: Any, projections: Projections, rows: int) -> Group:
    """`first`, and the layers after it for as long as they have its shape and kind of search."""
    group = [(first, projections)]
    if is_exporting():  # an exported pass may leave nothing on the modules
        return group
    for layer in reversed(first.sampler.later_layers):
        if layer.sampler.mode_of(layer) != "paired":
            continue
        given = layer.sampler.given
        if given is not None and (not given or given[0].shape[0] != rows):
            break
        theirs = layer.sampler.projections(layer)
        if _kind(layer, theirs) != _kind(first, projections):
            break
        group.append((layer, theirs))
    return group


def _kind(layer: Any, projections: Projections) -> tuple[Any, ...]:
    settings, matrix = layer.sampler.settings, projections.matrices[0]
    search = (settings.steps, settings.optimizer, settings.renormalize)
    return (*search, projections.heads, matrix.shape, matrix.dtype, matrix.device)


def skipping_unused_searches(
    noise: Tensor, layers: Sequence[Weights], settings: Sequence[TokenSettings]
) -> Tensor:
    """`inference_tokens`, without the search where the coin will keep r₁.

    Swin-T at batch 64: 75 ms, and 133 without.
    """
    coins, width = noise[..., -1], noise.shape[-1] // 2
    r1 = training_token(noise[..., :width], _by_layer([each.std for each in settings], noise))
    # Every layer searches as many rows as the one that needs most, the highest coins first.
    order = coins.topk(max((coins > 0).sum(1).tolist())).indices
    places = (order + coins.shape[1] * torch.arange(len(coins))[:, None]).flatten()
    rows = noise.flatten(0, 1).index_select(0, places).unflatten(0, order.shape)
    searched = inference_tokens(rows, layers, settings)
    return r1.flatten(0, 1).index_copy_(0, places, searched.flatten(0, 1)).view(r1.shape)


class Reserve(NamedTuple):
    """One layer's tokens and their factors, made ahead for many small batches."""

    made_for: tuple[Any, ...]
    tokens: Tensor
    factors: Factors


def from_reserve(sampler: Any, projections: Projections, rows: int) -> Draw:
    """The next unused tokens. The reserve is made again when it runs out or a weight changes.

    DeiT-T at batch 1: 1.3 ms, and 3.5 without.
    """
    wanted = (sampler.settings, _checksum(projections))
    reserve, used = sampler.reserve or (None, 0)
    if reserve is None or reserve.made_for != wanted or used + rows > RESERVE_SIZE:
        reserve, used = _new_reserve(sampler, projections, wanted), 0
    sampler.reserve = reserve, used + rows
    mine = slice(used, used + rows)
    if sampler.settings.inference == "token":
        return Draw("token", reserve.tokens[mine])
    A, a, B = reserve.factors
    return Draw("entangled", reserve.tokens[mine], Factors(A[mine], a[mine], B[mine]))


@torch.inference_mode(False)  # a later pass may need gradients
@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _new_reserve(sampler: Any, projections: Projections, wanted: tuple[Any, ...]) -> Reserve:
    weights = projections.weights(sampler.settings.bias)
    noise = sampler.normal(RESERVE_SIZE, pair_width(weights.q.shape[-1]), weights.q)
    tokens = skipping_unused_searches(noise[None], [weights], [sampler.settings])[0]
    return Reserve(wanted, tokens, factors(weights, projections.out, tokens))


def _checksum(projections: Projections) -> bytes:
    """The biases, and each matrix times a fixed vector. Version counters miss edits of `.data`."""
    parts = [bias for bias in projections.biases if bias is not None]
    for matrix in (*projections.matrices, projections.out):
        parts.append(torch.mv(matrix.detach(), _fixed_vector(matrix.shape[1], matrix.dtype)))
    return torch.cat(parts).detach().numpy().tobytes()


@cache
@torch.inference_mode(False)
def _fixed_vector(width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(width, dtype=dtype, generator=torch.Generator().manual_seed(0), device="cpu")


# The stream. Attacks reseed torch's global generator, under which a model would repeat its noise,
# and a compiled graph cannot hold a torch.Generator. So each layer keeps one integer as its state,
# and drawing from it is an operator that the compiler does not look into.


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
    function = _next_normal if is_concrete(like) else torch.ops.reit.normal
    return function(stream, shape, dtype, like.device)


@cache
def _generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


def _next_normal(
    stream: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    _refuse_new_tokens_in_backward()
    state = stream.numpy()  # on the host, so no GPU is awaited
    seed = int(state)
    state[()] = (6364136223846793005 * seed + 1442695040888963407) % 2**63  # Knuth's generator
    generator = _generator(device).manual_seed(seed)
    return torch.randn(shape, dtype=dtype, device=device, generator=generator)


_operator = torch.library.custom_op("reit::normal", _next_normal, mutates_args=("stream",))


@_operator.register_fake
def _(stream: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


# Gradient checkpointing runs a block again during backward, and the second run needs the tokens of
# the first. Other passes may come in between, as in TRADES, so the latest draw will not do. But
# both runs get the same input tensor. So each draw is saved in a memo that lives as long as that
# tensor's memory.

_TRACKER = ModuleTracker()
_DRAWS: WeakKeyDictionary[torch.UntypedStorage, dict[int, Any]] = WeakKeyDictionary()


def note_input(sampler: Any, enclosing: nn.Module, args: tuple[Any, ...]) -> None:
    """A pre-hook for each module around the layer that checkpointing may run again."""
    if args and is_concrete(args[0]):
        memo = _DRAWS.setdefault(args[0].untyped_storage(), {})
        sampler.memos = (sampler.memos or {}) | {id(memo): memo}  # a stage may share its block's


def draw_once(layer: Any, x: Tensor) -> Draw:
    """A new draw in a forward pass, and that same draw when the pass is run again in backward."""
    memos, layer.sampler.memos = (layer.sampler.memos or {}).values(), None
    if not _TRACKER.is_bw:
        drawn = draw(layer, x)
        for memo in memos:  # two draws for one input could not be told apart, so neither is kept
            memo[id(layer)] = None if id(layer) in memo else drawn
        return drawn
    innermost = next((memo[id(layer)] for memo in reversed(memos) if id(layer) in memo), None)
    if innermost is None and layer.sampler.mode_of(layer) in ("single", "paired"):
        _refuse_new_tokens_in_backward()
    return innermost or draw(layer, x)


def _refuse_new_tokens_in_backward() -> None:
    if _TRACKER.is_bw:
        raise RuntimeError(
            "An entangled layer was run again during backward and would draw other tokens. "
            "Checkpoint each block or stage by itself, uncompiled and once for each input, as "
            "timm's set_grad_checkpointing() and Hugging Face's gradient_checkpointing_enable() do."
        )


# How torch is running this pass.


def is_concrete(x: Any) -> bool:
    """Whether `x` has memory of its own, unlike the tensors of a compiler or of torch.func."""
    if torch.compiler.is_compiling() or type(x) is not Tensor:
        return False
    try:
        x.untyped_storage()
    except NotImplementedError:
        return False
    return True


@torch.compiler.assume_constant_result
def is_exporting() -> bool:
    """Asked outside the compiler, since torch 2.9 answers True inside any torch.compile."""
    return torch.compiler.is_exporting()


def autocasts(like: Tensor) -> bool:
    kind = "cpu" if like.is_cpu else like.device.type  # `device` makes an object, which is slow
    return kind != "meta" and torch.is_autocast_enabled(kind)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    # Turned off only where it is on, because torch.export cannot load such a region.
    return torch.autocast(like.device.type, enabled=False) if autocasts(like) else nullcontext()
