"""Assign the parts of a data set to splits, by their names or by the user's `splits`."""

import ast
import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from reit_study.data.arrays import ArrayPair, Pairings, array_parts
from reit_study.data.folders import IMAGE_SUFFIXES, folder_parts, has_class_folders, whole_folder
from reit_study.data.parquet import Table, table_parts
from reit_study.data.parts import (
    HOW_TO_NAME_SPLITS,
    SPLIT_WORDS,
    Part,
    counted,
    some,
    split_named,
    warn,
)
from reit_study.data.shards import are_one_split
from reit_study.data.tree import File, Folder, list_tree
from reit_support.settings import unknown

ARCHIVE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"}
UNFINISHED_SUFFIXES = {".incomplete", ".crdownload", ".part"}
DATA_SUFFIXES = IMAGE_SUFFIXES | UNFINISHED_SUFFIXES | {".parquet", ".npy", ".npz"}

_Name = str | os.PathLike[str]
Splits = Mapping[str, _Name | Sequence[_Name]] | str


def choose_parts(
    source: Path, tree: Folder, splits: Splits | None
) -> tuple[dict[str, list[Part]], list[str]]:
    """The parts of each split, and the names of those that say no split."""
    if splits is not None:
        return _as_named(source, _parsed(splits)), []
    parts = _parts(source, tree)
    unnamed = [part for part in parts if part.split is None]
    if unnamed == parts and are_one_split(parts):
        return {"train": parts}, []
    chosen = {}
    for split, words in SPLIT_WORDS.items():
        rivals = [part for part in parts if part.split == split]
        # test is preferred to test_hard and to eval, which are then reported as left out.
        for word in words:
            exact = [part for part in rivals if Path(part.name).name.lower() == word]
            rivals = [part for part in exact if not isinstance(part, Table)] or rivals
        if rivals and not are_one_split(rivals):
            names = some(part.name for part in rivals)
            raise ValueError(f"In {source}, {names} could each be {split}. {HOW_TO_NAME_SPLITS}")
        if rivals:
            chosen[split] = rivals
    return chosen, [part.name for part in unnamed]


def report_left_out(tree: Folder, chosen: Mapping[str, list[Part]]) -> None:
    """Warn of every file, array or set of rows that could hold images and is in no split."""
    parts = [part for parts in chosen.values() for part in parts]
    used = {file.real for part in parts for file in part.files + part.companions()}
    places = Counter(
        _place(file.path.relative_to(tree.path))
        for file in tree.all_files()
        if file.real not in used and _may_hold_images(file, chosen)
    )
    if places:
        warn(f"Left out {counted(places.total(), 'file')} in no split: {some(places)}.")
    read = {part.identity(file) for part in parts for file in part.files}
    partly_read = used - read
    in_part = Folder(tree.path, [file for file in tree.all_files() if file.real in partly_read])
    members = [*array_parts(in_part), *table_parts(in_part)]
    if skipped := [part.name for part in members if part.identity(part.files[0]) not in read]:
        warn(f"Left out arrays or rows that are in no split: {some(skipped)}.")
    in_hidden = (f for folder in tree.walk() for path in folder.hidden for f in path.glob("*"))
    if hidden := sorted({f.parent for f in in_hidden if f.suffix.lower() in IMAGE_SUFFIXES}):
        warn(f"Left out the images in {some(hidden)}: a name that begins with a dot is hidden.")


def _may_hold_images(file: File, splits: Collection[str]) -> bool:
    if file.suffix in ARCHIVE_SUFFIXES:  # test.zip, unless it has been unpacked
        return split_named(file.path.name) not in (None, *splits)
    return file.suffix in DATA_SUFFIXES or (file.linked and not file.path.exists())


def _place(way: Path) -> str:
    """Images are named by their folder, and other files one by one."""
    if way.suffix.lower() in IMAGE_SUFFIXES and len(way.parts) > 1:
        return "/".join(way.parent.parts[:2]) + "/"
    return way.as_posix()


def _packed_parts(tree: Folder, pairings: Pairings) -> list[Part]:
    """Tables of images, or else arrays, unless class folders hold more images than those label."""
    has_folders = has_class_folders(tree)
    try:
        if tables := table_parts(tree):
            return tables
        arrays = array_parts(tree, pairings)
    except ValueError as error:
        if not has_folders:
            raise
        warn(f"{error} Only image files are read.")
        return []
    image_files = sum(file.suffix in IMAGE_SUFFIXES for file in tree.all_files())
    labelled = sum(part.images.shape[0] for part in arrays if part.candidates)
    if has_folders and image_files >= labelled:
        return []
    # An array with no labels and no split, such as a mean image, is a side file.
    return [part for part in arrays if part.candidates or part.split] or list(arrays)


