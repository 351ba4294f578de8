"""Imports run one way: reit_study → reit_audit → reit_core."""

import ast
import sys
from pathlib import Path

import pytest
from helpers import run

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


def imports():
    """For each module, the modules of ours that it imports."""
    files = ROOT.glob("reit_*/**/*.py")
    modules = {".".join(f.relative_to(ROOT).with_suffix("").parts): f for f in files}
    found = {}
    for module, file in modules.items():
        named = set()
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                named |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                named |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
        found[module] = {name for name in named if name in modules or name in OUT_OF_REACH.split()}
    return found


@pytest.mark.parametrize(
    ("package", "above"),
    [("reit_core", ("reit_audit", "reit_study")), ("reit_audit", ("reit_study",))],
)
def test_no_package_imports_one_above_it(package, above):
    ours = {module: names for module, names in imports().items() if module.startswith(package)}
    assert len(ours) > 10
    assert not [(module, n) for module, names in ours.items() for n in names if n.startswith(above)]


@pytest.mark.slow
def test_the_core_entangles_and_trains_by_itself(tmp_path):
    assert run([sys.executable, "-c", TRAIN_ALONE], cwd=tmp_path).stdout.strip() == "1"
