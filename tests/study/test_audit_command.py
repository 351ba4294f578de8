"""`reit audit` finds the user's models and images, and the notebook audits every method."""

import runpy
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from PIL import Image
from studies import TINY, run_notebook, statuses_of

from reit_core import save_checkpoint
from reit_study.command import audit as command
from reit_study.command.cli import main
from reit_study.resources import PAPER_NOTEBOOKS

MODELS = """
import torch
from beside import HALF

class Bright(torch.nn.Module):
    def forward(self, x):
        score = x.view(len(x), 36).mean(1) - HALF
        return torch.stack([-score, score], 1)

module = Bright()

def build(unused=0):
    return Bright()

def function(x):
    return module(x)
"""


class Reached(Exception):
    """The command has called `audit`, with these arguments."""


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MODELS)
    Path("beside.py").write_text("HALF = 0.5")
    for level in (10, 60, 120, 135, 200, 250):
        folder = Path("grey", "light" if level > 127 else "dark")
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (6, 6), level).save(folder / f"{level}.png")


@pytest.fixture
def arguments_of(monkeypatch):
    def stop(model, images, **options):
        raise Reached(options | {"model": model, "images": images})

    def run(line):
        monkeypatch.setattr(command, "audit", stop)
        with pytest.raises(Reached) as reached:
            main(["audit", *line.split()])
        return reached.value.args[0]

    return run


def test_a_users_model_and_folder_become_a_page(own_files, capsys):
    line = "audit mine.py:module --data grey --queries 1 --steps 2 --out o"
    assert main([*line.split(), "--time-limit", "0s"]) == 75
    assert main(line.split()) == 0
    table = pd.read_csv("o/audit.csv", index_col="attack")["defended"]
    assert table["clean"] == 100
    assert table["adaptive"] == pytest.approx(100 * 4 / 6)  # 120 and 135 are within 8 of 127.5
    assert "on 66.7% under the adaptive" in capsys.readouterr().out
    assert "Audit of mine.py:module, on grey" in Path("o/audit.html").read_text("utf-8")
    first = {path.name: path.read_bytes() for path in Path("o").glob("audit.*")}
    assert sorted(first) == ["audit.csv", "audit.html", "audit.pdf", "audit.tex"]
    assert main(line.split()) == 0
    assert not Path("o/earlier").exists()
    assert main([*line.split(), "--eps", "0.1", "--keep-images"]) == 0
    assert {path.name: path.read_bytes() for path in Path("o").glob("earlier/*/*")} == first
    assert Path("o/audit.npz").exists()


@pytest.mark.parametrize("name", ["Bright", "build", "function"])
def test_a_model_may_be_a_class_a_builder_or_a_function(own_files, arguments_of, name):
    given = arguments_of(
        f"mine.py:{name} --baseline mine.py:module --stand-in mine.py:build --data grey"
    )
    x = torch.rand(2, 1, 6, 6)
    assert given["model"](x).equal(given["baseline"](x))
    assert given["stand_in"](x).equal(given["model"](x))
    assert (len(given["images"]), given["validation"]) == (6, None)


def test_a_checkpoint_brings_its_data_and_noise_is_set_on_other_images(
    own_files, arguments_of, trained
):
    for name, model in trained.items():
        save_checkpoint(model, name, settings={"data_name": "digits", "eps": 0.125})
    given = arguments_of("reit --baseline vanilla --images 30")
    assert (given["eps"], len(given["images"]), len(given["validation"])) == (0.125, 30, 256)
    assert not set(given["images"].hashes) & set(given["validation"].hashes)


