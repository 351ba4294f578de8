"""The white-box attacks: APGD (Croce and Hein, ICML 2020) on losses averaged over the draws.

APGD climbs any objective here, so a mean over draws can set the gradient, the step size and the
best point alike. Its loop never waits for the device. Tests hold it to torchattacks' APGD.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from reit_audit.attacks.ball import Ball, per_image
from reit_audit.attacks.square import averaged_square
from reit_audit.attacks.stock import TARGETED_DLR_CLASSES
from reit_audit.attacks.turns import SELECTION_DRAWS, Find, Search, Trial
from reit_audit.reit import mean_field_of
from reit_audit.target import Target, margin

MOMENTUM = 0.25
RISING_SHARE = 0.75  # the step is halved unless more of the steps than this raised the loss
Loss = Callable[[Tensor, Tensor], Tensor]  # of logits (draws, N, classes) and labels (N,)
LossFor = Callable[[Tensor, Tensor, Tensor], Loss]  # from images, labels and the worst points

NOISY_TARGETS = 3  # rival classes to aim at, where each step takes several draws
TRIAL_STEPS = 10  # or a tenth of the steps, if that is more
# On 548 validation images of the small model and of three MNIST models, every trial before a new
# success had covered 0.4 or more.
PROMISE = 0.3
# Where the mean field's searches go first, the draws have only to refine what those found. Among
# 160 validation images of the small ReiT, each that they lowered by 5 points or more had a
# trial that covered at least 0.9.
PROMISE_BESIDE_THE_MEAN = 0.8


class Reading(NamedTuple):
    """What the objective says about each image at one point."""

    loss: Tensor
    gradient: Tensor
    margin: Tensor


class Found(NamedTuple):
    """The point of highest loss need not be misclassified when another iterate is."""

    highest_loss: Tensor
    least_margin: Tensor


def apgd(objective: Callable[[Tensor], Reading], x: Tensor, ball: Ball, steps: int) -> Found:
    point = previous = best = closest = ball.random_point(x)
    best_loss, gradient, least_margin = objective(point)
    best_gradient = gradient
    step_size = torch.full_like(best_loss, 2 * ball.eps)
    halved = torch.ones_like(best_loss, dtype=torch.bool)
    last_loss = torch.zeros_like(best_loss)  # the reference, too, holds its first step against 0

    for number, length in enumerate(_stretches(steps)):
        rises, best_loss_before = torch.zeros_like(best_loss), best_loss
        for step in range(length):
            momentum = MOMENTUM if number or step else 0.0
            ahead = ball.project(point + per_image(step_size) * ball.steepest(gradient), x)
            ahead = point + (ahead - point) * (1 - momentum) + (point - previous) * momentum
            previous, point = point, ball.project(ahead, x)

            loss, gradient, margin = objective(point)
            rises += loss > last_loss
            last_loss = loss
            higher = per_image(loss > best_loss)
            best = torch.where(higher, point, best)
            best_gradient = torch.where(higher, gradient, best_gradient)
            best_loss = best_loss.maximum(loss)
            closest = torch.where(per_image(margin < least_margin), point, closest)
            least_margin = least_margin.minimum(margin)

        # An image whose loss swings or has stalled goes back to its best point, with half the step.
        stalled = ~halved & (best_loss <= best_loss_before)
        halved = (rises <= RISING_SHARE * length) | stalled
        step_size = torch.where(halved, step_size / 2, step_size)
        point = torch.where(per_image(halved), best, point)
        gradient = torch.where(per_image(halved), best_gradient, gradient)
    return Found(best, closest)


def check_lengths(steps: int) -> list[int]:
    """The steps between two checks: 22% of them at first, then 3% fewer each time, down to 6%."""
    return [max(int(share * steps), 1) for share in (0.22, 0.03, 0.06)]


def _stretches(steps: int) -> list[int]:
    length, decrease, shortest = check_lengths(steps)
    lengths: list[int] = []
    while (left := steps - sum(lengths)) > 0:
        lengths.append(min(length, left))
        length = max(length - decrease, shortest)
    return lengths


def cross_entropy(logits: Tensor, y: Tensor) -> Tensor:
    return -_of_class(F.log_softmax(logits, -1), y)


def dlr(logits: Tensor, y: Tensor) -> Tensor:
    """The difference-of-logits ratio, or the margin where it has too few classes."""
    if logits.shape[-1] < 3:
        return -margin(logits, y)
    top = logits.topk(3).values
    return -margin(logits, y) / (top[..., 0] - top[..., 2] + 1e-12)


def targeted_lead(logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    return _of_class(logits, wanted) - _of_class(logits, y)


def targeted_dlr(logits: Tensor, y: Tensor, wanted: Tensor) -> Tensor:
    lead = targeted_lead(logits, y, wanted)
    if logits.shape[-1] < TARGETED_DLR_CLASSES:
        return lead
    top = logits.topk(4).values
    return lead / (top[..., 0] - (top[..., 2] + top[..., 3]) / 2 + 1e-12)


def _of_class(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes[:, None].expand(*logits.shape[:-1], 1))[..., 0]


def mean_over_draws(target: Target, y: Tensor, loss: Loss, draws: int, x: Tensor) -> Reading:
    """APGD's objective: the loss and its gradient, averaged over draws one call at a time."""
    x = x.detach().requires_grad_()
    losses, margins, gradient = x.new_zeros(len(x)), x.new_zeros(len(x)), torch.zeros_like(x)
    for copies in target.copies_per_call(len(x), draws):
        logits = target.logits(x.repeat(copies, 1, 1, 1)).view(copies, len(x), -1)
        share = loss(logits, y).sum(0) / draws
        gradient += torch.autograd.grad(share.sum(), x)[0].nan_to_num(0, 0, 0)
        losses += share.detach()
        margins += margin(logits.detach(), y).sum(0) / draws
    return Reading(losses, gradient, margins)


