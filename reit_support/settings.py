"""The types of settings. Each reads a value as people type it, or says why it cannot."""

import difflib
import json
import re
from collections.abc import Iterable, Sized
from contextlib import suppress
from functools import cache
from numbers import Real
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
COMMA_IN_A_NUMBER = "a comma is ambiguous here. Write one number as 0.3 or 1000, a list as [0, 3]"


def python_value(value: Any) -> Any:
    """Turn NumPy's and torch's values into Python's, a set into a list, and "none" into None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, set | frozenset):
        return sorted(value)
    return None if isinstance(value, str) and value.strip().lower() in ("none", "null") else value


def number(value: Any) -> Any:
    """Read "8/255", "8./255" and "1e-3". Anything else is left for the field to judge."""
    value = python_value(value)
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    if isinstance(value, str | tuple) and re.search(r"\d, ?\d", str(value)):
        raise ValueError("it should be one number, with no comma, such as 0.3 or 1000")
    if not isinstance(value, str):
        return value
    with suppress(ValueError):
        return int(value)
    with suppress(ValueError, ZeroDivisionError):
        above, slash, below = value.partition("/")
        return float(above) / float(below) if slash else float(above)
    return value


def unbracketed(text: str) -> str:
    """Take off the brackets round a typed list."""
    text = text.strip()
    return text[1:-1] if text[:1] + text[-1:] in ("[]", "()", "{}") else text


def _items(value: Any) -> Any:
    """Read a list as Python or NumPy holds it, or as typed with commas, semicolons or spaces."""
    value = python_value(value)
    if value is None:
        return []
    if isinstance(value, str):
        if re.search(r"\d,0\d", value):  # as in 1,050
            raise ValueError(COMMA_IN_A_NUMBER)
        text = re.sub(r"\s*/\s*", "/", unbracketed(value))
        value = [item.strip("'\"") for item in re.split(r"[,;\s]+", text) if item]
    if isinstance(value, Real):
        return [value]
    if isinstance(value, Sized) and len(value) > MAX_LIST:
        raise ValueError(f"a list has at most {MAX_LIST:,} values")
    return value


def pixel_radius(eps: float) -> float:
    if eps >= 1:
        raise ValueError(f"pixels run from 0 to 1, so this covers them all. Is it {eps:g}/255?")
    return eps


def _distinct(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(set(values)) < len(values):
        raise ValueError("a value is repeated")
    return values


_Whole = Annotated[int, BeforeValidator(number)]
Natural = Annotated[_Whole, Field(ge=0, lt=2**63)]
Count = Annotated[_Whole, Field(ge=1, le=MAX_COUNT)]
Steps = Annotated[_Whole, Field(ge=0, le=MAX_COUNT)]  # a count that may be 0
ImageSize = Annotated[_Whole, Field(ge=1, le=MAX_IMAGE_SIZE)]
Number = Annotated[float, BeforeValidator(number), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Number, Field(gt=0)]
Radius = Annotated[Number, AfterValidator(pixel_radius)]
Listed = BeforeValidator(_items)
Distinct = AfterValidator(_distinct)


_PAPERS_NAMES = {"sigma": "std", "σ": "std", "epsilon": "eps", "ε": "eps"}


def unknown(kind: str, name: str, known: Iterable[str]) -> str:
    """The message for a misspelt name."""
    known = list(known)
    meant = _PAPERS_NAMES.get(name.lower(), name.lower())
    if close := difflib.get_close_matches(meant if meant in known else name.lower(), known, 1, 0.5):
        return f"Unknown {kind} {name!r}. Did you mean {close[0]!r}?"
    return f"Unknown {kind} {name!r}. Choose from {', '.join(known) or 'none'}."


def read_value(name: str, value: Any, kind: Any) -> Any:
    """Read one argument as a type of this module, or raise a one-line ValueError that names it."""
    try:
        return _adapter(kind).validate_python(python_value(value))
    except ValidationError as error:
        raise _refusal(name, value, error) from None


class StrictSettings(BaseModel):
    """Settings that cannot be changed, and that refuse an unknown name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def read(cls, values: dict[str, Any]) -> Self:
        """Read the values, or raise a one-line ValueError that names the wrong one."""
        for name in values:
            if name not in cls.model_fields:
                raise ValueError(unknown("setting", name, cls.model_fields))
        try:
            return cls(**{name: python_value(value) for name, value in values.items()})
        except ValidationError as error:
            place = error.errors()[0]["loc"]
            if not place:  # two settings disagree, and the message names them
                raise ValueError(_cause(error)) from None
            raise _refusal(str(place[0]), values.get(str(place[0])), error) from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _refusal(name: str, value: Any, error: ValidationError) -> ValueError:
    shown = json.dumps(value, default=str, ensure_ascii=False, skipkeys=True)
    if isinstance(value, tuple):  # perhaps a decimal comma, which JSON would show as a list
        shown = repr(value)
    return ValueError(f"Cannot use {name}={shown}: {_cause(error)}")


def _cause(error: ValidationError) -> str:
    message = error.errors()[0]["msg"]
    return message.removeprefix("Value error, ").replace("Input should", "it should")
