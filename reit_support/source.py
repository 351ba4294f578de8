"""A digest of a function's own text, and the steps by which it reads other names."""

import ast
import dis
import linecache
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

from reit_support.release import bare_tree, tree_digest
from reit_support.seeds import digest

_SEEN: dict[int, tuple[CodeType, str]] = {}  # the code is held, so that its id stays its own


def source_digest(code: CodeType) -> str:
    """Of the syntax tree that `code` was compiled from. Neither layout nor Python's version counts.

    Its instructions stand in if there is no such text, as after `exec` or an edit of its file.
    """
    if id(code) not in _SEEN:
        _SEEN[id(code)] = code, _from_its_text(code) or instructions_digest(code)
    return _SEEN[id(code)][1]


def _from_its_text(code: CodeType) -> str | None:
    with suppress(OSError, SyntaxError, ValueError):
        path, text = Path(code.co_filename), "".join(linecache.getlines(code.co_filename))
        if path.is_file():  # otherwise it is a notebook's cell, whose text never changes
            text = path.read_text("utf-8-sig")
            if (code.co_firstlineno, instructions_digest(code)) not in _compiled(text):
                return None
        found = [node for node in ast.walk(bare_tree(text)) if _begins(node, code)]
        return tree_digest(found[0]) if len(found) == 1 else None  # two lambdas may share a line
    return None


def _begins(node: ast.AST, code: CodeType) -> bool:
    if not isinstance(node, ast.FunctionDef | ast.Lambda):
        return False
    first = [*getattr(node, "decorator_list", ()), node][0]
    return (getattr(node, "name", "<lambda>"), first.lineno) == (code.co_name, code.co_firstlineno)


@lru_cache(maxsize=16)
def _compiled(text: str) -> set[tuple[int, str]]:
    """The line and the instructions of each function that a file's text defines."""

    def within(code: CodeType) -> Iterator[CodeType]:
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from (constant, *within(constant))

    whole = compile(text, "", "exec", dont_inherit=True)
    return {(code.co_firstlineno, instructions_digest(code)) for code in within(whole)}


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and then of the functions inside it."""
    for step in dis.get_instructions(code):
        if step.opcode in dis.hasconst:
            yield step._replace(argval=code.co_consts[step.arg or 0])
        elif step.opname != "EXTENDED_ARG":
            yield step
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from instructions(constant)


def instructions_digest(code: CodeType) -> str:
    """Comments, docstrings and line numbers are not among a function's instructions."""

    def shown(value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_varnames, value.co_argcount, value.co_exceptiontable.hex()
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return digest(shown(code), [(step.opname, shown(step.argval)) for step in instructions(code)])
