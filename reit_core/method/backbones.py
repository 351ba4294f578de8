"""timm backbones at the paper's sizes, behind their input normalisation."""

import difflib
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import timm
import torch
from torch import Tensor, nn

from reit_core.method.pretrained import find_weights, load_pretrained
from reit_core.runtime.settings import MAX_IMAGE_SIZE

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

# timm arguments that would read a file or the network, which a checkpoint must never cause.
_LOADING_ARGUMENTS = ("pretrained", "checkpoint_path", "cache_dir", "features_only")


class Classifier(nn.Module):
    """Pixels in [0, 1] to logits. `spec` holds the arguments that build it again."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, **spec: Any) -> None:
        super().__init__()
        name, arguments = spec["timm_name"], spec["timm_arguments"]
        timm_name(name)  # refuses a hub address
        if refused := [key for key in arguments if key.startswith(_LOADING_ARGUMENTS)]:
            raise ValueError(f"A classifier takes no {refused[0]!r}: pass `weights` in its place.")
        self.spec = spec
        self.classes: list[str] = spec["classes"]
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
        except (TypeError, RuntimeError, AssertionError) as error:
            raise ValueError(f"timm cannot build {name} with {arguments}: {error}") from error
        if getattr(getattr(self.backbone, "patch_embed", None), "num_patches", 17) <= 16:
            for module in self.backbone.modules():  # over so few tokens, plain products are faster
                if hasattr(module, "fused_attn"):
                    module.fused_attn = False  # type: ignore[assignment]
        for key in ("mean", "deviation"):
            self.register_buffer(key, torch.tensor(spec[key]).view(-1, 1, 1), persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.backbone((pixels - self.mean) / self.deviation)


def _require_within_limits(build: Callable[[], nn.Module], spec: dict[str, Any]) -> None:
    """Before any memory is taken: a few bytes in a checkpoint can ask for terabytes."""
    arguments = spec["timm_arguments"]
    side = np.max([spec["image_size"], np.max(arguments.get("img_size", 0))])
    if not 1 <= side <= MAX_IMAGE_SIZE:
        raise ValueError(f"image_size must be from 1 to {MAX_IMAGE_SIZE:,} px, not {side:,}.")
    blocks = np.sum(arguments.get("depths", arguments.get("depth", 0)))
    if blocks > MAX_BLOCKS:
        raise ValueError(f"A model of {blocks:,} blocks is past the limit of {MAX_BLOCKS}.")
    # A few of timm's models read a value while they are built, and cannot be sized this way.
    with suppress(NotImplementedError, RuntimeError), torch.device("meta"):
        shapes = build()
        count = sum(tensor.numel() for tensor in (*shapes.parameters(), *shapes.buffers()))
        if count > MAX_WEIGHTS:
            raise ValueError(f"A model of {count:,} weights is past the limit of {MAX_WEIGHTS:,}.")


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
    statistics: tuple[Sequence[float], Sequence[float]] = IMAGENET_STATISTICS,
    weights: str | None = None,
    **timm_arguments: Any,
) -> Classifier:
    """A plain classifier with a new head. Pass it to `entangle` for ReiT.

    `backbone` is a timm name or one of this module's short names. Up to 64 px, ViTs get patch 4
    and Swins patch 2 and window 4, as in the paper. `statistics` is the mean and deviation of each
    channel. `weights` is "timm" for the backbone's published weights, a name on the Hugging Face
    hub, or a file in timm's layout, Hugging Face's or the authors' own. With `depth`, a ViT takes
    the first blocks of that file.
    """
    name = timm_name(backbone)
    arguments: dict[str, Any] = {"img_size": image_size}
    if backbone in SMALL_BACKBONES:
        _, grid, shape = SMALL_BACKBONES[backbone]
        arguments |= shape | {"patch_size": max(image_size // grid, 1), "mlp_ratio": 2}
        if name == _SWIN:
            arguments |= {"window_size": grid // 2, "drop_path_rate": 0.0}
    elif backbone in PRETRAINED_BACKBONES:
        arguments["depth"] = PRETRAINED_BACKBONES[backbone][1]
        if image_size <= 64:
            arguments["patch_size"] = max(image_size // PRETRAINED_GRID, 1)
    elif image_size <= 64 and name.startswith("swin"):
        arguments |= {"patch_size": 2, "window_size": 4}
    elif image_size <= 64 and "patch" in name:
        arguments |= {"patch_size": 4}
    if isinstance(classes, int) and not 0 <= classes <= MAX_CLASSES:
        raise ValueError(f"A classifier has up to {MAX_CLASSES:,} classes, not {classes:,}.")
    names = [str(c) for c in (range(classes) if isinstance(classes, int) else classes)]
    model = Classifier(
        timm_name=name,
        timm_arguments=arguments | timm_arguments,
        classes=names,
        image_size=image_size,
        mean=list(statistics[0]),
        deviation=list(statistics[1]),
    )
    if weights is not None:
        cut_short = backbone in PRETRAINED_BACKBONES or "depth" in timm_arguments
        load_pretrained(model.backbone, find_weights(name, weights), first_blocks=cut_short)
    return model
