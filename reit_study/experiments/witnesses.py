"""The inputs and the witness under which a study stores each kind of result.

Each function returns both. What a built-in method does belongs to the witness, which `keep` may
overrule. What a user's own function does belongs to the inputs, which it may not.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reit_audit.attacks.catalog import Attack
from reit_audit.witnesses import attack_witness, model_witness
from reit_core.runtime.seeds import digest
from reit_core.runtime.sources import model_digest
from reit_core.runtime.witness import Witness, revisions, sketch, value_witness, weights_witness
from reit_core.training.first_step import first_step_witness
from reit_core.training.inputs import checked_sample, require_module
from reit_study.data.datasets import Data
from reit_study.experiments import migrations
from reit_study.experiments.methods import Method
from reit_study.experiments.models import Trained
from reit_study.experiments.requests import Request
from reit_study.settings.profiles import Settings

CPU = torch.device("cpu")
# A measurement's witness is cut off after this many of torch's operations, or values computed.
MOST_OPERATIONS, MOST_VALUES = 5000, 20_000_000


def of_a_start(
    model: nn.Module, method: Method, data: Data, settings: Settings, device: torch.device
) -> tuple[Witness, Witness]:
    """Of an untrained model. A built-in one runs on the CPU, so that any machine can check it."""
    require_module(model)
    device = CPU if method.built_in else device
    sample, _ = checked_sample(model.to(device), data.train, device)
    inputs = weights_witness(model.state_dict()) | {"the class names": digest(data.classes)}
    first_step = first_step_witness(model, *sample, settings)
    if method.built_in:
        return inputs, first_step
    ours = {name: first_step.pop(name) for name in revisions("layer", "trainer")}
    source = {"the method's source": digest(method.own_code(), model_digest(model))}
    return inputs | source | first_step, ours | migrations.of_a_users_function()


def of_models(
    models: Sequence[Trained], images: Tensor, eps: float, device: torch.device
) -> tuple[Witness, Witness]:
    inputs: Witness = {"the weights": [model.record["result"]["weights"] for model in models]}
    witness: Witness = {}
    for number, model in enumerate(models):
        role = "model" if number == 0 else f"model {number + 1}"
        if model.method.built_in:
            # In float64, another processor's rounding flips no sign in the tokens' search.
            with model.opened(CPU, torch.float64) as module:
                witness |= model_witness(module, images[:2], eps, role)
        else:
            with model.opened(device) as module:
                inputs |= model_witness(module, images, eps, role)
            inputs[f"the {role}'s method"] = model.own_method()
            witness |= migrations.of_a_users_function()
    return inputs, witness


def of_own_attacks(
    attacks: Mapping[str, Attack], request: Request, model: nn.Module, images: Tensor
) -> Witness:
    inputs: Witness = {}
    for name, attack in attacks.items():
        settings = request["settings"][name]
        inputs |= attack_witness(attack, settings, model, images, request["eps"], request["norm"])
        inputs[f"what {name} may see and do"] = [attack.sees, attack.bounded]
    return inputs


def of_a_measurement(run: Callable[[], Any], models: Sequence[nn.Module]) -> Witness:
    """Its value if it is short, and in any case the first images that it shows to the models."""
    shown: list[Tensor] = []
    value = "unfinished"

    def note(_: nn.Module, given: tuple[Any, ...]) -> None:
        shown.extend(images for images in given[:1] if isinstance(images, Tensor))

    with ExitStack() as stack:
        for model in models:
            stack.enter_context(model.register_forward_pre_hook(note))
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))  # if it is cut off
        with suppress(_CutOff), _Budget():
            value = run()
    inputs = value_witness("the measurement's value", value)
    return inputs | {"the images that the measurement shows the model": sketch(*shown)}


class _CutOff(BaseException):
    """Not an Exception, so that the function's own error handling cannot swallow it."""


class _Budget(TorchFunctionMode):
    """Stops a function after a fixed amount of work, at the same place on every machine."""

    operations = values = 0
    is_spent = False

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        if isinstance(result, Tensor) and not self.is_spent:
            self.operations += 1
            self.values += result.numel() if result._base is None else 0
            if self.operations > MOST_OPERATIONS or self.values > MOST_VALUES:
                self.is_spent = True
                raise _CutOff
        return result
