"""Check a compiled pass against the eager one, on its first batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from reit_support.seeds import global_generators, seeded, states_of

Run = Callable[[Tensor, Tensor], Tensor]  # from images and noise to logits

FLOAT32_TOLERANCE = 1e-3  # TF32 convolutions and reordered sums stay below it
ROUNDING_FACTOR = 3  # under autocast, a fast pass may err by this multiple of the eager one's error
LOST_SHARE = 0.5  # but however large that is, it may not lose or gain this much of the answer


class Trial:
    """One batch, and what the eager float32 pass makes of it. No run changes the model."""

    def __init__(self, model: nn.Module, exact: Run, images: Tensor, noise: Tensor) -> None:
        self.model, self.exact, self.noise = model, exact, noise
        self.images = images.detach().clone().requires_grad_(images.requires_grad)
        self.expected = self._answers(exact)

    def errors(self, run: Run) -> Tensor:
        """The relative errors of the logits, the input gradient and the weights' gradient."""
        return self._compared(self._answers(run), _relative_error)

    def require_close(self, run: Run, eager_errors: Tensor | float) -> float:
        """The worst of `errors`. `eager_errors` are those of the eager pass in that precision."""
        answers = self._answers(run)
        errors = self._compared(answers, _relative_error)
        allowed = (ROUNDING_FACTOR * torch.as_tensor(eager_errors)).clamp(min=FLOAT32_TOLERANCE)
        worst = errors.max().item()
        if not (errors <= allowed).all() or (self._compared(answers, _lost) > LOST_SHARE).any():
            raise ArithmeticError(f"off by {worst:.1e} on its first batch")
        return worst

    def _compared(self, answers: list[Tensor], measure: Callable[..., Tensor]) -> Tensor:
        pairs = zip(answers, self.expected, strict=True)
        return torch.stack([measure(ours.double(), exact.double()) for ours, exact in pairs]).cpu()

    def impurity(self) -> str | None:
        """Why a pass cannot be split and padded, or None if it can."""
        images = self.images.detach()
        half = (len(images) + 1) // 2
        with self._undone(), torch.no_grad():
            generators = global_generators(images.device)
            before = states_of(generators)
            first = self.exact(images, self.noise)
            if states_of(generators) != before:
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
                # The first gradient decides whether a compiled pass allows several, as for FAB.
                parts = torch.autograd.grad(
                    loss, inputs + weights, retain_graph=not weights, materialize_grads=True
                )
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
    size = expected.square().sum(1).mean().sqrt().clamp(min=1e-30)
    errors = (actual - expected).norm(dim=1) / size
    return errors.quantile(0.9).where(errors.isfinite().all(), torch.nan)


def _lost(actual: Tensor, expected: Tensor) -> Tensor:
    """1 minus a typical row's projection on the expected one. It is 1 for zeros, or for noise.

    In bf16 the eager gradient can itself be off by half, and a multiple of that would allow zeros.
    """
    return (1 - (actual * expected).sum(1) / expected.square().sum(1)).nanmedian().abs()
