"""Every attack by name. To add one, write its function and give it a row here.

A row has one of two functions:

    perform(target, x, y, ball, **settings)    returns the attacked images
    searches(target, ball, **settings)         returns a list of `Search` (turns.py)

Only the second kind can be a part of a worst case. Such a part also needs a place in plan.py.
"""

from functools import partial
from typing import Any

from reit_audit.attacks.apgd import eot_apgd, mean_field, transfer
from reit_audit.attacks.attack import RIGHT_WHEN_CLEAN, UNBROKEN, Attack, Passes, Values
from reit_audit.attacks.autoattack import RIVALS, autoattack, short_autoattack
from reit_audit.attacks.boundary_probes import boundary_probes
from reit_audit.attacks.ensemble import by_member
from reit_audit.attacks.nearest import fab, shrinking_ball
from reit_audit.attacks.onepixel import onepixel
from reit_audit.attacks.probes import PROBE_WIDTH, estimated_gradient, wide_probes
from reit_audit.attacks.rays import label_adaptive
from reit_audit.attacks.square import averaged_square, square
from reit_audit.attacks.stock import as_published, cw, sign_attack

QUERIES = 5000  # for one image, as in the paper
MOST_DRAWS = (("draws", 100_000),)  # the logits of all the draws at one point are held in memory
STOPS_BY_LUCK = "stops at the first wrong prediction, even if noise caused it"
DROPS_BY_LUCK = "drops an image at its first wrong prediction, even if noise caused it"


def _queries_until_broken(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * UNBROKEN)


def _queries_unless_wrong(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * RIGHT_WHEN_CLEAN)


def _sign_passes(settings: Values, classes: int, random: bool) -> Passes:
    draws = settings.get("eot_iter", 1) if random else 1
    return Passes(gradient=settings.get("steps", 1) * draws)


def _onepixel_passes(settings: Values, classes: int, random: bool) -> Passes:
    genes = 5 * settings["pixels"]
    members = max(settings["popsize"] // genes, 1) * genes
    return Passes(members + (members + 1) * settings["steps"] * 0.6)  # few images break early


def _deepfool_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=min(settings["steps"], 5) * classes * UNBROKEN)


def _cw_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * (UNBROKEN if settings["c"] else 1))


def _autoattack_passes(settings: Values, classes: int, random: bool) -> Passes:
    if random:  # two losses, with 20 draws a step
        return Passes(gradient=2 * 20 * settings["steps"] * UNBROKEN)
    runs = 1 + 2 * min(RIVALS, classes - 1)
    return Passes(settings["n_queries"] * UNBROKEN, runs * settings["steps"] * UNBROKEN)


def _short_autoattack_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * UNBROKEN, (10 + 30 * (classes - 1)) * UNBROKEN)


def _apgd_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * (3 * settings["draws"] if random else 2) * UNBROKEN)


def _mean_field_passes(settings: Values, classes: int, random: bool) -> Passes:
    runs = 1 + min(settings["targets"], classes - 1)
    return Passes(settings["n_queries"] * UNBROKEN, settings["steps"] * runs * UNBROKEN)


def _shrinking_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * min(settings["targets"], classes - 1) * UNBROKEN)


def _fab_passes(settings: Values, classes: int, random: bool) -> Passes:
    steps = _shrinking_passes(settings, classes, random).gradient
    return Passes(steps, steps)


def _member_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(4 * settings["n_queries"], 16 * settings["steps"])  # for about three members


def _by_sign(label: str, stock: str, **defaults: Any) -> Attack:
    perform = partial(sign_attack, stock)
    return Attack(label, defaults, stock, needs=("gradient",), passes=_sign_passes, perform=perform)


