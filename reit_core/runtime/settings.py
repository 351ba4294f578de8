"""Frozen settings that read values as people type them and explain what they refuse."""

import difflib
import json
import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

MAX_COUNT = 100_000_000  # of epochs, steps, images, draws or queries
MAX_IMAGE_SIZE = 2048  # px along a side
MAX_LIST = 1000


def number(value: Any) -> Any:
    """Read "8/255", "8./255" and "1e-3". Anything else is left for the field to judge."""
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if hasattr(value, "tolist"):  # NumPy's or torch's
        return value.tolist()
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError, ZeroDivisionError):
        above, slash, below = value.partition("/")
        return float(above) / float(below) if slash else float(above)
    return value


def _items(value: Any) -> Any:
    """A list as Python or NumPy holds it, or as typed with commas, semicolons or spaces."""
    if isinstance(value, str):
        text = re.sub(r"\s*/\s*", "/", value.strip("[](){} \t\r\n"))
        value = [item.strip("'\"") for item in re.split(r"[,;\s]+", text) if item]
        if any(re.match(r"0\d", item) for item in value[1:]):
            raise ValueError("this may be one number or several. Write 0.03, 1000 or [0, 3]")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, int | float):
        return [value]
    if isinstance(value, Sized) and len(value) > MAX_LIST:
        raise ValueError(f"a list has at most {MAX_LIST:,} values")
    return sorted(value) if isinstance(value, set | frozenset) else value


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
Natural = Annotated[int, BeforeValidator(number), Field(ge=0, lt=2**63)]
Count = Annotated[Natural, Field(ge=1, le=MAX_COUNT)]
Steps = Annotated[Natural, Field(le=MAX_COUNT)]  # a count that may be 0
ImageSize = Annotated[Natural, Field(ge=1, le=MAX_IMAGE_SIZE)]
Listed = BeforeValidator(_items)
Distinct = AfterValidator(_distinct)


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a misspelt name."""
    known = list(known)
    if close := difflib.get_close_matches(name.lower(), known, 1, cutoff=0.5):
        return f"Unknown {kind} {name!r}. Did you mean {close[0]!r}?"
    return f"Unknown {kind} {name!r}. Choose from {', '.join(known) or 'none'}."


def read_value(name: str, value: Any, kind: Any) -> Any:
    """Read one argument as a type of this module, or raise a one-line ValueError that names it."""
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        cause = error.errors()[0]["msg"].removeprefix("Value error, ")
        raise ValueError(
            f"Cannot use {name}={value!r}: {cause.replace('Input should', 'it should')}"
        ) from None


class StrictSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        """The settings, or a one-line ValueError."""
        values = dict(values)
        for name, value in values.items():
            if name not in cls.model_fields:
                raise ValueError(unknown("setting", name, cls.model_fields))
            if isinstance(value, str) and value.strip().lower() in ("none", "null"):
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
