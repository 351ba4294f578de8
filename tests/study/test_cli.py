import json
import re
import sys

import pytest
import torch
from helpers import run, same_weights
from studies import photos

from reit_core import load_checkpoint
from reit_study.command import runner
from reit_study.settings.profiles import NOTEBOOKS

NOTEBOOK = """# %% tags=["parameters"]
profile = "quick"

# %%
import gc
import beside

with open(beside.NAME, "w") as file:
    print(gc.get_threshold()[0], data, out, *methods, sep="\\n", file=file)
"""


@pytest.mark.slow
def test_help_has_examples_and_does_not_wait_for_torch():
    done = run([sys.executable, "-X", "importtime", "-m", "reit_study", "--help"])
    assert "reit reproduce table_s1" in done.stdout
    assert "torch" not in done.stderr


@pytest.mark.slow
def test_train_then_evaluate(cli):
    command = (
        "train --method reit --set trainer=natural epochs=2 validation_images=8 eps=1/16 draws=2"
    )
    status, out, _ = cli(command)
    path = out.splitlines()[-1]
    assert status == 0
    assert "computed" in out
    assert load_checkpoint(path).classes == list("0123456789")
    assert "reused" in cli(command)[1]
    results = json.loads(cli(f"evaluate {path} --images 40 --seed 1.0 --json")[1])["results"]
    assert results["eot_pgd"]["eps"] == 1 / 16
    assert 0.15 < results["eot_pgd"]["accuracy"] < results["clean"]["accuracy"]
    assert "noise caused it" in cli(f"evaluate {path} --attack onepixel --images 1")[1]


def test_a_fresh_run_in_slices_always_gets_further_and_ends_as_an_unbroken_one(cli):
    command = "train --method reit --set max_steps=3 batch_size=8 validation_images=4"
    cli(f"{command} --out unbroken")
    cli(f"{command} --out sliced")
    slices = [cli(f"{command} --out sliced --fresh --time-limit 0s") for _ in range(4)]
    assert [status for status, _, _ in slices] == [75, 75, 75, 0]
    assert "at step 2 of 3" in slices[2][2]
    assert same_weights(
        *(load_checkpoint(f"{d}/model.safetensors") for d in ("unbroken", "sliced"))
    )
    assert "computed" in cli(f"{command} --out sliced --fresh")[1]


def test_any_timm_name_on_a_users_folder(cli, tmp_path):
    photos(tmp_path / "photos")
    settings = "backbone=test_vit image_size=16 max_steps=1 batch_size=4 validation_images=2"
    assert cli(f"train --method reit --data photos --out own --set {settings}")[0] == 0
    assert cli("evaluate own/model.safetensors --attack clean --data photos")[0] == 0
    assert "--data DIR" in cli("evaluate own/model.safetensors")[2]
    (tmp_path / "photos" / "1").rename(tmp_path / "photos" / "cat")
    assert "the data has cat" in cli("evaluate own/model.safetensors --data photos")[2]
    assert "No network is needed" in cli("fetch --profile cpu --data photos")[1]


@pytest.mark.slow
def test_a_notebook_runs_in_its_folder_and_typed_paths_mean_the_callers(cli, tmp_path):
    photos(tmp_path / "photos")
    (tmp_path / "idea.py").write_text("def idea(model): pass")
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "beside.py").write_text("NAME = 'seen.txt'")
    (tmp_path / "lab" / "mine.py").write_text(NOTEBOOK)
    typed = "--data photos --out 1.10 --set methods=idea.py:idea std=0.3"
    assert cli(f"reproduce lab/mine.py {typed}")[0] == 0
    threshold, *seen = (tmp_path / "lab" / "seen.txt").read_text().splitlines()
    assert seen == [str(tmp_path / name) for name in ("photos", "1.10", "idea.py:idea")]
    assert threshold == "100000"


@pytest.mark.slow
def test_a_notice_that_repeats_the_last_is_left_out(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        '# %% tags=["parameters"]\n'
        "from reit_support.progress import notice\n"
        'for word in ("waiting", "waiting", "working", "waiting", "waiting"): notice(word)'
    )
    _, _, printed = cli("reproduce mine.py")
    assert re.findall("waiting|working", printed) == ["waiting", "working", "waiting"]


@pytest.mark.parametrize(
    ("line", "notebooks"),
    [
        ("--profile deit", ["table_s1", "audit"]),
        ("--profile deit --fresh --set epochs=1", ["table_s1", "audit"]),
        ("--profile pretrained", ["table_s1", "pretrained"]),
        ("--profile cpu", list(NOTEBOOKS)),
        ("--profile paper", list(NOTEBOOKS)),
        ("ablations --profile deit", ["ablations"]),
    ],
)
def test_a_profile_that_ships_records_runs_only_their_notebooks(line, notebooks, cli, monkeypatch):
    asked = []
    monkeypatch.setattr(runner, "reproduce", lambda names, *_: asked.extend(names))
    assert cli(f"reproduce {line}")[0] == 0
    assert asked == notebooks


def test_a_dry_run_of_the_paper_falls_back_to_the_cpu(cli, monkeypatch):
    def execute(path, parameters, save):
        asked.update(parameters)
        raise ChildProcessError

    asked = {}
    monkeypatch.setattr(runner, "execute", execute)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "no GPU here" in cli("reproduce --profile paper --dry-run --set batch_size=4")[2]
    assert (asked["device"], asked["batch_size"], asked["eval_batch_size"]) == ("cpu", "4", 8)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("reproduce table_1", "Did you mean 'table_s1'"),
        ("reproduce --set epohcs=3", "Did you mean 'epochs'"),
        ("reproduce --set eps=8", "8/255"),
        ("reproduce --set epochs", "KEY=VALUE"),
        ("reproduce --data nowhere", "no data folder nowhere"),
        ("reproduce mine.ipynb", "no notebook mine.ipynb"),
        ("reproduce --jobs 0", "1 or more"),
        ("reproduce --time-limit 30", "with its unit"),
        ("reproduce --records .", "no records/"),
        ("reproduce --set records=.", "no records/"),
        ("train --method reit --set dry_run=true", "for notebooks"),
        ("reproduce --data . --out results", "inside the data folder"),
        ("train", "--method"),
        ("train --method riet", "Did you mean 'reit'"),
        ("train --method mine.py:idea", "There is no file"),
        ("train --method reit --set backbone=vit_mikro", "Unknown backbone"),
        ("train --method reit --set backbone=resnet18", "resnet18"),
        ("train --method reit --profile paper --set device=cpu dataset=imagenet", "--data DIR"),
        ("train --method reit --set weights=missing.pt", "no weights file"),
        ("evaluate missing.safetensors", "no checkpoint file"),
        ("evaluate missing.safetensors --attack sqaure", "Did you mean 'square'"),
        pytest.param(
            "train --method reit --profile paper",
            "No usable GPU",
            marks=pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU"),
        ),
    ],
)
def test_a_mistake_is_a_line_or_two(line, message, cli):
    status, _, error = cli(line)
    assert status != 0
    assert message in error
    assert len([line for line in error.splitlines() if not line.startswith("digits: ")]) <= 2
