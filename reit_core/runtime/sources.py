"""A digest of a user's function, for the edits that a witness is too short to reach."""

import ast
import hashlib
import inspect
import linecache
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from numbers import Number
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from reit_core.runtime.seeds import digest

_MESSAGES = ("print", "warn", "warning", "info", "debug", "notice")  # calls that compute nothing
_FILLING = ("append", "extend", "add", "update", "setdefault", "clear")  # as a log is filled
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft", "reit_core", "reit_audit")

Read = tuple[Any, ...]  # `config.sizes["first"]` is ("config", "sizes", "first")


def function_digest(function: Callable[..., Any]) -> str:
    """Of its bare source, its bound arguments, and the plain values that it reads by name.

    Comments, layout, messages and local names do not count. Nor do the functions that it calls,
    which show in what it does.
    """
    if isinstance(function, partial):
        return digest(function_digest(function.func), _plain((function.args, function.keywords)))
    if inspect.ismethod(function):
        return digest(function_digest(function.__func__), _attributes(function.__self__))
    if not inspect.isfunction(function):
        call = getattr(type(function), "forward", type(function).__call__)
        code = function_digest(call) if inspect.isfunction(call) else type(function).__name__
        return digest(code, _attributes(function))

    source, reads, arguments = _bare_source(function.__code__, function.__code__.co_filename)
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    visible = function.__globals__ | dict.fromkeys(arguments) | defaults
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            visible[name] = cell.cell_contents
    values = [_plain(_value_of(read, visible)) for read in reads]
    wrapped = getattr(function, "__wrapped__", None)
    return digest(source, values, wrapped and function_digest(wrapped))


def text_digest(function: Callable[..., Any]) -> str:
    """Of a function's bare source alone, which is the same wherever it runs."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return digest(code and _bare_source(code, code.co_filename)[0])


def model_digest(model: nn.Module) -> str:
    """Of the `forward` and the plain attributes of each module whose class is the user's own."""
    own = [m for m in model.modules() if type(m).__module__.partition(".")[0] not in _LIBRARIES]
    return digest([function_digest(module) for module in own])


def _attributes(instance: Any) -> Any:
    if hasattr(instance, "__fingerprint__"):  # it names the attributes that decide a result
        return _plain(instance.__fingerprint__())
    held = getattr(instance, "__dict__", {})
    public = {k: v for k, v in held.items() if not k.startswith("_") and k != "training"}
    return _plain({k: v for k, v in public.items() if isinstance(v, Number | str | tuple)})


def _value_of(read: Read, variables: dict[str, Any]) -> Any:
    """Follow attributes and keys as far as they are stored values, so that no code is run."""
    value = variables.get(read[0])
    for step in read[1:]:
        if isinstance(value, Mapping) and step in value:
            value = value[step]
            continue
        member = inspect.getattr_static(value, str(step), None)
        if member is None or hasattr(type(member), "__get__"):  # a method or a property
            break
        value = member
    return value


def _plain(value: Any) -> Any:
    """Numbers, texts and arrays, and the containers round them. Other objects become None."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        return digest(value.to_dense())
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Number | str) else None


@cache  # the file may be edited later, while this code stays loaded
def _bare_source(code: CodeType, file: str) -> tuple[str, list[Read], set[str]]:
    """The function's text, what it reads that is not local, and the names of its arguments."""
    linecache.checkcache(file)
    with suppress(SyntaxError):
        nodes = ast.walk(ast.parse("".join(linecache.getlines(file))))
        if found := [node for node in nodes if _defines(node, code)]:
            tree = _Bare().visit(ast.Module(found, []))  # type: ignore[arg-type]
            arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
            _rename_locals(tree, arguments)
            return ast.unparse(tree), _reads(tree), arguments
    names = (*code.co_names, *code.co_freevars, *code.co_varnames)
    return (
        compiled_digest(code),
        [(name,) for name in names],
        set(code.co_varnames),
    )  # typed at a prompt


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    is_lambda = isinstance(node, ast.Lambda) and code.co_name == "<lambda>"
    return is_lambda and getattr(node, "lineno", None) == code.co_firstlineno


def compiled_digest(code: CodeType) -> str:
    """A digest of the instructions, for a function whose source is in no file."""
    constants = [
        compiled_digest(c) if isinstance(c, CodeType) else _plain(c) for c in code.co_consts
    ]
    return digest(code.co_code.hex(), code.co_names, constants)


class _Bare(ast.NodeTransformer):
    """Removes docstrings, annotations and messages."""

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        called = ast.unparse(node.value.func) if isinstance(node.value, ast.Call) else ""
        if isinstance(node.value, ast.Constant) or called.rpartition(".")[2] in _MESSAGES:
            return None
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.Raise()

    def visit_Assert(self, node: ast.Assert) -> None:
        return None

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return ast.arg(node.arg)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        return self.generic_visit(node)


def _rename_locals(tree: ast.Module, arguments: set[str]) -> None:
    variables = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    assigned = [node.id for node in variables if isinstance(node.ctx, ast.Store)]
    local = [name for name in dict.fromkeys(assigned) if name not in arguments]
    for node in variables:
        if node.id in local:
            node.id = f"local {local.index(node.id)}"
    for definition in tree.body:
        if isinstance(definition, ast.FunctionDef):
            definition.name = "function"


def _reads(tree: ast.Module) -> list[Read]:
    """Each name with its attributes and keys, but for the logs and counters that it writes to."""
    nodes = {node: read for node in ast.walk(tree) if (read := _as_read(node))}
    inner = {getattr(node, "value", None) for node in nodes}
    written = {read[:-1] for read in nodes.values() if read[1:] and read[-1] in _FILLING}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store):
            written.add(_as_read(node) or _as_read(node.value))
    reads = [read for node, read in nodes.items() if node not in inner]
    reads += [(node.arg,) for node in ast.walk(tree) if isinstance(node, ast.arg)]
    return [read for read in reads if not any(read[: len(w)] == w for w in written if w)]


def _as_read(node: ast.AST) -> Read:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, step) | ast.Subscript(owner, ast.Constant(step)):
            return (*start, step) if (start := _as_read(owner)) else ()
    return ()
