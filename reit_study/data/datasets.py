"""Load a data set as three splits, which depend on its pixels and not on how they are stored."""

import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

import torch

from reit_study.data.classes import Classes, given_classes
from reit_study.data.images import Size
from reit_study.data.layout import Splits
from reit_study.data.parts import HOW_TO_NAME_SPLITS, Rows, counted, printable, some, warn
from reit_study.data.sources import Found, find_images, labelled
from reit_study.data.split import Split, hold_out, ordered, split_off
from reit_support.backbones.classifier import IMAGENET_STATISTICS, described
from reit_support.backbones.records import Statistics
from reit_support.backbones.weights import hub_file
from reit_support.progress import notice
from reit_support.seeds import digest
from reit_support.settings import Count, ImageSize, read_value

HUB = {"cifar10": ("uoft-cs/cifar10", "plain_text"), "cifar100": ("uoft-cs/cifar100", "cifar100")}
CIFAR10_DIGEST = "c24abb7e71b3d02e"
CIFAR10_TEST_DIGEST = "a09f10aead7f16d1"
MARKS = 64
# By the number of classes and the first two of them.
STATISTICS = {
    (10, "airplane", "automobile"): ((0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)),
    (100, "apple", "aquarium_fish"): ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}


@dataclass
class Data:
    name: str
    classes: list[str]
    statistics: Statistics
    train: Split
    validation: Split
    test: Split
    summary: str = ""  # the line that was printed on loading

    @property
    def marks(self) -> list[str]:
        """A sample of the training images' hashes, by which `only_test_split` knows them again."""
        return self.train.hashes[:MARKS]

    def require_training(self) -> None:
        if not len(self.train):
            raise ValueError(
                f"{self.name} has test images alone, so there is nothing to train on. "
                f"{HOW_TO_NAME_SPLITS}"
            )


