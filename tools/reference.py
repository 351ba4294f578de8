"""Write the tables of settings in docs/reference.md from the settings' own definitions."""

import re
from typing import Any

from reit_study.resources import ROOT
from reit_study.settings.variables import PARAMETERS

REFERENCE = ROOT / "docs" / "reference.md"
START, END = "<!-- written by tools/reference.py -->", "<!-- end of the settings -->"
# The heading that opens a table at each of these settings.
HEADINGS = {
    "trainer": "Training",
    "profile": "Data and model",
    "std": "The token",
    "images": "Attacks",
    "retrained_stds": "For one notebook",
    "out": "Where and whether a notebook computes",
}


def as_typed(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(as_typed, value))}]"
    if isinstance(value, float):
        return "8/255" if value == 8 / 255 else f"{value:g}"
    return str(value).lower()


def tables() -> str:
    lines = []
    for name, field in PARAMETERS.items():
        if name in HEADINGS:
            lines += [
                "",
                f"### {HEADINGS[name]}",
                "",
                "| setting | default | meaning |",
                "|---|---|---|",
            ]
        if not field.description:
            raise ValueError(f"The setting {name} needs a docstring below its definition.")
        meaning = " ".join(field.description.split())
        lines.append(f"| `{name}` | {as_typed(field.default)} | {meaning} |")
    return "\n".join(lines)


def updated(page: str) -> str:
    before, _, after = re.split(f"{START}|{END}", page)
    return f"{before}{START}\n{tables()}\n\n{END}{after}"


if __name__ == "__main__":
    REFERENCE.write_text(updated(REFERENCE.read_text("utf-8")), "utf-8")
