"""What is recorded beside a file of weights: the model's arguments and its normalisation."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import timm

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"

# transformers' names for timm's arguments, and for its activations.
_ARGUMENTS = {"image_size": "img_size", "patch_size": "patch_size", "window_size": "window_size"}
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_fast": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}

Statistics = tuple[Sequence[float], Sequence[float]]


@dataclass(frozen=True)
class WeightRecord:
    """The record is empty for a bare file of tensors."""

    architecture: str | None = None  # timm's name for the model, if timm built it
    arguments: dict[str, Any] = field(default_factory=dict)  # under timm's names
    statistics: Statistics | None = None
    # Where transformers built the model:
    heads: int | None = None
    norm_eps: float | None = None


def read_record(name: str, path: Path, weights: str) -> WeightRecord:
    """The record of the file at `path`, which `weights` led to for the timm model `name`."""
    if weights == "timm" or path.name == f"{name}.safetensors":
        published: Any = timm.get_pretrained_cfg(name)
        return WeightRecord(statistics=published and (published.mean, published.std))
    try:
        if spec := _checkpoint_spec(path):
            statistics = spec["mean"], spec["deviation"]
            return WeightRecord(spec["timm_name"], _carried(spec["timm_arguments"]), statistics)
        config = read_config(path.with_name(CONFIG))
        if "architecture" in config:
            return _from_timm(config)
        if "model_type" in config:
            return _from_transformers(config, read_config(path.with_name(PREPROCESSOR)))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The {CONFIG} or metadata of {path} is malformed: {error!r}.") from error
    return WeightRecord()


def read_config(path: Path) -> dict[str, Any]:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}.") from error


def _checkpoint_spec(path: Path) -> dict[str, Any] | None:
    """The classifier's arguments, if `save_checkpoint` wrote this file."""
    if path.suffix != ".safetensors":
        return None
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads((file.metadata() or {}).get("reit", "{}")).get("model")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or is not a safetensors file.") from error


def _from_timm(config: dict[str, Any]) -> WeightRecord:
    inputs = config.get("pretrained_cfg", config)  # older files have one level
    statistics = (inputs["mean"], inputs["std"]) if "mean" in inputs else None
    arguments = {"img_size": inputs.get("input_size", [224])[-1]} | (config.get("model_args") or {})
    return WeightRecord(config["architecture"], _carried(arguments), statistics)


def _carried(arguments: dict[str, Any]) -> dict[str, Any]:
    """Without the classes, channels and dropout rates, which the new task decides."""
    return {
        key: value
        for key, value in arguments.items()
        if key not in ("num_classes", "in_chans") and not key.endswith("_rate")
    }


def _from_transformers(config: dict[str, Any], preprocessor: dict[str, Any]) -> WeightRecord:
    arguments = {ours: config[theirs] for theirs, ours in _ARGUMENTS.items() if theirs in config}
    if not config.get("qkv_bias", True):
        arguments["qkv_bias"] = False
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        arguments["act_layer"] = _ACTIVATIONS.get(activation, activation)
    channels = config.get("num_channels", 3)
    statistics: Any = None
    if not preprocessor.get("do_normalize", True):
        statistics = [0.0] * channels, [1.0] * channels
    elif "image_mean" in preprocessor:
        values = preprocessor["image_mean"], preprocessor["image_std"]
        statistics = tuple(np.broadcast_to(value, channels).tolist() for value in values)
    heads, norm_eps = config.get("num_attention_heads"), config.get("layer_norm_eps")
    return WeightRecord(None, arguments, statistics, heads, norm_eps)
