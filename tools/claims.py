"""The table of claims in docs/claims.md, and its summary in the README, from the shipped tables."""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import deit
import pandas as pd

from reit_audit.attacks.catalog import ATTACKS
from reit_audit.results import Estimate
from reit_study.report.tables import show
from reit_study.resources import ROOT, SHIPPED_RESULTS

README, CLAIMS, DEIT = ROOT / "README.md", ROOT / "docs" / "claims.md", ROOT / "docs" / "deit.md"
START, END = "<!-- written by make redraw -->", "<!-- end -->"
ATTACKERS = {
    "weights": "the weights",
    "queries": "5,000 queries",
    "queries inside the ε ball": "5,000 queries, all within ε",
    "a model of their own": "a model of their own",
}


class Claim(NamedTuple):
    claim: str
    reported: str
    measured: str
    verdict: str
    notebook: str

    def row(self) -> str:
        link = f"[{self.notebook}](../notebooks/paper/{self.notebook}.ipynb)"
        return f"| {self.claim} | {self.reported} | {self.measured} | {self.verdict} | {link} |"


def _table(name: str, *index: str) -> Any:
    frame = pd.read_csv(SHIPPED_RESULTS / "tables" / f"{name}.csv")
    return frame.set_index(list(index)) if index else frame


def _points(row: Any, column: str, decimals: int = 2) -> str:
    gain = Estimate(*(float(row[column + end]) for end in ("", "_low", "_high")))
    return show(gain, f"+.{decimals}f")


def _holds(condition: Any) -> str:
    return "supported" if condition else "contradicted"


def _derivation() -> Iterator[Claim]:
    s7 = _table("derivation", "check").loc["S7 is the same for another X"]
    yield Claim(
        claim="The search for the second token does not depend on the image (equation S7)",
        reported="exactly",
        measured=f"relative change {s7.relative_error:.1g}",
        verdict=_holds(s7.relative_error <= s7.tolerance),
        notebook="derivation",
    )


def _gains() -> Iterator[Claim]:
    for attack, row in _table("table_s1_gains", "attack").drop("clean").iterrows():
        yield Claim(
            claim=f"Gain under {attack}, as published",
            reported=f"{row.reported:+.2f}",
            measured=_points(row, "measured"),
            verdict=row.verdict,
            notebook="table_s1",
        )
    for means, row in _table("audit_verdicts", "attacker_has").iterrows():
        yield Claim(
            claim=f"Gain against our attacker with {ATTACKERS[means]}",
            reported="not tested",
            measured=_points(row, "gain"),
            verdict=row.verdict,
            notebook="audit",
        )


def _controls() -> Iterator[Claim]:
    """Each under the strongest attack that it met, which is its table's last row."""
    noise, search = (_table(name).iloc[-1] for name in ("audit_pixel_noise", "ablations_search"))
    yield Claim(
        claim=f"Gain over pixel noise of the same clean cost, under the {noise.attack} attack",
        reported="not tested",
        measured=_points(noise, "lead"),
        verdict=noise.verdict,
        notebook="audit",
    )
    yield Claim(
        claim=f"Gain from the search for the second token, under {search.under}",
        reported="not tested",
        measured=_points(search, "gain"),
        verdict=search.verdict,
        notebook="ablations",
    )


def _pretrained() -> Iterator[Claim]:
    gains = _table("pretrained_gains", "method", "attack").loc["ReiT calibrated"]
    for attack, row in gains.drop(["clean", "EoT PGD-10", "OnePixel"]).iterrows():
        is_ours = attack == ATTACKS["query_adaptive"].label
        how = f"against our attacker with {ATTACKERS['queries']}" if is_ours else f"under {attack}"
        yield Claim(
            claim=f"Gain {how}, for calibrated ReiT on pretrained DINOv2",
            reported="not tested",
            measured=_points(row, "measured"),
            verdict=row.verdict,
            notebook="pretrained",
        )


