"""A program written against a release keeps working."""

import inspect
import json
from functools import reduce
from importlib import import_module
from pathlib import Path

import pytest

FROZEN = Path(__file__).parents[1] / "data" / "frozen"
RELEASED = [
    pytest.param(module, names, id=f"{path.stem.removeprefix('names_')} {module}")
    for path in sorted(FROZEN.glob("names_*.json"))
    for module, names in json.loads(path.read_text(encoding="utf-8")).items()
]


def require_same_calls(function, released):
    """Each released parameter keeps its place, its name and its being optional."""
    words, signature = released.split(), inspect.signature(function)
    named = [word for word in words if not word.startswith("*")]
    positional = words[: next((i for i, w in enumerate(words) if w[0] == "*"), len(words))]
    for word, parameter in zip(positional, signature.parameters.values(), strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:  # it hands them on
            break
        assert word == "self" or parameter.name == word.rstrip("=")
    for given in (named, [word for word in named if not word.endswith("=")]):
        by_place = [word for word in given if word in positional]
        by_name = {word.rstrip("="): None for word in given if word not in positional}
        signature.bind(*by_place, **by_name)
    kinds = {parameter.kind.name for parameter in signature.parameters.values()}
    for word in words:
        if word.startswith("*") and word != "*":
            assert ("VAR_KEYWORD" if word.startswith("**") else "VAR_POSITIONAL") in kinds


@pytest.mark.parametrize(("module", "names"), RELEASED)
def test_released_names_import_and_take_their_arguments(module, names):
    broken, imported = {}, import_module(module)
    for name, released in names.items():
        try:
            value = reduce(getattr, name.split("."), imported)
            if released is not None:
                require_same_calls(value, released)
        except (AttributeError, AssertionError, TypeError) as error:
            broken[f"{name}({released})"] = str(error).splitlines()[0]
    assert not broken
