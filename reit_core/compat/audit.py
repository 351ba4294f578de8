"""Released names of the attacks and their scoring, which are now in `reit_audit`."""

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
    }
}
