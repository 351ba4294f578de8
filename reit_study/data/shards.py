"""Decide whether several files are the shards of one split, and whether all of them are there."""

import re
from collections import defaultdict
from collections.abc import Collection

from reit_study.data.arrays import ArrayPair
from reit_study.data.parquet import Table
from reit_study.data.parts import HOW_TO_NAME_SPLITS, Part, some, warn


def are_one_split(parts: list[Part]) -> bool:
    """Tables of one split and folder are. Arrays must differ only by a count from 0 or 1."""
    if len(parts) == 1 or len({part.files[0].path.parent for part in parts}) > 1:
        return len(parts) == 1
    if isinstance(parts[0], ArrayPair):
        series = {re.sub(r"\d+", "0", part.name) for part in parts}
        numbers = zip(*(re.findall(r"\d+", part.name) for part in parts), strict=False)
        return len(series) == 1 and any(map(_is_a_count, numbers))
    if len({str(part.mark).lower() for part in parts if isinstance(part, Table)}) != 1:
        return False
    stems = sorted(part.files[0].path.stem for part in parts)
    series = {re.sub(r"[-_.]\d+[-_.].*|[-_.]?\d+$", "", stem) for stem in stems}
    if len(series) > 1 and parts[0].split:
        warn(f"{some(part.name for part in parts)} are read as one split.")
    return len(series) == 1 or parts[0].split is not None


def require_all_shards(parts: list[Part], is_named: bool) -> None:
    """Refuse an incomplete download. If the user has named the files, only warn of it."""
    paths = {part.files[0].path for part in parts if isinstance(part, Table | ArrayPair)}
    numbers = defaultdict(set)
    for path in paths:
        if shard := re.match(r"(.*)-(\d+)-of-(\d+)", path.stem):
            numbers[path.parent / shard[1], int(shard[3])].add(shard[2])
    if len({name for name, _ in numbers}) < len(numbers):
        raise ValueError(f"{some(sorted(paths))} are shards of several exports. Keep one set.")
    for (name, total), present in numbers.items():
        if len(present) < total:
            found = f"Only {len(present)} of the {total} shards of {name} are there."
            if not is_named:
                raise ValueError(f"{found} Fetch the others, or name these. {HOW_TO_NAME_SPLITS}")
            warn(found)
    bare = sorted(path.stem for path in paths if path.stem.isdecimal())
    if not _is_a_count(bare) and not is_named:
        warn(f"The numbers of the shards in {min(paths).parent} have gaps: {some(bare)}.")


def _is_a_count(numbers: Collection[str]) -> bool:
    values = sorted(map(int, numbers))
    return any(values == list(range(first, first + len(values))) for first in (0, 1))
