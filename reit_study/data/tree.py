"""List everything under a folder once, but for hidden files and links that loop."""

import os
import unicodedata
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from reit_study.data.limits import require_room

# Systems and tools leave these behind, with copies or thumbnails of the images.
LITTER = ("__MACOSX", "__pycache__", "@eaDir", "lost+found", "$RECYCLE.BIN", ".ipynb_checkpoints")


class File(NamedTuple):
    path: Path
    real: str  # where its links lead
    linked: bool  # whether its path passes through a link

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


@dataclass
class Folder:
    path: Path
    files: list[File] = field(default_factory=list)
    folders: dict[str, "Folder"] = field(default_factory=dict)
    hidden: list[Path] = field(default_factory=list)  # folders that are not listed

    def add(self, name: str, folder: "Folder") -> None:
        """Add a subfolder. If one has this name already, as another spelling, the two merge."""
        if (present := self.folders.setdefault(name, folder)) is not folder:
            present.files += folder.files
            for inner_name, inner in folder.folders.items():
                present.add(inner_name, inner)

    def walk(self) -> Iterator["Folder"]:
        yield self
        for folder in self.folders.values():
            yield from folder.walk()

    def without(self, paths: Collection[Path]) -> "Folder":
        """A copy without these paths, and without the folders that held nothing else."""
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
            entries = sorted(
                (e for e in scan if e.name not in LITTER), key=lambda entry: entry.name
            )
        count += len(entries)
        require_room(source, count)
        for entry in entries:
            child, is_link = path / entry.name, entry.is_symlink()
            real = Path(os.path.realpath(child)) if is_link else way[-1] / entry.name
            is_folder = os.path.isdir(real) if is_link else entry.is_dir()  # noqa: PTH112
            if entry.name.startswith("."):
                folder.hidden += [child] if is_folder else []
            elif not is_folder:
                folder.files.append(File(child, str(real), linked or is_link))
            elif not any(above.is_relative_to(real) for above in way):
                # macOS stores accents decomposed, and Linux as typed.
                name = unicodedata.normalize("NFC", entry.name)
                folder.add(name, listed(child, [*way, real], linked or is_link))
        return folder

    return listed(source, [source.resolve()], False)
