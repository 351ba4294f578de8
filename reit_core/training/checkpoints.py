"""A trained model in one safetensors file, with all that is needed to build it again."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from reit_core.method.backbones import Classifier
from reit_core.method.saved import restore_token_settings, token_settings
from reit_core.runtime.files import read_tensors, write_tensors


def save_checkpoint(
    model: nn.Module, path: str | os.PathLike[str], *, settings: dict[str, Any] | None = None
) -> Path:
    """Write the weights, the token settings and, for a `build_classifier` model, its shape.

    `settings` is kept with them; `reit evaluate` takes its defaults from there.
    """
    content = {
        "model": model.spec if isinstance(model, Classifier) else None,
        "tokens": token_settings(model),
        "settings": settings or {},
    }
    write_tensors(Path(path), "checkpoint", model.state_dict(), content)
    return Path(path)


def checkpoint_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `settings` that `save_checkpoint` was given."""
    return read_tensors(Path(path), "checkpoint")[1]["settings"]


def load_checkpoint(
    path: str | os.PathLike[str], *, model: nn.Module | None = None, seed: int | None = None
) -> Any:
    """The saved model, in eval mode, with `seed` for its tokens. Nothing is unpickled or fetched.

    A model that did not come from `build_classifier` is loaded into the `model` that you pass.
    """
    weights, content = read_tensors(Path(path), "checkpoint")
    if model is None:
        if content["model"] is None:
            raise ValueError(
                f"{path} holds a model of your own class: use load_checkpoint(path, model=...)."
            )
        with torch.random.fork_rng(devices=[]):
            model = Classifier(**content["model"])
    expected = {key: value.shape for key, value in model.state_dict().items()}
    found = {key: value.shape for key, value in weights.items()}
    if misfits := sorted({key for key, _ in expected.items() ^ found.items()}):
        raise ValueError(f"{path} does not fit the model: {misfits[0]} is missing or differs.")
    model.load_state_dict(weights)
    restore_token_settings(model, content["tokens"], seed)
    return model.eval()
