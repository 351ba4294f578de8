"""`reit audit`: audit a checkpoint or a model from a Python file, and write the page."""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import nn

from reit_audit.abstaining import read_abstain
from reit_audit.attacks.catalog import resolve_settings
from reit_audit.auditing.run import MATCHING_IMAGES, audit
from reit_audit.auditing.sentences import listed
from reit_core.training.checkpoints import checkpoint_settings, load_checkpoint
from reit_study.command.attacking import (
    bound_of,
    checkpoint_file,
    data_for_classifier,
    output_folder,
    settings_of,
)
from reit_study.command.own_model import data_for_own_model, is_python, own_model
from reit_study.data.datasets import Data
from reit_study.experiments.fresh import begin_fresh_run, end_fresh_run
from reit_support import ranks
from reit_support.backbones.classifier import Classifier
from reit_support.devices import choose_device
from reit_support.outputs import Outputs

FILES = ["audit.html", "audit.csv", "audit.tex", "audit.pdf"]
IMAGES = "audit.npz"


def audit_command(args: Namespace) -> None:
    outputs = Outputs(output_folder(args))
    files = [*FILES, IMAGES] if args.keep_images else FILES
    outputs.check(*files)
    resolve_settings(args.attack, {})
    abstain = read_abstain(args.abstain)
    roles = {"defended": args.model, "baseline": args.baseline, "stand_in": args.stand_in}
    typed = {role: name for role, name in roles.items() if name}
    paths = {name: checkpoint_file(name) for name in typed.values() if not is_python(name)}
    saved = checkpoint_settings(next(iter(paths.values()))) if paths else {}
    settings = settings_of(args, saved)
    eps, norm = bound_of(args, settings)
    device = choose_device(settings.device)
    scripts: dict[Path, dict[str, Any]] = {}
    models = {
        role: load_checkpoint(paths[name]) if name in paths else own_model(name, scripts)
        for role, name in typed.items()
    }
    models = {role: model.to(device) for role, model in models.items()}
    stand_in = models.pop("stand_in", None)
    data = _data(args, list(models.values()), saved)
    images = data.test.head(settings.images)
    # The pixel noise is set on images that are not attacked, if there are enough of them.
    spare = data.test.take(range(len(images), len(data.test))[:MATCHING_IMAGES])
    outputs.folder.mkdir(parents=True, exist_ok=True)

    work = outputs.folder / "work"
    if args.fresh:
        ranks.join(device)
        ranks.on_first_rank(lambda: _forget_earlier_work(work))
    effort = {key: vars(args)[key] for key in ("queries", "steps") if vars(args)[key] is not None}
    rivals = " against ".join(Path(typed[role]).name for role in models)
    report = audit(
        models["defended"],
        images,
        baseline=models.get("baseline"),
        eps=eps,
        norm=norm,
        label_only=args.label_only,
        attacks=args.attack,
        abstain=abstain,
        validation=spare if len(spare) >= min(len(images), MATCHING_IMAGES) else None,
        stand_in=stand_in,
        seed=args.seed,
        draws=settings.draws,
        batch_size=settings.eval_batch_size,
        keep_images=args.keep_images,
        out=work,
        time_limit=args.deadline and max(args.deadline - time.time(), 0),
        title=f"Audit of {rivals}, on {data.name}",
        names=typed | {"data": data.name},
        **effort,
    )
    if ranks.rank() == 0:
        print(f"{report}\n")
        if not args.keep_images and outputs.owns(IMAGES):  # they may be another audit's
            outputs.clear(IMAGES)
        page, *_ = [outputs.write(name, report.content(name)) for name in files]
        print(f"The page is {page}, with {listed(files[1:])} beside it.")
        end_fresh_run(work, "audit")


def _forget_earlier_work(work: Path) -> None:
    """A fresh audit that was interrupted keeps what it has saved."""
    since = begin_fresh_run(work, "audit")
    for chunk in work.rglob("chunk-*.safetensors"):
        if chunk.stat().st_mtime < since:
            chunk.unlink()


def _data(args: Namespace, models: list[nn.Module], saved: dict[str, Any]) -> Data:
    """A model of this project, even inside a user's wrapper, says what its classes are."""
    ours = [part for model in models for part in model.modules() if isinstance(part, Classifier)]
    if len({(*model.classes, model.spec["image_size"]) for model in ours}) > 1:
        raise ValueError("The two models must have the same classes and take the same image size.")
    if not ours:
        return data_for_own_model(args, models)
    is_wrapped = not all(isinstance(model, Classifier) for model in models)
    return data_for_classifier(args, ours[0], saved, models if is_wrapped else ())
