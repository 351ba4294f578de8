"""A notebook's prose on its page."""

import html
import re
import warnings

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


@pytest.mark.slow
@pytest.mark.parametrize("file", ["/home/someone/my code.py", r"C:\Users\someone\code.py"])
def test_a_warning_shows_its_message_and_no_path(file, tmp_path):
    text = warnings.formatwarning("Too noisy", UserWarning, file, 7, line="warn(doubt)")
    output = nbformat.v4.new_output("stream", name="stderr", text=f"{text}{text}Done.")
    cell = nbformat.v4.new_code_cell("train()", outputs=[output])
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "a.ipynb")
    page = render_notebook(tmp_path / "a.ipynb")
    assert "Warning: Too noisy\nWarning: Too noisy\nDone." in page
    assert "someone" not in page


@pytest.mark.slow
def test_an_error_shows_its_message_and_no_path(tmp_path):
    traceback = ["File /home/someone/code.py:7, in train()", "KeyError: no such <layer>"]
    error = {"ename": "KeyError", "evalue": "no such <layer>", "traceback": traceback}
    cell = nbformat.v4.new_code_cell("train()", outputs=[nbformat.v4.new_output("error", **error)])
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), tmp_path / "a.ipynb")
    page = render_notebook(tmp_path / "a.ipynb")
    assert "KeyError: no such &lt;layer&gt;" in page
    assert "someone" not in page
