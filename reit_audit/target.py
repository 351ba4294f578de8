"""The model under attack. Find out what kind of model it is, and count and check every pass."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from reit_audit.reit import Pass, is_entangled, mean_field_of, without_tokens
from reit_support.classifiers import MASKED, classify
from reit_support.devices import device_of, require_supported
from reit_support.modes import frozen, modes_of, restore_modes
from reit_support.seeds import global_generators, keeping_states, reseeded_by, seeded

PROBE_PASSES = 16  # many, since a model may flip one coin for a whole batch
CALLS, COPIES = 16, 64  # of one image, in `shares_draws`
CHANCE = 2.5  # with independent draws its ratio is about 1, and above this under once in 500 times


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The true class's lead over the best other. Negative is wrong. Draws may be stacked."""
    true = labels[:, None].expand(*logits.shape[:-1], 1)
    others = logits.scatter(-1, true, -torch.inf).amax(-1)
    return logits.gather(-1, true)[..., 0] - others


def like_weights(model: nn.Module, images: Tensor) -> Tensor:
    """The images on the model's device and in its precision, if it has weights."""
    floats = (t for t in (*model.parameters(), *model.buffers()) if t.is_floating_point())
    device = device_of(model, images.device)
    require_supported(device)
    return images.to(device, next(floats, images).dtype)


@dataclass
class Spent:
    """How many images went through the model, forward and backward."""

    forward: int = 0
    backward: int = 0


