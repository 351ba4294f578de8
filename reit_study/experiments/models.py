"""Load the data and build the models that a study's settings describe."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.defences import AAA, FeatureNoise, LogitNoise, PixelNoise, ResizeAndPad
from reit_core.method.entangle import (
    entangle,
    entangled_layers,
    seed_tokens,
    token_mode,
    token_settings,
)
from reit_core.training.checkpoints import load_checkpoint
from reit_study.data.datasets import Data, load_data
from reit_study.data.split import Split
from reit_study.experiments.methods import Method
from reit_study.experiments.requests import plain_values
from reit_study.experiments.store import checked_weights
from reit_study.resources import shipped_weights
from reit_study.settings.fields import Settings
from reit_support.backbones.classifier import build_classifier
from reit_support.seeds import seeded
from reit_support.settings import Natural, number, read_value, unknown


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
        splits=settings.splits,
        classes=settings.classes,
    )
    data.require_training()
    return replace(data, train=data.train.head(settings.train_images))


def initial_model(settings: Settings, data: Data, method: str | Method, seed: int) -> Any:
    """Every method of one seed starts from the same weights."""
    if isinstance(method, str):
        method = Method.named(method)
    seed = read_value("seed", seed, Natural)
    statistics: dict[str, Any] = {"data": data.statistics, "weights": "weights", "auto": None}
    with seeded("initial weights", seed):
        plain = build_classifier(
            settings.backbone,
            data.classes,
            image_size=settings.image_size,
            statistics=statistics[settings.statistics],
            weights=settings.weights,
            enlarge_to=settings.enlarge_to,
        )
    with seeded("method", seed):
        model = method.apply(
            plain,
            settings=lambda: settings,
            images=lambda: first_images(data.train, settings.calibration_images),
        )
    seed_tokens(model, seed)
    return model


def load_shipped(name: str, *, seed: int | None = None) -> Any:
    """A trained model that ships with the project, such as "cpu/reit" or "deit/vanilla".

    The name is that of its profile and its file. `seed` is for the tokens, as in `load_checkpoint`.
    """
    return load_checkpoint(shipped_weights(name), seed=seed)


def first_images(split: Split, count: int) -> Tensor:
    return torch.stack([split[row][0] for row in range(min(count, len(split)))])


def _noise_after_each_block(model: nn.Module, std: float) -> nn.Module:
    blocks = [module for module in model.modules() if hasattr(module, "attn")]
    return FeatureNoise(model, std, blocks)


# The published defences by name, so that a request can say which one goes round a model.
DEFENCES: dict[str, Callable[[nn.Module, float], nn.Module]] = {
    "pixel noise": PixelNoise,
    "feature noise": _noise_after_each_block,
    "resize and pad": ResizeAndPad,
    "logit noise": LogitNoise,
    "AAA": AAA,
}


def defended(model: nn.Module, name: str, strength: float) -> nn.Module:
    """The model inside the named defence, in eval mode."""
    if name not in DEFENCES:
        raise ValueError(unknown("defence", name, DEFENCES))
    return DEFENCES[name](model, strength).eval()


@dataclass(frozen=True)
class Trained:
    """A trained model of a study, as its record. The weights stay on disk until they are needed."""

    label: str
    record: dict[str, Any] = field(repr=False)
    path: Path | None  # None if the record came without its weights
    changes: dict[str, Any] = field(default_factory=dict)
    method: Method = field(default=Method.named("vanilla"), repr=False)
    # A checkpoint cannot describe a user's method, so this builds the model to load it into.
    rebuild: Callable[[], nn.Module] | None = field(default=None, repr=False)

    @property
    def history(self) -> list[dict[str, float]]:
        return self.record["result"]["history"]

    def __fingerprint__(self) -> Any:
        """What counts if a user's function reaches it."""
        own = None if self.method.built_in else self.method.change
        return self.record["result"]["weights"], self.changes, own

    def at_inference(self, **changes: Any) -> "Trained":
        """The same weights, run another way.

        Takes the arguments of `entangle`; `mode`, as in `token_mode`; `gains`, a factor on each
        layer's R; `input_noise`, a deviation in pixels; and `defence`, the name and strength of a
        published defence. Calls may be chained, and where two name the same argument, the later
        one holds.
        """
        tokens = self.record["request"]["tokens"] or {}
        if "calibration" in self.record["request"]:  # it has replaced these two
            tokens = {key: value for key, value in tokens.items() if key not in ("std", "bias")}
        given = {key: _typed(key, value) for key, value in plain_values(changes).items()}
        merged = self.changes | given
        return replace(self, changes={k: v for k, v in merged.items() if tokens.get(k) != v})

    @contextmanager
    def opened(self, device: torch.device, dtype: torch.dtype | None = None) -> Iterator[nn.Module]:
        model, changes = self._load().to(device=device, dtype=dtype), dict(self.changes)
        mode, gains, noise = (changes.pop(key, None) for key in ("mode", "gains", "input_noise"))
        defence = changes.pop("defence", None)
        if changes:
            entangle(model, **(token_settings(model) or {}) | changes)
        for layer, gain in zip(entangled_layers(model), gains or (), strict=gains is not None):
            layer.sampler.scale *= gain
        with ExitStack() as stack:
            if mode is not None:
                stack.enter_context(token_mode(model, mode))
            if defence is not None:
                model = defended(model, *defence)
            yield model if noise is None else PixelNoise(model, noise, torch.Generator(device))

    def _load(self) -> nn.Module:
        if self.path is None:
            raise ValueError(f"The record of {self.label} came without its weights.")
        weights = checked_weights(self.path, self.record)
        if self.method.built_in or self.rebuild is None:
            return copy.deepcopy(_loaded(self.path, self.record["result"]["weights"]))
        model = self.rebuild()
        model.load_state_dict(weights)
        return model.eval()


@lru_cache(maxsize=3)
def _loaded(path: Path, weights_digest: str) -> nn.Module:
    """Every attack opens its model for a probe, and a copy is far quicker than a new build."""
    return load_checkpoint(path)


def _typed(name: str, value: Any) -> Any:
    if name in ("seed", "steps") and isinstance(value, int | float | str):
        return read_value(name, value, Natural)
    return number(value) if isinstance(value, str) else value
