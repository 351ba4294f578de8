"""The README's table of claims, from the shipped tables."""

import re
import textwrap
from typing import Any

import pandas as pd

from reit_core.evaluation.results import Estimate
from reit_study.report.tables import show
from reit_study.resources import ROOT, SHIPPED_RESULTS

README = ROOT / "README.md"


def _table(name: str, *index: str) -> Any:
    frame = pd.read_csv(SHIPPED_RESULTS / "tables" / f"{name}.csv")
    return frame.set_index(list(index)) if index else frame


def _points(row: Any, column: str) -> str:
    return show(Estimate(*(float(row[column + end]) for end in ("", "_low", "_high"))), "+.2f")


def _holds(condition: Any) -> str:
    return "supported" if condition else "contradicted"


def claims() -> str:
    s7 = _table("derivation", "check").loc["S7 is the same for another X"]
    error = f"relative change {s7.relative_error:.1g}"
    rows = [
        (
            "S7 is free of X",
            "exactly",
            error,
            _holds(s7.relative_error <= s7.tolerance),
            "derivation",
        )
    ]
    for attack, row in _table("table_s1_gains", "attack").drop("clean").iterrows():
        claim = f"Gain under {attack}, as published"
        rows.append(
            (claim, f"{row.reported:+.2f}", _points(row, "measured"), row.verdict, "table_s1")
        )
    for means, row in _table("audit_verdicts", "attacker_has").drop("queries").iterrows():
        claim = (
            f"The Square gain, if an attacker with {'the ' * (means == 'weights')}{means} adapts"
        )
        rows.append((claim, "not tested", _points(row, "gain"), row.verdict, "audit"))

    s2, full = _table("table_s2"), _table("table_s2_full")
    equal = s2.measured == s2.reported
    extra = s2[s2.quantity == "extra (%)"].reported
    span = f"+{extra.min():.2f}% to +{extra.max():.2f}%"
    counted = f"{equal.sum()} of {len(s2)} entries equal"
    rows.append(("Cost, as Table S2 counts it", span, counted, _holds(equal.all()), "table_s2"))
    for search, key in (("as written", "literal_(+%)"), ("in closed form", "closed_form_(+%)")):
        low, high = (
            f"+{value:,.{int(value < 100)}f}%" for value in (full[key].min(), full[key].max())
        )
        claim = f"Cost is small (under 10%) with the search {search}"
        rows.append(
            (claim, "not counted", f"{low} to {high}", _holds(full[key].max() < 10), "table_s2")
        )

    lines = ["| claim | reported | measured | verdict here | notebook |", "|---|---|---|---|---|"]
    for *cells, notebook in rows:
        lines.append(f"| {' | '.join(cells)} | [{notebook}](notebooks/paper/{notebook}.ipynb) |")
    s1, cost = _table("table_s1", "method", "attack").measured, _table("cost").measured
    summary = (
        f"The vanilla model is {s1['vanilla', 'clean']:.1f}% accurate on clean images and "
        f"{s1['vanilla', 'EoT PGD-20']:.1f}% under PGD-20. On a CPU at batch 64, DeiT-T with ReiT "
        f"takes {cost[0]:.2f} times as long as without, and the search as written takes "
        f"{cost[3]:.0f} times as long as ours."
    )
    return "\n".join([*lines, "", textwrap.fill(summary, 100)])


def with_claims(readme: str) -> str:
    pattern = r"(<!-- claims: written by make redraw -->\n).*(<!-- end of claims -->)"
    return re.sub(pattern, lambda m: f"{m[1]}{claims()}\n{m[2]}", readme, flags=re.DOTALL)
