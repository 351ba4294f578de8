"""A value means what was typed, or is refused."""

import numpy as np
import pytest

from reit_core.training.settings import TrainSettings


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        *[("eps", text, 8 / 255) for text in ("8./255", "8.0/255", "8/255.", " 8 / 255 ")],
        ("eps", np.float64(0.25), 0.25),
        ("epochs", np.int64(3), 3),
        ("epochs", "1e2", 100),
        ("max_steps", " None ", None),
        *[
            ("milestones", typed, (1, 2, 3))
            for typed in ("1 2 3", "[1 2 3]", "1;2;3", "(1, 2, 3,)", range(1, 4), np.arange(1, 4))
        ],
        ("milestones", {3, 1, 2}, (1, 2, 3)),
        ("eps_ramp", "1 / 10 0.4", (0.1, 0.4)),
    ],
)
def test_values_as_people_type_them(key, typed, meant):
    assert getattr(TrainSettings.read({key: typed}), key) == meant


@pytest.mark.parametrize(
    ("key", "typed", "message"),
    [
        ("epochs", "1 2", "integer"),
        ("epochs", True, "a number"),
        ("lr", "0,1", "number"),
        ("lr", "1e999999999", "finite"),
        ("milestones", "1,050", "one number or several"),
        ("milestones", range(10**12), "at most 1,000"),
        ("epochs", 10**9, "100000000"),
        ("workers", 10**5, "1024"),
        ("crop_padding", 10**6, "2048"),
    ],
)
def test_what_is_ambiguous_or_past_a_limit_is_refused(key, typed, message):
    with pytest.raises(ValueError, match=f"{key}=.*{message}"):
        TrainSettings.read({key: typed})
