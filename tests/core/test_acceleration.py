"""The GPU path, as far as a CPU can test it, and on a GPU where there is one.

Tests here count operations and reads. Times are for the benchmarks.
"""

import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    DIGITS_RECIPE,
    SWIN,
    VIT,
    digits_model,
    pictures,
    run,
    same_weights,
    tiny,
)
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reit_audit import evaluate
from reit_audit.attacks.onepixel import OnePixel
from reit_audit.attacks.square import Square
from reit_core import build_classifier, entangle, seed_tokens, token_mode, train
from reit_core.acceleration.fixed_pass import FixedPass
from reit_core.method.entangle import entangled_layers
from reit_core.training.batches import augment
from reit_core.training.loop import take_step
from reit_core.training.settings import TrainSettings
from reit_core.training.state import RunState, build_optimizers
from reit_core.training.step import Objective, uses_bf16
from reit_study.experiments.flops import full_count
from reit_support.devices import any_kernel, choose_device, deterministic_kernels


@pytest.mark.slow
def test_bf16_learns_and_leaves_pixels_and_tokens_in_float32(digits):
    model, seen = digits_model(), set()
    layer = entangled_layers(model)[0]

    def watch(layer, _, output):
        if layer.draw.kind != "off":  # `train` first measures R beside the plain model
            seen.add((layer.draw.values.dtype, output.dtype))

    layer.register_forward_hook(watch)
    model.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[0].dtype))
    recipe = DIGITS_RECIPE | {"epochs": 4, "precision": "bf16"}
    assert train(model, digits.train, digits.validation, **recipe).history[-1]["clean"] > 0.4
    full, half = torch.float32, torch.bfloat16
    assert seen == {full, (full, half), (full, full)}


def test_the_search_ignores_autocast():
    model, x, tokens = digits_model().eval(), torch.rand(8, 1, 8, 8), []
    entangled_layers(model)[0].register_forward_hook(lambda m, *_: tokens.append(m.draw.values))
    for enabled in (False, True):
        seed_tokens(model, 0)
        with torch.autocast("cpu", enabled=enabled):
            model(x)
    assert torch.equal(*tokens)


SWITCHES = """
import sys, torch
from reit_support.devices import true_float32
b = torch.backends
switches = b.cuda.matmul, b.mkldnn.matmul, b.mkldnn.conv, b.cudnn.conv, b.cudnn.rnn

def behaviour():
    general, seen = b.fp32_precision, []
    for b.fp32_precision in ("none", "ieee", "tf32", general):
        seen.append([switch.fp32_precision for switch in switches])
    return seen

for choice in sys.argv[1:]:
    exec(choice)
    before = behaviour()
    with true_float32(torch.device("cuda")):
        assert {switch.fp32_precision for switch in switches} == {"ieee"}, choice
        assert torch.get_float32_matmul_precision() == "highest", choice
        assert b.cudnn.allow_tf32 is False, choice
        with b.cudnn.flags(enabled=False):
            pass
    # cuDNN's older switch cannot be unset, so it keeps its value but follows no general one.
    compared = slice(-1, None) if choice == "pass" else slice(None)
    assert behaviour()[compared] == before[compared], choice
assert torch.get_float32_matmul_precision() == "medium" and b.cudnn.allow_tf32
"""


def test_true_float32_turns_every_switch_off_and_leaves_each_as_it_was():
    """In a new process, since a switch that was once set cannot be unset."""
    choices = [
        "pass",
        "b.fp32_precision = 'tf32'",
        "b.fp32_precision = 'none'; b.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium'); b.cudnn.allow_tf32 = True",
    ]
    run([sys.executable, "-c", SWITCHES, *choices])


def test_a_gpu_is_tried_by_its_own_number(monkeypatch):
    def ones(size, device):
        if device == "cuda:0":
            raise RuntimeError("CUDA error: out of memory")
        return torch.zeros(size)

    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for name, answer in {"is_available": True, "device_count": 2, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, Mock(return_value=answer))
    assert choose_device("cuda:1") == torch.device("cuda", 1)
    for name, cause in {"cuda:0": "out of memory", "cuda:2": "sees 2", "mps": "support"}.items():
        with pytest.raises(ValueError, match=cause):
            choose_device(name)


class Scattering(nn.Module):
    """`put` without accumulation has no deterministic kernel, even on a CPU."""

    def forward(self, x):
        return x.flatten(1).put(torch.tensor([0]), x.new_ones(1))


