"""What `reit check` says, with stand-ins for the compiler."""

import re

import pytest
import torch

from reit_study.command import check as command


@pytest.fixture
def rehearsal_only(monkeypatch):
    for name in ("_agreement", "_resume", "_attacks"):
        monkeypatch.setattr(command, name, lambda *_: command.Outcome(command.OK, "left out"))


@pytest.mark.slow
def test_on_a_cpu_it_passes_and_says_that_no_gpu_was_checked(monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    assert command.check("cpu")
    lines = capsys.readouterr().out.splitlines()
    assert "No GPU was checked" in lines[1]
    assert "No GPU was checked" in lines[-1]
    assert lines[-2] == "9 passed, 0 fell back, 0 failed."
    minutes = [line.split()[-2].replace(",", "") for line in lines if line.endswith(" min")]
    *stages, total = map(float, minutes)
    assert len(stages) == 6
    assert total == pytest.approx(sum(stages), abs=0.5)


def test_a_failed_compile_is_never_called_ok(monkeypatch, rehearsal_only, capsys):
    def no_toolchain(*_):
        raise OSError("no C++ compiler")

    monkeypatch.setattr(torch, "compile", lambda *_, **__: no_toolchain)
    assert command.check("cpu")
    report = capsys.readouterr().out
    assert len(re.findall(r"^FELL BACK .*eager.*no C\+\+ compiler", report, re.MULTILINE)) == 3
    assert "compiled" not in report


def test_a_failure_fails_the_command_and_gives_no_estimate(monkeypatch, rehearsal_only, capsys):
    for name in ("_step", "_attack_gradient", "_attack_query"):
        monkeypatch.setattr(command, name, lambda _: command.Outcome(command.OK, "left out"))
    monkeypatch.setattr(command.Rehearsal, "step_from_start", lambda _: torch.rand(3))
    assert not command.check("cpu")
    report = capsys.readouterr().out
    assert "FAILED    the same step twice" in report
    assert "Table S1" not in report


@pytest.mark.cuda
def test_on_a_gpu_nothing_falls_back(capsys):
    assert command.check("cuda")
    assert "0 fell back" in capsys.readouterr().out
