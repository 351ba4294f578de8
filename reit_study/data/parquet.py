"""Parquet files, as the Hugging Face hub keeps them."""

import json
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow
import pyarrow.parquet

from reit_study.data.images import Encoded
from reit_study.data.limits import require_room
from reit_study.data.parts import Part, Rows, label_names, some, split_named, warn
from reit_study.data.tree import File, Folder

IMAGE_COLUMNS = ("img", "image", "images")
LABEL_COLUMNS = ("fine_label", "label", "labels", "class", "target")
_SHARD = re.compile(r"(?P<name>.*)-(?P<number>\d+)-of-(?P<total>\d+)")


@dataclass
class Shards(Part):
    chosen: bool = False  # the user named these very files

    def read(self, known: Collection[str]) -> Rows:
        paths = [file.path for file in self.files]
        self._require_all(paths)
        footers = [_footer(path) for path in paths]
        size = sum(f.row_group(n).total_byte_size for f in footers for n in range(f.num_row_groups))
        require_room(self.name, sum(footer.num_rows for footer in footers), size)
        if len({_series(path) for path in paths}) > 1 and not self.chosen:
            warn(f"{some(path.name for path in paths)} are read as one split.")
        rows = Rows()
        for path in paths:
            images, labels, declared = _columns(path)
            rows.images += images
            rows.names += _names(path, labels, declared)
            rows.declared = rows.declared or declared
            rows.numbered |= any(isinstance(label, int | float) for label in labels)
        return rows

    def _require_all(self, paths: list[Path]) -> None:
        numbers = defaultdict(set)
        for path in paths:
            if shard := _SHARD.match(path.stem):
                numbers[shard["name"], int(shard["total"])].add(shard["number"])
        if len({name for name, _ in numbers}) < len(numbers):
            raise ValueError(
                f"{paths[0].parent} has shards of several exports: {some(p.name for p in paths)}. "
                "Keep one set."
            )
        counted = sorted(int(path.stem) for path in paths if path.stem.isdecimal())
        unbroken = [list(range(first, first + len(counted))) for first in (0, 1)]
        if counted not in unbroken and not self.chosen:
            warn(f"The numbers of the shards in {paths[0].parent} have gaps: {some(counted)}.")
        for (name, total), present in numbers.items():
            if len(present) < total:
                found = f"Only {len(present)} of the {total} shards of {name} are there"
                if not self.chosen:
                    raise ValueError(
                        f"{found} in {paths[0].parent}. Fetch the others, or take these alone "
                        f"with --splits {self.split or 'train'}='{self.name}' (splits= in Python)."
                    )
                warn(f"{found}.")


def parquet_parts(tree: Folder, chosen: bool = False) -> list[Part]:
    """The files of one folder and split are one part. Tables that hold no images are not parts."""
    groups = defaultdict(list)
    for file in tree.all_files():
        if file.suffix == ".parquet" and _image_column(file.path):
            way = file.path.relative_to(tree.path)
            split = split_named(*way.parent.parts, way.stem)
            groups[way.parent, split, None if split else _series(way)].append(file)
    return [
        Shards((folder / _pattern(files)).as_posix(), split, files, chosen)
        for (folder, split, _), files in groups.items()
    ]


def refuse_table(path: Path) -> ValueError:
    columns = some((f"{c.name} ({c.type})" for c in _footer(path).schema.to_arrow_schema()), 8)
    return ValueError(
        f"{path} has the columns {columns}. Expected img or image, with the bytes of each image "
        "and not its path."
    )


def _series(path: Path) -> str:
    """A file's name without its shard number."""
    return re.sub(r"[-_.]\d+[-_.].*|[-_.]?\d+$", "", path.stem)


def _pattern(files: list[File]) -> str:
    names = [file.path.name for file in files]
    if len(names) == 1:
        return names[0]
    return os.path.commonprefix(names).rstrip("0123456789") + "*.parquet"  # noqa: RUF071


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(
            f"{path} is truncated or is not a Parquet file. An unfinished download, a broken link "
            "and a clone without git-lfs all look so."
        ) from error


def _footer(path: Path) -> pyarrow.parquet.FileMetaData:
    with _reading(path):
        return pyarrow.parquet.read_metadata(path)


def _column(schema: pyarrow.Schema, wanted: tuple[str, ...]) -> str | None:
    names = {name.lower(): name for name in schema.names}
    return next((names[name] for name in wanted if name in names), None)


def _image_column(path: Path) -> str | None:
    schema = _footer(path).schema.to_arrow_schema()
    name = _column(schema, IMAGE_COLUMNS)
    if name is None:
        return None
    kind = schema.field(name).type
    if pyarrow.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return name if kind in (pyarrow.binary(), pyarrow.large_binary()) else None


def _columns(path: Path) -> tuple[list[Encoded], list[object], list[str]]:
    """The images, their labels, and the class names in the file's metadata."""
    with _reading(path), pyarrow.parquet.ParquetFile(path) as file:
        schema = file.schema_arrow
        image, label = _image_column(path), _column(schema, LABEL_COLUMNS)
        table = file.read([name for name in (image, label) if name])
    contents = table[image]
    if pyarrow.types.is_struct(contents.type):
        contents = table.flatten()[f"{image}.bytes"]
    if contents.null_count:
        raise ValueError(
            f"{contents.null_count:,} rows of {path} have a path or nothing for an image."
        )
    place = f" of {path}"
    images = [Encoded(f"Row {row}{place}", data) for row, data in enumerate(contents.to_pylist())]
    if label is None:
        warn(f"{path} has no label column ({some(LABEL_COLUMNS)}), but {some(schema.names)}.")
        return images, [None] * len(images), []
    if pyarrow.types.is_nested(table[label].type):
        raise ValueError(f"{label} in {path} is a {table[label].type}, and not one class a row.")
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    declared = metadata.get("info", {}).get("features", {}).get(label, {}).get("names", [])
    return images, table[label].to_pylist(), _distinct(declared)


def _distinct(names: list[str]) -> list[str]:
    """ImageNet has two classes named crane, so a repeated name gets its number."""
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} ({n})" for n, name in enumerate(names)]


def _names(path: Path, labels: list[object], declared: list[str]) -> list[str | None]:
    if not declared:
        return label_names(labels)
    name_of = {name: name for name in declared} | {None: None, "-1": None}
    name_of |= {str(number): name for number, name in enumerate(declared)}
    stored = label_names(labels)
    for row, label in enumerate(stored):
        if label not in name_of:
            raise ValueError(f"Row {row} of {path} has the unknown label {label}.")
    return [name_of[label] for label in stored]
