"""Read how a file of weights was trained: the model's arguments, and its input normalisation.

timm and transformers keep these in JSON files beside the weights, and our checkpoints inside.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import timm

CONFIG = "config.json"
PREPROCESSORS = ("preprocessor_config.json", "processor_config.json")  # transformers writes either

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
    # In a checkpoint of ours: the size of its images, and the size that it enlarged them to.
    enlargements: dict[int, int | None] = field(default_factory=dict)


def read_record(name: str, path: Path, weights: str) -> WeightRecord:
    """The record of the file at `path`, which `weights` led to for the timm model `name`."""
    if weights == "timm" or path.name == f"{name}.safetensors":
        return WeightRecord(statistics=published_statistics(name))
    if path.suffix == ".npz":  # Google trained all of these on pixels in [-1, 1]
        return WeightRecord(statistics=([0.5] * 3, [0.5] * 3))
    try:
        if spec := _checkpoint_spec(path):
            return WeightRecord(
                spec["timm_name"],
                _carried(spec["timm_arguments"]),
                (spec["mean"], spec["deviation"]),
                enlargements={spec["image_size"]: spec.get("enlarge_to")},
            )
        config = read_config(path.with_name(CONFIG))
        record = _from_transformers(config) if "model_type" in config else WeightRecord()
        record = _from_timm(config) if "architecture" in config else record
        channels = config.get("num_channels", 3)
        return replace(record, statistics=record.statistics or _preprocessing(path, channels))
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"The {CONFIG} or metadata of {path} is malformed: {error!r}.") from error


def published_statistics(name: str) -> Statistics | None:
    published: Any = timm.get_pretrained_cfg(name)
    return published and (published.mean, published.std)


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


def _from_transformers(config: dict[str, Any]) -> WeightRecord:
    arguments = {ours: config[theirs] for theirs, ours in _ARGUMENTS.items() if theirs in config}
    if not config.get("qkv_bias", True):
        arguments["qkv_bias"] = False
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        arguments["act_layer"] = _ACTIVATIONS.get(activation, activation)
    heads, norm_eps = config.get("num_attention_heads"), config.get("layer_norm_eps")
    return WeightRecord(None, arguments, None, heads, norm_eps)


def _preprocessing(path: Path, channels: int) -> Statistics | None:
    """What transformers' image processor does to bytes, as a normalisation of pixels in [0, 1]."""
    first, second = (read_config(path.with_name(name)) for name in PREPROCESSORS)
    steps = first or second.get("image_processor", {})
    if not steps.get("do_normalize", True):
        steps |= {"image_mean": 0, "image_std": 1}
    if "image_mean" not in steps:
        return None
    white = 255 * (steps.get("rescale_factor", 1 / 255) if steps.get("do_rescale", True) else 1)
    mean, deviation = (np.broadcast_to(steps[key], channels) for key in ("image_mean", "image_std"))
    return (mean / white).tolist(), (deviation / white).tolist()
