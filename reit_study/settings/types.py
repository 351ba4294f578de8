"""The types of a study's settings that are more than numbers, and how each reads typed text."""

import os
import re
from numbers import Integral, Real
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, TypeAdapter

from reit_support.settings import (
    COMMA_IN_A_NUMBER,
    Listed,
    Number,
    python_value,
    unbracketed,
)


def _text(value: Any) -> Any:
    if isinstance(value, float):  # papermill's reading of 2024.10, or of 1e3
        raise ValueError(
            "it was read as a number, which may have changed it. Put it in quotes, or give it to "
            "papermill with -r"
        )
    return str(value) if isinstance(value, Integral | os.PathLike) else value


def _classes(value: Any) -> Any:
    """Text and lists are read with the data. Any other form becomes a list, to be recorded."""
    if isinstance(value, str | list | tuple):
        return value
    from reit_study.data.classes import given_classes  # `reit --help` must not load torch

    return given_classes(value)


def _no_decimal_comma(value: Any) -> Any:
    """In a list of decimals, 0,3 could be one or two. Python makes it the tuple (0, 3)."""
    if isinstance(value, tuple) and re.fullmatch(r"\(0, [1-9]\d*\)", str(value)):
        raise ValueError(COMMA_IN_A_NUMBER)
    if isinstance(value, str) and not re.search(r"[./]", value):
        is_plain_list = re.fullmatch(r"\[[^;\s]*\]", value.strip())
        if not is_plain_list and re.search(r"(?<![\d-])\d+,\d", value):
            raise ValueError(COMMA_IN_A_NUMBER)
    return value


def _one_or_each(value: Any) -> Any:
    """A single σ stays a number, since a list of one is for a model of one layer."""
    value = python_value(value)
    is_bare = isinstance(value, str) and unbracketed(value) == value.strip()
    stds = _STDS.validate_python(value)
    return stds[0] if len(stds) == 1 and (is_bare or isinstance(value, Real)) else stds


Filled = Field(min_length=1)
NoDecimalComma = BeforeValidator(_no_decimal_comma)
Text = Annotated[str, BeforeValidator(_text)]
Device = Annotated[str, BeforeValidator(lambda device: device and str(device))]
Splits = dict[str, Text | list[Text]] | str  # `load_data` reads these two
Classes = Annotated[list[Text] | str, BeforeValidator(_classes)]
Std = Annotated[Number | tuple[Number, ...], BeforeValidator(_one_or_each)]
_STDS: Any = TypeAdapter(Annotated[tuple[Number, ...], Listed, NoDecimalComma, Filled])
