"""Digests of all that decides what a model or a function computes, read from memory.

No source file is read, so a file that is edited while a kernel lives changes nothing, and a
reloaded or patched function does. The walk follows attributes, hooks, closures and the globals that
the code names. It stops at installed libraries, which count by name and version.

A class whose instances hold state that decides no result, such as a cache or a generator's seed,
defines `__fingerprint__(self)` and returns what does decide.
"""

import hashlib
import io
import logging
import random
import sys
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from pathlib import Path, PurePath
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from tqdm import tqdm

from reit_core.runtime.bytecode import names_used, operations
from reit_core.runtime.seeds import digest

PACKAGES = ("reit_core", "reit_audit", "reit_study")
# These move bytes, show progress or refuse input. No edit of theirs changes a number.
PLUMBING = tuple(
    f"reit_core.runtime.{name}"
    for name in ("bytecode", "deadline", "files", "fingerprints", "progress", "settings", "signals")
)
PLUMBING_LIBRARIES = {"pydantic", "pydantic_core", "annotated_types", "tqdm"}
# These count by their version even if they are built from source.
_LARGE_LIBRARIES = ("torch", "torchvision", "numpy", "scipy", "pandas", "PIL", "pyarrow", "sklearn")
_LITERAL = (str, int, float, NoneType, complex, PurePath, Enum)
# Generators are seeded before use, and the rest compute nothing.
_STATELESS = (
    torch.Generator,
    np.random.Generator,
    np.random.RandomState,
    random.Random,
    logging.Logger,
    io.IOBase,
    threading.Thread,
    RemovableHandle,
    tqdm,
)


@dataclass(frozen=True)
class Fingerprint:
    """Two parts, because a user may vouch for a change in `code` and never for one in `own`."""

    own: str  # the values, the weights, and the code that is neither ours nor a library's
    code: dict[str, str]  # a digest for each of our modules that is reached; libraries' versions

    @property
    def digest(self) -> str:
        return digest(self.own, self.code)


def fingerprint(*things: Any, weights: bool = True) -> Fingerprint:
    """The fingerprint of models, functions, classes, whole modules or plain values.

    Without `weights`, a model's parameters and buffers count by their shapes alone. The device
    and the train or eval mode never count.
    """
    walk = _Walk(weights)
    own = digest([walk.describe(_contents(t) if isinstance(t, ModuleType) else t) for t in things])
    return Fingerprint(own, walk.code())


