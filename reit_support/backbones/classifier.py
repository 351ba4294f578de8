"""Classifiers of pixels in [0, 1]: a timm backbone, with its input normalisation inside."""

import difflib
import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any, Literal

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_support.backbones.design import design_of, first_difference, shapes_only
from reit_support.backbones.records import (
    Statistics,
    WeightRecord,
    published_statistics,
    read_record,
)
from reit_support.backbones.weights import WeightsWarning, find_weights, load_pretrained
from reit_support.settings import MAX_IMAGE_SIZE

IMAGENET_STATISTICS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# The tags are named, because timm's defaults differ between models and releases.
PAPER_BACKBONES = {
    "vit_t": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "vit_s": "vit_small_patch16_224.augreg_in21k_ft_in1k",
    "deit_t": "deit_tiny_patch16_224.fb_in1k",
    "deit_s": "deit_small_patch16_224.fb_in1k",
    "swin_t": "swin_tiny_patch4_window7_224.ms_in1k",
    "swin_s": "swin_small_patch4_window7_224.ms_in1k",
}

# For the CPU. `grid` is the number of patches along a side, whatever the image size.
_VIT, _SWIN = "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"
SMALL_BACKBONES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "vit_micro": (_VIT, 2, {"embed_dim": 48, "depth": 2, "num_heads": 2}),
    "vit_mini": (_VIT, 4, {"embed_dim": 64, "depth": 4, "num_heads": 2}),
    "swin_micro": (_SWIN, 4, {"embed_dim": 16, "depths": [1, 1], "num_heads": [1, 2]}),
    "swin_mini": (_SWIN, 8, {"embed_dim": 32, "depths": [2, 2], "num_heads": [1, 2]}),
}

# For a CPU, from weights="facebook/dinov2-small": all of its 12 blocks, or the first four.
_DINOV2 = "vit_small_patch14_dinov2.lvd142m"
PRETRAINED_BACKBONES = {"dinov2_s": (_DINOV2, 12), "dinov2_s4": (_DINOV2, 4)}
PRETRAINED_GRID = 4  # patches along a side, up to 64 px

MAX_WEIGHTS = 3_000_000_000  # ViT-G has 1.8 billion
MAX_BLOCKS = 500
MAX_CLASSES = 1_000_000
MAX_PATCHES = 512**2  # Swin has as many at 2,048 px

# timm arguments that would read a file or the network, which a checkpoint must never cause.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "features_only")
_SIZE = ("embed_dim", "depth", "depths")
_GEOMETRY = ("patch_size", "window_size")


