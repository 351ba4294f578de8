"""Find pretrained weights and load them, adapted to the model's patch and image size."""

import math
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table
from torch import Tensor

from reit_support.backbones.records import CONFIG, PREPROCESSORS, read_config

PUBLISHED_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".tar", ".ckpt", ".npz")
_NOT_LEARNT = ("relative_position_index", "attn_mask")

# How position embeddings are resized to another grid of patches.
_AS_THE_PAPER = {"interpolation": "bilinear", "antialias": False}
_AS_TIMM = {"interpolation": "bicubic", "antialias": True}
_AS_TRANSFORMERS = {"interpolation": "bicubic", "antialias": False}


class WeightsWarning(UserWarning):
    """Pretrained weights may be used in another way than they were trained."""


def hub_file(repository: str, filename: str, kind: str = "model") -> Path:
    """A file from the Hugging Face hub. One that is cached needs no network."""
    cached = try_to_load_from_cache(repository, filename, repo_type=kind)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(repository, filename, repo_type=kind))


def is_hub_name(weights: str) -> bool:
    """Whether this is OWNER/MODEL on the hub, and not a path."""
    looks_so = re.fullmatch(r"(hf[-_]hub:)?\w[\w-]*/\w[\w.-]*", weights)
    return bool(looks_so) and not weights.endswith(_SUFFIXES) and not Path(weights).exists()


def find_weights(name: str, weights: str) -> Path:
    """The file behind `weights`: "timm", a name on the hub, a file or a folder."""
    weights = str(weights)
    if weights == "timm":
        return _download(str(timm.get_pretrained_cfg(name).hf_hub_id))  # type: ignore[union-attr]
    if is_hub_name(weights):
        repository = weights.rpartition(":")[2]
        has_record = _download_record(repository)
        path = _download(repository)
        if not has_record:
            warnings.warn(
                f"Cannot get the {CONFIG} of {repository}, so the model is not checked against it.",
                WeightsWarning,
                stacklevel=3,
            )
        return path
    path = Path(weights).expanduser()
    candidates = _files_to_try(path, name) if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no weights file {candidates[0]}.")


def _files_to_try(folder: Path, name: str) -> list[Path]:
    """A folder has a file for each backbone of a study, or is a copy of one repository."""
    files = [folder / file for file in (f"{name}.safetensors", *PUBLISHED_FILES)]
    others = [file for file in folder.iterdir() if file.suffix in _SUFFIXES]
    return files + others if len(others) == 1 and (folder / CONFIG).is_file() else files


def _download_record(repository: str) -> bool:
    """Put the files that `read_record` reads beside the weights, in the hub's cache."""
    try:
        config = read_config(hub_file(repository, CONFIG))
    except Exception:  # the hub client has no common base for its failures
        return False
    for name in PREPROCESSORS if "model_type" in config else ():
        with suppress(Exception):  # not every repository has one
            hub_file(repository, name)
            break
    return True


def _download(repository: str) -> Path:
    errors = []
    for filename in PUBLISHED_FILES:
        try:
            return hub_file(repository, filename)
        except Exception as error:  # the hub client has no common base for its failures
            errors.append(error)
    raise OSError(
        f"Cannot get the pretrained weights {repository} ({type(errors[0]).__name__}), and random "
        "ones would be another experiment. Run `reit fetch` online, or set weights=FILE."
    ) from errors[0]


def load_pretrained(backbone: Any, path: Path, *, first_blocks: bool = False) -> None:
    """Load all but the head. Any other weight that is missing or does not fit is an error.

    With `first_blocks`, the file may have more blocks than the backbone. Position embeddings are
    resized as the file's own library does it. A smaller patch is the paper's adaptation, and
    comes with the paper's way of resizing them.
    """
    if path.suffix == ".npz":
        _load_from_jax(backbone, path, first_blocks)
        return
    target = backbone.state_dict()
    state, resizing = _read(path), _AS_TIMM
    if is_hugging_face(state):
        state, resizing = from_hugging_face(state), _AS_TRANSFORMERS
    if _patch_of(state) != _patch_of(target):
        resizing = _AS_THE_PAPER
    state = {
        key: value
        for key, value in state.items()
        if not key.startswith("head") and not key.endswith(_NOT_LEARNT)
    }
    if first_blocks:
        state = {key: value for key, value in state.items() if _block(key) < len(backbone.blocks)}
    for key in state.keys() & target.keys():
        if state[key].shape != target[key].shape:
            state[key] = _adapt(backbone, key, state[key].float(), target[key], resizing)
    wanted = {key for key in target if not key.startswith("head")}
    if wanted != state.keys():
        state = _converted_by_timm(backbone, state)
    if strays := sorted(wanted ^ state.keys()):
        raise ValueError(
            f"{path} is for another model: {len(strays)} weights, such as {strays[0]}, "
            "are in only one of the two."
        )
    for key, value in state.items():
        if value.shape != target[key].shape:
            raise ValueError(
                f"{path} does not fit: {key} is {tuple(value.shape)}, "
                f"and the model needs {tuple(target[key].shape)}."
            )
    backbone.load_state_dict(target | state)


def _read(path: Path) -> dict[str, Tensor]:
    """The tensors that timm takes: from a training checkpoint, the moving average if it has one."""
    try:
        state = timm.models.load_state_dict(str(path))
    except Exception as error:  # each format fails in its own way
        raise ValueError(f"{path} is damaged, or holds more than plain tensors.") from error
    if others := [key for key, value in state.items() if not isinstance(value, Tensor)]:
        raise ValueError(
            f"{path} holds {', '.join(others[:5])}, which timm does not take for weights. Save the "
            "set that you mean on its own, or under the key state_dict."
        )
    wrappers = r"^((module|_orig_mod|backbone)\.)+"  # backbone is from our own checkpoints
    return {re.sub(wrappers, "", key): value for key, value in state.items()}


