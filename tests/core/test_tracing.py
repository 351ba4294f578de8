"""The pass as a compiler sees it: fixed, whole, and exported."""

import copy
import io

import pytest
import torch
from helpers import SWIN, VIT, pictures, relative_error, tiny

from reit_core import entangle, seed_tokens, token_mode
from reit_core.acceleration.fixed_pass import FixedPass
from reit_core.method.entangle import entangled_layers


def small(name, **settings):
    shape = {"depths": (2, 1)} if name == SWIN else {}
    return entangle(tiny(name, **shape), steps=2, seed=0, **settings)


def compiled(function, graphs):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


@pytest.mark.slow
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", [VIT, SWIN])
def test_a_fixed_pass_is_pure_and_compiles_whole_once(name, training):
    model, x, graphs = small(name).train(training), pictures(), []
    fixed = FixedPass(model, x)
    fast = compiled(fixed, graphs)
    first, second = fixed.draw(), fixed.draw()
    for noise in (first, second, first):
        assert relative_error(fast(x, noise), fixed(x, noise)) < 1e-12
        entangled_layers(model)[0].qkv.weight.data *= 1.1
    assert relative_error(fixed(x, first), fixed(x, second)) > 1e-5
    assert len(graphs) == 1


def test_a_fixed_pass_draws_from_the_models_distribution():
    model, x = small(VIT, std=[0.3, 0.5]), pictures(1).expand(4000, -1, -1, -1)
    fixed = FixedPass(model, x)
    with torch.no_grad():
        ours, expected = fixed(x, fixed.draw()), model(x)
    assert ((ours.mean(0) - expected.mean(0)).abs() < 0.1 * expected.std(0)).all()
    assert relative_error(ours.std(0), expected.std(0)) < 0.1


@pytest.mark.slow
def test_the_model_itself_compiles_whole_and_keeps_its_own_generator():
    model, x, graphs = small(VIT), pictures(10), []
    twin, fast = copy.deepcopy(model), compiled(model, graphs)
    for _ in range(3):
        torch.manual_seed(0)
        assert relative_error(fast(x), twin(x)) < 1e-12
    assert len(graphs) <= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", [VIT, SWIN])
def test_an_exported_program_stays_random_and_needs_only_torch(name):
    model, x = small(name), pictures(1).repeat(500, 1, 1, 1)
    batch = {"x": {0: torch.export.Dim.AUTO}}
    torch.export.save(
        torch.export.export(model, (x[:4],), dynamic_shapes=batch), file := io.BytesIO()
    )
    program = torch.export.load(file)
    assert not any("reit" in str(node.target) for node in program.graph.nodes)
    with torch.no_grad():
        first, second, expected = program.module()(x), program.module()(x), model(x)
    assert not torch.equal(first, second)
    assert ((first.mean(0) - expected.mean(0)).abs() < 0.3 * expected.std(0)).all()
    assert relative_error(first.std(0), expected.std(0)) < 0.3


@pytest.mark.parametrize("mode", ["single", "paired"])
def test_torch_func_gives_autograds_gradient(mode):
    model, x = small(VIT), pictures(10)
    with token_mode(model, mode):
        found = torch.func.grad(lambda z: model(z).square().sum())(x)
        seed_tokens(model, 0)
        (expected,) = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)
    assert relative_error(found, expected) < 1e-12