def apgd_search(
    name: str, target: Target, loss_for: LossFor, ball: Ball, steps: int, draws: int
) -> Search:
    def taking(steps: int) -> Find:
        def find(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
            objective = partial(mean_over_draws, target, y, loss_for(x, y, worst), draws)
            return list(apgd(objective, x, ball, steps))

        return find

    promise = PROMISE_BESIDE_THE_MEAN if draws > 1 and target.found.has_mean_field else PROMISE
    trial = Trial(taking(max(steps // 10, TRIAL_STEPS)), promise, taking(steps))
    key = name, target, steps, draws
    return Search(key, taking(steps), trial if steps >= 3 * TRIAL_STEPS else None)


def climbing(target: Target, loss: Loss, ball: Ball, steps: int, draws: int) -> Search:
    """APGD on `loss`."""
    return apgd_search(loss.__name__, target, lambda *_: loss, ball, steps, draws)


def nearest_rival(target: Target, x: Tensor, y: Tensor, rank: int, draws: int) -> Tensor:
    """Each image's nearest wrong class, or with `rank` 1 the next, and so on."""
    others = target.draw_logits(x, draws).mean(0).scatter(1, y[:, None], -torch.inf)
    return others.topk(rank + 1).indices[:, rank]


def aiming(target: Target, rank: int, ball: Ball, steps: int, draws: int) -> Search:
    """APGD towards a wrong class."""

    def loss_for(x: Tensor, y: Tensor, _: Tensor) -> Loss:
        return partial(targeted_dlr, wanted=nearest_rival(target, x, y, rank, draws))

    return apgd_search(f"rival {rank}", target, loss_for, ball, steps, draws)


def soft_error(logits: Tensor, y: Tensor, scale: Tensor) -> Tensor:
    """A smooth count of wrong answers.

    Unlike the other losses, it gains nothing from a draw that is wrong already, so against an
    ensemble it turns to the next member.
    """
    return torch.sigmoid(-margin(logits, y) / scale)


def eot_apgd(target: Target, ball: Ball, steps: int, draws: int) -> list[Search]:
    """Expectation over transformation: every step follows the mean over `draws`."""
    draws = draws if target.random else 1
    searches = [climbing(target, loss, ball, steps, draws) for loss in (cross_entropy, dlr)]
    if not target.found.has_mean_field:  # where there is one, `mean_field` aims at each rival
        ranks = range(min(NOISY_TARGETS, target.classes - 1) if target.classes > 2 else 0)
        searches += [aiming(target, rank, ball, steps, max(draws // 4, 1)) for rank in ranks]

    def count_errors(x: Tensor, y: Tensor, worst: Tensor) -> Loss:
        margins = margin(target.draw_logits(worst, SELECTION_DRAWS), y)
        return partial(soft_error, scale=margins.square().mean(0).sqrt() / 4 + 1e-12)

    if target.random:
        searches.append(apgd_search("errors", target, count_errors, ball, steps, draws))
    return searches


def mean_field(
    target: Target, ball: Ball, steps: int, targets: int, n_queries: int
) -> list[Search]:
    """APGD, targeted APGD and Square on the model with its random term replaced by its mean."""
    ranks = range(min(targets, target.classes - 1))
    searches = [
        climbing(target, cross_entropy, ball, steps, 1),
        *(aiming(target, rank, ball, steps, 1) for rank in ranks),
        *averaged_square(target, ball, n_queries, 1),
    ]
    if not target.random:
        return searches
    mean = mean_field_of(target.model)

    def on_the_mean(find: Find) -> Find:
        def moved(x: Tensor, y: Tensor, worst: Tensor) -> list[Tensor]:
            with mean():
                return find(x, y, worst)

        return moved

    return [
        Search(
            ("mean field", key),
            on_the_mean(find),
            trial and trial._replace(find=on_the_mean(trial.find), rest=on_the_mean(trial.rest)),
            follows_scores,
        )
        for key, find, trial, follows_scores in searches
    ]


def transfer(target: Target, ball: Ball, steps: int, draws: int) -> list[Search]:
    """APGD on each surrogate, far past its boundary. The model only chooses among the images."""
    searches = []
    for surrogate in target.surrogates:
        assert isinstance(surrogate, Target)
        count = draws if surrogate.random else 1
        ranks = range(min(NOISY_TARGETS, target.classes - 1))
        searches.append(climbing(surrogate, cross_entropy, ball, steps, count))
        searches += [aiming(surrogate, rank, ball, steps, count) for rank in ranks]
    # What a trial on a surrogate does to the model says little about a whole run.
    return [search._replace(trial=None) for search in searches]
