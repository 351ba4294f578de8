"""The report's words, pictures and pages, apart from any whole run."""

import math
import re

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest
import torch
from browser import browser_page
from helpers import target_of, tensors_of

from reit_audit import Result
from reit_audit.attacks.square import Square
from reit_audit.target import margin
from reit_core import token_mode
from reit_study.command.arguments import parser
from reit_study.report import pages, pictures, plots, story
from reit_study.report.gains import Gains
from reit_study.report.report import Report
from reit_study.report.trace import closest_calls, luckiest, square_trace
from reit_study.resources import ROOT, SHIPPED_RESULTS
from reit_support.files import write_json
from reit_support.outputs import Outputs
from reit_support.seeds import seeded

HOSTILE = "<img src=x onerror=alert(1)> & $x$"


def finished(out, name, title, setting):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_markdown_cell(f"# {title}")])
    Outputs(out).write(f"notebooks/{name}.ipynb", nbformat.writes(notebook))
    report = Report(name, dict, out)
    report.setting = setting
    return report


@pytest.mark.slow
def test_a_users_text_stays_text_in_a_browser(tmp_path):
    report = finished(tmp_path, "a #b", HOSTILE, HOSTILE)
    report.opening(HOSTILE, HOSTILE)
    report.table("c #d", [{HOSTILE: HOSTILE}], HOSTILE)
    report.verdict(HOSTILE, HOSTILE, HOSTILE)
    report.answer(HOSTILE)
    report.finish("", [])
    with browser_page() as page:
        page.goto(Outputs(tmp_path).write("index.html", pages.render_index(tmp_path)).as_uri())
        assert page.locator("img").count() == 0
        assert page.locator("#claims td").all_inner_texts() == [HOSTILE] * 3
        assert page.get_by_role("link", name="CSV").get_attribute("href") == "tables/c%20%23d.csv"


def test_the_index_tells_runs_apart_and_still_shows_a_released_page(tmp_path):
    finished(tmp_path, "audit", "One?", "A small model.").finish("", [])
    finished(tmp_path, "table_s1", "Two?", "A large model.").finish("", [])
    finished(tmp_path, "cost", "Three", "")
    write_json(tmp_path / "pages" / "cost.json", "page", {"blocks": ["<p>as released</p>"]})
    text = re.sub("<[^>]+>", "", pages.render_index(tmp_path))
    assert "In audit. A small model." in text
    assert "In table_s1. A large model." in text
    assert "Three how it was done\nas released" in text


def test_the_index_lists_a_claim_once_with_its_latest_verdict(tmp_path):
    for name, verdict in (("table_s1", "unconfirmed"), ("audit", "disappears")):
        report = finished(tmp_path, name, "Why?", "")
        report.verdict("It gains", verdict, "")
        report.finish("", [])
    claims = pages.render_index(tmp_path).partition('id="claims"')[2].partition("</table>")[0]
    assert re.findall(r">(\w+)</strong>", claims) == ["disappears"]


def test_a_method_that_was_spared_an_attack_gets_no_gain_under_it():
    rights = {("clean", method): 600 for method in "ab"} | {("square", "b"): 500}
    rights = {("clean", "vanilla"): 600, ("square", "vanilla"): 300} | rights
    results = {
        key: [Result(key[0], 0.1, {}, 1, [1] * right + [0] * (1000 - right))]
        for key, right in rights.items()
    }
    gains = Gains(results, {name: name for name in ("vanilla", "a", "b")}, 10)
    under_square = [row for row in gains.gain_rows() if row["attack"] == "Square"]
    assert [(row["method"], row["measured"].value) for row in under_square] == [("b", 20)]
    assert "Square" not in gains.summary("a")
    figure = gains.figure()
    a, b = (bars.lines[0].get_xdata().astype(float) for bars in figure.axes[0].containers)
    plt.close(figure)
    assert math.isnan(a[1])
    assert b[1] == pytest.approx(20)


