"""The examples in docs/ that extend the package, as they stand there."""

import re

import pandas as pd
import pytest
import torch
from helpers import tensors_of
from studies import TINY, run_notebook, statuses_of, tiny_study

from reit_core import entangled_term, token_mode
from reit_core.method import architectures
from reit_core.method.entangle import entangled_layers
from reit_study.command.cli import main
from reit_study.resources import PAPER_NOTEBOOKS, ROOT


def blocks(page, heading):
    """The blocks of code under a heading."""
    text = (ROOT / "docs" / page).read_text("utf-8")
    section = text.partition(f"# {heading}\n")[2].partition("\n##")[0]
    return re.findall(r"```\w+\n(.*?)```", section, flags=re.DOTALL)


METHOD, TABLE_COMMAND = blocks("reproducing.md", "A method of your own")
NOTEBOOK, NOTEBOOK_COMMAND = blocks("reproducing.md", "A notebook of your own")
(ATTACK,) = blocks("auditing.md", "Your own attack")
(ARCHITECTURE,) = blocks("models.md", "Your own attention module")


@pytest.mark.slow
def test_a_method_gets_its_rows_and_a_notebook_of_its_own_audits_the_same_model(
    tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "idea.py").write_text(METHOD)
    (tmp_path / "mine.py").write_text(NOTEBOOK)
    methods = TABLE_COMMAND.split()[-1].removeprefix("methods=")
    table_s1 = run_notebook(
        PAPER_NOTEBOOKS / "table_s1.py", profile="quick", methods=methods, **TINY
    )
    with table_s1["models"]["last_block"][0].opened(torch.device("cpu")) as model:
        assert entangled_layers(model) == [model.backbone.blocks[-1].attn]
    for name, labels in (("accuracies", {"vanilla", "ReiT"}), ("gains", {"ReiT"})):
        rows = pd.read_csv(f"runs/quick/tables/table_s1_{name}.csv")
        assert rows["method"].value_counts().to_dict() == dict.fromkeys([*labels, "last_block"], 5)
        assert set(rows.dropna(subset="reported")["method"]) == labels

    tiny = [f"{key}={value}" for key, value in TINY.items()]
    assert not main([*NOTEBOOK_COMMAND.split()[1:], *tiny])
    assert "1 reused, 3 computed" in capfd.readouterr().err  # vanilla is shared
    assert list(pd.read_csv("runs/quick/tables/mine.csv")["method"]) == ["vanilla", "last block"]
    assert "under adaptive attacks" in (tmp_path / "runs/quick/index.html").read_text("utf-8")


def test_an_attack_lowers_the_accuracy_and_is_stored_under_its_code(trained, digits, tmp_path):
    def example(code, count=2):
        images, labels = tensors_of(digits.test.head(count))
        namespace = {"model": trained["vanilla"], "images": images, "labels": labels}
        exec(code, namespace)
        return namespace

    def status(code, **given):
        study.served.clear()
        study.attack(model, example(code)["corners"], 4, **given)
        return statuses_of(study)[0]

    study = tiny_study(tmp_path)
    model = study.train("vanilla")

    results = example(ATTACK, 60)["results"]
    assert results["corners"].accuracy < results["clean"].accuracy - 0.1
    assert [status(ATTACK), status(ATTACK), status(ATTACK, tries=2)] == [
        "computed",
        "reused",
        "computed",
    ]
    assert status(ATTACK.replace("images + eps", "images - eps")) == "computed"

    audit = study.audit(model, 4, ["adaptive", example(ATTACK)["corners"]])
    assert audit["adaptive"].accuracy <= audit["corners"].accuracy


def test_an_architecture_gets_the_papers_term(monkeypatch):
    monkeypatch.setattr(architectures, "ARCHITECTURES", dict(architectures.ARCHITECTURES))
    namespace = {"__name__": "mine"}
    exec(ARCHITECTURE, namespace)
    layer, x = namespace["model"][0].double(), torch.randn(2, 5, 12, dtype=torch.float64)
    with_token = layer(x)
    term = entangled_term(layer.to_qkv, 3, x, layer.draw.values)
    with token_mode(layer, "off"):
        assert torch.allclose(with_token - layer(x), term @ layer.to_out.weight.T, atol=1e-12)
    assert term.abs().max() > 0
