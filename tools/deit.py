"""The numbers in docs/deit.md, from the `deit` profile's shipped records."""

import textwrap
from functools import cache
from typing import NamedTuple

from reit_audit.combining import worst_case
from reit_audit.comparison import paired_gain
from reit_audit.results import Result
from reit_study.experiments.migrations import read_entry
from reit_study.experiments.requests import Record
from reit_study.report import verdicts, wording
from reit_study.report.square_curve import SquareCurve
from reit_study.report.tables import show
from reit_study.resources import reported, shipped_results
from reit_study.settings.profiles import profile_settings

SETTINGS = profile_settings("deit")
BUDGETS = (10, 100, 1000, SETTINGS.queries)  # those of the table_s1 notebook


class Row(NamedTuple):
    attack: str
    images: int | None
    queries: int | None = None  # stock Square's budget
    adds_the_token: bool = False  # the released code's inference

    def parts(self, method: str) -> dict[str, Result]:
        """The attack's result, and those of the attacks that it chooses between."""
        changes = {"inference": "token"} if self.adds_the_token and method == "reit" else {}
        wanted = (self.attack, self.images, self.queries, method, changes)
        for record in _shipped_attacks():
            request, model = record["request"], record["request"]["model"]
            queries = request["settings"].get("square", {}).get("n_queries")
            asked = (request["attack"], request["images"], queries)
            if (*asked, model["method"], model["at_inference"]) == wanted:
                return {name: Result(**values) for name, values in record["result"].items()}
        raise LookupError(f"{self} has no record for {method}.")

    def shipped(self, method: str) -> Result:
        result = self.parts(method)[self.attack]
        if self != ADAPTIVE:
            return result
        # As in the audit notebook, whoever has the weights can also run every other attack.
        found: dict[str, Result] = {}
        for row in (PGD, SQUARE, ADAPTIVE, QUERY_ADAPTIVE):
            found |= row.parts(method)
        others = [each for name, each in found.items() if name not in ("clean", "adaptive")]
        return worst_case([each.head(len(result.correct)) for each in (result, *others)])

    def accuracy(self, method: str) -> str:
        return show(verdicts.accuracy(self.shipped(method)).value)

    def gain(self, method: str = "reit") -> str:
        return show(verdicts.gain([self.shipped(method)], [self.shipped("vanilla")]), "+.1f")


CLEAN = Row("clean", SETTINGS.images)
PGD = Row("eot_pgd20", SETTINGS.images)
SQUARE = Row("square", SETTINGS.query_images, SETTINGS.queries)
SHORT_SQUARE = Row("square", SETTINGS.released_code_images, 100)
QUERY_ADAPTIVE = Row("query_adaptive", SETTINGS.query_audit_images)
ADAPTIVE = Row("adaptive", SETTINGS.audit_images)
ROWS = {
    "clean": CLEAN,
    "EoT PGD-10": Row("eot_pgd", SETTINGS.images),
    "EoT PGD-20": PGD,
    "OnePixel": Row("onepixel", SETTINGS.onepixel_images),
    "Square, 5,000 queries": SQUARE,
    "Square, 100 queries": SHORT_SQUARE,
    "clean, adding the token": CLEAN._replace(adds_the_token=True),
    "EoT PGD-20, adding the token": PGD._replace(adds_the_token=True),
    "Square, 100 queries, adding the token": SHORT_SQUARE._replace(adds_the_token=True),
    "`query_adaptive`": QUERY_ADAPTIVE,
    "`adaptive`": ADAPTIVE,
}


@cache
def _shipped_attacks() -> list[Record]:
    return [read_entry(path) for path in shipped_results("deit").glob("records/attack-*.json")]


def table() -> str:
    lines = [
        "| attack | images | vanilla | ReiT | gain | reported: vanilla, ReiT |",
        "|---|---|---|---|---|---|",
    ]
    for label, row in ROWS.items():
        papers = reported("table_s1")["accuracy"].get(row.attack, {})
        cells = [label, show(row.images), row.accuracy("vanilla"), row.accuracy("reit"), row.gain()]
        cells.append(", ".join(f"{accuracy:.2f}" for accuracy in papers.values()))
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def calibrated() -> str:
    lines = ["| attack | images | ReiT calibrated | its gain over vanilla |", "|---|---|---|---|"]
    for label, row in ROWS.items():
        if row in (CLEAN, PGD, SHORT_SQUARE):
            accuracy, gain = row.accuracy("reit_calibrated"), row.gain("reit_calibrated")
            lines.append(f"| {label} | {show(row.images)} | {accuracy} | {gain} |")
    return "\n".join(lines)


def fitting_budget() -> str:
    """Vanilla under each of Square's budgets, and which of them fits the paper's numbers."""
    results = {"vanilla": [SQUARE._replace(queries=n).shipped("vanilla") for n in BUDGETS]}
    curve = SquareCurve(BUDGETS, results, PGD.shipped("vanilla"), reported("table_s1")["accuracy"])
    lines = ["| queries | vanilla | its lead over PGD-20 |", "|---|---|---|"]
    for budget, kept, lead in zip(BUDGETS, curve.accuracies["vanilla"], curve.leads, strict=True):
        lines.append(f"| {budget:,} | {show(kept.value)} | {show(lead, '+.1f')} |")
    on_more = paired_gain([SHORT_SQUARE.shipped("vanilla")], [PGD.shipped("vanilla")])
    text = (
        f"{curve.summary()} On {SHORT_SQUARE.images:,} images, the lead at 100 queries is "
        f"{wording.points(on_more)}."
    )
    return "\n".join([*lines, "", textwrap.fill(text, 100)])
