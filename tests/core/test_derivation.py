import json
from itertools import product
from pathlib import Path

import pytest
import torch
from helpers import relative_error
from torch import nn

from reit_core import entangled_term, s7_gradient, search_partner
from reit_core.method import derivation as literal

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "token_layer.json").read_text())


def case(batch=2, tokens=4, heads=2, head_width=4, bias=True, width=None):
    width = width or heads * head_width
    qkv = nn.Linear(width, 3 * heads * head_width, bias, dtype=torch.float64)
    x = torch.randn(batch, tokens, width, dtype=torch.float64)
    r1, r2 = 0.1 * torch.randn(2, batch, width, dtype=torch.float64)
    return qkv, heads, x, r1, r2


@pytest.mark.parametrize("values", REFERENCE)
def test_reference_values(values):
    given = {k: torch.tensor(v, dtype=torch.float64) for k, v in values.items() if v is not None}
    heads, x, r1, r2 = values["heads"], given["x"], given["r1"], given["r2"]
    qkv = nn.Linear(*given["qkv_weight"].shape[::-1], "qkv_bias" in given, dtype=torch.float64)
    qkv.load_state_dict({k.removeprefix("qkv_"): v for k, v in given.items() if "qkv" in k})
    for key, ours in [
        ("entangled_term_r1", entangled_term(qkv, heads, x, r1)),
        ("entangled_term_r1", literal.literal_term(qkv, heads, x, r1)),
        ("objective", literal.s5_objective(qkv, heads, x, r1, r2)),
        ("s7_gradient", s7_gradient(qkv, heads, r1, r2, x.shape[1])),
        ("s7_gradient", literal.s7_literal(qkv, heads, x, r1, r2)),
        ("searched_r2", search_partner(qkv, heads, r1, r2)),
        ("searched_r2", literal.literal_search(qkv, heads, x, r1, r2)),
    ]:
        assert relative_error(ours, given[key]) < 1e-10, key


def test_closed_form_is_the_literal_s7_over_many_shapes():
    shapes = product((1, 3), (1, 7), (1, 2, 6), (2, 5), (True, False), (None, 9), (1.0, 0.3))
    for *shape, scale in shapes:
        qkv, heads, x, r1, r2 = case(*shape)
        closed = s7_gradient(qkv, heads, r1, r2, x.shape[1], scale=scale)
        expected = literal.s7_literal(qkv, heads, x, r1, r2, scale=scale)
        assert relative_error(closed, expected) < 1e-10, shape


def test_entries_make_up_the_matrices():
    qkv, heads, x, r1, r2 = case()
    s1 = [literal.s1_entry(qkv, heads, x, r1, s, t) for s, t in product(range(4), range(8))]
    s2 = literal.s2_input_gradient(qkv, heads, x, r1)
    assert relative_error(torch.stack(s1, 1).view_as(x), s2) < 1e-10
    s6 = torch.stack([literal.s6_entry(qkv, heads, x, r1, r2, k) for k in range(8)], 1)
    assert relative_error(s6, s7_gradient(qkv, heads, r1, r2, 4)) < 1e-10


def test_finite_differences():
    qkv, heads, x, r1, r2 = case()
    ends = [
        [literal.s5_objective(qkv, heads, x, r1, r2 + sign * nudge) for sign in (1, -1)]
        for nudge in 1e-4 * torch.eye(8, dtype=torch.float64)
    ]
    slopes = torch.stack([(up - down) / 2e-4 for up, down in ends], 1)
    assert relative_error(slopes, s7_gradient(qkv, heads, r1, r2, 4)) < 1e-7


def test_s7_is_free_of_x():
    qkv, heads, x, r1, r2 = case()
    first, second = (literal.s7_literal(qkv, heads, z, r1, r2) for z in (x, 50 * x.flip(0) + 3))
    assert relative_error(first, second) < 1e-10


@pytest.mark.parametrize("optimizer", ["sign", "adam"])
def test_search_lowers_the_objective_and_stays_on_the_sphere(optimizer):
    qkv, heads, x, r1, r2 = case(batch=20, heads=3, head_width=16)
    r2 = 0.1 * (r2 - r2.mean(1, keepdim=True)) / r2.std(1, keepdim=True)
    found = search_partner(qkv, heads, r1, r2, optimizer=optimizer)
    before, after = (literal.s5_objective(qkv, heads, x, r1, r) for r in (r2, found))
    assert (after < before).all()
    assert found.mean(1).abs().max() < 1e-15
    assert (found.std(1) - 0.1).abs().max() < 1e-12
    assert not found.requires_grad


def test_adam_is_torchs_adam():
    qkv, heads, x, r1, r2 = case()
    expected = r2.clone()
    adam = torch.optim.Adam([expected], lr=0.01)
    for _ in range(10):
        expected.grad = literal.s7_literal(qkv, heads, x, r1, expected) * 8 * (4 * 8) ** 2
        adam.step()
    found = search_partner(qkv, heads, r1, r2, optimizer="adam", renormalize=False)
    assert relative_error(found, expected) < 1e-10


@pytest.mark.parametrize("bias", [True, False])
def test_true_minimum_against_a_dense_scan_of_the_circle(bias):
    # With C = 3, the centred tokens of one deviation form a circle.
    qkv, heads, x, r1, _ = case(batch=1, tokens=1, heads=1, head_width=3, bias=bias)
    angles = torch.linspace(0, 2 * torch.pi, 20_000, dtype=torch.float64)[:, None]
    circle = torch.cos(angles + torch.arange(3).double() * 2 * torch.pi / 3)
    circle *= 0.1 / circle.std(1, keepdim=True)
    scan = literal.s5_objective(qkv, heads, x.expand(20_000, 1, 3), r1.expand(20_000, 3), circle)
    assert relative_error(literal.true_minimum(qkv, heads, r1), 27 * scan.min()) < 1e-6
