import copy
import gc
import inspect
import pickle
import re
import sys
import weakref

import peft
import pytest
import timm
import torch
import torchvision
from helpers import SWIN, VIT, pictures, relative_error, same_weights, tiny
from torch.utils.checkpoint import checkpoint

import reit_core.method.layer
import reit_core.training.objectives
from reit_core import entangle, seed_tokens, token_mode
from reit_core.method import derivation as literal
from reit_core.method.entangle import entangled_layers

VARIANTS = [
    (VIT, {}),
    (VIT, {"qkv_bias": False}),
    (VIT, {"reg_tokens": 2, "no_embed_class": True}),
    (VIT, {"scale_attn_norm": True}),
    ("deit_tiny_distilled_patch16_224", {}),
    (SWIN, {}),
    (SWIN, {"head_dim": 6}),
]


def watch_tokens(model):
    """A list that collects each layer's tokens as it runs."""
    seen = []
    for layer in entangled_layers(model):
        layer.register_forward_hook(lambda layer, *_: seen.append(layer.draw.values))
    return seen


def with_term_added(plain, tokens, token_itself=False):
    """The formula, by hooks on an untouched timm model."""
    layers = [module for module in plain.modules() if hasattr(module, "qkv")]
    for layer, r in zip(layers, tokens, strict=True):
        scale = layer.scale if hasattr(layer, "window_size") else 1

        def remember(layer, inputs, r=r, scale=scale):
            term = literal.literal_term(layer.qkv, layer.num_heads, inputs[0], r, scale=scale)
            layer.proj.term = r[:, None] if token_itself else term

        layer.register_forward_pre_hook(remember)
        layer.proj.register_forward_pre_hook(lambda proj, inputs: inputs[0] + proj.term)
    return plain


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("name", "changes"), VARIANTS)
def test_logits_and_all_gradients_follow_the_formula(name, changes, training):
    plain = tiny(name, **changes).train(training)
    model, x = entangle(copy.deepcopy(plain), seed=0), pictures().requires_grad_()
    seen = watch_tokens(model)
    ours, without = model(x), plain(x)
    expected = with_term_added(plain, seen)(x)
    assert relative_error(ours, expected) < 1e-12 < 1e-4 < relative_error(ours, without)
    gradients = [
        torch.cat(
            [g.flatten() for g in torch.autograd.grad(y.square().sum(), [x, *m.parameters()])]
        )
        for y, m in ((ours, model), (expected, plain))
    ]
    assert relative_error(*gradients) < 1e-10


def test_released_variant_adds_the_token_at_inference_only():
    for training in (True, False):
        plain, x = tiny().train(training), pictures()
        model = entangle(copy.deepcopy(plain), inference="token")
        seen = watch_tokens(model)
        assert relative_error(model(x), with_term_added(plain, seen, not training)(x)) < 1e-12


def test_attention_masks_and_other_image_sizes():
    plain, x = tiny(dynamic_img_size=True), pictures(size=24)
    model, mask = entangle(copy.deepcopy(plain)), torch.ones(37, 37).tril().bool()
    seen = watch_tokens(model)
    ours = model(x, attn_mask=mask)
    assert relative_error(ours, with_term_added(plain, seen)(x, attn_mask=mask)) < 1e-12


@pytest.mark.parametrize(("size", "windows"), [(16, [4, 4, 1, 1]), (32, [16, 16, 4, 4])])
def test_swin_draws_one_token_per_window(size, windows):
    model = entangle(tiny(SWIN, strict_img_size=False))
    seen = watch_tokens(model)
    model(pictures(2, size))
    assert [len(tokens.unique(dim=0)) for tokens in seen] == [2 * count for count in windows]


@pytest.mark.parametrize(
    ("name", "size", "left_plain"),
    [("pit_ti_224", 32, None), ("mobilevit_xxs", 64, None), ("crossvit_tiny_240", 240, "fusion")],
)
def test_other_families_built_on_the_standard_attention(name, size, left_plain, recwarn):
    model, x = timm.create_model(name, img_size=size).eval(), torch.rand(1, 3, size, size)
    plain = model.forward_features(x)[0]
    entangle(model, std=5)
    assert [left_plain in str(w.message) for w in recwarn] == [True] * bool(left_plain)
    with token_mode(model, "off"):
        assert torch.equal(model.forward_features(x)[0], plain)
    assert not torch.equal(model.forward_features(x)[0], plain)


@pytest.mark.parametrize("name", [VIT, SWIN])
def test_std_zero_is_the_vanilla_model(name):
    plain, x = tiny(name), pictures()
    model = entangle(copy.deepcopy(plain), std=0)
    assert torch.equal(model(x), plain(x))
    assert same_weights(model, plain)


