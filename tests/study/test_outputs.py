"""No command destroys a user's file or an earlier result, and the same command just works."""

import errno
import os
import shutil
import time
from pathlib import Path

import jupytext
import pytest

from reit_study.command import runner
from reit_study.command.notebooks import read_notebook
from reit_study.report.report import Report
from reit_support.outputs import LIST, Outputs

NOTEBOOK = """# %% tags=["parameters"]
eps = 0.125

# %%
from reit_study.report.report import Report

report = Report("mine", lambda: {"profile": "p", "data": "d"}, out)
report.table("radius", [{"eps": eps}], "The radius.")
report.finish("", [])
"""


def earlier(folder):
    return sorted(path.read_text() for path in Path(folder).glob("earlier/*/*"))


def test_only_an_unedited_file_of_the_same_request_is_replaced(tmp_path, capsys):
    outputs = Outputs(tmp_path)
    outputs.write("a.txt", "first", "request")
    outputs.write("a.txt", "again", "request")
    outputs.write("a.txt", "again")
    assert (earlier(tmp_path), capsys.readouterr().err) == ([], "")
    outputs.write("a.txt", "other", "another request")
    (kept,) = tmp_path.glob("earlier/*")
    assert str(kept) in capsys.readouterr().err
    (tmp_path / "a.txt").write_text("edited")
    outputs.write("a.txt", "last", "another request")
    assert earlier(tmp_path) == ["again", "edited"]
    assert (tmp_path / "a.txt").read_text() == "last"


@pytest.mark.parametrize(
    "make",
    [lambda path: path.write_text("mine"), Path.mkdir, lambda path: path.symlink_to("nowhere")],
)
def test_what_we_did_not_write_is_refused(make, tmp_path):
    make(tmp_path / "index.html")
    with pytest.raises(FileExistsError, match=r"index\.html is not on the list"):
        Outputs(tmp_path).write("index.html", "ours", "request")
    assert [path.name for path in tmp_path.iterdir()] == ["index.html"]


def test_a_tilde_means_home(tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert Outputs("~/work").write("a.txt", "a") == tmp_path / "work" / "a.txt"


def test_a_table_that_release_0_3_left_unlisted_is_kept_and_replaced(tmp_path):
    (tmp_path / LIST).write_text('["pages/cost.json", "0123456789abcdef", "any"]\n')
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "cost.csv").write_text("old")
    Outputs(tmp_path).write("tables/cost.csv", "new")
    assert [path.read_text() for path in tmp_path.glob("earlier/*/tables/*")] == ["old"]


def test_an_edited_table_is_kept_even_on_another_disk(tmp_path, monkeypatch):
    def across_disks(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    Outputs(tmp_path).write("a.csv", "1,2").write_text("1;2")
    monkeypatch.setattr(os, "rename", across_disks)
    assert Outputs(tmp_path).write("a.csv", "3,4").read_text() == "3,4"
    assert earlier(tmp_path) == ["1;2"]


@pytest.mark.parametrize(
    "name", ["index.html", "notebooks/cost.ipynb", "tables/table_s2_full.tex", "figures/cost.pdf"]
)
def test_reproduce_refuses_before_any_notebook_runs(name, cli, monkeypatch):
    monkeypatch.setattr(runner, "execute", lambda *_: pytest.fail("a notebook has begun"))
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text("mine")
    status, _, error = cli("reproduce table_s2 cost --out .")
    assert (status, Path(name).read_text()) == (1, "mine")
    assert f"{Path(name)} is not on the list" in error


def test_a_notebook_in_jupyter_is_refused_as_it_opens(tmp_path):
    (tmp_path / "tables").mkdir()
    (tmp_path / "tables" / "table_s1_gains.csv").write_text("mine")
    Report("audit", dict, tmp_path)
    with pytest.raises(FileExistsError, match="table_s1_gains"):
        Report("table_s1", dict, tmp_path)


@pytest.mark.slow
def test_reproduce_keeps_the_results_of_other_settings(cli):
    Path("mine.py").write_text(NOTEBOOK, "utf-8-sig")  # as a Windows editor saves it
    Path("notebooks").mkdir()
    Path("notebooks/unrelated.ipynb").write_text("{}")
    for _ in range(2):
        assert cli("reproduce mine.py --out .")[0] == 0
    assert not Path("earlier").exists()
    assert "unrelated" not in Path("index.html").read_text("utf-8")
    names = "index.html", "notebooks/mine.ipynb", "notebooks/mine.html", "tables/radius.csv"
    before = {name: Path(name).read_bytes() for name in names}
    status, _, printed = cli("reproduce mine.py --out . --set eps=0.25")
    (kept,) = Path("earlier").iterdir()
    assert (status, printed.count(kept.name)) == (0, 1)
    assert {name: (kept / name).read_bytes() for name in names} == before
    assert "0.25" in Path("tables/radius.csv").read_text()


def test_train_keeps_the_last_model_and_never_writes_over_a_users(cli):
    command = "train --method vanilla --set max_steps=1 batch_size=8 validation_images=4 --out o"
    model = Path("o/model.safetensors")
    cli(command)
    first = model.read_bytes()
    Path("o", LIST).unlink()
    assert cli(command)[0] == 0
    assert not Path("o/earlier").exists()
    assert "starts from" in cli(f"{command} --set weights={model}")[2]
    assert cli(f"{command} --set lr=0.5")[0] == 0
    assert [path.read_bytes() for path in Path("o").glob("earlier/*/*")] == [first]

    Path("mine").mkdir()
    shutil.copy(model, "mine")
    assert "not on the list" in cli(f"{command} --out mine")[2]
    assert [path.name for path in Path("mine").iterdir()] == [model.name]


@pytest.mark.parametrize(
    ("paired_by", "age", "runs"),
    [
        ("metadata", -60, "0.25"),
        ("config", -60, "0.25"),
        ("metadata", 60, "0.125"),
        ("", -60, "0.125"),
    ],
)
def test_a_paired_script_runs_if_it_is_the_newer(paired_by, age, runs, tmp_path):
    notebook, script = jupytext.reads(NOTEBOOK, "py:percent"), tmp_path / "mine.py"
    notebook.metadata.jupytext = {"formats": "ipynb,py:percent"} if paired_by == "metadata" else {}
    if paired_by == "config":
        (tmp_path / "jupytext.toml").write_text('formats = "ipynb,py:percent"')
    jupytext.write(notebook, tmp_path / "mine.ipynb")
    script.write_text(NOTEBOOK.replace("0.125", "0.25"))
    os.utime(script, (time.time() - age,) * 2)
    assert read_notebook(tmp_path / "mine.ipynb").cells[0].source == f"eps = {runs}"
