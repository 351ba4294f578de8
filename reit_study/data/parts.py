"""A part is a folder, a file's shards or an array. Its name says which split it is."""

import re
import warnings
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

from reit_study.data.images import Source
from reit_study.data.tree import File

SPLIT_WORDS = {
    "train": ("train", "training"),
    "test": ("test", "testing", "eval", "evaluation"),
    "validation": ("val", "valid", "validation", "dev"),
}
HOW_TO_NAME_SPLITS = (
    'Say what is meant with splits={"train": NAME, "test": NAME} (--splits train=NAME test=NAME), '
    'where "." is all of it.'
)


class DataWarning(UserWarning):
    """Some images were left out, or may not be what they seem."""


def warn(message: str) -> None:
    # It is about the data, so it shows no line of code, and comes again on every load.
    warnings.warn_explicit(message, DataWarning, "load_data", 0, module=__name__)


@dataclass
class Rows:
    """Images and the names of their classes. None marks an image with no label."""

    images: list[Source] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    declared: list[str] = field(default_factory=list)  # the classes in order, if a file lists them
    numbered: bool = False  # whether the labels were stored as numbers, and not as text


@dataclass
class Part(ABC):
    name: str  # its path under the given folder
    split: str | None
    files: list[File]

    @abstractmethod
    def read(self, known: Collection[str]) -> Rows:
        """Read `files`. `known` are the classes that have been met so far."""

    def identity(self, file: File) -> str:
        """Equal for two ways to the same images."""
        return file.real

    def companions(self) -> list[File]:
        """Files that hold its labels."""
        return []


def words_of(name: str) -> list[str]:
    """ "seg_train2" and "SegTrain" are both seg, train."""
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]


def split_named(*names: str) -> str | None:
    """The split in the last name that has one. A name with two, as train_test, has none."""
    for name in reversed(names):
        words = {re.sub(r"^[xy]|(set|data|images)$", "", word) for word in words_of(name)}
        splits = [split for split, known in SPLIT_WORDS.items() if words.intersection(known)]
        if len(splits) == 1:
            return splits[0]
    return None


def label_names(values: list[Any]) -> list[str | None]:
    """Stored labels as class names. Null, NaN, "" and the hub's -1 mean that there is none."""
    missing = {None, ""} if set(values) == {-1, 1} else {None, "", -1}

    def name(value: Any) -> str | None:
        if value in missing or value != value:
            return None
        if isinstance(value, float) and value.is_integer():  # pandas' integers, beside a NaN
            return str(int(value))
        return value.decode() if isinstance(value, bytes) else str(value)

    return [name(value) for value in values]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Iterable[object], shown: int = 5) -> str:
    """A list for a message."""
    texts = list(map(str, names))
    rest = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + rest
