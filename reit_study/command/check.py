"""`reit check`: does this device compute what the CPU does, and can it train and attack?"""

import copy
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from reit_core.data.datasets import load_data
from reit_core.evaluation.catalog import ATTACKS
from reit_core.evaluation.evaluate import EvaluationWarning, evaluate
from reit_core.method.backbones import build_classifier
from reit_core.method.layer import entangle
from reit_core.method.sampler import Draw, entangled_layers
from reit_core.method.tokens import s7_gradient
from reit_core.runtime.devices import choose_device, describe, gpu_problem, true_float32
from reit_core.runtime.seeds import seeded
from reit_core.training.loop import train

SHORT = {"steps": 5, "n_queries": 40, "draws": 2}


def check(device_name: str) -> bool:
    """Print each check's outcome. True if all passed."""
    device = choose_device(device_name)
    print(f"Checking {describe(device)}.")
    if device.type == "cpu":
        print(f"This says nothing about a GPU: {gpu_problem() or 'the CPU was asked for'}.")
    checks: dict[str, Callable[[], str]] = {
        "DeiT-T against float64 on the CPU": partial(_agreement, "deit_t", device),
        "Swin-T against float64 on the CPU": partial(_agreement, "swin_t", device),
        "training, stopped and resumed": partial(_resume, device),
        "every attack": partial(_attacks, device),
    }
    passed = True
    for name, run in checks.items():
        start = time.monotonic()
        try:
            with seeded("check"):
                outcome = f"ok      {name}: {run()}"
        except Exception as error:  # whatever it is, the remaining checks still tell something
            outcome, passed = f"FAILED  {name}: {type(error).__name__}: {error}", False
        print(f"{outcome} ({time.monotonic() - start:.0f} s)", flush=True)
    return passed


def _within(tolerance: float, actual: list[Tensor], expected: list[Tensor]) -> str:
    pairs = zip(actual, expected, strict=True)
    errors = [(a.to(e) - e).norm() / e.norm() for a, e in pairs]
    worst = torch.stack(errors).max().item()
    if not worst <= tolerance:
        raise ArithmeticError(f"relative error {worst:.1e}, above {tolerance:.0e}")
    return f"relative error {worst:.1e}"


def _agreement(backbone: str, device: torch.device) -> str:
    """Logits, input gradient and S7, on tokens that are the same on both sides."""

    def fix_tokens(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        shape, generator = layer.draw.values.shape, torch.Generator().manual_seed(0)
        layer.draw = Draw("entangled", 0.1 * torch.randn(shape, generator=generator).to(inputs[0]))

    def answers(model: nn.Module, x: Tensor, r: Tensor) -> list[Tensor]:
        logits, layer = model(x.requires_grad_()), entangled_layers(model)[0]
        s7 = s7_gradient(layer.qkv, layer.num_heads, r[0], r[1], 65)
        return [logits, torch.autograd.grad(logits[:, 0].sum(), x)[0], s7]

    model = entangle(build_classifier(backbone, 10)).eval()
    for layer in entangled_layers(model):
        layer.register_forward_pre_hook(fix_tokens)
    x, r = torch.rand(4, 3, 32, 32), torch.randn(2, 4, entangled_layers(model)[0].qkv.in_features)
    expected = answers(copy.deepcopy(model).double(), x.double(), r.double())
    with true_float32(device):
        return _within(1e-4, answers(model.to(device), x.to(device), r.to(device)), expected)


def _small_model() -> nn.Module:
    with seeded("small model"):
        return entangle(build_classifier("vit_micro", 10, image_size=8, statistics=([0.3], [0.4])))


def _resume(device: torch.device) -> str:
    """The paper's trainer with this device's defaults, which on a GPU are bf16 and compiling."""
    data = load_data("digits")
    run = partial(train, dataset=data.train, device=str(device), max_steps=4, progress=False)
    unbroken, resumed = _small_model(), _small_model()
    run(unbroken)
    with tempfile.TemporaryDirectory() as folder:
        try:
            with register_optimizer_step_post_hook(lambda *_: signal.raise_signal(signal.SIGINT)):
                run(_small_model(), out=folder)
        except KeyboardInterrupt:
            run(resumed, out=folder)
    start, *ends = (
        nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
        for model in (_small_model(), resumed, unbroken)
    )
    # A GPU's sums are not repeatable to the bit.
    return _within(0 if device.type == "cpu" else 5e-2, [ends[0] - start], [ends[1] - start])


def _attacks(device: torch.device) -> str:
    data, model = load_data("digits"), _small_model()
    recipe: dict[str, Any] = {"trainer": "natural", "optimizer": "muon", "lr": 0.01, "epochs": 10}
    train(
        model, data.train, device=str(device), crop_padding=0, flip=False, compile=False, **recipe
    )
    settings = {n: {k: v for k, v in SHORT.items() if k in a.defaults} for n, a in ATTACKS.items()}
    with warnings.catch_warnings(action="ignore", category=EvaluationWarning):
        results = evaluate(
            model, data.test.head(32), attacks=list(ATTACKS), eps=0.2, draws=4, settings=settings
        )
    clean, worst = results["clean"].accuracy, results["adaptive"].accuracy
    if not worst < clean / 2 or clean < 0.5:
        raise ArithmeticError(f"{clean:.0%} clean and {worst:.0%} under attack")
    return f"{len(results)} ran; {clean:.0%} clean, {worst:.0%} at worst"
