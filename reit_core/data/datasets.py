"""Training, validation and test splits that depend on the pixels and not on how they are stored."""

import hashlib
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_digits
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import RandomResizedCrop

from reit_core.data.images import Source, decode, to_pixels
from reit_core.data.sources import Found, Labelled, find_images, read_parquet
from reit_core.method.backbones import IMAGENET_STATISTICS
from reit_core.method.pretrained import hub_file
from reit_core.runtime.files import read_json, write_json
from reit_core.runtime.progress import progress_bar
from reit_core.runtime.seeds import digest

LARGEST_IN_MEMORY = 64  # px; larger images stream from their files
HUB = {"cifar10": ("uoft-cs/cifar10", "plain_text"), "cifar100": ("uoft-cs/cifar100", "cifar100")}
CIFAR10_DIGEST = "c24abb7e71b3d02e"
# By the number of classes and the first two of them.
STATISTICS = {
    (10, "airplane", "automobile"): ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    (100, "apple", "aquarium_fish"): ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


@dataclass
class Split(Dataset[tuple[Tensor, int]]):
    """Pairs of a float image in [0, 1] and its label."""

    images: Tensor | list[Source]  # uint8 (N, C, H, W), or files that are decoded on demand
    labels: Tensor
    hashes: list[str]
    size: int

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        image = self.images[index]
        pixels = image if isinstance(image, Tensor) else to_pixels(decode(image), self.size)
        return pixels / 255, int(self.labels[index])

    def random_crop(self, index: int) -> tuple[Tensor, int]:
        """A streamed image under the paper's random resized crop."""
        assert not isinstance(self.images, Tensor)
        image = RandomResizedCrop(self.size)(decode(self.images[index]))
        return to_pixels(image, self.size) / 255, int(self.labels[index])

    def take(self, indices: Sequence[int]) -> "Split":
        rows, images = list(indices), self.images
        images = images[rows] if isinstance(images, Tensor) else [images[row] for row in rows]
        return Split(images, self.labels[rows], [self.hashes[row] for row in rows], self.size)

    def head(self, count: int | None) -> "Split":
        """The first images: a fair sample, as the order is that of the pixels' hashes."""
        return self.take(range(len(self))[:count])

    @property
    def digest(self) -> str:
        return digest(self.hashes, self.labels)


@dataclass
class Data:
    name: str
    classes: list[str]
    statistics: tuple[Sequence[float], Sequence[float]]
    train: Split
    validation: Split
    test: Split


def load_data(
    source: str | os.PathLike[str] = "digits",
    *,
    image_size: int = 32,
    validation_images: int = 1000,
) -> Data:
    """The splits of "digits" (always 8 px), "cifar10", "cifar100", or a folder.

    Validation takes `validation_images` from the training set, and at most a tenth of it.
    Without a test split, a fifth of each class becomes one.
    """
    statistics: tuple[Sequence[float], Sequence[float]]
    if source == "digits":
        name, found, image_size, statistics = "digits", _digits(), 8, ((0.3,), (0.38,))
    else:
        name = str(source) if source in HUB else Path(source).expanduser().resolve().name
        found = _from_hub(name) if source in HUB else find_images(Path(source).expanduser())
        signature: Any = (len(found.classes), *found.classes[:2])
        statistics = STATISTICS.get(signature, IMAGENET_STATISTICS)
    train = _ordered(found.train, image_size)
    train, test = (train, _ordered(found.test, image_size)) if found.test else _split_off(train)
    if len(train) < 2 or not len(test):
        raise ValueError(
            f"{source} has too few images: {len(train)} to train, {len(test)} to test."
        )
    if digest(train.digest, test.digest) == CIFAR10_DIGEST:
        name = "CIFAR-10"
    elif name in ("CIFAR-10", "digits") and source != "digits":
        name += " (own copy)"  # only the real ones stand beside the paper's numbers
    held_out = max(1, min(validation_images, len(train) // 10))
    rest = train.take(range(held_out, len(train)))
    return Data(name, found.classes, statistics, rest, train.head(held_out), test)


def _digits() -> Found:
    digits = load_digits()
    images = (torch.from_numpy(digits.images)[:, None] * 255 / 16).round().byte()
    return Found(list("0123456789"), (images, digits.target.tolist()), None)


def _from_hub(name: str) -> Found:
    repository, folder = HUB[name]
    names = [f"{folder}/{split}-00000-of-00001.parquet" for split in ("train", "test")]
    try:
        files = [hub_file(repository, filename, "dataset") for filename in names]
    except Exception as error:  # the hub client has no common base for its failures
        raise OSError(
            f"Cannot download {repository} ({type(error).__name__}). Give a local copy with "
            "--data DIR (in a notebook, data=DIR): its Parquet files, or torchvision's folder."
        ) from error
    return read_parquet(files)


def _ordered(labelled: Labelled, size: int) -> Split:
    """Decode every image once, so that a bad one is named now, and sort by the pixels' hashes."""
    images, labels = labelled
    if isinstance(images, Tensor) and images.shape[-1] != size:
        raise ValueError(f"torchvision's CIFAR is read at 32 px only, not image_size={size}.")
    if not isinstance(images, Tensor) and size <= LARGEST_IN_MEMORY and images:
        with progress_bar("reading images", len(images), "image") as bar:
            decoded = torch.empty(len(images), 3, size, size, dtype=torch.uint8)
            for row, source in enumerate(images):
                decoded[row] = to_pixels(decode(source), size)
                bar.update()
        images = decoded
    hashes = list(map(_hash, images)) if isinstance(images, Tensor) else _index(images, size)
    order = sorted(range(len(labels)), key=lambda row: (hashes[row], labels[row]))
    return Split(images, torch.tensor(labels), hashes, size).take(order)


def _hash(pixels: Tensor) -> str:
    return hashlib.sha256(pixels.numpy().tobytes()).hexdigest()[:16]


def _index(sources: list[Source], size: int) -> list[str]:
    """Hashes of streamed images, remembered for as long as no file's size or date changes."""
    stamps = hashlib.sha256(str(size).encode())
    for source in sources:
        if isinstance(source, Path):
            status = source.stat()
            stamps.update(os.fsencode(f"{source.absolute()} {status.st_size} {status.st_mtime_ns}"))
        else:
            stamps.update(source.content)
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    index = cache / "reit" / f"{stamps.hexdigest()[:32]}.json"
    with suppress(OSError, ValueError):
        return read_json(index, "image index")["hashes"]
    hashes: list[str] = []
    with ThreadPoolExecutor() as pool, progress_bar("reading images", len(sources), "image") as bar:
        for start in range(0, len(sources), 256):
            batch = sources[start : start + 256]
            hashes += pool.map(lambda source: _hash(to_pixels(decode(source), size)), batch)
            bar.update(len(batch))
    with suppress(OSError):  # a read-only home costs time and nothing else
        write_json(index, "image index", {"hashes": hashes})
    return hashes


def _split_off(images: Split) -> tuple[Split, Split]:
    seen: Counter[int] = Counter()
    is_test: dict[str, bool] = {}  # by hash, so that copies of one image stay on one side
    for image_hash, label in zip(images.hashes, images.labels.tolist(), strict=True):
        if image_hash not in is_test:
            seen[label] += 1
            is_test[image_hash] = seen[label] % 5 == 2
    rows = range(len(images))
    train, test = ([r for r in rows if is_test[images.hashes[r]] == side] for side in (False, True))
    return images.take(train), images.take(test)
