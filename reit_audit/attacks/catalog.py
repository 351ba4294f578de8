"""Every attack as one object: its defaults, cost and bound, and how to run it.

Importing this needs no torch, so that the command line starts at once.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from pydantic import create_model

from reit_core.runtime.settings import Count, Number, StrictSettings, unknown

if TYPE_CHECKING:
    from torch import Tensor

    from reit_audit.attacks.ball import Ball
    from reit_audit.target import Target

Values = Mapping[str, Any]
RIGHT_WHEN_CLEAN = 0.75  # the assumed share of images that need any attack
UNBROKEN = 0.5  # the assumed share of images on which an attack that stops early runs on


class Passes(NamedTuple):
    """For one image. An input gradient includes its forward pass."""

    forward: float = 0
    gradient: float = 0


def _no_passes(settings: Values, classes: int, random: bool) -> Passes:
    return Passes()


@dataclass(frozen=True)
class Attack:
    """For an attack of your own, give a `label` and either `search` or `images`.

    `search(model, images, labels, eps, **settings)` returns images. With `sees="logits"` the model
    gives it no gradient, and it joins `query_adaptive`. With `bounded=False` it may leave the ε
    ball, and joins no worst case.
    """

    label: str
    defaults: dict[str, Any] = field(default_factory=dict)
    stock: str | None = None  # the class in torchattacks; the defaults are its arguments
    sees: str = "weights"  # or "logits"
    bounded: bool = True  # within the ε ball
    misleads: str | None = None  # how, on a random model
    search: Callable[..., Any] | str | None = None  # a text names a function of adaptive.py
    images: Any = field(default=None, repr=False, compare=False)  # made elsewhere
    parts: tuple[str, ...] = ()  # a worst case runs those of these whose needs are met
    needs: tuple[str, ...] = ()  # of "gradient", "mean field" and "surrogates"
    passes: Callable[[Values, int, bool], Passes] = field(default=_no_passes, repr=False)
    call_size: int | None = None  # images in each call, if it ignores the batch size
    float16: bool = False  # whether its search may run in float16
    reserves: tuple[str, ...] = ()  # further parts, which most models do not call for

    def __post_init__(self) -> None:
        if self.sees not in ("weights", "logits", "nothing"):
            raise ValueError(f'An attack sees "weights" or "logits", not {self.sees!r}.')

    @property
    def is_own(self) -> bool:
        """Whether it is a user's."""
        return callable(self.search) or self.images is not None

    def cost(
        self, settings: Values | None = None, classes: int = 10, random: bool = True
    ) -> Passes:
        """What it is expected to spend on an image. A worst case spends what its parts do."""
        return self.passes({**self.defaults, **(settings or {})}, classes, random)

    def run(
        self, target: "Target", x: "Tensor", y: "Tensor", ball: "Ball", settings: Values
    ) -> "Tensor":
        """The attacked images."""
        from reit_audit.attacks import adaptive, own, stock

        if callable(self.search):
            return own.run(self, target, x, y, ball, settings)
        if self.search is not None:
            search = getattr(adaptive, self.search)
            return search(target, x, y, ball.eps, norm=ball.norm, **settings)[0]
        if self.stock is not None:
            return stock.run(self, target, x, y, ball, settings)
        return x


def _gradient_steps(settings: Values, classes: int, random: bool) -> Passes:
    draws = settings.get("eot_iter", 1) if random else 1
    return Passes(gradient=settings.get("steps", 1) * draws)


def _queries_until_broken(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * UNBROKEN)


def _queries_unless_wrong(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * RIGHT_WHEN_CLEAN)


