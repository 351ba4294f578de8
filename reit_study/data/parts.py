"""What the readers of all formats share. Each divides a data set into parts of one split."""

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
    # The warning is about the data, so it shows no line of code, and is repeated on every load.
    warnings.warn_explicit(printable(message), DataWarning, "load_data", 0, module=__name__)


@dataclass
class Rows:
    """Images and the names of their classes. None marks an image with no label."""

    images: list[Source] = field(default_factory=list)
    names: list[str | None] = field(default_factory=list)
    declared: list[str] = field(default_factory=list)  # the classes in order, if a file lists them
    numbered: bool = False  # whether the labels were stored as numbers, and not as text

    def named(self, declared: list[str]) -> list[str | None]:
        """`names`, with class numbers replaced by the names in its own list or else `declared`."""
        # Beside a list of names that are numbers, a bare number is one of those names.
        borrows = self.numbered and not any(map(str.isdecimal, declared))
        declared = self.declared or (declared if borrows else [])
        if not declared:
            return self.names
        name_of = {name: name for name in declared} | {None: None, "-1": None}
        name_of |= {str(number): name for number, name in enumerate(declared)}
        if strays := set(self.names) - name_of.keys():
            raise ValueError(f"The label {some(strays)} is not among {some(declared)}.")
        return [name_of[label] for label in self.names]


@dataclass
class Part(ABC):
    """A folder of images, a table or an array."""

    name: str  # its path under the given folder
    split: str | None
    files: list[File]

    @abstractmethod
    def read(self, known: Collection[str]) -> Rows:
        """Read `files`. `known` are the classes that have been met so far."""

    def identity(self, file: File) -> str:
        """A key that is equal for two paths or links to the same images."""
        return file.real

    def size(self) -> tuple[int, int]:
        """The number of images, and the bytes of memory that reading them takes."""
        return len(self.files), 0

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
        return value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)

    return [name(value) for value in values]


def printable(text: str) -> str:
    """Show the bytes of a file name that is not UTF-8 as escapes."""
    return text.encode(errors="surrogateescape").decode(errors="backslashreplace")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def some(names: Iterable[object], shown: int = 5) -> str:
    """A list for a message."""
    texts = list(map(str, names))
    rest = f" and {len(texts) - shown:,} more" if len(texts) > shown else ""
    return ", ".join(texts[:shown]) + rest
