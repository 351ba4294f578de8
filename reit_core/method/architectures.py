"""Find a model's attention layers, and read their weights with any adapter merged in."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.method.layer import Weights


@dataclass(frozen=True)
class Layout:
    """Attributes of an attention module, by their dotted names."""

    qkv: tuple[str, ...]  # one linear layer for q, k and v, in that order, or one for each
    out: str  # the output projection
    heads: str  # their number
    scale: str | None = None  # a factor on the q in R
    biases: tuple[str, ...] = ()  # of q, k and v, if they are kept outside `qkv`
    # Attributes of the block around the attention module:
    block: str | None = None  # its class, if the attention's own is used for other things too
    entry: str = ""  # its first module, if checkpointing reruns its forward without its hooks

    def fits(self, module: nn.Module, block: nn.Module | None) -> bool:
        if self.block is not None and _name(type(block)) != self.block:
            return False
        return all(attribute(module, name) is not None for name in (*self.qkv, self.out))


_TIMM = Layout(("qkv",), "proj", "num_heads")
_BEIT = replace(_TIMM, biases=("q_bias", "k_bias", "v_bias"))
_SEPARATE = ("q_proj", "k_proj", "v_proj")


def _transformers(entry: str) -> list[Layout]:
    nested = ("attention.query", "attention.key", "attention.value")  # in older releases
    return [
        Layout(_SEPARATE, "o_proj", "num_attention_heads", entry=entry),
        Layout(nested, "output.dense", "attention.num_attention_heads", entry=entry),
    ]


# By name, so that none of these libraries has to be imported. The first layout that fits is used.
ARCHITECTURES: dict[str, list[Layout]] = {
    "timm.layers.attention.Attention": [_TIMM],
    "timm.models.swin_transformer.WindowAttention": [replace(_TIMM, scale="scale")],
    "timm.models.beit.Attention": [_BEIT],
    "timm.models.eva.EvaAttention": [_BEIT, replace(_TIMM, qkv=_SEPARATE)],
    "transformers.models.vit.modeling_vit.ViTAttention": _transformers("layernorm_before"),
    "transformers.models.deit.modeling_deit.DeiTAttention": _transformers("layernorm_before"),
    "transformers.models.dinov2.modeling_dinov2.Dinov2Attention": _transformers("norm1"),
    "transformers.models.dinov2_with_registers.modeling_dinov2_with_registers"
    ".Dinov2WithRegistersAttention": _transformers("norm1"),
    "torch.nn.modules.activation.MultiheadAttention": [
        Layout(
            ("in_proj_weight",),
            "out_proj",
            "num_heads",
            biases=("in_proj_bias",),
            block="torchvision.models.vision_transformer.EncoderBlock",
        )
    ],
}


def register_attention(
    attention: type[nn.Module],
    *,
    qkv: str | Sequence[str],
    out: str,
    heads: str,
    scale: str | None = None,
    biases: str | Sequence[str] = (),
) -> None:
    """Teach `entangle` a class of attention, by the (dotted) names of its attributes.

    The module must take (images, N, C) as its first argument, and return the result of its output
    projection `out`, alone or first in a tuple. `qkv` is one linear layer that gives q, k and v
    in that order, each head after head, or three layers. `heads` holds the number of heads,
    `scale` a factor on R, and `biases` any biases of q, k and v that are outside `qkv`.
    """
    projections = (qkv,) if isinstance(qkv, str) else tuple(qkv)
    if len(projections) not in (1, 3):
        raise ValueError(f"qkv must name one linear layer or three, not {qkv!r}.")
    outside = (biases,) if isinstance(biases, str) else tuple(biases)
    ARCHITECTURES[_name(attention)] = [Layout(projections, out, heads, scale, outside)]


class Attention(NamedTuple):
    """An attention module of a model."""

    name: str
    module: Any
    block: Any  # its parent; None if the model is the module itself
    layout: Layout | None  # None if the table does not know it


def find_attention(model: nn.Module) -> list[Attention]:
    """The modules that the table knows, and any other that has a `qkv`, in order."""
    found = []
    for name, module in model.named_modules():
        block = model.get_submodule(name.rpartition(".")[0]) if name else None
        layouts = _layouts(type(module))
        layout = next((each for each in layouts if each.fits(module, block)), None)
        if "sampler" in vars(module):  # entangled already, perhaps before an adapter or a pickle
            layout = getattr(module.sampler, "layout", layout)
        expected = any(each.block is None for each in layouts)
        if layout is not None or expected or "qkv" in dict(module.named_children()):
            found.append(Attention(name, module, block, layout))
    return found


def left_plain(model: nn.Module, found: list[Attention]) -> dict[str, list[str]]:
    """The names of other modules that call themselves attention, by why they get no token."""
    reached = [attention.name for attention in found]
    missed: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        kind = type(module).__name__
        is_apart = not any(_holds(name, other) or _holds(other, name) for other in reached)
        if not is_apart or not re.search("Attention|Attn", kind):
            continue
        reached.append(name)  # its own parts need no line
        reason = f"{kind} is an unknown kind of attention, which `register_attention` can describe"
        if any(_layouts(type(part)) for part in list(module.modules())[1:]):
            reason = "a wrapper, such as an adapter, hides the attention's weights. Merge it first"
        missed.setdefault(reason, []).append(name)
    return missed


def _holds(outer: str, inner: str) -> bool:
    return outer in ("", inner) or inner.startswith(f"{outer}.")


def attribute(module: nn.Module, name: str) -> Any:
    """The attribute of that dotted name, or None."""
    value: Any = module
    for part in name.split("."):
        child = getattr(value, "_modules", {}).get(part)  # getattr's way to it shows at batch 1
        value = getattr(value, part, None) if child is None else child
    return value


def _layouts(kind: type[nn.Module]) -> list[Layout]:
    """A subclass counts as its base for as long as it keeps the base's forward."""
    for base in kind.__mro__:
        if _name(base) in ARCHITECTURES:
            return ARCHITECTURES[_name(base)]
        if "forward" in vars(base):
            break
    return []


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


