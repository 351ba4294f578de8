"""Every architecture of the table, adapters, and a user's own attention, against the formula."""

import copy

import peft
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from helpers import pictures, relative_error, same_weights, tiny
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset

from reit_audit import evaluate
from reit_core import calibrate, entangle, register_attention, seed_tokens, token_mode, train
from reit_core.method import architectures
from reit_core.method.entangle import entangled_layers
from reit_support.classifiers import logits_of

HEADS = 3


def shaken(model):
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.double().eval()


def hugging_face(family):
    config = getattr(transformers, f"{family}Config")(
        hidden_size=12,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        intermediate_size=24,
        image_size=16,
        patch_size=4,
    )
    return shaken(getattr(transformers, f"{family}ForImageClassification")(config))


def from_timm(name, **changes):
    shape = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_heads": HEADS}
    return shaken(timm.create_model(name, num_classes=5, **shape | changes))


MODELS = {
    "BEiT": lambda: from_timm("beit_base_patch16_224"),
    "EVA-02, one qkv": lambda: from_timm("eva02_tiny_patch14_224"),
    "EVA-02, three layers": lambda: from_timm("eva02_base_patch14_224"),
    "Hugging Face ViT": lambda: hugging_face("ViT"),
    "Hugging Face DeiT": lambda: hugging_face("DeiT"),
    "Hugging Face DINOv2": lambda: hugging_face("Dinov2"),
    "Hugging Face DINOv2 with registers": lambda: hugging_face("Dinov2WithRegisters"),
    "torchvision": lambda: shaken(torchvision.models.VisionTransformer(16, 4, 2, HEADS, 12, 24)),
}


def project(layer, z):
    """q, k and v as the layer's own forward computes them, without the project's table."""
    if isinstance(layer, nn.MultiheadAttention):
        return F.linear(z, layer.in_proj_weight, layer.in_proj_bias).chunk(3, -1)
    if getattr(layer, "qkv", None) is None:
        return layer.q_proj(z), layer.k_proj(z), layer.v_proj(z)
    return (layer.qkv(z) + torch.cat([layer.q_bias, layer.k_bias, layer.v_bias])).chunk(3, -1)


def with_formula(plain, name, r):
    def add(layer, inputs, output):
        q = project(layer, inputs[0])[0].unflatten(-1, (HEADS, -1))
        _, k, v = (part.unflatten(-1, (HEADS, -1)) for part in project(layer, r))
        term = torch.einsum("bnhd,bhd,bhe->bnhe", q, k, v).flatten(2)
        (out,) = (getattr(layer, n) for n in ("proj", "o_proj", "out_proj") if hasattr(layer, n))
        if isinstance(output, tuple):
            return output[0] + term @ out.weight.T, output[1]
        return output + term @ out.weight.T

    plain.get_submodule(name).register_forward_hook(add)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("family", MODELS)
def test_logits_and_gradients_follow_the_formula(family, training):
    plain, x = MODELS[family]().train(training), pictures(10)
    model = entangle(copy.deepcopy(plain), seed=0)
    assert same_weights(model, plain)
    ours, without = logits_of(model(x)), logits_of(plain(x))
    layers = {name: m for name, m in model.named_modules() if m in entangled_layers(model)}
    assert len(layers) == 2
    for name, layer in layers.items():
        with_formula(plain, name, layer.draw.values)
    expected = logits_of(plain(x))
    assert relative_error(ours, expected) < 1e-12 < 1e-4 < relative_error(ours, without)
    found, wanted = gradients(model, ours.square().sum()), gradients(plain, expected.square().sum())
    assert relative_error(found, wanted) < 1e-10


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("family", ["ViT", "Dinov2"])
def test_hugging_faces_checkpointing_over_two_passes(family, reentrant):
    expected, x = entangle(hugging_face(family).train(), seed=0), pictures()
    model = copy.deepcopy(expected)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    found, wanted = (
        gradients(m, m(x).logits.square().sum() + m(x).logits.sin().sum())
        for m in (model, expected)
    )
    assert relative_error(found, wanted) < 1e-12


def with_lora(model, targets):
    config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(model, config).double().eval()


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("adapter_first", [True, False])
@pytest.mark.parametrize(
    ("build", "targets"),
    [(tiny, ["qkv", "attn.proj"]), (MODELS["Hugging Face ViT"], ["q_proj", "v_proj"])],
)
def test_lora_gives_the_merged_models_logits(build, targets, adapter_first, count):
    x = pictures(count)
    model = entangle(with_lora(build(), targets)) if adapter_first else entangle(build())
    model = model if adapter_first else with_lora(model, targets)
    merged = copy.deepcopy(model).merge_and_unload()
    for each in (model, merged):
        seed_tokens(each, 0)
    assert relative_error(logits_of(model(x)), logits_of(merged(x))) < 1e-10


def test_gradients_reach_an_adapter_through_the_term():
    model, x = entangle(with_lora(tiny(), ["qkv"])), pictures()
    weight = next(p for p in model.parameters() if p.requires_grad)

    def loss(nudge):
        weight.data[0, 0] += nudge
        seed_tokens(model, 0)
        with token_mode(model, "single"):
            value = model(x).square().sum()
        weight.data[0, 0] -= nudge
        return value

    (gradient,) = torch.autograd.grad(loss(0), weight)
    assert relative_error(gradient[0, 0], (loss(1e-5) - loss(-1e-5)) / 2e-5) < 1e-6


