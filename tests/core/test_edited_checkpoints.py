"""Whatever people do to a model, its checkpoint gives the same logits or says what it needs."""

import copy
from pathlib import Path

import pytest
import torch
from helpers import relative_error, tiny
from test_checkpoints import rewritten
from torch import nn
from torch.nn.utils import parametrizations, prune
from torchvision.transforms import Normalize

from reit_core import build_classifier, entangle, load_checkpoint, save_checkpoint, seed_tokens
from reit_core.training.checkpoints import CheckpointWarning

pytestmark = pytest.mark.filterwarnings("error::reit_core.training.checkpoints.CheckpointWarning")


def built(backbone="vit_micro", **arguments):
    return entangle(build_classifier(backbone, list("abcde"), image_size=16, **arguments), std=0.3)


def shaken(model):
    """So that every weight, an adapter's too, shows in the logits."""
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


def assert_same_logits(loaded, model, size=16, tolerance=1e-5):
    images = torch.rand(4, 3, size, size)
    logits = []
    for each in (loaded, model):
        seed_tokens(each, 0)
        with torch.no_grad():
            logits.append(each(images.to(next(each.parameters()))).float())
    assert logits[0].shape == logits[1].shape
    assert relative_error(*logits) < tolerance


def put(path, make):
    def edit(model):
        model.set_submodule(path, make(model.get_submodule(path)))

    return edit


def lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["qkv", "fc1"], lora_dropout=0.1, **options)
    return peft.get_peft_model(model, config)


def tie(model):
    first, second = model.backbone.blocks
    second.mlp.fc1.weight = first.mlp.fc1.weight


def only_the_last_layer(_):
    model = build_classifier("vit_micro", 5, image_size=16)
    entangle(model.backbone.blocks[1], std=0.3, bias=False)
    return model


def in_place(action):
    def edit(model):
        action(model)

    return edit


