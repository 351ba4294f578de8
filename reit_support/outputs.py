"""The rule for every file that a command or a notebook writes for the user to read.

- A file that we did not write is never replaced: the run is refused.
- One that we wrote for the same request, and that nobody has edited since, is replaced.
- Any other file of ours is first moved into `earlier/TIME/`.

A file is ours if the folder's list names it.
"""

import hashlib
import itertools
import json
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from reit_support.files import write_atomically
from reit_support.progress import notice

LIST = ".reit-outputs"  # a line for each file written: its name, its digest and its request
EARLIER = "earlier"
# The first line of a list that has every file. Release 0.3 left out tables, figures and indexes.
COMPLETE = "# every file that reit wrote here"
_ONCE_UNLISTED = ("tables/", "figures/", "results/")


class Outputs:
    """The files under `folder` that one run writes.

    Processes that give the same time as `began` share one folder for the earlier files.
    """

    def __init__(self, folder: str | os.PathLike[str], began: float | None = None) -> None:
        self.folder = Path(folder).expanduser()
        self.began = time.time() if began is None else began

    def check(self, *names: str) -> None:
        """Refuse if one of these cannot be written. Call it before the long work."""
        for name in names:
            path = self.folder / name
            nearest = next(parent for parent in path.absolute().parents if parent.exists())
            if not nearest.is_dir():
                raise NotADirectoryError(f"Cannot write {path}, because {nearest} is a file.")
            if os.path.lexists(path) and not self.owns(name):
                raise FileExistsError(
                    f"{path} is not on the list of files that reit wrote, so it is not replaced. "
                    "Move it, or write to another folder (--out, or `out` in a notebook)."
                )

    def write(self, name: str, content: bytes | str, request: str | None = None) -> Path:
        """Write a file. Give a `request` if the same one can give other bytes, such as a time."""
        if isinstance(content, str):
            content = content.encode("utf-8", "backslashreplace")  # a file name may not be UTF-8
        path = self.folder / name
        if path.is_file() and path.read_bytes() == content:
            return path
        if not self._is_replaceable(name, request):
            self.clear(name)
        self.claim(name, content, request)  # first, so that an interrupt leaves none unlisted
        write_atomically(path, content)
        return path

    def clear(self, name: str, request: str | None = None) -> None:
        """Take a file of ours away. It is deleted only where `write` would have replaced it."""
        self.check(name)
        path = self.folder / name
        if self._is_replaceable(name, request):
            path.unlink()
        elif path.exists():
            kept = self._earlier_folder(name) / name
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, kept)  # its folder may be a link to another disk

    def claim(self, name: str, content: bytes, request: str | None = None) -> None:
        """List a file as ours."""
        if (line := _line(name, content, request)) not in (listed := self._listed()):
            self.folder.mkdir(parents=True, exist_ok=True)
            with (self.folder / LIST).open("a", encoding="utf-8") as file:
                file.write(f"{line}\n" if listed else f"{COMPLETE}\n{line}\n")

    def owns(self, name: str) -> bool:
        path = self.folder / name
        if not path.is_file():
            return False
        listed = self._listed()
        is_of_an_old_run = listed[:1] not in ([], [COMPLETE]) and name.startswith(_ONCE_UNLISTED)
        if is_of_an_old_run or not path.stat().st_size:
            return True
        return any(line.startswith(f"[{json.dumps(name)},") for line in listed)

    def _is_replaceable(self, name: str, request: str | None) -> bool:
        path = self.folder / name
        if request is None or not path.is_file():
            return False
        return _line(name, path.read_bytes(), request) in self._listed()

    def _listed(self) -> list[str]:
        with suppress(FileNotFoundError):
            return (self.folder / LIST).read_text("utf-8", "replace").splitlines()
        return []

    def _earlier_folder(self, name: str) -> Path:
        """This run's folder for earlier files, or a further one if `name` is already in it."""
        stamp = time.strftime("%Y-%m-%d_%H%M%S", time.localtime(self.began))
        names = itertools.chain([stamp], (f"{stamp}_{number}" for number in itertools.count(2)))
        folders = (self.folder / EARLIER / each for each in names)
        folder = next(each for each in folders if not (each / name).exists())
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            notice(f"The earlier results that this run replaces are kept in {folder}.")
        return folder


def _line(name: str, content: bytes, request: str | None) -> str:
    return json.dumps([name, hashlib.sha256(content).hexdigest()[:16], request])
