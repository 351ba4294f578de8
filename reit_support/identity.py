"""When a stored result may be reused: only if its identity agrees with the present one.

An identity is a dict that describes what a result depends on, apart from its settings:

- the data and the weights;
- the user's own code (reach.py), and any of our files that a clone has edited (release.py). Every
  edit counts, since we do not try to tell a harmless one from a harmful one;
- the revision numbers below, which stand for our released code;
- a seeded probe of the model's logits and gradient, which catches changes that the rest misses.

Three places store results, and each asks `differences` before it reuses one:
reit_core/training/state.py for `train(out=)`, reit_audit/resuming.py for `evaluate(out=)`, and
reit_study/experiments/store.py for a study. A study's decision is final: it gives the other two a
`Settled` folder. In the files, the "witness" is the part of an identity that the user's `keep` may
overrule.

The parts' names are stored, and a part is compared only if both sides have it. So they must never
be reworded, and tests/compat/test_identities.py freezes them.
"""

import math
import sys
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_support import release
from reit_support.classifiers import classify
from reit_support.devices import like_weights, true_float32
from reit_support.modes import frozen
from reit_support.reach import Reach, attributes, is_users
from reit_support.seeds import digest, seeded
from reit_support.source import instructions_digest

# Raise a stage's number when a change to it alters what a seed gives. Stored results that depend
# on that stage are then computed again. "attack" is the scoring and the stock attacks, and "worst
# case" is every attack that was designed here.
REVISIONS = {"layer": 1, "trainer": 1, "attack": 1, "worst case": 6}

TOLERANCE = 1e-4  # relative. It allows for float32's rounding on another processor.
FILES = "the edited files"

# Each part is named as a message would name it, such as "the model's logits". A list of floats is
# compared with the tolerance, and any other JSON value must be equal.
Identity = dict[str, Any]


class Settled(str):
    """A folder for `out`, of which a study has decided that its work may go on."""


def differences(stored: Identity, now: Identity) -> list[str]:
    """The names of the files and the parts that disagree.

    A part that only one of them has is not compared, so a result of an older release still counts.
    """
    files = stored.get(FILES, {}).items() ^ now[FILES].items() if FILES in now else ()
    shared = (name for name in now if name in stored and name != FILES)
    parts = [name for name in shared if not _agree(stored[name], now[name])]
    return sorted({name for name, _ in files}) + parts


def _agree(stored: Any, now: Any) -> bool:
    if not (isinstance(stored, list) and isinstance(now, list) and len(stored) == len(now)):
        return bool(stored == now)
    if all(type(value) is float for value in stored + now):
        return math.dist(stored, now) <= TOLERANCE * math.hypot(*stored)
    return all(map(_agree, stored, now))


def revisions(*stages: str) -> Identity:
    return {f"the revision of our {stage}": REVISIONS[stage] for stage in stages}


def code_identity(
    things: Mapping[str, Any], ours: tuple[str, ...], images: Tensor | None = None
) -> Identity:
    """The user's functions and models by name, their files, and any edit of our folders `ours`.

    A model counts without its weights, and without what its pass over `images` leaves behind.
    """
    identity, folders = {}, set(ours)
    files: dict[Path, str] = {}
    for name, thing in things.items():
        is_model = isinstance(thing, nn.Module)
        weights = list(thing.state_dict(keep_vars=True).values()) if is_model else []
        try:
            passing = _left_by_a_pass(thing, images, weights) if is_model else set()
            identity[name] = (reach := Reach(weights, passing)).of(thing)
        except RuntimeError:  # too deep to follow, or a tensor without values: never reused
            identity[name] = uuid.uuid4().hex
            continue
        files |= reach.files
        folders |= reach.packages
    # By name and not by path, so that a folder may move.
    named = {p.name: digest(sorted(files[q] for q in files if q.name == p.name)) for p in files}
    return identity | {FILES: named | our_edits(folders)}


