"""The detectors that put a warning on a result whose accuracy may be overstated."""

from collections.abc import Iterator

import torch
from torch import Tensor

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.plan import Task
from reit_audit.attacks.stock import SIGN_ATTACKS, TARGETED_DLR_CLASSES
from reit_audit.results import Cause, Doubt, Result
from reit_audit.sanity import lowered_by, query_check
from reit_audit.target import Target
from reit_support.classifiers import NO_ANSWER, answers
from reit_support.gradients import FAULTS
from reit_support.seeds import seeded

NOTABLE_SHARE = 0.25  # of the first images
QUERIED_SHARE = 1 / 16  # of the pixels, about as many as an early query of Square changes
COMPARE = "Compare `adaptive`."


def add_doubts(target: Target, task: Task, results: dict[str, Result], x: Tensor) -> None:
    """Fill in each result's `warnings`, and the checks that compare attacks. `x` is a sample."""
    with seeded("probe", model=target.model), torch.no_grad():
        outputs = target(x)
    by_scores = [name for name in results if _follows_scores(target, name, task.catalog[name])]
    flatness = _flatness(target, x, task.ball) if by_scores else None
    for name, result in results.items():
        attack, has_images_left = task.catalog[name], result.error < 1
        result.add_doubts(_about_noise(target, attack))
        if has_images_left:  # otherwise the attack was good enough
            result.add_doubts(_about_outputs(target, attack, result, outputs))
        if has_images_left and name in by_scores:
            result.add_doubts(_about_scores(target, attack, flatness))
        result.add_doubts(_about_gradient(target, attack, result))
        result.add_doubts(_about_boundary(result))
        result.checks += query_check(name, results, task.catalog)
        result.add_doubts(_about_checks(result))
        result.add_doubts([*_about_ties(outputs), *target.found.doubts])


def _follows_scores(target: Target, name: str, attack: Attack) -> bool:
    """Whether the attack relies on scores alone, as `adaptive` does if the gradient is masked."""
    if name in ("adaptive", "estimated_gradient"):
        return _is_masked(target)
    return attack.sees == "logits" and name != "boundary_probes"


def _is_masked(target: Target) -> bool:
    return target.found.gradient is not None and target.found.gradient.word in FAULTS


def _about_scores(target: Target, attack: Attack, flatness: str | None) -> Iterator[Doubt]:
    if flatness:
        effect = "so a search by scores may overstate the accuracy"
        cause = f"The model {flatness}. They leave nothing to follow"
        yield Doubt(Cause.MISLED, f"{cause}, {effect}. Evaluate the model's exact logits too.")
    elif target.found.reshaped_scores and attack.stock:
        cause = "The model's scores do not fall steadily towards its decision boundary"
        effect = f"so {attack.label} may overstate the accuracy"
        yield Doubt(Cause.MISLED, f"{cause}, {effect}. Compare `query_adaptive`.")


def _about_boundary(result: Result) -> Iterator[Doubt]:
    """Tell of a worst case whose search along the boundary clearly beat the parts before it."""
    if lowered_by(result, "boundary_probes"):
        yield Doubt(
            Cause.OTHER,
            f"The model's scores lead away from its decision boundary, so `{result.attack}` added "
            "a search that follows the boundary itself.",
        )


def _about_checks(result: Result) -> Iterator[Doubt]:
    for check in result.checks:
        if not check["passed"]:
            text = f"The sanity check “{check['check']}” failed ({check['detail']})."
            yield Doubt(Cause.FAILED_CHECK, text)


def _about_ties(outputs: Tensor) -> Iterator[Doubt]:
    if (answers(outputs) == NO_ANSWER).any():
        yield Doubt(
            Cause.OTHER,
            "On some images no class has the highest score alone, and that counts as wrong. If "
            'the model abstains in this way, give abstain="tie".',
        )


@torch.no_grad()
def _flatness(target: Target, x: Tensor, ball: Ball) -> str | None:
    """If a query's small change often leaves the scores exactly as they were, name the cause."""
    with seeded("flatness"):
        pattern = (torch.rand_like(x) < QUERIED_SHARE) * (2 * torch.randint_like(x, 2) - 1)
    moved, leads = (x + ball.per_pixel(x) * pattern).clamp(0, 1), []
    changed = (moved != x).flatten(1).any(1)
    for points in (x, moved):
        with seeded("probe", model=target.model):
            leads.append(target(points).topk(2).values.diff()[:, 0])
    if not _often((leads[0] == leads[1])[changed]):
        return None
    if len(x) > 1 and len(torch.cat(leads).unique()) == 1:
        return "gives only hard labels, such as one-hot rows"
    return (
        "gives scores that are flat under small changes (rounded, saturated, or of a rounded input)"
    )


def _about_noise(target: Target, attack: Attack) -> Iterator[Doubt]:
    if target.random and attack.misleads:
        effect = "so it overstates the accuracy of a random model"
        yield Doubt(Cause.NOISE, f"{attack.label} {attack.misleads}, {effect}. {COMPARE}")


def _about_outputs(
    target: Target, attack: Attack, result: Result, outputs: Tensor
) -> Iterator[Doubt]:
    """Warn if the model's outputs defeat the loss that a stock attack uses."""
    # On a random model, `autoattack` has no targeted stage to leave out.
    is_targeted = attack.stock == "AutoAttack" or (
        result.attack == "autoattack" and not target.random
    )
    if is_targeted and target.classes < TARGETED_DLR_CLASSES:
        yield Doubt(Cause.OTHER, "AutoAttack ran without targeted APGD, which needs 4 classes.")
    if attack.stock is None or attack.sees != "weights":
        return
    # Without a given weight, `cw` uses the true margin.
    has_cws_loss = attack.stock == "CW" and result.settings.get("c", 1) is not None
    if target.found.gives_probabilities:
        cause = "takes the outputs for logits, but they are probabilities"
    elif has_cws_loss and _often(outputs.topk(2).values.sum(1) < -1e-6):
        cause = "has a wrong loss where the top logits are negative, as this model's are"
    elif attack.stock in SIGN_ATTACKS and _often(outputs.softmax(1).amax(1) == 1):
        cause = "follows the gradient of a cross-entropy that this model's large logits saturate"
    else:
        return
    effect = "so it may overstate the accuracy"
    yield Doubt(Cause.MISLED, f"{attack.label} {cause}, {effect}. {COMPARE}")


def _often(flags: Tensor) -> bool:
    return bool(flags.float().mean() >= NOTABLE_SHARE)


def _about_gradient(target: Target, attack: Attack, result: Result) -> Iterator[Doubt]:
    finding = target.found.gradient
    if finding is None or attack.sees != "weights" or attack.images is not None:
        return
    whose = "model's" if target.stand_in is None else "stand-in's"
    found = f"The {whose} input gradient {finding.detail}"
    if attack.parts:
        if _is_masked(target) or lowered_by(result, "estimated_gradient"):
            added = f"`{result.attack}` added a gradient that it estimated from logits"
            yield Doubt(Cause.OTHER, f"{found}, so {added}.")
    elif ("gradient" in attack.needs or attack.is_own) and _is_masked(target) and result.error < 1:
        effect = f"If {attack.label} follows it, it overstates the accuracy"
        yield Doubt(Cause.MISLED, f"{found}. {effect}. {COMPARE}")
