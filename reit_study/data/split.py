"""A split: images in the order of their pixels' hashes, in memory or streamed."""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torchvision.transforms import RandomResizedCrop

from reit_core.training.inputs import ImageSet
from reit_study.data.images import Size, Source, decode, resized, stored_shape, to_pixels
from reit_study.data.limits import require_room
from reit_study.data.sources import Labelled
from reit_support.files import read_json, write_json
from reit_support.progress import progress_bar
from reit_support.seeds import digest

LARGEST_IN_MEMORY = 64  # px; larger images stream from their files


@dataclass
class Split(ImageSet):
    """Pairs of a float image in [0, 1] and its label."""

    images: Tensor | list[Source]  # uint8 (N, C, H, W), or files that are decoded on demand
    labels: Tensor
    hashes: list[str]
    size: Size
    channels: int = 3  # of a streamed image

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        if not isinstance(image, Tensor):
            image = to_pixels(decode(image), self.size)[: self.channels]
        return image / 255, int(self.labels[index])

    def random_crop(self, index: int) -> tuple[Tensor, int]:
        """A streamed image under the paper's random resized crop."""
        assert not isinstance(self.images, Tensor)
        image = RandomResizedCrop(self.size)(decode(self.images[index]))
        return to_pixels(image, self.size) / 255, int(self.labels[index])

    def take(self, indices: Sequence[int]) -> "Split":
        rows, images = list(indices), self.images
        images = images[rows] if isinstance(images, Tensor) else [images[row] for row in rows]
        hashes = [self.hashes[row] for row in rows]
        return replace(self, images=images, labels=self.labels[rows], hashes=hashes)

    def as_grey(self) -> "Split | None":
        """The images with one channel, or None if some have colour. Files are read as RGB."""
        if not isinstance(self.images, Tensor):
            has_colour = any(stored_shape(image)[0] > 1 for image in self.images)
            return None if has_colour else replace(self, channels=1)
        first = self.images[:, :1]
        return replace(self, images=first) if (self.images == first).all() else None

    def head(self, count: int | None) -> "Split":
        """The first images: a fair sample, as the order is that of the pixels' hashes."""
        return self.take(range(len(self))[:count])

    @property
    def digest(self) -> str:
        return digest(self.hashes, self.labels)


def ordered(found: Labelled, size: Size) -> Split:
    """Decode every image once, so that a bad one is named now, and sort by the pixels' hashes."""
    images, labels = found
    if not isinstance(images, Tensor) and max(size) <= LARGEST_IN_MEMORY:
        images = _decoded(images, size)
    hashes = (
        list(map(_hash, images.numpy())) if isinstance(images, Tensor) else _index(images, size)
    )
    order = sorted(range(len(labels)), key=lambda row: (hashes[row], labels[row]))
    return Split(images, torch.tensor(labels, dtype=torch.long), hashes, size).take(order)


def _decoded(sources: list[Source], size: Size) -> Tensor:
    shape = (len(sources), 3, *size)
    require_room(f"A split at {max(size)} px", len(sources), math.prod(shape))
    pixels = np.empty(shape, np.uint8)
    with progress_bar("reading images", len(sources), "image") as bar:
        for row, source in enumerate(sources):
            pixels[row] = resized(decode(source), size)
            bar.update()
    return torch.from_numpy(pixels)


def _hash(pixels: np.ndarray) -> str:
    return hashlib.sha256(pixels.tobytes()).hexdigest()[:16]


def _index(sources: list[Source], size: Size) -> list[str]:
    """The hashes of streamed images. They are cached until a file's size or date changes."""
    stamps = hashlib.sha256(str(size).encode())
    for source in sources:
        stamps.update(_stamp(source))
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    index = cache / "reit" / f"{stamps.hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        return read_json(index, "image index")["hashes"]
    hashes: list[str] = []
    with ThreadPoolExecutor() as pool, progress_bar("reading images", len(sources), "image") as bar:
        for start in range(0, len(sources), 256):
            batch = sources[start : start + 256]
            hashes += pool.map(lambda source: _hash(resized(decode(source), size)), batch)
            bar.update(len(batch))
    with suppress(OSError):  # a read-only home costs time and nothing else
        write_json(index, "image index", {"hashes": hashes})
    return hashes


def _stamp(source: Source) -> bytes:
    if isinstance(source, Path):
        status = source.stat()
        return os.fsencode(f"{source.absolute()} {status.st_size} {status.st_mtime_ns}")
    if isinstance(source, np.ndarray):
        return str(source.shape).encode() + source.tobytes()
    return source.content


def hold_out(images: Split, count: int, every_class: bool) -> tuple[Split, Split]:
    """Training images, and for validation the first `count`, and perhaps each class's first."""
    is_held = torch.arange(len(images)) < count
    if every_class:
        _, first_rows, sizes = np.unique(images.labels, return_index=True, return_counts=True)
        is_held[first_rows[sizes > 1]] = True
    train, held = (side.nonzero().flatten().tolist() for side in (~is_held, is_held))
    return images.take(train), images.take(held)


def split_off(images: Split) -> tuple[Split, Split]:
    """Training images, and every fifth image of each class for testing."""
    seen: Counter[int] = Counter()
    is_test: dict[str, bool] = {}  # by hash, so that copies of one image stay on one side
    for image_hash, label in zip(images.hashes, images.labels.tolist(), strict=True):
        if image_hash not in is_test:
            seen[label] += 1
            is_test[image_hash] = seen[label] % 5 == 2
    rows = range(len(images))
    train, test = ([r for r in rows if is_test[images.hashes[r]] == side] for side in (False, True))
    return images.take(train), images.take(test)
