"""Every paper notebook through papermill, from nothing, in the quick profile."""

import re
import shutil
import statistics
import threading
from contextlib import nullcontext

import jupytext
import nbformat
import pandas as pd
import papermill
import pytest
from browser import check_report
from helpers import outputs_of, reit, run
from PIL import Image
from studies import TINY, run_notebook

from reit_study.command import runner
from reit_study.command.cli import main
from reit_study.report import pages
from reit_study.resources import PAPER_NOTEBOOKS, ROOT
from reit_study.settings.fields import Settings
from reit_study.settings.profiles import ALL_NOTEBOOKS, NOTEBOOKS, profile_settings
from reit_study.settings.run import Run
from reit_support.files import read_json
from reit_support.stopping import OutOfTime

SCRIPTS = sorted(ROOT.glob("notebooks/*/*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_pairs_agree_and_are_executed(script):
    paired = nbformat.read(script.with_suffix(".ipynb"), 4)
    text, stored = (
        [(cell.cell_type, cell.source, cell.metadata.get("tags")) for cell in notebook.cells]
        for notebook in (jupytext.read(script), paired)
    )
    assert text == stored, "run `make redraw`"
    assert all(cell.execution_count for cell in paired.cells if cell.cell_type == "code")
    assert outputs_of(paired, "image/png")


def test_no_notebook_is_unpaired_or_unlisted():
    assert [p.with_suffix(".py") for p in sorted(ROOT.glob("notebooks/*/*.ipynb"))] == SCRIPTS
    assert {path.stem for path in PAPER_NOTEBOOKS.glob("*.py")} == set(ALL_NOTEBOOKS)


@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_the_first_cell_holds_parameters_that_papermill_can_see(name):
    seen = papermill.inspect_notebook(str(PAPER_NOTEBOOKS / f"{name}.ipynb"))
    first = next(
        c for c in jupytext.read(PAPER_NOTEBOOKS / f"{name}.py").cells if c.cell_type == "code"
    )
    assert list(seen) == re.findall(r"^(\w+) =", first.source, flags=re.MULTILINE)
    assert {"profile", "out"} <= seen.keys() <= {*Settings.model_fields, *Run.model_fields}


@pytest.fixture(scope="module")
def quick_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    done = run(reit("reproduce", "--set", "seeds=0"), cwd=folder)  # more seeds run the same code
    return folder / "runs" / "quick", done.stderr


@pytest.fixture(scope="module")
def out(quick_run):
    return quick_run[0]


def table(out, name, *index):
    frame = pd.read_csv(out / "tables" / f"{name}.csv")
    assert set(frame["profile"]) == {"quick"}
    return frame.set_index(list(index)) if index else frame


@pytest.mark.slow
class TestQuickProfile:
    def test_the_terminal_has_a_few_lines_for_each_notebook(self, quick_run):
        _, printed = quick_run
        lines = [line for line in printed.splitlines() if "%|" not in line]
        assert len(lines) < 45, "\n".join(lines)

    def test_derivation(self, out):
        checks = table(out, "derivation")
        assert len(checks) == 10
        assert (checks["relative_error"] <= checks["tolerance"]).all()

    def test_table_s1_has_learnt_and_the_attacks_bite(self, out):
        rows = table(out, "table_s1_accuracies", "method", "attack")
        for method in ("vanilla", "ReiT"):
            measured = rows.loc[method, "measured"]
            assert measured["clean"] > 90
            assert 40 < measured["EoT PGD-20"] < measured["clean"] - 15
        assert rows["measured"]["vanilla", "Square"] < rows["measured"]["vanilla", "clean"] - 10
        assert rows["reported"]["ReiT", "Square"] == 79.69
        assert (rows["measured_low"] < rows["measured"]).all()
        as_in_the_paper = table(out, "table_s1", "method", "source")["Square"]["ReiT"]
        assert list(as_in_the_paper) == [rows["measured"]["ReiT", "Square"], 79.69]

    def test_table_s1_has_the_released_codes_rows_and_squares_curve(self, out):
        rows = table(out, "table_s1_released", "method", "attack")["measured"]
        token = rows["ReiT, adding the token itself"]
        assert token["clean"] > 85 > token["EoT PGD-20"]
        assert not token.equals(rows["ReiT"])
        curve = table(out, "table_s1_queries", "queries")["vanilla"]
        assert curve[10] > curve[100] > curve[400]
        assert curve[100] == rows["vanilla", "Square"]

    def test_table_s2_equals_the_papers(self, out):
        rows = table(out, "table_s2")
        assert len(rows) == 24
        assert (rows["measured"] == rows["reported"]).all()
        full = table(out, "table_s2_full", "input", "backbone").loc["CIFAR-10/100", "ViT-T/DeiT-T"]
        blocks = 12 * (12 * 65 * 192**2 + 2 * 65**2 * 192)
        assert full["vanilla_(G)"] == pytest.approx((blocks + 64 * 48 * 192 + 1920) / 1e9)
        # R's factors and the search's set-up; the update; ten steps of the search.
        layer = 8 * 192**2 + 2 * 65 * 3 * 192 + 10 * 4 * 3 * 192
        extra = full["closed_form_(G)"] - full["vanilla_(G)"]
        assert extra == pytest.approx(12 * layer / 1e9, rel=0.01)
        assert full["literal_(+%)"] > 500

    def test_audit_undoes_stock_square(self, out):
        reit_column = table(out, "audit", "attack")["ReiT"]
        assert reit_column["adaptive white-box attack"] < reit_column["Square"] - 10
        assert set(table(out, "audit_checks")["outcome"]) == {"passed"}
        assert table(out, "audit_transfer")["accuracy"][0] < reit_column["clean"] - 5
        controls = table(out, "audit_controls", "control")
        assert len(controls) == 7
        assert (controls["adaptive black-box"] < controls["clean"] - 10).all()
        by_queries = table(out, "audit_queries", "attack")["400_queries"]
        stock = by_queries["ReiT, stock Square"]
        assert by_queries["ReiT, adaptive black-box attack"] < stock - 10

    def test_the_report_has_one_value_for_the_gain_under_square(self, out):
        first = table(out, "table_s1_gains", "attack")["measured"]
        again = table(out, "audit", "attack")["gain"].dropna()
        assert list(first.index.intersection(again.index)) == ["Square"]
        assert again["Square"] == first["Square"]
        assert profile_settings("quick").audit_seeds is None  # so that it holds for three seeds too

    def test_ablations_and_backbones(self, out):
        ablations = table(out, "ablations")
        assert set(ablations["changes"]) == {"nothing", "training", "inference"}
        assert ablations["adaptive black-box"].mean() < ablations["clean"].mean() - 10
        grid = table(out, "backbones")
        assert len(grid) == 16
        assert grid["clean"].mean() > 20
        assert (grid["PGD-10"] < grid["clean"]).all()
        assert not read_json(out / "pages" / "backbones.json", "page")["claims"]

    def test_cost_shows_the_ratios_of_the_times_that_it_recorded(self, out):
        (key,) = read_json(out / "results" / "cost.json", "study")["records"].values()
        cases = read_json(out / "results" / "records" / f"{key}.json", "record")["result"]
        shown = table(out, "cost")
        assert list(shown["what"]) == [case["what"] for case in cases]
        medians = [statistics.median(case["ratios"]) for case in cases]
        assert list(shown["measured"]) == pytest.approx(medians)

    def test_notebooks_share_their_models(self, out):
        first, second = (
            set(read_json(out / "results" / f"{name}.json", "study")["records"].values())
            for name in ("table_s1", "audit")
        )
        assert len([key for key in first & second if key.startswith("train")]) == 2

    def test_the_index_is_whole_and_offline(self, out):
        page = (out / "index.html").read_text("utf-8")
        figures = list(out.glob("figures/*.png"))
        assert page.count("<img") == len(figures) == len(list(out.glob("figures/*.pdf"))) >= 10
        assert all(len(Image.open(path).getcolors(10**6)) > 50 for path in figures)
        assert page.count('class="verdict"') >= 15
        assert "did not finish" not in page
        assert not re.search("Results that ship|>shipped<", page)
        assert page.count("<td>ReiT gains under stock Square</td>") == 1
        for name in NOTEBOOKS:
            assert f'href="notebooks/{name}.html"' in page
            rendered = (out / "notebooks" / f"{name}.html").read_text("utf-8")
            assert not re.search(r'(src|href)="(https?:)?//', page + rendered)
            assert str(out) not in page + rendered
            linked = re.findall(r'<a href="\.\./figures/\w+\.png"><img alt="\w', rendered)
            assert len(linked) == rendered.count("<img") > 0

    @pytest.mark.parametrize("name", NOTEBOOKS)
    def test_each_notebook_opens_with_its_answer(self, out, name):
        shown = outputs_of(nbformat.read(out / "notebooks" / f"{name}.ipynb", 4))
        opening, conclusion = (block for block in shown if 'class="summary' in block)
        answer = re.search("Answer.</strong>(.*?\\d.*?)</p>", conclusion)[0]
        assert opening in shown[:2]
        assert "The paper." in opening
        assert answer in opening

    def test_a_reader_can_use_the_report_in_a_browser(self, out):
        check_report(out)

    def test_copied_records_draw_the_same_tables_with_no_store(self, out, tmp_path, monkeypatch):
        monkeypatch.chdir(tmp_path)
        shutil.copytree(out / "results", "copy")
        assert main(["reproduce", "table_s1", "--records", "copy", "--out", "drawn"]) == 0
        for name in ("table_s1.csv", "table_s1_gains.md"):
            drawn, computed = (folder / "tables" / name for folder in (tmp_path / "drawn", out))
            assert drawn.read_bytes() == computed.read_bytes()
        assert "from the copied records" in (tmp_path / "drawn" / "index.html").read_text("utf-8")
        assert not list(tmp_path.rglob("store"))

    def test_a_failed_notebook_says_where_and_leaves_its_output(self, tmp_path, capsys):
        changes = ["--set", "backbones=vit_micro,x"]
        assert main(["reproduce", "backbones", "--out", str(tmp_path), *changes]) == 1
        cause, place = capsys.readouterr().err.splitlines()[-2:]
        assert "Unknown backbone 'x'" in cause
        assert place.startswith("In backbones, code cell")
        assert "Unknown backbone" in (tmp_path / "notebooks" / "backbones.html").read_text("utf-8")
        assert not (tmp_path / "store").exists()

    def test_a_dry_run_estimates_and_keeps_nothing(self, tmp_path, monkeypatch, capsys):
        monkeypatch.chdir(tmp_path)
        changes = ["--set", "epochs=100000", "seeds=0", "eval_batch_size=32"]
        assert main(["reproduce", "audit", "--dry-run", *changes]) == 0
        assert re.search(r"Expected total: [\d,.]+ h", capsys.readouterr().out)
        assert not list(tmp_path.iterdir())


def test_a_page_that_cannot_be_rendered_hides_no_error_and_ends_no_run(
    tmp_path, monkeypatch, capsys
):
    def execute(path, parameters, executed, launch):
        executed(path.read_text("utf-8"))
        if path.stem == "cost":
            raise ChildProcessError("the notebook's own error")

    def no_templates(path):
        raise ValueError("No template sub-directory with name 'lab'")

    monkeypatch.setattr(runner, "execute", execute)
    monkeypatch.setattr(pages, "render_notebook", no_templates)
    (tmp_path / "pages").mkdir()
    (tmp_path / "pages" / "audit.json").write_text("")
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks" / "audit.html").write_text("")
    with pytest.raises(ChildProcessError, match="own error"):
        runner.reproduce(["table_s2", "cost"], {}, tmp_path)
    assert "No template" in capsys.readouterr().err
    index = (tmp_path / "index.html").read_text("utf-8")
    assert 'href="notebooks/cost.ipynb"' in index
    assert "page of audit cannot be read" in index


@pytest.mark.parametrize("failure", [None, ChildProcessError("broken"), OutOfTime()])
def test_notebooks_run_side_by_side_and_the_timed_one_alone(failure, tmp_path, monkeypatch):
    both_began, seen = threading.Barrier(2), {}

    def execute(path, parameters, executed, launch):
        seen[path.stem] = launch.variables.get("OMP_NUM_THREADS")
        if path.stem != "cost":
            both_began.wait(timeout=60)
        if path.stem == "audit" and failure:
            raise failure
        if path.stem == "table_s1" and isinstance(failure, ChildProcessError):
            assert launch.stop.wait(timeout=60)
            raise KeyboardInterrupt
        launches.append(launch)

    launches = []
    monkeypatch.setattr(runner, "execute", execute)
    monkeypatch.setattr(runner, "usable_cores", lambda: 8)
    with pytest.raises(type(failure)) if failure else nullcontext():
        runner.reproduce(["cost", "table_s1", "audit"], {}, tmp_path, jobs=2)
    assert seen == {"table_s1": "4", "audit": "4"} | ({} if failure else {"cost": None})
    assert not any(launch.stop.is_set() for launch in launches)  # a time limit interrupts no other


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dry_run", "attacked"), [(False, ["vanilla"]), (True, ["vanilla", "reit", "reit_calibrated"])]
)
def test_pretrained_spares_the_query_attackers_a_model_that_has_not_learned(
    dry_run, attacked, tmp_path
):
    given = TINY | {"profile": "quick", "images": 100, "out": str(tmp_path), "dry_run": dry_run}
    results = run_notebook(PAPER_NOTEBOOKS / "pretrained.py", **given)["results"]
    assert results["clean", "reit"][0].accuracy < 0.4
    assert [method for attack, method in results if attack == "query_adaptive"] == attacked


@pytest.mark.slow
def test_each_published_defence_is_attacked_at_no_more_than_reits_cost(tmp_path):
    budgets = {"defence_queries": 20, "defence_steps": 2, "defence_draws": 2, "audit_images": 6}
    recipe = {"max_steps": 20, "std": 0.5, "validation_images": 16}
    given = TINY | budgets | recipe | {"profile": "quick", "out": str(tmp_path)}
    found = run_notebook(PAPER_NOTEBOOKS / "defences.py", **given)
    costs, results = found["costs"], found["results"]
    assert 0 < max(costs[name] for name in found["matched"]) <= costs["ReiT"]
    assert results["AAA"]["clean"][0].correct == results["vanilla"]["clean"][0].correct
    for attacks in results.values():
        assert attacks["query_adaptive"][0].settings["wide_probes"]["n_queries"] == 20
        assert attacks["adaptive"][0].settings["eot_apgd"] == {"steps": 2, "draws": 2}
        assert attacks["adaptive"][0].accuracy <= attacks["query_adaptive"][0].accuracy
