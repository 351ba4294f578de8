"""The idea of ReiT: the entangled term R, and the search for a token that opposes another.

A layer has N tokens of width C and H heads of width D. A random token r passes through the
layer's own key and value projections, and each head adds

    R(X, r)[n] = (q(x_n) · k(r)) v(r)

to its output. R is affine in X, which gives two shortcuts. After the output projection, R is an
update of rank H whose factors hold no image. And its input gradient g(r) = Σ_h s_h Wq_hᵀ k_h(r),
with s_h = sum(v_h(r)), holds none either, so the search for the r₂ that minimises g(r₁) · g(r₂)
needs the weights alone. layer.py puts the two together.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.runtime.settings import Steps, read_value

OPTIMIZERS = ("sign", "adam")


class Weights(NamedTuple):
    """A layer's projections, head by head. The search takes those of L layers, stacked."""

    q: Tensor  # (H, D, C), as are k and v
    k: Tensor
    v: Tensor
    q_bias: Tensor  # (H, 1, D), as are the other two
    k_bias: Tensor
    v_bias: Tensor

    @classmethod
    def of(cls, qkv: nn.Linear, heads: int) -> "Weights":
        bias = qkv.weight.new_zeros(qkv.out_features) if qkv.bias is None else qkv.bias
        return cls(*qkv.weight.unflatten(0, (3, heads, -1)), *bias.view(3, heads, 1, -1))

    @classmethod
    def stacked(cls, layers: Sequence["Weights"], dtype: torch.dtype) -> "Weights":
        if len(layers) == 1:  # needs no copy
            return cls(*(part[None].to(dtype) for part in layers[0]))
        return cls(*(torch.stack(parts).to(dtype) for parts in zip(*layers, strict=True)))


class Factors(NamedTuple):
    """R after the output projection is (X Aᵀ + aᵀ) B, with one set of factors for each image."""

    A: Tensor  # (images, H, C): Wq_hᵀ k_h(r)
    a: Tensor  # (images, H, 1): bq_h · k_h(r)
    B: Tensor  # (images, H, C): Wo_h v_h(r)


def factors(weights: Weights, out: Tensor, r: Tensor) -> Factors:
    """For tokens r (images, C), and the matrix `out` (C, H·D) of the output projection."""
    heads = weights.q.shape[0]
    r = r.expand(heads, -1, -1)
    k = torch.baddbmm(weights.k_bias, r, weights.k.mT)  # (H, images, D)
    v = torch.baddbmm(weights.v_bias, r, weights.v.mT)
    return Factors(
        A=torch.bmm(k, weights.q).transpose(0, 1),
        a=torch.bmm(k, weights.q_bias.mT).transpose(0, 1),
        B=torch.bmm(v, out.T.unflatten(0, (heads, -1))).transpose(0, 1),
    )


def add_term(
    output: Tensor, x: Tensor, term: Factors, scale: float = 1.0, in_place: bool = False
) -> Tensor:
    """`output` + `scale` R, for the layer's input x (images, N, C)."""
    scores = torch.baddbmm(term.a, term.A, x.mT).mT  # q(x_n) · k(r), of shape (images, N, H)
    add = output.baddbmm_ if in_place else output.baddbmm
    return add(scores, term.B, alpha=scale)


def mean_term(x: Tensor, weights: Weights, out: Tensor, moment: Tensor) -> Tensor:
    """R after the output projection, with `moment` (H, D, D) in place of k vᵀ."""
    matrix = out @ (moment.mT @ weights.q).flatten(0, 1)
    bias = out @ (weights.q_bias @ moment).flatten()
    return F.linear(x, matrix, bias)


