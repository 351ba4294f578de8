"""What `reit evaluate` and `reit audit` read from their arguments: settings, bound and images."""

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.evaluation import read_bound
from reit_core.method.backbones import Classifier
from reit_core.runtime.devices import device_of, frozen
from reit_study.data.classes import given_classes
from reit_study.data.datasets import HUB, Data, load_test_images
from reit_study.data.images import decode
from reit_study.data.parts import split_named
from reit_study.data.sources import find_images
from reit_study.data.split import Split
from reit_study.settings.profiles import Settings

# The names of data that needs no --data, and what `load_data` calls it.
BUILT_IN = {"digits": "digits", "CIFAR-10": "cifar10"} | {name: name for name in HUB}
MEASURED_IMAGES = 16  # to find the size at which images are stored


def output_folder(args: Namespace) -> Path:
    out = Path(args.out).expanduser()
    if args.data and out.resolve().is_relative_to(Path(args.data).expanduser().resolve()):
        raise ValueError(f"--out {out} lies inside the data folder {args.data}. Give another.")
    return out


def settings_of(args: Namespace, saved: dict[str, Any]) -> Settings:
    """The checkpoint's settings, under those of the command line."""
    values = {key: value for key, value in saved.items() if key in Settings.model_fields}
    given = {"images": args.images, "eval_batch_size": args.batch_size}
    values |= {key: value for key, value in given.items() if value is not None}
    return Settings.read(values | {"device": args.device})


def bound_of(args: Namespace, settings: Settings) -> tuple[float, str]:
    eps = settings.eps if args.eps is None else args.eps
    ball = read_bound(eps, getattr(args, "norm", None) or "Linf")
    if ball.norm != "Linf" and args.eps is None:
        raise ValueError("Give --eps with --norm L2: the default is an L-infinity radius.")
    return ball.eps, ball.norm


def data_for_classifier(args: Namespace, model: Classifier, saved: dict[str, Any]) -> Data:
    """Test images at the model's size, labelled by its classes. `saved` is its checkpoint's."""
    trained_on = saved.get("data_name")
    source, marks = _source(args, trained_on), saved.get("training_marks")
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
    channels, size = len(model.spec["mean"]), model.spec["image_size"]
    data = load_test_images(
        source,
        image_size=size,
        classes=classes,
        statistics=(model.spec["mean"], model.spec["deviation"]),
        marks=marks,
        splits=getattr(args, "splits", None) or None,
    )
    test = _as_grey(data.test) if channels == 1 else data.test
    if test[0][0].shape != (channels, size, size):
        raise ValueError(
            f"The model takes {channels} channel(s) at {size} px, and these images have "
            f"{len(test[0][0])} at {test.size} px."
        )
    return replace(data, test=test)


def data_for_own_model(args: Namespace, model: nn.Module) -> Data:
    """Test images for a model that does not say what it takes. An unsplit folder is all used."""
    source, classes, splits = _source(args, None), args.classes or None, args.splits or None
    data = load_test_images(
        source,
        image_size=args.image_size or _stored_size(source, classes, splits),
        classes=classes,
        statistics=((0,), (1,)),
        marks=[],
        splits=splits,
    )
    for test in (data.test, _as_grey(data.test)):
        batch = test[0][0].repeat(2, 1, 1, 1)
        try:
            with frozen(model), torch.no_grad():
                model(
                    batch.to(device_of(model, batch.device), next(model.parameters(), batch).dtype)
                )
            return replace(data, test=test)
        except (RuntimeError, AssertionError) as error:  # timm asserts the size
            cause = error
    raise ValueError(
        f"The model cannot take images of shape {tuple(data.test[0][0].shape)}: {cause}. "
        "--image-size resizes them."
    )


def _source(args: Namespace, trained_on: str | None) -> str | Path:
    if args.data is None:
        if trained_on not in BUILT_IN:
            raise ValueError("Give --data DIR: the model does not name built-in data.")
        return BUILT_IN[trained_on]
    if args.data in BUILT_IN and not Path(args.data).exists():
        return BUILT_IN[args.data]
    return Path(args.data).expanduser()


def _stored_size(source: str | Path, classes: Any, splits: Any) -> int:
    if isinstance(source, str):
        return 8 if source == "digits" else 32
    names = classes and given_classes(classes)
    found = find_images(source, splits=splits, classes=names, for_testing=True)
    images = (found.test or found.train)[0]
    if isinstance(images, Tensor):
        return images.shape[-1]
    spread = images[:: max(len(images) // MEASURED_IMAGES, 1)]
    sides = {side for image in spread for side in decode(image).size}
    if len(sides) > 1:
        raise ValueError(
            f"The images in {source} are not squares of one size. Give --image-size, the size "
            "that the model takes."
        )
    return sides.pop()


def _as_grey(split: Split) -> Split:
    """Files are read as RGB. If all three channels are equal, this keeps one."""
    images = split.images
    if isinstance(images, Tensor) and (images == images[:, :1]).all():
        return replace(split, images=images[:, :1])
    return split
