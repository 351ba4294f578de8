"""DeepFool and CW: stock attacks that look for the smallest change, and so have no bound."""

from reit_audit.attacks.attack import UNBROKEN, Attack, Passes, Values, register
from reit_audit.attacks.stock import STOPS_BY_LUCK


def _deepfool_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=min(settings["steps"], 5) * classes * UNBROKEN)


def _cw_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * UNBROKEN)


register(
    "deepfool",
    Attack(
        "DeepFool",
        {"steps": 50, "overshoot": 0.02},
        stock="DeepFool",
        bounded=False,
        misleads=STOPS_BY_LUCK,
        needs=("gradient",),
        passes=_deepfool_passes,
        call_size=1,
    ),
)
register(
    "cw",
    Attack(
        "CW-L2",
        {"c": 1e-4, "kappa": 0.0, "steps": 1000, "lr": 0.01},
        stock="CW",
        bounded=False,
        misleads="stops when noise raises its loss, and keeps the smallest lucky miss",
        needs=("gradient",),
        passes=_cw_passes,
    ),
)
