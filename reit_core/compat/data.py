"""Released names of the readers of data and weights."""

MODULES: dict[str, str] = {
    "reit_core.data.arrays": "reit_study.data.arrays",
    "reit_core.data.classes": "reit_study.data.classes",
    "reit_core.data.datasets": "reit_study.data.datasets",
    "reit_core.data.folders": "reit_study.data.folders",
    "reit_core.data.images": "reit_study.data.images",
    "reit_core.data.layout": "reit_study.data.layout",
    "reit_core.data.limits": "reit_study.data.limits",
    "reit_core.data.parquet": "reit_study.data.parquet",
    "reit_core.data.parts": "reit_study.data.parts",
    "reit_core.data.sources": "reit_study.data.sources",
    "reit_core.data.split": "reit_study.data.split",
    "reit_core.data.tree": "reit_study.data.tree",
    "reit_core.training.datasets": "reit_study.data.datasets",
    "reit_core.training.images": "reit_study.data.images",
    "reit_core.training.sources": "reit_study.data.sources",
}
NAMES: dict[str, dict[str, str]] = {"reit_core": {"load_data": "reit_study:load_data"}}
