"""Methods by name. A method is a function that changes a new model before it is trained."""

import copy
import inspect
from collections.abc import Callable
from contextlib import chdir, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from types import CellType, FunctionType
from typing import Any, TypeVar

from torch import Tensor, nn

from reit_core.method.calibration import calibrate
from reit_core.method.entangle import entangle
from reit_study.settings.fields import METHOD_LABELS, Settings
from reit_study.user_files import callable_named, run_file
from reit_support.settings import unknown

Change = Callable[..., nn.Module | None]
T = TypeVar("T")


def vanilla(model: nn.Module) -> None:
    """The same training without tokens."""


def reit(model: nn.Module, settings: Settings) -> None:
    """As published."""
    entangle(model, **settings.tokens())


def reit_calibrated(model: nn.Module, settings: Settings, images: Tensor) -> None:
    """No biases in the token's k and v, and each layer's σ set from the size of its output."""
    entangle(model, **settings.tokens())
    calibrate(model, images, ratio=settings.calibration_ratio)


BUILT_IN: dict[str, Change] = {"vanilla": vanilla, "reit": reit, "reit_calibrated": reit_calibrated}


@dataclass(frozen=True)
class Method:
    name: str
    label: str
    source: Change | str  # the function, or "FILE.py:FUNCTION"

    @classmethod
    def named(cls, name: str) -> "Method":
        """The method behind an entry of the `methods` setting."""
        if name in BUILT_IN:
            return cls(name, METHOD_LABELS[name], BUILT_IN[name])
        if ":" not in name:
            raise ValueError(unknown("method", name, BUILT_IN))
        function = name.rpartition(":")[2]
        return cls(function, function, name)

    @property
    def built_in(self) -> bool:
        return self.name in BUILT_IN

    @cached_property
    def change(self) -> Change:
        """The file is run only when needed, so that records can be plotted without it."""
        if not isinstance(self.source, str):
            return self.source
        name = self.source.rpartition(":")[2]
        return callable_named(name, self._beside_its_file(lambda: run_file(self._file)), "function")

    def with_variables_fixed(self) -> "Method":
        """The same method, which no longer sees a later change of a loop's variable."""
        if self.built_in or not isinstance(self.source, FunctionType):
            return self
        return replace(self, source=_with_copied_variables(self.source))

    def apply(self, model: nn.Module, **offers: Callable[[], Any]) -> nn.Module:
        """The changed model. The function gets those of `offers` that it names as parameters."""
        arguments = {key: offers[key]() for key in self._parameters() if key in offers}
        if isinstance(self.source, str):  # it may be called twice, so it gets a copy
            return self._beside_its_file(lambda: self._changed(copy.deepcopy(model), arguments))
        return self._changed(model, arguments)

    def _changed(self, model: nn.Module, arguments: dict[str, Any]) -> nn.Module:
        changed = self.change(model, **arguments)
        if changed is not None and not isinstance(changed, nn.Module):
            raise ValueError(
                f"The method {self.name!r} returned a {type(changed).__name__}. Return the "
                "model, or change it in place and return nothing."
            )
        return model if changed is None else changed

    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.change).parameters)[1:]

    @cached_property
    def _file(self) -> Path:
        return Path(str(self.source).rpartition(":")[0]).expanduser().absolute()

    def _beside_its_file(self, action: Callable[[], T]) -> T:
        """A relative path is looked for beside the file first, and then in the working folder."""
        with suppress(FileNotFoundError), chdir(self._file.parent):
            return action()
        return action()


def _with_copied_variables(function: FunctionType) -> FunctionType:
    """The function and its module's other functions, with their own copy of the variables."""
    variables = dict(function.__globals__)

    def copied(original: FunctionType) -> FunctionType:
        cells = tuple(map(_copied_cell, original.__closure__ or ()))
        new = FunctionType(original.__code__, variables, None, original.__defaults__, cells)
        new.__kwdefaults__ = original.__kwdefaults__
        vars(new).update(vars(original))
        return new

    for name, value in function.__globals__.items():
        if isinstance(value, FunctionType) and value.__globals__ is function.__globals__:
            variables[name] = copied(value)
    return copied(function)


def _copied_cell(cell: CellType) -> CellType:
    with suppress(ValueError):  # not assigned yet
        return CellType(cell.cell_contents)
    return cell
