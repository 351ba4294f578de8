"""Wrap a plain function in a module, so that it can be evaluated like any other model."""

import inspect
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram

DEPTH = 4  # how far to look for modules inside closures, containers and objects


class Function(nn.Module):
    """Its children are the modules that the function uses, which get eval mode and seeds."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.used = nn.ModuleList(dict.fromkeys(_modules_in(function, DEPTH)))

    def forward(self, x: Tensor) -> Any:
        return self.function(x)


def as_module(model: Any, role: str = "model") -> nn.Module:
    if isinstance(model, nn.Module):
        return model
    if isinstance(model, ExportedProgram):
        return model.module()
    if not callable(model) or isinstance(model, type):
        raise ValueError(
            f"The {role} must be an nn.Module or a function from images to logits, not {model!r}."
        )
    return Function(model)


def _modules_in(value: Any, depth: int) -> list[nn.Module]:
    if isinstance(value, nn.Module):
        return [value]
    if depth == 0:
        return []
    return [module for held in held_by(value) for module in _modules_in(held, depth - 1)]


def held_by(value: Any) -> list[Any]:
    """A container's items, an object's attributes, or the variables that a function uses."""
    if isinstance(value, list | tuple | set | deque):
        return list(value)
    if isinstance(value, dict):
        return list(value.values())
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        try:
            variables = inspect.getclosurevars(value)
        except ValueError:  # one of them is not assigned yet
            return []
        defaults = value.__defaults__ or ()
        return [*variables.nonlocals.values(), *variables.globals.values(), *defaults]
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    return list(getattr(value, "__dict__", {}).values())
