"""Parquet files, as the Hugging Face hub keeps them."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import pyarrow
from pyarrow.parquet import ParquetFile

from reit_study.data.images import Encoded, Source
from reit_study.data.parts import Part, Rows, label_names, some, split_named, warn, words_of
from reit_study.data.tree import File, Folder

IMAGE_COLUMNS = ("img", "image", "images")
LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "target")
SPLIT_COLUMNS = ("set", "subset", "partition", "usage")  # and any with "split" in its name
# A row's split where the flag is false, and where it is true.
FLAG_COLUMNS = {
    "is_test": ("train", "test"),
    "is_train": ("test", "train"),
    "is_valid": ("train", "valid"),
}


@dataclass
class Table(Part):
    """One file, or those of its rows that a column marks as one split."""

    mark: str | None = None

    def identity(self, file: File) -> str:
        return file.real if self.mark is None else f"{file.real}/{self.mark}"

    def size(self) -> tuple[int, int]:
        with _opened(self.files[0].path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            return file.metadata.num_rows, sum(group.total_byte_size for group in groups)

    def read(self, known: Collection[str]) -> Rows:
        path = self.files[0].path
        rows = _rows(path)
        if self.mark is not None:
            kept = [mark == self.mark for mark in _marks(path)]
            rows.images = list(compress(rows.images, kept))
            rows.names = list(compress(rows.names, kept))
        return rows


def table_parts(tree: Folder) -> list[Part]:
    """Tables that hold no images are not parts."""
    parts: list[Part] = []
    damaged = []
    for file in (file for file in tree.all_files() if file.suffix == ".parquet"):
        way = file.path.relative_to(tree.path)
        name, split = way.as_posix(), split_named(*way.parent.parts, way.stem)
        try:
            if not _image_column(file.path):
                continue
        except ValueError as error:
            damaged.append((split, error))
            continue
        # The hub calls any single table "train", so that name gives way to a split column.
        marks = sorted(set(_marks(file.path))) if split in ("train", None) else []
        if any(map(split_named, marks)) or (split is None and len(marks) > 1):
            parts += [Table(f"{name}/{mark}", split_named(mark), [file], mark) for mark in marks]
        else:
            parts.append(Table(name, split, [file]))
    has_named_files = any(split_named(part.files[0].path.name) for part in parts)
    for split, cause in damaged:
        if split or not has_named_files:  # else it is a side file, and is reported as left out
            raise cause
    return parts


@contextmanager
def _opened(path: Path) -> Iterator[ParquetFile]:
    try:
        with path.open("rb") as stream:  # pyarrow itself opens only UTF-8 names
            yield ParquetFile(stream)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} is truncated or is not a Parquet file. The cause may be an unfinished "
            "download, a broken link or a clone without git-lfs."
        ) from error


def _column(schema: pyarrow.Schema, wanted: Collection[str]) -> str | None:
    names = {name.lower(): name for name in schema.names}
    return next((names[name] for name in wanted if name in names), None)


def _image_column(path: Path) -> str | None:
    with _opened(path) as file:
        schema = file.schema_arrow
    name = _column(schema, IMAGE_COLUMNS)
    if name is None:
        return None
    kind = schema.field(name).type
    if pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return name if "binary" in str(kind) and not pyarrow.types.is_nested(kind) else None


def _marks(path: Path) -> list[str]:
    """Each row's split as the table spells it, if the table has a column for that."""
    with _opened(path) as file:
        certain = [name.lower() for name in file.schema_arrow.names if "split" in words_of(name)]
        column = _column(file.schema_arrow, (*certain, *SPLIT_COLUMNS, *FLAG_COLUMNS))
        if column is None:
            return []
        values = file.read([column])[column].to_pylist()
    splits = FLAG_COLUMNS.get(column.lower())
    marks = [splits[bool(value)] if splits else str(value) for value in values]
    return marks if certain or any(map(split_named, set(marks))) else []


def _rows(path: Path) -> Rows:
    with _opened(path) as file:
        schema = file.schema_arrow
        image, label = _image_column(path), _column(schema, LABEL_COLUMNS)
        table = file.read([name for name in (image, label) if name])
    contents = table[image]
    if pyarrow.types.is_struct(contents.type):
        contents = table.flatten()[f"{image}.bytes"]
    if contents.null_count:
        raise ValueError(f"{contents.null_count:,} rows of {path} hold no image, or only its path.")
    place = f" of {path}"
    images: list[Source] = [
        Encoded(f"Row {row}{place}", data) for row, data in enumerate(contents.to_pylist())
    ]
    if label is None:
        warn(f"{path} has no label column ({some(LABEL_COLUMNS)}), but {some(schema.names)}.")
        return Rows(images, [None] * len(images))
    if pyarrow.types.is_nested(table[label].type):
        raise ValueError(f"{label} in {path} is a {table[label].type}, and not one class a row.")
    labels = table[label].to_pylist()
    numbered = any(isinstance(value, int | float) for value in labels)
    return Rows(images, label_names(labels), _declared(schema, label), numbered)


def _declared(schema: pyarrow.Schema, label: str) -> list[str]:
    """The hub's list of classes. ImageNet has two named crane, so repeated names are numbered."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names", [])
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]
