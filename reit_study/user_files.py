"""FILE.py:NAME, by which a user names a model or a method of their own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from reit_support.settings import unknown

_NAME = "<run_path>"  # of a user's file while it runs, as under runpy


@contextmanager
def as_a_script(path: Path, variables: dict[str, Any]) -> Iterator[ModuleType]:
    """Code in here can import the file's neighbours, and sees none of our arguments.

    The file stands in for `__main__`, where pickle looks for a class that the script once saved.
    """
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
    script = ModuleType(_NAME)
    vars(script).update(variables)
    ours, sys.argv, main = sys.argv, [str(path)], sys.modules["__main__"]
    sys.modules["__main__"] = sys.modules[_NAME] = script
    try:
        yield script
    except SystemExit as stop:
        raise ValueError(
            f"{path} exits ({stop.code}) when it is run with no arguments. Give its arguments "
            'defaults, or put that code under `if __name__ == "__main__":`.'
        ) from None
    finally:
        sys.argv, sys.modules["__main__"] = ours, main
        sys.modules.pop(_NAME, None)


def run_file(path: Path) -> dict[str, Any]:
    """The variables that the file defines."""
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    with as_a_script(path, {"__file__": str(path)}) as script:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(script))
    return vars(script)


def callable_named(name: str, variables: dict[str, Any], kind: str) -> Callable[..., Any]:
    found = {key: value for key, value in variables.items() if callable(value)}
    if name not in found:
        raise ValueError(f"{variables['__file__']}: {unknown(kind, name, found)}")
    return found[name]
