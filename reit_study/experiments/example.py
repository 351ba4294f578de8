"""A few images and models to draw pictures with. They are computed on the spot and never stored.

Records hold neither images nor weights, so a notebook that is drawn from records shows the digits.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from reit_core.data.datasets import Data
from reit_core.runtime.devices import frozen
from reit_core.runtime.seeds import seeded
from reit_core.training.checkpoints import load_checkpoint
from reit_study.experiments.models import Trained, data_of, first_images
from reit_study.experiments.study import METHODS, Study
from reit_study.resources import DIGITS_CHECKPOINTS
from reit_study.settings.profiles import Settings, profile_settings

IMAGES = 64


@dataclass
class Example:
    models: dict[str, nn.Module]  # by label
    images: Tensor
    labels: Tensor
    classes: list[str]
    eps: float
    about: dict[str, str]  # for a caption


@contextmanager
def example(study: Study, models: Mapping[str, Trained]) -> Iterator[Example]:
    """The study's first test images, with its `models` (by label) opened and seeded."""
    with ExitStack() as stack:
        if all(model.path for model in models.values()):
            opened = {k: stack.enter_context(m.opened(study.device)) for k, m in models.items()}
            shown = _example(opened, study.data, study.settings, study.describe(), study.device)
        else:
            shown = _digits()
        together = nn.ModuleList(shown.models.values())
        stack.enter_context(frozen(together))
        stack.enter_context(seeded("example", model=together))
        yield shown


def _digits() -> Example:
    settings = profile_settings("quick")
    models = {
        label: load_checkpoint(DIGITS_CHECKPOINTS / f"{method}.safetensors")
        for method, label in METHODS.items()
    }
    about = Study("example", settings, None).describe() | {"changed": ""}
    about["data"] += ", since records hold no images"
    return _example(models, data_of(settings), settings, about, torch.device("cpu"))


def _example(
    models: dict[str, nn.Module],
    data: Data,
    settings: Settings,
    about: dict[str, str],
    device: torch.device,
) -> Example:
    images, labels = first_images(data.test, IMAGES), data.test.labels[:IMAGES]
    return Example(models, images.to(device), labels.to(device), data.classes, settings.eps, about)
