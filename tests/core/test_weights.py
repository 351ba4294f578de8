"""Published weight files, in each library's layout, give that library's own features."""

import argparse
import json
import re

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers
from helpers import relative_error, same_weights, shaken
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images
from timm.models._hub import save_for_hf

from reit_core import build_classifier, calibrate, entangle, save_checkpoint
from reit_study.data.datasets import STATISTICS
from reit_support.backbones import weights as pretrained
from reit_support.backbones.classifier import IMAGENET_STATISTICS
from reit_support.backbones.weights import WeightsWarning

pytestmark = pytest.mark.filterwarnings("error::reit_support.backbones.weights.WeightsWarning")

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


MEAN, DEVIATION = (0.5, 0.4, 0.3), (0.5, 0.6, 0.7)


def normalised(pixels):
    return (pixels - torch.tensor(MEAN).view(3, 1, 1)) / torch.tensor(DEVIATION).view(3, 1, 1)


def timm_folder(folder, architecture="vit_tiny_patch16_224", **arguments):
    """Save a model as timm does for the hub, and return its loader."""
    arguments = {"embed_dim": 12, "depth": 1, "img_size": 32, "patch_size": 8} | arguments
    overlay = {"mean": MEAN, "std": DEVIATION}
    model = shaken(timm.create_model(architecture, pretrained_cfg_overlay=overlay, **arguments))
    save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    options = {"pretrained": True, "num_classes": 0}
    return lambda **more: timm.create_model(f"local-dir:{folder}", **options, **more).eval()


@pytest.mark.parametrize(("size", "arguments"), [(32, {}), (48, {"patch_size": 8})])
def test_timms_config_gives_timms_features(size, arguments, tmp_path):
    theirs = timm_folder(tmp_path, num_heads=4, act_layer="relu")(img_size=size)
    (tmp_path / "model.safetensors").rename(tmp_path / "epoch_9.safetensors")
    options = {"weights": tmp_path, "image_size": size}
    ours = build_classifier("vit_tiny_patch16_224", 0, **options, **arguments).eval()
    x = torch.rand(2, 3, size, size)
    assert relative_error(ours(x), theirs(normalised(x))) < 1e-5


def transformers_folder(folder):
    shape = VIT | {"num_attention_heads": 4, "layer_norm_eps": 0.1, "hidden_act": "gelu_new"}
    config = transformers.ViTConfig(image_size=96, patch_size=16, intermediate_size=48, **shape)
    model = shaken(transformers.ViTModel(config, add_pooling_layer=False))
    model.save_pretrained(folder)
    preprocessor = {"do_normalize": True, "image_mean": MEAN, "image_std": DEVIATION}
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return model


@pytest.mark.parametrize("size", [96, 80])
def test_transformers_config_by_a_hub_name_gives_its_features(size, tmp_path, monkeypatch):
    theirs = transformers_folder(tmp_path)
    monkeypatch.setattr(pretrained, "hub_file", lambda _, filename: tmp_path / filename)
    options = {"weights": "some/model", "image_size": size}
    ours = build_classifier("vit_t", 0, embed_dim=12, depth=2, num_heads=4, **options).eval()
    x = torch.rand(2, 3, size, size)
    expected = theirs(normalised(x), interpolate_pos_encoding=True).last_hidden_state[:, 0]
    assert relative_error(ours(x), expected) < 1e-5


@pytest.mark.parametrize(
    "steps",
    [{}, {"do_rescale": False}, {"rescale_factor": 1 / 127.5}, {"do_normalize": False}],
)
@pytest.mark.parametrize("nested", [False, True])
def test_an_image_processors_scaling_is_part_of_the_normalisation(steps, nested, tmp_path):
    shape = {"embed_dim": 12, "depth": 1}
    weights = timm.create_model("vit_tiny_patch16_224", **shape).state_dict()
    save_file(weights, tmp_path / "model.safetensors")
    steps = {"image_mean": MEAN, "image_std": DEVIATION, "do_resize": False} | steps
    name, content = ("processor", {"image_processor": steps}) if nested else ("preprocessor", steps)
    (tmp_path / f"{name}_config.json").write_text(json.dumps(content))
    model = build_classifier("vit_t", 2, weights=tmp_path, **shape)
    pixels = torch.randint(256, (1, 3, 4, 4), dtype=torch.uint8)
    expected = transformers.ViTImageProcessor(**steps)(pixels, return_tensors="pt").pixel_values
    assert relative_error((pixels / 255 - model.mean) / model.deviation, expected) < 1e-6


