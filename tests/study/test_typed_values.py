"""A value means what was typed, or is refused."""

from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import reference
import torch

from reit_study import profile_settings
from reit_support.settings import Count, Natural, read_value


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
        ("eps_ramp", "0,1", (0, 1)),
        ("lr", "1e-3", 0.001),
        *[("bias", typed, False) for typed in ("false", "no", np.False_)],
        *[("seeds", typed, (1,)) for typed in (1, 1.0, "1", "1.0", np.int8(1), torch.tensor(1))],
        ("seeds", "[1,2]", (1, 2)),
        *[("std", typed, 0.25) for typed in ("1/4", np.float32(0.25), Fraction(1, 4))],
        *[("std", typed, (0, 0.3)) for typed in ("0 0.3", "0,0.3", "0, 3e-1")],
        *[("std", typed, (0.3,)) for typed in ([0.3], "[0.3]", np.array([0.3]))],
        ("std", "[0,1]", (0, 1)),
        ("retrained_stds", "1e-2,3e-2", (0.01, 0.03)),
        ("retrained_stds", "none", ()),
        ("images", "none", None),
        ("backbones", "['vit_t', 'swin_t']", ("vit_t", "swin_t")),
        *[
            ("methods", typed, ("vanilla", "reit_calibrated"))
            for typed in (
                ["vanilla", "ReiT calibrated"],
                "vanilla ReiT calibrated",
                "Vanilla;reit-calibrated",
            )
        ],
        *[
            ("methods", form.format(file), ("reit", f"{file}:f"))
            for file in ("01_idea.py", "my ideas/a (2).py", "reit.py", r"C:\work\idea.py")
            for form in ("reit,{}:f", "reit {}:f", "['reit', '{}:f']")
        ],
        ("methods", "a.py:f b c.py:g", ("a.py:f", "b c.py:g")),
        ("data", 2024, "2024"),
        ("data", Path("007"), "007"),
        ("device", torch.device("cuda", 1), "cuda:1"),
        (
            "splits",
            {"train": ("a", Path("b")), "test": Path("c")},
            {"train": ["a", "b"], "test": "c"},
        ),
        *[
            ("classes", typed, ["cat", "dog"])
            for typed in ({"dog": 1, "cat": 0}, {1: "dog", 0: "cat"}, np.array(["cat", "dog"]))
        ],
        ("classes", range(2), ["0", "1"]),
    ],
)
def test_values_as_people_type_them(key, typed, meant):
    assert getattr(profile_settings("quick", **{key: typed}), key) == meant


@pytest.mark.parametrize(
    ("key", "typed", "message"),
    [
        ("epochs", "1 2", "integer"),
        ("epochs", True, "a number"),
        *[("lr", typed, "no comma") for typed in ("0,1", (0, 1))],
        ("images", "1,000", "no comma"),
        *[("std", typed, "comma") for typed in ("0,3", (0, 3), "0,1 0,3", "[0,1; 0,3]", "1,5e-2")],
        ("retrained_stds", "0,3", "comma"),
        ("images", -5, "greater than or equal to 1"),
        ("seeds", 1.5, "integer"),
        ("seeds", "none", "at least 1"),
        ("data", ["a", "b"], "string"),
        ("search_steps", 10**12, "100000000"),
        ("enlarge_to", 10**5, "2048"),
        ("classes", range(10**9), "limit"),
        ("lr", "1e999999999", "finite"),
        ("milestones", "1,050", "comma is ambiguous"),
        ("milestones", range(10**12), "at most 1,000"),
        ("epochs", 10**9, "100000000"),
        ("workers", 10**5, "1024"),
        ("crop_padding", 10**6, "2048"),
    ],
)
def test_what_is_ambiguous_or_past_a_limit_is_refused(key, typed, message):
    with pytest.raises(ValueError, match=f"{key}=.*{message}"):
        profile_settings("quick", **{key: typed})


def test_an_argument_is_read_as_a_setting_is():
    assert [repr(read_value("seed", v, Natural)) for v in (1.0, "1", np.uint8(1))] == ["1"] * 3
    assert read_value("images", "none", Count | None) is None
    with pytest.raises(ValueError, match=r"images=-5.*greater"):
        read_value("images", -5, Count | None)


def test_the_reference_has_each_settings_default_and_meaning():
    page = reference.REFERENCE.read_text("utf-8")
    assert page == reference.updated(page), "run `python tools/reference.py`"
