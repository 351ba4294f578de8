"""`reit audit`: audit a checkpoint or a model from a Python file, and write the page."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import nn

from reit_audit.auditing.run import MATCHING_IMAGES, audit
from reit_core.method.backbones import Classifier
from reit_core.runtime import ranks
from reit_core.runtime.devices import choose_device
from reit_core.runtime.outputs import Outputs
from reit_core.training.checkpoints import checkpoint_settings, load_checkpoint
from reit_study.command.attacking import (
    bound_of,
    data_for_classifier,
    output_folder,
    settings_of,
)
from reit_study.command.own_model import data_for_own_model, is_python, own_model
from reit_study.data.datasets import Data


def audit_command(args: Namespace) -> None:
    out = output_folder(args)
    outputs = Outputs(out)
    outputs.check("audit.csv", "audit.html")
    typed = [args.model, *([args.baseline] if args.baseline else [])]
    checkpoints = [name for name in typed if not is_python(name)]
    saved = checkpoint_settings(checkpoints[0]) if checkpoints else {}
    settings = settings_of(args, saved)
    eps, norm = bound_of(args, settings)
    device = choose_device(settings.device)
    files: dict[Path, dict[str, Any]] = {}
    models = [own_model(n, files) if is_python(n) else load_checkpoint(n) for n in typed]
    models = [model.to(device) for model in models]
    data = _data(args, models, saved)
    images = data.test.head(settings.images)
    # The pixel noise is set on images that are not attacked, if there are enough of them.
    spare = data.test.take(range(len(images), len(data.test))[:MATCHING_IMAGES])
    out.mkdir(parents=True, exist_ok=True)

    effort = {key: vars(args)[key] for key in ("queries", "steps") if vars(args)[key] is not None}
    report = audit(
        models[0],
        images,
        baseline=models[1] if args.baseline else None,
        eps=eps,
        norm=norm,
        validation=spare if len(spare) >= min(len(images), MATCHING_IMAGES) else None,
        seed=args.seed,
        draws=settings.draws,
        batch_size=settings.eval_batch_size,
        out=out / "work",
        title=f"Audit of {' against '.join(Path(name).name for name in typed)}, on {data.name}",
        **effort,
    )
    if ranks.rank() == 0:
        outputs.write("audit.csv", report.table.to_csv(float_format="%.8g"))
        page = report.save(out / "audit.html")
        print(f"{report}\n\nThe page is {page}")


def _data(args: Namespace, models: list[nn.Module], saved: dict[str, Any]) -> Data:
    """A model of this project, even inside a user's wrapper, says which images it takes."""
    ours = [part for model in models for part in model.modules() if isinstance(part, Classifier)]
    if len({(*model.classes, model.spec["image_size"]) for model in ours}) > 1:
        raise ValueError("The two models must have the same classes and take the same image size.")
    if ours and args.image_size in (None, str(ours[0].spec["image_size"])):
        return data_for_classifier(args, ours[0], saved)
    return data_for_own_model(args, models)
