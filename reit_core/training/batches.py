"""Shuffled, augmented batches as a function of the seed and the step, so that any step resumes."""

import signal
import traceback
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from reit_core.training.inputs import ImageSet, collate
from reit_core.training.settings import TrainSettings
from reit_support import ranks
from reit_support.seeds import derive_seed, seeded


def augment(images: Tensor, padding: int, flip: bool, generator: torch.Generator) -> Tensor:
    """Each image's own crop from a zero border, and its own flip, in two gathers."""
    count, channels, height, width = images.shape
    options: dict[str, Any] = {"device": images.device, "generator": generator}
    top, left = torch.randint(2 * padding + 1, (2, count, 1, 1, 1), **options)
    rows = top + torch.arange(height, device=images.device)[:, None]
    columns = left + torch.arange(width, device=images.device)
    if flip:
        columns = torch.where(torch.rand(left.shape, **options) < 0.5, columns.flip(-1), columns)
    images = F.pad(images, [padding] * 4)
    images = images.gather(2, rows.expand(count, channels, height, width + 2 * padding))
    return images.gather(3, columns.expand(count, channels, height, width))


class _SeededItems(Dataset[tuple[Tensor, int]]):
    """Gives each item's random transforms a seed, whichever worker loads it."""

    def __init__(self, dataset: Any, crop: bool) -> None:
        self.dataset, self.crop = dataset, crop

    def __getitem__(self, request: tuple[int, int]) -> tuple[Tensor, int]:
        index, seed = request
        with seeded(seed, index):
            return self.dataset.random_crop(index) if self.crop else self.dataset[index]


class Batches:
    """This rank's share of every batch. An epoch leaves out its last, partial one."""

    def __init__(self, dataset: Any, settings: TrainSettings, seed: int, device: torch.device):
        self.dataset, self.settings, self.seed, self.device = dataset, settings, seed, device
        self.size = min(settings.batch_size, len(dataset))
        if self.size < ranks.world_size():
            raise ValueError(f"A batch of {self.size} cannot feed {ranks.world_size()} devices.")
        self.per_epoch = len(dataset) // self.size
        self.total = min(self.per_epoch * settings.epochs, settings.max_steps or 2**62)
        self.resident = None
        if isinstance(dataset, ImageSet) and isinstance(dataset.images, Tensor):
            self.resident = dataset.images.to(device), dataset.labels.to(device)

    def starting_at(self, first: int) -> Generator[tuple[Tensor, Tensor], None, None]:
        settings, padding = self.settings, self.settings.crop_padding
        batches: Any
        if self.resident is not None:
            images, labels = self.resident
            batches = ((images[rows] / 255, labels[rows]) for _, rows in self._rows(first))
        else:
            crop = isinstance(self.dataset, ImageSet) and padding > 0
            padding = 0 if crop else padding
            requests = (
                [(row, derive_seed(self.seed, step)) for row in rows.tolist()]
                for step, rows in self._rows(first)
            )
            batches = DataLoader(
                _SeededItems(self.dataset, crop),
                batch_sampler=requests,
                collate_fn=collate,
                num_workers=settings.workers,
                multiprocessing_context="spawn" if settings.workers else None,
                worker_init_fn=_leave_signals_to_the_trainer,
                pin_memory=self.device.type == "cuda",
                generator=torch.Generator(),
            )
        generator = torch.Generator(self.device)
        for step, batch in enumerate(_ending_workers(batches), first):
            x, y = (part.to(self.device, non_blocking=True) for part in batch)
            generator.manual_seed(derive_seed(self.seed, "augment", step, ranks.rank()))
            yield augment(x, padding, settings.flip, generator), y.long()

    def _rows(self, first: int) -> Iterator[tuple[int, Tensor]]:
        for step in range(first, self.total):
            epoch, position = divmod(step, self.per_epoch)
            if step == first or position == 0:
                generator = torch.Generator().manual_seed(derive_seed(self.seed, "order", epoch))
                order = torch.randperm(len(self.dataset), generator=generator)
                order = order if self.resident is None else order.to(self.device)
            batch = order[position * self.size :][: self.size]
            yield step, batch[ranks.rank() :: ranks.world_size()]


def _ending_workers(batches: Iterable[Any]) -> Iterator[Any]:
    """After an error, let go of the loader, which then ends its workers.

    The traceback would keep it alive, and at exit Python would wait for ever for workers that
    ignore its SIGTERM.
    """
    try:
        yield from batches
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def _leave_signals_to_the_trainer(_worker: int) -> None:
    # Ctrl-C and Slurm reach the workers too, and the trainer needs them until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
