"""Every paper notebook through papermill, from nothing, in the quick profile."""

import dis
import re
import subprocess

import jupytext
import nbformat
import pandas as pd
import pytest
from helpers import outputs_of, reit, run
from PIL import Image

from reit_core.runtime.files import read_json
from reit_study.resources import PAPER_NOTEBOOKS, ROOT
from reit_study.settings.profiles import NOTEBOOKS, Settings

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
    assert {path.stem for path in PAPER_NOTEBOOKS.glob("*.py")} == set(NOTEBOOKS)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_no_variable_would_pass_for_a_parameter_on_a_second_run(name):
    cells = [
        c for c in jupytext.read(PAPER_NOTEBOOKS / f"{name}.py").cells if c.cell_type == "code"
    ]
    assert cells[0].metadata["tags"] == ["parameters"]
    code = compile("\n".join(cell.source for cell in cells[1:]), name, "exec")
    assigned = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_NAME"}
    assert not assigned & {*Settings.model_fields, "out", "recompute", "fresh", "dry_run"}


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    done = run(reit("reproduce"), cwd=folder)
    assert len(done.stderr.splitlines()) < 60
    return folder / "runs" / "quick"


def table(out, name, *index):
    frame = pd.read_csv(out / "tables" / f"{name}.csv")
    assert set(frame["profile"]) == {"quick"}
    return frame.set_index(list(index)) if index else frame


@pytest.mark.slow
class TestQuickProfile:
    def test_derivation(self, out):
        checks = table(out, "derivation")
        assert len(checks) == 10
        assert (checks["relative_error"] <= checks["tolerance"]).all()

    def test_table_s1_has_learnt_and_the_attacks_bite(self, out):
        rows = table(out, "table_s1", "method", "attack")
        for method in ("vanilla", "ReiT"):
            measured = rows.loc[method, "measured"]
            assert measured["clean"] > 90
            assert 40 < measured["EoT PGD-20"] < measured["clean"] - 15
        assert rows["measured"]["vanilla", "Square"] < rows["measured"]["vanilla", "clean"] - 10
        assert rows["reported"]["ReiT", "Square"] == 79.69
        assert (rows["measured_low"] < rows["measured"]).all()

    def test_table_s2_equals_the_papers(self, out):
        rows = table(out, "table_s2")
        assert len(rows) == 24
        assert (rows["measured"] == rows["reported"]).all()
        full = table(out, "table_s2_full", "input", "backbone").loc["CIFAR-10/100", "ViT-T/DeiT-T"]
        blocks = 12 * (12 * 65 * 192**2 + 2 * 65**2 * 192)
        assert full["vanilla_(G)"] == pytest.approx((blocks + 64 * 48 * 192 + 1920) / 1e9)
        assert full["closed_form_(+%)"] < 1 < 500 < full["literal_(+%)"]

    def test_audit_undoes_stock_square(self, out):
        reit_column = table(out, "audit", "attack")["ReiT"]
        assert reit_column["adaptive (worst case)"] < reit_column["Square"] - 10
        assert set(table(out, "audit_checks")["outcome"]) == {"passed"}
        assert len(table(out, "audit_controls")) == 7

    def test_ablations_and_backbones(self, out):
        assert set(table(out, "ablations")["changes"]) == {"nothing", "training", "inference"}
        grid = table(out, "backbones")
        assert len(grid) == 16
        assert (grid["clean"] > 20).all()
        assert (grid["PGD-10"] < grid["clean"]).all()

    def test_cost(self, out):
        assert (table(out, "cost")["measured"] > 0).sum() == 7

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
        assert "shipped" not in page
        for name in NOTEBOOKS:
            assert f'href="notebooks/{name}.html"' in page
            rendered = (out / "notebooks" / f"{name}.html").read_text("utf-8")
            assert not re.search(r'(src|href)="(https?:)?//', page + rendered)

    def test_a_failed_notebook_says_where_and_leaves_its_output(self, tmp_path):
        command = reit(
            "reproduce", "backbones", "--out", tmp_path, "--set", "backbones=vit_micro,x"
        )
        done = subprocess.run(command, capture_output=True, encoding="utf-8")
        cause, place = done.stderr.splitlines()[-2:]
        assert done.returncode == 1
        assert "Unknown backbone 'x'" in cause
        assert place.startswith("In backbones, code cell")
        assert "Unknown backbone" in (tmp_path / "notebooks" / "backbones.html").read_text("utf-8")
        assert not (tmp_path / "store").exists()

    def test_a_dry_run_estimates_and_keeps_nothing(self, tmp_path):
        command = reit("reproduce", "audit", "--dry-run", "--set", "epochs=100000", "seeds=0")
        assert re.search(r"Expected total: [\d,.]+ h", run(command, cwd=tmp_path).stdout)
        assert not list(tmp_path.iterdir())
