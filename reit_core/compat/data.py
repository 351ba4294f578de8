"""Released names of the readers of data and weights."""

from collections.abc import Collection
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

MODULES: dict[str, str] = {
    "reit_core.data.arrays": "reit_study.data.arrays",
    "reit_core.data.classes": "reit_study.data.classes",
    "reit_core.data.datasets": "reit_study.data.datasets",
    "reit_core.data.folders": "reit_study.data.folders",
    "reit_core.data.images": "reit_study.data.images",
    "reit_core.data.layout": "reit_study.data.layout",
    "reit_core.data.limits": "reit_study.data.limits",
    "reit_core.data.parquet": "reit_study.data.parquet",
    "reit_core.data.parts": "reit_study.data.parts",
    "reit_core.data.sources": "reit_study.data.sources",
    "reit_core.data.split": "reit_study.data.split",
    "reit_core.data.tree": "reit_study.data.tree",
    "reit_core.training.datasets": "reit_study.data.datasets",
    "reit_core.training.images": "reit_study.data.images",
    "reit_core.training.sources": "reit_study.data.sources",
}
NAMES: dict[str, dict[str, str]] = {
    "reit_core": {"load_data": "reit_study:load_data"},
    "reit_study.data.datasets": {"LARGEST_IN_MEMORY": "reit_study.data.split:LARGEST_IN_MEMORY"},
    "reit_study.data.limits": {"require_count": f"{__name__}:require_count"},
    "reit_study.data.parquet": {
        name: f"{__name__}:{name}" for name in ("Shards", "parquet_parts", "refuse_table")
    },
    "reit_study.data.sources": {
        "IMAGE_SUFFIXES": "reit_study.data.folders:IMAGE_SUFFIXES",
        **{name: f"{__name__}:{name}" for name in ("TEST_NAMES", "read_parquet", "parquet_rows")},
    },
}

TEST_NAMES = ("test", "testing", "eval", "evaluation", "val", "valid", "validation", "dev")


def require_count(name: str, value: object, largest: int) -> None:
    if not isinstance(value, Integral) or not 1 <= int(value) <= largest:
        raise ValueError(f"{name} must be a whole number from 1 to {largest:,}, not {value!r}.")


@dataclass
class Shards:
    name: str
    split: str | None
    files: list[Any]
    chosen: bool = False

    def read(self, known: Collection[str]) -> Any:
        from reit_study.data.parquet import Table
        from reit_study.data.sources import read_parts

        tables: Any = [Table(self.name, self.split, [file]) for file in self.files]
        return read_parts(tables, known, [])


def parquet_parts(tree: Any, chosen: bool = False) -> list[Any]:
    from reit_study.data.parquet import table_parts

    return table_parts(tree)


def refuse_table(path: Path) -> ValueError:
    return ValueError(f"{path} has no column img or image with the bytes of each image.")


def parquet_rows(files: list[Path]) -> dict[str, Any]:
    from reit_study.data.sources import read_splits
    from reit_study.data.tree import Folder, list_tree

    tree = Folder(files[0].parent.parent, [list_tree(file).files[0] for file in files])
    chosen: dict[str, list[Any]] = {}
    for part in parquet_parts(tree):
        chosen.setdefault(part.split or "train", []).append(part)
    return read_splits(chosen, (), for_testing=False, is_named=False)


def read_parquet(files: list[Path]) -> Any:
    from reit_study.data.sources import labelled

    return labelled(parquet_rows(files), None)
