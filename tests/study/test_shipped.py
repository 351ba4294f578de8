"""The committed evidence: records, tables, notebooks, weights and README all say the same."""

import hashlib
import re
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
from claims import DEIT, README, rewritten_pages
from helpers import outputs_of, run
from PIL import Image
from redraw import DEIT_FIGURES
from ship import model_name
from studies import run_notebook

from reit_audit.results import Estimate
from reit_core import load_checkpoint
from reit_core.runtime.files import read_json
from reit_core.runtime.seeds import digest
from reit_study import open_study
from reit_study.experiments.shipped import ShippedStudy
from reit_study.report.markup import summary_box
from reit_study.report.tables import show
from reit_study.resources import (
    PAPER_NOTEBOOKS,
    SHIPPED_RESULTS,
    shipped_checkpoints,
    shipped_results,
)
from reit_study.settings.profiles import ALL_NOTEBOOKS

ONLY_IN_THE_INDEX = ("<img", '<p class="files">')
DRAWN_LIVE = ("table_s1_images", "audit_margins")  # another processor may take another path


def papermill(name, *parameters):
    notebook = PAPER_NOTEBOOKS / f"{name}.ipynb"
    return [sys.executable, "-m", "papermill", notebook, "out.ipynb", *parameters]


def _thumbnail(path):
    """Too coarse to show how a machine draws its fonts, and fine enough for a moved point."""
    return np.asarray(Image.open(path).convert("L").reduce(16), int)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_NOTEBOOKS)
def test_run_all_redraws_what_is_committed(name, tmp_path):
    study = run_notebook(PAPER_NOTEBOOKS / f"{name}.py", out=str(tmp_path))["study"]
    redrawn = [block for block in study.report.blocks if not block.startswith(ONLY_IN_THE_INDEX)]
    committed = outputs_of(nbformat.read(PAPER_NOTEBOOKS / f"{name}.ipynb", 4))
    assert committed.pop(2) == summary_box(study.report.summary)
    assert committed.pop(-2) == summary_box({"Answer": study.report.summary["Answer"]})
    assert "data" not in vars(study)
    assert "Redrawn from the shipped records" in redrawn[0]
    assert not (tmp_path / "store").exists()
    for caption in (b for b in study.report.lead if not b.startswith(ONLY_IN_THE_INDEX)):
        assert committed.pop(2) == caption
    for ours, theirs in zip(redrawn, committed, strict=True):
        assert ours == theirs or "relative error" in ours  # live, so the last digit may differ
    for path in tmp_path.glob("tables/*.csv"):
        ours, theirs = pd.read_csv(path), pd.read_csv(SHIPPED_RESULTS / "tables" / path.name)
        pd.testing.assert_frame_equal(ours, theirs, atol=1e-7)
    for path in (p for p in tmp_path.glob("figures/*.png") if p.stem not in DRAWN_LIVE):
        ours, theirs = (_thumbnail(p) for p in (path, README.parent / "figures" / path.name))
        assert np.abs(ours - theirs).max() < 16, f"{path.name} is out of date: run `make redraw`"


@pytest.mark.slow
def test_the_command_draws_the_papers_model_as_the_docs_give_it(tmp_path):
    command = ["reproduce", "table_s1", "audit", "--profile", "deit"]
    printed = run([sys.executable, "-m", "reit_study", *command], cwd=tmp_path)
    out, docs = tmp_path / "runs" / "deit", DEIT.read_text("utf-8")
    page = (out / "index.html").read_text("utf-8")
    assert "Redrawn from the shipped records" in page
    assert "on CIFAR-10 for 2 epochs" in page
    assert "digits" not in printed.stdout + printed.stderr  # they only stand in for the pictures
    assert not (out / "store").exists()
    for name in ("table_s1_gains", "table_s1_released_gains"):
        for row in pd.read_csv(out / "tables" / f"{name}.csv").itertuples():
            assert show(Estimate(row.measured, row.measured_low, row.measured_high), "+.1f") in docs
    for row in pd.read_csv(out / "tables" / "audit_verdicts.csv").itertuples():
        assert show(Estimate(row.gain, row.gain_low, row.gain_high), "+.1f") in docs
    for path in out.glob("tables/*.csv"):
        shipped = pd.read_csv(shipped_results("deit") / "tables" / path.name)
        pd.testing.assert_frame_equal(pd.read_csv(path), shipped, atol=1e-7)
    for name in DEIT_FIGURES:
        paths = out / "figures" / name, README.parent / "figures" / f"deit_{name}"
        ours, theirs = map(_thumbnail, paths)
        assert np.abs(ours - theirs).max() < 16, f"deit_{name} is out of date: run `make redraw`"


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
    shipped = {path.name: digest(load_checkpoint(path).state_dict()) for path in paths}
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
