"""The audit beside other attacks, on models that others trained and others broke.

    python benchmarks/published/run.py FOLDER                   # every job, then the table
    python benchmarks/published/run.py FOLDER wong:adaptive     # only the jobs that are named

A job is MODEL:ATTACK under L∞, or MODEL:ATTACK:EPS under L2. Each runs on one thread and is saved
in `--out`, so that a run can be resumed or spread over processes. It has a call of `evaluate` to
itself, or it would join `adaptive`'s worst case.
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
from reit_study.resources import commit
from reit_support.devices import describe
from reit_support.files import write_atomically

DRAWS = 200  # so that scoring adds about 0.1 points of noise on 200 images
RIVALS = {"bandits": Attack("Bandits", search=bandits, sees="logits"), "subsets": every_subset}
L2_RADII = {
    "mnist_cnn_a": (1.5, 2),
    "cifar_cnn_a": (0.25, 0.5),
    "wong": (1.5, 2),
    "trades": (1.5, 2),
}
JOBS = [
    *(f"{task}:{attack}" for task in TASKS for attack in ("clean", "adaptive", "autoattack")),
    *(f"{task}:{attack}" for task in TASKS for attack in ("query_adaptive", "label_adaptive")),
    "noise:bandits",
    "ensemble:subsets",
    *(
        f"{task}:{attack}:{eps}"
        for task, radii in L2_RADII.items()
        for eps in radii
        for attack in ("adaptive", "autoattack")
    ),
]


def measure(folder: Path, job: str, count: int) -> dict[str, Any]:
    task, attack, *radius = job.split(":")
    model, images, labels, eps = TASKS[task](folder)
    x, y = images[:count], labels[:count]
    attacks = {attack: RIVALS[attack]} if attack in RIVALS else attack
    draws = 20 if isinstance(model, Ensemble) else DRAWS  # an ensemble is scored exactly, below
    options: dict[str, Any] = {"draws": draws, "keep_images": True, "progress": False}
    options |= {"norm": "L2", "eps": float(radius[0])} if radius else {"eps": eps}
    start = time.process_time()
    result = evaluate(model, x, y, attacks=attacks, **options)[attack]
    seconds = time.process_time() - start
    outcomes: Any = result.outcomes
    if isinstance(model, Ensemble):
        outcomes = model.exact_accuracy(result.adversarial, y)
    return {
        "model": task,
        **{key: getattr(result, key) for key in ("attack", "norm", "eps", "settings", "spent")},
        "seconds": round(seconds, 1),
        "hardware": describe(x.device),
        "commit": commit(),
        "outcomes": outcomes.tolist(),
    }


def row(file: Path) -> dict[str, Any]:
    job = json.loads(file.read_text())
    spent, outcomes = job["spent"], job["outcomes"]
    return {key: job[key] for key in ("model", "norm", "eps", "attack")} | {
        "images": len(outcomes),
        "accuracy": round(100 * sum(outcomes) / len(outcomes), 1),
        "forward": round(spent["queries"] + spent["selection"] + spent.get("checks", 0)),
        "backward": round(spent["gradients"]),
        "CPU seconds": round(job["seconds"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="holds the models and their images")
    parser.add_argument("jobs", nargs="*", default=JOBS, metavar="JOB")
    parser.add_argument("--images", type=int, default=200)
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    given = parser.parse_args()
    if unknown := set(given.jobs) - set(JOBS):
        parser.error(f"There is no job {', '.join(unknown)}. Choose from {', '.join(JOBS)}.")
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for job in given.jobs:
        file = given.out / f"{job.replace(':', '-')}-{given.images}.json"
        if not file.exists():
            write_atomically(file, json.dumps(measure(given.folder, job, given.images)) + "\n")
    print("Accuracy is in percent, and passes are for one image.")
    table = pd.DataFrame(map(row, given.out.glob("*.json")))
    print(table.sort_values(["norm", "model", "eps", "attack"]).to_string(index=False))