def test_a_checkpoint_as_weights_brings_its_normalisation_and_enlargement(tmp_path):
    own = {"statistics": (MEAN, DEVIATION), "enlarge_to": 80, "embed_dim": 12, "depth": 1}
    saved, x = build_classifier("vit_tiny_patch16_224", 2, **own).eval(), torch.rand(2, 3, 32, 32)
    path = save_checkpoint(saved, tmp_path / "model.safetensors")
    model = build_classifier("vit_tiny_patch16_224", 2, weights=path).eval()
    model.backbone.head = saved.backbone.head
    assert torch.equal(model(x), saved(x))


def our_checkpoint(folder):
    model = build_classifier("vit_t", 2, embed_dim=12, depth=1, num_heads=4)
    save_checkpoint(model, folder / "model.safetensors")


@pytest.mark.parametrize(
    ("write", "arguments", "message"),
    [
        (timm_folder, {"num_heads": 2}, "heads .* blocks.0.attn is 3 .* and 2"),
        (transformers_folder, {}, "heads .* is 4 .* and 3"),
        (our_checkpoint, {"num_heads": 2}, "heads .* is 4 .* and 2"),
        (lambda f: timm_folder(f, "vit_small_patch16_224"), {}, "heads .* is 6 .* and 3"),
        (timm_folder, {"act_layer": "relu"}, "act_layer.* is GELU .* and ReLU"),
        (lambda f: timm_folder(f, embed_dim=6), {}, "does not fit"),
    ],
)
def test_a_recorded_mismatch_is_refused(write, arguments, message, tmp_path):
    write(tmp_path)
    with pytest.raises(ValueError, match=message):
        build_classifier("vit_t", 2, weights=tmp_path, embed_dim=12, depth=1, **arguments)


@pytest.mark.parametrize("statistics", [IMAGENET_STATISTICS, *STATISTICS.values()])
def test_one_warning_where_the_normalisation_is_far_from_the_weights_own(
    statistics, tmp_path, monkeypatch
):
    shape = {"embed_dim": 12, "depth": 1}
    file = tmp_path / "bare.safetensors"
    save_file(timm.create_model("vit_tiny_patch16_224", **shape).state_dict(), file)
    monkeypatch.setattr(pretrained, "hub_file", lambda *_: file)
    build_classifier("deit_t", 2, weights="timm", statistics=statistics, **shape)
    with pytest.warns(WeightsWarning, match='mean 0.5 0.5 0.5.*statistics="weights"') as caught:
        model = build_classifier("vit_t", 2, weights="timm", statistics=statistics, **shape)
    assert len(caught) == 1
    assert model.spec["mean"] == list(statistics[0])
    for weights in ("timm", file):
        assert build_classifier("vit_t", 2, weights=weights, **shape).spec["mean"] == [0.5] * 3
    for weights in (None, file):
        with pytest.raises(ValueError, match="normalisation is recorded"):
            build_classifier("vit_t", 2, weights=weights, statistics="weights", **shape)


def test_a_model_enlarges_its_input_and_keeps_the_weights_patch(tmp_path):
    theirs = timm_folder(tmp_path, img_size=80, patch_size=16)()
    options = {"weights": tmp_path, "image_size": 20}
    ours = build_classifier("vit_tiny_patch16_224", 0, enlarge_to=80, **options).eval()
    x = torch.rand(2, 3, 20, 20, requires_grad=True)
    expected = theirs(normalised(F.interpolate(x, 80, mode="bilinear")))
    assert relative_error(ours(x), expected) < 1e-5
    gradients = (torch.autograd.grad(y[:, 0].sum(), x)[0] for y in (ours(x), expected))
    assert relative_error(*gradients) < 1e-4


