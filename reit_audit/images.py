"""Read and check the images under attack, from tensors, a Dataset or a DataLoader."""

import zlib
from collections.abc import Callable, Iterable, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    RandomSampler,
    SubsetRandomSampler,
    default_collate,
)

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_support.batches import as_images, check_pixels, class_numbers, images_and_labels
from reit_support.seeds import seeded

BLOCK = 32  # images of a Dataset that are read under one seed


class Chunk(NamedTuple):
    """Consecutive images and their labels. `start` is the number of the first."""

    start: int
    x: Tensor
    y: Tensor

    def split(self, size: int) -> list["Chunk"]:
        offsets = range(0, len(self.x), size)
        return [Chunk(self.start + i, self.x[i : i + size], self.y[i : i + size]) for i in offsets]

    def to(self, device: torch.device, dtype: torch.dtype) -> "Chunk":
        """A copy, so that an attack that works in place cannot change another's images."""
        return Chunk(self.start, self.x.to(device, dtype, copy=True), self.y.to(device))


class Images:
    """A Dataset, or that of a DataLoader, is read on demand. Other batches are read at once."""

    def __init__(self, images: Any, labels: Any) -> None:
        self.dataset: Any = None
        self.collate: Callable[[list[Any]], Any] = default_collate
        if labels is not None:
            self._hold(images, labels)
        elif hasattr(images, "shape"):
            raise ValueError("Give labels with a tensor of images, or give a Dataset.")
        elif isinstance(images, IterableDataset):
            self._hold_batches(DataLoader(images, BLOCK))
        elif isinstance(images, DataLoader):
            self._follow(images)
        elif isinstance(images, Sized) and hasattr(images, "__getitem__"):
            self.dataset, self.rows = images, list(range(len(images)))
        elif isinstance(images, Iterable):
            self._hold_batches(images)
        else:
            raise ValueError(f"Give images and labels, a Dataset or a DataLoader, not {images!r}.")
        self.count = len(self.rows)
        if self.count == 0:
            raise ValueError("There are no images to evaluate.")

    def read(self, start: int, size: int) -> tuple[Tensor, Tensor]:
        stop = min(start + size, self.count)
        if self.dataset is None:
            x, y = (part[start:stop] for part in self.tensors)
        else:
            first = start - start % BLOCK
            blocks = [self._block(block) for block in range(first, stop, BLOCK)]
            x, y = (
                torch.cat(parts)[start - first : stop - first]
                for parts in zip(*blocks, strict=True)
            )
        check_pixels(x, "Images")
        x, y = (part.detach().clone(memory_format=torch.contiguous_format) for part in (x, y))
        return x, y

    def _block(self, start: int) -> tuple[Tensor, Tensor]:
        with seeded("reading", start):  # a random transform gives every attack the same image
            items = [self.dataset[row] for row in self.rows[start : start + BLOCK]]
            try:
                batch = self.collate(items)
            except (TypeError, RuntimeError) as error:
                raise ValueError(
                    f"The Dataset's images must be tensors of one size, as ToTensor gives: {error}"
                ) from None
        return images_and_labels(batch)

    def _hold(self, images: Any, labels: Any) -> None:
        if isinstance(images, DataLoader | torch.utils.data.Dataset):
            raise ValueError(f"A {type(images).__name__} brings its own labels, so give no others.")
        x = as_images(images)
        self.tensors, self.rows = (x, class_numbers(labels, len(x))), list(range(len(x)))

    def _hold_batches(self, batches: Iterable[Any]) -> None:
        with seeded("reading"):
            pairs = [images_and_labels(batch) for batch in batches]
        if not pairs:
            raise ValueError("There are no images to evaluate.")
        self._hold(*(torch.cat(parts) for parts in zip(*pairs, strict=True)))

    def _follow(self, loader: DataLoader[Any]) -> None:
        if loader.batch_size is None or isinstance(loader.dataset, IterableDataset):
            self._hold_batches(loader)
            return
        self.dataset, self.collate = loader.dataset, loader.collate_fn
        with seeded("reading"):
            self.rows = [int(row) for row in loader.sampler]
        if isinstance(loader.sampler, RandomSampler | SubsetRandomSampler):
            self.rows.sort()  # so that two models' results pair image by image


def marks(x: Tensor, y: Tensor) -> str:
    """A checksum of four hex digits for each image and label, to check that two results pair."""
    pixels = x.float().cpu().contiguous().numpy()
    sums = (zlib.crc32(image.data, label) for image, label in zip(pixels, y.tolist(), strict=True))
    return "".join(f"{value & 0xFFFF:04x}" for value in sums)


def check_bound(attack: Attack, adversarial: Tensor, chunk: Chunk, ball: Ball) -> None:
    """Refuse attacked images that are not valid, or are further than ε from the clean ones."""
    if not attack.is_own and not adversarial.isfinite().all():
        raise FloatingPointError(
            f"{attack.label} returned NaN. The model's gradient may be zero or not finite."
        )
    check_pixels(adversarial, f"The images of {attack.label}")
    change = adversarial.to(chunk.x) - chunk.x
    (outside,) = (~ball.holds(change)).nonzero(as_tuple=True)
    if attack.bounded and len(outside) > 0:
        row = int(outside[0])
        raise ValueError(
            f"{attack.label} breaks the bound: it moves image {chunk.start + row} by "
            f"{ball.size(change)[row]:.6g} in {ball.norm}, and eps is {ball.eps:.6g}. For an "
            "attack that has no bound, give reit_audit.Attack(..., bounded=False)."
        )
