"""Sanity checks, which fail when an accuracy reflects a weak attack and not a robust model."""

import math
from collections.abc import Mapping
from typing import Any

from reit_audit.attacks.catalog import ATTACKS, Attack
from reit_audit.results import Result, paired_difference
from reit_audit.session import Session

SANITY_IMAGES = 128
LARGE_EPS = 0.5  # turns any image into plain grey
# mean_field and autoattack hold a Square of their own, which would hide masked gradients.
GRADIENT_ATTACKS = ("fgsm", "mifgsm", "pgd", "pgd20", "eot_pgd", "eot_pgd20", "eot_apgd")
TOLERANCE = 0.01  # a check fails only if its whole interval lies beyond this


def audit_checks(session: Session, audit: dict[str, Result]) -> list[dict[str, Any]]:
    """Vary EoT-APGD on the first images. Going from half its effort to all should change little."""
    if "eot_apgd" not in audit:
        return []
    count = min(SANITY_IMAGES, session.images.count)
    full = audit["eot_apgd"].head(count)

    def varied(eps: float, **changes: int) -> Result:
        settings = {"eot_apgd": full.settings | changes}
        return session.run("eot_apgd", eps, settings, count)["eot_apgd"]

    clean = session.run("clean", 0, {"clean": {}}, count)["clean"]
    zero = paired_difference(varied(0, steps=1, draws=1), clean)
    pixels = session.images.read(0, 1)[0].numel()
    large_eps = LARGE_EPS * (1 if session.norm == "Linf" else math.sqrt(pixels))
    large = varied(large_eps, draws=1).estimate
    checks = [
        _check("ε = 0 gives clean accuracy", "difference", zero, zero.high < -TOLERANCE),
        _check(f"ε = {large_eps:.3g} leaves about nothing", "accuracy", large),
    ]
    for effort in ("steps", "draws") if session.target.random else ("steps",):
        half = varied(full.eps, **{effort: max(full.settings[effort] // 2, 1)})
        name = f"twice the {effort} changes little"
        checks.append(_check(name, "further drop", paired_difference(half, full)))
    return checks


def query_check(
    name: str, results: dict[str, Result], attacks: Mapping[str, Attack] = ATTACKS
) -> list[dict[str, Any]]:
    """A query attack that beats every gradient attack points to masked gradients."""
    rivals = [result for rival, result in results.items() if rival in GRADIENT_ATTACKS]
    attack = attacks[name]
    if attack.sees != "logits" or not attack.bounded or attack.parts or not rivals:
        return []
    lead = paired_difference(min(rivals, key=lambda result: result.accuracy), results[name])
    return [_check(f"{attack.label} does not beat the gradient attacks", "lead", lead)]


def _check(name: str, quantity: str, estimate: Any, also_fails: bool = False) -> dict[str, Any]:
    passed = estimate.low <= TOLERANCE and not also_fails
    value, low, high = (100 * part for part in estimate)
    detail = f"{quantity} {value:.1f} points [{low:.1f}, {high:.1f}]"
    return {"check": name, "passed": bool(passed), "detail": detail}
