"""`reit reproduce`: run the notebooks, and write the page of their findings."""

import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from reit_study.command.kernel import Launch, execute
from reit_study.command.notebooks import newer_script, read_notebook
from reit_study.experiments.fresh import begin_fresh_run, end_fresh_run
from reit_study.report.pages import write_pages
from reit_study.resources import ANY_REQUEST, notebook_file, planned_files
from reit_study.settings.profiles import profile_settings
from reit_study.settings.run import STARTED_VARIABLE, Run, usable_cores
from reit_support import ranks
from reit_support.files import read_json
from reit_support.outputs import Outputs
from reit_support.progress import duration_text, is_first_rank, notice, say
from reit_support.seeds import digest
from reit_support.stopping import OutOfTime, stop_requests

TIMED = "cost"  # the notebook that needs the machine to itself
LONGEST = ("table_s1", "audit", "controls", "ablations", "backbones", "pretrained")
_HOW_IT_RUNS = Run.model_fields.keys() - {"records"}  # these change no result
# A CPU takes about as long for an image in any batch, and would take long to time a large one.
_SMALL_BATCHES = {"batch_size": 8, "eval_batch_size": 8, "validation_images": 8}
_WRITING_PAGES = threading.Lock()


def reproduce(names: list[str], parameters: dict[str, Any], out: Path, jobs: int = 1) -> None:
    """Execute each notebook into `out`, and write index.html. Under torchrun, rank 0 writes.

    A name is one of the paper's notebooks, or the path of the user's own. Up to `jobs` of them
    run at once, each on its share of the cores.
    """
    paths = _notebooks(names)
    if jobs > 1 and ranks.launched() > 1:
        raise ValueError("Under torchrun, notebooks run one at a time. Leave out --jobs.")
    if is_first_rank():
        for path in paths:
            _check_outputs(path, Outputs(out))
    command = " ".join(["reproduce", *names])
    began = begin_fresh_run(out / "store", command) if parameters.get("fresh") else time.time()
    together = [path for path in paths if jobs == 1 or path.stem != TIMED]
    if jobs > 1:  # start the long ones first, so that no core is idle at the end
        together.sort(key=lambda path: path.stem not in LONGEST)
    for group in (together, [path for path in paths if path not in together]):
        if group:
            _run_group(group, parameters, out, min(jobs, len(group)), began)
    if is_first_rank():
        end_fresh_run(out / "store", command)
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
            _run_notebook(path, parameters, Outputs(out, began), launch)
        except BaseException as error:
            errors.append(error)
            if not isinstance(error, OutOfTime):  # at the time limit each stops by itself
                launch.stop.set()

    with stop_requests() as stop, ThreadPoolExecutor(jobs) as pool:
        for path in paths:
            pool.submit(run, path, Launch(variables, stop, in_company=jobs > 1))
    if errors:
        raise errors[0]


def _run_notebook(path: Path, parameters: dict[str, Any], outputs: Outputs, launch: Launch) -> None:
    if launch.stop.is_set():  # before its earlier pages are cleared
        raise KeyboardInterrupt
    say(f"{path.stem} ...")
    start, copy = time.monotonic(), f"notebooks/{path.stem}"
    settings = digest(sorted(item for item in parameters.items() if item[0] not in _HOW_IT_RUNS))
    request = digest(settings, _code(path))

    def save(text: str) -> Path:
        executed = outputs.write(f"{copy}.ipynb", text, request)
        with _WRITING_PAGES:
            write_pages(outputs, executed, request, settings)
        return executed

    if is_first_rank():  # or a run that fails would show the last one's findings
        outputs.clear(f"{copy}.html", request)
        outputs.clear(f"pages/{path.stem}.json", ANY_REQUEST)
    execute(
        path, parameters | {"out": str(outputs.folder)}, save if is_first_rank() else None, launch
    )
    say(f"  {path.stem} done in {duration_text(time.monotonic() - start)}")


def dry_run(names: list[str], parameters: dict[str, Any]) -> None:
    """Print how long each notebook should take from nothing. A shared result counts once."""
    if ranks.launched() > 1:
        raise ValueError("--dry-run times one device. Run it without torchrun.")
    settings = {key: value for key, value in parameters.items() if key not in Run.model_fields}
    device = "one device"
    if profile_settings(**settings).device.startswith("cuda") and not torch.cuda.is_available():
        say("There is no GPU here, so the stages are timed on the CPU, in small batches.")
        parameters, device = _SMALL_BATCHES | parameters | {"device": "cpu"}, "this CPU"
    seen: dict[str, float] = {}
    lines = [f"{'':<12}{'trainings':>20}{'attacks':>20}{'other':>20}"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results")
        for path in _notebooks(names):
            notice(f"timing {path.stem} ...")
            execute(path, parameters | {"out": folder, "dry_run": True}, None)
            stages: dict[str, list[float]] = {"train": [], "attack": [], "measure": []}
            for key in read_json(results / f"{path.stem}.json", "study")["records"].values():
                record = read_json(results / "records" / f"{key}.json", "record")
                if key not in seen:
                    stages[record["request"]["kind"]].append(record["seconds"])
                    seen[key] = record["seconds"]
            cells = (f"{len(each)} in {duration_text(sum(each))}" for each in stages.values())
            lines.append(f"{path.stem:<12}{''.join(f'{cell:>20}' for cell in cells)}")
    print(*lines, sep="\n")
    print(
        f"Expected total: {duration_text(sum(seen.values()))} on {device}, if attacks that stop "
        "early run on for half of the images."
    )


def _notebooks(names: list[str]) -> list[Path]:
    """Find the notebooks' files, and check them all before the first one runs."""
    paths = list(dict.fromkeys(map(notebook_file, names)))
    for path in paths:
        read_notebook(path)
        if script := newer_script(path):
            say(f"{script} is newer than the notebook that it is paired with, so it is what runs.")
        if sum(other.stem == path.stem for other in paths) > 1:
            raise ValueError(f"Two notebooks are called {path.stem}, and would share their pages.")
    return paths


def _code(notebook: Path) -> str:
    return "\n".join(cell.source for cell in read_notebook(notebook).cells)


def _check_outputs(notebook: Path, outputs: Outputs) -> None:
    copy = f"notebooks/{notebook.stem}"
    executed = outputs.folder / f"{copy}.ipynb"
    if executed.resolve() in (notebook.resolve(), notebook.with_suffix(".ipynb").resolve()):
        raise ValueError(f"The run would write over {executed}. Choose another --out.")
    planned = planned_files(notebook.stem, _code(notebook))
    outputs.check("index.html", f"{copy}.ipynb", f"{copy}.html", *planned)
