"""A few images and models for a picture. They are computed on the spot and never stored."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from reit_study.experiments.models import Trained, first_images
from reit_study.experiments.study import Study
from reit_support.modes import frozen
from reit_support.seeds import seeded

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
        opened = {k: stack.enter_context(m.opened(study.device)) for k, m in models.items()}
        test = study.data.test.head(IMAGES)
        images, labels = first_images(test, IMAGES).to(study.device), test.labels.to(study.device)
        together = nn.ModuleList(opened.values())
        stack.enter_context(frozen(together))
        stack.enter_context(seeded("example", model=together))
        yield Example(
            opened, images, labels, study.data.classes, study.settings.eps, study.describe()
        )
