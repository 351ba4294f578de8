"""NumPy arrays in .npy and .npz files. Nothing is unpickled."""

import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from reit_study.data.limits import require_room
from reit_study.data.parts import Part, Rows, label_names, some, split_named, warn, words_of
from reit_study.data.tree import File, Folder, list_tree

LABEL_WORD = re.compile(r"y(train|test|val|valid)?|labels?|targets?|class(es)?|arr")
NEUTRAL_WORDS = {"true", "gt", "ids", "onehot", "one", "hot"}  # as in y_true and label_ids
CHANNELS = (1, 3, 4)


@dataclass
class Array:
    """An array's header. Its values are read by `load`."""

    file: File
    key: str | None  # inside an .npz
    shape: tuple[int, ...]
    dtype: np.dtype
    is_taken: bool = False  # as the labels of some images

    @property
    def name(self) -> str:
        return self.key or self.file.path.stem

    @cached_property
    def identifiers(self) -> frozenset[object]:
        """The split and the numbers in its name, which tell one set of images from another."""
        numbers = [] if self.name.startswith("arr_") else re.findall(r"\d+", self.name)
        return frozenset([split_named(self.name), *map(int, numbers)]) - {None}

    def is_labels_of(self, images: "Array") -> bool:
        """y_test fits x_test and x_test_adv. Neither y_test_pred nor y_train does."""
        words = words_of(self.name)
        others = {word for word in words if not LABEL_WORD.fullmatch(word)}
        unshared = others - NEUTRAL_WORDS - set(words_of(images.name))
        extra = [word for word in unshared if not split_named(word)]
        return len(others) < len(words) and not extra and self.identifiers <= images.identifiers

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
    labels: Array | None = None
    candidates: Sequence[Array] = ()  # the flat arrays of the same length beside the images

    def identity(self, file: File) -> str:
        return f"{file.real}/{self.images.key or ''}"

    def companions(self) -> list[File]:
        return [self.labels.file] if self.labels else []

    def size(self) -> tuple[int, int]:
        return self.images.shape[0], math.prod(self.images.shape) * self.images.dtype.itemsize

    def read(self, known: Collection[str]) -> Rows:
        images = list(_pixels(self.images))
        if self.labels is not None:
            names = label_names(_class_of_each(self.labels))
            return Rows(images, names, numbered=self.labels.dtype.kind in "iuf")
        advice = f'To say which, use splits={{SPLIT: ["{self.name}", LABELS]}}.'
        if spare := [array.name for array in self.candidates if not array.is_taken]:
            raise ValueError(f"The labels of {self.images} could be {some(spare)}. {advice}")
        warn(f"No array beside {self.images} is named as its labels. {advice}")
        return Rows(images, [None] * len(images))


# By .npz file or folder of .npy files, and by array of images: the array of its labels, and all the
# arrays that could be that.
Pairings = dict[Path, dict[str, tuple[Array | None, list[Array]]]]


def array_parts(tree: Folder, pairings: Pairings | None = None) -> list[ArrayPair]:
    """Every array of three or more dimensions is a part. Calls may share one dict of `pairings`."""
    parts, pairings = [], {} if pairings is None else pairings
    for file in tree.all_files():
        way = file.path.relative_to(tree.path)
        for images in (array for array in _headers(file) if len(array.shape) >= 3):
            place = file.path if images.key else file.path.parent
            if place not in pairings:
                pairings[place] = _paired(place)
            name = (way / (images.key or "")).as_posix()
            split = split_named(*way.parent.parts, way.stem, images.key or "")
            labels, candidates = pairings[place].get(images.name, (None, []))
            parts.append(ArrayPair(name, split, [file], images, labels, candidates))
    return parts


def _paired(place: Path) -> dict[str, tuple[Array | None, list[Array]]]:
    paths = [place] if place.is_file() else sorted(place.glob("[!.]*.[nN][pP][yY]"))
    arrays = [array for path in paths for array in _headers(list_tree(path).files[0])]
    rivals, flat, flat_of = defaultdict(set), defaultdict(list), defaultdict(list)
    for array in arrays:
        if len(array.shape) >= 3:
            rivals[array.shape[0]].add(array.identifiers)
        elif array.shape:
            flat[array.shape[0]].append(array)
            flat_of[array.shape[0], array.identifiers].append(array)
    paired = {}
    for images in (array for array in arrays if len(array.shape) >= 3):
        count = images.shape[0]
        # Where two splits or shards have one length, labels must name the one that they are for.
        eligible = flat_of[count, images.identifiers] if len(rivals[count]) > 1 else flat[count]
        fitting = [array for array in eligible if array.is_labels_of(images)]
        if len(fitting) == 1:
            fitting[0].is_taken = True
        paired[images.name] = fitting[0] if len(fitting) == 1 else None, flat[count]
    return paired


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
    if values.dtype.kind not in "biuf":
        raise ValueError(f"{images} holds {values.dtype}, and not pixels.")
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    scale = 255 if high <= 1.001 else 1  # float32 pixels that were normalised and restored pass 1
    if values.dtype == np.uint8 and scale == 1:
        return values
    out_of_range = ValueError(
        f"{images} reaches {low if low < 0 else high:.3g}. Expected pixels from 0 to 1 or from 0 "
        "to 255: undo any normalisation, which belongs inside the model."
    )
    if not (low >= -0.001 and high <= 255):
        raise out_of_range
    pixels, is_rounded = np.empty(values.shape, np.uint8), False
    for row, image in enumerate(values):  # one at a time, to spare memory
        exact = scale * image.astype(np.float32)
        pixels[row] = exact.round()
        is_rounded |= np.abs(exact - pixels[row]).max() > 0.1
    if is_rounded and scale == 1 and high < 16:  # a normalised image, and not a very dark one
        raise out_of_range
    if is_rounded:
        warn(
            f"{images} is rounded to 8 bits. To score adversarial images exactly, pass them to "
            "evaluate as tensors."
        )
    return pixels
