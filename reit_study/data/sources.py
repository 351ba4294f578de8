"""Read the splits of a folder or file, and number their classes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torchvision
from torch import Tensor

from reit_study.data import classes as class_names
from reit_study.data.images import Source
from reit_study.data.layout import Splits, choose_parts, report_left_out
from reit_study.data.limits import require_room
from reit_study.data.parts import (
    HOW_TO_NAME_SPLITS,
    SPLIT_WORDS,
    Part,
    Rows,
    counted,
    some,
    split_named,
    warn,
)
from reit_study.data.shards import require_all_shards
from reit_study.data.tree import File, Folder, list_tree

TORCHVISION_FOLDERS = {
    "cifar-10-batches-py": torchvision.datasets.CIFAR10,
    "cifar-100-python": torchvision.datasets.CIFAR100,
}

Labelled = tuple[list[Source] | Tensor, list[int]]


@dataclass
class Found:
    classes: list[str]
    train: Labelled
    test: Labelled | None  # None if the test images are yet to be split off
    validation: Labelled | None = None
    listed: bool = False  # whether a file lists the classes in their order
    numbered: bool = False  # whether the labels were stored as numbers


def find_images(
    folder: Path,
    *,
    splits: Splits | None = None,
    classes: Sequence[str] | None = None,
    for_testing: bool = False,
) -> Found:
    """With `for_testing`, the other splits are not read where there is a test split."""
    if not folder.exists():
        raise FileNotFoundError(f"There is no data folder {folder}.")
    tree = list_tree(folder)
    if splits is None and (cifar := _torchvision(tree)):
        report_left_out(tree, {})
        return labelled(cifar, classes)
    chosen, unnamed = choose_parts(folder, tree, splits)
    rows = read_splits(chosen, classes or (), for_testing, is_named=splits is not None)
    if unnamed and not ("train" in chosen and "test" in rows):
        found = some([part.name for parts in chosen.values() for part in parts] + unnamed, 8)
        which = f"the name of {some(unnamed)}" if chosen else "their naming"
        raise ValueError(
            f"{folder} holds {found}, and {which} does not say which split is meant. "
            f"{HOW_TO_NAME_SPLITS}"
        )
    if not rows or ("train" in chosen and "train" not in rows and not for_testing):
        raise ValueError(
            f"{folder} has no labelled images to {'test' if for_testing else 'train'} on. Image "
            "files need a folder for each class, and there must be two or more classes."
        )
    report_left_out(tree, chosen)
    return labelled(rows, classes, for_testing)


def labelled(
    rows: Mapping[str, Rows], given: Sequence[str] | None, for_testing: bool = False
) -> Found:
    """Number the classes: as given, or as the files list them, or by their names."""
    first = rows.get("train") or rows.get("test") or rows["validation"]
    names = {name for split in rows.values() for name in split.names if name is not None}
    if given is None:
        if len({split_named(name) for name in names}) > 1 and all(map(split_named, names)):
            raise ValueError(
                f"The labels are {some(sorted(names))}, which name splits and not classes. Export "
                "the data with its real labels, or if these are meant, list them in classes=."
            )
        classes = class_names.corrected(first.declared) or _own_classes(first)
        if not first.declared and not for_testing:  # the caller then has a model to go by
            _warn_of_the_order(classes, first.numbered, "train" in rows)
        label_of = class_names.match(names, classes)
    else:
        classes = list(given)
        match = class_names.match_numbers if first.numbered else class_names.match
        label_of = match(names, classes)
    if strays := sorted(names - label_of.keys()):
        if given is None:
            raise ValueError(f"The class {some(strays)} has no training images.")
        if repeated := [name for name in strays if classes.count(name) > 1]:
            raise ValueError(f"The class {some(repeated)} is named twice.")
        raise ValueError(
            f"The classes differ: the data has {some(strays)}, and the model or classes= has "
            f"{some(classes)}. With --classes (classes= in Python), give the data's name for "
            "each of the model's outputs, in order."
        )
    numbered = {
        split: (found.images, [label_of[name] for name in found.names if name is not None])
        for split, found in rows.items()
    }
    train = numbered.get("train", ([], []))
    test, validation = numbered.get("test"), numbered.get("validation")
    return Found(classes, train, test, validation, bool(first.declared), first.numbered)


def _own_classes(rows: Rows) -> list[str]:
    names = {name for name in rows.names if name is not None}
    class_names.require_few(names)
    if len(names) < 2:
        raise ValueError(f"The data has the one class {some(names)}, and two or more are needed.")
    return class_names.in_order(names)


def _warn_of_the_order(classes: list[str], numbered: bool, is_training: bool) -> None:
    if classes != sorted(classes) and not numbered:
        warn(
            f"The classes are ordered as numbers ({some(classes, 3)}). torchvision orders them as "
            f"text ({some(sorted(classes), 3)}): for a model that was trained so, give "
            "classes=sorted(names). A checkpoint's classes are matched by name."
        )
    has_gaps = all(map(str.isdecimal, classes)) and int(classes[-1]) != len(classes) - 1
    if has_gaps and not is_training:
        warn(
            f"The classes {some(classes)} get the labels 0 to {len(classes) - 1}. To keep their "
            "numbers, give classes=range(N) with the model's number of outputs."
        )


def read_splits(
    chosen: Mapping[str, list[Part]], classes: Collection[str], for_testing: bool, is_named: bool
) -> dict[str, Rows]:
    """The labelled images of each split that has any. One that the user named must have some."""
    seen: set[str] = set()
    for split in SPLIT_WORDS:
        for part in chosen.get(split, []):
            _drop_repeats(part, seen)
    order = list(SPLIT_WORDS)
    if for_testing:
        order = ["test", "train"] if is_named else ["test", "validation", "train"]
    known = set(classes)
    found: dict[str, Rows] = {}
    for split in filter(chosen.__contains__, order):
        parts = [part for part in chosen[split] if part.files]
        require_all_shards(parts, is_named)
        rows = read_parts(parts, known, found["train"].declared if "train" in found else [])
        if rows.images:
            found[split] = rows
            known.update(name for name in rows.names if name is not None)
        elif is_named:
            raise ValueError(f"What is named as {split} has no labelled images of its own.")
        if found and for_testing:
            break
    if "test" not in found and "validation" in found and not is_named:  # as in ImageNet
        found["test"] = found.pop("validation")
    return found


def _drop_repeats(part: Part, seen: set[str]) -> None:
    """Keep one path to each file, and prefer one without links."""
    files: list[File] = []
    repeats: list[File] = []
    for file in sorted(part.files, key=lambda file: file.linked):
        identity = part.identity(file)
        (repeats if identity in seen else files).append(file)
        seen.add(identity)
    if repeats:
        warn(
            f"Left out {counted(len(repeats), 'file')} already read by another path or link, "
            f"such as {repeats[0].path}."
        )
    part.files = files


def read_parts(parts: list[Part], known: Collection[str], declared: list[str]) -> Rows:
    """The labelled images of one split. One file's list of classes serves files that have none."""
    place, sizes = some(part.name for part in parts), [part.size() for part in parts]
    require_room(f"The split in {place}", sum(n for n, _ in sizes), sum(size for _, size in sizes))
    read = [part.read(known) for part in parts]
    declared = next((rows.declared for rows in read if rows.declared), declared)
    pairs = [pair for rows in read for pair in zip(rows.images, rows.named(declared), strict=True)]
    kept = [(image, name) for image, name in pairs if name is not None]
    if len(kept) < len(pairs):
        place = "" if place == "." else f" in {place}"
        warn(f"Left out {len(pairs) - len(kept):,} of the {len(pairs):,} images{place}: no label.")
    numbered = any(rows.numbered for rows in read)
    return Rows([image for image, _ in kept], [name for _, name in kept], declared, numbered)


def _torchvision(tree: Folder) -> dict[str, Rows] | None:
    folders = [f.path for f in tree.walk() if f.path.absolute().name in TORCHVISION_FOLDERS]
    if not folders:
        return None
    folder = min(folders, key=lambda path: len(path.parts)).absolute()
    if len({path.name for path in folders}) > 1:
        warn(f"Only {folder.name} is read, of {some(folders)}. For another, give its folder.")
    rows = {}
    for split in ("train", "test"):
        try:
            cifar = TORCHVISION_FOLDERS[folder.name](folder.parent, train=split == "train")
        except RuntimeError as error:  # these are pickles, opened only if their checksums hold
            raise ValueError(
                f"The CIFAR files in {folder} are incomplete or fail torchvision's checksums."
            ) from error
        names = [cifar.classes[label] for label in cifar.targets]
        rows[split] = Rows(list(cifar.data), names, cifar.classes)
    return rows
