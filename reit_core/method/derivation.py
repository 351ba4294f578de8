"""S1–S7 as the supplement writes them, through autograd, and then layer.py's closed forms of them.

The supplement's d is the number of tokens N, and its n and m are both the width C. `qkv` is the one
linear layer that gives q, k and v. x has the shape (B, N, C) and a token (B, C), for B images that
do not affect each other.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.draws import Draw, search_arguments, without_autocast
from reit_core.method.entangle import entangled_layers, token_mode
from reit_core.method.layer import Opposition, Weights, add_term, factors, opposition, s7, search
from reit_core.method.settings import Optimizer, TokenSettings


def literal_term(qkv: nn.Linear, heads: int, x: Tensor, r: Tensor, *, scale: float = 1.0) -> Tensor:
    """R(X, r) as it is defined, through the q of every token. Shape (B, N, C)."""
    q, _, _ = split_heads(qkv(x), heads)  # (B, N, H, D)
    _, k, v = split_heads(qkv(r[:, None]), heads)  # (B, 1, H, D)
    return (scale * (q * k).sum(-1, keepdim=True) * v).flatten(-2)


def split_heads(projected: Tensor, heads: int) -> tuple[Tensor, ...]:
    """q, k and v, each (..., H, D), from the output of a qkv projection."""
    return projected.unflatten(-1, (3, heads, -1)).unbind(-3)


def s1_entry(qkv: nn.Linear, heads: int, x: Tensor, r: Tensor, s: int, t: int) -> Tensor:
    """S1: ∂R[i, j] / ∂x[s, t], averaged over every i and j. Shape (B,)."""
    direction = torch.zeros_like(x)
    direction[:, s, t] = 1
    _, derivative = torch.autograd.functional.jvp(
        lambda x: literal_term(qkv, heads, x, r), x, direction
    )
    return derivative.mean((1, 2))


@torch.enable_grad()
def s2_input_gradient(
    qkv: nn.Linear, heads: int, x: Tensor, r: Tensor, *, scale: float = 1.0
) -> Tensor:
    """S2 for r₁, and S3 for r₂: G(r) = ∂ mean(R) / ∂X. Shape (B, N, C)."""
    x = x.detach().requires_grad_().clone()  # torch's counter of operations fails on a leaf
    mean_term = literal_term(qkv, heads, x, r, scale=scale).mean((1, 2))
    return torch.autograd.grad(mean_term.sum(), x, create_graph=r.requires_grad)[0]


s3_input_gradient = s2_input_gradient


def s4_product(
    qkv: nn.Linear, heads: int, x: Tensor, r1: Tensor, r2: Tensor, *, scale: float = 1.0
) -> Tensor:
    """S4: f = G(r₁) ⊙ G(r₂). Shape (B, N, C)."""
    first = s2_input_gradient(qkv, heads, x, r1, scale=scale)
    return first * s3_input_gradient(qkv, heads, x, r2, scale=scale)


def s5_objective(
    qkv: nn.Linear, heads: int, x: Tensor, r1: Tensor, r2: Tensor, *, scale: float = 1.0
) -> Tensor:
    """S5: what the search minimises. f is a matrix, so S6 takes its mean. Shape (B,)."""
    return s4_product(qkv, heads, x, r1, r2, scale=scale).mean((1, 2))


def s6_entry(qkv: nn.Linear, heads: int, x: Tensor, r1: Tensor, r2: Tensor, k: int) -> Tensor:
    """S6: ∂f[s, t] / ∂r₂[k], averaged over every s and t. Shape (B,)."""
    direction = torch.zeros_like(r2)
    direction[:, k] = 1
    _, derivative = torch.autograd.functional.jvp(
        lambda r2: s4_product(qkv, heads, x, r1, r2), r2, direction
    )
    return derivative.mean((1, 2))


@torch.enable_grad()
def s7_literal(
    qkv: nn.Linear, heads: int, x: Tensor, r1: Tensor, r2: Tensor, *, scale: float = 1.0
) -> Tensor:
    """S7: S6 for every k at once. Shape (B, C)."""
    r2 = r2.detach().requires_grad_()
    return torch.autograd.grad(s5_objective(qkv, heads, x, r1, r2, scale=scale).sum(), r2)[0]


def literal_search(
    qkv: nn.Linear,
    heads: int,
    x: Tensor,
    r1: Tensor,
    r2: Tensor,
    *,
    std: float = 0.1,
    steps: int = 10,
    step_size: float = 0.01,
) -> Tensor:
    """Sign steps down S7, each by double autograd on the activations."""
    for _ in range(steps):
        r2 = r2 - step_size * s7_literal(qkv, heads, x, r1, r2).sign()
        r2 = std * (r2 - r2.mean(-1, keepdim=True)) / r2.std(-1, keepdim=True)
    return r2


@contextmanager
def searching_literally(model: nn.Module) -> Iterator[None]:
    """Run an entangled model with `literal_search` in every layer, to count or time it."""

    def replace_draw(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        settings, r1 = layer.sampler.settings, layer.draw.values
        r2 = literal_search(
            layer.qkv,
            layer.num_heads,
            inputs[0],
            r1,
            settings.std * torch.randn_like(r1),
            std=settings.std,
            steps=settings.steps,
            step_size=settings.step_size,
        )
        layer.draw = Draw("entangled", torch.where(torch.rand_like(r1[:, :1]) < 0.5, r1, r2))

    with token_mode(model, "single"), ExitStack() as hooks:
        for layer in entangled_layers(model):
            hooks.enter_context(layer.register_forward_pre_hook(replace_draw))
        yield


# The closed forms, with the same arguments as the functions above.


def entangled_term(
    qkv: nn.Linear, heads: int, x: Tensor, r: Tensor, *, scale: float = 1.0
) -> Tensor:
    """R(X, r) of shape (B, N, C), for x of shape (B, N, C) and one token (B, C) per image."""
    no_projection = torch.eye(qkv.out_features // 3, dtype=x.dtype, device=x.device)
    images = max(len(x), len(r))  # one image may meet many tokens, and one token many images
    term = factors(_weights(qkv, heads), no_projection, r.expand(images, -1))
    return add_term(x.new_zeros(()), x.expand(images, -1, -1), term, scale)


def s7_gradient(
    qkv: nn.Linear, heads: int, r1: Tensor, r2: Tensor, num_tokens: int, *, scale: float = 1.0
) -> Tensor:
    """S7 in closed form, with its constant: ∂ mean(G(r₁) ⊙ G(r₂)) / ∂r₂, of shape (B, C)."""
    constant = scale**2 / (qkv.in_features * (num_tokens * qkv.out_features // 3) ** 2)
    return constant * s7(_opposition(qkv, heads, r1), r2[None])[0]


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
    optimizer: Optimizer = "sign",
    renormalize: bool = True,
) -> Tensor:
    """Move r2 (B, C) so that its input gradient opposes r1's. The result is a constant."""
    settings = TokenSettings(std, steps, step_size, optimizer, renormalize=renormalize)
    with without_autocast(r1):
        arguments = search_arguments([_weights(qkv, heads)], [settings], r1)
        return search(r1[None], r2[None], **arguments)[0].detach()


