"""A trained model in one safetensors file, with all that is needed to build it again."""

import json
import os
import warnings
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from reit_core.method.entangle import (
    entangled_layers,
    restore_token_settings,
    token_mode,
    token_settings,
    weights_of,
)
from reit_core.training.edits import apply_edits, find_edits, merged_weights, plain_key, unwrapped
from reit_support.backbones.classifier import Classifier
from reit_support.backbones.design import Design, design_of, first_difference, shapes_only
from reit_support.files import read_tensors, write_tensors
from reit_support.modes import frozen
from reit_support.seeds import seeded

MERGED = "merged/"  # before the key of a weight that the saved model computed from others

Weights = dict[str, Tensor]


class CheckpointWarning(UserWarning):
    """A model from `build_classifier` has changed so much that its file alone cannot build it."""


def save_checkpoint(
    model: nn.Module,
    path: str | os.PathLike[str],
    *,
    settings: dict[str, Any] | None = None,
    needs_model: bool = False,
) -> Path:
    """Write the weights, the token settings and, for a `build_classifier` model, its shape.

    Such a model is built again from what will be written, and must give the same logits. If it
    does not, a warning says that loading needs `model=`, as a model of your own class does.
    `needs_model` asks for such a file, for changes that do not show in the logits.
    `settings` is kept with them; `reit evaluate` takes its defaults from there.
    """
    weights = _plain_weights(model)
    content: dict[str, Any] = {
        "model": None,
        "tokens": token_settings(model),
        "scales": {name: float(layer.sampler.scale) for name, layer in _layers(model).items()},
        "calibrated": [name for name, layer in _layers(model).items() if layer.sampler.calibrated],
        "design": _design(model),
        "settings": settings or {},
    }
    try:
        json.dumps(content)
    except TypeError as error:
        raise ValueError(f"A checkpoint's settings must be plain values: {error}.") from None
    classifier = unwrapped(model)
    if isinstance(classifier, Classifier) and not needs_model:
        try:
            description, merged = _described(classifier, weights, content)
        except (ValueError, RuntimeError, AttributeError, AssertionError, TypeError) as error:
            warnings.warn(
                f"The file alone cannot build this model again ({error}). To load it, make the "
                "same changes to a new one, and use load_checkpoint(path, model=...).",
                CheckpointWarning,
                stacklevel=2,
            )
        else:
            content, weights = content | description, weights | merged
    file = Path(path).expanduser()
    write_tensors(file, "checkpoint", weights, content)
    return file


