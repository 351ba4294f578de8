"""Compiled passes against eager ones."""

import copy
import random
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from helpers import SWIN, VIT, pictures, relative_error, tiny
from torch import nn

from reit_audit import evaluate
from reit_core import entangle, seed_tokens, token_mode
from reit_core.acceleration import fast_pass, trial
from reit_core.acceleration.fast_pass import FastPass
from reit_core.acceleration.fixed_pass import FixedPass
from reit_support.modes import frozen


@pytest.fixture
def graphs(monkeypatch):
    """Traces as Inductor would, but generates no code. Gives the list of what was traced."""
    traced, real = [], torch.compile

    def backend(graph, inputs):
        traced.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda f, options, **k: real(f, backend=backend, **k))
    return traced


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)


def eager(model):
    """The pass that FastPass stands for, on the same noise."""

    def run(x):
        fixed = FixedPass(model, x.detach())
        return fixed(x, fixed.draw())

    return run


def on_same_draws(model, job, *passes):
    answers = []
    for run in passes:
        seed_tokens(model, 0)
        torch.manual_seed(0)
        answers.append(torch.cat([part.flatten() for part in job(run)]))
    return answers


def ways(fast):
    return {
        variant.name: "compiled" if variant.run else "eager" for variant in fast.variants.values()
    }


def gradient(run, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(run(x).square().sum(), x)[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [(VIT, {"depth": 1, "drop_rate": 0.3}), (SWIN, {"depths": (2,), "num_heads": (2,)})],
)
def test_each_kind_of_pass_compiles_whole_once_and_gives_eager_answers(name, shape, graphs):
    model, x = entangle(tiny(name, drop_path_rate=0.5, **shape), steps=2).train(), pictures(4)
    fast = FastPass(model)

    def steps(run):
        for _ in range(2):
            with token_mode(model, "single"), frozen(model):
                yield gradient(run, x)
            loss = (run(x) * run(1 - x)).sum()  # two passes before one backward, as in TRADES
            yield from torch.autograd.grad(loss, list(model.parameters()))
            with frozen(model):
                yield run(x)

    assert relative_error(*on_same_draws(model, steps, fast, eager(model))) < 1e-9
    assert ways(fast) == dict.fromkeys(["input gradient", "weight gradient", "logits"], "compiled")
    assert len(graphs) == 3


@pytest.mark.slow
@pytest.mark.xfail(torch.__version__ < "2.14", reason="torch 2.9 compiles again for each copy")
def test_another_copy_of_a_model_needs_no_new_compile(graphs):
    """A study loads its model again for each attack, and takes the mean field for each chunk."""
    for _ in range(2):
        model, x = entangle(tiny(depth=1), steps=1).requires_grad_(False), pictures(4)
        fast = FastPass(model)
        fast(x)
        with token_mode(model, "mean"):
            assert relative_error(fast(x), model(x)) < 1e-9
        assert len(graphs) == 2


@pytest.mark.slow
def test_a_ragged_batch_is_split_and_padded_and_a_small_one_is_eager(graphs):
    model, x = tiny(depth=1).requires_grad_(False), pictures(21)
    fast = FastPass(model, 8)
    assert torch.equal(fast(x[:1]), model(x[:1]))
    assert not graphs
    for count in (5, 8, 2, 21):
        assert relative_error(gradient(fast, x[:count]), gradient(model, x[:count])) < 1e-9
    assert len(graphs) == 1


@pytest.mark.slow
def test_passes_can_be_differentiated_late_and_twice(graphs):
    model, batches = (
        entangle(tiny(depth=1), steps=1).requires_grad_(False),
        [pictures(4) for _ in range(3)],
    )
    fast = FastPass(model)

    def out_of_order(run):
        kept = [run(x) for x in batches]
        inputs = [x.clone().requires_grad_() for x in batches]
        logits = [run(x) for x in inputs]
        for column in (0, 1):  # twice through one pass, as DeepFool goes
            loss = sum(z[:, column].square().sum() for z in logits)
            kept += torch.autograd.grad(loss, inputs, retain_graph=True)
        return kept + logits

    assert relative_error(*on_same_draws(model, out_of_order, fast, eager(model))) < 1e-9
    assert set(ways(fast).values()) == {"compiled"}


def test_an_attack_on_few_images_searches_through_the_compiled_pass(monkeypatch):
    compiled = Mock(side_effect=fast_pass._logits)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: compiled)
    model, x = entangle(tiny(depth=1), std=0.01), pictures(10)
    settings = {"eot_apgd": {"steps": 3, "draws": 4}}
    options = {"attacks": "eot_apgd", "eps": 1e-5, "compile": True, "settings": settings}
    result = evaluate(model, x, model(x).argmax(1), **options)["eot_apgd"]
    rows = sum(len(call.args[2]) for call in compiled.call_args_list)
    assert rows >= 10 * result.spent["gradients"] > 0


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize("mode", ["paired", "single", "mean", "off"])
def test_no_pass_answers_from_stale_weights_or_modes(mode, autocast, no_compiler):
    model, x = entangle(tiny(depth=1).float(), steps=2), pictures(4).float()
    start, fast = copy.deepcopy(model.state_dict()), FastPass(model, autocast=autocast)
    qkv = model.blocks[0].attn.qkv

    def changes(run):
        model.load_state_dict(start)
        for change in (
            lambda: None,
            lambda: qkv.weight.data.mul_(2),  # in place, as an optimiser does
            lambda: setattr(qkv.weight, "data", qkv.weight.data.flip(0)),  # as `.to` does
        ):
            change()
            for current in ("single", mode):
                with frozen(model), token_mode(model, current):
                    yield run(x)

    def reference(images):
        with torch.autocast("cpu", autocast, autocast is not None):
            return eager(model)(images).float()

    assert relative_error(*on_same_draws(model, changes, fast, reference)) < 1e-6
    assert ways(fast) == {"logits": "compiled"}


