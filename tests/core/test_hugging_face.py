"""A calibration survives Hugging Face's own saving."""

import pytest
import torch
from helpers import shaken
from transformers import (
    AutoModelForImageClassification,
    Dinov2Config,
    Trainer,
    TrainingArguments,
    ViTConfig,
)

from reit_core import calibrate, entangle, seed_tokens
from reit_core.method.entangle import entangled_layers, find_attention

SHAPE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 8}
X = torch.rand(4, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def built(config=ViTConfig):
    return shaken(AutoModelForImageClassification.from_config(config(patch_size=4, **SHAPE)))


def reloaded(folder):
    return AutoModelForImageClassification.from_pretrained(folder, use_kernels=False)


def logits(model):
    seed_tokens(model, 0)
    return model.eval()(X).logits


@pytest.mark.parametrize("std", [None, [None, 0.1]])
@pytest.mark.parametrize("config", [ViTConfig, Dinov2Config])
def test_entangle_gives_back_the_model_that_was_saved(config, std, tmp_path):
    model = entangle(built(config), std=std)
    calibrate(model, X)
    model.save_pretrained(tmp_path / "first")
    again = entangle(reloaded(tmp_path / "first"))
    assert torch.allclose(logits(again), logits(model), atol=1e-6)
    again.save_pretrained(tmp_path / "second")
    assert torch.allclose(logits(entangle(reloaded(tmp_path / "second"))), logits(model), atol=1e-6)


def test_a_std_undoes_the_calibration_in_the_config_too(tmp_path):
    model = entangle(built())
    calibrate(model, X)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="on the whole model"):
        entangle(find_attention(reloaded(tmp_path))[0].module)
    entangle(model, std=0.1).save_pretrained(tmp_path)
    layers = entangled_layers(entangle(reloaded(tmp_path)))
    assert [(m.sampler.settings.std, m.sampler.settings.bias) for m in layers] == [(0.1, True)] * 2


def test_a_calibration_from_a_state_dict_is_saved_too(tmp_path):
    source, model = entangle(built()), entangle(built())
    calibrate(source, X)
    model.load_state_dict(source.state_dict())
    model.save_pretrained(tmp_path)
    assert torch.allclose(logits(entangle(reloaded(tmp_path))), logits(source), atol=1e-6)


def test_the_trainer_saves_it(tmp_path):
    model = entangle(built())
    calibrate(model, X)
    arguments = TrainingArguments(tmp_path, max_steps=2, use_cpu=True, report_to="none")
    trainer = Trainer(model, arguments, train_dataset=[{"pixel_values": x, "labels": 1} for x in X])
    trainer.train()
    trainer.save_model(tmp_path / "tuned")
    assert torch.allclose(logits(entangle(reloaded(tmp_path / "tuned"))), logits(model), atol=1e-6)
