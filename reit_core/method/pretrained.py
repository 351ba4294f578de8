"""Published weights, adapted to a smaller patch and image as the paper's recipe does."""

import math
import re
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table
from torch import Tensor

from reit_core.method.weight_names import from_hugging_face, is_hugging_face

PUBLISHED_FILES = ("model.safetensors", "pytorch_model.bin")
_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".tar", ".ckpt")
_NOT_LEARNT = ("relative_position_index", "attn_mask")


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
        return _download(weights.rpartition(":")[2])
    path = Path(weights).expanduser()
    # A folder may serve every backbone of a study, or be a copy of one repository.
    inside = [path / file for file in (f"{name}.safetensors", *PUBLISHED_FILES)]
    candidates = inside if path.is_dir() else [path]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    raise FileNotFoundError(f"There is no weights file {candidates[0]}.")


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

    With `first_blocks`, the file may have more blocks than the backbone.
    """
    target = backbone.state_dict()
    state = _read(path)
    if is_hugging_face(state):
        state = from_hugging_face(state)
    state = {
        key: value
        for key, value in state.items()
        if not key.startswith("head") and not key.endswith(_NOT_LEARNT)
    }
    if first_blocks:
        state = {key: value for key, value in state.items() if _block(key) < len(backbone.blocks)}
    for key in state.keys() & target.keys():
        if state[key].shape != target[key].shape:
            state[key] = _adapt(backbone, key, state[key].float(), target[key])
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
    try:
        if path.suffix == ".safetensors":
            state = load_file(path)
        else:
            # Training scripts save their command line beside the weights.
            with torch.serialization.safe_globals([Namespace]):
                state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("model", state.get("state_dict", state))  # type: ignore[assignment]
    except Exception as error:  # each format fails in its own way
        raise ValueError(f"{path} is damaged, or holds more than plain tensors.") from error
    wrappers = r"^((module|_orig_mod|backbone)\.)+"
    return {re.sub(wrappers, "", key): value for key, value in state.items()}


def _block(key: str) -> int:
    found = re.match(r"blocks\.(\d+)\.", key)
    return int(found[1]) if found else -1


def _converted_by_timm(backbone: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each of timm's model files has a converter for its authors' own layout."""
    convert = getattr(sys.modules[type(backbone).__module__], "checkpoint_filter_fn", None)
    try:
        converted = convert(dict(state), backbone) if convert else state
    except (AttributeError, KeyError, RuntimeError):  # another model's file, which is named next
        return state
    return {key: value for key, value in converted.items() if not key.startswith("head")}


def _adapt(backbone: Any, key: str, value: Tensor, target: Tensor) -> Tensor:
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
                interpolation="bilinear",
                antialias=False,
            )
    if key.endswith(".relative_position_bias_table"):
        window = backbone.get_submodule(key.rpartition(".")[0]).window_size
        return resize_rel_pos_bias_table(value, window, tuple(target.shape))
    return value


def _summed_kernel(kernel: Tensor, side: int) -> Tensor:
    """It answers a small patch as the original answers that patch's blocky enlargement."""
    # Where one side does not divide the other, an entry is shared out by area.
    pieces = side // math.gcd(kernel.shape[-1], side)
    fine = kernel.repeat_interleave(pieces, 2).repeat_interleave(pieces, 3) / pieces**2
    return fine.unflatten(3, (side, -1)).unflatten(2, (side, -1)).sum((3, 5))
