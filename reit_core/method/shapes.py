"""Build a model's shapes without its values, to check them before memory is taken."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

_INITIALISING = {"uniform_", "normal_", "erfinv_", "mul_", "add_", "clamp_"}


class _SkipInitialising(TorchFunctionMode):
    """On the meta device these steps do nothing, but in Python: most of the time of a build."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and getattr(func, "__name__", None) in _INITIALISING and args[0].is_meta:
            return args[0]
        return func(*args, **(kwargs or {}))


@contextmanager
def shapes_only() -> Iterator[None]:
    with torch.device("meta"), _SkipInitialising():
        yield