def test_a_training_checkpoint_gives_the_set_that_timm_takes(tmp_path):
    def built(**arguments):
        return build_classifier("vit_micro", 2, image_size=8, depth=1, **arguments).backbone

    last, average, file = built(), built(), tmp_path / "checkpoint.pth.tar"
    for content, expected in [
        ({"model": last.state_dict(), "model_ema": average.state_dict()}, average),
        ({"state_dict": last.state_dict(), "state_dict_ema": average.state_dict()}, average),
        ({"model": "a name", "state_dict": last.state_dict(), "model_ema": None}, last),
    ]:
        torch.save(content, file)
        assert same_weights(built(weights=file).blocks, expected.blocks)
    torch.save({"teacher": average.state_dict(), "student": last.state_dict()}, file)
    with pytest.raises(ValueError, match="holds teacher, student"):
        built(weights=file)


def test_googles_jax_file(tmp_path):
    block = "Transformer/encoderblock_0/"
    attention = block + "MultiHeadDotProductAttention_1/"
    shapes = {"cls": (1, 1, 12), "Transformer/posembed_input/pos_embedding": (1, 5, 12)}
    kernels = {"embedding": (4, 4, 3, 12), "head": (12, 2), attention + "out": (2, 6, 12)}
    kernels |= {block + "MlpBlock_3/Dense_0": (12, 24), block + "MlpBlock_3/Dense_1": (24, 12)}
    for name, shape in kernels.items():
        shapes |= {f"{name}/kernel": shape, f"{name}/bias": shape[-1:]}
    for name in ("query", "key", "value"):
        shapes |= {f"{attention}{name}/kernel": (12, 2, 6), f"{attention}{name}/bias": (2, 6)}
    for name in ("Transformer/encoder_norm", block + "LayerNorm_0", block + "LayerNorm_2"):
        shapes |= {f"{name}/scale": (12,), f"{name}/bias": (12,)}
    arrays = {name: torch.randn(shape) for name, shape in shapes.items()}
    np.savez(tmp_path / "vit.npz", **arrays)
    options = {"image_size": 8, "embed_dim": 12, "depth": 1, "weights": tmp_path / "vit.npz"}
    model = build_classifier("vit_micro", 2, **options).backbone
    assert model.blocks[0].mlp.fc1.weight.equal(arrays[block + "MlpBlock_3/Dense_0/kernel"].T)
    assert not model.head.bias.equal(arrays["head/bias"])
    with pytest.raises(ValueError, match="2 heads"):
        build_classifier("vit_micro", 2, num_heads=3, **options)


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
        ({"classes": range(10**9)}, "classes"),
        ({"image_size": 2048, "patch_size": 1}, "patches are past the limit"),
        ({"enlarge_to": 100_000}, "2,048 px"),
        ({"enlarge_to": 16}, "at least image_size"),
        ({"enlarge_to": 100, "patch_size": 16}, "not a multiple .* Try 112"),
        ({"backbone": "test_vit", "image_size": 24}, "image_size=24 is not a multiple"),
        ({"statistics": ([0.5], [0.0])}, "positive deviations"),
    ],
)
def test_an_absurd_model_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        build_classifier(**{"backbone": "vit_micro", "classes": 10} | arguments)


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_by_its_hub_name_keeps_its_features_once_calibrated():
    try:
        ours = build_classifier(
            "dinov2_s", 2, image_size=84, weights=DINOV2, statistics="weights", depth=1
        )
        theirs = transformers.Dinov2Model.from_pretrained(DINOV2).eval()
    except OSError as error:
        pytest.skip(f"needs a download: {error}")
    x = torch.randn(1, 3, 84, 84)
    first_block = theirs.layernorm(theirs.encoder.layer[0](theirs.embeddings(x)))
    assert relative_error(ours.backbone.forward_features(x), first_block) < 1e-4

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
