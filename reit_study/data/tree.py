"""Everything under a folder, listed once. Hidden files, and links that loop, are not in it."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from reit_study.data.limits import require_room


class File(NamedTuple):
    path: Path
    real: str  # where its links lead
    linked: bool  # whether the way to it has a link

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@dataclass
class Folder:
    path: Path
    files: list[File] = field(default_factory=list)
    folders: dict[str, "Folder"] = field(default_factory=dict)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def without(self, paths: Collection[Path]) -> "Folder":
        """Less these paths, and less the folders that held nothing else."""
        rest = Folder(self.path, [file for file in self.files if file.path not in paths])
        for name, folder in self.folders.items():
            smaller = folder.without(paths)
            is_emptied = any(folder.all_files()) and not any(smaller.all_files())
            if folder.path not in paths and not is_emptied:
                rest.folders[name] = smaller
        return rest

    def all_files(self) -> Iterator[File]:
        for folder in self.walk():
            yield from folder.files


def list_tree(source: Path) -> Folder:
    """A single file is listed as a folder that holds nothing else."""
    if source.is_file():
        return Folder(source.parent, [File(source, str(source.resolve()), False)])
    count = 0

    def listed(path: Path, way: list[Path], linked: bool) -> Folder:
        nonlocal count
        folder = Folder(path)
        with os.scandir(path) as scan:
            entries = sorted(filter(_visible, scan), key=lambda entry: entry.name)
        count += len(entries)
        require_room(source, count)
        for entry in entries:
            child, is_link = path / entry.name, entry.is_symlink()
            real = Path(os.path.realpath(child)) if is_link else way[-1] / entry.name
            is_folder = os.path.isdir(real) if is_link else entry.is_dir()  # noqa: PTH112
            if not is_folder:
                folder.files.append(File(child, str(real), linked or is_link))
            elif not any(above.is_relative_to(real) for above in way):
                # macOS stores accents decomposed, and Linux as typed.
                name = unicodedata.normalize("NFC", entry.name)
                folder.folders[name] = listed(child, [*way, real], linked or is_link)
        return folder

    return listed(source, [source.resolve()], False)


def _visible(entry: os.DirEntry[str]) -> bool:
    litter = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN")
    return not entry.name.startswith(".") and entry.name not in litter
