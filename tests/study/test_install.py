"""What a user gets from an install: the dependencies, and the notebooks."""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from reit_study import load_shipped, resources
from reit_study.command.cli import main
from reit_study.command.notebooks import copy_notebooks
from reit_study.install import pip_commands

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
REQUIRED = {canonicalize_name(r.name): r for r in map(Requirement, PROJECT["dependencies"])}


def test_only_torchattacks_goes_without_dependencies_and_jupyter_is_held():
    requirements = [*PROJECT["dependencies"], "mypy; extra == 'dev'"]
    installed = {"requests": "2.32.4", "jupyterlab": "4.4.0", "ipykernel": "6.17.1", "timm": "0.9"}
    first, second = pip_commands(requirements, installed)
    assert second == ["--no-deps", "torchattacks==3.5.1"]
    held = {"requests==2.32.4", "jupyterlab==4.4.0", "ipykernel==6.17.1"}
    assert set(first) == set(PROJECT["dependencies"]) - {"torchattacks==3.5.1"} | held


def test_the_installer_needs_no_dependency():
    subprocess.run([sys.executable, "-S", "-c", "import reit_study.install"], cwd=ROOT, check=True)


def test_colabs_kernel_is_new_enough():
    assert "6.17.1" in REQUIRED["ipykernel"].specifier
    assert "7.7.1" in REQUIRED["ipywidgets"].specifier


def test_the_lock_file_meets_every_requirement():
    lines = (ROOT / "requirements.lock").read_text(encoding="utf-8").splitlines()
    locked = [line.split(" ;")[0].split("==") for line in lines if "==" in line.split(" ;")[0]]
    met = {
        name for name, version in locked if name in REQUIRED and version in REQUIRED[name].specifier
    }
    assert met == set(REQUIRED)


def test_notebooks_are_copied_out_and_an_edited_one_is_kept(tmp_path, capsys):
    copy_notebooks(tmp_path)
    assert len(list(tmp_path.glob("tutorials/*.ipynb"))) >= 5
    edited = tmp_path / "paper" / "table_s1.ipynb"
    assert edited.read_bytes() == (ROOT / "notebooks/paper/table_s1.ipynb").read_bytes()
    edited.write_text("mine")
    copy_notebooks(tmp_path)
    assert edited.read_text() == "mine"
    assert "Kept your own version of table_s1.ipynb" in capsys.readouterr().out


def test_shipped_weights_load_by_name_or_say_where_they_are(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert load_shipped("quick/reit").classes == list("0123456789")
    assert main(["evaluate", "quick/vanilla", "--attack", "clean", "--images", "8"]) == 0
    assert "digits, 8 test images" in capsys.readouterr().out
    with pytest.raises(ValueError, match="Did you mean 'cpu/reit'"):
        load_shipped("cpu/riet")
    (tmp_path / "deit").mkdir()  # as a wheel has it
    shutil.copy(ROOT / "data/checkpoints/deit/SHA256SUMS", tmp_path / "deit")
    monkeypatch.setattr(resources, "SHIPPED_CHECKPOINTS", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"Clone the .* data/checkpoints/deit/reit\.s"):
        load_shipped("deit/reit")
