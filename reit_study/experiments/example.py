"""A few images and models to draw pictures with. They are computed on the spot and never stored.

Records hold neither images nor weights, so a notebook that is drawn from records shows the digits.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from reit_core.runtime.devices import frozen
from reit_core.runtime.progress import without_notices
from reit_core.runtime.seeds import seeded
from reit_core.training.checkpoints import load_checkpoint
from reit_study.experiments.models import Trained, first_images
from reit_study.experiments.study import METHODS, Study
from reit_study.resources import DIGITS_CHECKPOINTS
from reit_study.settings.profiles import profile_settings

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
            about = study.describe()
        else:
            study = Study("example", profile_settings("quick", device="cpu"), None)
            opened = {
                label: load_checkpoint(DIGITS_CHECKPOINTS / f"{method}.safetensors")
                for method, label in METHODS.items()
            }
            with without_notices():  # announcing the digits would only confuse
                about = study.describe() | {"changed": ""}
            about["data"] += ", since records hold no images"
        test = study.data.test.head(IMAGES)
        images, labels = first_images(test, IMAGES).to(study.device), test.labels.to(study.device)
        together = nn.ModuleList(opened.values())
        stack.enter_context(frozen(together))
        stack.enter_context(seeded("example", model=together))
        yield Example(opened, images, labels, study.data.classes, study.settings.eps, about)