@pytest.mark.parametrize(("model", "strict"), [(nn.Flatten(), True), (Scattering(), False)])
def test_deterministic_kernels_are_demanded_unless_the_model_has_none(model, strict, capsys):
    x = pictures()
    with deterministic_kernels(x, model), warnings.catch_warnings(action="ignore"):
        assert torch.are_deterministic_algorithms_enabled()
        assert torch.is_deterministic_algorithms_warn_only_enabled() != strict
        model(x)
    assert not torch.are_deterministic_algorithms_enabled()
    assert ("may not give one result" in capsys.readouterr().err) != strict


@pytest.mark.slow
def test_a_failed_compile_falls_back_with_a_notice(digits, monkeypatch, capsys):
    def no_compiler(*_, **__):
        raise OSError("no C++ compiler")

    torch.compiler.reset()
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", no_compiler)
    models = digits_model(), digits_model()
    for model, compiles in zip(models, (True, False), strict=True):
        train(model, digits.train, max_steps=1, trainer="fgsm", compile=compiles, device="cpu")
    assert "torch.compile failed" in capsys.readouterr().err
    assert same_weights(*models)


class Operations(TorchDispatchMode):
    """Counts every operation, and apart from them those that would wait for a device."""

    READS = ("_local_scalar_dense", "nonzero", "masked_select", "equal")

    def __init__(self):
        super().__init__()
        self.names, self.waits = Counter(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names[func.overloadpacket.__name__] += 1
        self.waits += func.overloadpacket.__name__ in self.READS
        return func(*args, **kwargs or {})


class FakeGpu(Operations):
    """Under FakeTensorMode, keeps the host's tensors real and makes up what the device is asked.

    Fake tensors refuse to mix devices. A read finds every image unbroken, and every value 1.
    """

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        places = [getattr(leaf, "device", leaf) for leaf in tree_leaves((args, kwargs))]
        kinds = {place.type for place in places if isinstance(place, torch.device)}
        if "cuda" not in kinds:
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        self.names[name] += 1
        copies = name == "_to_copy" and kinds == {"cpu", "cuda"} and not kwargs.get("non_blocking")
        indexes = name.startswith("index") and "cpu" in kinds
        self.waits += name in self.READS or copies or indexes
        if name == "nonzero":
            return torch.arange(len(args[0]), device="cuda")[:, None]
        if copies and args[0].is_cuda:
            with unset_fake_temporarily():
                return torch.full(args[0].shape, 1, dtype=args[0].dtype)
        return func(*args, **kwargs)


@contextmanager
def gpu():
    if torch.__version__ < "2.14" and not torch.cuda.is_available():
        pytest.skip("an older torch asks for the driver, even for fake tensors")
    with FakeTensorMode(allow_non_fake_inputs=True), FakeGpu() as seen, torch.no_grad():
        yield seen


def on_fake_gpu(model):
    for module in model.modules():
        for store in (module._parameters, module._buffers):
            for key, value in store.items():
                if value is not None:
                    store[key] = torch.empty(value.shape, dtype=value.dtype, device="cuda")
    return model


@pytest.mark.parametrize("name", [VIT, SWIN])
@pytest.mark.parametrize("mode", ["paired", "single"])
def test_a_pass_on_a_gpu_never_waits_and_is_the_same_whatever_the_coins(name, mode):
    model, counts = entangle(tiny(name).float()), []
    with gpu() as seen, token_mode(on_fake_gpu(model), mode):
        x = torch.empty(3, 3, 16, 16, device="cuda")
        fixed = FixedPass(model, x)
        for way in (model, model, lambda images: fixed(images, fixed.draw())):
            seen.names.clear()
            assert way(x).device.type == "cuda"
            counts.append(seen.names.copy())
    assert seen.waits == 0
    assert counts[0] == counts[1]
    assert counts[2]["normal"] == 1  # one draw for all the layers


def test_the_search_takes_as_many_operations_for_many_layers_as_for_one():
    signs = []
    for depth in (1, 6):
        model = entangle(tiny(depth=depth).float())
        with gpu() as seen:
            on_fake_gpu(model)(torch.empty(3, 3, 16, 16, device="cuda"))
        signs.append(seen.names["sign"])
    assert signs == [10, 10]


def test_the_full_count_sees_r_and_every_step_of_the_search():
    layers, width, heads = 2, 12, 3

    def extra(size, steps):
        model, image = tiny(img_size=size), pictures(1, size)[0]
        plain = full_count(model, image)
        return full_count(entangle(model, steps=steps), image) - plain

    assert extra(16, 10) - extra(16, 1) == 9 * layers * 4 * heads * width
    assert extra(32, 1) - extra(16, 1) == (64 - 16) * layers * 2 * heads * width


def small_classifier():
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 10 * 10, 4))


def fake_batch(count):
    images = torch.empty(count, 3, 10, 10, device="cuda")
    return images, torch.empty(count, dtype=torch.long, device="cuda")