def changed_code(before: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The modules and libraries in which two fingerprints' `code` differ."""
    return sorted({name for name, _ in before.items() ^ now.items()})


class _Walk:
    def __init__(self, weights: bool) -> None:
        self.weights = weights
        self.seen: dict[int, tuple[Any, str]] = {}  # holds each object, so that its id stays its
        self.ours: list[tuple[str, Any]] = []  # our functions and classes, with their modules
        self.libraries: set[str] = set()

    def code(self) -> dict[str, str]:
        definitions = defaultdict(list)
        for module, thing in self.ours:  # the list grows as definitions name others
            definitions[module].append(digest(self._definition(thing)))
        code = {module: digest(sorted(parts)) for module, parts in definitions.items()}
        for name in self.libraries - sys.stdlib_module_names - PLUMBING_LIBRARIES:
            code[name] = str(getattr(sys.modules[name], "__version__", ""))
        code["python"] = "{}.{}".format(*sys.version_info)
        return dict(sorted(code.items()))

    def describe(self, value: Any) -> str:
        if isinstance(value, _LITERAL):
            return repr(value)
        if id(value) not in self.seen:
            self.seen[id(value)] = (value, f"the enclosing {type(value).__name__}")
            self.seen[id(value)] = (value, _hash(repr(self._parts(value)).encode()))
        return self.seen[id(value)][1]

    def _each(self, values: Iterable[Any]) -> list[str]:
        return [self.describe(value) for value in values]

    def _parts(self, value: Any) -> Any:
        if type(value) in (tuple, list):  # by far the most common
            return self._each(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            self._is_library(value.__name__)
            return value.__name__
        if isinstance(value, Tensor):
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            return [self._tensor(value), None if value.is_meta else digest(dense)]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [value.shape, str(value.dtype), self.describe(value.tobytes())]
        if isinstance(value, bytes | bytearray):
            return _hash(value)
        if isinstance(value, set | frozenset):
            return sorted(self._each(value))
        if isinstance(value, torch.device):
            return "a device"
        return [self.describe(type(value)), self._each(self._state(value))]

    def _state(self, value: Any) -> Iterable[Any]:
        """What an instance holds, beside its class."""
        if hasattr(type(value), "__fingerprint__"):
            return [value.__fingerprint__()]
        if isinstance(value, _STATELESS):
            return []
        if isinstance(value, nn.Module):
            return self._module(value)
        if isinstance(value, dict | MappingProxyType):
            return list(value.items())
        if isinstance(value, list | tuple | deque | np.ndarray):
            return list(value)
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, BuiltinMethodType):
            return [value.__name__, value.__self__]
        if isinstance(value, property):
            return [value.fget, value.fset]
        if isinstance(value, cached_property):
            return [value.func]
        if (callable(value) and "__wrapped__" in dir(value)) or isinstance(value, classmethod):
            return [value.__wrapped__]
        if type(value).__module__ in ("typing", "types"):  # an annotation computes nothing
            return vars(value).items() if type(value).__name__ == "SimpleNamespace" else []
        return _held(value)

    def _module(self, module: Any) -> Iterable[Any]:
        if "_orig_mod" in module._modules:  # torch.compile's wrapper
            return [module._orig_mod]
        if isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):
            weights = module.state_dict() if self.weights else None
            return [getattr(module, "code", None), weights, list(module.children())]
        state = []
        for name, value in sorted(vars(module).items()):
            if name in ("training", "_compiled_call_impl"):
                continue
            if name.startswith(("_forward_", "_backward_")) and isinstance(value, dict):
                value = list(value.values())  # hooks are numbered across the whole process
            elif name.startswith(("_state_dict_", "_load_state_dict_")):
                continue
            elif name in ("_parameters", "_buffers") and not self.weights:
                value = {k: self._tensor(v) for k, v in value.items() if v is not None}
            state.append((name, value))
        return state

    def _tensor(self, tensor: Tensor) -> list[Any]:
        """All but its values."""
        hooks = self._each((tensor._backward_hooks or {}).values())
        return [list(tensor.shape), str(tensor.dtype), tensor.requires_grad, hooks]

    def _function(self, function: FunctionType) -> Any:
        if getattr(function, "hooked", False):  # torch wraps an optimiser's `step` on first use
            return self._parts(vars(function)["__wrapped__"])
        module = function.__globals__.get("__name__", "")  # a decorator copies `__module__`
        name = f"{module}.{function.__code__.co_qualname}"
        if module in PLUMBING:
            return "plumbing"
        if self._is_library(module):
            if hasattr(function, "__wrapped__"):
                return [name, self.describe(function.__wrapped__)]
            return [name, self._each(_closure(function))]
        if _is_ours(module):
            self.ours.append((module, function))
            return [name, self._each(_closure(function))]
        return [self._definition(function), self._each(_closure(function))]

    def _class(self, cls: type) -> Any:
        module, name = cls.__module__, f"{cls.__module__}.{cls.__qualname__}"
        if module in PLUMBING:
            return "plumbing"
        if self._is_library(module):
            methods = (v for v in vars(cls).values() if isinstance(v, FunctionType))
            patches = [m for m in methods if _is_users(m)] if issubclass(cls, nn.Module) else []
            return [name, self._each(patches)]
        if _is_ours(module):
            self.ours.append((module, cls))
            return name
        return self._definition(cls)

    def _definition(self, thing: Any) -> Any:
        if isinstance(thing, type):
            members = [
                (name, value)
                for name, value in sorted(vars(thing).items())
                if isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))
            ]
            return [self._each(thing.__bases__), self._each(members)]
        defaults = [thing.__defaults__, thing.__kwdefaults__]
        return [operations(thing.__code__), self._each(defaults), self._each(_reached(thing))]

    def _is_library(self, module: str) -> bool:
        """Whether it is one, in which case its version now counts."""
        if _installed(module):
            self.libraries.add(module.partition(".")[0])
        return _installed(module)