def _parts(source: Path, tree: Folder) -> list[Part]:
    if parts := _packed_parts(tree, {}):
        return parts
    if has_class_folders(tree):
        return folder_parts(tree)
    files = list(tree.all_files())
    advice = " Unpack archives first." if {f.suffix for f in files} & ARCHIVE_SUFFIXES else ""
    raise ValueError(
        f"{source} holds no data set, but {some(file.path.name for file in files) or 'nothing'}. "
        "Expected a folder of images for each class; Parquet files with the bytes of each image, "
        "and not its path, in a column img or image; .npz or .npy arrays of labels and of "
        f"(N, H, W, C) images; or torchvision's CIFAR.{advice}"
    )


def _parsed(splits: Splits) -> dict[str, list[str]]:
    pairs: list[tuple[str, _Name | Sequence[_Name]]] = []
    if isinstance(splits, str) and splits.lstrip().startswith("{"):
        with suppress(ValueError, SyntaxError):
            splits = ast.literal_eval(splits.strip())
    if isinstance(splits, Mapping):
        pairs += splits.items()
    elif isinstance(splits, str):
        for item in re.split(r"[,\s]+(?=\w+\s*=)", splits.strip()):
            split, _, name = item.partition("=")
            pairs.append((split.strip(), name.strip(" '\"")))
    if not pairs or not all(names for _, names in pairs):
        raise ValueError(f"Cannot use splits={splits!r}. {HOW_TO_NAME_SPLITS}")
    parsed: dict[str, list[str]] = {}
    for key, names in pairs:
        meant = split_named(key)
        if meant is None:
            raise ValueError(unknown("split", key, SPLIT_WORDS))
        listed = [names] if isinstance(names, str | os.PathLike) else names
        parsed.setdefault(meant, []).extend(os.fspath(name) for name in listed)
    if set(parsed) == {"validation"}:
        raise ValueError("splits names only validation images. Name train or test too.")
    return parsed


def _as_named(source: Path, splits: dict[str, list[str]]) -> dict[str, list[Part]]:
    """A path that is named for one split is taken out of a folder that is named for another."""
    taken = {source / name for names in splits.values() for name in names}
    pairings: Pairings = {}
    chosen: dict[str, list[Part]] = {split: [] for split in splits}
    for split, names in splits.items():
        last: list[Part] = []
        for name in names:
            if source.is_file() and Path(name).parts[:1] == (source.name,):  # as messages name it
                name = Path(*Path(name).parts[1:]).as_posix()
            if not _take_as_labels(name, last):
                last = _named(source, name, split, taken, pairings)
                chosen[split] += last
    return chosen


def _take_as_labels(name: str, parts: list[Part]) -> bool:
    """A flat array that is listed after arrays of images is their labels."""
    pairs = [part for part in parts if isinstance(part, ArrayPair)]
    wanted = Path(name).name.removesuffix(".npy")
    found = [(pair, array) for pair in pairs for array in pair.candidates if array.name == wanted]
    for pair, array in found:
        pair.labels = array
    return bool(found)


def _named(source: Path, name: str, split: str, taken: set[Path], pairings: Pairings) -> list[Part]:
    """The parts under a path or a pattern. FILE/NAME is an array, or a table's marked rows."""
    path = source / name
    if path.parent.suffix.lower() in (".npz", ".parquet") and not path.parent.is_dir():
        parts = _named(source, str(Path(name).parent), split, taken, pairings)
        members = [Path(part.name).name for part in parts]
        if path.name not in members:
            raise ValueError(unknown("array or split", path.name, members))
        return [part for part in parts if Path(part.name).name == path.name]
    matches = [name] if path.exists() else sorted(glob.glob(name, root_dir=source))  # noqa: PTH207
    if not matches:
        there = some(sorted(child.name for child in source.glob("[!.]*")), 8)
        raise ValueError(f"There is no {name} in {source}, but {there}.")
    paths = [source / match for match in matches]
    files = [list_tree(path).files[0] for path in paths if path.is_file()]
    trees = [list_tree(path).without(taken) for path in paths if path.is_dir()]
    if files:
        trees.append(Folder(Path(os.path.commonpath([file.path.parent for file in files])), files))
    parts = []
    for tree in trees:
        parts += _packed_parts(tree, pairings) or [whole_folder(tree, name, split)]
    return parts