def test_each_token_is_gaussian_or_searched_by_its_own_fair_coin():
    model = entangle(tiny(), seed=0)
    seen = watch_tokens(model)
    model(pictures(2000))
    coins = torch.stack([(tokens.std(1) - 0.1).abs() < 1e-9 for tokens in seen])
    assert (coins.double().mean(1) - 0.5).abs().max() < 0.04
    assert abs(coins.all(0).double().mean() - 0.25) < 0.04
    for layer, tokens, searched in zip(entangled_layers(model), seen, coins, strict=True):
        assert abs(tokens[~searched].std() - 0.1) < 0.003
        assert len(tokens.unique(dim=0)) == 2000
        r1, r2 = 0.1 * torch.randn(2, 2000, 12, dtype=torch.float64)
        expected = literal.literal_search(layer.qkv, 3, torch.zeros(2000, 1, 12).double(), r1, r2)
        ours = tokens[searched]
        assert relative_error(ours.T @ ours / len(ours), expected.T @ expected / 2000) < 0.15


def test_tokens_come_from_the_models_own_generator():
    model, x = entangle(tiny(), seed=1), pictures()
    first, state = model(x), torch.get_rng_state()
    model(x)
    assert torch.equal(state, torch.get_rng_state())
    answers = [(torch.manual_seed(0), model(x))[1] for _ in range(2)]
    assert not torch.equal(*answers)
    seed_tokens(model, 1)
    assert torch.equal(model(x), first)


def test_no_grad_and_inference_mode_and_gradients_afterwards():
    model, x = entangle(tiny()), pictures()
    answers = []
    for context in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        seed_tokens(model, 0)
        with context():
            answers.append(model(x))
    assert relative_error(answers[0], answers[2]) < 1e-12 > relative_error(answers[1], answers[2])
    answers[2].sum().backward()
    assert model.blocks[0].attn.qkv.weight.grad.abs().max() > 0


@pytest.mark.parametrize("name", [VIT, SWIN])
@pytest.mark.parametrize("checkpointing", [None, "reentrant", "default"])
def test_several_forward_passes_before_one_backward(name, checkpointing, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", checkpointing == "reentrant")
    model, x = entangle(tiny(name), seed=0), pictures()
    expected = copy.deepcopy(model)
    model.set_grad_checkpointing(checkpointing is not None)

    def losses(m):
        with token_mode(m, "single"):
            yield m(x).square().sum()
        yield m(x).sin().sum()
        yield m(x[:1]).sum()

    sum(losses(model)).backward()
    for loss in losses(expected):
        loss.backward()
    ours, theirs = (
        torch.cat([p.grad.flatten() for p in m.parameters()]) for m in (model, expected)
    )
    assert relative_error(ours, theirs) < 1e-12


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_whole_stages_gives_exact_gradients(reentrant, monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", reentrant)
    model, x = timm.create_model("mobilevit_xxs", num_classes=3).train(), torch.rand(2, 3, 64, 64)
    gradients = []
    for checkpointing in (False, True):
        entangle(model, seed=0).zero_grad()
        model.set_grad_checkpointing(checkpointing)
        (model(x).square().sum() + model(1 - x).sum()).backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert relative_error(*gradients) < 1e-4


def test_attention_that_gets_no_token_is_named_with_the_reason():
    model = torchvision.models.VisionTransformer(8, 4, 3, 2, 8, 8)
    adapted = peft.LoraConfig(target_modules=["encoder_layer_1.self_attention"])
    peft.inject_adapter_in_model(adapted, model)
    with pytest.warns(UserWarning, match=r"left \S+layer_1.self_attention plain: .*adapter"):
        entangle(model)
    assert len(entangled_layers(model)) == 2
    with pytest.warns(UserWarning, match="left attn_pool plain: AttentionPoolLatent is an unknown"):
        entangle(tiny(global_pool="map"))


def test_checkpointing_from_outside_is_refused_and_never_silently_wrong():
    model = entangle(tiny())
    loss = checkpoint(model, pictures(), use_reentrant=False).sum()
    with pytest.raises(RuntimeError, match="set_grad_checkpointing"):
        loss.backward()


@pytest.mark.parametrize(
    ("outer", "inference"), [("paired", "entangled"), ("paired", "token"), ("single", "entangled")]
)
def test_mean_mode_is_the_expectation(outer, inference):
    model = entangle(tiny(), inference=inference, seed=0)
    layer, x = model.blocks[0].attn, torch.randn(1, 2, 12, dtype=torch.float64)
    with token_mode(model, outer):
        draws = layer(x.expand(40_000, 2, 12))
        with token_mode(model, "mean"):
            mean, images = layer(x), pictures()
            assert torch.equal(model(images), model(images))
    assert ((draws.mean(0) - mean[0]).abs() < 0.04 * draws.std(0)).all()


def test_the_mean_of_no_tokens_is_no_tokens():
    plain, x = tiny(), pictures()
    model = entangle(copy.deepcopy(plain))
    with token_mode(model, "off"), token_mode(model, "mean"):
        assert torch.equal(model(x), plain(x))


def test_token_mode_overrides_train_and_eval_and_is_undone():
    model = entangle(tiny())
    seen = watch_tokens(model)

    def searches():
        model(pictures(50))
        return ((seen[-1].std(1) - 0.1).abs() < 1e-9).any()

    with token_mode(model, "single"):
        assert not searches()
    assert searches()
    with token_mode(model.train(), "paired"):
        assert searches()
    assert not searches()


def test_copies_casts_features_and_plain_weights():
    plain, x = tiny(), pictures()
    model = entangle(tiny().float(), seed=0).double().to("cpu")
    model.load_state_dict(plain.state_dict())
    model(x)
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    expected = model(x)
    model.head.bias.data += 1
    model.patch_embed.proj.bias.data += 1
    for twin in twins:
        assert torch.equal(twin.forward_head(twin.forward_features(x)), expected)
    assert model.forward_intermediates(x)[0].shape == (3, 17, 12)
    assert model.bfloat16()(x.bfloat16()).isfinite().all()


def test_entangling_twice_does_not_stack():
    plain, x = tiny(), pictures()
    twice = entangle(entangle(copy.deepcopy(plain), std=3), seed=0)
    assert torch.equal(twice(x), entangle(plain, seed=0)(x))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny(qk_norm=True), r"blocks\.0\.attn .*q_norm"),
        (lambda: timm.create_model("resnet10t"), "ResNet: it has neither"),
        (lambda: timm.create_model("convit_tiny"), "ConVit: blocks.*unknown kind"),
        (lambda: torch.nn.Sequential(tiny(), tiny(qk_norm=True)), r"1\.blocks\.0\.attn"),
    ],
)
def test_refusal_names_the_cause_and_leaves_the_model_alone(build, message):
    model = build()
    before = [(type(module), set(vars(module))) for module in model.modules()]
    with pytest.raises(ValueError, match=message):
        entangle(model)
    assert before == [(type(module), set(vars(module))) for module in model.modules()]