def _held(value: Any) -> list[Any]:
    """An ordinary object's attributes. A data frame or a picture shows its content to pickle."""
    cls = type(value)
    slots = [name for name in getattr(cls, "__slots__", ()) if not name.startswith("__")]
    attributes = {name: getattr(value, name, None) for name in slots}
    attributes |= getattr(value, "__dict__", {})
    pickles_itself = any(
        getattr(cls, name) is not getattr(object, name)
        for name in ("__getstate__", "__reduce__", "__reduce_ex__")
    )
    if pickles_itself and _installed(cls.__module__):
        with suppress(Exception):  # whatever it raises to say that it cannot be pickled
            reduced = value.__reduce_ex__(4)
            return [reduced] if isinstance(reduced, str) else list(reduced[1:3])
    if attributes:
        return sorted(attributes.items())
    return [] if " at 0x" in repr(value) else [repr(value)]


def _hash(content: bytes | bytearray) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in PACKAGES


def _is_users(function: FunctionType) -> bool:
    return not _installed(function.__globals__.get("__name__", ""))


@cache
def _installed(module: str) -> bool:
    package = module.partition(".")[0]
    if package in (*PACKAGES, "__main__"):
        return False
    file = getattr(sys.modules.get(package), "__file__", None) or ""
    return _is_library_file(package, file) or package in sys.stdlib_module_names


def _is_library_file(package: str, file: str) -> bool:
    """Whether it is where pip puts libraries, by default or with --target, or is a large one."""
    if package in _LARGE_LIBRARIES or {"site-packages", "dist-packages"} & set(Path(file).parts):
        return True
    return file.endswith("__init__.py") and any(Path(file).parent.parent.glob("*.dist-info"))


def _closure(function: FunctionType) -> list[Any]:
    values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # not assigned yet
            values.append(cell.cell_contents)
    return values


def _reached(function: FunctionType) -> list[Any]:
    """The globals that a function reads, and what it names in modules that are no library's."""
    variables, attributes, imports = names_used(function.__code__)
    reached = [function.__globals__[name] for name in variables if name in function.__globals__]
    for module, name in imports:
        with suppress(ImportError):  # the function may never get there
            reached += _imported(
                resolve_name(module, function.__globals__.get("__package__")), name
            )
    reached += [value for value in _closure(function) if isinstance(value, ModuleType)]
    opened = set()
    for value in reached:  # the list grows, as in `package.module.function`
        if isinstance(value, ModuleType) and value not in opened:
            opened.add(value)
            if not _installed(value.__name__):
                found = (getattr(value, name, None) for name in attributes)
                reached += [member for member in found if member is not None]
                if "getattr" in variables and not hasattr(value, "__path__"):
                    reached += _contents(value)  # any of them may be chosen by name
    # Which submodules a package shows depends on what else was imported.
    return [v for v in reached if not isinstance(v, ModuleType) or _installed(v.__name__)]


def _imported(module: str, name: str | None) -> list[Any]:
    """What an import inside a function binds. No library is imported for it."""
    package = module.partition(".")[0]
    if not _is_local(package):
        return []
    found = import_module(module)
    if name is None:
        return [import_module(package), found]
    return [getattr(found, name) if hasattr(found, name) else import_module(f"{module}.{name}")]


def _is_local(package: str) -> bool:
    if package in sys.stdlib_module_names or package == "__main__":
        return False
    if package in sys.modules:
        return not _installed(package)
    spec = find_spec(package)
    return bool(spec and spec.origin and not _is_library_file(package, spec.origin))


def _contents(module: ModuleType) -> list[Any]:
    members = sorted(vars(module).items())
    return [v for k, v in members if not k.startswith("__") and not isinstance(v, ModuleType)]
