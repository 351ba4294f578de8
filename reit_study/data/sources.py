"""From a folder or file to splits and classes. Every image is used once, or the user is told."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torchvision
from torch import Tensor

from reit_study.data import classes as class_names
from reit_study.data.folders import IMAGE_SUFFIXES as IMAGE_SUFFIXES
from reit_study.data.images import Source
from reit_study.data.layout import Splits, choose_parts, report_left_out
from reit_study.data.parquet import parquet_parts
from reit_study.data.parts import HOW_TO_NAME_SPLITS, SPLIT_WORDS, Part, Rows, counted, some, warn
from reit_study.data.tree import File, Folder, list_tree

TEST_NAMES = (*SPLIT_WORDS["test"], *SPLIT_WORDS["validation"])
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
    if splits is None:
        rows = _with_test(_read(chosen, classes or (), for_testing))
    else:
        rows = _read_as_named(chosen, classes or (), for_testing)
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
    return labelled(rows, classes)


def read_parquet(files: list[Path]) -> Found:
    """Files in the Hugging Face layout, whose names or folders begin with their split."""
    return labelled(parquet_rows(files), None)


def parquet_rows(files: list[Path]) -> dict[str, Rows]:
    tree = Folder(files[0].parent.parent, [list_tree(file).files[0] for file in files])
    chosen: dict[str, list[Part]] = {}
    for part in parquet_parts(tree):
        chosen.setdefault(part.split or "train", []).append(part)
    return _with_test(_read(chosen, (), for_testing=False))


def labelled(rows: Mapping[str, Rows], given: Sequence[str] | None) -> Found:
    """Number the classes: as given, or as the files list them, or by their names."""
    first = rows.get("train") or rows.get("test") or rows["validation"]
    names = {name for split in rows.values() for name in split.names if name is not None}
    if given is None:
        classes = class_names.corrected(first.declared) or _own_classes(first, "train" in rows)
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
    return Found(classes, train, numbered.get("test"), numbered.get("validation"))


def _own_classes(rows: Rows, is_training: bool) -> list[str]:
    names = {name for name in rows.names if name is not None}
    class_names.require_few(names)
    if len(names) < 2:
        raise ValueError(f"The data has the one class {some(names)}, and two or more are needed.")
    classes = class_names.in_order(names, rows.numbered)
    has_gaps = all(map(str.isdecimal, classes)) and int(classes[-1]) != len(classes) - 1
    if has_gaps and not is_training:
        warn(
            f"The classes {some(classes)} get the labels 0 to {len(classes) - 1}. To keep their "
            "numbers, give classes=range(N) with the model's number of outputs."
        )
    return classes


def _read(
    chosen: Mapping[str, list[Part]], classes: Collection[str], for_testing: bool
) -> dict[str, Rows]:
    """The labelled images of each split that has any."""
    seen: set[str] = set()
    order = [split for split in SPLIT_WORDS if split in chosen]
    for split in order:
        for part in chosen[split]:
            _drop_repeats(part, seen)
    if for_testing:
        order = [split for split in ("test", "validation", "train") if split in chosen]
    known = set(classes)
    found: dict[str, Rows] = {}
    for split in order:
        rows = Rows()
        for part in chosen[split]:
            if part.files:
                _add_labelled(rows, part, known)
        if rows.images:
            found[split] = rows
            known.update(name for name in rows.names if name is not None)
        if found and for_testing:
            break
    return found


def _with_test(rows: dict[str, Rows]) -> dict[str, Rows]:
    """Where there is no test split, as in ImageNet, the validation split is it."""
    if "test" not in rows and "validation" in rows:
        rows["test"] = rows.pop("validation")
    return rows


def _read_as_named(
    chosen: dict[str, list[Part]], classes: Collection[str], for_testing: bool
) -> dict[str, Rows]:
    """No split stands in for another here, and none may be empty."""
    if for_testing:
        chosen = {split: parts for split, parts in chosen.items() if split != "validation"}
    rows = _read(chosen, classes, for_testing)
    for split in chosen:
        if split not in rows and (split == "test" or not for_testing):
            raise ValueError(f"What is named as {split} has no labelled images of its own.")
    return rows


def _drop_repeats(part: Part, seen: set[str]) -> None:
    """Keep one way to each file, and the direct one if the part has it."""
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


def _add_labelled(rows: Rows, part: Part, known: Collection[str]) -> None:
    new = part.read(known)
    if missing := new.names.count(None):
        place = "" if part.name == "." else f" in {part.name}"
        warn(f"Left out {missing:,} of the {len(new.names):,} images{place}: no label.")
    rows.images += [i for i, name in zip(new.images, new.names, strict=True) if name is not None]
    rows.names += [name for name in new.names if name is not None]
    rows.declared = rows.declared or new.declared
    rows.numbered |= new.numbered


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
