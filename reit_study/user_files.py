"""FILE.py:NAME, by which a user names a model or a method of their own."""

import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reit_support.settings import unknown


@contextmanager
def as_a_script(path: Path) -> Iterator[None]:
    """Code in here can import the file's neighbours, and sees none of our arguments."""
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    ours, sys.argv = sys.argv, [str(path)]
    try:
        yield
    except SystemExit as stop:
        raise ValueError(
            f"{path} exits ({stop.code}) when it is run with no arguments. Give its arguments "
            'defaults, or put that code under `if __name__ == "__main__":`.'
        ) from None
    finally:
        sys.argv = ours


def run_file(path: Path) -> dict[str, Any]:
    """The variables that the file defines."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with as_a_script(path):
        return runpy.run_path(str(path))


def callable_named(name: str, variables: dict[str, Any], kind: str) -> Callable[..., Any]:
    found = {key: value for key, value in variables.items() if callable(value)}
    if name not in found:
        raise ValueError(f"{variables['__file__']}: {unknown(kind, name, found)}")
    return found[name]