def _load_from_jax(backbone: Any, path: Path, first_blocks: bool) -> None:
    """Google's original ViT files. timm reads them straight into the model, and resizes them."""
    head = {key: value.clone() for key, value in backbone.state_dict().items() if "head" in key}
    try:
        timm.models.load_checkpoint(backbone, str(path))
        with np.load(path) as file:
            biases = [file[key] for key in file if re.search(r"encoderblock_\d+/.*query/bias", key)]
    except Exception as error:
        raise ValueError(
            f"timm cannot load {path} as JAX weights of this model: {error}"
        ) from error
    blocks, heads = len(backbone.blocks), backbone.blocks[0].attn.num_heads
    if biases and (len(biases[0]) != heads or (len(biases) > blocks and not first_blocks)):
        raise ValueError(
            f"{path} is for another model: it has {len(biases)} blocks of {len(biases[0])} heads, "
            f"and the model has {blocks} of {heads}."
        )
    backbone.load_state_dict(head, strict=False)


def _patch_of(state: dict[str, Tensor]) -> tuple[int, ...]:
    return state.get("patch_embed.proj.weight", torch.empty(0)).shape[2:]


def _block(key: str) -> int:
    found = re.match(r"blocks\.(\d+)\.", key)
    return int(found[1]) if found else -1


def _converted_by_timm(backbone: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each of timm's model files has a converter for its authors' own layout."""
    convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
    try:
        converted = convert(dict(state), backbone) if convert else state
    except (AttributeError, KeyError, RuntimeError):  # another model's file: the caller says so
        return state
    return {key: value for key, value in converted.items() if not key.startswith("head")}


def _adapt(
    backbone: Any, key: str, value: Tensor, target: Tensor, resizing: dict[str, Any]
) -> Tensor:
    if key == "patch_embed.proj.weight" and value.ndim == 4:
        value = _summed_kernel(value, target.shape[-1])
        return value.sum(1, keepdim=True) if target.shape[1] == 1 else value
    if key == "pos_embed":
        prefix = 0 if getattr(backbone, "no_embed_class", False) else backbone.num_prefix_tokens
        patches = value.shape[1] - prefix
        if math.isqrt(patches) ** 2 == patches:  # any other layout is for timm's converter
            return resample_abs_pos_embed(
                value,
                new_size=list(backbone.patch_embed.grid_size),
                num_prefix_tokens=prefix,
                **resizing,
            )
    if key.endswith(".relative_position_bias_table"):
        window = backbone.get_submodule(key.rpartition(".")[0]).window_size
        return resize_rel_pos_bias_table(value, window, tuple(target.shape))
    return value


def _summed_kernel(kernel: Tensor, side: int) -> Tensor:
    """A kernel whose output on a small patch is the original's on that patch, enlarged."""
    # Where one side does not divide the other, an entry is shared out by area.
    pieces = side // math.gcd(kernel.shape[-1], side)
    fine = kernel.repeat_interleave(pieces, 2).repeat_interleave(pieces, 3) / pieces**2
    return fine.unflatten(3, (side, -1)).unflatten(2, (side, -1)).sum((3, 5))


# From Hugging Face's names for the weights of a ViT, DeiT, DINOv2 or Swin to timm's. timm itself
# converts only the authors' own files (Microsoft's Swin, Meta's DINOv2).
# Applied in turn. Files and the modules of newer releases name some weights differently.
_RENAMES = [
    (r"^(vit|deit|dinov2|dinov2_with_registers|swin)\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^embeddings\.position_embeddings", "pos_embed"),
    (r"^embeddings\.distillation_token", "dist_token"),
    (r"^embeddings\.", ""),
    (r"^encoder\.layers\.", "stages."),
    (r"^(encoder\.layer|layers)\.", "blocks."),
    (r"^stages\.", "layers."),
    (r"^layernorm\.", "norm."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.(output\.dense|o_proj)", "attn.proj"),
    (r"attention\.(attention\.|self\.|relative_position_bias\.)?", "attn."),
    (r"\.q_proj\.", ".query."),
    (r"\.k_proj\.", ".key."),
    (r"\.v_proj\.", ".value."),
    (r"intermediate\.dense|mlp\.weights_in", "mlp.fc1"),
    (r"output\.dense|mlp\.weights_out", "mlp.fc2"),
    (r"layer_scale(\d)\.lambda1", r"ls\1.gamma"),
]
_UNUSED = ("classifier.", "cls_classifier.", "distillation_classifier.", "pooler.")


def is_hugging_face(state: dict[str, Tensor]) -> bool:
    return any("embeddings.patch_embeddings." in key for key in state)


def from_hugging_face(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights under timm's names, without the head, and with q, k and v joined."""
    renamed = {}
    for key, value in state.items():
        for pattern, replacement in _RENAMES:
            key = re.sub(pattern, replacement, key)
        if not key.startswith(_UNUSED):
            renamed[key] = value
    for query in [key for key in renamed if ".query." in key]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in renamed for part in parts):
            renamed[query.replace("query", "qkv")] = torch.cat([renamed.pop(p) for p in parts])
    if "register_tokens" not in renamed:  # with them, timm knows DINOv2's layout by this key
        renamed.pop("mask_token", None)
    return renamed
