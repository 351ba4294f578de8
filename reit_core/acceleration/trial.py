"""Check a compiled pass against the eager one, on its first batch."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from reit_core.acceleration.graphs import Run
from reit_core.runtime.seeds import seeded

FLOAT32_TOLERANCE = 1e-3  # TF32 convolutions and reordered sums stay below it
ROUNDING_FACTOR = 3  # under autocast, a fast pass may err by this multiple of the eager one's error


class Trial:
    """One batch, and what the eager float32 pass makes of it. No run changes the model."""

    def __init__(self, model: nn.Module, exact: Run, images: Tensor, noise: Tensor) -> None:
        self.model, self.exact, self.noise = model, exact, noise
        self.images = images.detach().clone().requires_grad_(images.requires_grad)
        self.expected = self._answers(exact)

    def error(self, run: Run) -> float:
        """The worst relative error of the logits, the input gradient and the weights' gradient."""
        pairs = zip(self._answers(run), self.expected, strict=True)
        return torch.stack([_relative_error(*pair) for pair in pairs]).max().item()

    def require_close(self, run: Run, eager_error: float) -> float:
        error, allowed = self.error(run), max(FLOAT32_TOLERANCE, ROUNDING_FACTOR * eager_error)
        if not error <= allowed:
            raise ArithmeticError(f"off by {error:.1e} on its first batch, above {allowed:.1e}")
        return error

    def impurity(self) -> str | None:
        """Why a pass cannot be padded and repeated, or None if it can."""
        images = self.images.detach()
        half = (len(images) + 1) // 2
        with self._undone(), torch.no_grad():
            before = _global_generators(images.device)
            first = self.exact(images, self.noise)
            if _global_generators(images.device) != before:
                return "the model has noise of its own"
            second = self.exact(torch.cat([images[:half], 1 - images[half:]]), self.noise)
        if not torch.allclose(first[:half], second[:half], rtol=1e-5, atol=1e-6, equal_nan=True):
            return "the model has noise of its own, or mixes the images of a batch"
        return None

    def _answers(self, run: Run) -> list[Tensor]:
        """Each has a row for each image, but the weights' gradient is one row."""
        weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        inputs = [self.images] if self.images.requires_grad else []
        with self._undone():
            logits = run(self.images, self.noise)
            answers = [logits.detach()]
            if logits.requires_grad:
                # Unequal weights, or errors could cancel over the classes.
                loss = (logits * torch.linspace(-1, 2, logits.shape[1]).to(logits)).sum()
                parts = torch.autograd.grad(loss, inputs + weights, materialize_grads=True)
                answers += [part.flatten(1) for part in parts[: len(inputs)]]
                if weights:
                    answers.append(torch.cat([p.flatten() for p in parts[len(inputs) :]])[None])
        return answers

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """The same dropout in every run, and batch statistics put back after it."""
        saved = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        try:
            with seeded("trial", model=self.model):
                yield
        finally:
            for buffer, before in saved:
                buffer.data.copy_(before)  # `.data`, or an earlier pass's backward would object


def _relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """The error that nine rows in ten stay within, against the size of a typical row.

    The worst rows are excused, but not a NaN: rounding can flip a sign in the search for r₂, and
    that image then has another token, just as valid.
    """
    size = expected.double().square().sum(1).mean().sqrt().clamp(min=1e-30)
    errors = (actual.double() - expected.double()).norm(dim=1) / size
    return errors.quantile(0.9).where(errors.isfinite().all(), torch.nan)


def _global_generators(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return pickle.dumps(([s.tolist() for s in states], random.getstate(), np.random.get_state()))
