"""Imports run one way: reit_study → reit_audit → reit_core → reit_support."""

import ast
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from pathlib import Path

import pytest
from helpers import run

PACKAGES = ["reit_support", "reit_core", "reit_audit", "reit_study"]
ROOT = Path(__file__).parents[2]
OUT_OF_REACH = "reit_audit reit_study torchattacks papermill pyarrow matplotlib seaborn pandas"
TRAIN_ALONE = f"""
import sys
sys.modules.update(dict.fromkeys({OUT_OF_REACH!r}.split()))
import torch, reit_core
model = reit_core.entangle(reit_core.build_classifier("vit_micro", 2, image_size=8))
data = torch.utils.data.TensorDataset(torch.rand(8, 3, 8, 8), torch.arange(8) % 2)
reit_core.calibrate(model, data.tensors[0])
run = reit_core.train(model, data, data, epochs=1, attack_steps=1, device="cpu", out="run")
reit_core.load_checkpoint(reit_core.save_checkpoint(model, "model.safetensors"))
print(len(run.history))
"""


@pytest.fixture(scope="module")
def imports():
    """Each pair of one of our modules and another that it imports, even inside a function."""
    names = {f: f.relative_to(ROOT).with_suffix("").parts for f in ROOT.glob("reit_*/**/*.py")}
    modules = {".".join(parts).removesuffix(".__init__"): file for file, parts in names.items()}
    pairs = set()
    for module, file in modules.items():
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                pairs |= {(module, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named = (f"{node.module}.{alias.name}" for alias in node.names)
                pairs |= {(module, name if name in modules else node.module) for name in named}
    return [(module.split("."), other.split(".")) for module, other in pairs if other in modules]


def test_no_package_imports_one_above_it(imports):
    assert {module[0] for module, _ in imports} == set(PACKAGES)
    assert not [(a, b) for a, b in imports if PACKAGES.index(a[0]) < PACKAGES.index(b[0])]


@pytest.mark.parametrize("depth", [2, 3], ids=["folders", "files"])
def test_imports_form_no_cycle(imports, depth):
    graph = TopologicalSorter()
    for module, other in imports:
        if module[:depth] != other[:depth]:
            graph.add(tuple(module[:depth]), tuple(other[:depth]))
    graph.prepare()  # raises CycleError


@pytest.mark.parametrize("package", PACKAGES[1:])
def test_every_name_that_a_package_offers_is_there(package):
    module = import_module(package)
    assert "OutOfTime" in dir(module)
    for name in module.__all__:
        getattr(module, name)


@pytest.mark.slow
def test_the_core_entangles_and_trains_by_itself(tmp_path):
    assert run([sys.executable, "-c", TRAIN_ALONE], cwd=tmp_path).stdout.strip() == "1"
