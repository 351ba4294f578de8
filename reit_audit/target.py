"""The model under attack, with what is known about it. It counts and checks every pass."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_audit.abstaining import Abstain, counted_as, with_abstention_last
from reit_audit.reit import Pass
from reit_audit.results import Doubt
from reit_support.classifiers import MASKED, answers, classify, without_softmax
from reit_support.devices import like_weights
from reit_support.gradients import Finding
from reit_support.modes import modes_of, restore_modes
from reit_support.seeds import keeping_states, seeded


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's lead over the best other. Negative is wrong. Draws may be stacked."""
    true = labels[:, None].expand(*logits.shape[:-1], 1)
    others = logits.scatter(-1, true, -torch.inf).amax(-1)
    return logits.gather(-1, true)[..., 0] - others


@dataclass
class Spent:
    """How many images went through the model, forward and backward."""

    forward: int = 0
    backward: int = 0


@dataclass(frozen=True)
class Findings:
    """What examination.py has found out about a model."""

    classes: int = 0  # without the abstention
    takes_one_image: bool = True
    reseeded: Sequence[Any] = ()  # the global generators that the model seeds itself
    gives_probabilities: bool = False
    random: bool = False
    has_mean_field: bool = True  # it has no noise, or only that of `entangle`
    shares_draws: bool = False  # between the images of one call
    # The rest are examined only for the attacks that depend on them.
    gradient: Finding | None = None
    members: Sequence[Any] = ()  # of a random ensemble
    reshaped_scores: bool = False  # they lead away from the decision boundary
    doubts: Sequence[Doubt] = ()  # about every result

    @property
    def has_gradient(self) -> bool:
        return self.gradient is None or self.gradient.word != "absent"

    @property
    def has_sound_gradient(self) -> bool:
        return self.gradient is None or self.gradient.word == "sound"