class Target(nn.Module):
    """Passes any number of images through the model, `batch_size` at a time.

    A `stand_in` gives the backward pass in the model's place (BPDA).
    """

    def __init__(
        self,
        model: nn.Module,
        batch_size: int,
        probe: Tensor,
        *,
        stand_in: nn.Module | None = None,
        surrogates: Sequence["Target"] = (),
    ) -> None:
        super().__init__()
        self.model, self.stand_in = model, stand_in
        self.surrogates = nn.ModuleList(surrogates)
        self.modes = modes_of(model)
        probe = like_weights(model, probe)
        self.device, self.dtype = probe.device, probe.dtype
        if self.dtype not in (torch.float32, torch.float64):
            raise ValueError(f"{self.dtype} would round the perturbations. Use model.float().")
        # torchattacks reads the device from the first parameter, and a model may have none.
        self.anchor = nn.Parameter(torch.zeros((), device=self.device), requires_grad=False)
        self.batch_size, self.spent = batch_size, Spent()
        self.exact_pass: Pass = partial(classify, model)
        self.current_pass: Pass = self.exact_pass
        self.mends_gradients = False
        self.ensemble_members: list[Any] = []  # if `evaluate` finds it to be a random ensemble
        self.finite = torch.ones((), dtype=torch.bool, device=self.device)

        self.takes_one_image = self._takes(probe[:1])
        # A model that reseeds a global generator would make an attack's own draws repeat.
        one_pass = partial(self._bare_pass, self.padded(probe[: min(2, batch_size)]))
        self.reseeded = reseeded_by(one_pass, global_generators(self.device), self)
        answers = self._answers(probe, 1)
        self.require_finite()
        self.classes = answers.shape[2]
        self.gives_probabilities = _are_probabilities(answers)
        self.random, self.has_mean_field = False, True
        self.look_for_noise(probe, PROBE_PASSES)

    @torch.no_grad()
    def _bare_pass(self, x: Tensor) -> None:
        self.exact_pass(x)
        if self.stand_in is not None:
            with suppress(RuntimeError):  # `evaluate` explains a stand-in's failure
                self.stand_in(x.clone())

    def _takes(self, x: Tensor) -> bool:
        try:
            with seeded("probe", model=self.model), torch.no_grad():
                self.exact_pass(x)
        except Exception:  # a fault that has another cause is raised again by the next pass
            return False
        return True

    def padded(self, x: Tensor) -> Tensor:
        """A lone image twice, for a model that fails on one, as after `squeeze()`."""
        return x if len(x) > 1 or self.takes_one_image else torch.cat([x, x])

    def look_for_noise(self, x: Tensor, passes: int) -> None:
        """Set `random`, and `has_mean_field`, which holds if `entangle` is the only noise."""
        self.random = self.random or self._varies(x, passes)
        if self.random and self.has_mean_field:
            with without_tokens(self.model):
                self.has_mean_field = is_entangled(self.model) and not self._varies(x, passes)

    @contextmanager
    def fixed_if_possible(self) -> Iterator[None]:
        """Be the mean field, if there is one. A fixed model is several times quicker to examine."""
        with ExitStack() as stack:
            if self.random and self.has_mean_field:
                stack.enter_context(mean_field_of(self.model)())
                stack.callback(setattr, self, "random", True)
                self.random = False
            yield

    def _varies(self, x: Tensor, passes: int) -> bool:
        answers = self._answers(x, passes)
        self.require_finite()
        return not (answers == answers[0]).all()

    @torch.no_grad()
    def _answers(self, x: Tensor, passes: int) -> Tensor:
        with seeded("probe", model=self.model):
            return torch.stack([self(x) for _ in range(passes)])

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
        if self.mends_gradients and x.requires_grad:
            x = x.clone()
            x.register_hook(torch.nan_to_num)
        pieces = x.to(self.dtype).split(self.batch_size)  # torchattacks' FAB casts to float32
        with keeping_states(self.reseeded):
            answers = [self._one_batch(self.padded(piece))[: len(piece)] for piece in pieces]
        logits = (answers[0] if len(answers) == 1 else torch.cat(answers)).to(x)
        best = logits.detach().amax(1)  # some classes may be masked, but not all
        self.finite = self.finite & ((best > MASKED) & (best < torch.inf)).all()
        self.spent.forward += len(x)
        if logits.requires_grad:
            logits.register_hook(self._count_backward)
        return logits

    def _one_batch(self, x: Tensor) -> Tensor:
        if self.stand_in is None or not (x.requires_grad and torch.is_grad_enabled()):
            return self.current_pass(x)
        with torch.no_grad():
            logits = self.current_pass(x.detach())
        smooth = classify(self.stand_in, x)
        if smooth.shape != logits.shape:
            raise ValueError(
                f"The stand-in must give the model's {logits.shape[1]} logits, not "
                f"{smooth.shape[1]}. It stands in for the whole model."
            )
        return logits + (smooth - smooth.detach())

    def _count_backward(self, gradient: Tensor) -> None:
        self.spent.backward += len(gradient)

    def require_finite(self) -> None:
        if not self.finite:
            raise ValueError("The model returned non-finite logits (NaN or infinity).")

    def logits(self, x: Tensor) -> Tensor:
        """The model's outputs, with the softmax undone if it ends in one."""
        outputs = self(x)
        if self.gives_probabilities:
            return outputs.clamp(min=torch.finfo(outputs.dtype).tiny).log()
        return outputs

    def copies_per_call(self, count: int, draws: int) -> list[int]:
        """How many draws of `count` images each call takes.

        An entangled model draws noise for each row, so several draws can share a call. Another
        model may draw once for the whole batch, so it gets one call for each draw.
        """
        most = max(self.batch_size // count, 1) if self.has_mean_field else 1
        return [min(most, draws - done) for done in range(0, draws, most)]

    @torch.no_grad()
    def draw_logits(self, x: Tensor, draws: int) -> Tensor:
        """The logits of several passes, (draws, N, classes)."""
        calls = self.copies_per_call(len(x), draws)
        logits = [self.logits(x if copies == 1 else x.repeat(copies, 1, 1, 1)) for copies in calls]
        return torch.cat(logits).view(draws, len(x), -1)

    def score(self, x: Tensor, y: Tensor, draws: int) -> Tensor:
        """For each image, how many of `draws` exact passes are right."""
        restore_modes(self.modes)  # a user's attack may have called eval() on a part
        correct = torch.zeros_like(y)
        with self.through(None):
            for copies in self.copies_per_call(len(x), draws):
                correct += (self.draw_logits(x, copies).argmax(2) == y).sum(0)
        self.require_finite()
        return correct

    def on_the_same_draws(self, candidates: Sequence[Tensor], draws: int) -> Tensor:
        """Exact logits (candidates, draws, N, classes), so that luck favours no candidate."""
        seed, logits = int(torch.randint(2**62, (), device="cpu")), []
        for images in candidates:
            with seeded(seed, model=self.model), self.through(None):
                logits.append(self.draw_logits(images, draws if self.random else 1))
        return torch.stack(logits)


@torch.no_grad()
def seeded_outputs(model: nn.Module, x: Tensor, batch_size: int) -> Tensor:
    """A model's outputs on the CPU, always under the same seed. The model is left as it was."""
    with frozen(model):
        target = Target(model, batch_size, x[:2])
        with seeded("outputs", model=model):
            return target(x.to(target.device, target.dtype)).cpu()


def worst_choice(logits: Tensor, y: Tensor) -> Tensor:
    """For each image, the candidate that is right least often. Ties go to the least margin."""
    correct, margins = (logits.argmax(3) == y).sum(1), margin(logits, y).mean(1)
    return margins.masked_fill(correct > correct.amin(0), torch.inf).argmin(0)


def _are_probabilities(outputs: Tensor) -> bool:
    return bool((outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-4).all())


@torch.no_grad()
def shares_draws(target: Target, images: Tensor) -> bool:
    """Whether the images of one call may share a draw, as behind torchvision's `RandomCrop`.

    Every interval assumes that they do not. This is an analysis of variance on copies of the first
    image. A shared draw moves them all together, so their mean varies more between calls than their
    spread within a call explains. In doubt the answer is yes, which only costs time.
    """
    copies = min(COPIES, target.batch_size)
    if not target.random or target.has_mean_field or copies == 1:
        return False
    batch = images[:1].to(target.device, target.dtype).repeat(copies, 1, 1, 1)
    with seeded("shared draws", model=target.model), target.through(None):
        outputs = torch.stack([target(batch) for _ in range(CALLS)]).cpu().double()
    between, within = copies * outputs.mean(1).var(0).sum(), outputs.var(1).mean(0).sum()
    return not (outputs != outputs[:, :1]).any() or bool(between >= CHANCE * within)


def score_one_by_one(target: Target, x: Tensor, y: Tensor, draws: int) -> Tensor:
    """For each image, how many of `draws` passes are right, with a call for every pass."""
    pairs = zip(x.split(1), y.split(1), strict=True)
    return torch.cat([target.score(image, label, draws) for image, label in pairs])