def checkpoint_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The `settings` that `save_checkpoint` was given."""
    return read_tensors(Path(path).expanduser(), "checkpoint")[1]["settings"]


def load_checkpoint(
    path: str | os.PathLike[str], *, model: nn.Module | None = None, seed: int | None = None
) -> Any:
    """The saved model, in eval mode, with `seed` for its tokens. Nothing is unpickled or fetched.

    It comes back in float32, with no wrapper and with adapters merged. A model that did not come
    from `build_classifier` is loaded into the `model` that you pass, which keeps its own of these.
    """
    weights, content = read_tensors(Path(path).expanduser(), "checkpoint")
    if model is None and content.get("model") is None:
        raise ValueError(
            f"{path} holds a model of your own making: use load_checkpoint(path, model=...)."
        )
    try:
        if model is None:
            model = _built(content, weights)
        else:
            state = _fitted(model, weights)
            if difference := first_difference(_saved_design(content), _design(model)):
                raise ValueError(f"it does not fit the model: {difference}")
            model.load_state_dict(state)
        _restore_tokens(model, content, seed)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"Cannot load {path}: {str(error).rstrip('.')}.") from error
    return model.eval()


def _plain_weights(model: nn.Module) -> Weights:
    if not isinstance(model, nn.Module):
        raise ValueError(f"save_checkpoint takes a model, and then a path, not a {type(model)}.")
    weights = {}
    for key, value in weights_of(model).items():
        if not isinstance(value, Tensor) or value.is_quantized or value.layout != torch.strided:
            raise ValueError(
                f"Cannot save {key}, which is not a plain, dense tensor. Save the model as it was "
                "before it was quantized or packed."
            )
        if nn.parameter.is_lazy(value) or value.is_meta:
            raise ValueError(f"Cannot save {key}, which has no values yet.")
        weights[plain_key(model, key)] = value
    return weights


def _layers(model: nn.Module) -> dict[str, Any]:
    """The entangled layers, by their paths without wrappers."""
    entangled = entangled_layers(model)
    named = model.named_modules()
    return {plain_key(model, name): layer for name, layer in named if layer in entangled}


def _design(model: nn.Module) -> Design:
    """What a model that the weights are loaded into must share with the saved one."""
    modules = {plain_key(model, name): module for name, module in model.named_modules()}
    design = design_of(modules)
    for path, module in modules.items():
        if isinstance(module, Classifier):
            for key in ("mean", "deviation"):
                values = [round(value, 6) for value in getattr(module, key).flatten().tolist()]
                design[f"the normalisation's {key} {path}".strip()] = values
            design[f"enlarge_to {path}".strip()] = module.enlarge_to
    return design


def _saved_design(content: dict[str, Any]) -> Design:
    if "design" in content or content.get("model") is None:
        return content.get("design", {})
    with shapes_only():  # up to format version 2, only the classifier's arguments tell
        saved = Classifier(**content["model"])
    apply_edits(saved, content.get("edits", []))
    saved.mean, saved.deviation = (torch.tensor(saved.spec[key]) for key in ("mean", "deviation"))
    return _design(saved)


def _restore_tokens(model: nn.Module, content: dict[str, Any], seed: int | None) -> None:
    restore_token_settings(model, content["tokens"], seed)
    for name, layer in _layers(model).items():
        layer.sampler.scale = content.get("scales", {}).get(name, layer.sampler.scale)
        # An older file does not say, but a calibrated layer has no biases.
        guess = [] if layer.sampler.settings.bias else [name]
        layer.sampler.calibrated = name in content.get("calibrated", guess)


def _described(
    model: Classifier, weights: Weights, content: dict[str, Any]
) -> tuple[dict[str, Any], Weights]:
    """The arguments and edits that rebuild `model`, and the merged weights that they need."""
    spec = _present_spec(model)
    like = next(model.parameters())
    with seeded("checkpoint"), frozen(model), torch.compiler.set_stance("force_eager"):
        model.eval()  # all of it, as it will be loaded
        images = torch.rand(2, len(spec["mean"]), spec["image_size"], spec["image_size"]).to(like)
        logits = _logits(model, images)
        if logits.shape[-1] != len(spec["classes"]):  # a new head, whose classes have no names
            spec["classes"] = [str(label) for label in range(logits.shape[-1])]
        plain = Classifier(**spec)
        edits = list(find_edits(plain, model))
        apply_edits(plain, edits)
        merged = merged_weights(plain, model, set(weights))
        merged = {MERGED + key: value for key, value in merged.items()}
        description = json.loads(json.dumps({"model": spec} | ({"edits": edits} if edits else {})))

        again = _built(description, weights | merged, like.dtype).to(like.device).eval()
        _restore_tokens(again, content, None)
        tolerance = max(1e-3, 8 * torch.finfo(like.dtype).eps) * logits.nan_to_num().abs().max()
        if not _logits(again, images).allclose(logits, 0, float(tolerance), equal_nan=True):
            raise ValueError("it gives other logits")
    return description, merged


@torch.no_grad()
def _logits(model: nn.Module, images: Tensor) -> Tensor:
    with seeded("checkpoint", model=model), token_mode(model, "single"):
        return model(images.clone())


def _present_spec(model: Classifier) -> dict[str, Any]:
    """`model.spec`, updated for new class names, a new normalisation or a new input size."""
    spec: dict[str, Any] = model.spec | {"classes": [str(name) for name in model.classes]}
    if model.enlarge_to != spec.get("enlarge_to"):
        spec["enlarge_to"] = model.enlarge_to
    for key in ("mean", "deviation"):
        values = getattr(model, key).flatten()
        if not values.equal(torch.tensor(spec[key]).to(values)):
            spec[key] = values.tolist()
    backbone: Any = unwrapped(model.backbone)
    embedding = getattr(backbone, "patch_embed", None)
    arguments = dict(spec["timm_arguments"])
    if getattr(embedding, "img_size", None) is None:
        return spec
    assert embedding is not None
    (height, width), (patch, _) = embedding.img_size, embedding.patch_size
    if height == width and arguments.get("img_size") not in (None, height, [height, width]):
        arguments["img_size"] = height
        if model.enlarge_to is None:
            spec["image_size"] = height
    if arguments.get("patch_size", patch) != patch:
        arguments["patch_size"] = patch
    if arguments != spec["timm_arguments"] and spec["timm_name"].startswith("swin"):
        arguments["window_size"] = backbone.layers[0].blocks[0].window_size[0]
    return spec | {"timm_arguments": arguments}


def _built(content: dict[str, Any], weights: Weights, dtype: torch.dtype = torch.float32) -> Any:
    spec, edits = content["model"], content.get("edits", [])
    head = weights.get("backbone.head.weight", weights.get("backbone.head.fc.weight"))
    if not edits and head is not None and len(head) != len(spec["classes"]):
        # Format version 1 kept the old classes after reset_classifier.
        spec = spec | {"classes": [str(label) for label in range(len(head))]}

    # A few bytes can describe a huge model, so its shapes are first compared without memory.
    shapes = None
    with suppress(ValueError), shapes_only():  # the real build below gives the cause
        shapes = Classifier(**spec)
    if shapes is not None:
        apply_edits(shapes, edits)
        _fitted(shapes, weights)

    with torch.random.fork_rng(devices=[]):
        model = Classifier(**spec)
    new_layers = apply_edits(model, edits)
    state = _fitted(model, weights)
    for layer in new_layers:
        layer.to_empty(device="cpu")
    model.to(dtype).load_state_dict(state)
    return model


def _fitted(model: nn.Module, weights: Weights) -> Weights:
    """`weights` under the keys of `model`, which must have exactly these."""
    wanted = weights_of(model)
    own = {key: value for key, value in weights.items() if not key.startswith(MERGED)}
    if own.keys() != wanted.keys():  # format version 1 kept the wrappers' names
        actual = {plain_key(model, key): key for key in wanted}
        if own.keys() != actual.keys() and len(own) < len(weights):
            both = own | {key.removeprefix(MERGED): value for key, value in weights.items()}
            own = {key: value for key, value in both.items() if key in actual}
        own = {actual.get(key, key): value for key, value in own.items()}
    if missing := sorted(wanted.keys() - own.keys()):
        raise ValueError(f"it does not fit the model, whose {missing[0]} is not in the file")
    if extra := sorted(own.keys() - wanted.keys()):
        raise ValueError(f"it does not fit the model, which has no {extra[0]}")
    for key, value in own.items():
        if not nn.parameter.is_lazy(wanted[key]) and value.shape != wanted[key].shape:
            raise ValueError(
                f"it does not fit the model: {key} is {tuple(value.shape)} in the file, and "
                f"{tuple(wanted[key].shape)} in the model"
            )
    _require_equal_where_tied(model, own)
    return own


def _require_equal_where_tied(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    first_key: dict[int, str] = {}
    for key, parameter in model.named_parameters(remove_duplicate=False):
        first = first_key.setdefault(id(parameter), key)
        if first != key and key in weights and not weights[key].equal(weights[first]):
            raise ValueError(f"the model ties {key} to {first}, and in the file they differ")
