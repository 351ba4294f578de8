"""The model under attack, and the checks on what goes into it and comes out."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from reit_core.runtime.devices import device_of
from reit_core.runtime.seeds import seeded


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's lead over the best other. Negative is wrong."""
    others = logits.scatter(1, labels[:, None], -torch.inf).amax(1)
    return logits.gather(1, labels[:, None])[:, 0] - others


class Images:
    """Tensors or a Dataset, read a slice at a time and checked."""

    def __init__(self, images: Any, labels: Any) -> None:
        self.dataset = images if labels is None else None
        if labels is None and hasattr(images, "shape"):
            raise ValueError("Give labels with a tensor of images, or give a Dataset.")
        if labels is not None:
            self.tensors = torch.as_tensor(images), torch.as_tensor(labels)
            if self.tensors[1].shape != (len(images),):
                shape = tuple(self.tensors[1].shape)
                raise ValueError(f"{len(images)} images need as many labels, not shape {shape}.")
        self.count = len(images)
        if self.count == 0:
            raise ValueError("There are no images to evaluate.")

    def read(self, start: int, size: int) -> tuple[Tensor, Tensor]:
        if self.dataset is None:
            x, y = (part[start : start + size] for part in self.tensors)
        else:
            with seeded("reading", start):  # a random transform gives every attack the same image
                rows = range(start, min(start + size, self.count))
                x, y = default_collate([self.dataset[row] for row in rows])
        if x.ndim != 4 or not x.is_floating_point():
            raise ValueError(
                f"Images must be floats in [0, 1] of shape (N, C, H, W), not {x.dtype} "
                f"of shape {tuple(x.shape)}. Divide bytes by 255."
            )
        if not 0 <= x.min() <= x.max() <= 1:
            raise ValueError(
                f"Images must lie in [0, 1], but run from {x.min():g} to {x.max():g}. "
                "Normalise inside the model."
            )
        if y.is_floating_point():
            raise ValueError(f"Labels must be whole class numbers, not {y.dtype}.")
        return x.detach().clone(memory_format=torch.contiguous_format), y.long().clone()


class Target(nn.Module):
    """Passes any number of images through the model, `batch_size` at a time."""

    def __init__(self, model: nn.Module, batch_size: int, probe: Tensor) -> None:
        super().__init__()
        self.device = device_of(model, probe.device)
        floats = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
        self.dtype = next(floats, probe).dtype
        if self.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"{self.dtype} would round the perturbations. Use model.float().")
        # torchattacks reads the device from the first parameter, and a model may have none.
        self.anchor = nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)
        self.model, self.batch_size = model, batch_size
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)
        with seeded("probe", model=model):
            # Many passes, since a model may flip one coin for a whole batch.
            answers = [self(probe.to(self.device, self.dtype)) for _ in range(16)]
        self.require_finite()
        self.classes = answers[0].shape[1]
        self.random = any(not torch.equal(answers[0], other) for other in answers[1:])

    def train(self, mode: bool = True) -> Self:
        """Does nothing: torchattacks calls it after an attack, and would turn off the search."""
        return self

    def forward(self, x: Tensor) -> Tensor:
        answers = [self.model(piece) for piece in x.split(self.batch_size)]
        first = answers[0]
        if not isinstance(first, Tensor) or first.ndim != 2 or first.shape[1] < 2:
            raise ValueError("The model must return one tensor of logits, (images, 2 or more).")
        logits = torch.cat(answers)
        self.finite = self.finite & logits.isfinite().all()
        return logits

    def require_finite(self) -> None:
        if not self.finite:
            raise ValueError("The model returned non-finite logits (NaN or infinity).")

    @torch.no_grad()
    def score(self, x: Tensor, y: Tensor, draws: int) -> tuple[Tensor, Tensor]:
        """For each image, how many of `draws` passes are right, and their mean margin."""
        correct, margins = torch.zeros_like(y), x.new_zeros(len(x))
        for _ in range(draws):
            logits = self(x)
            correct += logits.argmax(1) == y
            margins += margin(logits, y) / draws
        self.require_finite()
        return correct, margins
