"""The manual's tables on the strength of the attacks, against the benchmark's records."""

import json
from pathlib import Path
from statistics import mean

import pytest

ROOT = Path(__file__).parents[2]
MODELS = ["mnist_cnn_a", "cifar_cnn_a", "wong", "trades", "noise", "ensemble"]


def rows_of(table):
    page = (ROOT / "docs" / "auditing.md").read_text("utf-8")
    tables = [block for block in page.split("\n\n") if block.startswith("| model | ε |")]
    return [line.strip("| ").split("|") for line in tables[table].splitlines()[2:]]


def measured(*job):
    path = ROOT / "benchmarks" / "published" / "records" / f"{'-'.join(job)}-200.json"
    return pytest.approx(100 * mean(json.loads(path.read_text("utf-8"))["outcomes"]), abs=0.051)


def test_the_table_under_linf():
    attacks = ["clean", "autoattack", "adaptive", "query_adaptive", "label_adaptive"]
    for model, (_, _, clean, _, *attacked) in zip(MODELS, rows_of(0), strict=True):
        assert list(map(float, [clean, *attacked])) == [measured(model, each) for each in attacks]


def test_the_table_under_l2():
    for model, (_, radii, *cells) in zip(MODELS[:4], rows_of(1), strict=True):
        for attack, cell in zip(["autoattack", "adaptive"], cells, strict=True):
            expected = [measured(model, attack, eps.strip()) for eps in radii.split(",")]
            assert list(map(float, cell.split(","))) == expected
