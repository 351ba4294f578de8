"""Put class names in order, and match the data's names to a model's."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any

from reit_study.data.limits import MAX_CLASSES
from reit_study.data.parts import some, warn
from reit_support.progress import notice

MISSPELT = {"cra": "crab"}  # class 26 of the hub's CIFAR-100

Classes = Sequence[object] | Mapping[Any, Any] | str


def is_number(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", name) is not None


def loosely(name: str) -> str | Decimal:
    """Equal for "Sea_lion" and "sea lion", and for "07" and "7"."""
    if is_number(name):
        return Decimal(name)
    plain = re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()
    return MISSPELT.get(plain, plain)


def in_order(names: Collection[str]) -> list[str]:
    """Numbers by value, and any other names as text, which is torchvision's order."""
    as_text = sorted(names)
    spellings = Counter(map(loosely, names))
    if alike := [repr(name) for name in as_text if spellings[loosely(name)] > 1]:
        warn(f"{some(alike)} are separate classes, though their names are nearly the same.")
    return sorted(as_text, key=Decimal) if all(map(is_number, names)) else as_text


def corrected(declared: list[str]) -> list[str]:
    is_cifar100 = len(declared) == 100 and declared[0] == "apple"
    return [MISSPELT.get(name, name) for name in declared] if is_cifar100 else declared


def given_classes(classes: Classes) -> list[str]:
    """The user's `classes=`: names or numbers, in a list or separated by commas."""
    if isinstance(classes, int | set):
        raise ValueError(f"classes takes their names in order, not {classes!r}.")
    if isinstance(classes, Mapping):
        classes = _by_label(classes)
    if not isinstance(classes, str) and len(classes) == 1:  # --classes cat,dog
        classes = str(classes[0])
    if isinstance(classes, str):
        text = re.sub(r"^\[(.*)\]$|^\(([^()]*)\)$", r"\1\2", classes.strip()).strip(" ,")
        names = text.split("," if "," in classes else None)
        classes = [name.strip(" '\"") for name in names]
    require_few(classes)
    return [unicodedata.normalize("NFC", str(name)) for name in classes]


def _by_label(classes: Mapping[Any, Any]) -> list[object]:
    """torchvision's class_to_idx, or Hugging Face's id2label."""
    for names in ({label: name for name, label in classes.items()}, classes):
        if set(names) == set(range(len(classes))):
            return [names[label] for label in range(len(classes))]
    raise ValueError(f"The labels in classes must run from 0 to {len(classes) - 1}.")


def require_few(classes: Collection[object]) -> None:
    if len(classes) > MAX_CLASSES:
        raise ValueError(f"{len(classes):,} classes are past the limit of {MAX_CLASSES:,}.")


def match(names: Collection[str], classes: Sequence[str]) -> dict[str, int]:
    """The label of each name that is one of `classes`. A name that could be two of them is not."""
    labels: dict[str, int] = {}
    for spelling in (loosely, str):
        counts = Counter(map(spelling, classes))
        label_of = {spelling(name): label for label, name in enumerate(classes)}
        labels |= {name: label_of[spelling(name)] for name in names if counts[spelling(name)] == 1}
    return labels


def match_numbers(names: Collection[str], classes: Sequence[str]) -> dict[str, int]:
    """As `match`, for labels stored as numbers: label n is the nth of the named classes."""
    counted = all(name.isdecimal() and int(name) < len(classes) for name in names)
    if counted and not any(map(is_number, classes)):
        notice(f"The data's classes are numbers: 0 is taken for {classes[0]}, and so on.")
        return {name: int(name) for name in names}
    return match(names, classes)
