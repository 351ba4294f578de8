"""What `reit evaluate` and `reit audit` read from their arguments: settings, bound and images."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_audit.evaluation import read_bound
from reit_audit.examination import seeded_outputs
from reit_study.data.classes import given_classes
from reit_study.data.datasets import HUB, Data, find_test_images, only_test_split
from reit_study.data.images import Size, stored_shape
from reit_study.data.parts import some, split_named
from reit_study.data.sources import Found
from reit_study.resources import shipped_names, shipped_weights
from reit_study.settings.fields import Settings
from reit_support.backbones.classifier import Classifier
from reit_support.settings import ImageSize, read_value

Shape = tuple[int, int, int]  # channels, height and width
SHAPE_ERRORS = (RuntimeError, AssertionError, ValueError, IndexError)  # of a model's own code
BATCH = 32

# The names of data that needs no --data, and what `load_data` calls it.
BUILT_IN = {"digits": "digits", "CIFAR-10": "cifar10"} | {name: name for name in HUB}
HOW_TO_NAME_CLASSES = (
    "With --classes, give the data's name for each of the model's outputs, in order, even for a "
    "class that has no images here."
)


def checkpoint_file(typed: str) -> str | Path:
    """A path, or if there is no such file, the name of a shipped model."""
    is_shipped = typed in shipped_names() and not Path(typed).is_file()
    return shipped_weights(typed) if is_shipped else typed


def output_folder(args: Namespace) -> Path:
    out = Path(args.out).expanduser()
    if args.data and out.resolve().is_relative_to(Path(args.data).expanduser().resolve()):
        raise ValueError(f"--out {out} lies inside the data folder {args.data}. Give another.")
    return out


def settings_of(args: Namespace, saved: dict[str, Any]) -> Settings:
    """The command line's settings. A checkpoint gives only its ε and batch size, and no budget."""
    values = {key: saved[key] for key in ("eps", "eval_batch_size") if key in saved}
    given = {"images": args.images, "eval_batch_size": args.batch_size}
    given |= {"queries": args.queries, "audit_steps": args.steps, "device": args.device}
    return Settings.read(values | {key: value for key, value in given.items() if value is not None})


def bound_of(args: Namespace, settings: Settings) -> tuple[float, str]:
    eps = settings.eps if args.eps is None else args.eps
    ball = read_bound(eps, getattr(args, "norm", None) or "Linf")
    if ball.norm != "Linf" and args.eps is None:
        raise ValueError("Give --eps with --norm L2: the default is an L-infinity radius.")
    return ball.eps, ball.norm


def data_for_classifier(
    args: Namespace, model: Classifier, saved: dict[str, Any], given: Sequence[nn.Module] = ()
) -> Data:
    """Test images for the model, labelled by its classes. `saved` is its checkpoint's settings.

    `given` are the models that will be attacked, if some are a user's wrappers round `model`.
    """
    trained_on = saved.get("data_name")
    source, marks = source_of(args, trained_on), saved.get("training_marks")
    if marks is None and isinstance(source, Path):
        name = source.resolve().name
        is_named_test = split_named(name) in ("test", "validation") and name != trained_on
        if is_named_test or trained_on in BUILT_IN:
            marks = []

    classes = given_classes(args.classes) if args.classes else model.classes
    if len(classes) != len(model.classes):
        raise ValueError(
            f"--classes has {len(classes)} names, and the model has {len(model.classes)} outputs."
        )
    channels, side = len(model.spec["mean"]), model.spec["image_size"]
    found = find_test_images(source, args.splits or None, classes)
    has_no_names = trained_on is None and classes == [str(n) for n in range(len(classes))]
    if has_no_names and not args.classes and not found.numbered:
        require_one_order(classes)
    size = side, side  # a model that `load_data` fed has learnt from images that were stretched so
    if args.image_size or (trained_on in BUILT_IN if trained_on else given):
        shapes = stored_shapes(found)
        sizes = {shape[1:] for shape in shapes}
        as_stored = given and len(sizes) == 1 and all_take(given, (channels, *min(sizes)))
        size = size_for(args.image_size or (None if as_stored else str(side)), shapes)
    data = only_test_split(source, found, size, marks)
    test = (data.test.as_grey() if channels == 1 else None) or data.test
    shape = tuple(test[0][0].shape)
    if not given and shape != (channels, side, side):
        raise ValueError(
            f"The model takes images of shape {(channels, side, side)}, and these have {shape}."
        )
    return replace(data, test=test)


def require_one_order(names: list[str]) -> None:
    """Refuse names that torchvision, which sorts them as text, orders otherwise than people do."""

    def with_numbers(name: str) -> list[Any]:
        return [int(part) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]

    as_text = sorted(names)
    if (by_number := names if names != as_text else sorted(names, key=with_numbers)) != as_text:
        raise ValueError(
            f"The model's outputs could be {some(by_number)}, or in torchvision's order "
            f"{some(as_text)}. {HOW_TO_NAME_CLASSES}"
        )


def source_of(args: Namespace, trained_on: str | None) -> str | Path:
    if args.data is None:
        if trained_on not in BUILT_IN:
            raise ValueError("Give --data DIR: the model does not name built-in data.")
        return BUILT_IN[trained_on]
    if args.data in BUILT_IN and not Path(args.data).exists():
        return BUILT_IN[args.data]
    return Path(args.data).expanduser()


def stored_shapes(found: Found) -> set[Shape]:
    images = (found.test or found.train)[0]
    if isinstance(images, Tensor):
        _, channels, height, width = images.shape
        return {(channels, height, width)}
    return set(map(stored_shape, images))


def size_for(typed: str | None, shapes: set[Shape]) -> Size:
    """Images are resized only if asked, and stretched only if both sides are given."""
    stored = {(height, width) for _, height, width in shapes}
    sizes = some(f"{height}x{width}" for height, width in sorted(stored))
    if typed is None:
        if len(stored) > 1:
            raise ValueError(
                f"The images differ in size ({sizes}). Give --image-size, the size that the model "
                "takes."
            )
        return next(iter(stored))
    sides = [read_value("--image-size", side, ImageSize) for side in typed.lower().split("x", 1)]
    if len(sides) == 1 and any(height != width for height, width in stored):
        raise ValueError(
            f"Not all the images are square ({sizes}), so a size of {typed} would stretch them. "
            f"If the model was trained on stretched images, give --image-size {typed}x{typed}. If "
            "it takes the files as they are, give no size. If it takes crops, crop the files."
        )
    return sides[0], sides[-1]


def all_take(models: Sequence[nn.Module], shape: Shape) -> bool:
    try:
        for model in models:
            seeded_outputs(model, torch.full((2, *shape), 0.5), BATCH)
    except SHAPE_ERRORS:
        return False
    return True
