"""A digest of a user's functions and objects, with all the code and values that they reach.

Values are read from memory, and a function's text as source.py finds it. Only the names of a
library's functions enter the digest. The same holds for our own functions, since identity.py looks
for edits of those separately.
"""

import dis
import hashlib
import inspect
import json
import os
import random
import sys
import sysconfig
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from glob import glob
from importlib import metadata
from itertools import takewhile
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reit_support.release import PACKAGES, bare_digest
from reit_support.seeds import Stream, digest
from reit_support.source import instructions, source_digest

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_TORCH_KEEPS = vars(nn.Module()).keys()  # in every module: its children, tensors, hooks and mode
_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_READS_ANY_VARIABLE = {"globals", "eval", "exec"}
_IMPORTS_BY_NAME = {"import_module", "__import__", "spec_from_file_location", "run_path"}


class Reach:
    """`of(value)` gives the digest, and notes the user's files and our packages on its way."""

    def __init__(
        self, apart: Iterable[Any] = (), passing: Container[tuple[nn.Module, str]] = ()
    ) -> None:
        """The values in `apart` are left out, and so are the `passing` attributes of modules."""
        self.passing, self.folder = passing, Path.cwd()  # that of the code in hand
        self.files: dict[Path, str] = {}
        self.packages: set[str] = set()
        # We seed the global generators, so their present state decides nothing.
        seeded = torch.default_generator, random.seed.__self__, np.random.rand.__self__  # type: ignore[attr-defined]
        self._seen = {id(each): (n, each) for n, each in enumerate([*seeded, *apart])}

    def of(self, value: Any) -> str:
        if isinstance(value, PurePath | str) and os.path.isabs(value):  # noqa: PTH117
            value = self._relative(value)
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if type(value) is tuple:
            return digest([*map(self.of, value)])
        if id(value) not in self._seen:
            self._seen[id(value)] = len(self._seen), value  # held, so that its id stays its own
            return digest(self.of(tuple(self._parts(value))))
        return f"again {self._seen[id(value)][0]}"

    def _relative(self, path: PurePath | str) -> PurePath | str:
        """A path in the user's project counts from the code's folder, so that both may move."""
        if not Path(path).is_relative_to(self.folder.parent):
            return path
        return f"beside the code: {os.path.relpath(path, self.folder)}"

    def _parts(self, value: Any) -> Iterable[Any]:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            members = [(key, each) for key, each in vars(value).items() if not _is_pythons(key)]
            return members if self._is_the_users(value.__name__, vars(value)) else [value.__name__]
        if isinstance(value, nn.Module):
            return self._network(value)
        if hasattr(type(value), "__fingerprint__"):
            return type(value), value.__fingerprint__()
        return _contents(value)

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, variables, closure = function.__code__, function.__globals__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not assigned yet
                closure[name] = cell.cell_contents
        if not self._is_the_users(variables.get("__name__", ""), variables):
            yield code.co_qualname, vars(function).get("__wrapped__", closure)
            return
        yield source_digest(code), function.__defaults__, function.__kwdefaults__
        yield vars(function)
        steps, read = list(instructions(code)), {}
        for place, step in enumerate(steps):
            if step.opname in _LOADS:
                following = takewhile(_reads_an_attribute, steps[place + 1 :])
                names = step.argval, *(each.argval for each in following)
                scope = closure if "DEREF" in step.opname else variables
                if names[0] in scope:
                    read[names] = self._followed(scope[names[0]], names[1:])
            elif step.opname == "IMPORT_NAME":
                level, wanted = (each.argval for each in steps[place - 2 : place])
                with suppress(ImportError):
                    read["import", step.argval] = __import__(
                        step.argval, variables, None, wanted, level
                    )
        yield from (read[names] for names in sorted(read))  # Pythons differ in their steps' order
        used = {step.argval for step in steps if isinstance(step.argval, str)}
        knows_modules = "modules" in used and "sys" in used
        if used & _READS_ANY_VARIABLE or knows_modules:
            yield [v for k, v in sorted(variables.items()) if k[0] != "_" and _is_plain(v)]
        if used & _IMPORTS_BY_NAME or knows_modules:  # any of the user's files may be the one
            self.files |= {path: bare_digest(path.read_bytes()) for path in _importable_files()}

    def _followed(self, value: Any, names: Iterable[str]) -> Any:
        """Of `config.steps`, only the steps count. A list that is only appended to is a log."""
        for name in names:
            held = getattr(value, "__dict__", {})
            if type(value) is list and name in ("append", "extend"):
                return None
            if isinstance(value, ModuleType) and not self._is_the_users(value.__name__, held):
                break
            if isinstance(value, type) or name not in held:
                break
            value = held[name]
        return value

    def _class(self, kind: type) -> Iterator[Any]:
        """A library's class counts by its name, unless a user has put a function into it."""
        yield kind.__name__
        for base in kind.__mro__:
            if self._is_the_users(base.__module__, {}) or any(map(is_users, vars(base).values())):
                yield [(k, v) for k, v in vars(base).items() if callable(v) or not _is_pythons(k)]
            elif is_users(kind):
                yield base.__name__

    def _network(self, module: Any) -> Iterator[Any]:
        held = vars(module)
        yield type(module), held.get("training"), getattr(module, "code", None)  # if it is traced
        tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        yield [(name, tensor, tensor.requires_grad) for name, tensor in tensors]
        for _, tensor in tensors:
            for kind in ("_backward_hooks", "_post_accumulate_grad_hooks"):
                yield from (getattr(tensor, kind, None) or {}).values()
        yield from module.named_children()
        hooks = [held[key] for key in held if key in _TORCH_KEEPS and key.endswith("hooks")]
        yield [hook for kind in hooks for hook in kind.values() if home(hook) not in PACKAGES]
        if hasattr(module, "__fingerprint__"):
            yield module.__fingerprint__()
        else:
            yield {k: v for k, v in attributes(module).items() if (module, k) not in self.passing}

    def _is_the_users(self, module: str, variables: Mapping[str, Any]) -> bool:
        """Also notes where the code lies. A script, like a notebook, does not count whole."""
        package = module.partition(".")[0]
        if package in PACKAGES:
            self.packages.add(package)
        elif package in _installed_from_source():
            self.files[Path(package)] = _installed_from_source()[package]
        if _is_installed(package):
            return False
        if file := variables.get("__file__"):
            self.folder = Path(file).absolute().parent
        if file and package != "__main__":
            with suppress(OSError):
                self.files[Path(file)] = _as_loaded(Path(file), variables.get("__spec__"))
        return True


