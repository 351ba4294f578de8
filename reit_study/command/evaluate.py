"""`reit evaluate`: attack a checkpoint."""

import json
import shutil
import warnings
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from reit_audit.attacks.catalog import ATTACKS
from reit_audit.comparison import accuracy
from reit_audit.evaluation import EvaluationWarning, evaluate, read_bound
from reit_audit.results import Result
from reit_core.method.backbones import Classifier
from reit_core.runtime import ranks
from reit_core.runtime.devices import choose_device
from reit_core.runtime.seeds import digest
from reit_core.training.checkpoints import checkpoint_settings, load_checkpoint
from reit_study.data.classes import given_classes
from reit_study.data.datasets import HUB, Data, load_test_images
from reit_study.data.parts import split_named
from reit_study.data.split import Split
from reit_study.report.tables import show
from reit_study.settings.profiles import Settings

# The names of data that needs no --data, and what `load_data` calls it.
BUILT_IN = {"digits": "digits", "CIFAR-10": "cifar10"} | {name: name for name in HUB}


def evaluate_command(args: Namespace) -> None:
    out = Path(args.out).expanduser()
    if args.data is not None and out.resolve().is_relative_to(
        Path(args.data).expanduser().resolve()
    ):
        raise ValueError(f"--out {out} lies inside the data folder {args.data}. Give another.")
    model = load_checkpoint(args.checkpoint)
    saved = checkpoint_settings(args.checkpoint)
    settings = _settings(args, saved)
    eps, norm = _bound(args, settings)
    device = choose_device(settings.device)
    data = _test_images(args, model, saved)
    images = _in_channels_of(model, data.test.head(settings.images))

    key = digest(
        args.attack, args.seed, eps, norm, settings.portable(), model.state_dict(), images.digest
    )
    unfinished = out / f"evaluate-{key}"
    ranks.join(device)
    # The lock lies outside the folder that is removed, as another run may be waiting for it.
    with ranks.holding(out / ".locks" / key):
        with warnings.catch_warnings(action="ignore", category=EvaluationWarning):  # printed below
            results = evaluate(
                model.to(device),
                images,
                attacks=args.attack,
                eps=eps,
                norm=norm,
                seed=args.seed,
                draws=settings.draws,
                batch_size=settings.eval_batch_size,
                settings=settings.attack_settings(),
                out=unfinished,
            )
        ranks.gather(None)  # every rank has finished with the folder
        if ranks.rank() > 0:
            return
        if args.json:
            print(_as_json(results, data.name, args.seed))
        else:
            radius = f"eps {255 * eps:.3g}/255" if norm == "Linf" else f"eps {eps:.3g} in L2"
            print(_as_text(results, data.name, radius))
        shutil.rmtree(unfinished, ignore_errors=True)


def _settings(args: Namespace, saved: dict[str, Any]) -> Settings:
    """The checkpoint's settings, under those of the command line."""
    values = {key: value for key, value in saved.items() if key in Settings.model_fields}
    given = {"images": args.images, "eval_batch_size": args.batch_size}
    values |= {key: value for key, value in given.items() if value is not None}
    return Settings.read(values | {"device": args.device})


def _bound(args: Namespace, settings: Settings) -> tuple[float, str]:
    eps = settings.eps if args.eps is None else args.eps
    ball = read_bound(eps, getattr(args, "norm", None) or "Linf")
    if ball.norm != "Linf" and args.eps is None:
        raise ValueError("Give --eps with --norm L2: the checkpoint's own is an L-infinity radius.")
    return ball.eps, ball.norm


def _test_images(args: Namespace, model: Classifier, saved: dict[str, Any]) -> Data:
    trained_on = saved.get("data_name")
    source: str | Path
    if args.data is None:
        if trained_on not in BUILT_IN:
            raise ValueError(f"Give --data DIR: {args.checkpoint} does not name built-in data.")
        source = BUILT_IN[trained_on]
    elif args.data in BUILT_IN and not Path(args.data).exists():
        source = BUILT_IN[args.data]
    else:
        source = Path(args.data).expanduser()

    marks = saved.get("training_marks")
    if marks is None and isinstance(source, Path):
        name = source.resolve().name
        is_named_test = split_named(name) in ("test", "validation") and name != trained_on
        if is_named_test or trained_on in BUILT_IN:
            marks = []

    classes = given_classes(args.classes) if getattr(args, "classes", None) else model.classes
    if len(classes) != len(model.classes):
        raise ValueError(
            f"--classes has {len(classes)} names, and the model has {len(model.classes)} outputs."
        )
    return load_test_images(
        source,
        image_size=model.spec["image_size"],
        classes=classes,
        statistics=(model.spec["mean"], model.spec["deviation"]),
        marks=marks,
        splits=getattr(args, "splits", None) or None,
    )


def _in_channels_of(model: Classifier, split: Split) -> Split:
    """Files are read as RGB, so a grey model gets one channel of images that are grey."""
    wanted, images = len(model.spec["mean"]), split.images
    if wanted == 1 and isinstance(images, Tensor) and (images == images[:, :1]).all():
        return replace(split, images=images[:, :1])
    first = split[0][0]
    size = model.spec["image_size"]
    if first.shape != (wanted, size, size):
        raise ValueError(
            f"The model takes {wanted} channel(s) at {size} px, and these images have "
            f"{len(first)} at {split.size} px."
        )
    return split


def _as_json(results: dict[str, Result], data_name: str, seed: int) -> str:
    summary = ("accuracy", "interval", "persistent_accuracy")
    content = {
        name: {key: getattr(result, key) for key in summary} | result.to_dict()
        for name, result in results.items()
    }
    for values in content.values():
        del values["marks"]  # long, and of use only for pairing
    header = {"format": "reit evaluation", "format_version": 1, "data": data_name, "seed": seed}
    return json.dumps(header | {"results": content})


def _as_text(results: dict[str, Result], data_name: str, radius: str) -> str:
    first = next(iter(results.values()))
    header = ["attack", "accuracy % [95% over images]", "attacker's passes an image"]
    if first.draws > 1:
        header.append(f"right on all {first.draws} draws")
    rows = [header]
    for name, result in results.items():
        cells = [
            ATTACKS[name].label,
            show(accuracy(result)),
            f"{result.spent.get('queries', 0):,.0f}",
            f"{100 * result.persistent_accuracy:.1f}",
        ]
        rows.append(cells[: len(header)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [f"{data_name}, {len(first.correct):,} test images, {radius}"]
    lines += ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    messages = dict.fromkeys(message for result in results.values() for message in result.warnings)
    return "\n".join([*lines, *(f"Warning: {message}" for message in messages)])