def _generations(settings: Values, classes: int, random: bool) -> Passes:
    genes = 5 * settings["pixels"]
    members = max(settings["popsize"] // genes, 1) * genes
    return Passes(members + (members + 1) * settings["steps"] * 0.6)  # few images break early


def _deepfool(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=min(settings["steps"], 5) * classes * UNBROKEN)


def _cw(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * UNBROKEN)


def _autoattack(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(settings["n_queries"] * UNBROKEN, (10 + 30 * (classes - 1)) * UNBROKEN)


def _apgd_runs(settings: Values, classes: int, random: bool) -> Passes:
    return Passes(gradient=settings["steps"] * (3 * settings["draws"] if random else 2) * UNBROKEN)


def _mean_field(settings: Values, classes: int, random: bool) -> Passes:
    runs = 1 + min(settings["targets"], classes - 1)
    return Passes(settings["n_queries"] * UNBROKEN, settings["steps"] * runs * UNBROKEN)


def _stock_gradient(label: str, stock: str, defaults: dict[str, Any], **rest: Any) -> Attack:
    rest = {"passes": _gradient_steps} | rest
    return Attack(label, defaults, stock, needs=("gradient",), **rest)


_LUCKY = "takes one lucky miss for success and stops"
_STEP = {"alpha": None}  # ε/4, which is the paper's 2/255 at 8/255
_QUERIES = {"n_queries": 5000}
PROBE_WIDTH = 0.08  # chosen on validation images
AUDIT = ("eot_apgd", "mean_field", "averaged_square")
QUERY_AUDIT = ("wide_probes", "averaged_square", "single_square")

ATTACKS = {
    "clean": Attack("clean", sees="nothing"),
    "fgsm": _stock_gradient("FGSM", "FGSM", {}),
    "mifgsm": _stock_gradient("MI-FGSM", "MIFGSM", _STEP | {"steps": 5, "decay": 1.0}),
    "pgd": _stock_gradient("PGD-10", "PGD", _STEP | {"steps": 10}),
    "pgd20": _stock_gradient("PGD-20", "PGD", _STEP | {"steps": 20}),
    "eot_pgd": _stock_gradient("EoT PGD-10", "EOTPGD", _STEP | {"steps": 10, "eot_iter": 2}),
    "eot_pgd20": _stock_gradient("EoT PGD-20", "EOTPGD", _STEP | {"steps": 20, "eot_iter": 2}),
    "onepixel": Attack(
        "OnePixel",
        {"pixels": 1, "steps": 10, "popsize": 10},
        stock="OnePixel",
        sees="logits",
        bounded=False,
        misleads=_LUCKY,
        passes=_generations,
        float16=True,
    ),
    "square": Attack(
        "Square",
        _QUERIES | {"n_restarts": 1, "p_init": 0.8, "loss": "margin", "resc_schedule": True},
        stock="Square",
        sees="logits",
        misleads=_LUCKY,
        passes=_queries_until_broken,
        float16=True,
    ),
    "deepfool": _stock_gradient(
        "DeepFool",
        "DeepFool",
        {"steps": 50, "overshoot": 0.02},
        bounded=False,
        misleads=_LUCKY,
        passes=_deepfool,
        call_size=1,
    ),
    "cw": _stock_gradient(
        "CW-L2",
        "CW",
        {"c": 1e-4, "kappa": 0.0, "steps": 1000, "lr": 0.01},
        bounded=False,
        misleads="stops when noise raises its loss, and keeps the smallest lucky miss",
        passes=_cw,
    ),
    "autoattack": _stock_gradient(
        "AutoAttack (10-step APGD)",
        "AutoAttack",
        {"n_queries": 100},  # of its Square stage, as in the authors' released evaluation
        misleads="drops each image at its first lucky miss",
        passes=_autoattack,
    ),
    "eot_apgd": Attack(
        "EoT-APGD",
        {"steps": 100, "draws": 20},
        search="eot_apgd",
        needs=("gradient",),
        passes=_apgd_runs,
    ),
    "mean_field": Attack(
        "mean-field transfer",
        {"steps": 100, "targets": 9} | _QUERIES,
        search="mean_field",
        needs=("gradient", "mean field"),
        passes=_mean_field,
    ),
    "estimated_gradient": Attack(
        "estimated gradient",
        {"n_queries": 40_000, "width": PROBE_WIDTH},  # enough for every pixel at 32 px
        search="estimated_gradient",
        passes=_queries_until_broken,
    ),
    "transfer": Attack(
        "transfer from surrogates",
        {"steps": 100, "draws": 20},
        search="transfer",
        needs=("surrogates",),
        passes=_apgd_runs,
    ),
    "averaged_square": Attack(
        "averaged Square",
        _QUERIES | {"draws": 10},
        sees="logits",
        search="averaged_square",
        passes=_queries_unless_wrong,
    ),
    "single_square": Attack(
        "Square without early stop",
        _QUERIES,
        sees="logits",
        search="single_square",
        passes=_queries_unless_wrong,
    ),
    "wide_probes": Attack(
        "wide probes",
        _QUERIES | {"width": PROBE_WIDTH, "in_ball": False},
        sees="logits",
        search="wide_probes",
        passes=_queries_unless_wrong,
    ),
    "adaptive": Attack(
        "adaptive (worst case)", parts=AUDIT, reserves=("estimated_gradient", "transfer")
    ),
    "query_adaptive": Attack(
        "query-only (worst case)", _QUERIES | {"in_ball": False}, sees="logits", parts=QUERY_AUDIT
    ),
}

_TYPES: dict[type, Any] = {int: Count, float: Number, type(None): Number | None}


def resolve_settings(
    names: Sequence[str],
    overrides: Mapping[str, Values],
    attacks: Mapping[str, Attack] = ATTACKS,
) -> dict[str, dict[str, Any]]:
    """The checked settings of each named attack, its parts, and those reserves that are given any.

    What is given for a worst case goes to each part that has such a setting, and it keeps none.
    """
    for name in (*names, *overrides):
        if name not in attacks:
            raise ValueError(unknown("attack", name, attacks))
    given = {name: dict(values) for name, values in overrides.items()}
    parts = [part for name in names for part in attacks[name].parts]
    parts += [part for name in names for part in attacks[name].reserves if given.get(part)]
    for name in [name for name in overrides if attacks[name].parts]:
        worst_case = attacks[name]
        if given[name] and not worst_case.defaults:
            listed = ", ".join(worst_case.parts)
            raise ValueError(f"`{name}` has no settings of its own. Set those of {listed}.")
        checked = _checked(name, worst_case, given[name])
        for part in worst_case.parts if name in names else ():
            shared = given[name].keys() & attacks[part].defaults.keys()
            given[part] = given.get(part, {}) | {key: checked[key] for key in shared}
    return {
        name: {} if attacks[name].parts else _checked(name, attacks[name], given.get(name, {}))
        for name in (*names, *parts)
    }


def _checked(name: str, attack: Attack, given: dict[str, Any]) -> dict[str, Any]:
    if callable(attack.search):  # its own signature decides
        return attack.defaults | given
    fields: dict[str, Any] = {
        key: (_TYPES.get(type(value), type(value)), value) for key, value in attack.defaults.items()
    }
    try:
        return create_model(name, __base__=StrictSettings, **fields).read(given).model_dump()
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
