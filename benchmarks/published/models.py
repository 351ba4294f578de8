"""Four published robust models, and two random defences that are built from them.

CONTRIBUTING.md names the source of each file.
"""

import gzip
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.transforms import Normalize

from reit_audit.defences import PixelNoise

MNIST_EPS, NOISE = 0.3, 0.1
CIFAR_MEAN, CIFAR_DEVIATION = (125.3, 123.0, 113.9), (63.0, 62.1, 66.7)


class Task(NamedTuple):
    model: nn.Module
    images: Tensor
    labels: Tensor
    eps: float = MNIST_EPS


class Ensemble(nn.Module):
    """Each image is answered by one member, which is chosen at random."""

    def __init__(self, *members: nn.Module) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, x: Tensor) -> Tensor:
        chosen, logits = torch.randint(len(self.members), (len(x),)), x.new_zeros(len(x), 10)
        for number, member in enumerate(self.members):
            logits[chosen == number] = member(x[chosen == number])
        return logits

    @torch.no_grad()
    def exact_accuracy(self, x: Tensor, y: Tensor) -> Tensor:
        """For each image, the share of the members that are right."""
        return torch.stack([member(x).argmax(1) == y for member in self.members]).double().mean(0)


def _loaded(file: Path, *layers: nn.Module) -> nn.Module:
    """The files name their layers in several ways, but all hold them in this order."""
    model = nn.Sequential(*layers)
    weights = torch.load(file, map_location="cpu", weights_only=True)
    model.load_state_dict(dict(zip(model.state_dict(), weights.values(), strict=True)))
    return model.eval().requires_grad_(False)


def _small(file: Path, channels: int = 1, side: int = 28) -> nn.Module:
    return _loaded(
        file,
        *(nn.Conv2d(channels, 16, 4, 2, 1), nn.ReLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * (side // 4) ** 2, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


def _mnist(folder: Path) -> tuple[Tensor, Tensor]:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((folder / name).read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    images = read("t10k-images-idx3-ubyte.gz", 16).view(-1, 1, 28, 28) / 255
    return images, read("t10k-labels-idx1-ubyte.gz", 8).long()


def _verified(folder: Path, data: str) -> tuple[Tensor, Tensor]:
    """The 200 images on which the model has a proof."""
    images, labels = (torch.tensor(np.load(folder / f"{data}_{part}_sdp.npy")) for part in "Xy")
    return images.permute(0, 3, 1, 2).float().contiguous(), labels.long()


def mnist_cnn_a(folder: Path) -> Task:
    return Task(_small(folder / "mnist_cnn_a_adv.model"), *_verified(folder, "mnist"))


def cifar_cnn_a(folder: Path) -> Task:
    normalise = Normalize(np.divide(CIFAR_MEAN, 255), np.divide(CIFAR_DEVIATION, 255))
    model = nn.Sequential(normalise, _small(folder / "cifar_cnn_a_adv.model", 3, 32)).eval()
    return Task(model, *_verified(folder, "cifar"), eps=2 / 255)


def wong(folder: Path) -> Task:
    return Task(_small(folder / "wong_fgsm_mnist.pth"), *_mnist(folder))


def trades(folder: Path) -> Task:
    model = _loaded(
        folder / "trades_mnist.pt",
        *(nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(1024, 200), nn.ReLU()),
        *(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)),
    )
    return Task(model.to(memory_format=torch.channels_last), *_mnist(folder))  # a third faster


def noise(folder: Path) -> Task:
    return Task(PixelNoise(wong(folder).model, NOISE).eval(), *_mnist(folder))


def ensemble(folder: Path) -> Task:
    members = (task(folder).model for task in (mnist_cnn_a, wong, trades))
    return Task(Ensemble(*members).eval(), *_mnist(folder))


TASKS: dict[str, Callable[[Path], Task]] = {
    task.__name__: task for task in (mnist_cnn_a, cifar_cnn_a, wong, trades, noise, ensemble)
}
