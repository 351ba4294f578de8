"""NumPy arrays in .npy and .npz files. Nothing is unpickled."""

import math
import re
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from reit_study.data.limits import require_room
from reit_study.data.parts import Part, Rows, label_names, some, split_named, warn, words_of
from reit_study.data.tree import File, Folder, list_tree

LABEL_WORD = re.compile(r"y(train|test|val)?|labels?|targets?")
CHANNELS = (1, 3, 4)


@dataclass
class Array:
    """What an array's header says."""

    file: File
    key: str | None  # inside an .npz
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def name(self) -> str:
        return self.key or self.file.path.stem

    def __str__(self) -> str:
        return f"{self.key} in {self.file.path}" if self.key else str(self.file.path)

    def load(self) -> np.ndarray:
        require_room(self, self.shape[0], math.prod(self.shape) * self.dtype.itemsize)
        if self.dtype.hasobject:
            raise ValueError(f"{self} holds pickled objects. Save it as numbers or as text.")
        with _reading(self.file.path):
            if self.key is None:
                return np.load(self.file.path)
            with np.load(self.file.path) as archive:
                return archive[self.key]


@dataclass
class ArrayPair(Part):
    images: Array

    def identity(self, file: File) -> str:
        return f"{file.real}/{self.images.key or ''}"

    def companions(self) -> list[File]:
        labels = _labels_of(self.images)
        return [labels.file] if labels else []

    def read(self, known: Collection[str]) -> Rows:
        labels = _labels_of(self.images)
        images = _pixels(self.images)
        if labels is None:
            warn(f"No array beside {self.images} has labels for its {len(images):,} images.")
            return Rows(list(images), [None] * len(images))
        numbered = labels.dtype.kind in "iuf"
        return Rows(list(images), label_names(_class_of_each(labels)), numbered=numbered)


def array_parts(tree: Folder) -> list[ArrayPair]:
    """Every array of three or more dimensions is a part."""
    parts = []
    for file in tree.all_files():
        way = file.path.relative_to(tree.path)
        for array in _headers(file):
            if len(array.shape) >= 3:
                name = (way / (array.key or "")).as_posix()
                split = split_named(*way.parent.parts, way.stem, array.key or "")
                parts.append(ArrayPair(name, split, [file], array))
    return parts


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or is not a NumPy file.") from error


def _headers(file: File) -> Iterator[Array]:
    def header(stream: IO[bytes], key: str | None) -> Array:
        is_old = npy.read_magic(stream) == (1, 0)
        read = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
        shape, _, dtype = read(stream)
        return Array(file, key, shape, dtype)

    with _reading(file.path):
        if file.suffix == ".npy":
            with file.path.open("rb") as stream:
                yield header(stream, None)
        elif file.suffix == ".npz":
            with zipfile.ZipFile(file.path) as archive:
                for name in archive.namelist():
                    with archive.open(name) as member:
                        yield header(member, name.removesuffix(".npy"))


def _labels_of(images: Array) -> Array | None:
    """The flat array of the same length and split beside `images`, with the most alike name."""
    neighbours = [images.file]
    if images.key is None:
        paths = sorted(images.file.path.parent.glob("[!.]*.[nN][pP][yY]"))
        neighbours = [list_tree(path).files[0] for path in paths]
    candidates = [
        array
        for file in neighbours
        for array in _headers(file)
        if len(array.shape) in (1, 2)
        and array.shape[0] == images.shape[0]
        and split_named(array.name) in (split_named(images.name), None)
    ]
    if not candidates:
        return None

    def likeness(array: Array) -> tuple[bool, int]:
        shared = set(array.name.lower().split("_")) & set(images.name.lower().split("_"))
        return any(LABEL_WORD.fullmatch(word) for word in words_of(array.name)), len(shared)

    best = [array for array in candidates if likeness(array) == max(map(likeness, candidates))]
    if len(best) > 1:
        raise ValueError(
            f"The labels of {images} could be {some(array.name for array in best)}. "
            'Give only one of them a name with "labels" or "y".'
        )
    is_named = likeness(best[0])[0] or best[0].name.startswith("arr_")
    if not is_named:
        warn(f"{best[0].name} is taken for the labels of {images}.")
    return best[0]


def _class_of_each(labels: Array) -> list[object]:
    values = labels.load()
    if values.ndim == 1 or values.shape[1] == 1:
        return values.reshape(-1).tolist()
    if not (np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all()):
        raise ValueError(f"{labels} has shape {labels.shape}, and not one class for each image.")
    return values.argmax(axis=1).tolist()


def _pixels(images: Array) -> np.ndarray:
    """uint8 of shape (N, H, W) or (N, H, W, C)."""
    shape = images.shape
    if len(shape) > 4 or (len(shape) == 4 and not {shape[1], shape[3]}.intersection(CHANNELS)):
        raise ValueError(
            f"{images} has shape {shape}. Expected (N, H, W), or (N, H, W, C) or (N, C, H, W) "
            "with 1, 3 or 4 channels."
        )
    values = _eight_bit(images)
    if values.ndim == 4 and shape[3] not in CHANNELS:
        values = values.transpose(0, 2, 3, 1)
    return values[..., 0] if values.shape[3:] == (1,) else values


def _eight_bit(images: Array) -> np.ndarray:
    values = images.load()
    if values.dtype == np.uint8 or not values.size:
        return values
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{images} holds {values.dtype}, and not pixels.")
    low, high = float(values.min()), float(values.max())
    slack = 1e-3  # a float32 image that was normalised and restored
    scale = 255 if high <= 1 + slack else 1
    pixels, moved = np.empty(values.shape, np.uint8), 0.0
    if low >= -slack and high <= 255:
        for row, image in enumerate(values):  # one at a time, to spare memory
            exact = scale * image.astype(np.float32)
            pixels[row] = exact.round()
            moved = max(moved, float(np.abs(exact - pixels[row]).max()))
    is_rounded = moved > 0.1
    # Fractions that reach a little past 1 are a normalised image, and not a very dark one.
    if not (low >= -slack and high <= 255) or (is_rounded and 1 + slack < high < 16):
        raise ValueError(
            f"{images} runs from {low:.3g} to {high:.3g}. Expected pixels from 0 to 1 or from 0 "
            "to 255: undo any normalisation, which belongs inside the model."
        )
    if is_rounded:
        warn(
            f"{images} is rounded to 8 bits. To score adversarial images exactly, pass them to "
            "evaluate as tensors."
        )
    return pixels
