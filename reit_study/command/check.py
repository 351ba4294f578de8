"""`reit check`: does this device compute what the CPU does, on the path that Table S1 takes?"""

import copy
import signal
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from reit_audit.attacks.table import ATTACKS
from reit_audit.evaluation import EvaluationWarning, evaluate
from reit_core.acceleration.fast_pass import FastPass
from reit_core.acceleration.fixed_pass import FixedPass
from reit_core.method.derivation import s7_gradient
from reit_core.method.entangle import entangle, entangled_layers, token_mode
from reit_core.training.loop import train
from reit_study.data.datasets import Data, load_data
from reit_study.experiments.rehearsal import Rehearsal
from reit_support.backbones.classifier import build_classifier
from reit_support.devices import choose_device, describe, gpu_problem, true_float32
from reit_support.seeds import seeded

SHORT = {"steps": 5, "n_queries": 40, "draws": 2}
OK, FELL_BACK, FAILED = "ok", "FELL BACK", "FAILED"
_PLAINLY: dict[str, Any] = {"compile": False, "progress": False}  # the small model is not compiled


class Outcome(NamedTuple):
    status: str
    detail: str


def check(device_name: str) -> bool:
    """Print each check's outcome, the times and an estimate. True unless a check failed.

    A fallback is no failure: the results are right, and come more slowly.
    """
    device = choose_device(device_name)
    no_gpu = f"No GPU was checked: {gpu_problem() or 'the CPU was asked for'}."
    print(f"Checking {describe(device)}, torch {torch.__version__}.")
    if device.type == "cpu":
        print(no_gpu)
    with seeded("check"):
        rehearsal, digits = Rehearsal(device), load_data("digits")
    checks: dict[str, Callable[[], Outcome]] = {
        "DeiT-T against float64 on the CPU": partial(_agreement, "deit_t", device),
        "Swin-T against float64 on the CPU": partial(_agreement, "swin_t", device),
        "fused attention": partial(_fused_attention, rehearsal),
        f"a PGD-10 step in {rehearsal.precision}": partial(_step, rehearsal),
        "the same step twice": partial(_repeated_step, rehearsal),
        "an attack's gradient in float32": partial(_attack_gradient, rehearsal),
        "an attack's query in float32": partial(_attack_query, rehearsal),
        "training, stopped and resumed": partial(_resume, device, digits),
        "every attack": partial(_attacks, device, digits),
    }
    counts = Counter(_report(name, run) for name, run in checks.items())
    if not counts[FAILED]:
        print("", *_estimate(rehearsal), sep="\n")
    print(f"\n{counts[OK]} passed, {counts[FELL_BACK]} fell back, {counts[FAILED]} failed.")
    if device.type == "cpu":
        print(no_gpu, "The times say nothing about a GPU.")
    return not counts[FAILED]


def _report(name: str, run: Callable[[], Outcome]) -> str:
    start = time.monotonic()
    try:
        with seeded("check"):
            status, detail = run()
    except Exception as error:  # whatever it is, the remaining checks still tell something
        status, detail = FAILED, f"{type(error).__name__}: {error}"
    print(f"{status:<10}{name}: {detail} ({time.monotonic() - start:.0f} s)", flush=True)
    return status


def _within(tolerance: float, actual: list[Tensor], expected: list[Tensor]) -> Outcome:
    pairs = zip(actual, expected, strict=True)
    errors = [(a.to(e) - e).norm() / e.norm() for a, e in pairs]
    worst = torch.stack(errors).max().item()
    if not worst <= tolerance:
        return Outcome(FAILED, f"relative error {worst:.1e}, above {tolerance:g}")
    return Outcome(OK, f"relative error {worst:.1e}" if worst else "equal to the bit")


