"""Writes the files beside it. Run it with the code of commit ba1cb4c importable."""

import runpy
import shutil
from contextlib import suppress
from pathlib import Path

import torch
from reit_core.runtime.files import write_json
from torch import nn

from reit_audit import evaluate
from reit_core import entangle, save_checkpoint, token_mode, train
from reit_study import Study, profile_settings

HERE = Path(__file__).parent
FIRST = runpy.run_path(str(HERE.parent / "release" / "make.py"))
EVALUATION = {"attacks": ["clean", "pgd"], "eps": 0.02, "draws": 2, "batch_size": 4}


def mean_logit(model, images):
    return model(images).mean().item()


def edited_model():
    model = entangle(FIRST["small_model"](), std=0.3)
    model.backbone.head = nn.Sequential(nn.Linear(12, 5), nn.GELU(), nn.Linear(5, 10))
    return model.eval()


if __name__ == "__main__":
    study = Study("finished", profile_settings("quick", **FIRST["SETTINGS"]), HERE / "study")
    model, data = study.train("vanilla"), study.data
    study.attack(model, "fgsm", 20)
    study.attack(model, "cw", 2, steps=2)
    study.measure(mean_logit, model)
    study.finish()
    with suppress(KeyboardInterrupt), FIRST["interrupted_after"](3):
        study.train("reit")

    stopped = FIRST["small_model"]()
    with suppress(KeyboardInterrupt), FIRST["interrupted_after"](5):
        train(stopped, data.train, data.validation, out=HERE / "run", **FIRST["RECIPE"])

    edited = edited_model()
    save_checkpoint(edited, HERE / "edited.safetensors")
    results = evaluate(edited, data.test.head(8), out=HERE / "chunks", **EVALUATION)
    with token_mode(edited, "off"), torch.no_grad():
        logits = edited(data.test.images[:2] / 255).tolist()
    correct = {name: result.correct for name, result in results.items()}
    write_json(HERE / "values.json", "record", {"logits": logits, "correct": correct})

    shutil.rmtree(HERE / "study" / "pages")
    for path in [*HERE.rglob(".lock"), *HERE.rglob("*.previous.*")]:
        path.unlink()
