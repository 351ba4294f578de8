"""Settings for each layer, `bias=False` and `calibrate`."""

import copy
import pickle
import warnings

import pytest
import torch
from helpers import pictures, relative_error, same_weights, tensors_of, tiny
from safetensors.torch import load_file, save_file

from reit_audit import evaluate
from reit_core import (
    calibrate,
    entangle,
    load_checkpoint,
    save_checkpoint,
    seed_tokens,
    term_sizes,
    token_mode,
)
from reit_core.method.entangle import entangled_layers, token_settings, weights_of


def noisy_blocks(model):
    x = torch.randn(20, 4, 12, dtype=torch.float64)
    return [not torch.equal(block(x), block(x)) for block in model.blocks]


def test_a_part_of_a_model_changes_that_part_alone():
    model = entangle(tiny(depth=3))
    entangle(model.blocks[0], std=0)
    assert noisy_blocks(model) == [False, True, True]
    x = pictures()
    assert not torch.equal(model(x), model(x))


def test_each_layer_gets_its_own_deviation_and_search():
    model = entangle(tiny(depth=3), std=[0.3, 0, 0.02], step_size=torch.tensor([0.03, 0, 0.002]))
    model(pictures(2000))
    first, off, last = (layer.draw for layer in entangled_layers(model))
    assert off.kind == "off"
    for draw, std in ((first, 0.3), (last, 0.02)):
        searched = (draw.values.std(1) - std).abs() < 1e-9
        assert searched.double().mean() == pytest.approx(0.5, abs=0.04)
        assert draw.values[~searched].std() == pytest.approx(std, rel=0.03)
    with pytest.raises(ValueError, match="2 values for 3 attention layers"):
        entangle(model, std=[0.1, 0.1])


EDITS = {
    "the last block": lambda model: entangle(model.blocks[-1], std=0.3),
    "a list": lambda model: entangle(model, std=[0, 0.1, 0.3], bias=False),
    "two calls": lambda model: entangle(entangle(model).blocks[1], steps=1, optimizer="adam"),
    "calibrated": lambda model: calibrate(entangle(model), pictures()),
}


@pytest.mark.parametrize("edit", EDITS)
def test_settings_for_each_layer_survive_a_checkpoint(edit, tmp_path):
    model, x = tiny(depth=3), pictures(10)
    EDITS[edit](model)
    path = save_checkpoint(model, tmp_path / "model.safetensors")
    loaded = load_checkpoint(path, model=tiny(depth=3), seed=4)
    assert len(entangled_layers(loaded)) == len(entangled_layers(model))
    seed_tokens(model, 4)
    assert relative_error(loaded(x), model(x)) < 1e-12


@pytest.mark.parametrize("mode", ["single", "paired", "mean"])
def test_without_the_biases_is_the_papers_layer_on_an_equivalent_model(mode):
    model, x = tiny(), pictures(10)
    equivalent = copy.deepcopy(model)
    for block in equivalent.blocks:
        _, k_bias, v_bias = block.attn.qkv.bias.data.chunk(3)
        block.attn.proj.bias.data += block.attn.proj.weight.data @ v_bias
        k_bias.zero_()
        v_bias.zero_()
    assert relative_error(equivalent(x), model(x)) < 1e-12
    entangle(model, bias=False, seed=0)
    entangle(equivalent, seed=0)
    with token_mode(model, mode), token_mode(equivalent, mode):
        assert relative_error(model(x), equivalent(x)) < 1e-12


@pytest.mark.parametrize("name", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_calibrate_gives_every_layer_the_wanted_size(name):
    plain, x = tiny(name), pictures(400)
    model = entangle(copy.deepcopy(plain), seed=0).train()
    before = term_sizes(model, x[:16])
    rows = calibrate(model, x[:16], ratio=0.08)
    assert [row.before for row in rows] == list(before.values())
    assert [row.after for row in rows] == pytest.approx([0.08] * len(rows), rel=0.011)
    assert model.training
    assert same_weights(weights_of(model), plain)

    sizes = []

    def measure(layer, inputs, output):
        without = layer.forward(*inputs, mask=masks[-1]) if masks else layer.forward(*inputs)
        sizes.append(relative_error(output, without))

    masks = []
    for layer in entangled_layers(model):
        if "swin" in name:
            remember = lambda _, args, kwargs: masks.append(kwargs["mask"])  # noqa: E731
            layer.register_forward_pre_hook(remember, with_kwargs=True)
        layer.register_forward_hook(measure)
    model.eval()(x)
    assert sizes == pytest.approx([0.08] * len(rows), rel=0.2)


def test_calibrate_leaves_silent_layers_off_and_a_failure_changes_nothing():
    model = entangle(tiny(), std=[0, 0.1])
    assert [row.layer for row in calibrate(model, pictures())] == ["blocks.1.attn"]
    assert noisy_blocks(model) == [False, True]
    entangle(model, std=0.1).blocks[1].attn.qkv.weight.data.zero_()
    settings = token_settings(model)
    with pytest.raises(ValueError, match=r"blocks\.1\.attn: its R is 0"):
        calibrate(model, pictures())
    assert token_settings(model) == settings
    with pytest.raises(ValueError, match="entangle"):
        calibrate(tiny(), pictures())


def reloaded(model, tmp_path):
    save_file(model.state_dict(), tmp_path / "state")
    new = entangle(tiny())
    new.load_state_dict(load_file(tmp_path / "state"))
    return new


@pytest.mark.parametrize(
    "journey",
    [
        reloaded,
        lambda model, _: pickle.loads(pickle.dumps(model)),
        lambda model, folder: load_checkpoint(save_checkpoint(model, folder / "m"), model=tiny()),
    ],
)
def test_a_calibration_survives_saving_and_a_second_entangle(journey, tmp_path):
    model, x = entangle(tiny()), pictures()
    stock = tiny().state_dict().keys()
    assert model.state_dict().keys() == stock
    calibrate(model, x)
    arrived = entangle(journey(model, tmp_path), seed=0)
    seed_tokens(model, 0)
    assert torch.equal(arrived(x), model(x))
    with pytest.raises(RuntimeError, match="reit_calibration"):
        tiny().load_state_dict(arrived.state_dict())
    assert token_settings(entangle(arrived, std=0.1)) == token_settings(entangle(tiny()))
    assert arrived.state_dict().keys() == stock


def test_evaluate_tells_of_a_model_that_its_tokens_drown(trained, digits):
    def said(model):
        with warnings.catch_warnings(action="ignore"):
            results = evaluate(model, x, y, attacks="clean", draws=2, progress=False)
        return any("calibrate" in message for message in results["clean"].warnings)

    x, y = tensors_of(digits.test.head(64))
    model = entangle(copy.deepcopy(trained["vanilla"]), std=1, step_size=0.1)
    assert said(model)
    calibrate(model, x)
    assert not said(model)
    assert not said(trained["reit"])