@pytest.mark.parametrize(
    "bad", [{"std": -1}, {"steps": 1.5}, {"optimizer": "sgd"}, {"inference": "r"}]
)
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        entangle(tiny(), **bad)


@pytest.mark.parametrize("edit", [torch.neg, lambda values: values.flip(-1)])
@pytest.mark.parametrize("weight", ["qkv.weight", "qkv.bias", "proj.weight"])
@torch.no_grad()
def test_small_batches_never_use_tokens_prepared_for_other_weights(weight, edit):
    model, x = entangle(tiny(depth=1), seed=0), pictures(1)
    model(x)
    values = model.blocks[0].attn.get_parameter(weight).data
    values.copy_(edit(values))  # no version counter sees this
    (layer,) = entangled_layers(model)
    unprepared = copy.deepcopy(model)
    unprepared.blocks[0].attn.sampler.reserve = None
    ours, plain = model(x), tiny(depth=1)
    plain.load_state_dict(model.state_dict())
    assert relative_error(ours, with_term_added(plain, [layer.draw.values])(x)) < 1e-12
    assert torch.equal(ours, unprepared(x))


@torch.no_grad()
def test_small_batches_use_each_token_once_and_half_are_searched():
    model, x = entangle(tiny(depth=1), seed=0), pictures(3)
    seen = watch_tokens(model)
    for _ in range(200):
        model(x)
    tokens = torch.cat(seen)
    assert len(tokens.unique(dim=0)) == 600
    assert ((tokens.std(1) - 0.1).abs() < 1e-9).double().mean() == pytest.approx(0.5, abs=0.07)


def test_a_pass_that_ends_early_leaves_nothing_for_the_next():
    model, x = entangle(tiny(), seed=0), pictures(10)
    last = entangled_layers(model)[1]
    model.forward_intermediates(x, indices=[0], stop_early=True, intermediates_only=True)
    unused = last.sampler.ahead[1].values
    model(x)
    assert not torch.equal(last.draw.values, unused)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_a_block_by_hand_is_exact_or_refused(reentrant):
    model, x = entangle(tiny(), seed=0), torch.randn(10, 4, 12).double().requires_grad_()
    block = model.blocks[0]
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    seed_tokens(model, 0)
    (expected,) = torch.autograd.grad(block(x).square().sum(), x)
    assert relative_error(x.grad, expected) < 1e-12
    twice = [checkpoint(block, x, use_reentrant=reentrant) for _ in range(2)]
    with pytest.raises(RuntimeError, match="once for each input"):
        sum(twice).sum().backward()


@pytest.mark.parametrize("rows", [1, 10])
def test_deleting_a_model_frees_its_weights_without_the_garbage_collector(rows):
    model = entangle(tiny(depth=3))
    model(pictures(rows)).sum().backward()
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_a_deep_model_can_be_copied():
    assert len(entangled_layers(copy.deepcopy(entangle(tiny(depth=120))))) == 120


@pytest.mark.parametrize("module", [reit_core.method.layer, reit_core.training.objectives])
def test_the_papers_files_import_torch_alone(module):
    imports = re.findall(r"(?m)^(?:from|import) (\w+)", inspect.getsource(module))
    assert set(imports) - sys.stdlib_module_names == {"torch"}