def _as_loaded(file: Path, spec: Any) -> str:
    """A module's digest when we first met it. An edit counts once it is loaded, with a new spec."""
    memory = getattr(spec, "__dict__", {})
    if "reit_digest" not in memory:
        memory["reit_digest"] = bare_digest(file.read_bytes())
    return memory["reit_digest"]


def _importable_files() -> Iterator[Path]:
    """The user's modules on `sys.path`, to two packages deep, but for the script that runs."""
    script = Path(getattr(sys.modules["__main__"], "__file__", "")).absolute()
    for entry in sys.path:
        folder = Path(entry).absolute()
        for pattern in ("*.py", "*/*.py", "*/*/*.py") if not _is_for_libraries(folder) else ():
            for name in glob(pattern, root_dir=folder):  # noqa: PTH207  (it skips hidden folders)
                top = Path(name).parts[0].removesuffix(".py")
                if folder / name != script and top not in {*PACKAGES, *_recorded_in(folder)}:
                    yield folder / name


def attributes(module: nn.Module) -> dict[str, Any]:
    """All those of a user's module, and the plain and public ones of a library's."""
    found, is_own = {}, is_users(type(module))
    for name in sorted(vars(module).keys() - _TORCH_KEEPS):
        value: Any = vars(module)[name]
        is_a_draw = isinstance(value, tuple) and home(value) in PACKAGES
        is_a_setting = name[0] != "_" and (isinstance(value, list) or _is_plain(value))
        if value is None or is_a_draw or isinstance(value, _GENERATORS):  # we seed those
            continue
        if isinstance(value, Stream):
            found[name] = value.description()
        elif is_own or is_a_setting or is_users(value):
            found[name] = value
    return found


