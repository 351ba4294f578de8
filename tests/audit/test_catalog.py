"""How attacks are declared and found."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import reit_audit
from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.table import ATTACKS
from reit_study.settings.fields import Settings


def imports_of(file):
    """Every module that a file names in an import, be it inside a function or for types only."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))


def test_the_audit_has_no_import_cycle():
    root = Path(reit_audit.__file__).parents[1]
    files = [file for file in root.glob("reit_audit/**/*.py") if file.stem != "__init__"]
    modules = {".".join(file.relative_to(root).with_suffix("").parts): file for file in files}
    graph = {module: modules.keys() & set(imports_of(file)) for module, file in modules.items()}
    order = list(TopologicalSorter(graph).static_order())  # raises CycleError, naming the cycle
    assert order.index("reit_audit.attacks.catalog") < order.index("reit_audit.evaluation")


def test_a_studys_default_budgets_are_the_attacks_own():
    for name, budget in Settings().attack_settings().items():
        assert budget.items() <= ATTACKS[name].defaults.items()


@pytest.mark.parametrize(
    ("name", "setting"), [("onepixel", "popsize"), ("onepixel", "pixels"), ("eot_apgd", "draws")]
)
def test_a_setting_that_would_exhaust_the_memory_is_refused(name, setting):
    assert resolve_settings([name], {name: {setting: "1e3"}})[name][setting] == 1000
    with pytest.raises(ValueError, match=f"{name}: Cannot use {setting}=10000000: .* less than"):
        resolve_settings([name], {name: {setting: 10**7}})
