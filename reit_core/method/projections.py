"""Read an attention module's q, k, v and output weights, with any adapter merged in."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reit_core.method.architectures import Layout, attribute
from reit_core.method.tokens import Weights


class Projections(NamedTuple):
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


def read_projections(layer: nn.Module, layout: Layout) -> Projections:
    """A ValueError says why R could not be exact."""
    pairs = [_affine_map(layer, name) for name in layout.qkv]
    biases = [attribute(layer, name) for name in layout.biases]
    if not biases or biases[0] is None:
        biases = [bias for _, bias in pairs]
    out, _ = _affine_map(layer, layout.out)
    return Projections([matrix for matrix, _ in pairs], biases, out, attribute(layer, layout.heads))


def _affine_map(layer: nn.Module, name: str) -> tuple[Tensor, Tensor | None]:
    linear = attribute(layer, name)
    if isinstance(linear, Tensor):
        return linear, None
    if type(linear).forward is nn.Linear.forward and "forward" not in linear.__dict__:
        # Pruning makes `weight` a plain attribute, which only a call brings up to date.
        pruned = "weight" in linear.__dict__ or "bias" in linear.__dict__
        if not pruned or _reads_weight_without_calling(layer, name):
            return linear.weight, linear.bias
    what = f"has a {type(linear).__name__} as {name}"
    if _reads_weight_without_calling(layer, name):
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
            may_wait = not training and not torch.compiler.is_compiling() and not matrix.is_meta
            if may_wait and not _agrees(linear, matrix, bias):
                raise ValueError(f"{what}, which is not linear, so that R has no closed form")
    finally:
        for module in training:
            module.training = True
    return matrix, bias


def _reads_weight_without_calling(layer: nn.Module, name: str) -> bool:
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