def _agreement(backbone: str, device: torch.device) -> Outcome:
    """Logits, input gradient and S7, on tokens that are the same on both sides."""

    def answers(model: nn.Module, x: Tensor, noise: Tensor, r: Tensor) -> list[Tensor]:
        with token_mode(model, "single"):
            logits = FixedPass(model, x)(x.requires_grad_(), noise)
        layer = entangled_layers(model)[0]
        s7 = s7_gradient(layer.qkv, layer.num_heads, r[0], r[1], 65)
        return [logits, torch.autograd.grad(logits[:, 0].sum(), x)[0], s7]

    model = entangle(build_classifier(backbone, 10), seed=0).eval()
    x, r = torch.rand(2, 3, 32, 32), torch.randn(2, 2, entangled_layers(model)[0].qkv.in_features)
    with token_mode(model, "single"):
        inputs = x, FixedPass(model, x).draw(), r
    expected = answers(copy.deepcopy(model).double(), *(part.double() for part in inputs))
    with true_float32(device):
        actual = answers(model.to(device), *(part.to(device) for part in inputs))
    return _within(1e-4, actual, expected)


def _fused_attention(rehearsal: Rehearsal) -> Outcome:
    if kernel := rehearsal.attention_kernel():
        return Outcome(OK, kernel)
    return Outcome(FELL_BACK, "attention runs as separate products")


def _how_it_ran(fast: object) -> Outcome:
    """What each pass of a FastPass came to, once it has run."""
    assert isinstance(fast, FastPass)
    variants = fast.variants.values()
    details = [
        f"{v.name} " + (f"eager, as {v.fallback}" if v.fallback else f"off by {v.error:.0e}")
        for v in variants
    ]
    return Outcome(FELL_BACK if any(v.fallback for v in variants) else OK, "; ".join(details))


def _step(rehearsal: Rehearsal) -> Outcome:
    if not rehearsal.step_from_start().isfinite().all():
        return Outcome(FAILED, "the weights are not finite")
    return _how_it_ran(rehearsal.objective.fast)


def _repeated_step(rehearsal: Rehearsal) -> Outcome:
    return _within(0, [rehearsal.step_from_start()], [rehearsal.step_from_start()])


def _attack_gradient(rehearsal: Rehearsal) -> Outcome:
    _ = rehearsal.pace.gradient
    return _how_it_ran(rehearsal.pace.search_pass)


def _attack_query(rehearsal: Rehearsal) -> Outcome:
    _ = rehearsal.pace.query
    return _how_it_ran(rehearsal.pace.search_pass)


def _estimate(rehearsal: Rehearsal) -> Iterator[str]:
    yield f"One seed of Table S1, without the time to compile, scaled from {rehearsal.size}:"
    stages = rehearsal.table_s1_seconds()
    for name, taken in (stages | {"total": sum(stages.values())}).items():
        yield f"  {name:<38}{taken / 60:>12,.1f} min"


def _small_model() -> nn.Module:
    with seeded("small model"):
        return entangle(build_classifier("vit_micro", 10, image_size=8, statistics=([0.3], [0.4])))


def _resume(device: torch.device, data: Data) -> Outcome:
    short: dict[str, Any] = {"max_steps": 3, "batch_size": 64}

    def run(model: nn.Module, out: str | None = None) -> None:
        train(model, data.train, out=out, device=str(device), **short, **_PLAINLY)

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
    return _within(0, [ends[0] - start], [ends[1] - start])


def _attacks(device: torch.device, data: Data) -> Outcome:
    model = _small_model()
    recipe: dict[str, Any] = {"trainer": "natural", "optimizer": "muon", "lr": 0.01, "epochs": 10}
    train(model, data.train, device=str(device), crop_padding=0, flip=False, **recipe, **_PLAINLY)
    settings = {
        name: {key: value for key, value in SHORT.items() if key in attack.defaults}
        for name, attack in ATTACKS.items()
        if {"members", "surrogates"}.isdisjoint(attack.needs)
    }
    with warnings.catch_warnings(action="ignore", category=EvaluationWarning):
        results = evaluate(
            model,
            data.test.head(32),
            attacks=list(settings),
            eps=0.2,
            draws=4,
            settings=settings,
            **_PLAINLY,
        )
    clean, worst = results["clean"].accuracy, results["adaptive"].accuracy
    detail = f"{len(results)} ran on the digits; {clean:.0%} clean, {worst:.0%} at worst"
    return Outcome(OK if clean >= 0.5 and worst < clean / 2 else FAILED, detail)
