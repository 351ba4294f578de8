"""The witness of a training: its first loss and gradient, on a few images."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_core.method.entangling import token_settings
from reit_core.method.modes import token_mode
from reit_core.runtime.classifiers import classify
from reit_core.runtime.devices import frozen, in_mode, true_float32
from reit_core.runtime.seeds import seeded
from reit_core.runtime.witness import Witness, revisions, sketch, value_witness
from reit_core.training.objectives import Objective
from reit_core.training.settings import TrainSettings

IMAGES = 2  # each is shown clean, and at a random corner of the ε-ball


def first_step_witness(
    model: nn.Module, images: Tensor, labels: Tensor, settings: TrainSettings
) -> Witness:
    """The model, its gradients and the generators are left as they were.

    The trainer's attack is witnessed apart, on a tiny model in float64. On the real one it would
    take too long, and another processor's rounding would flip some of its signs.
    """
    return (
        revisions("layer", "trainer")
        | value_witness("the tokens' settings", token_settings(model))
        | _first_pass(model, images[:IMAGES], labels[:IMAGES], settings.eps)
        | {"our training objective": _objective_on_a_tiny_model(settings)}
    )


def _first_pass(model: nn.Module, x: Tensor, y: Tensor, eps: float) -> Witness:
    with seeded("witness", model=model), true_float32(x.device), token_mode(model, "single"):
        corners = (x + eps * torch.randn_like(x).sign()).clamp(0, 1)
        x, y = torch.cat([x, corners]), y.repeat(2).long()
        with frozen(model), torch.no_grad():
            logits = sketch(classify(model, x))
        with _trial_step(model):
            loss = F.cross_entropy(classify(model, x), y)
            loss.backward()
            gradient = sketch(*(p.grad for p in model.parameters() if p.grad is not None))
    # A GPU draws other random numbers than a CPU, so their parts are named apart.
    parts = {"logits": logits, "loss": sketch(loss), "gradient": gradient}
    return {f"the model's first {name} on {x.device.type}": parts[name] for name in parts}


@contextmanager
def _trial_step(model: nn.Module) -> Iterator[None]:
    """Training mode, after which the modes, buffers and gradients are put back."""
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    try:
        model.zero_grad()
        with in_mode(model, training=True), torch.enable_grad():
            yield
    finally:
        for name, buffer in model.named_buffers():
            buffer.data = buffers.get(name, buffer)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _objective_on_a_tiny_model(settings: TrainSettings) -> list[float]:
    with seeded("witness"), torch.enable_grad():
        layers = nn.Flatten(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 3)
        model = nn.Sequential(*layers).to("cpu", torch.float64)
        x = torch.rand(3, 3, 2, 2, dtype=torch.float64, device="cpu")
        loss = Objective(model, settings)(x, torch.arange(3, device="cpu"), settings.eps)
        return sketch(loss, *torch.autograd.grad(loss, list(model.parameters())))
