"""AutoAttack (Croce and Hein, ICML 2020), and torchattacks' shorter form of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from logging import Logger, LogRecord
from typing import Any

import pyautoattack
import torchattacks
from torch import Tensor

from reit_audit.attacks.apgd import check_lengths
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.square import Square, square
from reit_audit.attacks.stock import (
    TARGETED_DLR_CLASSES,
    call_quietly,
    drawn_seed,
    leaving_the_gpus_seed,
)
from reit_audit.target import Target

RIVALS = 9


def autoattack(
    target: Target, x: Tensor, y: Tensor, ball: Ball, steps: int, n_queries: int
) -> Tensor:
    """The version `standard` on a fixed model, and `rand` on a random one."""
    version = "rand" if target.random else "standard"
    bound = {"eps": ball.eps, "norm": ball.norm}
    attack = pyautoattack.AutoAttack(
        target.logits, version=version, seed=drawn_seed(), device=x.device, **bound
    )
    attack.square.n_queries = n_queries
    for stage in (attack.apgd, attack.apgd_targeted, attack.fab):
        stage.n_iter, stage.n_target_classes = steps, min(RIVALS, target.classes - 1)
        # The library sets the checks of the step size for its own 100 steps.
        stage.n_iter_2, stage.size_decr, stage.n_iter_min = check_lengths(steps)
    too_few_classes = {"apgd-t": TARGETED_DLR_CLASSES, "apgd-dlr": 3}
    attack.attacks_to_run = [
        name for name in attack.attacks_to_run if target.classes >= too_few_classes.get(name, 0)
    ]
    theirs = attack.square.perturb

    def square_of_any_size(images: Tensor, labels: Tensor) -> Tensor:
        try:
            return theirs(images, labels)
        except (RuntimeError, ZeroDivisionError):  # under L2 its tiles do not fit every size
            return square(target, images, labels, ball, n_queries=n_queries)

    attack.square.perturb = square_of_any_size
    # FAB works in float32, and would fail to write its result into images of float64.
    with leaving_the_gpus_seed(), _without_the_count_of_classes(attack.logger):
        found = attack.run_standard_evaluation(x.float(), y, batch_size=len(x))[0]
    return (x + (found - x.float()).to(x)).clamp(0, 1)


@contextmanager
def _without_the_count_of_classes(logger: Logger) -> Iterator[None]:
    """The library's check of it warns about stages that do not run. Its other checks still log."""

    def is_wanted(record: LogRecord) -> bool:
        return record.funcName != "check_n_classes"

    logger.addFilter(is_wanted)
    try:
        yield
    finally:
        logger.removeFilter(is_wanted)


def short_autoattack(
    target: Target, x: Tensor, y: Tensor, ball: Ball, n_queries: int, **arguments: Any
) -> Tensor:
    """The stages of torchattacks' class, with our faster Square as the last."""
    arguments |= {"norm": ball.norm, "seed": drawn_seed()}
    targeted = arguments | {"n_classes": target.classes}
    fab = torchattacks.FAB(target, multi_targeted=True, **targeted)
    in_float32 = fab.perturb
    fab.perturb = lambda images, labels: in_float32(images.float(), labels).to(images)
    stages = [torchattacks.APGD(target, loss="ce", **arguments)]
    if target.classes >= TARGETED_DLR_CLASSES:
        stages.append(torchattacks.APGDT(target, **targeted))
    stages += [fab, Square(target, n_queries=n_queries, **arguments)]
    return call_quietly(torchattacks.MultiAttack(stages), x, y)