def no_toolchain(run, *arguments):
    raise OSError("no C++ compiler")


def wrong_logits(run, *arguments):
    return 1.01 * run(*arguments)


def wrong_gradient(run, *arguments):
    logits = run(*arguments)
    return logits + 0.01 * (logits - logits.detach())


def one_nan(run, *arguments):
    return run(*arguments).index_fill(0, torch.tensor([0]), torch.nan)


def no_tokens(run, fixed, autocast, images, noise):
    return run(fixed, autocast, images, 0 * noise)


@pytest.mark.parametrize("learning", [False, True])
@pytest.mark.parametrize("fault", [no_toolchain, wrong_logits, wrong_gradient, one_nan, no_tokens])
def test_a_faulty_compile_falls_back_with_one_notice(fault, learning, monkeypatch, capsys):
    monkeypatch.setattr(torch, "compile", lambda function, **_: partial(fault, function))
    model, x = entangle(tiny()).requires_grad_(learning), pictures(32)
    fast = FastPass(model)
    answers = on_same_draws(model, lambda run: [gradient(run, x) for _ in range(2)], fast, model)
    assert torch.equal(*answers)
    assert capsys.readouterr().err.count("falls back to eager: torch.compile failed") == 1


class Wrapped(nn.Module):
    def __init__(self, before):
        super().__init__()
        self.before, self.linear = before, nn.Linear(12, 3).requires_grad_(False)
        self.eval()

    def forward(self, x):
        return self.linear(self.before(x.flatten(1)))


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (lambda x: x + torch.randn_like(x), "noise of its own"),
        (lambda x: x * (random.random() > 1e-9), "noise of its own"),
        (lambda x, own=random.Random(0): x * own.random(), "noise of its own"),  # noqa: B008
        (lambda x: x - x.mean(0), "mixes the images"),
    ],
)
def test_a_model_that_padding_would_falsify_stays_eager(before, cause, no_compiler, capsys):
    fast = FastPass(Wrapped(before))
    fast(torch.rand(4, 3, 2, 2))
    assert ways(fast) == {"logits": "eager"}
    assert cause in capsys.readouterr().err


def test_the_check_leaves_batch_statistics_and_generators_alone(no_compiler):
    model = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(12, 3))
    twin, x = copy.deepcopy(model), torch.rand(4, 3, 2, 2)
    assert torch.equal(*on_same_draws(model, lambda run: [run(x), run(x)], FastPass(model), twin))
    assert all(map(torch.equal, model.buffers(), twin.buffers()))


@pytest.mark.parametrize("factor", [0, -1])
def test_a_lost_gradient_is_caught_however_much_bf16_errs(factor, monkeypatch):
    def faulty(run, *arguments):
        logits = run(*arguments)
        return logits.detach() + factor * (logits - logits.detach())

    model, x = Wrapped(lambda x: x), torch.rand(8, 3, 2, 2)
    monkeypatch.setattr(trial, "ROUNDING_FACTOR", 1e4)  # as for a model that bf16 changes by half
    monkeypatch.setattr(torch, "compile", lambda function, **_: partial(faulty, function))
    found = gradient(FastPass(model, autocast=torch.bfloat16), x)
    assert relative_error(found, gradient(model, x)) < 0.05


@pytest.mark.cuda
@pytest.mark.parametrize("name", [VIT, SWIN])
def test_passes_compiled_for_a_gpu_give_eager_answers(name):
    model, x = entangle(tiny(name).float().cuda()).requires_grad_(False), pictures(8).float().cuda()
    fast = FastPass(model)
    with token_mode(model, "single"):
        job = lambda run: [run(x), gradient(run, x), gradient(run, 1 - x)]  # noqa: E731
        assert relative_error(*on_same_draws(model, job, fast, eager(model))) < 1e-2
    assert set(ways(fast).values()) == {"compiled"}