class Classifier(nn.Module):
    """Pixels in [0, 1] to logits. `spec` holds the arguments that build it again."""

    mean: Tensor
    deviation: Tensor
    enlarge_to: int | None = None

    def __init__(self, **spec: Any) -> None:
        super().__init__()
        name, arguments = spec["timm_name"], spec["timm_arguments"]
        timm_name(name)  # refuses a hub address
        if refused := [key for key in arguments if key.startswith(_LOADING_ARGUMENTS)]:
            raise ValueError(f"A classifier takes no {refused[0]!r}: pass `weights` in its place.")
        self.spec = spec
        self.classes: list[str] = spec["classes"]
        self.enlarge_to = spec.get("enlarge_to")
        build = partial(
            timm.create_model,
            name,
            num_classes=len(self.classes),
            in_chans=len(spec["mean"]),
            **arguments,
        )
        try:
            _require_within_limits(build, spec)
            self.backbone = build()
        except (TypeError, KeyError, RuntimeError, AssertionError) as error:
            raise ValueError(f"timm cannot build {name} with {arguments}: {error}") from error
        if getattr(getattr(self.backbone, "patch_embed", None), "num_patches", 17) <= 16:
            for module in self.backbone.modules():  # over so few tokens, plain products are faster
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        for key in ("mean", "deviation"):
            self.register_buffer(key, torch.tensor(spec[key]).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        inputs = (pixels - self.mean) / self.deviation
        if self.enlarge_to is not None:
            inputs = F.interpolate(inputs, self.enlarge_to, mode="bilinear")
        return self.backbone(inputs)


def _require_within_limits(build: Callable[[], nn.Module], spec: dict[str, Any]) -> None:
    """Check the model's size before it takes memory: a small checkpoint can ask for terabytes."""
    arguments = spec["timm_arguments"]
    for side in (spec["image_size"], spec.get("enlarge_to"), np.max(arguments.get("img_size", 1))):
        if side is not None and not 1 <= side <= MAX_IMAGE_SIZE:
            raise ValueError(
                f"image_size and enlarge_to must be from 1 to {MAX_IMAGE_SIZE:,} px, not {side:,}."
            )
    blocks = np.sum(arguments.get("depths", arguments.get("depth", 0)))
    if blocks > MAX_BLOCKS:
        raise ValueError(f"A model of {blocks:,} blocks is past the limit of {MAX_BLOCKS}.")
    # A few of timm's models read a value while they are built, and cannot be sized this way.
    with suppress(NotImplementedError, RuntimeError), shapes_only():
        shapes = build()
        count = sum(tensor.numel() for tensor in (*shapes.parameters(), *shapes.buffers()))
        if count > MAX_WEIGHTS:
            raise ValueError(f"A model of {count:,} weights is past the limit of {MAX_WEIGHTS:,}.")
        patches = getattr(getattr(shapes, "patch_embed", None), "num_patches", None) or 0
        if patches > MAX_PATCHES:
            raise ValueError(f"{patches:,} patches are past the limit of {MAX_PATCHES:,}.")


def timm_name(backbone: str) -> str:
    """The name under which timm knows a backbone."""
    if backbone in SMALL_BACKBONES:
        return SMALL_BACKBONES[backbone][0]
    if backbone in PRETRAINED_BACKBONES:
        return PRETRAINED_BACKBONES[backbone][0]
    name = PAPER_BACKBONES.get(backbone, backbone)
    if ":" in name or not timm.is_model(name):
        known = [*PAPER_BACKBONES, *SMALL_BACKBONES, *PRETRAINED_BACKBONES, *timm.list_models()]
        close = difflib.get_close_matches(backbone, known, 1, cutoff=0)[0]
        raise ValueError(f"Unknown backbone {backbone!r}. Did you mean {close!r}?")
    return name


def build_classifier(
    backbone: str,
    classes: Sequence[str] | int,
    *,
    image_size: int = 32,
    statistics: Statistics | Literal["weights"] | None = None,
    weights: str | os.PathLike[str] | None = None,
    enlarge_to: int | None = None,
    **timm_arguments: Any,
) -> Classifier:
    """A plain classifier with a new head. Pass it to `entangle` for ReiT.

    `backbone` is a timm name or one of this module's short names. Up to 64 px, ViTs get patch 4
    and Swins patch 2 and window 4, as in the paper. With `enlarge_to`, the model enlarges each
    image to that size, and the backbone is built for it.

    `weights` is "timm" for the backbone's published weights, a name on the Hugging Face hub, a
    folder, or a file. A config.json beside the file is obeyed. With `depth`, a ViT takes the first
    blocks of the file.

    `statistics` is the mean and deviation of each channel. By default they are those that the
    weights record, and without weights ImageNet's. A bare file records none, and gets those of the
    backbone's published weights; "weights" refuses it.
    """
    name, class_names = timm_name(backbone), _class_names(classes)
    if enlarge_to is not None and (not isinstance(enlarge_to, Integral) or enlarge_to < image_size):
        raise ValueError(
            f"enlarge_to must be at least image_size, {image_size}, not {enlarge_to!r}."
        )
    path = None if weights is None else find_weights(name, str(weights))
    record = WeightRecord() if path is None else read_record(name, path, str(weights))
    side = int(enlarge_to or record.enlargements.get(image_size) or image_size)
    if statistics is None:
        # As in timm, a bare file is taken to follow its backbone's published weights.
        is_published = path is not None and backbone not in SMALL_BACKBONES
        guess = published_statistics(name) if is_published else None
        statistics = record.statistics or guess or IMAGENET_STATISTICS
    mean, deviation = _chosen_statistics(statistics, record)
    model = Classifier(
        timm_name=name,
        timm_arguments=_arguments(backbone, side, record) | timm_arguments,
        classes=class_names,
        image_size=image_size,
        mean=mean,
        deviation=deviation,
        **({"enlarge_to": side} if side != image_size else {}),
    )
    if not any("img" in key for key in timm_arguments):  # else the caller has settled the size
        _require_whole_patches(model, side)
    if path is not None:
        first_blocks = backbone in PRETRAINED_BACKBONES or "depth" in timm_arguments
        load_pretrained(model.backbone, path, first_blocks=first_blocks)
        _match_record(model, record, str(weights))
        _warn_of_other_statistics((mean, deviation), record)
    return model


def _class_names(classes: Sequence[str] | int) -> list[str]:
    count = int(classes) if isinstance(classes, int | np.integer) else len(classes)
    if not 0 <= count <= MAX_CLASSES:
        raise ValueError(f"A classifier has up to {MAX_CLASSES:,} classes, not {count:,}.")
    return list(map(str, range(count) if isinstance(classes, int | np.integer) else classes))


def _arguments(backbone: str, side: int, record: WeightRecord) -> dict[str, Any]:
    """timm's arguments for a backbone that sees images of this side, and has these weights."""
    name = timm_name(backbone)
    arguments: dict[str, Any] = {"img_size": side}
    if backbone in SMALL_BACKBONES:
        _, grid, shape = SMALL_BACKBONES[backbone]
        arguments |= shape | {"patch_size": max(side // grid, 1), "mlp_ratio": 2}
        if name == _SWIN:
            arguments |= {"window_size": grid // 2, "drop_path_rate": 0.0}
    elif backbone in PRETRAINED_BACKBONES:
        arguments["depth"] = PRETRAINED_BACKBONES[backbone][1]
        if side <= 64:
            arguments["patch_size"] = max(side // PRETRAINED_GRID, 1)
    elif side <= 64 and name.startswith("swin"):
        arguments |= {"patch_size": 2, "window_size": 4}
    elif side <= 64 and "patch" in name:
        arguments |= {"patch_size": 4}

    recorded = dict(record.arguments)
    if backbone != name:  # a short name stands for one size of model, which tables quote
        recorded = {key: value for key, value in recorded.items() if key not in _SIZE}
    geometry = {key: recorded.pop(key) for key in _GEOMETRY if key in recorded}
    # Weights that were trained at this very size keep their patch. Others are adapted to ours.
    if np.all(np.equal(record.arguments.get("img_size", side), side)):
        arguments |= geometry
    return recorded | arguments


def _chosen_statistics(
    statistics: Statistics | str, record: WeightRecord
) -> tuple[list[float], list[float]]:
    if isinstance(statistics, str):
        if statistics != "weights":
            raise ValueError(f'statistics is "weights" or (mean, deviation), not {statistics!r}.')
        if record.statistics is None:
            raise ValueError(
                'statistics="weights" needs weights whose normalisation is recorded: "timm", a '
                "checkpoint, or a hub name or folder with timm's config.json or transformers' "
                "preprocessor_config.json. For others, give statistics=(mean, deviation)."
            )
        statistics = record.statistics
    mean, deviation = ([float(value) for value in values] for values in statistics)
    if not np.isfinite(mean + deviation).all() or min(deviation, default=0) <= 0:
        raise ValueError(f"statistics needs finite means and positive deviations: {statistics}.")
    return mean, deviation


def _require_whole_patches(model: Classifier, side: int) -> None:
    """Some of timm's models need whole patches. The others ignore the image's edge."""
    embedding = getattr(model.backbone, "patch_embed", None)
    patch = np.max(getattr(embedding, "patch_size", 1))
    ignores_edge = getattr(embedding, "strict_img_size", True) and side > patch
    pads = getattr(embedding, "dynamic_img_pad", False)
    if side % patch and not pads and (model.enlarge_to or not ignores_edge):
        raise ValueError(
            f"{'enlarge_to' if model.enlarge_to else 'image_size'}={side} is not a multiple of the "
            f"backbone's patch, {patch} px. Try {side + patch - side % patch}."
        )


def _match_record(model: Classifier, record: WeightRecord, weights: str) -> None:
    """Refuse a difference that the weights' shapes did not show, and take the recorded epsilon."""
    if record.architecture is not None:
        saved = {"timm_name": record.architecture, "timm_arguments": record.arguments}
    elif record.heads is not None:  # transformers records only some of timm's arguments
        arguments = model.spec["timm_arguments"] | record.arguments | {"num_heads": record.heads}
        saved = {"timm_arguments": arguments}
    else:
        return
    with shapes_only():
        original = dict(Classifier(**model.spec | saved).backbone.named_modules())
    modules = dict(model.backbone.named_modules())
    if difference := first_difference(design_of(original), design_of(modules)):
        raise ValueError(
            f"{weights} is for another model: {difference}. Choose a backbone that fits, or give "
            "build_classifier timm's argument for it."
        )
    for path, module in modules.items():
        if record.norm_eps is not None and (path == "norm" or path.endswith(("norm1", "norm2"))):
            module.eps = record.norm_eps


def _warn_of_other_statistics(used: Statistics, record: WeightRecord) -> None:
    """CIFAR's and ImageNet's statistics are close enough to pass. Those of 0.5 are not."""
    if record.statistics is None:
        return
    mean, deviation, own_mean, own_deviation = np.broadcast_arrays(*used, *record.statistics)
    shift, stretch = abs(mean - own_mean) / own_deviation, abs(np.log(deviation / own_deviation))
    if max(shift.max(), stretch.max()) > 0.3:
        warnings.warn(
            f"These weights were trained with {described(record.statistics)}, and the model "
            f"normalises by {described(used)}. That can cost accuracy. To use the weights' own "
            'normalisation, set statistics="weights".',
            WeightsWarning,
            stacklevel=3,
        )


def described(statistics: Statistics) -> str:
    mean, deviation = (" ".join(f"{value:.4g}" for value in values) for values in statistics)
    return f"mean {mean} and deviation {deviation}"