def _contents(value: Any) -> Iterable[Any]:
    """What pickle would store of an object."""
    if isinstance(value, Tensor):
        return [digest(value.dequantize() if value.is_quantized else value.to_dense())]
    if isinstance(value, bytes):
        return [hashlib.sha256(value).hexdigest()]
    if isinstance(value, torch.device):  # a result may move between processors
        return []
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if type(value) in (list, dict):
        return value.items() if isinstance(value, dict) else value
    if isinstance(value, property):
        return value.fget, value.fset
    if hasattr(type(value), "__get__") and hasattr(value, "__wrapped__"):  # as staticmethod is
        return type(value), value.__wrapped__
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock, an open file or a connection, which fail in many ways
        return type(value), getattr(value, "__dict__", None)
    return type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)


def home(value: Any) -> str:
    """The top package that defines a function or a class, or else the value's class."""
    while isinstance(value, partial | staticmethod | classmethod) or inspect.ismethod(value):
        value = value.func if isinstance(value, partial) else value.__func__
    if isinstance(value, FunctionType):
        package = value.__globals__.get("__name__", "").partition(".")[0]
        wrapped = vars(value).get("__wrapped__")  # as under `@torch.no_grad()`
        return home(wrapped) if wrapped is not None and _is_installed(package) else package
    kind = value if isinstance(value, type) else type(value)
    package = str(kind.__module__).partition(".")[0]
    if package in sys.modules and package != "builtins":
        return package
    # The class is compiled, or comes from a file that was run and not imported.
    return next((home(v) for v in vars(kind).values() if isinstance(v, FunctionType)), "builtins")


def is_users(value: Any) -> bool:
    return not _is_installed(home(value))


def _is_plain(value: Any) -> bool:
    return isinstance(value, Number | str | tuple | Tensor | FunctionType | partial | type)


def _is_pythons(name: str) -> bool:
    """Such as `__doc__`, or the cache of an abstract class."""
    return name.startswith(("__", "_abc_"))


@cache
def _is_installed(package: str) -> bool:
    if package in (*PACKAGES, "torch", "numpy", "builtins", *sys.builtin_module_names):
        return True
    if package.startswith("namedtuple_"):  # where Python compiles the methods of one
        return True
    found = getattr(sys.modules.get(package), "__dict__", {})
    place = Path(found.get("__file__") or next(iter(found.get("__path__", ())), ""))
    folder = place.parents[1] if place.name == "__init__.py" else place.parent
    is_library = _is_for_libraries(place) or package in _recorded_in(folder.absolute())
    return is_library and package != "__main__"


def _is_for_libraries(place: Path) -> bool:
    is_standard = place.is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(place.parts)


@cache
def _recorded_in(folder: Path) -> set[str]:
    """The packages that pip has installed into a folder, as with --target."""
    records = (each.read_text("RECORD") for each in metadata.distributions(path=[str(folder)]))
    lines = (line for record in records for line in (record or "").splitlines())
    return {line.partition(",")[0].partition("/")[0].removesuffix(".py") for line in lines}


@cache
def _installed_from_source() -> dict[str, str]:
    """A digest of each package that pip copied from a folder or a repository.

    No release stands behind it: a user may edit it and install it again under the same version.
    """
    found: dict[str, str] = {}
    for package in metadata.distributions():
        origin = json.loads(package.read_text("direct_url.json") or "{}")
        is_condas = "conda" in str(package.read_text("INSTALLER"))  # it builds releases in a folder
        if {"dir_info", "vcs_info"} & origin.keys() and not is_condas:
            files = [file for file in package.files or () if file.suffix == ".py"]
            content = digest([file.hash.value for file in files if file.hash])
            found |= {file.parts[0].removesuffix(".py"): content for file in files}
    return found


def _reads_an_attribute(step: dis.Instruction) -> bool:
    return step.opname in ("LOAD_ATTR", "LOAD_METHOD")
