"""Hugging Face's names for the weights of a ViT, DeiT, DINOv2 or Swin, as timm has them.

timm converts the authors' own files (Microsoft's Swin, Meta's DINOv2), and has nothing for these.
"""

import re

import torch
from torch import Tensor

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
    """Without the head, and with q, k and v joined."""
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
