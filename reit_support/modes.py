"""Switch a user's model between train and eval mode, and afterwards put it back as it was.

A plain `model.train()` or `model.eval()` would overrule the user's own choices, such as a frozen
BatchNorm or MC dropout. These functions keep them.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn

Modes = list[tuple[nn.Module, bool]]  # each module, and whether it is in train mode
_DEPENDS_ON_MODE = re.compile("Dropout|DropPath|StochasticDepth|BatchNorm")  # in a class's name


@contextmanager
def frozen(model: nn.Module, weights: bool = True) -> Iterator[None]:
    """Switch to eval mode and stop the `weights`' gradients. Both are put back."""
    leave_inference_mode(model)
    trainable = [
        parameter for parameter in model.parameters() if weights and parameter.requires_grad
    ]
    with ExitStack() as undo:
        undo.enter_context(in_mode(model, training=False))
        for parameter in trainable:
            parameter.requires_grad_(False)
            undo.callback(parameter.requires_grad_, True)
        # A BatchNorm that stays in train mode would learn from our passes.
        for module in filter(_is_training, model.modules()):
            for buffer in module.buffers(recurse=False):
                undo.callback(buffer.data.copy_, buffer.clone())
        yield


@contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """`set_mode` for the length of a `with` block."""
    with ExitStack() as undo:
        for module in filter(_refuses_modes, model.modules()):
            # Its graph has the mode that it was exported in, so the flag may change harmlessly.
            refusals = {name: vars(module).pop(name) for name in ("train", "eval")}
            undo.callback(vars(module).update, refusals)
        undo.callback(restore_modes, modes_of(model))
        set_mode(model, training)
        yield


def set_mode(model: nn.Module, training: bool) -> None:
    """Call `train()` or `eval()`, but leave the parts whose mode the user has chosen."""
    chosen = _frozen_parts(model) if training else _sampling_parts(model)
    modes = [pair for part in chosen for pair in modes_of(part)]
    if training:
        model.train()
    else:
        model.eval()  # which a module may override too
    restore_modes(modes)


def _frozen_parts(parent: nn.Module) -> Iterator[nn.Module]:
    """The parts in eval mode that stay so in training.

    They have only frozen weights, or are single layers that were taken out of train mode. Any
    other part is probably in eval mode only because it was loaded that way.
    """
    for part in parent.children():
        trainable = [weight.requires_grad for weight in part.parameters()]
        is_frozen = bool(trainable) and not any(trainable)
        is_singled_out = _is_training(parent) and not list(part.children())
        if not _is_training(part) and (is_frozen or is_singled_out):
            yield part
        else:
            yield from _frozen_parts(part)


def _sampling_parts(model: nn.Module) -> list[nn.Module]:
    """The parts in train mode that stay so at inference, as in MC dropout.

    They lie inside a module in eval mode, or are dropout around weights that are all in eval mode.
    """
    modules = list(model.modules())
    resting = [module for module in modules if not _is_training(module)]
    parts = [part for module in resting for part in module.children() if _is_training(part)]
    # `train()` reaches all that is inside a part. So one around a layer in eval mode is in train
    # mode only because it is new, as an adapter is.
    parts = [part for part in parts if all(map(_is_training, part.modules()))]
    _refuse_new_or_sampling(model, parts)
    weighted = [module for module in modules if list(module.parameters(recurse=False))]
    if weighted and not any(map(_is_training, weighted)):
        parts += [m for m in modules if _is_training(m) and "Dropout" in type(m).__name__]
    return parts


def _refuse_new_or_sampling(model: nn.Module, parts: list[nn.Module]) -> None:
    """A new head with dropout looks exactly like an old one that was put back in train mode."""
    weighted = (part for part in parts if list(part.parameters()))
    inside = {layer for part in weighted for layer in part.modules() if layer is not part}
    names = [
        name
        for name, layer in model.named_modules()
        if layer in inside and _DEPENDS_ON_MODE.search(type(layer).__name__)
        if getattr(layer, "p", 1) and getattr(layer, "drop_prob", 1)
    ]
    if names:
        raise ValueError(
            f"The model is in eval mode, but these layers are in train mode: {', '.join(names)}. "
            "If that is only because they are new, call model.eval(). For MC dropout, then call "
            "train() on the dropout layers alone."
        )


def modes_of(model: nn.Module) -> Modes:
    """Parents come before their children, and a shared module comes once for each parent."""
    return [(m, _is_training(m)) for _, m in model.named_modules(remove_duplicate=False)]


def restore_modes(modes: Modes) -> None:
    """Modes return through `train`, where modules merge adapters and drop caches."""
    for module, training in modes:
        if _is_training(module) != training:
            module.train(training)


def leave_inference_mode(model: nn.Module) -> None:
    """Replace weights that were made under torch.inference_mode, which autograd refuses."""
    with torch.inference_mode(False), torch.no_grad():
        for tensor in (*model.parameters(), *model.buffers()):
            if not nn.parameter.is_lazy(tensor) and tensor.is_inference():
                copy = tensor.clone()
                if isinstance(tensor, nn.Parameter):
                    copy = nn.Parameter(copy, tensor.requires_grad)
                torch.utils.swap_tensors(tensor, copy)


def _is_training(module: nn.Module) -> bool:
    return getattr(module, "training", False)  # torch.jit.freeze removes the flag


def _refuses_modes(module: nn.Module) -> bool:
    """Whether it comes from torch.export, whose `train` and `eval` only raise an error."""
    replacement = vars(module).get("train")
    return getattr(replacement, "__qualname__", "").startswith("ExportedProgram.")
