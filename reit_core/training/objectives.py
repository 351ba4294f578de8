"""The four ways of training in the paper: natural, FGSM, PGD and TRADES.

f is the model, x the images in [0, 1], y their labels, and x′ the attacked images, with
‖x′ − x‖∞ ≤ ε. CE is the cross-entropy. Every pass of f draws a new token r₁ in each layer.

    natural     CE(f(x), y)
    FGSM, PGD   CE(f(x′), y),                           where x′ raises CE(f(x′), y)
    TRADES      CE(f(x), y) + β KL(f(x) ‖ f(x′)),       where x′ raises the KL divergence
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

Model = Callable[[Tensor], Tensor]  # from images to logits


def ascend(
    loss: Callable[[Tensor], Tensor], x: Tensor, start: Tensor, eps: float, size: float, steps: int
) -> Tensor:
    """Sign steps up `loss` from x + start, inside the ε-ball and [0, 1]."""
    low, high = (x - eps).clamp(min=0), (x + eps).clamp(max=1)
    adversarial = (x + start).clamp(low, high)
    for _ in range(steps):
        (gradient,) = torch.autograd.grad(loss(adversarial.requires_grad_()), adversarial)
        adversarial = adversarial.detach().add(gradient.sign(), alpha=size).clamp(low, high)
    return adversarial


def fgsm(f: Model, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """x′ after one step of ε."""
    return ascend(lambda z: cross_entropy(f, z, y), x, torch.zeros_like(x), eps, eps, 1)


def fgsm_from_random_start(f: Model, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """x′ after one step of 1.25ε from a random point. It is our cheap stand-in for PGD."""
    start = torch.empty_like(x).uniform_(-eps, eps)
    return ascend(lambda z: cross_entropy(f, z, y), x, start, eps, 1.25 * eps, 1)


def noisy_fgsm(f: Model, x: Tensor, y: Tensor, eps: float) -> Tensor:
    """x′ for N-FGSM (de Jorge et al., 2022): noise within ±2ε, and one step of ε from there.

    It alone leaves the ε-ball, and that keeps a long run from catastrophic overfitting.
    """
    noisy = x + torch.empty_like(x).uniform_(-2 * eps, 2 * eps)
    return fgsm(f, noisy.clamp(0, 1), y, eps)


def pgd(f: Model, x: Tensor, y: Tensor, eps: float, steps: int) -> Tensor:
    """x′ after `steps` steps of ε/4 from a random point."""
    start = torch.empty_like(x).uniform_(-eps, eps)
    return ascend(lambda z: cross_entropy(f, z, y), x, start, eps, eps / 4, steps)


def trades_attack(f: Model, x: Tensor, eps: float, steps: int) -> Tensor:
    """x′ for TRADES. It starts a little way from x, where the divergence has no gradient."""
    clean, start = f(x), 0.001 * torch.randn_like(x)
    return ascend(lambda z: divergence(clean, f(z)), x, start, eps, eps / 4, steps)


def cross_entropy(f: Model, x: Tensor, y: Tensor) -> Tensor:
    """The loss of natural training on x, and of FGSM and PGD training on x′."""
    return F.cross_entropy(f(x), y)


def trades_loss(f: Model, x: Tensor, adversarial: Tensor, y: Tensor, beta: float) -> Tensor:
    clean = f(x)
    robustness = divergence(clean, f(adversarial))
    return F.cross_entropy(clean, y) + beta * robustness


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """KL(clean ‖ attacked) between the softmaxes of two sets of logits, averaged over the batch."""
    return F.kl_div(
        attacked.log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True
    )