def _costs() -> Iterator[Claim]:
    s2, full = _table("table_s2"), _table("table_s2_full")
    equal = s2.measured == s2.reported
    extra = s2[s2.quantity == "extra (%)"].reported
    yield Claim(
        claim="Cost, by a counting rule inferred from Table S2",
        reported=f"+{extra.min():.2f}% to +{extra.max():.2f}%",
        measured=f"{equal.sum()} of {len(s2)} entries equal",
        verdict=_holds(equal.all()),
        notebook="table_s2",
    )
    searches = [
        ("as written", "literal_(+%)", ",.0f"),
        ("in closed form", "closed_form_(+%)", ".1f"),
    ]
    for search, column, spec in searches:
        yield Claim(
            claim=f"Cost is small (under 10%) with the search {search}",
            reported="not counted",
            measured=f"+{full[column].min():{spec}}% to +{full[column].max():{spec}}%",
            verdict=_holds(full[column].max() < 10),
            notebook="table_s2",
        )


def claims() -> str:
    header = ["| claim | reported | measured | verdict here | notebook |", "|---|---|---|---|---|"]
    groups = (_derivation(), _gains(), _controls(), _pretrained(), _costs())
    rows = [claim.row() for group in groups for claim in group]
    s1, cost = _table("table_s1", "method", "attack").measured, _table("cost").measured
    summary = (
        f"The small vanilla model is {s1['vanilla', 'clean']:.1f}% accurate on clean images and "
        f"{s1['vanilla', 'EoT PGD-20']:.1f}% under PGD-20. On a CPU at batch 64, DeiT-T with ReiT "
        f"takes {cost[0]:.2f} times as long as without."
    )
    return "\n".join([*header, *rows, "", textwrap.fill(summary, 100)])


def headline() -> str:
    """ReiT's gain under the paper's two main attacks, and against three of our attackers."""
    stock, ours = _table("table_s1_gains", "attack"), _table("audit_verdicts", "attacker_has")
    square, pgd = stock.loc["Square"], stock.loc["EoT PGD-20"]

    def on_the_small_vit(means: str) -> str:
        return _points(ours.loc[means], "gain", 1)

    rows = {
        "the paper's Square, which sees the outputs": (
            f"{square.reported:+.2f}",
            deit.SQUARE.gain(),
            _points(square, "measured", 1),
        ),
        "the same at 100 queries": ("", deit.SHORT_SQUARE.gain(), ""),
        "the paper's EoT PGD-20, which has the weights": (
            f"{pgd.reported:+.2f}",
            deit.PGD.gain(),
            _points(pgd, "measured", 1),
        ),
        "ours, who allows for the noise and has 5,000 queries": (
            "",
            deit.QUERY_ADAPTIVE.gain(),
            on_the_small_vit("queries"),
        ),
        "the same, with every query within ε": (
            "",
            "",
            on_the_small_vit("queries inside the ε ball"),
        ),
        "ours, who allows for the noise and has the weights": (
            "",
            deit.ADAPTIVE.gain(),
            on_the_small_vit("weights"),
        ),
    }
    header = [
        "| attacker | reported (DeiT-T) | measured (DeiT-T) | measured (small ViT) |",
        "|---|---|---|---|",
    ]
    lines = [f"| {attacker} | {' | '.join(gains)} |" for attacker, gains in rows.items()]
    return "\n".join([*header, *lines])


def rewritten_pages() -> dict[Path, str]:
    """Each page's text, with what the shipped records give between each START and its END."""
    blocks = {
        README: [headline()],
        CLAIMS: [claims()],
        DEIT: [deit.table(), deit.calibrated(), deit.fitting_budget()],
    }
    pages = {}
    for page, written in blocks.items():
        first, *others = re.split(f"{START}.*?{END}", page.read_text("utf-8"), flags=re.DOTALL)
        pairs = zip(written, others, strict=True)
        pages[page] = first + "".join(f"{START}\n{block}\n{END}{after}" for block, after in pairs)
    return pages


def write_tables() -> None:
    for page, text in rewritten_pages().items():
        page.write_text(text, encoding="utf-8")