class Projections(NamedTuple):
    """An attention layer's weights, as its own forward would apply them."""

    matrices: list[Tensor]  # of q, k and v: one for all, or one each
    biases: list[Tensor | None]  # likewise
    out: Tensor
    heads: int

    def weights(self, bias: bool = True) -> Weights:
        """Without `bias`, the token's k and v have none. The images' q keeps its own."""
        q, k, v = (matrix.unflatten(0, (self.heads, -1)) for matrix in _in_three(self.matrices))
        q_bias, k_bias, v_bias = _in_three(self.biases)
        if not bias:
            k_bias = v_bias = None
        shape = (self.heads, 1, q.shape[1])
        biases = (
            q.new_zeros(shape) if b is None else b.view(shape) for b in (q_bias, k_bias, v_bias)
        )
        return Weights(q, k, v, *biases)


def _in_three(parts: list[Any]) -> Any:
    if len(parts) == 3:
        return parts
    return (None, None, None) if parts[0] is None else parts[0].chunk(3)


def read_projections(layer: nn.Module, layout: Layout, check: bool = False) -> Projections:
    """The layer's weights as they are now. If R could not be exact, a ValueError says why.

    An adapter is tested for being linear in eval mode, and with `check` in train mode too.
    """
    pairs = [_affine_map(layer, name, check) for name in layout.qkv]
    biases = [attribute(layer, name) for name in layout.biases]
    if not biases or biases[0] is None:
        biases = [bias for _, bias in pairs]
    out, _ = _affine_map(layer, layout.out, check)
    return Projections([matrix for matrix, _ in pairs], biases, out, attribute(layer, layout.heads))