@pytest.mark.parametrize("norm", ["Linf", "L2"])
def test_square_on_a_gpu_waits_only_at_its_pauses(norm):
    model = small_classifier()
    with gpu() as seen:
        attack = Square(on_fake_gpu(model), norm=norm, n_queries=24)
        attack.attack_single_run(*fake_batch(8))
    assert seen.names["addmm"] == 25
    assert seen.waits == seen.names["nonzero"] == 24 / Square.shortest_stretch
    assert len(list(Square(model, n_queries=5000)._stretches())) < 60


def test_onepixel_on_a_gpu_waits_as_often_for_many_images_as_for_one():
    waits = []
    for count in (1, 64):
        model = small_classifier()
        with gpu() as seen:
            OnePixel(on_fake_gpu(model), inf_batch=640)(*fake_batch(count))
        assert seen.names["addmm"] == 21
        waits.append(seen.waits)
    assert waits[0] == waits[1]


@pytest.mark.parametrize("name", [VIT, SWIN])
@pytest.mark.parametrize("trainer", ["pgd", "trades"])
def test_a_training_step_never_reads_a_value(name, trainer):
    """On the CPU, since autograd has no thread for a fake GPU."""
    model, settings = entangle(tiny(name)), TrainSettings(trainer=trainer, attack_steps=1)
    optimizers = build_optimizers(model.train(), settings)
    with Operations() as seen, token_mode(model, "single"):
        x = augment(pictures(), 2, True, torch.Generator())
        take_step(Objective(model, settings), optimizers, [(x, torch.arange(3))], 0.03, 1 / 3, 1)
    assert seen.names["baddbmm"] > 0
    assert seen.waits == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_names_the_cause():
    assert choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=r"No usable GPU: .*(CUDA|driver).*device=cpu"):
        choose_device("cuda")


@pytest.mark.cuda
def test_a_step_on_a_gpu_never_synchronises():
    model, settings = entangle(tiny().float().cuda()).train(), TrainSettings()
    pieces = [(pictures().float().cuda(), torch.arange(3).cuda())]
    step = (Objective(model, settings, bf16=True), build_optimizers(model, settings), pieces)
    take_step(*step, 0.03, 1 / 3, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = take_step(*step, 0.03, 1 / 3, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


@pytest.mark.parametrize(
    ("features", "backbone", "expected"),
    [
        ({"avx512_bf16": True}, "deit_t", True),
        ({"amx_bf16": True}, "deit_t", True),
        ({"avx512_f": True, "avx512_bf16": False}, "deit_t", False),
        ({"avx512_bf16": True}, "vit_mini", False),
    ],
)
def test_auto_takes_bf16_on_a_cpu_that_has_it(features, backbone, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    with torch.device("meta"):
        model = build_classifier(backbone, 10)
    assert uses_bf16("auto", model, torch.device("cpu")) == expected


def test_a_surrogate_or_an_own_attack_may_lack_a_deterministic_kernel(capsys):
    x = pictures()
    with deterministic_kernels(x, nn.Flatten(), Scattering()):
        assert "may not give one result" in capsys.readouterr().err
    with deterministic_kernels(x, nn.Flatten()):
        with any_kernel(), pytest.warns(UserWarning, match="deterministic"):
            Scattering()(x)
        with pytest.raises(RuntimeError, match="deterministic"):
            Scattering()(x)


@pytest.mark.parametrize("attack", ["autoattack", "square"])
def test_an_attack_on_the_cpu_does_not_seed_the_gpu(attack, monkeypatch):
    model, x = small_classifier(), torch.rand(4, 3, 10, 10)
    monkeypatch.setattr(torch.cuda.random, "_lazy_call", queued := Mock())
    settings = {"autoattack": {"steps": 2, "n_queries": 2}, "square": {"n_queries": 2}}
    evaluate(model, x, model(x).argmax(1), attacks=attack, settings=settings)
    assert torch.cuda.is_initialized() or not queued.called


def test_saving_deit_t_writes_under_a_gigabyte_an_hour(digits, tmp_path):
    small, settings = digits_model(), TrainSettings(optimizer="adamw")
    train(small, digits.train, optimizer="adamw", max_steps=1, out=tmp_path, device="cpu")
    large = build_classifier("deit_t", 10)
    sizes = [sum(p.numel() for p in model.parameters()) for model in (small, large)]
    state_bytes = (tmp_path / "state.safetensors").stat().st_size * sizes[1] / sizes[0]
    assert state_bytes * 3600 / RunState(large, settings, {}).usual_pause() < 1e9
    assert RunState(small, settings, {}).usual_pause() == 60