def test_a_wrapper_round_our_model_gets_the_files_as_they_are_if_it_takes_them(
    own_files, arguments_of
):
    Path("wrapped.py").write_text(
        "import reit_core\n"
        "net = reit_core.build_classifier('vit_micro', ['light', 'dark'], image_size=4)\n"
        "def cropping(x): return net(x[:, :, 1:5, 1:5])\n"
        "def plain(x): return net(x)\n"
    )
    for name, side in (("cropping", 6), ("plain", 4)):
        given = arguments_of(f"wrapped.py:{name} --data grey --splits test=.")
        for image, label in given["images"]:
            assert (image.shape, label) == ((3, side, side), image.mean() < 0.5)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("mine.py --data grey", "as in mine.py:model"),
        ("mine.py:modul --data grey", "Did you mean 'module'"),
        ("yours.py:module --data grey", "There is no file"),
        ("mine.py:module", "Give --data"),
        ("mine.py:module --data grey --image-size 8", "cannot take images of shape (1, 8, 8)"),
        ("mine.py:module --data grey --out grey/out", "inside the data folder"),
    ],
)
def test_mistakes_are_named(own_files, capsys, line, message):
    assert main(["audit", *line.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_the_short_notebook_audits_every_method_and_reuses_table_s1(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("idea.py").write_text("def untouched(model):\n    pass\n")
    given = TINY | {"methods": "vanilla,reit,idea.py:untouched", "query_audit_images": 3}
    given |= {"audit_in_ball": True, "clean_images": 9}
    found = run_notebook(PAPER_NOTEBOOKS / "audit.py", profile="quick", **given)
    study = found["study"]
    requests = [record["request"] for _, record, _ in study.served.values()]
    assert len(statuses_of(study)) == 3 * 7  # a training and six attacks for each method
    assert {(r["attack"], r["images"]) for r in requests if r["kind"] == "attack"} == {
        ("clean", 9),
        ("eot_pgd20", TINY["images"]),
        ("square", 3),  # one more than Table S1 has, to pair with the adaptive attack
        ("query_adaptive", 3),
        ("query_adaptive", TINY["audit_images"]),  # within ε
        ("adaptive", TINY["audit_images"]),
    }
    assert set(pd.read_csv("runs/quick/tables/audit_verdicts.csv")["attack"]) == {
        "stock Square",
        "adaptive black-box attack",
        "adaptive black-box attack with every query within ε",
        "adaptive white-box attack",
    }
    table = pd.read_csv("runs/quick/tables/audit.csv")
    assert table["untouched"].equals(table["vanilla"])
    assert (
        "untouched shows no statistically significant difference" in study.report.summary["Answer"]
    )


DETECTOR = """import os, torch, reit_study
net = reit_study.load_shipped("quick/vanilla")
def defended(x):  # a clean digit has a black border
    suspect = x[..., [0, -1]].mean((1, 2, 3)) > float(os.environ["THRESHOLD"])
    return torch.cat([net(x), 200 * suspect[:, None] - 100], 1)
"""


def test_fresh_sees_what_the_comparison_cannot_and_a_detector_may_abstain(cli, monkeypatch):
    def table(threshold, flags):
        monkeypatch.setenv("THRESHOLD", threshold)
        command = "audit mine.py:defended --data digits --images 8 --queries 1 --steps 1"
        assert cli(f"{command} --eps 1/4 --abstain -1 --attack fgsm {flags}")[0] == 0
        return pd.read_csv(Path(flags.split()[1], "audit.csv"), index_col="attack")

    Path("mine.py").write_text(DETECTOR)
    before = table("1", "--out old")
    after, truth = table("0.08", "--out old --fresh"), table("0.08", "--out new")
    assert after.equals(truth)
    assert after.loc["fgsm", "abstained"] > before.loc["fgsm", "abstained"] == 0


PICKLED = """import torch
class Small(torch.nn.Linear):
    def forward(self, x): return super().forward(x.flatten(1))
def model(): return torch.load("small.pt", weights_only=False)
if __name__ == "__main__": torch.save(Small(64, 10), "small.pt")
else: loaded = model()
"""


@pytest.mark.parametrize("name", ["model", "loaded"])
def test_a_model_that_its_script_has_pickled_is_found(name, cli):
    Path("mine.py").write_text(PICKLED)
    runpy.run_path("mine.py", run_name="__main__")
    command = f"audit mine.py:{name} --data digits --images 4 --queries 1 --steps 1"
    assert cli(command)[0] == 0
