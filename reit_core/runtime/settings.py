"""Frozen settings that read values as people type them and explain what they refuse."""

import difflib
import json
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError


def number(value: Any) -> Any:
    """Read "8/255" and "1e-3". Anything else is left for the field to judge."""
    try:
        return float(Fraction(value.replace(" ", ""))) if isinstance(value, str) else value
    except (ValueError, ZeroDivisionError):
        return value


def _items(value: Any) -> Any:
    if isinstance(value, str):
        return [item.strip(" '\"") for item in value.strip("[]() ").split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


def pixel_radius(eps: float) -> float:
    if eps >= 1:
        raise ValueError(f"pixels run from 0 to 1, so this covers them all. Is it {eps:g}/255?")
    return eps


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(set(values)) < len(values):
        raise ValueError("a value is repeated")
    return values


Number = Annotated[float, BeforeValidator(number), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Radius = Annotated[Number, AfterValidator(pixel_radius)]
Natural = Annotated[int, BeforeValidator(number), Field(ge=0)]
Count = Annotated[Natural, Field(ge=1)]
Listed, Distinct = BeforeValidator(_items), AfterValidator(_distinct)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a misspelt name."""
    known = list(known)
    if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.5):
        return f"Unknown {kind} {name!r}. Did you mean {close[0]!r}?"
    return f"Unknown {kind} {name!r}. Choose from {', '.join(known) or 'none'}."


class StrictSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        """The settings, or a one-line ValueError."""
        values = dict(values)
        for name, value in values.items():
            if name not in cls.model_fields:
                raise ValueError(unknown("setting", name, cls.model_fields))
            if isinstance(value, str) and value.lower() in ("none", "null"):
                values[name] = None
        try:
            return cls(**values)
        except ValidationError as error:
            first = error.errors()[0]
            cause = first["msg"].removeprefix("Value error, ").replace("Input should", "it should")
            if first["loc"]:
                name = str(first["loc"][0])
                cause = f"Cannot use {name}={json.dumps(values.get(name), default=str)}: {cause}"
            raise ValueError(cause) from None
