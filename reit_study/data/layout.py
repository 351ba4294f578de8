"""Which parts of a folder make which split: as their names say, or as the user does."""

import ast
import glob
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from reit_core.runtime.settings import unknown
from reit_study.data.arrays import array_parts
from reit_study.data.folders import IMAGE_SUFFIXES, folder_parts, has_class_folders, whole_folder
from reit_study.data.parquet import parquet_parts, refuse_table
from reit_study.data.parts import (
    HOW_TO_NAME_SPLITS,
    SPLIT_WORDS,
    Part,
    counted,
    some,
    split_named,
    warn,
)
from reit_study.data.tree import File, Folder, list_tree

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
    if len(parts) == 1 and parts[0].split is None:
        return {"train": parts}, []
    chosen = {}
    for split, words in SPLIT_WORDS.items():
        rivals = [part for part in parts if part.split == split]
        # test is preferred to test_hard and to eval, which are then reported as left out.
        for word in words:
            exact = [part for part in rivals if Path(part.name).name.lower() == word]
            rivals = exact or rivals
        if len(rivals) > 1:
            names = some(part.name for part in rivals)
            raise ValueError(f"In {source}, {names} could each be {split}. {HOW_TO_NAME_SPLITS}")
        if rivals:
            chosen[split] = rivals
    return chosen, [part.name for part in parts if part.split is None]


def report_left_out(tree: Folder, chosen: Mapping[str, list[Part]]) -> None:
    """Warn of whatever could hold images, and is in no split."""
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
    archives = Folder(tree.path, [f for f in tree.all_files() if f.real in used])
    if skipped := [p.name for p in array_parts(archives) if p.identity(p.files[0]) not in read]:
        warn(f"Left out arrays that are in no split: {some(skipped)}.")


def _may_hold_images(file: File, splits: Collection[str]) -> bool:
    if file.suffix in ARCHIVE_SUFFIXES:  # test.zip, unless it has been unpacked
        return split_named(file.path.name) not in (None, *splits)
    return file.suffix in DATA_SUFFIXES or (file.linked and not file.path.exists())


def _place(way: Path) -> str:
    """Images are named by their folder, and other files one by one."""
    if way.suffix.lower() in IMAGE_SUFFIXES and len(way.parts) > 1:
        return "/".join(way.parent.parts[:2]) + "/"
    return way.as_posix()


def _parts(source: Path, tree: Folder) -> list[Part]:
    """Parquet files with images if there are any, or else arrays or files, whichever has more."""
    if parts := parquet_parts(tree, chosen=source.is_file()):
        return parts
    arrays = array_parts(tree)
    image_files = sum(file.suffix in IMAGE_SUFFIXES for file in tree.all_files())
    if sum(part.images.shape[0] for part in arrays) > image_files:
        return list(arrays)
    if has_class_folders(tree):
        return folder_parts(tree)
    files = [file.path for file in tree.all_files()]
    if tables := [path for path in files if path.suffix.lower() == ".parquet"]:
        raise refuse_table(tables[0])
    is_packed = any(path.suffix.lower() in ARCHIVE_SUFFIXES for path in files)
    advice = " Unpack archives first." if is_packed else ""
    raise ValueError(
        f"{source} holds no data set, but {some(path.name for path in files) or 'nothing'}. "
        "Expected a folder of images for each class, Parquet files, .npz or .npy arrays of labels "
        f"and of (N, H, W, C) images, or torchvision's CIFAR.{advice}"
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
    """What is named for one split is taken out of a folder that is named for another."""
    taken = {source / name for names in splits.values() for name in names}
    return {
        split: [part for name in names for part in _named(source, name, split, taken)]
        for split, names in splits.items()
    }


def _named(source: Path, name: str, split: str, taken: set[Path]) -> list[Part]:
    """All that lies under a path, a pattern, or an array's name in an .npz."""
    path = source / name
    if source.is_file() and Path(name).parts[:1] == (source.name,):  # as the messages name it
        path = source.parent / name
    if path.parent.is_file():
        arrays = array_parts(list_tree(path.parent))
        for part in arrays:
            if Path(part.name).name == path.name:
                return [part]
        raise ValueError(unknown("array", path.name, [Path(part.name).name for part in arrays]))
    matches = [path] if path.exists() else sorted(glob.glob(name, root_dir=source))  # noqa: PTH207
    if not matches:
        there = some(sorted(child.name for child in source.glob("[!.]*")), 8)
        raise ValueError(f"There is no {name} in {source}, but {there}.")
    paths = [path] if path.exists() else [source / match for match in matches]
    files = [list_tree(path).files[0] for path in paths if path.is_file()]
    trees = [list_tree(path).without(taken) for path in paths if path.is_dir()]
    if files:
        trees.append(Folder(Path(os.path.commonpath([file.path.parent for file in files])), files))
    parts: list[Part] = []
    for tree in trees:
        found = parquet_parts(tree, chosen=bool(files))
        if not found and has_class_folders(tree):
            found = [whole_folder(tree, name, split)]
        parts += found or array_parts(tree)
    return parts
