"""ReiT's layer, to be read beside the paper. Every entangled model runs these functions.

An attention layer has N tokens x of width C, and H heads of width D. ReiT draws one more token r
for each image, sends it through the layer's own key and value projections, and adds

    R(X, r)[n, h] = (q_h(x_n) · k_h(r)) v_h(r)

to the output of each head h. Training takes a Gaussian token r₁. Inference also searches for an r₂
whose input gradient opposes that of r₁ (S1–S7 of the supplement), and a coin picks one of the two.

R is affine in X, so neither its factors nor the search need an image. derivation.py has S1–S7 as
they are written, and the tests compare the two.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Weights(NamedTuple):
    """A layer's projections, head by head. The search takes those of L layers, stacked in front."""

    q: Tensor  # (H, D, C), as are k and v
    k: Tensor
    v: Tensor
    q_bias: Tensor  # (H, 1, D), as are the other two
    k_bias: Tensor
    v_bias: Tensor


class Factors(NamedTuple):
    """After the output projection Wo, R is Σ_h (X A_h + a_h) B_hᵀ: an update of rank H."""

    A: Tensor  # (images, H, C): Wq_hᵀ k_h(r)
    a: Tensor  # (images, H, 1): bq_h · k_h(r)
    B: Tensor  # (images, H, C): Wo_h v_h(r)


def factors(w: Weights, wo: Tensor, r: Tensor) -> Factors:
    """R's factors for the tokens r (images, C). `wo` (C, H·D) is the output projection's matrix."""
    heads = w.q.shape[0]
    r = r.expand(heads, -1, -1)
    k = torch.baddbmm(w.k_bias, r, w.k.mT)  # (H, images, D)
    v = torch.baddbmm(w.v_bias, r, w.v.mT)
    return Factors(
        A=torch.bmm(k, w.q).transpose(0, 1),
        a=torch.bmm(k, w.q_bias.mT).transpose(0, 1),
        B=torch.bmm(v, wo.T.unflatten(0, (heads, -1))).transpose(0, 1),
    )


def add_term(
    attended: Tensor, x: Tensor, term: Factors, scale: float = 1.0, out: Tensor | None = None
) -> Tensor:
    """`attended` + `scale` R(X, r), where `attended` is the layer's output for x (images, N, C)."""
    scores = torch.baddbmm(term.a, term.A, x.mT).mT  # q_h(x_n) · k_h(r), (images, N, H)
    return torch.baddbmm(attended, scores, term.B, alpha=scale, out=out)


class Opposition(NamedTuple):
    """S5, the objective of the search, as a function of r₂.

    S1–S3: every row of ∂ mean(R) / ∂X is a multiple of g(r) = Σ_h s_h(r) Wq_hᵀ k_h(r), where
    s_h(r) is the sum of the entries of v_h(r). So S4 and S5 come to

        g(r₁) · g(r₂) = Σ_h p_h s_h,    with p_h = a_h · r₂ + p0_h and s_h = c_h · r₂ + s0_h.
    """

    a: Tensor  # (L, images, H, C)
    p0: Tensor  # (L, images, H)
    c: Tensor  # (L, H, C)
    s0: Tensor  # (L, 1, H)


def opposition(w: Weights, r1: Tensor) -> Opposition:
    """S1–S5 against the tokens r₁ (L, images, C), in L layers at once."""
    heads = w.q.shape[1]
    wq, wk = w.q.flatten(1, 2), w.k.flatten(1, 2)  # (L, H·D, C)
    k_bias = w.k_bias.transpose(1, 2)  # (L, 1, H, D)
    c, s0 = w.v.sum(2), w.v_bias.sum(-1).mT
    k1 = (r1 @ wk.mT).unflatten(-1, (heads, -1)) + k_bias  # k_h(r₁), (L, images, H, D)
    s1 = r1 @ c.mT + s0  # s_h(r₁), (L, images, H)
    g1 = (s1[..., None] * k1).flatten(-2) @ wq  # S2: g(r₁), (L, images, C)
    u = (g1 @ wq.mT).unflatten(-1, (heads, -1))  # u_h = Wq_h g(r₁), so that p_h = u_h · k_h(r₂)
    a = (u.transpose(1, 2) @ w.k).transpose(1, 2)
    return Opposition(a.contiguous(), (u * k_bias).sum(-1), c, s0)


def s7(objective: Opposition, r2: Tensor) -> Tensor:
    """S6 and S7: the objective's gradient at r₂, which is Σ_h s_h a_h + p_h c_h.

    The supplement's constant factor is left out. It is so small that Adam's epsilon would hide it.
    """
    a, p0, c, s0 = objective
    p = (r2.unsqueeze(2) @ a.mT).squeeze(2) + p0  # (L, images, H)
    s = s0.baddbmm(r2, c.mT)
    return (s.unsqueeze(2) @ a).squeeze(2).baddbmm(p, c)


def search(
    r1: Tensor,
    r2: Tensor,
    w: Weights,
    std: float | Tensor,
    steps: int,
    step_size: Tensor,
    optimizer: str,
    renormalize: bool,
) -> Tensor:
    """r₂ after `steps` steps down S7, by the gradient's sign or by Adam.

    With `renormalize`, every step ends by centring r₂ and scaling it to the deviation σ = `std`.
    """
    objective, width = opposition(w, r1), r2.shape[-1]
    gain = std * ((width - 1) / width) ** 0.5  # layer_norm divides by the biased deviation
    first = second = r2.new_zeros(())  # Adam's moments
    for step in range(1, steps + 1):
        gradient = s7(objective, r2)
        if optimizer == "sign":
            direction = gradient.sign()
        else:
            first = 0.9 * first + 0.1 * gradient
            second = 0.999 * second + 0.001 * gradient**2
            direction = first / (1 - 0.9**step) / ((second / (1 - 0.999**step)).sqrt() + 1e-8)
        r2 = r2.addcmul(step_size, direction, value=-1)
        if renormalize:
            r2 = F.layer_norm(r2, (width,), eps=1e-30).mul_(gain)
    return r2


def training_token(noise: Tensor, std: float | Tensor) -> Tensor:
    """r₁ ~ N(0, σ²), from C standard normal values for each image."""
    return std * noise


def inference_token(noise: Tensor, w: Weights, std: float | Tensor, **settings: Any) -> Tensor:
    """r₁ or the searched r₂, by a fair coin, from 2C + 1 standard normal values for each image."""
    r1, r2 = training_token(noise[..., :-1], std).chunk(2, dim=-1)
    r2 = search(r1, r2, w, std, **settings)
    coin = noise[..., -1:] > 0
    return torch.where(coin, r2, r1)
