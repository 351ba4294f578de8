"""The notebooks and data that travel with the package, and where a result came from."""

import ast
import hashlib
import json
import platform
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import reit_core
from reit_core.runtime.settings import unknown
from reit_study.settings.profiles import ALL_NOTEBOOKS

PACKAGE = Path(reit_core.__file__).parent
HARNESS = Path(__file__).parent
# A wheel carries copies inside the package. A checkout has the originals beside it.
ROOT = HARNESS / "bundled" if (HARNESS / "bundled").is_dir() else HARNESS.parent
PAPER_NOTEBOOKS = ROOT / "notebooks" / "paper"
SHIPPED_RESULTS = ROOT / "data" / "results"
SHIPPED_CHECKPOINTS = ROOT / "data" / "checkpoints" / "cpu"
DIGITS_CHECKPOINTS = ROOT / "data" / "checkpoints" / "quick"


def shipped_results(profile: str) -> Path:
    """Where a profile's shipped records are, if it has any."""
    return SHIPPED_RESULTS if profile == "cpu" else SHIPPED_RESULTS / profile


def notebook_file(name: str) -> Path:
    """One of the paper's notebooks by its name, or the user's own by its path."""
    if name in ALL_NOTEBOOKS:
        return PAPER_NOTEBOOKS / f"{name}.ipynb"
    path = Path(name).expanduser()
    if path.suffix not in (".ipynb", ".py"):
        raise ValueError(f"{unknown('notebook', name, ALL_NOTEBOOKS)} Your own is PATH.ipynb.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no notebook {name}.")
    return path


def reported(table: str) -> dict[str, Any]:
    """The paper's numbers for "table_s1" or "table_s2"."""
    return json.loads((ROOT / "data" / "reported" / f"{table}.json").read_text(encoding="utf-8"))


def bare_code(source: str) -> str:
    """Code without its comments, docstrings and layout, none of which change a result."""
    return ast.unparse(_bare_tree(source))


def code_of(*patterns: str) -> list[str]:
    """The bare code of the library's files that match."""
    files = (file for pattern in patterns for file in sorted(PACKAGE.glob(pattern)))
    return [bare_code(file.read_text(encoding="utf-8")) for file in files]


@cache
def source_digest(folder: str) -> str:
    """A digest of the source in one folder of the library, the same under every Python.

    It only tells a reader that code has changed. Keys use fingerprints of the loaded code.
    """
    outlines = []
    for file in sorted(
        (PACKAGE.parent / "reit_audit" if folder == "evaluation" else PACKAGE / folder).rglob(
            "*.py"
        )
    ):
        with suppress(SyntaxError):  # a file that is half edited must not stop a run
            outlines.append(_outline(_bare_tree(file.read_text(encoding="utf-8"))))
    return hashlib.sha256(json.dumps(outlines).encode()).hexdigest()[:16]


def _bare_tree(source: str) -> ast.Module:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(
            node
        ):
            del node.body[0]
    return tree


def _outline(node: Any) -> Any:
    if isinstance(node, ast.AST):  # newer Pythons add fields, which are empty in our code
        fields = [_outline(value) for _, value in ast.iter_fields(node) if value != []]
        return [type(node).__name__, *fields]
    return [_outline(item) for item in node] if isinstance(node, list) else ascii(node)


@cache
def versions() -> dict[str, str]:
    libraries = ("torch", "timm", "torchattacks", "torchvision", "numpy")
    return {"python": platform.python_version()} | {n: metadata.version(n) for n in libraries}


@cache
def commit() -> str | None:
    """The commit of a checkout, or of an install from a git URL."""
    with suppress(OSError, KeyError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            described = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL)
            return described.decode().strip()
        origin = metadata.distribution("reit-core").read_text("direct_url.json") or "{}"
        return json.loads(origin)["vcs_info"]["commit_id"][:12]
    return None