class Opposition(NamedTuple):
    """g(r₁) · g(r₂) = Σ_h p_h s_h as a function of r₂, with p = a r₂ + p0 and s = c r₂ + s0."""

    a: Tensor  # (L, B, H, C), for L layers and B tokens each
    p0: Tensor  # (L, B, H)
    c: Tensor  # (L, H, C)
    s0: Tensor  # (L, 1, H)

    @classmethod
    def to(cls, r1: Tensor, layers: Sequence[Weights | nn.Linear], heads: int) -> "Opposition":
        """The objective against r1 (L, B, C), for L layers of one shape."""
        each = [w if isinstance(w, Weights) else Weights.of(w, heads) for w in layers]
        w = Weights.stacked(each, r1.dtype)
        wq, wk = w.q.flatten(1, 2), w.k.flatten(1, 2)  # (L, H·D, C)
        k_bias = w.k_bias.transpose(1, 2)  # (L, 1, H, D)
        c, s0 = w.v.sum(2), w.v_bias.sum(-1).mT
        k1 = (r1 @ wk.mT).unflatten(-1, (heads, -1)) + k_bias  # (L, B, H, D)
        s1 = r1 @ c.mT + s0  # (L, B, H)
        g1 = (s1[..., None] * k1).flatten(-2) @ wq  # (L, B, C)
        u = (g1 @ wq.mT).unflatten(-1, (heads, -1))  # (L, B, H, D)
        a = (u.transpose(1, 2) @ w.k).transpose(1, 2)
        return cls(a.contiguous(), (u * k_bias).sum(-1), c, s0)

    def gradient(self, r2: Tensor) -> Tensor:
        """S7 at r2 (L, B, C), without the constant that would sink it below Adam's epsilon."""
        p = (r2.unsqueeze(2) @ self.a.mT).squeeze(2) + self.p0  # (L, B, H)
        s = self.s0.baddbmm(r2, self.c.mT)
        return (s.unsqueeze(2) @ self.a).squeeze(2).baddbmm(p, self.c)  # Σ_h s_h a_h + p_h c_h

    def descend(
        self,
        r2: Tensor,
        std: float | Tensor,
        steps: int,
        step_size: float | Tensor,
        optimizer: str,
        rescale: bool,
    ) -> Tensor:
        """The last iterate. With `rescale`, each is centred and has unbiased deviation `std`."""
        width = r2.shape[-1]
        gain = std * ((width - 1) / width) ** 0.5
        if not isinstance(step_size, Tensor):
            step_size = r2.new_full((), step_size)
        first = second = r2.new_zeros(())
        for step in range(1, steps + 1):
            gradient = self.gradient(r2)
            if optimizer == "sign":
                direction = gradient.sign()
            else:
                first = 0.9 * first + 0.1 * gradient
                second = 0.999 * second + 0.001 * gradient**2
                direction = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
            r2 = r2.addcmul(step_size, direction, value=-1)
            if rescale:
                r2 = F.layer_norm(r2, (width,), eps=1e-30).mul_(gain)
        return r2


# The same three things for one nn.Linear that holds q, k and v, as the notebooks use them.


def entangled_term(
    qkv: nn.Linear, heads: int, x: Tensor, r: Tensor, *, scale: float = 1.0
) -> Tensor:
    """R(X, r) of shape (B, N, C), for x of shape (B, N, C) and one token (B, C) per image."""
    no_projection = torch.eye(qkv.out_features // 3, dtype=x.dtype, device=x.device)
    images = max(len(x), len(r))  # one image may meet many tokens, and one token many images
    term = factors(Weights.of(qkv, heads), no_projection, r.expand(images, -1))
    return add_term(x.new_zeros(()), x.expand(images, -1, -1), term, scale)


def s7_gradient(
    qkv: nn.Linear, heads: int, r1: Tensor, r2: Tensor, num_tokens: int, *, scale: float = 1.0
) -> Tensor:
    """S7 in closed form, with its constant: ∂ mean(G(r₁) ⊙ G(r₂)) / ∂r₂, of shape (B, C)."""
    constant = scale**2 / (qkv.in_features * (num_tokens * qkv.out_features // 3) ** 2)
    return constant * Opposition.to(r1[None], [qkv], heads).gradient(r2[None])[0]


@torch.no_grad()
def search_partner(
    qkv: nn.Linear,
    heads: int,
    r1: Tensor,
    r2: Tensor,
    *,
    std: float = 0.1,
    steps: int = 10,
    step_size: float = 0.01,
    optimizer: str = "sign",
    renormalize: bool = True,
) -> Tensor:
    """Move r2 (B, C) so that its input gradient opposes r1's. The result is a constant."""
    if optimizer not in OPTIMIZERS:
        raise ValueError(f"optimizer must be one of {OPTIMIZERS}, not {optimizer!r}")
    steps = read_value("steps", steps, Steps)
    with torch.autocast(r1.device.type, enabled=False):
        objective = Opposition.to(r1[None], [qkv], heads)
        found = objective.descend(r2[None], std, steps, step_size, optimizer, renormalize)
    return found[0].detach()


def split_heads(projected: Tensor, heads: int) -> tuple[Tensor, ...]:
    """q, k and v, each (..., H, D), from the output of a qkv projection."""
    return projected.unflatten(-1, (3, heads, -1)).unbind(-3)
