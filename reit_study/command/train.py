"""`reit train`: one model, through the store."""

import filecmp
from pathlib import Path

from reit_study.experiments.fresh import begin_fresh_run, end_fresh_run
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
    since = begin_fresh_run(out, command) if run.fresh else None
    settings = changed_settings(settings, methods=[method])
    study = Study("train", settings, out, since, run.keep, run.ends())
    (name,) = study.methods
    model = study.train(name)
    if ranks.rank() > 0:
        return
    assert model.path is not None
    outputs.write(to.name, model.path.read_bytes())
    end_fresh_run(out, command)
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
