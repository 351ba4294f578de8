"""`reit train`: one model, through the store."""

from pathlib import Path

from reit_core.runtime import ranks
from reit_core.runtime.files import write_atomically
from reit_study.experiments.fresh import begin_fresh_run, end_fresh_run
from reit_study.experiments.study import Study
from reit_study.settings.profiles import Settings, changed_settings


def train_command(
    method: str, settings: Settings, out: Path, fresh: bool, to: Path, keep: str | None = None
) -> None:
    command = f"train {method}"
    since = begin_fresh_run(out, command) if fresh else None
    study = Study("train", changed_settings(settings, methods=[method]), out, since, keep)
    (name,) = study.methods
    model = study.train(name)
    if ranks.rank() > 0:
        return
    assert model.path is not None
    write_atomically(to, model.path.read_bytes())
    end_fresh_run(out, command)
    ((_, record, status),) = study.served.values()
    best = model.history[record["result"]["best_epoch"] - 1]
    print(
        f"{model.label} on {study.data_name}: {status}. Epoch {best['epoch']} is kept, with "
        f"{best['clean']:.1%} clean and {best['robust']:.1%} under PGD-10 on the validation split."
    )
    print(to)
