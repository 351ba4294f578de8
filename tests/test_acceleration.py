"""The GPU path, as far as a CPU can test it, and on a GPU where there is one."""

import pytest
import torch
from helpers import DIGITS_RECIPE, digits_model, pictures, relative_error, same_weights, tiny
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from reit_core import entangle, seed_tokens, train
from reit_core.method.sampler import entangled_layers
from reit_core.runtime.devices import choose_device, true_float32
from reit_core.training.acceleration import compiled_blocks
from reit_core.training.batches import augment
from reit_core.training.loop import take_step
from reit_core.training.objectives import Objective
from reit_core.training.settings import TrainSettings
from reit_core.training.state import build_optimizers
from reit_study.command.check import check

VIT, SWIN = "vit_tiny_patch16_224", "swin_tiny_patch4_window7_224"


def test_bf16_learns_and_leaves_pixels_and_tokens_in_float32(digits):
    model, seen = digits_model(), set()
    layer = entangled_layers(model)[0]
    layer.register_forward_hook(lambda m, _, out: seen.add((m.draw.values.dtype, out.dtype)))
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


def test_evaluation_turns_tf32_off_and_on_again():
    before = torch.backends.cudnn.conv.fp32_precision
    with true_float32(torch.device("cpu")):
        assert torch.backends.cudnn.conv.fp32_precision == "ieee" != before
    assert torch.backends.cudnn.conv.fp32_precision == before


@pytest.mark.parametrize(
    ("name", "shape"), [(VIT, {}), (SWIN, {"depths": (2,), "num_heads": (2,)})]
)
def test_blocks_compile_whole_and_give_eager_gradients(name, shape, capsys):
    model, x, y = entangle(tiny(name, **shape)).train(), pictures(), torch.arange(3)
    objective, graphs = Objective(model, TrainSettings(trainer="trades", attack_steps=1)), []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def gradients():
        seed_tokens(model, 0)
        torch.manual_seed(0)
        parts = torch.autograd.grad(objective(x, y, 0.03), list(model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    expected = gradients()
    torch.compiler.reset()
    with compiled_blocks(model, gradients, backend):
        count = len(graphs)
        assert relative_error(gradients(), expected) < 1e-9
    assert 0 < count == len(graphs) <= 6
    assert "failed" not in capsys.readouterr().err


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
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("name", [VIT, SWIN])
@pytest.mark.parametrize("trainer", ["pgd", "trades"])
def test_a_step_never_reads_a_value_back_from_the_device(name, trainer):
    model, settings = entangle(tiny(name)), TrainSettings(trainer=trainer, attack_steps=1)
    optimizers = build_optimizers(model.train(), settings)
    with Operations() as seen:
        x = augment(pictures(), 2, True, torch.Generator())
        take_step(Objective(model, settings), optimizers, [(x, torch.arange(3))], 0.03, 1 / 3, 1)
        model.eval()(x)
    assert "addcmul" in seen.names
    assert not seen.names & {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


@pytest.mark.parametrize("name", [VIT, SWIN])
def test_no_tensor_is_left_on_the_host_under_fake_cuda(name, monkeypatch):
    model, asked, real = entangle(tiny(name).float()), [], torch.Generator
    monkeypatch.setattr(torch, "Generator", lambda device: asked.append(device) or real())
    # Fake tensors hold no values, so the coins are given.
    monkeypatch.setattr(torch, "rand", lambda shape, **_: Coins(shape))

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        state = [*model.named_parameters(), *model.named_buffers()]
        moved = {k: torch.empty(v.shape, dtype=v.dtype, device="cuda") for k, v in state}
        logits = torch.func.functional_call(model, moved, torch.empty(3, 3, 16, 16, device="cuda"))
    assert logits.device.type == "cuda"
    assert [device.type for device in asked] == ["cuda"]


class Coins:
    def __init__(self, shape):
        self.shape = shape

    def __lt__(self, _):
        return self

    def tolist(self):
        return [[row % 2 == 0 for row in range(self.shape[1])]] * self.shape[0]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_asking_for_a_missing_gpu_names_the_cause():
    assert choose_device("auto").type == "cpu"
    with pytest.raises(ValueError, match=r"No usable GPU: .*(CUDA|driver).*device=cpu"):
        choose_device("cuda")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_reit_check_passes(device):
    assert check(device)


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
