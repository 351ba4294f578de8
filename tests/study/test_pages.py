"""A notebook's prose on its page."""

import html
import re

import nbformat
import pytest

from reit_study.report.pages import render_notebook


def page_of(source, folder, **metadata):
    cell = nbformat.v4.new_markdown_cell(source, metadata=metadata)
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), folder / "a.ipynb")
    return render_notebook(folder / "a.ipynb").partition("<main>")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "text", "formulas"),
    [
        ("Run `reit --out $OUT --data $DATA` for $x$.", "--out $OUT --data $DATA", 1),
        (r"It costs \$5 here and \$2 there.", "5 here and", 0),
        (r"A slip: $\left( x$ and the rest.", "and the rest.", 0),
    ],
)
def test_only_formulas_are_typeset(source, text, formulas, tmp_path):
    page = page_of(source, tmp_path)
    assert text in html.unescape(re.sub(r"<[^>]*>", "", page))
    assert page.count("<math") == formulas


@pytest.mark.slow
def test_advice_for_jupyter_is_left_out(tmp_path):
    assert "Set a profile" in page_of("Set a profile.", tmp_path)
    assert "Set a profile" not in page_of("Set a profile.", tmp_path, tags=["jupyter-only"])
