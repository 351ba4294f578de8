"""The committed evidence: records, tables, notebooks, weights and README all say the same."""

import hashlib
import re
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
from claims import rewritten_pages
from helpers import outputs_of, run
from PIL import Image
from redraw import OPEN_ON_DEIT, figure_of, tables_of
from ship import model_name
from studies import run_notebook

from reit_core import load_checkpoint
from reit_core.method.entangle import weights_of
from reit_study import open_study
from reit_study.experiments.shipped import ShippedStudy
from reit_study.report.markup import summary_box
from reit_study.resources import (
    PAPER_NOTEBOOKS,
    SHIPPED_RESULTS,
    shipped_checkpoints,
    shipped_results,
)
from reit_study.settings.profiles import ALL_NOTEBOOKS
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
    assert committed.pop(-2) == summary_box({"Answer": study.report.summary["Answer"]})
    assert "data" not in vars(study)
    assert "Plotted from the shipped records" in redrawn[0]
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
    command = ["reproduce", "table_s1", "audit", "--profile", "deit"]
    printed = run([sys.executable, "-m", "reit_study", *command], cwd=tmp_path)
    out = tmp_path / "runs" / "deit"
    page = (out / "index.html").read_text("utf-8")
    assert "Plotted from the shipped records" in page
    assert "digits" not in printed.stdout + printed.stderr
    assert not (out / "store").exists()
    assert_shipped(out, "deit")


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


@pytest.mark.parametrize(
    ("given", "shipped"),
    [
        ({}, True),
        ({"eps": "8/255", "seeds": "[0,1,2]", "recompute": "false"}, True),
        ({"recompute": True}, False),
        ({"fresh": True}, False),
        ({"seeds": 0}, False),
        ({"data": "anywhere"}, False),
        ({"search_steps": 9}, False),
    ],
)
def test_shipped_records_serve_only_their_own_settings(given, shipped):
    assert isinstance(open_study("table_s1", {"profile": "cpu"} | given), ShippedStudy) == shipped


def test_a_changed_setting_warns_of_the_download_and_the_long_run(capsys):
    open_study("table_s1", {"profile": "cpu", "epochs": 3})
    assert re.search(r"epochs changed.*downloads cifar10.*\d+ minutes", capsys.readouterr().err)
    open_study("table_s1", {"profile": "pretrained", "data": "mine"})
    assert "downloads facebook/dinov2-small, unless" in capsys.readouterr().err
    for asked_for_or_short in ({"profile": "cpu", "recompute": True}, {"profile": "quick"}):
        open_study("table_s1", asked_for_or_short | {"epochs": 3})
        assert not capsys.readouterr().err


def test_table_s1_is_shipped_for_the_pretrained_profile_too():
    study = open_study("table_s1", {"profile": "pretrained"})
    assert study.origin == "shipped"
    assert study.train("reit_calibrated").record["request"]["recipe"]["backbone"] == "dinov2_s4"


def test_an_edited_notebook_is_not_served_a_shipped_record():
    study = open_study("table_s1", {"profile": "cpu"})
    with pytest.raises(ValueError, match="recompute"):
        study.attack(study.train("reit"), "square", 1000, p_init=0.5)


def test_the_readme_and_the_claims_follow_from_the_tables():
    for page, text in rewritten_pages().items():
        assert text == page.read_text("utf-8"), "run `make redraw`"


@pytest.mark.parametrize(
    ("profile", "notebooks"),
    [("cpu", ["table_s1", "audit", "ablations"]), ("deit", ["table_s1", "audit"])],
)
def test_the_shipped_weights_are_the_ones_that_were_attacked(profile, notebooks):
    trained, folder = {}, shipped_checkpoints(profile)
    for notebook in notebooks:
        study = open_study(notebook, {"profile": profile})
        for record in study.records.values():
            if record["request"]["kind"] == "train":
                name = model_name(record["request"], study.index["settings"])
                trained[f"{name}.safetensors"] = record["result"]["weights"]
    for path in shipped_results(profile).glob("records/attack-*.json"):
        record = read_json(path, "record")
        if record["request"]["model"]["method"] == "reit_calibrated":  # which no notebook names
            weights = record["inputs"]["the weights"][0]
            assert trained.setdefault("reit_calibrated.safetensors", weights) == weights
    paths = list(folder.glob("*.safetensors"))
    shipped = {path.name: digest(weights_of(load_checkpoint(path))) for path in paths}
    assert shipped.keys() >= {"vanilla.safetensors", "reit.safetensors"}
    assert shipped.items() <= trained.items()
    sums = {f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}" for path in paths}
    assert sums == set((folder / "SHA256SUMS").read_text().splitlines())


def test_every_record_says_where_it_came_from():
    records = [read_json(path, "record") for path in SHIPPED_RESULTS.rglob("records/*.json")]
    assert records
    for record in records:
        assert all(record[key] for key in ("commit", "versions", "hardware", "seconds"))
        assert "dirty" not in record["commit"]
