"""Time DeiT-T's float32 passes with its linear layers through MKL, and through oneDNN.

python benchmarks/products.py (on an idle machine)
"""

import timeit
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_core import build_classifier
from reit_core.acceleration import products
from reit_support.devices import describe


def images_a_second(run: Callable[[Tensor], Tensor], gradient: bool) -> float:
    x = torch.rand(64, 3, 32, 32, requires_grad=gradient)

    def job() -> None:
        logits = run(x)
        if gradient:
            torch.autograd.grad(logits.sum(), x)

    return len(x) / min(timeit.repeat(job, number=1, repeat=5))


if __name__ == "__main__":
    model = build_classifier("deit_t", 10).eval().requires_grad_(False)
    print(describe(torch.device("cpu")))
    print(f"{'':<8}{'GFLOP/s':>9}{'passes/s':>10}{'gradients/s':>13}")
    for name, linear, run in (
        ("MKL", F.linear, model),
        ("oneDNN", products.convolved_linear, partial(products.convolving_pass, model)),
    ):
        forward, backward = (images_a_second(run, gradient) for gradient in (False, True))
        rate = products.product_rate(linear) / 1e9
        print(f"{name:<8}{rate:>9.0f}{forward:>10.1f}{backward:>13.1f}")
    print(f"The attacks use {'oneDNN' if products.gains_from_convolving(model) else 'MKL'} here.")
