"""Add a warning to each result whose accuracy may be overstated."""

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.stock import SIGN_ATTACKS, TARGETED_DLR_CLASSES
from reit_audit.gradients import FAULTS
from reit_audit.results import Result
from reit_audit.sanity import lowered_by, query_check
from reit_audit.session import Session
from reit_audit.target import Target
from reit_core.runtime.seeds import seeded

NOTABLE_SHARE = 0.25  # of the first images
QUERIED_SHARE = 1 / 16  # of the pixels, about as many as an early query of Square changes
COMPARE = "Compare `adaptive`."


def add_cautions(session: Session, results: dict[str, Result], x: Tensor) -> None:
    """Fill in each result's `warnings`, and the checks that compare attacks. `x` is a sample."""
    searched = [results[name] for name in results if _follows_scores(session, name)]
    flatness = None
    if searched:
        flatness = _flatness(session.target, x, Ball(searched[0].eps, session.norm))
    for name, result in results.items():
        result.warnings += _about_noise(session, name)
        if result.accuracy > 0:  # otherwise the attack was good enough
            result.warnings += _about_outputs(session, name, x)
            if _follows_scores(session, name):
                result.warnings += _about_scores(session, name, flatness)
        result.warnings += _about_gradient(session, name, results)
        result.warnings += _about_boundary(name, result)
        result.checks += query_check(name, results, session.attacks)
    for result in results.values():
        failed = (check for check in result.checks if not check["passed"])
        result.warnings += [f"Sanity check failed: {c['check']} ({c['detail']})." for c in failed]


def _follows_scores(session: Session, name: str) -> bool:
    """Whether the attack relies on scores alone, as `adaptive` does if the gradient is masked."""
    attack, finding = session.attacks[name], session.gradient
    masked = finding is not None and finding.word in FAULTS
    if name in ("adaptive", "estimated_gradient"):
        return masked
    return attack.sees == "logits" and name != "boundary_probes"


def _about_scores(session: Session, name: str, flatness: str | None) -> list[str]:
    attack = session.attacks[name]
    effect = f"so {attack.label} may overstate the accuracy"
    if flatness:
        advice = "Evaluate the model's exact logits too."
        return [
            f"The model {flatness}. A search by scores has nothing to follow, {effect}. {advice}"
        ]
    if session.reshaped_scores and attack.stock:
        cause = "The model's scores do not fall steadily towards its decision boundary"
        return [f"{cause}, {effect}. Compare `query_adaptive`."]
    return []


def _about_boundary(name: str, result: Result) -> list[str]:
    """Tell of a worst case whose search along the boundary clearly beat the parts before it."""
    if not lowered_by(result, "boundary_probes"):
        return []
    return [
        f"The model's scores lead away from its decision boundary, so `{name}` added a search "
        "that follows the boundary itself."
    ]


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


def _about_noise(session: Session, name: str) -> list[str]:
    attack = session.attacks[name]
    if not (session.target.random and attack.misleads):
        return []
    effect = "so it overstates the accuracy of a random model"
    return [f"{attack.label} {attack.misleads}, {effect}. {COMPARE}"]


def _about_outputs(session: Session, name: str, x: Tensor) -> list[str]:
    """Warn if the model's outputs defeat the loss that a stock attack uses."""
    attack, target, messages = session.attacks[name], session.target, []
    if attack.stock == "AutoAttack" and target.classes < TARGETED_DLR_CLASSES:
        messages.append("AutoAttack ran without targeted APGD, which needs 4 classes.")
    if attack.stock is None or attack.sees != "weights":
        return messages
    with seeded("probe", model=target.model), torch.no_grad():
        outputs = target(x)
    if target.gives_probabilities:
        cause = "takes the outputs for logits, but they are probabilities"
    elif attack.stock == "CW" and _often(outputs.topk(2).values.sum(1) < -1e-6):
        cause = "has a wrong loss where the top logits are negative, as this model's are"
    elif attack.stock in SIGN_ATTACKS and _often(outputs.softmax(1).amax(1) == 1):
        cause = "follows the gradient of a cross-entropy that this model's large logits saturate"
    else:
        return messages
    return [*messages, f"{attack.label} {cause}, so it may overstate the accuracy. {COMPARE}"]


def _often(flags: Tensor) -> bool:
    return bool(flags.float().mean() >= NOTABLE_SHARE)


def _about_gradient(session: Session, name: str, results: dict[str, Result]) -> list[str]:
    attack, finding = session.attacks[name], session.gradient
    if finding is None or attack.sees != "weights" or attack.images is not None:
        return []
    whose = "model's" if session.target.stand_in is None else "stand-in's"
    found = f"The {whose} input gradient {finding.detail}"
    if attack.parts:
        won = finding.word == "doubtful" and lowered_by(results[name], "estimated_gradient")
        if finding.word in FAULTS or won:
            return [f"{found}, so `{name}` added a gradient that it estimated from logits."]
        return []
    follows_it = "gradient" in attack.needs or attack.is_own
    if follows_it and finding.word in FAULTS and results[name].accuracy > 0:
        return [f"{found}. If {attack.label} follows it, it overstates the accuracy. {COMPARE}"]
    return []