def mlp_head(_):
    return nn.Sequential(
        nn.LayerNorm(48), nn.Linear(48, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Linear(9, 3, False)
    )


def eager(module):
    return torch.compile(module, backend="eager")


EDITS = {
    "reset_classifier": lambda m: m.backbone.reset_classifier(3),
    "another pooling": lambda m: m.backbone.reset_classifier(7, "avg"),
    "no head": lambda m: m.backbone.reset_classifier(0),
    "a new head": put("backbone.head", lambda _: nn.Linear(48, 2, bias=False)),
    "a head of several layers": put("backbone.head", mlp_head),
    "the last block dropped": put("backbone.blocks", lambda blocks: blocks[:1]),
    "the first block dropped": put("backbone.blocks", lambda blocks: blocks[1:]),
    "a block deleted": lambda m: m.backbone.blocks.__delitem__(0),
    "a block skipped": put("backbone.blocks.0", lambda _: nn.Identity()),
    "another activation": put("backbone.blocks.0.mlp.act", lambda _: nn.ReLU()),
    "another normalisation": in_place(lambda m: m.mean.fill_(0.1)),
    "tied weights": tie,
    "pruning": in_place(
        lambda m: prune.l1_unstructured(m.backbone.blocks[0].attn.qkv, "weight", 0.5)
    ),
    "weight norm": in_place(lambda m: parametrizations.weight_norm(m.backbone.head)),
    "one layer entangled": only_the_last_layer,
    "a std for each layer": lambda m: entangle(m, std=[0, 0.5]),
    "a larger R": lambda m: setattr(m.backbone.blocks[0].attn.sampler, "scale", 3.0),
    "DataParallel": nn.DataParallel,
    "LoRA": lora,
    "DoRA and a trained head": lambda m: lora(m, use_dora=True, modules_to_save=["head"]),
    "LoRA on the backbone": put("backbone", lora),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_classifier_comes_back_from_its_file_alone(name, tmp_path):
    def edited():
        model = built()
        result = EDITS[name](model)
        return model if result is None else result

    model = shaken(edited()).train()
    state = torch.get_rng_state(), copy.deepcopy(model.state_dict())
    path = save_checkpoint(model, tmp_path / "model.safetensors")
    assert torch.get_rng_state().equal(state[0])
    assert all(value.equal(state[1][key]) for key, value in model.state_dict().items())
    assert all(module.training for module in model.modules())
    loaded = load_checkpoint(path)
    assert_same_logits(loaded, model.eval())
    assert len(loaded.classes) == loaded(torch.rand(2, 3, 16, 16)).shape[1]
    assert_same_logits(load_checkpoint(path, model=edited()), model)
    assert_same_logits(load_checkpoint(save_checkpoint(loaded, path)), model)


@pytest.mark.parametrize("edit", [eager, put("backbone", eager), put("backbone.blocks.1", eager)])
def test_compiling_leaves_no_trace(edit, tmp_path):
    model = shaken(built())
    plain = copy.deepcopy(model)
    result = edit(model)
    compiled = model if result is None else result
    path = save_checkpoint(compiled, tmp_path / "model.safetensors")
    assert_same_logits(load_checkpoint(path), plain)
    assert_same_logits(load_checkpoint(path, model=built()), plain)
    assert load_checkpoint(path, model=compiled) is compiled


def test_distributed_data_parallel(tmp_path):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        model = shaken(built())
        path = save_checkpoint(nn.parallel.DistributedDataParallel(model), tmp_path / "model")
    finally:
        torch.distributed.destroy_process_group()
    assert_same_logits(load_checkpoint(path), model)


@pytest.mark.parametrize(
    ("backbone", "changes"),
    [
        ("vit_micro", {"img_size": 32}),
        ("vit_micro", {"img_size": 32, "patch_size": 4}),
        ("swin_micro", {"img_size": (32, 32), "window_size": (4, 4)}),
    ],
)
def test_a_new_input_size(backbone, changes, tmp_path):
    model = built(backbone)
    model.backbone.set_input_size(**changes)
    loaded = load_checkpoint(save_checkpoint(shaken(model), tmp_path / "model.safetensors"))
    assert loaded.spec["image_size"] == 32
    assert_same_logits(loaded, model, size=32)


def test_swin_with_a_new_head_and_new_names(tmp_path):
    model = built("swin_micro")
    model.backbone.reset_classifier(2)
    model.classes = ["cat", "dog"]
    loaded = load_checkpoint(save_checkpoint(shaken(model), tmp_path / "model.safetensors"))
    assert loaded.classes == ["cat", "dog"]
    assert_same_logits(loaded, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_come_back_in_float32(dtype, tmp_path):
    model = shaken(built()).to(dtype)
    loaded = load_checkpoint(save_checkpoint(model, tmp_path / "model.safetensors"))
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float32}
    assert_same_logits(loaded.to(dtype), model)


class Cosine(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.normalize(x, dim=-1))


def hooked(model):
    model.backbone.norm.register_forward_hook(lambda _, __, output: output.relu())


@pytest.mark.parametrize(
    "edit",
    [
        put("backbone.head", lambda _: Cosine(48, 5)),
        put("backbone.blocks.0.mlp.act", lambda _: nn.Mish()),
        lambda model: model.add_module("extra", nn.Linear(2, 2)),
        hooked,
    ],
)
def test_a_change_that_no_file_can_hold_is_noticed_at_saving(edit, tmp_path):
    model, other = built(), built()
    edit(model), edit(other)
    with pytest.warns(CheckpointWarning, match="model="):
        path = save_checkpoint(shaken(model), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="model="):
        load_checkpoint(path)
    assert_same_logits(load_checkpoint(path, model=other), model)


def hugging_face():
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, intermediate_size=16, **shape)
    model = transformers.ViTForImageClassification(config)
    model.register_forward_hook(lambda _, __, output: output.logits)
    return model


@pytest.mark.parametrize(
    "make",
    [lambda: nn.Sequential(Normalize(0.5, 0.2), tiny()), lambda: lora(tiny()), hugging_face],
)
def test_a_model_of_ones_own_loads_with_or_without_wrappers(make, tmp_path):
    model = shaken(entangle(make(), std=[0.1, 0.4]))
    path = save_checkpoint(nn.DataParallel(model), tmp_path / "model.safetensors")
    assert_same_logits(load_checkpoint(path, model=make()), model)
    assert_same_logits(load_checkpoint(path, model=nn.DataParallel(make())), model)


class WithState(nn.Module):
    def get_extra_state(self):
        return {"calls": 3}


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: built().to("meta"), None, "no values"),
        (lambda: nn.LazyLinear(2), None, "no values"),
        (WithState, None, "not a plain, dense tensor"),
        (lambda: built().state_dict(), None, "takes a model"),
        (built, {"data": Path("photos")}, "plain values"),
    ],
)
def test_what_could_not_come_back_is_refused_and_the_old_file_stays(
    make, settings, message, tmp_path
):
    path = tmp_path / "model.safetensors"
    path.write_text("before")
    with pytest.raises(ValueError, match=message):
        save_checkpoint(make(), path, settings=settings)
    assert path.read_text() == "before"


def test_untied_weights_are_not_loaded_into_tied_ones(tmp_path):
    path, tied = save_checkpoint(built(), tmp_path / "model.safetensors"), built()
    tie(tied)
    with pytest.raises(ValueError, match="ties"):
        load_checkpoint(path, model=tied)


def test_a_released_file_with_a_new_head_and_the_old_classes_opens(tmp_path):
    model = built()
    model.backbone.reset_classifier(3)
    path = save_checkpoint(shaken(model), tmp_path / "model.safetensors")

    def as_released(_, content):
        content["format_version"] = 1
        content["model"]["classes"] = list("abcde")

    rewritten(path, as_released)
    assert_same_logits(load_checkpoint(path), model)


HUGE_LINEAR = {"kind": "Linear", "arguments": {"in_features": 10**6, "out_features": 10**6}}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c["model"]["timm_arguments"].update(embed_dim=8192), "does not fit"),
        (lambda c: c.update(edits=[{"at": "backbone.head", "layer": HUGE_LINEAR}]), "does not fit"),
        (lambda c: c.update(edits=[{"at": "", "set": {"forward": 1}}]), "no setting 'forward'"),
        (
            lambda c: c.update(edits=[{"at": "backbone", "layer": {"kind": "Module"}}]),
            "cannot ask for",
        ),
    ],
)
def test_a_small_file_cannot_ask_for_much(edit, message, tmp_path, monkeypatch):
    path = save_checkpoint(built(), tmp_path / "model.safetensors")
    rewritten(path, lambda _, content: edit(content))
    monkeypatch.setattr(torch.random, "fork_rng", lambda **_: pytest.fail("it was built"))
    with pytest.raises(ValueError, match=message):
        load_checkpoint(path)
