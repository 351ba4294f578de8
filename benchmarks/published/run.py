"""The audit beside other attacks, on models that others trained and others broke.

    python benchmarks/published/run.py FOLDER                   # every job, then the table
    python benchmarks/published/run.py FOLDER wong:adaptive     # only the jobs that are named

Each job runs on one thread and is saved in `--out`, so that a run can be resumed or spread over
processes. It has a call of `evaluate` to itself, or it would join `adaptive`'s worst case.
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from models import TASKS, Ensemble
from rivals import bandits, every_subset

from reit_audit import Attack, evaluate
from reit_support.files import write_atomically

DRAWS = 200  # so that scoring adds about 0.1 points of noise on 200 images
RIVALS = {"bandits": Attack("Bandits", search=bandits, sees="logits"), "subsets": every_subset}
JOBS = [
    *(f"{task}:{attack}" for task in TASKS for attack in ("clean", "adaptive", "autoattack")),
    *(f"{task}:{attack}" for task in TASKS for attack in ("query_adaptive", "label_adaptive")),
    "noise:bandits",
    "ensemble:subsets",
]


def measure(folder: Path, task: str, attack: str, count: int) -> dict[str, Any]:
    model, images, labels, eps = TASKS[task](folder)
    x, y = images[:count], labels[:count]
    attacks = {attack: RIVALS[attack]} if attack in RIVALS else attack
    draws = 20 if isinstance(model, Ensemble) else DRAWS  # an ensemble is scored exactly, below
    options: dict[str, Any] = {"draws": draws, "keep_images": True, "progress": False}
    start = time.process_time()
    result = evaluate(model, x, y, attacks=attacks, eps=eps, **options)[attack]
    seconds = time.process_time() - start
    outcomes: Any = result.outcomes
    if isinstance(model, Ensemble):
        outcomes = model.exact_accuracy(result.adversarial, y)
    return {"outcomes": outcomes.tolist(), "seconds": seconds, "result": result.to_dict()}


def row(file: Path) -> dict[str, Any]:
    task, attack, count = file.stem.split("-")
    job = json.loads(file.read_text())
    spent = job["result"]["spent"]
    return {
        "model": task,
        "attack": attack,
        "images": count,
        "accuracy": round(100 * sum(job["outcomes"]) / int(count), 1),
        "forward": round(spent["queries"] + spent["selection"] + spent.get("checks", 0)),
        "backward": round(spent["gradients"]),
        "CPU seconds": round(job["seconds"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="holds the models and their images")
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="MODEL:ATTACK")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"There is no job {', '.join(unknown)}. Choose from {', '.join(JOBS)}.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for task, attack in (job.split(":") for job in given.jobs):
        file = given.out / f"{task}-{attack}-{given.images}.json"
        if not file.exists():
            write_atomically(file, json.dumps(measure(given.folder, task, attack, given.images)))
    print("Accuracy is in percent, and passes are for one image.")
    print(pd.DataFrame(map(row, sorted(given.out.glob("*.json")))).to_string(index=False))
