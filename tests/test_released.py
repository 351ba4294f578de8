"""A program written against the release keeps working."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import pytest

NAMES = json.loads((Path(__file__).parent / "data" / "released_names.json").read_text())


@pytest.mark.parametrize("module", NAMES)
def test_released_names_import_and_take_their_arguments(module):
    for name, arguments in NAMES[module].items():
        value = getattr(import_module(module), name)
        if arguments is None:  # a class or a constant
            continue
        count = arguments.index("*") if "*" in arguments else len(arguments)
        signature = inspect.signature(value)
        signature.bind(*arguments[:count], **dict.fromkeys(arguments[count + 1 :]))
        signature.bind(**{argument: None for argument in arguments if argument != "*"})