def _affine_map(layer: nn.Module, name: str, check: bool) -> tuple[Tensor, Tensor | None]:
    linear = attribute(layer, name)
    if isinstance(linear, Tensor):
        return linear, None
    if is_read_directly(linear) or (_is_stock(linear) and is_never_called(layer, name)):
        return linear.weight, linear.bias
    what = f"has a {type(linear).__name__} as {name}"
    if is_never_called(layer, name):
        raise ValueError(f"{what}, which its own forward never calls. Merge the adapter")
    inner = next((m for m in linear.modules() if isinstance(m, nn.Linear)), None)
    if inner is None or not inner.weight.is_floating_point():
        raise ValueError(f"{what}, where R needs a linear layer of floating-point weights")
    width = getattr(linear, "in_features", inner.in_features)
    training = [module for module in linear.modules() if module.training]
    for module in training:  # no dropout
        module.training = False
    try:
        with torch.autocast(inner.weight.device.type, enabled=False):
            matrix, bias = measured_map(linear, width, inner.weight)
            # The comparison waits for the device, which training and a compiled pass must not do.
            may_wait = (check or not training) and not torch.compiler.is_compiling()
            if may_wait and not matrix.is_meta and not _agrees(linear, matrix, bias):
                raise ValueError(f"{what}, which is not linear, so that R has no closed form")
    finally:
        for module in training:
            module.training = True
    return matrix, bias


def _is_stock(linear: nn.Module) -> bool:
    return type(linear).forward is nn.Linear.forward and "forward" not in linear.__dict__


def is_read_directly(linear: nn.Module) -> bool:
    """Not if it is pruned: `weight` is then a plain attribute, which only a call updates."""
    return _is_stock(linear) and "weight" not in linear.__dict__ and "bias" not in linear.__dict__


def is_never_called(layer: nn.Module, name: str) -> bool:
    """Whether the attention's own forward only reads that projection's weight."""
    if isinstance(layer, nn.MultiheadAttention):
        return True
    has_own_biases = getattr(layer, "q_bias", None) is not None  # BEiT and EVA
    return name == "qkv" and has_own_biases and not getattr(layer, "qkv_bias_separate", True)


def measured_map(adapted: nn.Module, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """The matrix and bias of a layer with an adapter, whose own `.weight` would leave that out.

    They follow from its answers to zero and to each unit vector, so gradients reach the adapter.
    """
    units = torch.eye(width, dtype=like.dtype, device=like.device)
    answers = adapted(torch.cat([like.new_zeros(1, width), units])[None])[0]
    return (answers[1:] - answers[0]).T, answers[0]


@torch.no_grad()
def _agrees(adapted: nn.Module, matrix: Tensor, bias: Tensor) -> bool:
    trial = 3 * torch.arange(matrix.shape[1], device=matrix.device).square().sin().to(matrix.dtype)
    answer = adapted(trial[None, None])[0, 0]
    error = (matrix @ trial + bias - answer).norm() / answer.norm()
    rounding = torch.finfo(matrix.dtype).eps ** 0.5
    return not error > (rounding if matrix.is_cpu else max(rounding, 0.01))  # TF32


def refuse_changes_by_hooks(linear: nn.Linear, name: str) -> None:
    """Compare the next call of `linear` with what its weights give. A hook may only look."""
    expected: list[Tensor] = []

    @torch.no_grad()
    def predict(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        first.remove()
        expected.append(F.linear(args[0], linear.weight, linear.bias))

    def compare(_: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        last.remove()
        same_kind = (output.shape, output.dtype) == (expected[0].shape, expected[0].dtype)
        if not (same_kind and (output.is_meta or output.allclose(expected[0], equal_nan=True))):
            raise ValueError(
                f"A hook changes what {name} computes, and R cannot see that. Make the change in "
                "a module that wraps the linear layer, as peft does."
            )

    first = linear.register_forward_pre_hook(predict, prepend=True)
    last = linear.register_forward_hook(compare)