def test_a_pruned_layer_is_read_as_it_is_now():
    model, x = entangle(tiny()), pictures()
    qkv = prune.l1_unstructured(model.blocks[0].attn.qkv, "weight", 0.5)
    qkv.weight_orig.data.neg_()
    seed_tokens(model, 0)
    first = model(x)
    prune.remove(qkv, "weight")
    seed_tokens(model, 0)
    assert relative_error(first, model(x)) < 1e-10


def test_an_adapter_that_cannot_be_exact_is_refused_before_or_after():
    def bend(model):
        model.blocks[1].attn.qkv = nn.Sequential(model.blocks[1].attn.qkv, nn.GELU()).eval()
        return model

    with pytest.raises(ValueError, match="as qkv, which is not linear"):
        entangle(bend(tiny()).train())
    with pytest.raises(ValueError, match="as qkv, which is not linear"):
        bend(entangle(tiny()))(pictures())
    with pytest.raises(ValueError, match="qkv, which its own forward never calls"):
        entangle(with_lora(MODELS["BEiT"](), ["qkv"]))
    with pytest.raises(ValueError, match="qkv, which its own forward never calls"):
        with_lora(entangle(MODELS["BEiT"]()), ["qkv"])(pictures())


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = HEADS
        self.qkv = nn.Linear(12, 36)
        self.to_out = nn.Sequential(nn.Linear(12, 12), nn.Dropout(0))

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.to_out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def test_a_users_own_attention(monkeypatch):
    monkeypatch.setattr(architectures, "ARCHITECTURES", dict(architectures.ARCHITECTURES))
    own, stock = OwnAttention().double().eval(), tiny().blocks[0].attn
    own.qkv, own.to_out[0] = stock.qkv, stock.proj
    with pytest.raises(ValueError, match="register_attention"):
        entangle(own)
    register_attention(OwnAttention, qkv="qkv", out="to_out.0", heads="n_heads")
    with pytest.raises(ValueError, match="n_heads"):
        entangle(own)
    register_attention(OwnAttention, qkv="qkv", out="to_out.0", heads="heads")
    x = torch.randn(4, 5, 12, dtype=torch.float64)
    assert relative_error(entangle(own, seed=0)(x), entangle(stock, seed=0)(x)) < 1e-12


def test_multihead_attention_outside_torchvisions_blocks_stays_plain():
    with pytest.warns(UserWarning, match="left 1 plain: MultiheadAttention is an unknown kind"):
        model = entangle(nn.ModuleList([tiny(), nn.MultiheadAttention(12, 3)]))
    assert len(entangled_layers(model)) == 2


def test_attention_maps_through_hooks_and_the_refusal_of_fx(monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_FUSED_ATTN", 0)
    model = entangle(tiny())
    with pytest.raises(RuntimeError, match="random tokens"):
        timm.utils.AttentionExtract(model)
    maps = timm.utils.AttentionExtract(model, names=["*attn_drop"], method="hook")(pictures())
    assert [(m.sum(-1) - 1).abs().max() < 1e-12 for m in maps.values()] == [True, True]


class Bypassing(nn.Module):
    def __init__(self, call):
        super().__init__()
        self.attn, self.call = tiny().blocks[0].attn, call

    def forward(self, x):
        return self.call(self.attn, x.flatten(1, 2)).mean(1)


@pytest.mark.parametrize(
    ("call", "seen_in_a_pass"),
    [
        (lambda attn, x: attn.forward(x), True),
        (lambda attn, x: attn.proj(attn.qkv(x)[..., :12]), True),
        (lambda attn, x: F.linear(x, attn.qkv.weight), False),
    ],
)
def test_attention_that_is_run_without_its_hooks_is_refused(call, seen_in_a_pass):
    model, x, y = entangle(Bypassing(call)), pictures(4, 12), torch.arange(4)
    uses = [
        lambda: calibrate(model, x),
        lambda: evaluate(model, x, y),
        lambda: train(model, TensorDataset(x, y), device="cpu"),
    ]
    for use in uses + [lambda: model(x)] * seen_in_a_pass:
        with pytest.raises(ValueError, match="it is not ReiT"):
            use()


@pytest.mark.parametrize("name", ["qkv", "proj"])
@pytest.mark.parametrize(
    "change",
    [
        lambda linear, size: linear.register_forward_hook(lambda _, __, out: out.mul_(1 + size)),
        lambda linear, size: linear.register_forward_pre_hook(lambda _, args: args[0] + size),
    ],
)
def test_a_hook_on_a_projection_may_look_but_not_change(name, change):
    model, x, size, seen = entangle(tiny(), seed=0), pictures(), torch.zeros(()), []
    expected, linear = model(x), model.blocks[1].attn.get_submodule(name)
    linear.register_forward_hook(lambda *_: seen.append(1))
    change(linear, size)  # like a new adapter, it does nothing yet
    seed_tokens(model, 0)
    assert torch.equal(model(x), expected)
    assert seen == [1]
    size += 0.01
    with pytest.raises(ValueError, match=f"hook changes what {name} "):
        model(x)
