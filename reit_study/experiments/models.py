"""From settings to the data and models that they name."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.data.datasets import Data, load_data
from reit_core.method.backbones import Classifier, build_classifier
from reit_core.method.layer import entangle
from reit_core.method.sampler import entangled_layers, token_mode
from reit_core.runtime.seeds import seeded
from reit_core.training.checkpoints import load_checkpoint, token_settings
from reit_study.settings.profiles import Settings


def data_of(settings: Settings) -> Data:
    if settings.data is None and settings.dataset in ("imagenette", "imagenet"):
        raise ValueError(
            f"{settings.dataset} is not downloaded for you. Give --data DIR with its train/ and "
            "val/ class folders."
        )
    data = load_data(
        settings.dataset if settings.data is None else Path(settings.data),
        image_size=settings.image_size,
        validation_images=settings.validation_images,
    )
    return replace(data, train=data.train.head(settings.train_images))


def initial_model(settings: Settings, data: Data, method: str, seed: int) -> Classifier:
    """Vanilla and ReiT of one seed start from the same weights."""
    with seeded("initial weights", seed):
        model = build_classifier(
            settings.backbone,
            data.classes,
            image_size=settings.image_size,
            statistics=data.statistics,
            weights=settings.weights,
        )
    return entangle(model, **settings.tokens()) if method == "reit" else model


class InputNoise(nn.Module):
    """A control: Gaussian noise on the pixels of a fixed model."""

    def __init__(self, model: nn.Module, std: float, device: torch.device) -> None:
        super().__init__()
        self.model, self.std, self.generator = model, std, torch.Generator(device)

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x + torch.empty_like(x).normal_(0, self.std, generator=self.generator))


@dataclass(frozen=True)
class Trained:
    """A trained model of a study, as its record. The weights stay on disk until they are needed."""

    label: str
    record: dict[str, Any] = field(repr=False)
    path: Path | None  # None when redrawing from shipped records
    changes: dict[str, Any] = field(default_factory=dict)

    @property
    def history(self) -> list[dict[str, float]]:
        return self.record["result"]["history"]

    def at_inference(self, **changes: Any) -> "Trained":
        """The same weights, run another way.

        Takes the arguments of `entangle`; `mode`, as in `token_mode`; `gains`, a factor on each
        layer's R; and `input_noise`, a deviation in pixels.
        """
        tokens = self.record["request"]["tokens"] or {}
        new = {key: value for key, value in changes.items() if tokens.get(key) != value}
        return replace(self, changes=self.changes | new)

    @contextmanager
    def opened(self, device: torch.device) -> Iterator[nn.Module]:
        assert self.path is not None
        model, changes = load_checkpoint(self.path).to(device), dict(self.changes)
        mode, gains, noise = (changes.pop(key, None) for key in ("mode", "gains", "input_noise"))
        if changes:
            entangle(model, **(token_settings(model) or {}) | changes)
        for layer, gain in zip(entangled_layers(model), gains or (), strict=gains is not None):
            layer.term_scale *= gain
        with ExitStack() as stack:
            if mode is not None:
                stack.enter_context(token_mode(model, mode))
            yield model if noise is None else InputNoise(model, noise, device)
