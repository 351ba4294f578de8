"""`reit train`: one model, through the store."""

import filecmp
from pathlib import Path

from reit_study.experiments.fresh import begin_fresh_run, end_fresh_run
from reit_study.experiments.records import shipped_for
from reit_study.experiments.store import CHECKPOINT
from reit_study.experiments.study import Study
from reit_study.settings.fields import Settings
from reit_study.settings.profiles import changed_settings
from reit_study.settings.run import Run
from reit_support import ranks
from reit_support.outputs import Outputs


def train_command(method: str, settings: Settings, out: Path, to: Path, run: Run) -> None:
    outputs = Outputs(to.parent)
    if to.is_file():
        _check_replaceable(to, outputs, settings, out / "store")
    outputs.check(to.name)
    command = f"train {method}"
    since = begin_fresh_run(out / "store", command) if run.fresh else None
    settings = changed_settings(settings, methods=[method])
    records = None if run.fresh else shipped_for(settings)
    study = Study("train", settings, out, since, run.keep, run.ends(), records=records)
    if records is None:
        study.device  # noqa: B018  (a missing GPU stops the run before any download)
    (name,) = study.methods
    model = study.train(name)
    if ranks.rank() > 0:
        return
    if model.path is None:
        raise ValueError("We do not ship this model's weights. To train it, give --fresh.")
    outputs.write(to.name, model.path.read_bytes())
    end_fresh_run(out / "store", command)
    ((_, record, status),) = study.served.values()
    best = model.history[record["result"]["best_epoch"] - 1]
    print(
        f"{model.label} on {study.data_name}: {status}. Epoch {best['epoch']} is kept, with "
        f"{best['clean']:.1%} clean and {best['robust']:.1%} under PGD-10 on the validation split."
    )
    print(to)


def _check_replaceable(file: Path, outputs: Outputs, settings: Settings, store: Path) -> None:
    start = settings.weights and Path(settings.weights).expanduser().resolve()
    if start in (file.resolve(), file.parent.resolve()):
        raise ValueError(
            f"The run starts from {file}, and would write its result there. Choose another --out."
        )
    # A copy of a stored model is ours, even in a folder that has no list of our files.
    if any(filecmp.cmp(file, stored, shallow=False) for stored in store.glob(f"*/{CHECKPOINT}")):
        outputs.claim(file.name, file.read_bytes())
