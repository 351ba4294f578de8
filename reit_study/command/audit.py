"""`reit audit`: audit a checkpoint or a model from a Python file, and write the page."""

import inspect
import runpy
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from torch import nn

from reit_audit.auditing.run import MATCHING_IMAGES, audit
from reit_audit.callables import as_module
from reit_core.method.backbones import Classifier
from reit_core.runtime import ranks
from reit_core.runtime.devices import choose_device
from reit_core.runtime.outputs import Outputs
from reit_core.runtime.seeds import seeded
from reit_core.runtime.settings import ImageSize, read_value, unknown
from reit_core.training.checkpoints import checkpoint_settings, load_checkpoint
from reit_study.command.attacking import (
    bound_of,
    data_for_classifier,
    data_for_own_model,
    output_folder,
    settings_of,
)
from reit_study.data.datasets import Data


def audit_command(args: Namespace) -> None:
    out = output_folder(args)
    outputs = Outputs(out)
    outputs.check("audit.csv", "audit.html")
    typed = [args.model, *([args.baseline] if args.baseline else [])]
    checkpoints = [name for name in typed if not _is_python(name)]
    saved = checkpoint_settings(checkpoints[0]) if checkpoints else {}
    settings = settings_of(args, saved)
    eps, norm = bound_of(args, settings)
    device, files = choose_device(settings.device), _Files()
    models = [(files.model(n) if _is_python(n) else load_checkpoint(n)).to(device) for n in typed]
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


def _is_python(typed: str) -> bool:
    return typed.endswith(".py") or typed.rpartition(":")[0].endswith(".py")


class _Files:
    """Runs each of the user's files once, although both models may come from it."""

    def __init__(self) -> None:
        self.variables: dict[Path, dict[str, Any]] = {}

    def model(self, typed: str) -> nn.Module:
        """FILE.py:NAME is a module, a function of images, or what builds one with no arguments."""
        if typed.endswith(".py"):
            raise ValueError(f"Say which model of {typed} to audit, as in {typed}:model.")
        file, _, name = typed.rpartition(":")
        found = {key: value for key, value in self._run(file).items() if callable(value)}
        if name not in found:
            raise ValueError(f"{file}: {unknown('model', name, found)}")
        model = found[name]
        if not isinstance(model, nn.Module) and _takes_no_arguments(model):
            with seeded("user's model"):
                model = model()
        return as_module(model, f"model {typed}")

    def _run(self, file: str) -> dict[str, Any]:
        path = Path(file).expanduser().resolve()
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {file}.")
        if path not in self.variables:
            sys.path.insert(0, str(path.parent))  # as `python FILE.py` does
            with seeded("user's file"):  # so that a resumed run meets the same weights
                self.variables[path] = runpy.run_path(str(path))
        return self.variables[path]


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def _data(args: Namespace, models: list[nn.Module], saved: dict[str, Any]) -> Data:
    """A model of this project, even inside a user's wrapper, says which images it takes."""
    ours = [part for model in models for part in model.modules() if isinstance(part, Classifier)]
    if len({(*model.classes, model.spec["image_size"]) for model in ours}) > 1:
        raise ValueError("The two models must have the same classes and take the same image size.")
    if args.image_size is not None:
        args.image_size = read_value("--image-size", args.image_size, ImageSize)
    if ours and args.image_size in (None, ours[0].spec["image_size"]):
        return data_for_classifier(args, ours[0], saved)
    return data_for_own_model(args, models[0])
