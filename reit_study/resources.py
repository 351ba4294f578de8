"""The notebooks and data that travel with the package, and where a result came from."""

import json
import platform
import re
import subprocess
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from reit_study.settings.profiles import ALL_NOTEBOOKS
from reit_support.settings import unknown

HARNESS = Path(__file__).parent
# A wheel carries copies inside the package. A checkout has the originals beside it.
ROOT = HARNESS / "bundled" if (HARNESS / "bundled").is_dir() else HARNESS.parent
PAPER_NOTEBOOKS = ROOT / "notebooks" / "paper"
SHIPPED_RESULTS = ROOT / "data" / "results"
SHIPPED_CHECKPOINTS = ROOT / "data" / "checkpoints"
ANY_REQUEST = "any"  # for a part of index.html, whose earlier version is kept whole
_SUFFIXES = {"table": ("csv", "md", "tex"), "figure": ("png", "pdf")}


def shipped_results(profile: str) -> Path:
    """Where a profile's shipped records are, if it has any."""
    return SHIPPED_RESULTS if profile == "cpu" else SHIPPED_RESULTS / profile


def shipped_checkpoints(profile: str) -> Path:
    return SHIPPED_CHECKPOINTS / profile


def shipped_weights(name: str) -> Path:
    """The checkpoint that ships under a name such as "cpu/reit"."""
    known = shipped_names()
    if name not in known:
        raise ValueError(unknown("shipped model", name, known))
    path = SHIPPED_CHECKPOINTS / f"{name}.safetensors"
    if not path.is_file():
        raise FileNotFoundError(
            f"The weights {name} are too large to be installed with the package. Clone the "
            f"repository, and load its file data/checkpoints/{name}.safetensors with "
            "reit_core.load_checkpoint, or give that path to the command."
        )
    return path


def shipped_names() -> list[str]:
    """They come from the lists of checksums, which a wheel has even where it lacks the weights."""
    return [
        f"{sums.parent.name}/{Path(file).stem}"
        for sums in sorted(SHIPPED_CHECKPOINTS.glob("*/SHA256SUMS"))
        for file in sums.read_text(encoding="utf-8").split()[1::2]
    ]


def notebook_file(name: str) -> Path:
    """One of the paper's notebooks by its name, or the user's own by its path."""
    if name in ALL_NOTEBOOKS:
        return PAPER_NOTEBOOKS / f"{name}.ipynb"
    path = Path(name).expanduser()
    if path.suffix not in (".ipynb", ".py"):
        raise ValueError(f"{unknown('notebook', name, ALL_NOTEBOOKS)} Your own is PATH.ipynb.")
    if not path.is_file():
        raise FileNotFoundError(f"There is no notebook {name}.")
    return path


def reported(table: str) -> dict[str, Any]:
    """The paper's numbers for "table_s1" or "table_s2"."""
    return json.loads((ROOT / "data" / "reported" / f"{table}.json").read_text(encoding="utf-8"))


@cache
def versions() -> dict[str, str]:
    libraries = ("torch", "timm", "torchattacks", "torchvision", "numpy")
    return {"python": platform.python_version()} | {n: metadata.version(n) for n in libraries}


@cache
def commit() -> str | None:
    """The commit of a checkout, or of an install from a git URL."""
    with suppress(OSError, KeyError, subprocess.CalledProcessError, metadata.PackageNotFoundError):
        if (ROOT / ".git").exists():
            command = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
            described = subprocess.check_output(command, cwd=ROOT, stderr=subprocess.DEVNULL)
            return described.decode().strip()
        origin = metadata.distribution("reit-core").read_text("direct_url.json") or "{}"
        return json.loads(origin)["vcs_info"]["commit_id"][:12]
    return None


def planned_files(name: str, code: str) -> list[str]:
    """The files that a notebook's code names, so that a clash with a user's is found early."""
    calls = re.findall(r"""report\.(?:lead_)?(table|figure)\(\s*(?:name=)?["'](.+?)["']""", code)
    files = [f"{kind}s/{stem}.{suffix}" for kind, stem in calls for suffix in _SUFFIXES[kind]]
    return [*files, f"pages/{name}.json", f"results/{name}.json"]
