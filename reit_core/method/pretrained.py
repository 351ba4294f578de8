"""Pretrained weights, adapted to a smaller patch and image as the paper's recipe does."""

from pathlib import Path
from typing import Any

import timm
import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed, resize_rel_pos_bias_table
from torch import Tensor


def hub_file(repository: str, filename: str, kind: str = "model") -> Path:
    """A file from the Hugging Face hub. One that is cached needs no network."""
    cached = try_to_load_from_cache(repository, filename, repo_type=kind)
    if isinstance(cached, str):
        return Path(cached)
    return Path(hf_hub_download(repository, filename, repo_type=kind))


def find_weights(name: str, weights: str) -> Path:
    """The file behind `weights`, which is "timm" or a path."""
    if weights != "timm":
        path = Path(weights).expanduser()
        # A folder serves every backbone of a study.
        path = path / f"{name}.safetensors" if path.is_dir() else path
        if not path.is_file():
            raise FileNotFoundError(f"There is no weights file {path}.")
        return path
    try:
        repository = timm.get_pretrained_cfg(name).hf_hub_id  # type: ignore[union-attr]
        return hub_file(str(repository), "model.safetensors")
    except Exception as error:  # the hub client has no common base for its failures
        raise OSError(
            f"Cannot get the pretrained weights of {name} ({type(error).__name__}), and random "
            "ones would be another experiment. Run `reit fetch` online, or set weights=FILE."
        ) from error


def load_pretrained(backbone: Any, path: Path) -> None:
    """Load all but the head. Any other weight that is missing or does not fit is an error."""
    target = backbone.state_dict()
    ignored = ("relative_position_index", "attn_mask")
    state = {
        key: value
        for key, value in _read(path).items()
        if not key.startswith("head") and not key.endswith(ignored)
    }
    wanted = {key for key in target if not key.startswith("head")}
    if strays := sorted(wanted ^ state.keys()):
        raise ValueError(
            f"{path} is for another model: {len(strays)} weights, such as {strays[0]}, "
            "are in only one of the two."
        )
    for key, value in state.items():
        if value.shape != target[key].shape:
            state[key] = _adapt(backbone, key, value.float(), target[key])
        if state[key].shape != target[key].shape:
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
            state = torch.load(path, map_location="cpu", weights_only=True)
        state = state.get("model", state.get("state_dict", state))  # type: ignore[assignment]
    except Exception as error:  # each format fails in its own way
        raise ValueError(f"{path} is damaged, or holds more than plain tensors.") from error
    return {key.removeprefix("backbone."): value for key, value in state.items()}


def _adapt(backbone: Any, key: str, value: Tensor, target: Tensor) -> Tensor:
    if key == "patch_embed.proj.weight" and value.shape[-1] % target.shape[-1] == 0:
        # The sum answers a small image as the original kernel answers its blocky enlargement.
        side = target.shape[-1]
        value = value.unflatten(3, (side, -1)).unflatten(2, (side, -1)).sum((3, 5))
        return value.sum(1, keepdim=True) if target.shape[1] == 1 else value
    if key == "pos_embed":
        return resample_abs_pos_embed(
            value,
            new_size=list(backbone.patch_embed.grid_size),
            num_prefix_tokens=0 if backbone.no_embed_class else backbone.num_prefix_tokens,
            interpolation="bilinear",
            antialias=False,
        )
    if key.endswith(".relative_position_bias_table"):
        window = backbone.get_submodule(key.rpartition(".")[0]).window_size
        return resize_rel_pos_bias_table(value, window, tuple(target.shape))
    return value