def load_data(
    source: str | os.PathLike[str] = "digits",
    *,
    image_size: int = 32,
    validation_images: int = 1000,
    splits: Splits | None = None,
    classes: Classes | None = None,
    validate_every_class: bool = False,
) -> Data:
    """The splits of "digits" (always 8 px), "cifar10", "cifar100", a folder or a file.

    Without a test split, a fifth of each class becomes one. Without a validation split, at most a
    tenth of the training images do. Either way it has at most `validation_images`. Where there are
    test images alone, the other two are empty.

    `splits` names them where their own names do not, as in {"train": "a", "test": "b/*.parquet"}.
    `classes` gives the names of the classes in the order of their labels.
    `validate_every_class` adds an image of each class that a held-out validation split lacks.
    """
    validation_images = read_value("validation_images", validation_images, Count)
    side = read_value("image_size", image_size, ImageSize)
    found, size = _find(source, splits, classes, for_testing=False), _size(source, (side, side))
    train, notes = ordered(found.train, size), {}
    if found.test:
        test = ordered(found.test, size)
    else:
        train, test = split_off(train)
        notes["test"] = "a fifth of each class"
    if not len(test) or (found.train[1] and len(train) < 2):
        raise ValueError(
            f"{source} has too few images: {len(train)} to train, {len(test)} to test."
        )
    name = _name(source, is_cifar10=digest(train.digest, test.digest) == CIFAR10_DIGEST)

    if found.validation:
        validation = ordered(found.validation, size)
        if len(validation) > validation_images:
            notes["validation"] = f"of {len(validation):,}"
        validation = validation.head(validation_images)
    else:
        held_out = max(1, min(validation_images, len(train) // 10))
        train, validation = hold_out(train, held_out, validate_every_class)
    statistics = _statistics(source, found.classes)
    data = Data(name, found.classes, statistics, train, validation, test)
    _announce(data, notes)
    return data


def find_test_images(
    source: str | os.PathLike[str], splits: Splits | None, classes: Classes | None
) -> Found:
    """The images that `only_test_split` needs, labelled for a model with these `classes`."""
    return _find(source, splits, classes, for_testing=True)


def only_test_split(
    source: str | os.PathLike[str], found: Found, size: Size, marks: Collection[str] | None
) -> Data:
    """The test images for a trained model, which does its own normalising.

    `marks` is `Data.marks` of what the model was trained on, or None if that is not known. A
    source with no test split is all test images, unless the model may have been trained on it.
    """
    test, notes = ordered(found.test or found.train, _size(source, size)), {}
    may_be_seen = marks is None or source == "digits" or set(marks) & set(test.hashes)
    if not found.test and may_be_seen:
        test = split_off(test)[1]
        notes["test"] = "the fifth that training holds out"
        if source != "digits":
            notes["test"] += "; --splits test=. takes all"
    if not len(test):
        raise ValueError(f"{source} has too few images to hold any out. {HOW_TO_NAME_SPLITS}")
    if seen := set(marks or ()) & set(test.hashes):
        warn(
            f"The model was trained on some of these test images: on {len(seen)} of a sample of "
            f"{len(marks or ())} of its training images. Its accuracy here is too high."
        )
    name = _name(source, is_cifar10=test.digest == CIFAR10_TEST_DIGEST)
    data = Data(name, found.classes, ((0,), (1,)), test.head(0), test.head(0), test)
    _announce(data, notes)
    return data


def _find(
    source: str | os.PathLike[str],
    splits: Splits | None,
    classes: Classes | None,
    for_testing: bool,
) -> Found:
    names = None if classes is None else given_classes(classes)
    if splits is not None and (source == "digits" or source in HUB):
        raise ValueError(f"{source} has its own splits. `splits` is for a folder or a file.")
    if source == "digits":
        return _digits(names)
    if source in HUB:
        train, test = _from_hub(str(source))
        source, splits = train, {"train": train, "test": test}
    path = Path(source).expanduser()
    return find_images(path, splits=splits, classes=names, for_testing=for_testing)


def _size(source: str | os.PathLike[str], asked: Size) -> Size:
    return (8, 8) if source == "digits" else asked


def _name(source: str | os.PathLike[str], is_cifar10: bool) -> str:
    if is_cifar10:
        return "CIFAR-10"
    if source == "digits" or source in HUB:
        return str(source)
    path = Path(source).expanduser()
    name = printable(path.name if path.is_file() else path.resolve().name)
    # Reports compare with the paper by this name, so a folder must not pass for the real set.
    return f"{name} (own copy)" if name in ("CIFAR-10", "digits") else name


def _statistics(source: str | os.PathLike[str], classes: list[str]) -> Statistics:
    if source == "digits":
        return (0.3,), (0.38,)
    signature: Any = (len(classes), *sorted(classes)[:2])
    return STATISTICS.get(signature, IMAGENET_STATISTICS)


def _announce(data: Data, notes: dict[str, str]) -> None:
    """Print a summary, and warn of images that are nearly black or that occur twice."""
    splits = {"training": data.train, "validation": data.validation, "test": data.test}
    counts = ", ".join(
        f"{len(split):,} {name}" + (f" ({notes[name]})" if name in notes else "")
        for name, split in splits.items()
        if len(split)
    )
    shown = 6 if len(data.classes) <= 6 else 3
    sides = "x".join(map(str, dict.fromkeys(data.test.size)))
    normalising = f"; models normalise by {described(data.statistics)} by default"
    data.summary = printable(
        f"{data.name}: images at {sides} px, {counts}; {len(data.classes):,} classes "
        f"({some(data.classes, shown)}){normalising if len(data.train) else ''}."
    )
    notice(data.summary)

    brightest = max(data.test[row][0].max() for row in range(min(len(data.test), 32)))
    if brightest < 1 / 8:
        warn(f"The images of {data.name} are nearly black (a sample reaches {brightest:.0%}).")
    for first, second in combinations(splits, 2):
        if shared := set(splits[first].hashes) & set(splits[second].hashes):
            warn(
                f"In {data.name}, the {first} and {second} splits share "
                f"{counted(len(shared), 'image')}, so {second} accuracy will be too high."
            )
    pairs = {
        pair
        for split in splits.values()
        for pair in zip(split.hashes, split.labels.tolist(), strict=True)
    }
    classes_of = Counter(image for image, _ in pairs)
    if torn := sum(count > 1 for count in classes_of.values()):
        warn(f"{data.name} has {counted(torn, 'image')} in more than one class.")


def _digits(classes: list[str] | None) -> Found:
    from sklearn.datasets import load_digits  # imported here because it takes a second

    digits = load_digits()
    images = (torch.from_numpy(digits.images)[:, None] * 255 / 16).round().byte()
    rows = Rows(names=[str(digit) for digit in digits.target], numbered=True)
    found = labelled({"train": rows}, classes)
    return replace(found, train=(images, found.train[1]))


def _from_hub(name: str) -> list[Path]:
    repository, folder = HUB[name]
    names = [f"{folder}/{split}-00000-of-00001.parquet" for split in ("train", "test")]
    try:
        return [hub_file(repository, filename, "dataset") for filename in names]
    except Exception as error:  # the hub client has no common base for its failures
        raise OSError(
            f"Cannot download {repository} ({type(error).__name__}). Give a local copy with "
            "--data DIR (in a notebook, data=DIR): its Parquet files, or torchvision's folder."
        ) from error
