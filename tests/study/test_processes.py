"""Real processes: killed, stopped, run twice at once, and run as two ranks."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from zipfile import ZipFile

import pandas as pd
import pytest
import torch
from helpers import reit, run, same_weights
from studies import TINY, run_notebook, statuses_of
from two_ranks import ATTACKS, RECIPE, fixed_model

from reit_audit import evaluate
from reit_core import load_checkpoint, train
from reit_study.experiments.study import Study
from reit_study.resources import PAPER_NOTEBOOKS
from reit_study.settings.profiles import profile_settings
from reit_support.files import read_json, read_tensors

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals"),
]
CPU = {"device": "cpu"}
SAYS_WHEN_IT_TRAINS = """# %% tags=["parameters"]
from pathlib import Path
from torch.optim.optimizer import register_optimizer_step_post_hook
from reit_study import open_study

# %%
study = open_study("mine")
with register_optimizer_step_post_hook(lambda *_: Path("training").touch()):
    study.train("vanilla")
"""


def arguments(settings):
    return ["--set", *(f"{key}={value}" for key, value in (CPU | settings).items())]


def unbroken(method, out, settings):
    study = Study("test", profile_settings("quick", **CPU | settings), out)
    return load_checkpoint(study.train(method).path)


def start(command, **options):
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_kill_9_then_two_runs_at_once_end_on_the_unbroken_weights(tmp_path):
    recipe = {"epochs": 2, "train_images": 128, "batch_size": 4, "validation_images": 8}
    settings = recipe | {"save_seconds": 0}
    command = reit("train", "--method", "reit", "--out", tmp_path, *arguments(settings))
    first = start(command)
    wait_until(lambda: list(tmp_path.rglob("state.previous.safetensors")), first)
    first.kill()
    first.communicate()
    texts = [process.communicate(timeout=300)[0] for process in [start(command), start(command)]]
    assert sorted(("resumed" in text, "reused" in text) for text in texts) == [(0, 1), (1, 0)]
    expected = unbroken("reit", tmp_path / "other", recipe)
    assert same_weights(load_checkpoint(tmp_path / "model.safetensors"), expected)
    assert not list(tmp_path.rglob("*.partial"))


def test_sigterm_stops_the_notebooks_kernel_after_it_has_saved(tmp_path):
    settings = {"epochs": 1000, "save_seconds": 10_000}
    (tmp_path / "mine.py").write_text(SAYS_WHEN_IT_TRAINS)
    process = start(reit("reproduce", "mine.py", "--out", ".", *arguments(settings)), cwd=tmp_path)
    wait_until((tmp_path / "training").exists, process)
    process.send_signal(signal.SIGTERM)
    text, _ = process.communicate(timeout=120)  # the kernel shares the pipe, so it has ended too
    assert process.returncode == 130
    assert "Run the same command again" in text
    assert "Traceback" not in text
    assert read_tensors(next(tmp_path.rglob("state.safetensors")), "training state")[1]["step"] > 0
    assert "did not finish" in (tmp_path / "index.html").read_text("utf-8")


def test_a_time_limit_stops_a_notebook_inside_an_attack_and_it_goes_on(tmp_path):
    settings = TINY | {"methods": "vanilla", "images": 4, "eval_batch_size": 2}
    study = Study("test", profile_settings("quick", **settings), tmp_path)
    study.train("vanilla")
    command = reit("reproduce", "table_s1", "--out", tmp_path, *arguments(settings))
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    first = start([*command, "--time-limit", "0s"], env=offline)
    text, _ = first.communicate(timeout=300)
    assert first.returncode == 75
    assert "time limit" in text.splitlines()[-1]
    assert len(list(tmp_path.rglob("chunk-*.safetensors"))) == 1
    given = settings | {"profile": "quick", "out": tmp_path}
    study = run_notebook(PAPER_NOTEBOOKS / "table_s1.py", **given)["study"]
    assert statuses_of(study) == ["reused", "resumed", *["computed"] * 4]


def test_two_ranks_train_evaluate_and_hand_over_to_one(tmp_path, digits):
    run([*reit(ranks=2)[:-2], Path(__file__).parents[1] / "two_ranks.py", tmp_path])
    found = json.loads((tmp_path / "found.json").read_text())
    assert found["tokens"][0] != found["tokens"][1]
    assert found["weights"][0] == found["weights"][1]
    assert sorted(found["scored"][0] + found["scored"][1]) == list(range(25))

    alone, handed_over = fixed_model(), fixed_model()
    train(alone, digits.train, **RECIPE)
    assert train(handed_over, digits.train, out=tmp_path / "run", micro_batch=50, **RECIPE).resumed
    for ours, expected in zip(handed_over.parameters(), alone.parameters(), strict=True):
        assert torch.allclose(ours, expected, atol=1e-5)
    results = evaluate(
        load_checkpoint(tmp_path / "reit.safetensors"), digits.test.head(25), **ATTACKS
    )
    assert found["correct"] == results["eot_pgd"].correct


def test_notebooks_run_under_torchrun(tmp_path):
    settings = TINY | {"images": 6, "eval_batch_size": 4, "released_code_images": 2}
    settings |= {"square_budgets": "7,3,50"}
    notebooks = ("derivation", "table_s1")
    done = run(reit("reproduce", *notebooks, "--out", tmp_path, *arguments(settings), ranks=2))
    assert done.stdout.count("index.html") == 1
    records = [read_json(path, "record") for path in tmp_path.glob("results/records/*.json")]
    assert {record["processes"] for record in records} == {2}
    counts = {len(r["result"]["eot_pgd"]["correct"]) for r in records if "eot_pgd" in r["result"]}
    assert counts == {6}
    curve = pd.read_csv(tmp_path / "tables" / "table_s1_queries.csv")
    assert list(curve["queries"]) == [3, 7, TINY["queries"]]


def test_the_wheel_runs_outside_the_checkout(tmp_path):
    root, site = Path(__file__).parents[2], tmp_path / "site"
    run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=root)
    wheel = next(tmp_path.glob("*.whl"))
    of_deit = [name for name in ZipFile(wheel).namelist() if "checkpoints/deit" in name]
    assert [name.rpartition("/")[2] for name in of_deit] == ["SHA256SUMS"]
    run(
        [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel]
    )
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    code = "from reit_study.resources import ROOT; print(ROOT)"
    assert run([sys.executable, "-c", code], **options).stdout.startswith(str(site))
    settings = TINY | {"released_code_images": 2}
    run(reit("reproduce", "table_s1", "--out", "a {b} é", *arguments(settings)), **options)
    assert "79.69" in (tmp_path / "a {b} é" / "tables" / "table_s1.csv").read_text("utf-8")
