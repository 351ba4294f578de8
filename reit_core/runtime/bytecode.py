"""What a loaded function does, without its comments, layout, local names and error texts."""

import dis
from bisect import bisect_left
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import Any, NamedTuple

from reit_core.runtime.seeds import digest

_PADDING = ("NOP", "EXTENDED_ARG")  # they come and go with the layout
_JUMPS = {*dis.hasjrel, *dis.hasjabs}


@cache
def operations(code: CodeType) -> str:
    """A digest of the function's arguments and instructions."""
    bytecode: Any = dis.Bytecode(code)
    instructions = [step for step in bytecode if step.opname not in _PADDING]
    offsets = [step.offset for step in instructions]
    steps = []
    raising = False  # whether the instructions from here on run straight into a `raise`
    for step in reversed(instructions):
        operand: Any = step.arg
        if step.opcode in _JUMPS:
            operand, raising = bisect_left(offsets, step.argval), False
        elif step.opname.startswith(("RAISE", "RETURN", "RERAISE", "YIELD", "STORE", "POP_TOP")):
            raising = step.opname == "RAISE_VARARGS"
        elif step.opcode in dis.hasname:
            operand = step.argval
        if step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg]
            operand = "a message" if raising and isinstance(constant, str) else _constant(constant)
        steps.append((step.opname, operand))
    handlers = [
        [bisect_left(offsets, offset) for offset in (entry.start, entry.end, entry.target)]
        for entry in bytecode.exception_entries
    ]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return digest(arguments, steps[::-1], handlers)


class Names(NamedTuple):
    variables: list[str]  # the globals that the code reads
    attributes: list[str]
    imports: list[tuple[str, str | None]]  # a module, with its leading dots, and a name from it


@cache
def names_used(code: CodeType) -> Names:
    steps = [step for step in _instructions(code) if step.opname not in _PADDING]
    imports: list[tuple[str, str | None]] = []
    for number, step in enumerate(steps):
        if step.opname == "IMPORT_NAME":
            dots, names = steps[number - 2].argval, steps[number - 1].argval
            imports += [("." * dots + step.argval, name) for name in names or [None]]
    return Names(
        sorted({step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}),
        sorted({step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}),
        imports,
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return operations(value)
    if isinstance(value, frozenset):  # its order differs between processes
        return sorted(map(repr, value))
    return repr(value)
