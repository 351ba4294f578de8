"""The identity of each kind of result, as its `inputs` and its `witness`.

The witness holds the code, which `keep` may overrule. The inputs hold what it may not: the data,
the weights, and the probe of a model that a user's method made.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.entangle import token_settings, weights_of
from reit_core.training.inputs import checked_sample, require_module
from reit_core.training.state import start_probe
from reit_study.data.datasets import Data
from reit_study.experiments.methods import Method
from reit_study.experiments.migrations import OF_A_USERS_FUNCTION
from reit_study.experiments.models import Trained
from reit_support.identity import Identity, code_identity, model_identity, revisions, start_identity
from reit_support.release import bare_tree
from reit_support.seeds import digest
from reit_support.source import instructions_digest

CPU = torch.device("cpu")
TRAINING_CODE = ("reit_support", "reit_core", "reit_study/data", "reit_study/experiments")
ATTACKING_CODE = (*TRAINING_CODE, "reit_audit")
PROBED_IMAGES = 2


def training_identity(
    model: nn.Module, method: Method, data: Data, eps: float, device: torch.device
) -> tuple[Identity, Identity]:
    """From the untrained model. A built-in one runs on the CPU, so any machine can check it."""
    require_module(model)
    device = CPU if method.built_in else device
    (images, _), _ = checked_sample(model.to(device), data.train, device)
    inputs = start_identity(weights_of(model)) | {"the class names": digest(data.classes)}
    witness, found = revisions("layer", "trainer"), start_probe(model, images, eps)
    if method.built_in:
        return inputs, witness | found | code_identity({}, TRAINING_CODE)
    inputs |= found | {"the settings of the tokens": token_settings(model)}
    own = {"the method's code and values": method.change, "the model's code and attributes": model}
    return inputs, witness | OF_A_USERS_FUNCTION | code_identity(own, TRAINING_CODE, images[:2])


def evaluation_identity(
    models: Sequence[Trained], own: Mapping[str, Any], images: Tensor, device: torch.device
) -> tuple[Identity, Identity]:
    """For an attack or a measurement on trained models. `own` names the user's functions in it."""
    weights = [model.record["result"]["weights"] for model in models]
    inputs: Identity = {"the weights": weights} if models else {}
    witness, own, images = revisions("layer"), dict(own), images[:PROBED_IMAGES]
    with ExitStack() as stack:
        for number, model in enumerate(models):
            role = "model" if number == 0 else f"model {number + 1}"
            if model.method.built_in:
                # In float64, another processor's rounding flips no sign in the tokens' search.
                module = stack.enter_context(model.opened(CPU, torch.float64))
                witness |= model_identity(module, images, role)
            else:  # a GPU draws other random numbers than a CPU, so their probes are named apart
                module = stack.enter_context(model.opened(device))
                inputs |= model_identity(module, images, f"{device.type} {role}")
                own[f"the {role}'s code and attributes"] = module
        witness |= code_identity(own, ATTACKING_CODE, images)
    return inputs, witness | (OF_A_USERS_FUNCTION if own else {})


def source_digest(function: Callable[..., Any]) -> str:
    """Of a function's own text, by which a notebook finds its measurement among shipped records."""
    if function.__name__ != "<lambda>":  # whose source is its whole line
        with suppress(OSError, TypeError, SyntaxError):
            return digest(
                ast.unparse(bare_tree(textwrap.dedent(inspect.getsource(function)))).split()
            )
    return instructions_digest(function.__code__) if inspect.isfunction(function) else ""