ATTACKS = {
    "clean": Attack("clean", sees="nothing"),
    # The stock attacks. A step `alpha` of None is ε/4.
    "fgsm": _by_sign("FGSM", "FGSM"),
    "mifgsm": _by_sign("MI-FGSM", "MIFGSM", alpha=None, steps=5, decay=1.0),
    "pgd": _by_sign("PGD-10", "PGD", alpha=None, steps=10),
    "pgd20": _by_sign("PGD-20", "PGD", alpha=None, steps=20),
    "eot_pgd": _by_sign("EoT PGD-10", "EOTPGD", alpha=None, steps=10, eot_iter=2),
    "eot_pgd20": _by_sign("EoT PGD-20", "EOTPGD", alpha=None, steps=20, eot_iter=2),
    "onepixel": Attack(
        "OnePixel",
        {"pixels": 1, "steps": 10, "popsize": 10},
        stock="OnePixel",
        sees="logits",
        bounded=False,
        misleads=STOPS_BY_LUCK,
        passes=_onepixel_passes,
        limits=(("pixels", 1000), ("popsize", 100_000)),
        perform=onepixel,
    ),
    "square": Attack(
        "Square",
        {
            "n_queries": QUERIES,
            "n_restarts": 1,
            "p_init": 0.8,
            "loss": "margin",
            "resc_schedule": True,
        },
        stock="Square",
        sees="logits",
        misleads=STOPS_BY_LUCK,
        passes=_queries_until_broken,
        perform=square,
    ),
    "deepfool": Attack(
        "DeepFool",
        {"steps": 50, "overshoot": 0.02},
        stock="DeepFool",
        bounded=False,
        misleads=STOPS_BY_LUCK,
        needs=("gradient",),
        passes=_deepfool_passes,
        call_size=1,
        perform=partial(as_published, "DeepFool"),
    ),
    "cw": Attack(
        "CW-L2",
        {"c": None, "kappa": 0.0, "steps": 1000, "lr": 0.01},
        stock="CW",
        bounded=False,
        misleads="stops when noise raises its loss, and trusts each wrong prediction",
        needs=("gradient",),
        passes=_cw_passes,
        perform=cw,
    ),
    "autoattack": Attack(
        "AutoAttack",
        {"steps": 100, "n_queries": QUERIES},
        misleads=DROPS_BY_LUCK,
        needs=("gradient",),
        passes=_autoattack_passes,
        perform=autoattack,
    ),
    "short_autoattack": Attack(
        "AutoAttack (10-step APGD)",
        {"n_queries": 100},  # of its Square stage, as in the authors' released evaluation
        stock="AutoAttack",
        misleads=DROPS_BY_LUCK,
        needs=("gradient",),
        passes=_short_autoattack_passes,
        perform=short_autoattack,
    ),
    # The adaptive attacks, for an attacker who has the weights, the logits or the labels.
    "adaptive": Attack(
        "adaptive white-box attack",
        parts=(
            "eot_apgd",
            "mean_field",
            "averaged_square",
            "shrinking_ball",
            "fab",
            "by_member",
            "estimated_gradient",
            "transfer",
            "boundary_probes",
        ),
    ),
    "query_adaptive": Attack(
        "adaptive black-box attack",
        {"n_queries": QUERIES, "in_ball": False},
        sees="logits",
        parts=("wide_probes", "averaged_square", "single_square", "boundary_probes"),
    ),
    "label_adaptive": Attack(
        "adaptive label-only attack",
        {"n_queries": 10_000},
        sees="labels",
        passes=_queries_unless_wrong,
        searches=label_adaptive,
    ),
    # The parts of the worst cases.
    "eot_apgd": Attack(
        "EoT-APGD",
        {"steps": 100, "draws": 20},
        needs=("gradient",),
        passes=_apgd_passes,
        share=0.6,
        limits=MOST_DRAWS,
        searches=eot_apgd,
    ),
    "mean_field": Attack(
        "mean-field transfer",
        {"steps": 100, "targets": 9, "n_queries": QUERIES},
        needs=("gradient", "mean field"),
        passes=_mean_field_passes,
        share=0.3,
        searches=mean_field,
    ),
    "shrinking_ball": Attack(
        "shrinking ball",
        {"steps": 100, "targets": 9},
        needs=("gradient",),
        passes=_shrinking_passes,
        share=0.6,
        follows="mean_field",
        searches=shrinking_ball,
    ),
    "fab": Attack(
        "FAB",
        {"steps": 100, "targets": 9},
        needs=("gradient",),
        passes=_fab_passes,
        share=0.6,
        follows="mean_field",
        searches=fab,
    ),
    "by_member": Attack(
        "attack on each member",
        {"steps": 100, "n_queries": QUERIES},
        needs=("gradient", "members"),
        passes=_member_passes,
        follows="mean_field",
        searches=by_member,
    ),
    "transfer": Attack(
        "transfer from surrogates",
        {"steps": 100, "draws": 20},
        needs=("surrogates",),
        passes=_apgd_passes,
        limits=MOST_DRAWS,
        searches=transfer,
    ),
    "estimated_gradient": Attack(
        "estimated gradient",
        {"n_queries": 8 * QUERIES, "width": PROBE_WIDTH},  # enough for every pixel at 32 px
        passes=_queries_until_broken,
        follows="averaged_square",
        searches=estimated_gradient,
    ),
    "wide_probes": Attack(
        "wide probes",
        {"n_queries": QUERIES, "width": PROBE_WIDTH, "in_ball": False},
        sees="logits",
        passes=_queries_unless_wrong,
        searches=wide_probes,
    ),
    "boundary_probes": Attack(
        "boundary probes",
        {"n_queries": QUERIES, "in_ball": False},
        sees="logits",
        passes=_queries_unless_wrong,
        follows="wide_probes",
        searches=boundary_probes,
    ),
    "averaged_square": Attack(
        "averaged Square",
        {"n_queries": QUERIES, "draws": 10},
        sees="logits",
        passes=_queries_unless_wrong,
        share=0.15,
        limits=MOST_DRAWS,
        searches=averaged_square,
    ),
    "single_square": Attack(
        "Square without early stop",
        {"n_queries": QUERIES},
        sees="logits",
        passes=_queries_unless_wrong,
        share=0.15,
        searches=partial(averaged_square, draws=1),  # one draw for each query suits weak noise
    ),
}
