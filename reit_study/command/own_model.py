"""A model from a user's file. It does not say which images it takes, or what its outputs mean."""

import inspect
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from scipy.stats import binom
from torch import Tensor, nn

from reit_audit.abstaining import HOW_TO_ABSTAIN, read_abstain, with_abstention_last
from reit_audit.callables import as_module
from reit_audit.examination import seeded_outputs
from reit_study.command.attacking import (
    BATCH,
    HOW_TO_NAME_CLASSES,
    SHAPE_ERRORS,
    require_one_order,
    size_for,
    source_of,
    stored_shapes,
)
from reit_study.data.datasets import Data, find_test_images, only_test_split
from reit_study.data.parts import counted, some
from reit_study.data.sources import Found
from reit_study.data.split import Split
from reit_study.experiments.models import first_images
from reit_study.user_files import as_a_script, callable_named, run_file
from reit_support.seeds import seeded

COMPARED_IMAGES = 256  # on which the model's answers are compared with the labels
CHANCE = 1e-3  # below which a better order of the classes is not put down to luck


def is_python(typed: str) -> bool:
    return typed.endswith(".py") or typed.rpartition(":")[0].endswith(".py")


def own_model(typed: str, files: dict[Path, dict[str, Any]]) -> nn.Module:
    """FILE.py:NAME is a module, a function of images, or what builds one with no arguments.

    `files` has the variables of the files that were run, so that each is run once.
    """
    if typed.endswith(".py"):
        raise ValueError(f"Say which model of {typed} to audit, as in {typed}:model.")
    file, _, name = typed.rpartition(":")
    path = Path(file).expanduser().resolve()
    if path not in files:
        with seeded("user's file"):  # so that a resumed run meets the same weights
            files[path] = run_file(path)
    model = callable_named(name, files[path], "model")
    if not isinstance(model, nn.Module) and _takes_no_arguments(model):
        with seeded("user's model"), as_a_script(path, files[path]):
            model = model()
    return as_module(model, f"model {typed}")


def _takes_no_arguments(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return False
    return True


def data_for_own_model(args: Namespace, models: Sequence[nn.Module]) -> Data:
    """The test images as they are stored, labelled only where the classes are beyond doubt."""
    source = source_of(args, None)
    found = find_test_images(source, args.splits or None, args.classes or None)
    shapes = stored_shapes(found)
    data = only_test_split(source, found, size_for(args.image_size, shapes), marks=[])
    test = _with_fitting_channels(data.test, models, all(shape[0] == 1 for shape in shapes))
    abstain = read_abstain(args.abstain)

    def class_scores(model: nn.Module, images: Split) -> Tensor:
        """Only the defended model, which is the first, may abstain."""
        scores = _logits(model, images)
        has_output = model is models[0] and isinstance(abstain, int)
        return with_abstention_last(scores, abstain)[:, :-1] if has_output else scores

    outputs = class_scores(models[0], test.head(2)).shape[1]
    are_outputs = set(found.classes) <= set(map(str, range(outputs)))
    if args.classes:
        _require_one_for_each(found.classes, outputs, "--classes")
    elif found.numbered and not found.listed and are_outputs:
        numbers = torch.tensor(list(map(int, found.classes)))  # label n is output n
        test = replace(test, labels=numbers[test.labels])
    else:
        _require_evident_order(found, outputs, partial(class_scores, models[-1]), test)
    return replace(data, test=test)


def _with_fitting_channels(colour: Split, models: Sequence[nn.Module], is_grey: bool) -> Split:
    """The files' own channels. Failing that, grey pixels as three equal channels, or as one."""
    grey = colour.as_grey()
    failures = []
    for test in filter(None, (grey, colour) if is_grey else (colour, grey)):
        try:
            for model in models:
                _logits(model, test.head(2))
            return test
        except SHAPE_ERRORS as error:
            failures.append(f"of shape {tuple(test[0][0].shape)}: {str(error).rstrip('.')}")
    raise ValueError(f"The model cannot take images {'; nor '.join(failures)}.")


def _logits(model: nn.Module, images: Split) -> Tensor:
    return seeded_outputs(model, first_images(images, len(images)), BATCH)


def _require_one_for_each(classes: list[str], outputs: int, owner: str) -> None:
    if len(classes) != outputs:
        raise ValueError(
            f"{owner} has {len(classes):,} classes ({some(classes)}), and the model has "
            f"{counted(outputs, 'output')}. {HOW_TO_NAME_CLASSES}"
            + f" {HOW_TO_ABSTAIN}"
            * (outputs == len(classes) + 1)
        )


def _require_evident_order(
    found: Found, outputs: int, scores: Callable[[Split], Tensor], test: Split
) -> None:
    _require_one_for_each(found.classes, outputs, "The data")
    if not found.listed:
        require_one_order(found.classes)
    test = test.head(COMPARED_IMAGES)
    answers, labels = scores(test).argmax(1).numpy(), test.labels.numpy()
    # An order that is fitted to half of the images is tried on the other half.
    half = len(labels) // 2
    classes, places = np.unique([labels, answers], return_inverse=True)
    labels, answers = places.reshape(2, -1)
    counts = np.eye(len(classes)) / 2  # a tie keeps the order
    np.add.at(counts, (labels[:half], answers[:half]), 1)
    other_order = linear_sum_assignment(counts, maximize=True)[1]
    right, otherwise = (answers == labels)[half:], (answers == other_order[labels])[half:]
    gained, lost = (otherwise & ~right).sum(), (right & ~otherwise).sum()
    if binom.cdf(lost, gained + lost, 0.5) < CHANCE:
        raise ValueError(
            f"With its outputs taken as {some(found.classes)}, the model is right on "
            f"{right.mean():.0%} of a sample, and in another order on {otherwise.mean():.0%}. "
            f"{HOW_TO_NAME_CLASSES}"
        )
