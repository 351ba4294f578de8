"""Which attacks run together, which parts an adaptive attack runs, and in which order."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reit_audit.attacks.attack import SIGHT, Attack, Passes
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.turns import Search
from reit_audit.target import Target

Settings = Mapping[str, dict[str, Any]]
GRADIENT_PARTS = ("mean_field", "eot_apgd", "shrinking_ball", "fab")


class Task(NamedTuple):
    """The attacks that were asked for, with their bound and their resolved settings."""

    names: Sequence[str]
    catalog: Mapping[str, Attack]
    settings: Settings
    ball: Ball


class Turn(NamedTuple):
    attack: str
    searches: list[Search]  # none if the attack has run already, and only offers its images
    follows_gradient: bool


class Plan(NamedTuple):
    """Attacks that go through the images together, because a worst case takes up their images."""

    task: Task
    singles: list[str]
    turns: dict[str, list[Turn]]  # of each worst case


def parts_of(worst_case: Attack, target: Target, ball: Ball) -> list[str]:
    """The parts that run on this model. The cheapest and strongest come first."""
    found, parts = target.found, []
    if found.has_gradient and found.random and found.has_mean_field:
        parts.append("mean_field")  # which saves most of the draws
    if found.has_gradient:
        parts.append("eot_apgd")
    if found.has_gradient and found.members:
        parts.append("by_member")
    if target.surrogates:
        parts.append("transfer")
    if not found.has_sound_gradient:
        parts.append("estimated_gradient")
    parts.append("wide_probes")
    if found.reshaped_scores:
        parts.append("boundary_probes")
    parts.append("averaged_square")
    if found.random and not found.reshaped_scores:
        parts.append("single_square")  # on a fixed model it would repeat averaged_square
    if found.has_gradient and not found.random:
        parts.append("mean_field")  # which here only adds the targeted attacks
    if found.has_gradient and ball.norm == "L2":
        parts += ["shrinking_ball", "fab"]  # their turns come before any search by scores
    return [part for part in parts if part in worst_case.parts]


def rivals_of(name: str, task: Task) -> list[str]:
    """The attacks of the task above which an adaptive attack may not stand. They see no more."""
    attack = task.catalog[name]
    if not attack.parts and name != "label_adaptive":
        return []
    others = {other: task.catalog[other] for other in task.names if other != name}
    sight = SIGHT[: SIGHT.index(attack.sees) + 1]
    return [other for other, rival in others.items() if rival.bounded and rival.sees in sight]


def plans_for(task: Task, target: Target) -> list[Plan]:
    """One plan for the worst cases with their rivals, and one for each other attack."""
    catalog = task.catalog
    worst_cases = [name for name in task.names if catalog[name].parts]
    turns: dict[str, list[Turn]] = {}
    for name in sorted(worst_cases, key=lambda name: SIGHT.index(catalog[name].sees)):
        turns[name] = _turns(name, task, target, turns)
    rivals = {rival for name in turns for rival in rivals_of(name, task)}
    singles = [name for name in task.names if name not in turns]
    plans = [Plan(task, [name], {}) for name in singles if name not in rivals]
    if not turns:
        return plans
    together = dict.fromkeys([*(name for name in singles if name in rivals), "clean"])
    own_first = sorted(together, key=lambda name: not catalog[name].is_own)  # errors come early
    return [Plan(task, own_first, turns), *plans]


def _turns(name: str, task: Task, target: Target, earlier: dict[str, list[Turn]]) -> list[Turn]:
    """Our gradient attacks, then the rivals' images, then the other parts. No search runs twice."""

    def searches_of(name: str) -> list[Search]:
        searches = task.catalog[name].searches
        return searches(target, task.ball, **task.settings[name]) if searches else []

    covered = {"clean", *(turn.attack for turns in earlier.values() for turn in turns)}
    offered = [rival for rival in rivals_of(name, task) if rival not in covered]
    turns = [Turn(rival, [], rival in GRADIENT_PARTS) for rival in offered]
    seen = {search.key for rival in offered for search in searches_of(rival)}
    for part in parts_of(task.catalog[name], target, task.ball):
        if part in covered or part in offered:
            continue
        new = [search for search in searches_of(part) if search.key not in seen]
        seen |= {search.key for search in new}
        for by_scores in (False, True):
            if searches := [search for search in new if search.follows_scores == by_scores]:
                turns.append(Turn(part, searches, part in GRADIENT_PARTS and not by_scores))
    return sorted(turns, key=lambda turn: not turn.follows_gradient)


def expected_passes(plan: Plan, target: Target, draws: int) -> list[Passes]:
    """For one image, in each single attack and then in each turn. Every estimate starts here."""

    def of(name: str, share: float) -> Passes:
        settings = plan.task.settings.get(name)
        cost = plan.task.catalog[name].cost(settings, target.classes, target.random)
        return Passes(share * cost.forward, share * cost.gradient, draws if target.random else 1)

    expected = [of(name, 1) for name in plan.singles]
    for turns in plan.turns.values():
        counts = Counter(turn.attack for turn in turns)
        for turn in turns:
            share = plan.task.catalog[turn.attack].share / counts[turn.attack]
            expected.append(of(turn.attack, share if turn.searches else 0))
    return expected
