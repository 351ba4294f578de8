"""The order in which the parts of a worst case take their turns."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.turns import Search
from reit_audit.target import Target

# Every part needs a place here. The cheapest and strongest come first, so that few images are left.
ORDER = (
    "eot_apgd",
    "by_member",
    "transfer",
    "estimated_gradient",
    "wide_probes",
    "boundary_probes",
    "averaged_square",
    "single_square",
)
GRADIENT_PARTS = ("mean_field", "eot_apgd")


class Turn(NamedTuple):
    attack: str
    searches: list[Search]  # none if the attack has run already, and only offers its images
    follows_gradient: bool


def plan_turns(
    parts: Sequence[str],
    finished: Collection[str],
    target: Target,
    ball: Ball,
    attacks: Mapping[str, Attack],
    settings: Mapping[str, Mapping[str, Any]],
) -> list[Turn]:
    """Our gradient attacks, then the images of the `finished` attacks, then the other parts.

    No search is in two turns, or in a turn and a finished attack.
    """

    def searches_of(name: str) -> list[Search]:
        searches = attacks[name].searches
        return searches(target, ball, **settings[name]) if searches else []

    turns = [Turn(name, [], name in GRADIENT_PARTS) for name in finished]
    seen = {search.key for name in finished for search in searches_of(name)}
    # The mean field saves the draws of a random model. On a fixed one it only adds the rivals.
    order = ("mean_field", *ORDER) if target.random else (*ORDER, "mean_field")
    for name in sorted(set(parts) - set(finished), key=order.index):
        new = [search for search in searches_of(name) if search.key not in seen]
        seen |= {search.key for search in new}
        for by_scores in (False, True):
            if searches := [search for search in new if search.follows_scores == by_scores]:
                turns.append(Turn(name, searches, name in GRADIENT_PARTS and not by_scores))
    return sorted(turns, key=lambda turn: not turn.follows_gradient)
