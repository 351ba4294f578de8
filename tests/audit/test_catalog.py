"""How attacks are declared and found."""

import pytest

from reit_audit.attacks.catalog import resolve_settings
from reit_audit.attacks.table import ATTACKS
from reit_study.settings.fields import Settings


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
