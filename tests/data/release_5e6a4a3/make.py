"""Writes the study beside it. Run it with the code of commit 5e6a4a3 importable."""

import runpy
import shutil
from contextlib import suppress
from pathlib import Path

from reit_study.experiments.study import Study
from reit_study.settings.profiles import profile_settings

HERE = Path(__file__).parent
FIRST = runpy.run_path(str(HERE.parent / "release" / "make.py"))

study = Study("finished", profile_settings("quick", **FIRST["SETTINGS"]), HERE / "study")
study.attack(study.train("vanilla"), "fgsm", 20)
study.finish()
with suppress(KeyboardInterrupt), FIRST["interrupted_after"](3):
    study.train("reit")

for unneeded in ("pages", "store/starts"):
    shutil.rmtree(HERE / "study" / unneeded)
for path in [*HERE.rglob(".lock"), *HERE.rglob("*.previous.*")]:
    path.unlink()
