"""Find out what kind of model it is, once, before any attack. The attacks read the `Findings`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from typing import TypeVar

import torch
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.ensemble import find_members
from reit_audit.attacks.scores import has_reshaped_scores
from reit_audit.reit import is_entangled, mean_field_of, without_tokens
from reit_audit.target import Target
from reit_support.classifiers import answers, are_probabilities
from reit_support.gradients import examine_gradient
from reit_support.modes import frozen
from reit_support.seeds import global_generators, reseeded_by, seeded

Answer = TypeVar("Answer")

PROBE_IMAGES = 8  # enough to find out what kind of model it is
PROBE_PASSES = 16  # many, since a model may flip one coin for a whole batch
BISECTIONS = 16  # on the way to a decision boundary
CALLS, COPIES = 16, 64  # of one image, in `_shares_draws`
CHANCE = 2.5  # with independent draws its ratio is about 1, and above this under once in 500 times


def examine(target: Target, sample: Tensor, ball: Ball, wanted: Collection[str]) -> Target:
    """The target of `look`, with all its findings.

    The slow ones are made only if `wanted`: "gradient", "members" and "reshaped scores".
    """
    # Votes and saturated outputs show their noise only near the decision boundary.
    target = _with_noise(
        target, lambda: _varies(target, sample, 3) or _varies_at_a_boundary(target, sample)
    )
    target = target.knowing(shares_draws=_shares_draws(target, sample))
    if "gradient" in wanted:
        gradient = _without_noise(
            target,
            lambda t: examine_gradient(t.logits, t, sample, ball.per_pixel(sample), t.random),
        )
        target = target.knowing(gradient=gradient)
    if "members" in wanted and not target.found.has_mean_field:
        target = target.knowing(members=find_members(target, sample))
    if "reshaped scores" in wanted:
        reshaped = _without_noise(target, lambda t: has_reshaped_scores(t, sample, ball))
        target = target.knowing(reshaped_scores=reshaped)
    return target


def look(target: Target, images: Tensor) -> Target:
    """The target with what a few passes show, which is all that a surrogate or a timing needs."""
    x = images[:PROBE_IMAGES].to(target.device, target.dtype)
    target = knowing_its_batches(target, x)
    pair = target.padded(x[: min(2, target.batch_size)])
    # A model that reseeds a global generator would make an attack's own draws repeat.
    generators = global_generators(target.device)
    target = target.knowing(
        reseeded=reseeded_by(lambda: _bare_pass(target, pair), generators, target)
    )
    (outputs,) = _outputs(target, x, 1)
    target = target.knowing(
        classes=outputs.shape[1] - (target.abstain is not None),
        gives_probabilities=are_probabilities(outputs),
    )
    return _with_noise(target, lambda: _varies(target, x, PROBE_PASSES))


def knowing_its_batches(target: Target, x: Tensor) -> Target:
    try:
        with seeded("probe", model=target.model), torch.no_grad():
            target.exact_pass(x[:1])
    except Exception:  # a fault that has another cause is raised again by the next pass
        return target.knowing(takes_one_image=False)
    return target


def seeded_outputs(model: nn.Module, x: Tensor, batch_size: int) -> Tensor:
    """A model's outputs on the CPU, always under the same seed. The model is left as it was."""
    with frozen(model):
        target = Target(model, batch_size, x)
        x = x.to(target.device, target.dtype)
        return _outputs(knowing_its_batches(target, x), x, 1)[0].cpu()


def _with_noise(target: Target, varies: Callable[[], bool]) -> Target:
    random, has_mean_field = target.random or varies(), target.found.has_mean_field
    if random and has_mean_field:
        with without_tokens(target.model):
            has_mean_field = is_entangled(target.model) and not varies()
    return target.knowing(random=random, has_mean_field=has_mean_field)


def _without_noise(target: Target, question: Callable[[Target], Answer]) -> Answer:
    """Ask the mean field, if there is one. A fixed model is several times quicker to examine."""
    if not (target.random and target.found.has_mean_field):
        return question(target)
    with mean_field_of(target.model)():
        return question(target.knowing(random=False))


@torch.no_grad()
def _bare_pass(target: Target, x: Tensor) -> None:
    target.exact_pass(x)
    if target.stand_in is not None:
        with suppress(RuntimeError):  # `check_helpers` explains a stand-in's failure
            target.stand_in(x.clone())


@torch.no_grad()
def _outputs(target: Target, x: Tensor, passes: int) -> Tensor:
    with seeded("probe", model=target.model):
        outputs = torch.stack([target(x) for _ in range(passes)])
    target.require_finite()
    return outputs


def _varies(target: Target, x: Tensor, passes: int) -> bool:
    outputs = _outputs(target, x, passes)
    return not (outputs == outputs[0]).all()


def _varies_at_a_boundary(target: Target, sample: Tensor) -> bool:
    """Bisect from a few images towards one with another answer, and towards their negatives."""
    given, few = answers(_outputs(target, sample, 1)[0]), PROBE_IMAGES // 2
    others = (given[:few, None] != given).byte().argmax(1)
    near, far = sample[:few].repeat(2, 1, 1, 1), torch.cat([sample[others], 1 - sample[:few]])
    with seeded("boundary", model=target.model), torch.no_grad():
        for _ in range(BISECTIONS):
            middle = (near + far) / 2
            stays = (answers(target(middle)) == given[:few].repeat(2)).view(-1, 1, 1, 1)
            near, far = middle.where(stays, near), far.where(stays, middle)
    return _varies(target, near, PROBE_PASSES)


@torch.no_grad()
def _shares_draws(target: Target, images: Tensor) -> bool:
    """Whether the images of one call may share a draw, as behind torchvision's `RandomCrop`.

    Every interval assumes that they do not. This is an analysis of variance on copies of the first
    image. A shared draw moves them all together, so their mean varies more between calls than their
    spread within a call explains. In doubt the answer is yes, which only costs time.
    """
    copies = min(COPIES, target.batch_size)
    if not target.random or target.found.has_mean_field or copies == 1:
        return False
    batch = images[:1].repeat(copies, 1, 1, 1)
    with seeded("shared draws", model=target.model):
        outputs = torch.stack([target(batch) for _ in range(CALLS)]).cpu().double()
    between, within = copies * outputs.mean(1).var(0).sum(), outputs.var(1).mean(0).sum()
    return not (outputs != outputs[:, :1]).any() or bool(between >= CHANCE * within)
