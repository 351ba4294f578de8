"""Sanity checks, which fail when an accuracy reflects a weak attack and not a robust model."""

import math
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.plan import GRADIENT_PARTS, Task
from reit_audit.attacks.table import ATTACKS
from reit_audit.comparison import percent
from reit_audit.results import Result, paired_difference, points
from reit_audit.session import Session

SANITY_IMAGES = 128
LARGE_EPS = 0.5  # turns any image into plain grey
# mean_field and autoattack hold a Square of their own, which would hide masked gradients.
GRADIENT_ATTACKS = ("fgsm", "mifgsm", "pgd", "pgd20", "eot_pgd", "eot_pgd20", "eot_apgd")
TOLERANCE = 0.01  # a check fails only if its whole interval lies beyond this


def audit_checks(session: Session, adaptive: Result) -> list[dict[str, Any]]:
    """Vary `adaptive`'s gradient attacks on the first images, and add the passes to its `spent`."""
    count = min(SANITY_IMAGES, session.images.count)
    turns = [turn for turn in adaptive.turns if turn["follows_gradient"]]
    if not turns:
        return []
    by_gradients = _after(adaptive, turns[-1])
    reruns: list[Result] = []

    def run(name: str, attack: Attack, eps: float, **settings: dict[str, Any]) -> Result:
        task = Task([name], ATTACKS | {name: attack}, settings, Ball(eps, adaptive.norm))
        return replace(session, keep_images=False).run(task, count)[name].not_wrong

    def rerun(eps: float, **settings: dict[str, Any]) -> Result:
        reruns.append(run("check", Attack("sanity check", parts=tuple(settings)), eps, **settings))
        return reruns[-1]

    clean = run("clean", ATTACKS["clean"], 0)
    reruns.append(run("eot_apgd", ATTACKS["eot_apgd"], 0, eot_apgd={"steps": 1, "draws": 1}))
    zero = paired_difference(reruns[0], clean)
    pixels = session.images.read(0, 1)[0].numel()
    large_eps = LARGE_EPS * (1 if adaptive.norm == "Linf" else math.sqrt(pixels))
    large = rerun(large_eps, eot_apgd=adaptive.settings["eot_apgd"] | {"draws": 1}).estimate
    halves = {
        part: _halved(adaptive.settings[part])
        for part in GRADIENT_PARTS
        if part in adaptive.settings
    }
    effort = "steps and draws" if session.target.random else "steps"
    further = paired_difference(rerun(adaptive.eps, **halves), by_gradients.head(count))
    others = paired_difference(by_gradients, _after(adaptive, adaptive.turns[-1]))

    passes = sum(each.spent[key] for each in reruns for key in ("queries", "selection", "scoring"))
    adaptive.spent["checks"] = round(passes * count / session.images.count, 2)
    return [
        _check("ε = 0 gives clean accuracy", "difference", zero, zero.high < -TOLERANCE),
        _check(f"ε = {large_eps:.3g} leaves about nothing", "accuracy", large),
        _check(f"twice the {effort} changes little", "further drop", further),
        _check("the other attacks add little to the gradient attacks", "further drop", others),
    ]


def _halved(settings: dict[str, int]) -> dict[str, int]:
    """Half the steps and draws, and next to nothing of the mean field's Square."""
    halved = {key: max(settings[key] // 2, 1) for key in ("steps", "draws") if key in settings}
    return settings | halved | ({"n_queries": 1} if "n_queries" in settings else {})


def lowered_by(worst_case: Result, part: str) -> bool:
    """Whether a part of a worst case clearly lowered what the attacks before it had left."""
    return any(
        paired_difference(_after(worst_case, before), _after(worst_case, turn)).low > TOLERANCE
        for before, turn in pairwise(worst_case.turns)
        if turn["attack"] == part
    )


def _after(worst_case: Result, turn: dict[str, Any]) -> Result:
    return replace(worst_case, correct=turn["left"], abstained=None)


def query_check(
    name: str, results: dict[str, Result], attacks: Mapping[str, Attack] = ATTACKS
) -> list[dict[str, Any]]:
    """A query attack that beats every gradient attack points to masked gradients."""
    rivals = [result.not_wrong for rival, result in results.items() if rival in GRADIENT_ATTACKS]
    attack = attacks[name]
    if attack.sees != "logits" or not attack.bounded or attack.parts or not rivals:
        return []
    lead = paired_difference(
        min(rivals, key=lambda result: result.accuracy), results[name].not_wrong
    )
    return [_check(f"{attack.label} does not beat the gradient attacks", "lead", lead)]


def _check(name: str, quantity: str, estimate: Any, also_fails: bool = False) -> dict[str, Any]:
    passed = estimate.low <= TOLERANCE and not also_fails
    detail = f"{quantity} {points(percent(estimate), '.1f')}"
    return {"check": name, "passed": bool(passed), "detail": detail}
