"""Small pieces of an evaluation, which show whether a model or a user's attack has been edited."""

import uuid
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import Attack
from reit_audit.callables import Function
from reit_audit.target import Target, like_weights
from reit_core.runtime.classifiers import classify
from reit_core.runtime.devices import frozen, true_float32
from reit_core.runtime.seeds import digest, seeded
from reit_core.runtime.sources import function_digest, model_digest
from reit_core.runtime.witness import Witness, sketch

WITNESS_IMAGES = 4
WITNESS_CALLS = 128  # a user's attack is cut off once it has called the model this often


class _CutOff(BaseException):
    """Not an Exception, so that the attack's own error handling cannot swallow it."""


def model_witness(model: nn.Module, images: Tensor, eps: float, role: str = "model") -> Witness:
    """Seeded logits and the input gradient on the first images, and logits on attacked ones.

    The model and the generators are left as they were.
    """
    x = like_weights(model, images[:WITNESS_IMAGES])
    with frozen(model), true_float32(x.device), seeded("witness", model=model):
        logits, gradient = _logits_and_gradient(model, x)
        # A soft sign, so that another processor's rounding flips no pixel.
        uphill = (gradient / (gradient.abs().mean() + 1e-30)).tanh()
        noise = torch.rand(x.shape, dtype=torch.float32).to(x)
        moved = [x + eps * uphill, x + eps * (noise - 0.5).sign(), noise]
        with torch.no_grad():
            others = [classify(model, points.clamp(0, 1)) for points in moved]
    return {
        f"the {role}'s logits": sketch(logits),
        f"the {role}'s input gradient": sketch(gradient),
        f"the {role}'s logits on changed images": sketch(*others),
    }


def _logits_and_gradient(model: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient raises the last class over the first. It is zero if the model gives none."""
    with torch.enable_grad(), suppress(RuntimeError, TypeError):
        point = x.clone().requires_grad_()
        logits = classify(model, point)
        (gradient,) = torch.autograd.grad((logits[:, -1] - logits[:, 0]).sum(), point)
        return logits, gradient.nan_to_num(0, 0, 0)
    with torch.no_grad():
        return classify(model, x), torch.zeros_like(x)


def code_digest(model: nn.Module) -> str:
    """A digest of the `forward` methods and plain attributes of the modules that a user wrote."""
    functions = [module.function for module in model.modules() if isinstance(module, Function)]
    return digest(model_digest(model), [function_digest(function) for function in functions])


def attack_witness(
    attack: Attack,
    settings: Mapping[str, Any],
    model: nn.Module,
    images: Tensor,
    eps: float,
    norm: str,
) -> Witness:
    """The code and arguments of a user's attack, and what it does to the first images."""
    queries: list[Tensor] = []
    changes: list[Tensor] = []
    if attack.images is not None:
        given = digest(attack.images)
    else:
        assert callable(attack.search)
        x = like_weights(model, images[:WITNESS_IMAGES])
        with frozen(model), true_float32(x.device):
            target = model if isinstance(model, Target) else Target(model, WITNESS_IMAGES, x)
            try:
                queries, changes = _tried(attack, settings, target, x, Ball(eps, norm))
                given = function_digest(partial(attack.search, **settings))
            except Exception:  # it may need all the images. If it is faulty, the real run says so.
                given = f"cannot be vouched for {uuid.uuid4()}"
    return {
        f"the definition of {attack.label}": given,
        f"the first queries of {attack.label}": sketch(*queries),
        f"the first images of {attack.label}": sketch(*changes),
    }


def _tried(
    attack: Attack, settings: Mapping[str, Any], target: Target, x: Tensor, ball: Ball
) -> tuple[list[Tensor], list[Tensor]]:
    """A sketch of each batch that the attack shows the model, and its change if it finishes."""
    queries: list[Tensor] = []

    def record(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if len(queries) == WITNESS_CALLS:
            raise _CutOff
        queries.extend(torch.tensor(sketch(batch)) for batch in inputs[:1])

    with seeded("witness", model=target), torch.enable_grad():
        with torch.no_grad():
            y = target(x).argmax(1)  # with these labels, no image is broken from the start
        with target.register_forward_pre_hook(record), suppress(_CutOff):
            return queries, [attack.run(target, x, y, ball, settings).to(x) - x]
    return queries, []
