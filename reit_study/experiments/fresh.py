"""Record when a `--fresh` run started, so that it can resume after an interrupt."""

import time
from contextlib import suppress
from pathlib import Path

from reit_support.files import write_atomically
from reit_support.progress import is_first_rank, notice
from reit_support.seeds import digest


def begin_fresh_run(folder: Path, name: str) -> float:
    """The time before which stored results are ignored: now, or when an unfinished run began."""
    marker = _marker(folder, name)
    with suppress(FileNotFoundError, ValueError):
        since = float(marker.read_text(encoding="utf-8"))
        notice(
            f"Going on with the fresh run of {time.strftime('%d %b, %H:%M', time.localtime(since))}"
            f", which did not finish. To begin again, delete {marker}."
        )
        return since
    since = time.time()
    if is_first_rank():
        write_atomically(marker, repr(since))
    return since


def end_fresh_run(folder: Path, name: str) -> None:
    _marker(folder, name).unlink(missing_ok=True)


def _marker(folder: Path, name: str) -> Path:
    return folder / f"fresh-{digest(name)[:8]}"
