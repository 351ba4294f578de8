"""Released names of the attacks and their scoring, which are now in `reit_audit`."""

from typing import Any

_ATTACKS = "reit_audit.attacks"


def _moved_to(module: str, names: str) -> dict[str, str]:
    return {name: f"{module}:{name}" for name in names.split()}


MODULES: dict[str, str] = {
    "reit_core.evaluation.adaptive": "reit_audit.attacks.adaptive",
    "reit_core.evaluation.apgd": "reit_audit.attacks.apgd",
    "reit_core.evaluation.ball": "reit_audit.attacks.ball",
    "reit_core.evaluation.callables": "reit_audit.callables",
    "reit_core.evaluation.catalog": "reit_audit.attacks.catalog",
    "reit_core.evaluation.cautions": "reit_audit.cautions",
    "reit_core.evaluation.comparison": "reit_audit.comparison",
    "reit_core.evaluation.curves": "reit_audit.curves",
    "reit_core.evaluation.evaluate": "reit_audit.evaluation",
    "reit_core.evaluation.gradients": "reit_audit.gradients",
    "reit_core.evaluation.images": "reit_audit.images",
    "reit_core.evaluation.onepixel": "reit_audit.attacks.onepixel",
    "reit_core.evaluation.own": "reit_audit.attacks.own",
    "reit_core.evaluation.probes": "reit_audit.attacks.probes",
    "reit_core.evaluation.results": "reit_audit.results",
    "reit_core.evaluation.sanity": "reit_audit.sanity",
    "reit_core.evaluation.session": "reit_audit.session",
    "reit_core.evaluation.square": "reit_audit.attacks.square",
    "reit_core.evaluation.stock": "reit_audit.attacks.stock",
    "reit_core.evaluation.target": "reit_audit.target",
    "reit_core.evaluation.verdicts": "reit_audit.verdicts",
}
NAMES: dict[str, dict[str, str]] = {
    "reit_core": {
        "Attack": "reit_audit:Attack",
        "Result": "reit_audit:Result",
        "accuracy_curve": "reit_audit:accuracy_curve",
        "compare": "reit_audit:compare",
        "evaluate": "reit_audit:evaluate",
        "paired_difference": "reit_audit:paired_difference",
    },
    f"{_ATTACKS}.adaptive": {
        **_moved_to(f"{_ATTACKS}.searches", "Loss Search SELECTION_DRAWS NOISY_TARGETS"),
        **_moved_to(f"{_ATTACKS}.searches", "BREAKING_DRAWS BREAKING_SHARE"),
        **_moved_to(f"{_ATTACKS}.searches", "cross_entropy dlr targeted_dlr mean_over_draws"),
        **_moved_to(f"{_ATTACKS}.eot_apgd", "soft_error"),
        **_moved_to(__name__, "eot_apgd mean_field transfer estimated_gradient"),
        **_moved_to(__name__, "wide_probes averaged_square single_square"),
    },
    f"{_ATTACKS}.catalog": {
        **_moved_to(f"{_ATTACKS}.attack", "Passes RIGHT_WHEN_CLEAN UNBROKEN"),
        **_moved_to(f"{_ATTACKS}.adaptive", "AUDIT QUERY_AUDIT"),
        **_moved_to(f"{_ATTACKS}.probes", "PROBE_WIDTH"),
        # A pickled Attack names the function that gives its cost.
        "_no_passes": f"{_ATTACKS}.attack:no_passes",
        "_queries_until_broken": f"{_ATTACKS}.attack:queries_until_broken",
        "_queries_unless_wrong": f"{_ATTACKS}.attack:queries_unless_wrong",
        "_gradient_steps": f"{_ATTACKS}.pgd:_passes",
        "_generations": f"{_ATTACKS}.onepixel:_passes",
        "_deepfool": f"{_ATTACKS}.minimum_norm:_deepfool_passes",
        "_cw": f"{_ATTACKS}.minimum_norm:_cw_passes",
        "_autoattack": f"{_ATTACKS}.autoattack:_passes",
        "_apgd_runs": f"{_ATTACKS}.searches:apgd_passes",
        "_mean_field": f"{_ATTACKS}.mean_field:_passes",
    },
    f"{_ATTACKS}.own": {
        **_moved_to(f"{_ATTACKS}.catalog", "read_attacks check_call"),
        **_moved_to(__name__, "run"),
    },
    f"{_ATTACKS}.stock": _moved_to(__name__, "run stock_attack"),
    "reit_audit.target": _moved_to("reit_audit.images", "Images"),
}


def run(attack: Any, target: Any, x: Any, y: Any, ball: Any, given: Any) -> Any:
    return attack.run(target, x, y, ball, given)


def _by_name(name: str, target: Any, x: Any, y: Any, eps: float, norm: str, /, **given: Any) -> Any:
    from reit_audit.attacks.ball import Ball
    from reit_audit.attacks.catalog import ATTACKS

    return ATTACKS[name].run(target, x, y, Ball(eps, norm), given)


def stock_attack(name: str, target: Any, x: Any, y: Any, eps: float, **given: Any) -> Any:
    return _by_name(name, target, x, y, eps, "Linf", **given)


def eot_apgd(
    target: Any, x: Any, y: Any, eps: float, steps: int, draws: int, norm: str = "Linf"
) -> list[Any]:
    return [_by_name("eot_apgd", target, x, y, eps, norm, steps=steps, draws=draws)]


def mean_field(
    target: Any,
    x: Any,
    y: Any,
    eps: float,
    steps: int,
    targets: int,
    n_queries: int,
    norm: str = "Linf",
) -> list[Any]:
    return [
        _by_name(
            "mean_field", target, x, y, eps, norm, steps=steps, targets=targets, n_queries=n_queries
        )
    ]


def transfer(
    target: Any, x: Any, y: Any, eps: float, steps: int, draws: int, norm: str = "Linf"
) -> list[Any]:
    return [_by_name("transfer", target, x, y, eps, norm, steps=steps, draws=draws)]


def estimated_gradient(
    target: Any, x: Any, y: Any, eps: float, n_queries: int, width: float, norm: str = "Linf"
) -> list[Any]:
    return [
        _by_name("estimated_gradient", target, x, y, eps, norm, n_queries=n_queries, width=width)
    ]


def wide_probes(
    target: Any,
    x: Any,
    y: Any,
    eps: float,
    n_queries: int,
    width: float,
    in_ball: bool,
    norm: str = "Linf",
) -> list[Any]:
    return [
        _by_name(
            "wide_probes",
            target,
            x,
            y,
            eps,
            norm,
            n_queries=n_queries,
            width=width,
            in_ball=in_ball,
        )
    ]


def averaged_square(
    target: Any, x: Any, y: Any, eps: float, n_queries: int, draws: int, norm: str = "Linf"
) -> list[Any]:
    return [_by_name("averaged_square", target, x, y, eps, norm, n_queries=n_queries, draws=draws)]


def single_square(
    target: Any, x: Any, y: Any, eps: float, n_queries: int, norm: str = "Linf"
) -> list[Any]:
    return [_by_name("single_square", target, x, y, eps, norm, n_queries=n_queries)]
