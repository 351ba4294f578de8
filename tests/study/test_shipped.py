"""The committed evidence: records, tables, notebooks, weights and README all say the same."""

import hashlib
import re
import sys
from contextlib import nullcontext
from dataclasses import replace

import nbformat
import numpy as np
import pandas as pd
import pytest
from claims import rewritten_pages
from helpers import outputs_of, run
from PIL import Image
from redraw import OPEN_ON_DEIT, figure_of, tables_of
from ship import model_name
from studies import photos, run_notebook, statuses_of

from reit_core import load_checkpoint
from reit_core.method.entangle import weights_of
from reit_study import open_study
from reit_study.experiments import opening
from reit_study.experiments.records import shipped
from reit_study.report.markup import summary_box
from reit_study.resources import (
    PAPER_NOTEBOOKS,
    SHIPPED_RESULTS,
    shipped_checkpoints,
)
from reit_study.settings.profiles import ALL_NOTEBOOKS, PROFILES
from reit_support import release
from reit_support.files import read_json
from reit_support.seeds import digest

ONLY_IN_THE_INDEX = ('<a href="figures/', '<p class="files">')


def papermill(name, *parameters):
    notebook = PAPER_NOTEBOOKS / f"{name}.ipynb"
    return [sys.executable, "-m", "papermill", notebook, "out.ipynb", *parameters]


def _thumbnail(path):
    """Too coarse to show how a machine draws its fonts, and fine enough for a moved point."""
    return np.asarray(Image.open(path).convert("L").reduce(16), int)


def assert_shipped(out, profile):
    tables = list(out.glob("tables/*.csv"))
    assert tables
    for path in tables:
        ours, theirs = pd.read_csv(path), pd.read_csv(tables_of(profile) / path.name)
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-7)
    for path in out.glob("figures/*.png"):
        ours, theirs = _thumbnail(path), _thumbnail(figure_of(profile, path.name))
        assert np.abs(ours - theirs).max() < 16, f"{path.name} is out of date: run `make redraw`"


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_run_all_redraws_what_is_committed(name, tmp_path):
    study = run_notebook(PAPER_NOTEBOOKS / f"{name}.py", out=str(tmp_path))["study"]
    redrawn = [block for block in study.report.blocks if not block.startswith(ONLY_IN_THE_INDEX)]
    committed = outputs_of(nbformat.read(PAPER_NOTEBOOKS / f"{name}.ipynb", 4))
    assert committed.pop(2) == summary_box(study.report.summary)
    committed.remove(summary_box({"Answer": study.report.summary["Answer"]}))
    assert "data" not in vars(study)
    assert {each.status for each in study.served.values()} == {"shipped"}
    assert not (tmp_path / "store").exists()
    for caption in (b for b in study.report.lead if not b.startswith(ONLY_IN_THE_INDEX)):
        assert committed.pop(2) == caption
    for ours, theirs in zip(redrawn, committed, strict=True):
        assert ours == theirs or "relative error" in ours  # live, so the last digit may differ
    assert_shipped(tmp_path, study.settings.profile)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPEN_ON_DEIT)
def test_the_small_models_tables_are_current_too(name, tmp_path):
    run_notebook(PAPER_NOTEBOOKS / f"{name}.py", profile="cpu", out=str(tmp_path))
    assert_shipped(tmp_path, "cpu")


@pytest.mark.slow
def test_the_command_plots_the_papers_model(tmp_path):
    command = ["reproduce", "--profile", "deit", "--keep", "all"]
    printed = run([sys.executable, "-m", "reit_study", *command], cwd=tmp_path)
    out = tmp_path / "runs" / "deit"
    page = (out / "index.html").read_text("utf-8")
    assert re.findall(r"Results: \d+ (\w+)\.", page) == ["shipped", "shipped"]
    assert not any(str(tmp_path) in path.read_text("utf-8") for path in out.rglob("*.html"))
    assert "digits" not in printed.stdout + printed.stderr
    assert not (out / "store").exists()
    assert_shipped(out, "deit")

    plain = tmp_path / "plain"  # as the README has it
    (plain / "notebooks").mkdir(parents=True)
    command = papermill(
        "table_s1", "-p", "profile", "deit", "-p", "out", plain, "-p", "keep", "all"
    )
    run([plain / "notebooks" / "table_s1.ipynb" if a == "out.ipynb" else a for a in command])
    ours, theirs = ({p.relative_to(f) for p in f.rglob("table_s1*")} for f in (plain, out))
    assert ours == theirs
    assert 'href="notebooks/table_s1.html"' in (plain / "index.html").read_text("utf-8")


@pytest.mark.slow
def test_any_other_parameter_computes_through_plain_papermill(tmp_path):
    parameters = ("-p", "profile", "quick", "-p", "epochs", "1", "-p", "out", "my run")
    run(papermill("derivation", *parameters), cwd=tmp_path)
    assert (tmp_path / "my run" / "tables" / "derivation.csv").exists()
    shown = "".join(outputs_of(nbformat.read(tmp_path / "out.ipynb", 4)))
    assert "2 computed" in shown
    assert "shipped" not in shown


