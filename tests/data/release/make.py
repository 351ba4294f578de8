"""Writes the files beside it. Run it with the code of release 0.1.0 (commit ad4df92) importable."""

import shutil
import signal
from contextlib import suppress
from pathlib import Path

import torch
from reit_core.runtime.files import write_json
from reit_core.study.models import data_of, initial_model
from reit_core.study.profiles import profile_settings
from reit_core.study.study import Study
from torch.optim.optimizer import register_optimizer_step_post_hook

import reit_core

HERE = Path(__file__).parent
SETTINGS = {
    "backbone": "swin_micro",
    "optimizer": "sgd",
    "epochs": 2,
    "train_images": 128,
    "batch_size": 32,
    "validation_images": 8,
    "draws": 2,
}
RECIPE = {"trainer": "fgsm", "eps": 0.1, "epochs": 2, "batch_size": 32, "lr": 0.05, "flip": False}


def interrupted_after(steps):
    done = []

    def count(*_):
        done.append(True)
        if len(done) == steps:
            signal.raise_signal(signal.SIGINT)

    return register_optimizer_step_post_hook(count)


def small_model():
    torch.manual_seed(0)
    shape = {"embed_dim": 12, "depth": 1, "statistics": ([0.3], [0.38])}
    return reit_core.build_classifier("vit_micro", 10, image_size=8, **shape)


if __name__ == "__main__":
    settings = profile_settings("quick", **SETTINGS)
    data = data_of(settings)

    study = Study("finished", settings, HERE / "study")
    model = study.train("vanilla")
    study.attack(model, "fgsm", 20)
    study.finish()
    with suppress(KeyboardInterrupt), interrupted_after(5):
        study.train("reit")

    unbroken, stopped = small_model(), small_model()
    reit_core.train(unbroken, data.train, data.validation, **RECIPE)
    with suppress(KeyboardInterrupt), interrupted_after(5):
        reit_core.train(stopped, data.train, data.validation, out=HERE / "run", **RECIPE)
    reit_core.save_checkpoint(reit_core.entangle(unbroken, std=0.3), HERE / "model.safetensors")

    images = torch.stack([data.test[row][0] for row in range(2)])
    with reit_core.token_mode(unbroken, "off"):
        logits = unbroken(images).tolist()
    start = initial_model(settings, data, "reit", 0).state_dict()
    sums = {key: value.abs().sum().item() for key, value in start.items()}
    write_json(HERE / "values.json", "record", {"logits": logits, "starting weights": sums})

    shutil.rmtree(HERE / "study" / "pages")
    for path in [*HERE.rglob(".lock"), *HERE.rglob("*.previous.*")]:
        path.unlink()
