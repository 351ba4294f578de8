"""The interface of `load_data`'s splits, which lets the trainer keep images on the device."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset


class ImageSet(Dataset[tuple[Tensor, int]], ABC):
    """Pairs of a float image in [0, 1] and its label."""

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
