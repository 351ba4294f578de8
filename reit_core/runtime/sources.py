"""A digest of a user's function, for the edits that a witness is too short to reach."""

import ast
import hashlib
import inspect
import linecache
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from numbers import Number
from types import CodeType
from typing import Any

import numpy as np
from torch import Tensor, nn

from reit_core.runtime.seeds import digest

_MESSAGES = ("print", "warn", "warning", "info", "debug", "notice")  # calls that compute nothing
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "peft", "reit_core", "reit_audit")


def function_digest(function: Callable[..., Any]) -> str:
    """Of its bare source, its bound arguments, and the plain values that it reads by name.

    Comments, layout, messages and local names do not count. Other functions that it calls and
    objects that it reads do not count either: they show in what it does.
    """
    if isinstance(function, partial):
        return digest(function_digest(function.func), _plain((function.args, function.keywords)))
    if inspect.ismethod(function):
        return digest(function_digest(function.__func__), _attributes(function.__self__))
    if not inspect.isfunction(function):
        call = getattr(type(function), "forward", type(function).__call__)
        code = function_digest(call) if inspect.isfunction(call) else type(function).__name__
        return digest(code, _attributes(function))

    source, names = _bare_source(function.__code__, function.__code__.co_filename)
    visible = dict(function.__globals__)
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            visible[name] = cell.cell_contents
    # A list or a dict may be a log that the function fills, so it is left out.
    read = [visible.get(name) for name in names if not isinstance(visible.get(name), list | dict)]
    wrapped = getattr(function, "__wrapped__", None)
    arguments = (function.__defaults__, function.__kwdefaults__, read)
    return digest(source, _plain(arguments), wrapped and function_digest(wrapped))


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
def _bare_source(code: CodeType, file: str) -> tuple[str, list[str]]:
    """The function's text, and the names that it reads from outside."""
    linecache.checkcache(file)
    with suppress(SyntaxError):
        tree = ast.parse("".join(linecache.getlines(file)))
        if found := [node for node in ast.walk(tree) if _defines(node, code)]:
            source, outside = _without_local_names(_Bare().visit(ast.Module(found, [])))
            return source, sorted({*outside, *code.co_freevars})
    return compiled_digest(code), [*code.co_names, *code.co_freevars]  # typed at a prompt


def _defines(node: ast.AST, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = (node.decorator_list or [node])[0].lineno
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


def _without_local_names(tree: ast.Module) -> tuple[str, set[str]]:
    variables = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    arguments = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    assigned = [node.id for node in variables if isinstance(node.ctx, ast.Store)]
    local = [name for name in dict.fromkeys(assigned) if name not in arguments]
    outside = {node.id for node in variables} - {*local, *arguments}
    for node in variables:
        if node.id in local:
            node.id = f"local {local.index(node.id)}"
    for definition in tree.body:
        if isinstance(definition, ast.FunctionDef):
            definition.name = "function"
    return ast.unparse(tree), outside
