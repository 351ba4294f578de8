import json
import os
from functools import cache
from pathlib import Path

import pytest
import safetensors.torch
import timm
import torch
import torch.nn.functional as F
from helpers import digits_model, pictures, relative_error, same_weights, tiny

from reit_core import build_classifier, entangle, load_checkpoint, save_checkpoint
from reit_support.backbones import weights as pretrained
from reit_support.backbones.classifier import PAPER_BACKBONES
from reit_support.backbones.design import shapes_only

SMALL_VIT = {"embed_dim": 24, "depth": 1}


def rewritten(path, edit):
    with safetensors.safe_open(path, "pt") as file:
        content = json.loads(file.metadata()["reit"])
    tensors = {key: value.clone() for key, value in safetensors.torch.load_file(path).items()}
    del content["content_digest"]  # without one, the file opens as a release 0.1.0 file does
    edit(tensors, content)
    safetensors.torch.save_file(tensors, path, {"reit": json.dumps(content)})


def test_a_checkpoint_needs_only_its_file(tmp_path):
    model = entangle(digits_model(), std=0.3, steps=2, optimizer="adam", inference="token", seed=5)
    state = torch.get_rng_state()
    loaded = load_checkpoint(save_checkpoint(model, tmp_path / "é {x}.safetensors"), seed=5)
    assert torch.equal(state, torch.get_rng_state())
    x = torch.rand(20, 1, 8, 8)
    assert not loaded.training
    assert torch.equal(loaded(x), model.eval()(x))


def test_a_model_of_the_users_own_class(tmp_path):
    model, x = entangle(tiny(), std=0.2, seed=1), pictures()
    path = save_checkpoint(model, tmp_path / "own.safetensors")
    with pytest.raises(ValueError, match="model="):
        load_checkpoint(path)
    assert torch.equal(load_checkpoint(path, model=tiny(), seed=1)(x), model(x))
    with pytest.raises(ValueError, match="heads"):
        load_checkpoint(path, model=tiny(num_heads=2))


OWN_INPUT = {"image_size": 8, "enlarge_to": 16, "statistics": ([0.3, 0.4, 0.5], [0.7] * 3)}


def test_a_checkpoint_remembers_the_normalisation_and_the_enlargement(tmp_path):
    model, x = build_classifier("vit_micro", 3, **OWN_INPUT).eval(), torch.rand(2, 3, 8, 8)
    model.backbone.blocks[0].norm1.eps = 0.1  # as a config.json may ask
    loaded = load_checkpoint(save_checkpoint(model, tmp_path / "model.safetensors"))
    assert torch.equal(loaded(x), model(x))
    assert (loaded.spec["image_size"], loaded.enlarge_to) == (8, 16)
    half = build_classifier("vit_micro", 3, **OWN_INPUT).bfloat16()
    assert load_checkpoint(tmp_path / "model.safetensors", model=half) is half


@pytest.mark.parametrize("released", [False, True])
def test_a_model_that_differs_in_more_than_shapes_is_refused(released, tmp_path):
    path = save_checkpoint(build_classifier("vit_micro", 3, **OWN_INPUT), tmp_path / "model")
    if released:
        rewritten(path, lambda _, content: content.pop("design"))
    for change, message in [
        ({"num_heads": 4}, "heads .* backbone.blocks.0.attn is 2"),
        ({"act_layer": "relu"}, "activation"),
        ({"statistics": ([0.5] * 3, [0.7] * 3)}, "normalisation's mean"),
        ({"image_size": 16, "enlarge_to": None}, "enlarge_to is 16"),
    ]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(path, model=build_classifier("vit_micro", 3, **OWN_INPUT | change))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors, _: tensors.pop("backbone.head.bias"), "head.bias"),
        (lambda tensors, _: tensors.update(extra=torch.ones(1)), "extra"),
        (lambda _, content: content.update(format_version=99), "format version 99"),
        (lambda _, content: content.update(format="reit record"), "not a reit checkpoint"),
        (lambda _, c: c["model"].update(timm_name="hf-hub:a/b"), "Unknown backbone"),
        (lambda _, c: c["model"]["timm_arguments"].update(checkpoint_path="x.pt"), "takes no"),
    ],
)
def test_loading_is_strict(edit, message, tmp_path):
    path = save_checkpoint(digits_model(), tmp_path / "model.safetensors")
    rewritten(path, edit)
    with pytest.raises(ValueError, match=message):
        load_checkpoint(path)


def test_pickles_are_never_run(tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"weight": Planted()}, tmp_path / "model.pt")
    with pytest.raises(ValueError, match="not a safetensors file"):
        load_checkpoint(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="more than plain tensors"):
        build_classifier("vit_micro", 2, weights=str(tmp_path / "model.pt"))
    assert not (tmp_path / "ran").exists()


@cache
def published_shapes(backbone):
    return timm.create_model(PAPER_BACKBONES[backbone]).state_dict()


@pytest.mark.filterwarnings("ignore::reit_support.backbones.weights.WeightsWarning")
@pytest.mark.parametrize("size", [32, 224])
@pytest.mark.parametrize("backbone", PAPER_BACKBONES)
def test_the_six_backbones_take_imagenet_weights_at_both_sizes(backbone, size, monkeypatch):
    with shapes_only():
        monkeypatch.setattr(pretrained, "_read", lambda _: published_shapes(backbone))
        monkeypatch.setattr(pretrained, "hub_file", lambda name, _: asked.append(name) or Path())
        asked = []
        model = build_classifier(backbone, 10, image_size=size, weights="timm")
        if backbone in ("deit_t", "swin_t"):  # the others differ only in width and depth
            assert entangle(model)(torch.zeros(2, 3, size, size)).shape == (2, 10)
    swin = backbone.startswith("swin")
    patch = {32: 2 if swin else 4, 224: 4 if swin else 16}[size]
    assert model.backbone.patch_embed.proj.kernel_size == (patch, patch)
    assert asked == [f"timm/{PAPER_BACKBONES[backbone]}"]


def test_a_patch_16_model_gives_the_same_logits_at_patch_4(tmp_path):
    small = pictures().float()
    large = F.interpolate(small, scale_factor=4)
    source = build_classifier("deit_t", 10, image_size=64, patch_size=16, **SMALL_VIT).eval()
    for parameter in source.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    path = save_checkpoint(source, tmp_path / "source.safetensors")
    adapted = build_classifier("deit_t", 10, image_size=16, weights=str(path), **SMALL_VIT).eval()
    assert not same_weights(adapted.backbone.head, source.backbone.head)
    adapted.backbone.head = source.backbone.head
    assert relative_error(adapted(small), source(large)) < 1e-4

    wider = build_classifier("deit_t", 3, image_size=32, weights=str(path), **SMALL_VIT)
    old, new = (m.backbone.pos_embed[0] for m in (source, wider))
    expected = F.interpolate(old[1:].T.view(1, 24, 4, 4), 8, mode="bilinear").view(24, 64).T
    assert torch.allclose(new, torch.cat([old[:1], expected]), atol=1e-6)
    with pytest.raises(ValueError, match="another model"):
        build_classifier("deit_t", 10, weights=str(path), embed_dim=24, depth=2)


def test_weights_that_cannot_be_had_stop_the_run(monkeypatch):
    def offline(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(pretrained, "hub_file", offline)
    with pytest.raises(OSError, match=r"deit_tiny_patch16_224\.fb_in1k.*reit fetch"):
        build_classifier("deit_t", 10, weights="timm")
