import csv
import html
import io
import shutil
import subprocess

import pytest

from reit_audit.rendering import latex_text
from reit_audit.results import Estimate
from reit_study import resources
from reit_study.report.tables import Table, show

HOSTILE = ["<script>alert(1)</script>", "=1+1", r"a_b & 50% \input{x} #1 $ ~ ^ [é] 猫", "a|b\n*c*"]


@pytest.fixture
def table():
    return Table([{"name": n, "gain": Estimate(-1.0, -2.0, 3.0)} for n in HOSTILE], HOSTILE[2], {})


def test_text_stays_text(table):
    assert "<script>" not in table.html() + table.markdown()
    assert all(html.escape(name.replace("\n", " ")) in table.html() for name in HOSTILE)
    assert all(
        line.count("|") - line.count(r"\|") == 3 for line in table.markdown().split("\n")[:6]
    )
    assert r"\input" not in table.latex()
    assert table.latex().isascii()
    rows = list(csv.DictReader(io.StringIO(table.csv({"data": "@cmd"}))))
    assert [row["name"] for row in rows] == [HOSTILE[0], "'=1+1", *HOSTILE[2:]]
    assert (rows[0]["gain_low"], rows[0]["data"]) == ("-2", "'@cmd")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile(table, tmp_path):
    shipped = [path.read_text("utf-8") for path in resources.SHIPPED_RESULTS.glob("tables/*.tex")]
    every_character = latex_text("".join(map(chr, [*range(0x500), *range(0x2000, 0x2300)])))
    body = "\\clearpage\n".join([table.latex(), *shipped, every_character])
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-1000:]


@pytest.mark.parametrize(("tie", "shown"), [(-0.05, "−0.1"), (0.25, "+0.2"), (0.0, "0.0")])
def test_the_last_bits_of_a_sum_do_not_show(tie, shown):
    assert {show(tie + error, "+.1f") for error in (-1e-14, 0.0, 1e-14)} == {shown}
    assert show(3.2e-16, ".1e") == "3.2e−16"
