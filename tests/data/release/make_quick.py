"""Writes quick/ beside it. Run it in a checkout of commit ad4df92, with that code importable.

It holds a training under that commit's own quick profile, the records of a tiny audit, and the
record of the timings that it shipped.
"""

import json
import shutil
import tempfile
from pathlib import Path

from reit_core.study.profiles import profile_settings
from reit_core.study.study import Study

QUICK = Path(__file__).parent / "quick"
SMALL = {"backbone": "swin_micro", "train_images": 32}
AUDIT = {"max_steps": 2, "validation_images": 8, "images": 4, "query_images": 4, "queries": 10}
AUDIT |= {"audit_images": 4, "sweep_images": 4, "audit_steps": 2, "audit_draws": 2, "draws": 2}

Study("train", profile_settings("quick", **SMALL), QUICK).train("vanilla")
next(QUICK.rglob(".lock")).unlink()

with tempfile.TemporaryDirectory() as out:
    notebook = Path("notebooks/paper/audit.py").read_text(encoding="utf-8")
    first, start, rest = notebook.partition("# %%\nfrom reit_core")
    variables = {"profile": "quick", "out": out} | AUDIT
    code = "\n" * first.count("\n") + start + rest
    exec(compile(code, "notebooks/paper/audit.py", "exec"), variables)
    shutil.copytree(Path(out, "results"), QUICK / "results")

timings = Path(shutil.copy("data/results/cost.json", QUICK / "results"))
for key in json.loads(timings.read_text(encoding="utf-8"))["records"].values():
    shutil.copy(f"data/results/records/{key}.json", QUICK / "results" / "records")