def test_a_legend_lies_outside_every_panel_and_names_each_series_once():
    figure, axes = plots.panels(2)
    for panel in axes:
        plots.dots(panel, ["a"], {"one": [(1, 0, 2)], "two": [(2, 1, 3)]})
    plots.legend(figure)
    figure.canvas.draw()
    (legend,) = figure.legends
    assert [text.get_text() for text in legend.get_texts()] == ["one", "two"]
    assert not any(legend.get_window_extent().overlaps(panel.bbox) for panel in axes)
    plt.close(figure)


@torch.no_grad()
def test_the_story_gives_each_model_its_own_gains_and_marks_the_reported_one_once():
    small = story.shipped("cpu")
    verdicts = pd.read_csv(SHIPPED_RESULTS / "tables" / "audit_verdicts.csv", index_col=1)
    expected = verdicts.loc[["adaptive black-box attack", "adaptive white-box attack"]]
    assert [gain.value for gain in small.gains["ReiT"][1:]] == list(expected["gain"])
    assert small.images[1:] == list(expected["images"])

    mine = story.Model("$5 notes", "vit_micro", 1, {"ReiT": small.gains["ReiT"][::-1]}, [7, 8, 9])
    top, bottom = story.figure([small, mine], reported=6.98).axes
    assert bottom.get_title("left") == "$5 notes · vit_micro · 1 seed"
    for panel, model in ((top, small), (bottom, mine)):
        assert list(panel.lines[0].get_xdata()) == [gain.value for gain in model.gains["ReiT"]]
    marks = [
        [*line.get_xdata()] for line in (*top.lines, *bottom.lines) if line.get_marker() == "D"
    ]
    assert marks == [[6.98]]
    plt.close("all")


def test_a_trace_hands_in_the_image_that_stock_square_does(trained, digits):
    model, (x, y) = trained["vanilla"], tensors_of(digits.test.head(64))
    x, y = closest_calls(model, x, y)
    trace = square_trace(model, x, y, 0.125, 60)
    attack = Square(target_of(model, len(x), x), eps=0.125, n_queries=60)
    with seeded("trace"):
        attack.init_hyperparam(x)
        found = attack.attack_single_run(x, y)[1]
    is_broken = model(found).argmax(1) != y
    expected = torch.where(is_broken.view(-1, 1, 1, 1), found, x)
    assert torch.equal(trace.handed_in, expected)
    assert 0 < sum(trace.stop(row) is None for row in range(len(x))) < len(x)


@torch.no_grad()
def test_a_lucky_stop_hands_in_an_image_that_is_right_without_the_noise(trained, digits):
    model = trained["reit"]
    x, y = closest_calls(model, *tensors_of(digits.test.head(64)))
    noisy = square_trace(model, x, y, 0.125, 100)
    image = luckiest(noisy, noisy)
    assert noisy.answers[noisy.stop(image), image] <= 0
    with token_mode(model, "mean"):
        assert margin(model(noisy.handed_in[image, None]), y[image, None]) > 0


def test_each_picture_has_its_own_usual_answer_under_it():
    x, labels = torch.rand(2, 3, 4, 4), torch.tensor([0, 1])
    votes = [labels.expand(4, 2), torch.tensor([[1, 1], [1, 1], [1, 1], [0, 1]])]
    figure = pictures.attacked_images(x, x.flip(0), labels, votes, ["$a^$", "b"])
    figure.canvas.draw()
    under = [panel.get_xlabel() for panel in figure.axes[-2:]]
    assert under == ["✗ b\n75% of draws", "✓ b\n100% of draws"]
    plt.close(figure)


def test_the_reference_has_a_row_for_every_flag_and_setting():
    rows = re.findall(r"^\| (.*?) \|.* (\S.*) \|$", reference(), flags=re.MULTILINE)
    described = set(re.findall(r"`([\w-]+)", " ".join(names for names, _ in rows)))
    (commands,) = parser()._subparsers._group_actions
    flags = {
        flag
        for command in (parser(), *commands.choices.values())
        for flag in command._option_string_actions
    }
    assert flags - {"-h"} <= described


def reference():
    return (ROOT / "docs" / "reference.md").read_text("utf-8")
