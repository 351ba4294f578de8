"""Released names of a study, its store and its report."""

MODULES: dict[str, str] = {
    "reit_core.evaluation.flops": "reit_study.experiments.flops",
    "reit_core.study.dry_run": "reit_study.experiments.dry_run",
    "reit_core.study.models": "reit_study.experiments.models",
    "reit_core.study.pages": "reit_study.report.pages",
    "reit_core.study.plots": "reit_study.report.plots",
    "reit_core.study.report": "reit_study.report.report",
    "reit_core.study.resources": "reit_study.resources",
    "reit_core.study.shipped": "reit_study.experiments.shipped",
    "reit_core.study.speed": "reit_study.experiments.speed",
    "reit_core.study.store": "reit_study.experiments.store",
    "reit_core.study.study": "reit_study.experiments.study",
    "reit_core.study.tables": "reit_study.report.tables",
    "reit_core.study.verdicts": "reit_study.report.verdicts",
}
NAMES: dict[str, dict[str, str]] = {}
