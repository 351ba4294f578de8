"""Released names of the token layer and the trainers."""

MODULES: dict[str, str] = {
    "reit_core.aliases": "reit_core.compat",
}
NAMES: dict[str, dict[str, str]] = {
    "reit_core.compat": {
        "Aliases": "reit_core.compat:ReleasedPaths",
        "MOVED": "reit_core.compat:MODULES",
    },
}
