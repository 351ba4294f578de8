"""`reit reproduce`: run the notebooks, and write the page of their findings."""

import os
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from reit_core.runtime.deadline import OutOfTime
from reit_core.runtime.files import read_json
from reit_core.runtime.progress import notice
from reit_core.runtime.signals import stop_requests
from reit_study.command.kernel import Launch, execute, read_notebook, say
from reit_study.experiments.fresh import begin_fresh_run, end_fresh_run
from reit_study.resources import notebook_file
from reit_study.settings.run import STARTED_VARIABLE, usable_cores

TIMED = "cost"  # the notebook that needs the machine to itself
LONGEST = ("table_s1", "audit", "ablations", "backbones", "pretrained")
_WRITING_PAGES = threading.Lock()


def reproduce(names: list[str], parameters: dict[str, Any], out: Path, jobs: int = 1) -> None:
    """Execute each notebook into `out`, and write index.html. Under torchrun, rank 0 writes.

    A name is one of the paper's notebooks, or the path of the user's own. Up to `jobs` of them
    run at once, each on its share of the cores.
    """
    paths = _notebooks(names)
    if jobs > 1 and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("Under torchrun, notebooks run one at a time. Leave out --jobs.")
    command = " ".join(["reproduce", *names])
    began = begin_fresh_run(out, command) if parameters.get("fresh") else time.time()
    together = [path for path in paths if jobs == 1 or path.stem != TIMED]
    if jobs > 1:  # start the long ones first, so that no core is idle at the end
        together.sort(key=lambda path: path.stem not in LONGEST)
    for group in (together, [path for path in paths if path not in together]):
        if group:
            _run_group(group, parameters, out, min(jobs, len(group)), began)
    if _writes():
        end_fresh_run(out, command)
        print(out / "index.html")


def _run_group(
    paths: list[Path], parameters: dict[str, Any], out: Path, jobs: int, began: float
) -> None:
    """Run `jobs` notebooks at a time. An error is raised once the others have stopped."""
    variables = {STARTED_VARIABLE: repr(began)}
    if jobs > 1:
        variables["OMP_NUM_THREADS"] = str(max(usable_cores() // jobs, 1))
    errors: list[BaseException] = []

    def run(path: Path, launch: Launch) -> None:
        if errors:
            return
        try:
            _run_notebook(path, parameters, out, launch)
        except BaseException as error:
            errors.append(error)
            if not isinstance(error, OutOfTime):  # at the time limit each stops by itself
                launch.stop.set()

    with stop_requests() as stop, ThreadPoolExecutor(jobs) as pool:
        for path in paths:
            pool.submit(run, path, Launch(variables, stop, in_company=jobs > 1))
    if errors:
        raise errors[0]


def _run_notebook(path: Path, parameters: dict[str, Any], out: Path, launch: Launch) -> None:
    if launch.stop.is_set():  # before its earlier pages are cleared
        raise KeyboardInterrupt
    say(f"{path.stem} ...")
    start = time.monotonic()
    executed = _cleared_place(out, path) if _writes() else None
    try:
        execute(path, parameters | {"out": str(out)}, executed, launch)
    finally:
        if executed is not None and executed.exists():
            with _WRITING_PAGES:
                _write_pages(executed, out)
    say(f"  {path.stem} done in {_duration(time.monotonic() - start)}")


def _writes() -> bool:
    return os.environ.get("RANK", "0") == "0"


def dry_run(names: list[str], parameters: dict[str, Any]) -> None:
    """Print how long each notebook should take from nothing. A shared result counts once."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError("--dry-run times one device. Run it without torchrun.")
    seen: dict[str, float] = {}
    lines = [f"{'':<12}{'training':>12}{'attacks':>12}{'other':>12}"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        for path in _notebooks(names):
            notice(f"timing {path.stem} ...")
            execute(path, parameters | {"out": folder, "dry_run": True}, None)
            stages = {"train": 0.0, "attack": 0.0, "measure": 0.0}
            for key in read_json(results / f"{path.stem}.json", "study")["records"].values():
                record = read_json(results / "records" / f"{key}.json", "record")
                if key not in seen:
                    stages[record["request"]["kind"]] += record["seconds"]
                    seen[key] = record["seconds"]
            times = "".join(f"{_duration(seconds):>12}" for seconds in stages.values())
            lines.append(f"{path.stem:<12}{times}")
    print(*lines, sep="\n")
    print(
        f"Expected total: {_duration(sum(seen.values()))} on one device, if attacks that stop "
        "early run on for half of the images."
    )


def _notebooks(names: list[str]) -> list[Path]:
    """Find the notebooks' files, and check them all before the first one runs."""
    paths = list(dict.fromkeys(map(notebook_file, names)))
    for path in paths:
        read_notebook(path)
        if sum(other.stem == path.stem for other in paths) > 1:
            raise ValueError(f"Two notebooks are called {path.stem}, and would share their pages.")
    return paths


def _cleared_place(out: Path, notebook: Path) -> Path:
    """Remove the notebook's old pages, and return the path for its executed copy."""
    executed = out / "notebooks" / f"{notebook.stem}.ipynb"
    if executed.resolve() in (notebook.resolve(), notebook.with_suffix(".ipynb").resolve()):
        raise ValueError(f"The run would write over {executed}. Choose another --out.")
    executed.parent.mkdir(parents=True, exist_ok=True)
    executed.with_suffix(".html").unlink(missing_ok=True)
    (out / "pages" / f"{notebook.stem}.json").unlink(missing_ok=True)
    return executed


def _write_pages(executed: Path, out: Path) -> None:
    """A page that fails must neither end the run nor hide the notebook's own error."""
    from reit_study.report.pages import render_notebook, write_index  # slow, and kernels need none

    for page, write in (
        (executed.with_suffix(".html"), lambda: render_notebook(executed)),
        (out / "index.html", lambda: write_index(out)),
    ):
        try:
            write()
        except Exception as error:  # nbconvert's failures have no common base
            notice(f"Warning: {page} was not written ({type(error).__name__}: {error}).")


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
