"""Which of this project's own files differ from the ones that were released.

release.json holds a digest of each file as it was released, and `python tools/vouch.py` writes it.
A file that matches is not part of a result's identity, because the revision numbers in identity.py
stand for it. So an upgrade or a `git pull` keeps stored results, and a local edit does not, whether
or not it is committed.
"""

import ast
import hashlib
import json
import os
from functools import cache
from glob import glob
from pathlib import Path
from typing import Any

PACKAGES = ("reit_support", "reit_core", "reit_audit", "reit_study")  # each may import those before
ROOT = Path(__file__).parents[1]
MANIFEST = Path(__file__).with_name("release.json")
# For each file, the digests of its text and of its bare code. The first spares us parsing it.
RELEASED: dict[str, list[str]] = json.loads(MANIFEST.read_bytes())


def bare_tree(source: str | bytes) -> ast.Module:
    """Code without its comments, docstrings and layout, none of which change a result."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        is_definition = isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
        if is_definition and ast.get_docstring(node):  # type: ignore[arg-type]
            del node.body[0]  # type: ignore[attr-defined]
    return tree


def tree_digest(tree: ast.AST) -> str:
    """The same under every version of Python, which `ast.dump` and `ast.unparse` are not."""

    def plain(node: Any) -> Any:
        if isinstance(node, ast.Constant):
            return repr(node.value)
        if isinstance(node, ast.JoinedStr):  # Python 3.12 may add empty pieces of text
            return ["f-string", *(piece for piece in map(plain, node.values) if piece != "''")]
        if isinstance(node, ast.AST):  # and a later Python adds fields, which are empty here
            fields = {k: plain(v) for k, v in ast.iter_fields(node) if v not in (None, [])}
            return [type(node).__name__, fields]
        return list(map(plain, node)) if isinstance(node, list) else node

    return text_digest(json.dumps(plain(tree), sort_keys=True).encode())


@cache
def text_digest(text: bytes) -> str:
    return hashlib.sha256(text.replace(b"\r\n", b"\n")).hexdigest()[:16]


@cache
def bare_digest(text: bytes) -> str:
    try:
        return tree_digest(bare_tree(text))
    except (SyntaxError, ValueError):  # a compiled module, or a file in the middle of an edit
        return text_digest(text)


def our_files(*folders: str) -> dict[str, bytes]:
    """The text of each module in these folders, by its path from the root."""
    names = [
        f"{folder}/{name}".replace(os.sep, "/")
        for folder in folders
        for name in glob("**/*.py", root_dir=ROOT / folder, recursive=True)  # noqa: PTH207
    ]  # unlike pathlib, glob leaves out the hidden files and folders of editors
    # A wheel carries the notebooks inside a package.
    return {name: (ROOT / name).read_bytes() for name in names if "/bundled/" not in name}


def manifest() -> dict[str, list[str]]:
    """What release.json would hold for the files as they are."""
    files = sorted(our_files(*PACKAGES).items())
    return {name: [text_digest(text), bare_digest(text)] for name, text in files}


def is_edited(name: str, text: bytes, released: dict[str, list[str]] | None = None) -> bool:
    digests = (RELEASED if released is None else released).get(name, ())
    return text_digest(text) not in digests and bare_digest(text) not in digests


def was_pulled(name: str, text: bytes) -> bool:
    """Whether the file is that of a release which has arrived since this process began."""
    return not is_edited(name, text, json.loads(MANIFEST.read_bytes()))


# A file may be edited while a process runs on with the code that it loaded earlier.
AT_IMPORT = our_files(*PACKAGES)