class Target(nn.Module):
    """Passes any number of images through the model, `batch_size` at a time.

    A `stand_in` gives the backward pass in the model's place (BPDA). If the model may `abstain`,
    that is the last of the target's outputs.
    """

    def __init__(
        self,
        model: nn.Module,
        batch_size: int,
        images: Tensor,
        *,
        stand_in: nn.Module | None = None,
        surrogates: Sequence["Target"] = (),
        abstain: Abstain = None,
    ) -> None:
        super().__init__()
        self.model, self.stand_in, self.abstain = model, stand_in, abstain
        self.found, self.modes = Findings(), modes_of(model)
        like = like_weights(model, images[:1])
        self.device, self.dtype = like.device, like.dtype
        if self.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"{self.dtype} would round the perturbations. Use model.float().")
        # torchattacks reads the device from the first parameter, and a model may have none.
        self.anchor = nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)
        self.batch_size, self.spent = batch_size, Spent()
        self.surrogates = nn.ModuleList(map(copy.copy, surrogates))
        for surrogate in self.surrogates:
            surrogate.spent = self.spent  # type: ignore[assignment]
        self.current_pass: Pass = self.exact_pass
        self.label: int | None = None  # for which an abstention counts, inside `groups`
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)

    def knowing(self, **findings: Any) -> Self:
        """The same target, with these findings."""
        twin = copy.copy(self)
        twin.found = replace(self.found, **findings)
        return twin

    @property
    def classes(self) -> int:
        return self.found.classes

    @property
    def random(self) -> bool:
        return self.found.random

    def exact_pass(self, x: Tensor) -> Tensor:
        return classify(self.model, x)

    def padded(self, x: Tensor) -> Tensor:
        """A lone image twice, for a model that fails on one, as after `squeeze()`."""
        return x if len(x) > 1 or self.found.takes_one_image else torch.cat([x, x])

    def groups(self, rows: Tensor, y: Tensor) -> Iterator[Tensor]:
        """The rows to attack at once. For a model that may abstain, those of one label at a time.

        While a group is in hand, an abstention counts as that label. So any attack on this target
        aims at an answer that is accepted and wrong, without knowing of abstentions.
        """
        if self.abstain is None:
            yield rows
            return
        before = self.label
        try:
            for self.label in y[rows].unique().tolist():
                yield rows[y[rows] == self.label]
        finally:
            self.label = before

    def train(self, mode: bool = True) -> Self:
        """Do nothing. torchattacks calls this after an attack, which would end eval mode."""
        return self

    def __getattr__(self, name: str) -> Any:
        """A user's attack gets this in place of the model, and may ask for the model's parts."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "model":
                raise
            return getattr(self.model, name)

    @contextmanager
    def through(self, current_pass: Pass | None) -> Iterator[None]:
        """Search through a faster pass than the model's own, or with None go back to its own."""
        before, self.current_pass = self.current_pass, current_pass or self.exact_pass
        try:
            yield
        finally:
            self.current_pass = before

    def forward(self, x: Tensor) -> Tensor:
        if x.requires_grad and not self.found.has_sound_gradient:
            x = x.clone()
            x.register_hook(torch.nan_to_num)
        pieces = x.to(self.dtype).split(self.batch_size)  # torchattacks' FAB casts to float32
        with keeping_states(self.found.reseeded):
            outputs = [self._one_batch(self.padded(piece))[: len(piece)] for piece in pieces]
        logits = (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(x)
        best = logits.detach().amax(1)  # some classes may be masked, but not all
        self.finite = self.finite & ((best > MASKED) & (best < torch.inf)).all()
        self.spent.forward += len(x)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _one_batch(self, x: Tensor) -> Tensor:
        if self.stand_in is None or not (x.requires_grad and torch.is_grad_enabled()):
            return self._as_attacked(self.current_pass(x))
        with torch.no_grad():
            logits = self._as_attacked(self.current_pass(x.detach()))
        smooth = classify(self.stand_in, x)
        if smooth.shape[1] == self.classes:  # it does not abstain
            smooth = F.pad(smooth, (0, logits.shape[1] - self.classes))
        elif (smooth := self._as_attacked(smooth)).shape != logits.shape:
            raise ValueError(
                f"The stand-in must give the model's {logits.shape[1]} logits, not "
                f"{smooth.shape[1]}. It stands in for the whole model."
            )
        return logits + (smooth - smooth.detach())

    def _as_attacked(self, outputs: Tensor) -> Tensor:
        outputs = with_abstention_last(outputs, self.abstain)
        return outputs if self.label is None else counted_as(self.label, outputs)

    def _count_backward(self, gradient: Tensor) -> None:
        self.spent.backward += len(gradient)

    def require_finite(self) -> None:
        if not self.finite:
            raise ValueError("The model returned non-finite logits (NaN or infinity).")

    def logits(self, x: Tensor) -> Tensor:
        """The model's outputs, with the softmax undone if it ends in one."""
        outputs = self(x)
        return without_softmax(outputs) if self.found.gives_probabilities else outputs

    def copies_per_call(self, count: int, draws: int) -> list[int]:
        """How many draws of `count` images each call takes.

        An entangled model draws noise for each row, so several draws can share a call. Another
        model may draw once for the whole batch, so it gets one call for each draw.
        """
        most = max(self.batch_size // count, 1) if self.found.has_mean_field else 1
        return [min(most, draws - done) for done in range(0, draws, most)]

    @torch.no_grad()
    def draw_logits(self, x: Tensor, draws: int) -> Tensor:
        """The logits of several passes, (draws, N, classes)."""
        calls = self.copies_per_call(len(x), draws)
        logits = [self.logits(x if copies == 1 else x.repeat(copies, 1, 1, 1)) for copies in calls]
        return torch.cat(logits).view(draws, len(x), -1)

    def score(self, x: Tensor, y: Tensor, draws: int) -> Tensor:
        """For each image, how many of `draws` exact passes are right and abstain, as (2, N)."""
        restore_modes(self.modes)  # a user's attack may have called eval() on a part
        counts = y.new_zeros(2, len(y))
        with self.through(None):
            for copies in self.copies_per_call(len(x), draws):
                given = answers(self.draw_logits(x, copies))
                counts += torch.stack([given == y, given == self.classes]).sum(1)
        self.require_finite()
        return counts

    def on_the_same_draws(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """Exact logits (candidates, draws, N, classes), so that luck favours no candidate."""
        seed, logits = int(torch.randint(2**62, (), device="cpu")), []
        for images in candidates:
            with seeded(seed, model=self.model), self.through(None):
                logits.append(self.draw_logits(images, draws if self.random else 1))
        return torch.stack(logits)


def worst_choice(logits: Tensor, y: Tensor) -> Tensor:
    """For each image, the candidate that is right least often. Ties go to the least margin."""
    correct, margins = (answers(logits) == y).sum(1), margin(logits, y).mean(1)
    return margins.masked_fill(correct > correct.amin(0), torch.inf).argmin(0)
