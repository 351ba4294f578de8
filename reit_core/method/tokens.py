"""The idea of ReiT: the entangled term R, and the search for a token that opposes another.

A layer has N tokens of width C and H heads of width D. A random token r passes through the
layer's own qkv projection, and each head adds R(X, r)[n] = (q(x_n) · k(r)) v(r) to its output.
R is affine in X, so its input gradient g(r) = Σ_h s_h(r) Wq_hᵀ k_h(r), with s_h = sum(v_h), holds
no image. The search for r₂ minimises g(r₁) · g(r₂), and so needs the weights alone.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

OPTIMIZERS = ("sign", "adam")


def split_heads(projected: Tensor, heads: int) -> tuple[Tensor, ...]:
    """q, k and v, each (..., H, D), from the output of a qkv projection."""
    return projected.unflatten(-1, (3, heads, -1)).unbind(-3)


def entangled_term(
    qkv: nn.Linear, heads: int, x: Tensor, r: Tensor, *, scale: float = 1.0
) -> Tensor:
    """R(X, r) of shape (B, N, C), for x of shape (B, N, C) and one token (B, C) per image."""
    q, _, _ = split_heads(qkv(x), heads)  # (B, N, H, D)
    _, k, v = split_heads(qkv(r[:, None]), heads)  # (B, 1, H, D)
    return (scale * (q * k).sum(-1, keepdim=True) * v).flatten(-2)


class Opposition(NamedTuple):
    """g(r₁) · g(r₂) = Σ_h p_h s_h as a function of r₂, with p = a r₂ + p0 and s = c r₂ + s0."""

    a: Tensor  # (L, B, H, C), for L layers and B tokens each
    p0: Tensor  # (L, B, H)
    c: Tensor  # (L, H, C)
    s0: Tensor  # (L, 1, H)

    @classmethod
    def to(cls, r1: Tensor, layers: Sequence[nn.Linear], heads: int) -> "Opposition":
        """The objective against r1 (L, B, C), for the qkv projections of L layers of one shape."""
        width = r1.shape[-1]
        weights = torch.stack([qkv.weight.view(3, -1, width) for qkv in layers], dim=1)
        wq, wk, wv = weights.to(r1.dtype).unbind()  # (L, HD, C)
        zero = wq.new_zeros(layers[0].out_features)
        biases = torch.stack([zero if qkv.bias is None else qkv.bias for qkv in layers])
        _, bk, bv = split_heads(biases.to(r1.dtype)[:, None], heads)  # (L, 1, H, D)
        c, s0 = wv.unflatten(1, (heads, -1)).sum(2), bv.sum(-1)
        k1 = (r1 @ wk.mT).unflatten(-1, (heads, -1)) + bk  # (L, B, H, D)
        g1 = ((r1 @ c.mT + s0)[..., None] * k1).flatten(-2) @ wq  # (L, B, C)
        u = (g1 @ wq.mT).unflatten(-1, (heads, -1))  # (L, B, H, D)
        a = u.transpose(1, 2) @ wk.unflatten(1, (heads, -1))  # (L, H, B, C)
        return cls(a.transpose(1, 2).contiguous(), (u * bk).sum(-1), c, s0)

    def gradient(self, r2: Tensor) -> Tensor:
        """S7 at r2 (L, B, C), without the constant that would sink it below Adam's epsilon."""
        p = (self.a * r2.unsqueeze(2)).sum(-1) + self.p0  # (L, B, H)
        s = self.s0.baddbmm(r2, self.c.mT)
        return (s.unsqueeze(-1) * self.a).sum(2).baddbmm(p, self.c)  # Σ_h s_h a_h + p_h c_h

    def descend(
        self, r2: Tensor, std: float, steps: int, step_size: float, optimizer: str, rescale: bool
    ) -> Tensor:
        """The last iterate. With `rescale`, each is centred and has unbiased deviation `std`."""
        width = r2.shape[-1]
        gain = r2.new_full((width,), std * ((width - 1) / width) ** 0.5)
        first = second = r2.new_zeros(())
        for step in range(1, steps + 1):
            gradient = self.gradient(r2)
            if optimizer == "sign":
                direction = gradient.sign()
            else:
                first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
                direction = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
            r2 = r2.sub(direction, alpha=step_size)
            if rescale:
                r2 = F.layer_norm(r2, (width,), gain, eps=1e-30)
        return r2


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
    with torch.autocast(r1.device.type, enabled=False):
        objective = Opposition.to(r1[None], [qkv], heads)
        found = objective.descend(r2[None], std, steps, step_size, optimizer, renormalize)
    return found[0].detach()
