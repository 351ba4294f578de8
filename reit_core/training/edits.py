"""Describe the changes made to a model since it was built, and apply them to a new one."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.architectures import measured_map

# The layers that a file may ask for, with the arguments that build each.
LAYERS: dict[str, tuple[str, ...]] = {
    "Linear": ("in_features", "out_features"),
    "Conv2d": ("in_channels", "out_channels", "kernel_size", "stride", "padding", "groups"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine"),
    "BatchNorm1d": ("num_features", "eps", "momentum", "affine"),
    "Dropout": ("p",),
    "Flatten": ("start_dim", "end_dim"),
    "GELU": ("approximate",),
    "LeakyReLU": ("negative_slope",),
    "Softmax": ("dim",),
    "LogSoftmax": ("dim",),
    "ReLU": (),
    "SiLU": (),
    "Tanh": (),
    "Sigmoid": (),
    "Identity": (),
}
_PLAIN = (bool, int, float, str)

# An edit has the key "at", a module's path, and one more: "layer" (a new layer in its place),
# "keep" (the children that were not deleted) or "set" (new values of attributes).
Edit = dict[str, Any]


def find_edits(built: nn.Module, live: nn.Module, path: str = "") -> Iterator[Edit]:
    """The differences that can be described. The caller checks that there are no others."""
    live = unwrapped(live)
    if (layer := _describe(live)) is not None:
        if layer != _describe(built):
            yield {"at": path, "layer": layer}
        return
    if not isinstance(live, type(built)):
        return
    if changed := _changed_attributes(built, live):
        yield {"at": path, "set": changed}
    old, new = _children(built), _children(live)
    left = [name for name in old if hasattr(live, name)]
    if len(left) < len(old):
        yield {"at": path, "keep": left}
    for name in (name for name in left if name in new):
        yield from find_edits(old[name], new[name], f"{path}.{name}".lstrip("."))


def apply_edits(model: nn.Module, edits: list[Edit]) -> list[nn.Module]:
    """Returns the new layers. They are on the meta device, as their sizes are not yet checked."""
    layers = []
    for edit in edits:
        module = model.get_submodule(edit["at"])
        if "layer" in edit:
            with torch.device("meta"):
                layers.append(_build(edit["layer"]))
            model.set_submodule(edit["at"], layers[-1])
        elif "keep" in edit:
            for name in _children(module).keys() - edit["keep"]:
                delattr(module, name)
        else:
            if strays := edit["set"].keys() - _attributes(module).keys():
                raise ValueError(f"{type(module).__name__} has no setting {min(strays)!r}")
            vars(module).update(edit["set"])
    return layers


@torch.no_grad()
def merged_weights(built: nn.Module, live: nn.Module, stored: set[str]) -> dict[str, Tensor]:
    """Weights of `built` that `live` computes: under an adapter, pruning or a parametrization.

    `live` must be in eval mode and have run since its last update, as pruning works in a hook.
    """
    merged = {}
    for key in built.state_dict():
        path, _, name = key.rpartition(".")
        plain, module = built.get_submodule(path), plain_submodule(live, path)
        if type(plain) is nn.Linear and type(module).forward is not nn.Linear.forward:
            matrix, bias = measured_map(module, plain.in_features, next(module.parameters()))
            merged[key] = matrix if name == "weight" else bias
        elif key not in stored:
            merged[key] = getattr(module, name)
    return merged


def _children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, this has a shared layer under each of its names."""
    parts = module.named_modules(remove_duplicate=False)
    return {name: part for name, part in parts if name and "." not in name}


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if type(value) in _PLAIN and not name.startswith("_") and name != "training"
    }


def _changed_attributes(built: nn.Module, live: nn.Module) -> dict[str, Any]:
    old = _attributes(built)
    return {
        name: value for name, value in _attributes(live).items() if old.get(name, value) != value
    }


def _describe(layer: Any) -> dict[str, Any] | None:
    if type(layer) is nn.Sequential:
        children = {name: _describe(child) for name, child in _children(layer).items()}
        return {"kind": "Sequential", "children": children} if all(children.values()) else None
    for kind, names in LAYERS.items():
        standard = getattr(nn, kind)
        if isinstance(layer, standard) and type(layer).forward is standard.forward:
            arguments = {name: getattr(layer, name) for name in names}
            if kind in ("Linear", "Conv2d", "LayerNorm"):
                arguments["bias"] = layer.bias is not None
            return {"kind": kind, "arguments": arguments}
    return None


def _build(layer: dict[str, Any]) -> nn.Module:
    kind = layer["kind"]
    if kind == "Sequential":
        children = ((name, _build(child)) for name, child in layer["children"].items())
        return nn.Sequential(OrderedDict(children))
    if kind not in LAYERS or not {*LAYERS[kind], "bias"}.issuperset(layer["arguments"]):
        raise ValueError(f"a checkpoint cannot ask for the layer {layer}")
    return getattr(nn, kind)(**layer["arguments"])


# Modules that only wrap a model, and the attribute in which each holds it. A checkpoint leaves them
# out. They go by the name of their class, so that peft need not be installed.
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
    part: Any = model
    for name in key.split("."):
        if name != _inner_name(part):
            kept.append(name)
        part = getattr(part, name, None)
    return ".".join(kept)


def plain_submodule(model: nn.Module, path: str) -> nn.Module:
    """`get_submodule` for a path without wrappers."""
    module = unwrapped(model)
    for name in filter(None, path.split(".")):
        module = unwrapped(module.get_submodule(name))
    return module
