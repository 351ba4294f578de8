"""The tables in docs/results.md and in the README, from the shipped tables and records."""

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from reit_audit.results import Estimate
from reit_study.experiments.records import shipped
from reit_study.report.tables import show
from reit_study.resources import ROOT, shipped_results

README, RESULTS = ROOT / "README.md", ROOT / "docs" / "results.md"
START, END = "<!-- written by make redraw -->", "<!-- end -->"
Row = Sequence[str]


def _table(profile: str, name: str, *index: str) -> Any:
    frame = pd.read_csv(shipped_results(profile) / "tables" / f"{name}.csv")
    return frame.set_index(list(index)) if index else frame


def _gain(row: Any, column: str, spec: str = "+.1f") -> str:
    return show(Estimate(*(float(row[column + end]) for end in ("", "_low", "_high"))), spec)


def _markdown(header: Row, rows: Iterable[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def _claims(profile: str, spec: str) -> dict[str, Row]:
    """By attack: the number of images, the reported gain, ours, and the verdict."""
    rows: dict[str, Row] = {}
    for attack, row in _table(profile, "table_s1_gains", "attack").iterrows():
        is_claimed = attack != "clean"
        reported, verdict = (f"{row.reported:+.2f}", row.verdict) if is_claimed else ("", "")
        name = attack if is_claimed else "none (clean images)"
        rows[name] = f"{row.images:,}", reported, _gain(row, "measured", spec), verdict
    for attack, row in _table(profile, "audit_verdicts", "attack").iterrows():
        if attack == "stock Square":  # whose gain the adaptive attack has settled
            rows["Square"] = *rows["Square"][:-1], row.verdict
        else:
            rows[attack] = f"{row.images:,}", "", _gain(row, "gain", spec), row.verdict
    return rows


def claims(profile: str) -> str:
    rows = ((name, ours, word, n) for name, (n, _, ours, word) in _claims(profile, "+.2f").items())
    return _markdown(("attack", "measured gain", "verdict", "images"), rows)


def table_s1() -> str:
    """Each accuracy, with the paper's beside it."""
    table, gains = (
        _table("deit", "table_s1_accuracies", "attack", "method"),
        _claims("deit", "+.1f"),
    )

    def cell(row: Any) -> str:
        return f"{row.measured:.1f}" + ("" if pd.isna(row.reported) else f" ({row.reported:.2f})")

    rows = []
    for attack in table.index.unique("attack"):
        _, papers, ours, _ = gains.get(attack, gains["none (clean images)"])
        accuracies = (cell(table.loc[attack, method]) for method in ("vanilla", "ReiT"))
        name = "none" if attack == "clean" else attack
        rows.append((name, *accuracies, ours + f" ({papers})" * bool(papers)))
    return _markdown(("attack", "vanilla", "ReiT", "gain"), rows)


def adaptive_gains() -> str:
    deit, small = _claims("deit", "+.1f"), _claims("cpu", "+.1f")
    attacks = {
        "Square": "Square, as in the paper",
        "adaptive black-box attack": "adaptive black-box",
        "adaptive black-box attack with every query within ε": "the same, every query within ε",
        "adaptive white-box attack": "adaptive white-box",
    }
    rows = ((name, deit[key][2], small[key][2]) for key, name in attacks.items())
    return _markdown(("attack", "gain on DeiT-T", "gain on the small model"), rows)


def profiles() -> str:
    """The hours are the sum of those that each profile's records took."""

    def hours(profile: str) -> str:
        records = shipped(profile)
        assert records is not None
        return f"{sum(record['seconds'] for record in records.all) / 3600:.1f} hours"

    rows = [
        ("`quick`", "bundled digits and a tiny model; needs no network", "minutes"),
        ("`cpu`", "CIFAR-10 and the small model", hours("cpu")),
        ("`pretrained`", "CIFAR-10 and four blocks of DINOv2-small", hours("pretrained")),
        ("`deit`", "CIFAR-10 and the paper's DeiT-T, with a cheaper training", hours("deit")),
        ("`paper`", "the paper's DeiT-T and its whole recipe", "needs a GPU"),
    ]
    return _markdown(("profile", "data and model", "time on 1 or 2 cores"), rows)


def beside_the_paper() -> str:
    """Each of Table S1's eight numbers, and ours."""
    rows = []
    for _, row in _table("deit", "table_s1_accuracies").iterrows():
        is_reported = pd.notna(row.reported)
        papers = f"{row.reported:.2f}" if is_reported else ""
        difference = show(row.measured - row.reported, "+.1f") if is_reported else ""
        ours = _gain(row, "measured", ".1f")
        rows.append((row.attack, row.method, ours, papers, difference, f"{row.images:,}"))
    return _markdown(("attack", "model", "measured", "reported", "difference", "images"), rows)


def square_budgets() -> str:
    gap = "vanilla's_gap_to_PGD-20"
    rows = (
        (f"{row.queries:,}", show(row.vanilla), show(row.ReiT), _gain(row, gap))
        for _, row in _table("deit", "table_s1_queries").iterrows()
    )
    return _markdown(("queries", "vanilla", "ReiT", "vanilla's gap to PGD-20"), rows)


def variants() -> str:
    """The gains of the supplement's ReiT, and of the released code's."""
    gains = pd.concat(_table("deit", f"table_s1{part}_gains") for part in ("", "_released"))
    gains = gains.drop_duplicates(["method", "attack"], keep="last")  # Square has 100 queries
    attacks = "clean", "EoT PGD-20", "Square"
    rows = (
        (method, *(_gain(own.set_index("attack").loc[attack], "measured") for attack in attacks))
        for method, own in gains.groupby("method", sort=False)
    )
    return _markdown(("model", "clean", "EoT PGD-20", "Square, 100 queries"), rows)


def _controls() -> Iterator[Row]:
    """Each under the strongest attack that it met, which is its table's last row."""
    noise, search = (_table("cpu", n).iloc[-1] for n in ("audit_pixel_noise", "ablations_search"))
    yield (
        "ReiT minus vanilla with pixel noise",
        str(noise.images),
        _gain(noise, "lead"),
        noise.verdict,
    )
    yield (
        "ReiT minus ReiT without the search for a second token",
        str(search.images),
        _gain(search, "gain"),
        search.verdict,
    )
    dino = _table("cpu", "pretrained_gains").query("method == 'ReiT calibrated'").iloc[-1]
    models = "calibrated ReiT minus vanilla, on DINOv2"
    yield models, str(dino.images), _gain(dino, "measured"), dino.verdict


def _holds(condition: Any) -> str:
    return "supported" if condition else "contradicted"


def _derivation_and_costs() -> Iterator[Row]:
    s7 = _table("cpu", "derivation", "check").loc["S7 is the same for another X"]
    yield (
        "The search for the second token does not depend on the image (equation S7)",
        "exactly",
        f"relative change {s7.relative_error:.1g}",
        _holds(s7.relative_error <= s7.tolerance),
    )
    s2, full = _table("cpu", "table_s2"), _table("cpu", "table_s2_full")
    equal = s2.measured == s2.reported
    extra = s2[s2.quantity == "extra (%)"].reported
    yield (
        "ReiT's extra operations are those of Table S2",
        f"+{extra.min():.2f}% to +{extra.max():.2f}%",
        f"{equal.sum()} of {len(s2)} entries equal",
        _holds(equal.all()),
    )
    searches = [
        ("as the supplement writes it", "literal_(+%)", ",.0f"),
        ("in our closed form", "closed_form_(+%)", ".1f"),
    ]
    for search, column, spec in searches:
        yield (
            f"ReiT adds under 10% to the operations, with the search {search}",
            "not counted",
            f"+{full[column].min():{spec}}% to +{full[column].max():{spec}}%",
            _holds(full[column].max() < 10),
        )


def rewritten_pages() -> dict[Path, str]:
    """Each page's text, with what the shipped records give between each START and its END."""
    blocks = {
        README: [table_s1(), adaptive_gains(), profiles()],
        RESULTS: [
            claims("deit"),
            beside_the_paper(),
            square_budgets(),
            variants(),
            claims("cpu"),
            _markdown(("compared", "images", "difference", "verdict"), _controls()),
            _markdown(("claim", "reported", "measured", "verdict"), _derivation_and_costs()),
        ],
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