@torch.no_grad()
def true_minimum(qkv: nn.Linear, heads: int, r1: Tensor, *, std: float = 0.1) -> Tensor:
    """The least g(r₁) · g(r₂) over centred r₂ of deviation `std`. Shape (B,).

    A quadratic on a sphere has no duality gap, so bisection on one multiplier solves it.
    """
    a, p0, c, s0 = (part[0] for part in _opposition(qkv, heads, r1.double()))
    width = r1.shape[-1]
    basis = torch.linalg.eigh(torch.eye(width).to(a) - 1 / width)[1][:, 1:]  # centred vectors
    a, c = a @ basis, c @ basis
    curvature, axes = torch.linalg.eigh((a.mT @ c + c.mT @ a) / 2)
    slope = (((p0 @ c)[:, None] + s0 @ a) @ axes).squeeze(1) / 2
    radius = std * (width - 1) ** 0.5
    gaps = curvature - curvature[:, :1]
    low = torch.full_like(gaps[:, :1], 1e-150)
    high = low + slope.norm(dim=-1, keepdim=True) / radius
    for _ in range(100):
        shift = (low + high) / 2
        outside = (slope / (gaps + shift)).norm(dim=-1, keepdim=True) > radius
        low, high = torch.where(outside, shift, low), torch.where(outside, high, shift)
    dual = (curvature[:, 0] - high[:, 0]) * radius**2 - (slope**2 / (gaps + high)).sum(-1)
    return (dual + (p0 * s0).sum(-1)).to(r1.dtype)


def _weights(qkv: nn.Linear, heads: int) -> Weights:
    bias = qkv.weight.new_zeros(qkv.out_features) if qkv.bias is None else qkv.bias
    return Weights(*qkv.weight.unflatten(0, (3, heads, -1)), *bias.view(3, heads, 1, -1))


def _opposition(qkv: nn.Linear, heads: int, r1: Tensor) -> Opposition:
    one_layer = Weights(*(part[None].to(r1.dtype) for part in _weights(qkv, heads)))
    return opposition(one_layer, r1[None])
