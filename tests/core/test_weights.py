"""Published weight files, in each library's layout, give that library's own features."""

import argparse
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from helpers import relative_error, same_weights
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images

from reit_core import build_classifier, calibrate, entangle

DINOV2 = "facebook/dinov2-small"
VIT = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 3, "layer_norm_eps": 1e-6}
TIMM_VIT = {"embed_dim": 12, "depth": 2, "num_heads": 3}
SWIN = {"embed_dim": 8, "depths": (2, 2), "num_heads": (2, 2), "window_size": 4}
FAMILIES = {
    "ViT": ("vit_tiny_patch16_224", VIT | {"intermediate_size": 48}, TIMM_VIT),
    "DeiT": ("deit_tiny_distilled_patch16_224", VIT | {"intermediate_size": 48}, TIMM_VIT),
    "Dinov2": ("vit_small_patch14_dinov2", VIT, TIMM_VIT),
    "Dinov2WithRegisters": ("vit_small_patch14_reg4_dinov2", VIT, TIMM_VIT),
    "Swin": ("swin_t", SWIN, SWIN | {"patch_size": 4}),
}


def shaken(model):
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


@pytest.mark.parametrize("saved_as", ["save_pretrained", "state_dict"])
@pytest.mark.parametrize("family", FAMILIES)
def test_hugging_faces_files(family, saved_as, tmp_path):
    backbone, shape, arguments = FAMILIES[family]
    config = getattr(transformers, f"{family}Config")(image_size=32, patch_size=4, **shape)
    theirs = shaken(getattr(transformers, f"{family}ForImageClassification")(config))
    if saved_as == "state_dict":
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    else:
        theirs.save_pretrained(tmp_path)
    ours = build_classifier(backbone, 2, weights=tmp_path, **arguments).eval()
    x = torch.randn(2, 3, 32, 32)
    expected = theirs.base_model(x).last_hidden_state
    assert relative_error(ours.backbone.forward_features(x).view_as(expected), expected) < 1e-5


def test_microsofts_swin_file_with_its_training_state(tmp_path):
    source = shaken(build_classifier("swin_t", 5, **SWIN).backbone)
    state = {"layers.0.blocks.1.attn_mask": torch.zeros(4, 16, 16)}
    for key, value in source.state_dict().items():  # each stage ends with the next one's merging
        key = re.sub(r"layers\.1\.downsample", "layers.0.downsample", key)
        state[f"module.{key.replace('head.fc', 'head')}"] = value
    torch.save({"model": state, "args": argparse.Namespace(lr=1)}, tmp_path / "swin.pth")
    loaded = build_classifier("swin_t", 3, weights=str(tmp_path / "swin.pth"), **SWIN).backbone
    assert same_weights(loaded.layers, source.layers)


def test_a_patch_that_does_not_divide_the_published_one(tmp_path):
    shape = {"embed_dim": 12, "depth": 3, "num_heads": 3}
    source = shaken(timm.create_model("vit_small_patch14_dinov2", img_size=56, **shape))
    save_file(source.state_dict(), tmp_path / "model.safetensors")
    ours = build_classifier("dinov2_s", 2, weights=tmp_path, **shape | {"depth": 2}).backbone
    x = torch.randn(2, 3, 32, 32)
    enlarged = F.avg_pool2d(F.interpolate(x, scale_factor=7), 4)
    assert relative_error(ours.patch_embed(x), source.patch_embed(enlarged)) < 1e-5
    assert same_weights(ours.blocks, source.blocks[:2])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"image_size": 100_000}, "2,048 px"),
        ({"embed_dim": 4096, "depth": 48}, "weights is past the limit"),
        ({"depth": 10**7}, "blocks is past the limit"),
        ({"classes": 10**10}, "classes"),
    ],
)
def test_a_model_past_the_limits_is_refused_before_it_is_built(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_classifier("vit_micro", **{"classes": 10} | arguments)


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_by_its_hub_name_keeps_its_features_once_calibrated():
    theirs = transformers.AutoModel.from_pretrained(DINOV2).eval()
    ours = build_classifier("dinov2_s", 2, image_size=518, weights=DINOV2, depth=1).backbone
    x = torch.randn(1, 3, 518, 518)
    first_block = theirs.encoder.layer[0](theirs.embeddings(x))
    assert relative_error(ours.forward_features(x), theirs.layernorm(first_block)) < 1e-4

    photos = torch.from_numpy(np.stack(load_sample_images().images)).permute(0, 3, 1, 2) / 255
    tiles = photos.unfold(2, 200, 200).unfold(3, 200, 200).permute(0, 2, 3, 1, 4, 5).flatten(0, 2)
    x = (F.interpolate(tiles, size=56, mode="area") - 0.45) / 0.23
    plain = theirs(x).pooler_output

    def recognised():
        """The share of tiles whose features are nearest to the plain model's for that tile."""
        nearest = torch.cdist(theirs(x).pooler_output, plain).argmin(1)
        return (nearest == torch.arange(len(x))).float().mean()

    entangle(theirs, seed=0)
    assert recognised() < 0.3
    rows = calibrate(theirs, {"pixel_values": x})
    assert max(row.before for row in rows) > 10
    assert recognised() > 0.9
    assert relative_error(theirs(x).pooler_output, theirs(x).pooler_output) > 0.1
