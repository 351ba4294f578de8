"""The user's model and data sets, checked before the first step."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    default_collate,
)

from reit_support.batches import check_pixels, images_and_labels
from reit_support.classifiers import classify
from reit_support.modes import frozen
from reit_support.progress import progress_bar
from reit_support.seeds import digest, seeded

ITEMS_AT_ONCE = 256


class ImageSet(Dataset[tuple[Tensor, int]], ABC):
    """Pairs of a float image in [0, 1] and its label, as the splits of `load_data` are."""

    images: Any  # a uint8 tensor (N, C, H, W) is kept on the training device
    labels: Tensor

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def random_crop(self, index: int) -> tuple[Tensor, int]:
        """An augmented item, for images that are read from their files one at a time."""

    @property
    @abstractmethod
    def digest(self) -> str:
        """A hash of every image and label."""


def require_module(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise ValueError(f"Training needs an nn.Module, not a {type(model).__name__}.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("The model has no weight that requires a gradient.")


def as_dataset(source: Any) -> Any:
    """The Dataset itself, or a DataLoader's if it has no sampler or collate_fn of its own."""
    dataset: Any = source.dataset if isinstance(source, DataLoader) else source
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
        raise ValueError(
            f"Training shuffles and resumes by index, which a {type(dataset).__name__} does not "
            "allow. Give a Dataset with __len__ and __getitem__."
        )
    if isinstance(source, DataLoader):
        sampler: Any = getattr(source.batch_sampler, "sampler", None)
        whole = type(sampler) in (RandomSampler, SequentialSampler) and len(sampler) == len(dataset)
        if not whole or source.collate_fn is not default_collate:
            raise ValueError(
                "Training makes its own batches, and would ignore this DataLoader's sampler or "
                "collate_fn. Give a Dataset that does their work, such as a Subset."
            )
    if len(dataset) == 0:
        raise ValueError("The data set is empty.")
    return dataset


def collate(items: list[Any]) -> tuple[Tensor, Tensor]:
    """Images and class numbers, on the host."""
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise ValueError(
                f"Each item of a data set must be a pair (image, label), not a "
                f"{type(item).__name__}. For tensors, use TensorDataset(images, labels)."
            )
        if not isinstance(item[0], Tensor):
            raise ValueError("Each image must be a float tensor (C, H, W), as ToTensor() gives.")
        if item[0].shape != items[0][0].shape:
            sizes = f"{tuple(items[0][0].shape)} and {tuple(item[0].shape)}"
            raise ValueError(f"The images differ in size, as {sizes} do. Resize them.")
    images, labels = images_and_labels(default_collate([tuple(item) for item in items]))
    check_pixels(images, "Images")
    return images, labels


def checked_sample(
    model: nn.Module, dataset: Any, device: torch.device
) -> tuple[tuple[Tensor, Tensor], int]:
    """A few images and labels, spread over the data set, and the model's number of classes."""
    with seeded("sample", model=model), frozen(model):
        rows = range(0, len(dataset), max(1, len(dataset) // 16))
        x, y = (part.to(device) for part in collate([dataset[row] for row in rows]))
        classes = classify(model, x[:2]).shape[1]
    labels = dataset.labels if isinstance(dataset, ImageSet) else y
    if not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(
            f"Labels must run from 0 to {classes - 1}: the model has {classes} logits."
        )
    return (x, y), classes


def contents(dataset: Any) -> str:
    """A digest of every image and label. A random transform counts by one seeded draw."""
    if isinstance(dataset, ImageSet):
        return dataset.digest
    parts = []
    with progress_bar("reading the data", len(dataset), "image") as bar, seeded("contents"):
        for start in range(0, len(dataset), ITEMS_AT_ONCE):
            rows = range(start, min(start + ITEMS_AT_ONCE, len(dataset)))
            parts.append(digest(collate([dataset[row] for row in rows])))
            bar.update(len(rows))
    return digest(parts)
