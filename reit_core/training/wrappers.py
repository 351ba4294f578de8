"""Modules that only wrap a model, and put their own names into its state_dict."""

from torch import nn

# By the name of a class, so that peft need not be installed: the attribute that holds the model.
WRAPPERS = {
    "OptimizedModule": "_orig_mod",  # torch.compile
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "PeftModel": "base_model",
    "BaseTuner": "model",
}


def _inner_name(module: nn.Module) -> str | None:
    kinds = (kind.__name__ for kind in type(module).__mro__)
    return next((WRAPPERS[kind] for kind in kinds if kind in WRAPPERS), None)


def unwrapped(module: nn.Module) -> nn.Module:
    while name := _inner_name(module):
        module = getattr(module, name)
    return module


def plain_key(model: nn.Module, key: str) -> str:
    """A key of `model`'s state_dict, as it would be with no wrapper at any depth."""
    kept = []
    module: nn.Module | None = model
    for name in key.split("."):
        if module is None or name != _inner_name(module):
            kept.append(name)
        module = None if module is None else module._modules.get(name)
    return ".".join(kept)


def plain_submodule(model: nn.Module, path: str) -> nn.Module:
    """`get_submodule` for a path without wrappers."""
    module = unwrapped(model)
    for name in filter(None, path.split(".")):
        module = unwrapped(module.get_submodule(name))
    return module
