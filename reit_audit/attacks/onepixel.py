"""torchattacks' OnePixel, with all the images of a batch in step.

Each image has a population of its own, which evolves by torchattacks' rules: differential
evolution around the best member, without crossover. One generation of every population goes
through the model together, where torchattacks passes ten images at a time.
"""

from typing import Any

import numpy as np
import torch
import torchattacks
from numpy.typing import NDArray
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import call_quietly
from reit_audit.target import Target

# (images, members, genes), in [0, 1]. A member has a row, a column and a colour for each pixel.
# The best member of each population is its first.
Genes = NDArray[np.float64]


class OnePixel(torchattacks.OnePixel):
    """Untargeted, with torchattacks' arguments. It draws from NumPy's generator as that does."""

    @torch.no_grad()
    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        images, labels = images.detach().to(self.device), labels.to(self.device)
        genes = self.pixels * (2 + images.shape[1])
        members = max(5, max(self.popsize // genes, 1) * genes)
        population = np.random.rand(len(images), members, genes)
        energies = self._energies(images, labels, population)
        _swap_best_to_front(population, energies)

        rows = np.arange(len(images))  # of the images that are not yet broken
        for _ in range(self.steps):
            x, y = images[rows], labels[rows]
            trials = self._mutants(population[rows])
            population[rows], energies[rows] = _survivors(
                population[rows], energies[rows], trials, self._energies(x, y, trials)
            )
            # A pass of its own decides, so a random model's lucky miss ends the search.
            is_label = self._logits(x, population[rows, :1])[:, 0].argmax(1) == y
            rows = rows[is_label.cpu().numpy()]
            if len(rows) == 0:
                break
        return self._painted(images.clone(), *self._decoded(images, population[:, 0]))

    def _mutants(self, population: Genes) -> Genes:
        """The best member, moved by a random share of the difference between two others."""
        count, members, _ = population.shape
        share = 0.5 + 0.5 * np.random.rand(count, 1, 1)
        first, second = self._partners(count, members)
        rows = np.arange(count)[:, None]
        mutants = population[:, :1] + share * (population[rows, first] - population[rows, second])
        outside = (mutants < 0) | (mutants > 1)
        mutants[outside] = np.random.rand(outside.sum())
        return mutants

    def _partners(self, count: int, members: int) -> tuple[NDArray[np.int_], NDArray[np.int_]]:
        """For each member, two different members that are not itself."""
        first = np.random.randint(1, members, (count, members))
        second = np.random.randint(1, members - 1, (count, members))
        second += second >= first
        own = np.arange(members)
        return (own + first) % members, (own + second) % members

    def _energies(self, images: Tensor, labels: Tensor, population: Genes) -> NDArray[np.floating]:
        """What the search lowers: the label's probability."""
        chances = self._logits(images, population).softmax(2)
        return chances.take_along_dim(labels.view(-1, 1, 1), 2)[..., 0].cpu().numpy()

    def _logits(self, images: Tensor, population: Genes) -> Tensor:
        """(images, members, classes). Only `inf_batch` changed images exist at a time."""
        count, members, genes = population.shape
        owners = torch.arange(count * members, device=images.device) // members
        places, colours = self._decoded(images, population.reshape(-1, genes))
        logits = []
        for start in range(0, len(owners), self.inf_batch):
            part = slice(start, start + self.inf_batch)
            changed = self._painted(images[owners[part]], places[part], colours[part])
            logits.append(self.get_logits(changed))
        return torch.cat(logits).unflatten(0, (count, members))

    def _decoded(self, images: Tensor, members: Genes) -> tuple[Tensor, Tensor]:
        """Each member's places, (members, pixels, 2), and colours, (members, pixels, C)."""
        pixels = members.reshape(len(members), self.pixels, -1)
        size = np.array(images.shape[2:])
        places = np.minimum((pixels[..., :2] * size).astype(np.int64), size - 1)
        return (
            torch.from_numpy(places).to(images.device),
            torch.from_numpy(pixels[..., 2:]).to(images),
        )

    def _painted(self, images: Tensor, places: Tensor, colours: Tensor) -> Tensor:
        """Changes `images` in place. Where two pixels meet, the later one wins."""
        rows = torch.arange(len(images), device=images.device)
        for pixel in range(self.pixels):
            images[rows, :, places[:, pixel, 0], places[:, pixel, 1]] = colours[:, pixel]
        return images


def _swap_best_to_front(population: Genes, energies: NDArray[np.floating]) -> None:
    rows, best = np.arange(len(population)), energies.argmin(1)
    for values in (population, energies):
        values[rows, 0], values[rows, best] = values[rows, best], values[rows, 0]


def _survivors(
    population: Genes,
    energies: NDArray[np.floating],
    trials: Genes,
    trial_energies: NDArray[np.floating],
) -> tuple[Genes, NDArray[np.floating]]:
    """A trial replaces its member if it is better, and the best of all is copied to the front."""
    better = trial_energies < energies
    population = np.where(better[..., None], trials, population)
    energies = np.where(better, trial_energies, energies)
    rows, best = np.arange(len(population)), energies.argmin(1)
    population[:, 0], energies[:, 0] = population[rows, best], energies[rows, best]
    return population, energies


def onepixel(target: Target, x: Tensor, y: Tensor, ball: Ball, **arguments: Any) -> Tensor:
    return call_quietly(OnePixel(target, inf_batch=target.batch_size, **arguments), x, y)
