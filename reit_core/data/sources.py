"""Finding the images and class names in a folder, whichever way it is laid out."""

import json
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet
import torch
import torchvision
from torch import Tensor

from reit_core.data.images import Encoded, Source

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff"}
IMAGE_SUFFIXES |= {".ppm", ".pgm", ".avif", ".heic"}  # one that Pillow cannot read is named
TEST_NAMES = ("test", "val", "valid", "validation")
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


def find_images(folder: Path) -> Found:
    if not folder.is_dir():
        raise FileNotFoundError(f"There is no data folder {folder}.")
    for name, dataset in TORCHVISION_FOLDERS.items():
        if folder.name == name or (folder / name).is_dir():
            return _torchvision(dataset, folder.parent if folder.name == name else folder)
    patterns = ("*.parquet", "*/*.parquet")
    for pattern in patterns:
        if files := [file for file in sorted(folder.glob(pattern)) if _visible(file)]:
            return read_parquet(files)
    return _class_folders(folder)


def _visible(path: Path) -> bool:
    return not path.name.startswith(".") and path.name != "__MACOSX"


def _subfolders(folder: Path) -> dict[str, Path]:
    # macOS stores accents decomposed, and Linux as typed.
    children = (child for child in folder.iterdir() if child.is_dir() and _visible(child))
    return dict(sorted((unicodedata.normalize("NFC", child.name), child) for child in children))


def _image_files(folder: Path) -> list[Path]:
    files = []
    for child in sorted(filter(_visible, folder.iterdir())):
        if child.suffix.lower() in IMAGE_SUFFIXES and not child.is_dir():
            files.append(child)
        elif child.is_dir():
            files += _image_files(child)
    return files


def _class_folders(folder: Path) -> Found:
    splits = {name.lower(): path for name, path in _subfolders(folder).items()}
    # "train" may also be a class, beside "car" and "plane".
    is_split = "train" in splits and bool(_subfolders(splits["train"]))
    train = _subfolders(splits["train"] if is_split else folder)
    if len(train) < 2 or (not is_split and set(splits) <= {"train", *TEST_NAMES}):
        raise ValueError(
            f"{folder} holds no data set. Expected train/ with test/ or val/, each with a folder "
            "for every class; two or more class folders; Parquet files; or torchvision's CIFAR."
        )
    inner = [set(_subfolders(path)) for path in train.values()]
    if not is_split and len(set.intersection(*inner)) > 1:
        raise ValueError(
            f"The folders in {folder} share subfolders, so they look like splits and not classes. "
            "Name them train/ and test/."
        )
    classes = list(train)
    tests = [splits[name] for name in TEST_NAMES if is_split and name in splits]
    # ImageNet's test/ has no labels, so the first split that has class folders is taken.
    test = next(filter(None, map(_subfolders, tests)), None)
    if tests and test is None:
        raise ValueError(f"{tests[0]} has no class folders, so its images have no labels.")
    if strays := [path for name, path in (test or {}).items() if name not in train]:
        raise ValueError(f"The class {strays[0]} has no training images.")

    def labelled(folders: dict[str, Path], may_be_empty: bool) -> Labelled:
        sources: list[Source] = []
        labels = []
        for name, path in folders.items():
            files = _image_files(path)
            if not files and not may_be_empty:
                raise ValueError(f"The class {path} has no images. Add some, or remove it.")
            sources += files
            labels += [classes.index(name)] * len(files)
        return sources, labels

    return Found(classes, labelled(train, False), labelled(test, True) if test else None)


def _torchvision(dataset: Any, root: Path) -> Found:
    try:
        train, test = (dataset(root, train=is_train) for is_train in (True, False))
    except RuntimeError as error:  # these are pickles, opened only if their checksums hold
        raise ValueError(
            f"The CIFAR files in {root} are incomplete or fail torchvision's checksums."
        ) from error
    pair = [(torch.from_numpy(s.data).permute(0, 3, 1, 2), s.targets) for s in (train, test)]
    return Found(train.classes, *pair)


def read_parquet(files: list[Path]) -> Found:
    """Files in the Hugging Face layout, whose names or folders begin with their split."""

    def of_split(name: str) -> list[Path]:
        return [f for f in files if f.name.lower().startswith(name) or f.parent.name == name]

    def has_labels(split: list[Path]) -> bool:  # the hub marks a secret test set with -1
        return bool(split) and set(_parquet_columns(split[0])[1]) != {-1}

    train, test = of_split("train"), next(filter(has_labels, map(of_split, TEST_NAMES)), [])
    if not train:
        raise ValueError(f"{files[0].parent} has no Parquet file named train*.parquet.")
    tables = {file: _parquet_columns(file) for file in train + test}
    classes = tables[train[0]][2]
    if not classes:
        classes = [str(label) for label in sorted({x for f in train for x in tables[f][1]})]

    def labelled(split: list[Path]) -> Labelled:
        sources: list[Source] = []
        labels = []
        index = {name: label for label, name in enumerate(classes)}
        for file in split:
            images, values, names = tables[file]
            by_number = dict(enumerate(names))
            for row, (image, value) in enumerate(zip(images, values, strict=True)):
                name = by_number.get(value) if names else str(value)
                if name not in index:
                    raise ValueError(f"Row {row} of {file} has the unknown label {value!r}.")
                content = image.get("bytes") if isinstance(image, dict) else image
                sources.append(Encoded(f"Row {row} of {file}", content or b""))
                labels.append(index[name])
        return sources, labels

    return Found(classes, labelled(train), labelled(test) if test else None)


def _parquet_columns(file: Path) -> tuple[list[Any], list[Any], list[str]]:
    try:
        table = pyarrow.parquet.read_table(file)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{file} is truncated or is not a Parquet file.") from error
    image = next((c for c in ("img", "image") if c in table.column_names), None)
    label = next((c for c in ("fine_label", "label", "labels") if c in table.column_names), None)
    if image is None or label is None:
        raise ValueError(
            f"{file} has the columns {table.column_names}. Expected img or image, "
            "and label or fine_label."
        )
    metadata = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names", [])
    return table[image].to_pylist(), table[label].to_pylist(), names
