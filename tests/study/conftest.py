import signal
import warnings

import pytest

from reit_study.command.cli import main


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)
    before = signal.getsignal(signal.SIGTERM)

    def call(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capfd.readouterr()

    yield call
    signal.signal(signal.SIGTERM, before)