@pytest.mark.parametrize(
    ("parameter", "message"), [("eps", "Cannot download"), ("esp", "Did you mean 'eps'")]
)
def test_a_changed_or_misspelt_parameter_is_not_served(parameter, message, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises((OSError, ValueError), match=message):
        run_notebook(PAPER_NOTEBOOKS / "table_s1.py", **{parameter: "4/255"})


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "is_shipped"),
    [
        ({"eps": "8/255", "seeds": "0", "recompute": True}, True),
        ({"device": "cuda", "micro_batch": 2, "compile": True, "workers": 1}, True),
        ({"fresh": True}, False),
        ({"dataset": "cifar100"}, False),
        ({"search_steps": 9}, False),
        ({"draws": 9}, False),
    ],
)
def test_shipped_records_answer_whatever_does_not_change_them(given, is_shipped, offline):
    study = open_study("table_s1", {"profile": "cpu"} | given)
    with nullcontext() if is_shipped else pytest.raises(OSError, match="Cannot download"):
        study.attack(study.train("reit"), "square", 1000)


def test_fewer_images_are_answered_from_the_shipped_outcomes(offline):
    study = open_study("table_s1", profile="deit")
    few, more = (study.attack(study.train("reit"), "eot_pgd", count) for count in (7, 1000))
    assert few.correct == more.correct[:7]
    assert not study.has_data


def test_in_jupyter_a_long_run_names_its_cost_and_waits_to_be_asked(offline, monkeypatch):
    monkeypatch.setattr(opening, "is_interactive", lambda: True)
    for profile, cost in (("cpu", r"about \d+ min on a CPU"), ("paper", "hours")):
        study = open_study("table_s1", profile=profile, epochs=3)
        study.require_methods()
        with pytest.raises(ValueError, match=rf"{cost}.*downloads cifar10.*recompute = True"):
            study.train("reit")
    with pytest.raises(OSError, match="Cannot download"):
        open_study("table_s1", profile="cpu", epochs=3, recompute=True).train("reit")
    assert open_study("table_s1", profile="quick", max_steps=1).train("reit").history


def test_a_new_attack_takes_the_shipped_weights_and_the_users_own_results_come_first(
    offline, tmp_path, monkeypatch
):
    own = open_study("mine", profile="cpu", data=photos(tmp_path / "photos"), out="run").data
    assert len(own.classes) == 2
    study = open_study("mine", profile="cpu", out="run")
    study.data = own  # in place of the download
    model = study.train("vanilla")
    assert model.path == shipped_checkpoints("cpu") / "vanilla.safetensors"
    study.attack(model, "fgsm", 2, eps=0.01)
    assert statuses_of(study) == ["shipped", "computed"]

    shortened = PROFILES["cpu"] | {"max_steps": 1}
    monkeypatch.setitem(PROFILES, "cpu", shortened)
    for fresh, status in ((True, "computed"), (False, "reused")):
        study = open_study("mine", profile="cpu", out="run", fresh=fresh)
        study.data = own
        study.train("vanilla")
        assert statuses_of(study) == [status]


def test_a_shipped_record_answers_for_no_other_weights_or_data(offline, tmp_path):
    study = open_study("mine", profile="cpu")
    model = study.train("vanilla")
    other = replace(model, record=model.record | {"result": {"weights": "another"}})
    with pytest.raises(OSError, match="Cannot download"):
        study.attack(other, "square", 1000)
    study = open_study("mine", profile="cpu", data=photos(tmp_path / "photos"))
    study.train("vanilla")
    assert statuses_of(study) == ["computed"]


def test_weights_that_do_not_ship_are_not_trained_unasked(offline):
    study = open_study("table_s1", {"profile": "pretrained"})
    model = study.train("reit_calibrated")
    assert model.record["request"]["recipe"]["backbone"] == "dinov2_s4"
    with pytest.raises(ValueError, match="--fresh"):
        study.attack(model, "fgsm", 1)


def test_after_an_edit_of_our_code_the_shipped_records_need_keep(monkeypatch):
    monkeypatch.setitem(release.RELEASED, "reit_core/method/layer.py", [])
    with pytest.raises(ValueError, match=r"your edits of reit_core/method/layer\.py"):
        open_study("mine", profile="cpu").train("reit")
    assert open_study("mine", profile="cpu", keep="training").train("reit").history


def test_the_readme_and_the_claims_follow_from_the_tables():
    for page, text in rewritten_pages().items():
        assert text == page.read_text("utf-8"), "run `make redraw`"


@pytest.mark.parametrize("profile", ["cpu", "deit"])
def test_the_shipped_weights_are_the_ones_that_were_attacked(profile):
    records, folder = shipped(profile), shipped_checkpoints(profile)
    trainings = [record for record in records.all if record["request"]["kind"] == "train"]
    settings = records.settings.portable()
    trained = {(model_name(r["request"], settings), r["result"]["weights"]) for r in trainings}
    paths = list(folder.glob("*.safetensors"))
    weights = {path.stem: digest(weights_of(load_checkpoint(path))) for path in paths}
    assert weights.keys() >= {"vanilla", "reit"}
    assert weights.items() <= trained
    attacked = {each for record in records.all for each in record["inputs"].get("the weights", ())}
    assert attacked <= {each for _, each in trained}
    sums = {f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in paths}
    assert sums == set((folder / "SHA256SUMS").read_text().splitlines())


def test_every_record_says_where_it_came_from():
    records = [read_json(path, "record") for path in SHIPPED_RESULTS.rglob("records/*.json")]
    assert records
    for record in records:
        assert all(record[key] for key in ("commit", "versions", "hardware", "seconds"))
        assert "dirty" not in record["commit"]
