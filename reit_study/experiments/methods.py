"""Methods by name. A method is a function that changes a new model before it is trained."""

import inspect
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from reit_core.method.calibration import calibrate
from reit_core.method.layer import entangle
from reit_core.runtime.fingerprints import fingerprint
from reit_core.runtime.settings import unknown
from reit_study.settings.fields import METHOD_LABELS, Settings

Change = Callable[..., nn.Module | None]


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
        """The file is run only when needed, so that records can be drawn without it."""
        if not isinstance(self.source, str):
            return self.source
        file, _, name = self.source.rpartition(":")
        path = Path(file).expanduser()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {file} for the method {name!r}.")
        functions = {k: v for k, v in runpy.run_path(str(path)).items() if callable(v)}
        if name not in functions:
            raise ValueError(f"{file}: {unknown('function', name, functions)}")
        return functions[name]

    def own_code(self) -> str | None:
        """A digest of a user's function, and of all that it calls or reads."""
        return None if self.built_in else fingerprint(self.change).own

    def settings_read(self, settings: Settings) -> dict[str, Any] | None:
        """The settings that a user's function can see. A built-in one's are in its request."""
        if self.built_in:
            return None
        if "settings" in self._parameters():
            return settings.deciding()
        return {"images": settings.calibration_images} if "images" in self._parameters() else None

    def apply(self, model: nn.Module, **offers: Callable[[], Any]) -> nn.Module:
        """The changed model. The function gets those of `offers` that it names as parameters."""
        arguments = {key: offers[key]() for key in self._parameters() if key in offers}
        changed = self.change(model, **arguments)
        if changed is not None and not isinstance(changed, nn.Module):
            raise ValueError(
                f"The method {self.name!r} returned a {type(changed).__name__}. Return the "
                "model, or change it in place and return nothing."
            )
        return model if changed is None else changed

    def _parameters(self) -> list[str]:
        return list(inspect.signature(self.change).parameters)[1:]