def _left_by_a_pass(
    model: nn.Module, images: Tensor | None, weights: list[Tensor]
) -> set[tuple[nn.Module, str]]:
    """The attributes that differ after two different passes, such as the last features."""
    found = []
    for number, x in enumerate(() if images is None else (images, 1 - images)):
        with frozen(model), torch.no_grad(), seeded("attributes", number, model=model):
            classify(model, like_weights(model, x))
        found.append(
            {
                (module, name, Reach([*weights, *model.modules()]).of(value))
                for module in model.modules()
                for name, value in attributes(module).items()
                if isinstance(value, Tensor | list | dict) or is_users(type(module))
            }
        )
    return {(module, name) for module, name, _ in found[0] ^ found[1]} if found else set()


def our_edits(folders: Iterable[str]) -> dict[str, str]:
    """A digest of each of our files that is not as it was released."""
    edits = {}
    for name, text in release.our_files(*folders).items():
        first = release.AT_IMPORT.get(name)
        # If the file has changed under this process, either version may be the one that runs.
        is_in_doubt = first != text and release.bare_digest(first or b"") != release.bare_digest(
            text
        )
        if is_in_doubt and release.was_pulled(name, text):
            text, is_in_doubt = first or b"", False
        patches = _patches(name, is_in_doubt)
        if (first is not None and release.is_edited(name, text)) or is_in_doubt or patches:
            edits[name] = digest(
                [release.bare_digest(each or b"") for each in (first, text)], patches
            )
    return edits


def _patches(file: str, is_in_doubt: bool) -> list[str]:
    """The functions that a program has put in the place of ours, in memory."""
    module = file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
    variables = getattr(sys.modules.get(module), "__dict__", {})
    classes = [v for v in variables.values() if isinstance(v, type) and v.__module__ == module]
    members = [value for each in (variables, *map(vars, classes)) for value in each.values()]
    found = [Reach().of(value) for value in members if callable(value) and is_users(value)]
    if is_in_doubt:  # a reload gives a new spec, and IPython's autoreload new instructions
        found += [instructions_digest(f.__code__) for f in members if isinstance(f, FunctionType)]
        found.append(str(id(variables.get("__spec__"))))
    return found


def model_identity(model: nn.Module, images: Tensor, role: str) -> Identity:
    """The probe of a trained model, under the names that `evaluate` and a study both store."""
    logits, gradient = probe(model, like_weights(model, images))
    return {f"the {role}'s logits": logits, f"the {role}'s input gradient": gradient}


def probe(model: nn.Module, x: Tensor) -> tuple[list[float], list[float]]:
    """Sketches of the seeded logits and of an input gradient, which is zero if there is none.

    The model and the generators are left as they were.
    """
    with frozen(model), true_float32(x.device), seeded("witness", model=model):
        with torch.enable_grad(), suppress(RuntimeError, TypeError):
            point = x.clone().requires_grad_()
            logits = classify(model, point)
            (gradient,) = torch.autograd.grad((logits[:, -1] - logits[:, 0]).sum(), point)
            return sketch(logits), sketch(gradient)
        with torch.no_grad():
            return sketch(classify(model, x)), sketch(torch.zeros_like(x))


def start_identity(weights: Mapping[str, Tensor]) -> Identity:
    """One seed gives weights whose last bit differs between processors, so they are sketched."""
    floats = [weights[name] for name in sorted(weights) if weights[name].is_floating_point()]
    return {
        "the starting weights": sketch(*floats),
        "a tensor of the starting weights": [sketch(each, length=3) for each in floats],
    }


def sketch(*tensors: Tensor, length: int = 8) -> list[float]:
    """A few random projections of all the values. Sketches differ about as much as the values."""
    generator, total = torch.Generator().manual_seed(0), torch.zeros(length).double()
    for tensor in tensors:
        values = tensor.detach().cpu().double().flatten().nan_to_num(0, 0, 0)
        values = values * (torch.rand(len(values), generator=generator, dtype=torch.float32) - 0.5)
        total += F.pad(values, (0, -len(values) % length)).view(-1, length).sum(0)
    return [float(f"{value:.7g}") for value in total.tolist()]
