import copy
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torchattacks
from helpers import same_weights, tensors_of
from torch import nn
from tqdm import tqdm

from reit_audit import evaluate, reit
from reit_audit.attacks.table import ATTACKS
from reit_core.method.entangle import entangled_layers

CHEAP = {"steps": 2, "n_queries": 6, "draws": 2, "targets": 2}
EVERY_ATTACK = {
    "attacks": [name for name in ATTACKS if name not in ("transfer", "by_member")],
    "settings": {
        n: {k: v for k, v in CHEAP.items() if k in a.defaults} for n, a in ATTACKS.items()
    },
    "draws": 3,
    "progress": False,
}


class Jitter(nn.Module):
    """Noise from every kind of generator that a stranger's model might use."""

    def __init__(self):
        super().__init__()
        self.own, self.numpy = torch.Generator(), np.random.default_rng()

    def forward(self, x):
        shared = np.random.rand() + random.random() + self.numpy.random()
        return x + 0.1 * shared * (torch.randn_like(x) + torch.randn(x.shape, generator=self.own))


def linear(classes=10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))


@pytest.mark.parametrize(("classes", "count"), [(2, 5), (3, 1), (20, 5)])
@pytest.mark.parametrize("noisy", [False, True])
def test_every_attack_on_awkward_sizes(classes, count, noisy):
    x, model = torch.rand(count, 1, 8, 8), linear(classes)
    y = model(x).argmax(1)
    unfit = {"by_member", "mean_field"} if noisy else {"by_member"}
    options = EVERY_ATTACK | {"attacks": [name for name in ATTACKS if name not in unfit]}
    options["surrogates"] = linear(classes)
    model = nn.Sequential(Jitter(), model) if noisy else model
    results = evaluate(model, x, y, batch_size=4, keep_images=True, sanity=False, **options)
    for name, outcome in results.items():
        assert len(outcome.correct) == count
        assert not ATTACKS[name].bounded or (outcome.adversarial - x).abs().max() <= 8 / 255 + 1e-6
        if not noisy:
            assert outcome.correct == (model(outcome.adversarial).argmax(1) == y).tolist()


@pytest.mark.slow
def test_every_pass_is_in_eval_mode_and_the_caller_finds_everything_as_it_was(trained, digits):
    model = copy.deepcopy(trained["reit"]).train()
    model.backbone.blocks[0].eval().requires_grad_(False)
    model.backbone.head.bias.grad = torch.ones(10)
    twin = copy.deepcopy(model)
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    modes = set()
    entangled_layers(model)[0].register_forward_hook(lambda m, *_: modes.add(m.training))
    evaluate(model, digits.test.head(2), **EVERY_ATTACK)
    assert modes == {False}
    assert torch.equal(states[0], torch.get_rng_state())
    assert (states[1] == np.random.get_state()[1]).all()
    assert states[2] == random.getstate()
    assert same_weights(model, twin)
    assert [m.training for m in model.modules()] == [m.training for m in twin.modules()]
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        assert ours.requires_grad == theirs.requires_grad
        assert ours.grad is None or (ours is model.backbone.head.bias and (ours.grad == 1).all())
    x = torch.rand(3, 1, 8, 8)
    assert torch.equal(model(x), twin(x))


def test_one_seed_gives_one_result_whatever_else_is_asked(digits):
    model, test = nn.Sequential(Jitter(), linear()), digits.test.head(30)
    options = EVERY_ATTACK | {
        "attacks": ["onepixel", "square", "eot_apgd", "adaptive"],
        "sanity": False,
    }
    first = evaluate(model, test, **options)
    with torch.inference_mode():
        again = evaluate(model, *tensors_of(test), **options)
    assert first == again
    for name in ("square", "eot_apgd"):
        alone = evaluate(model, test, **options | {"attacks": [name]})[name]
        assert (alone.correct, alone.distance) == (first[name].correct, first[name].distance)
    assert evaluate(model, test, seed=1, **options) != first


@pytest.mark.parametrize(
    ("name", "stock"),
    [
        ("fgsm", lambda model: torchattacks.FGSM(model, 8 / 255)),
        ("mifgsm", lambda model: torchattacks.MIFGSM(model, 8 / 255, 2 / 255, 5, 1.0)),
        ("deepfool", lambda model: torchattacks.DeepFool(model, 50, 0.02)),
    ],
)
def test_stock_attacks_give_torchattacks_own_images(name, stock):
    model, x = nn.Sequential(linear(), nn.Tanh(), nn.Linear(10, 4)), torch.rand(6, 1, 8, 8)
    y = model(x).argmax(1)
    ours = evaluate(model, x, y, attacks=[name], keep_images=True)[name]
    assert torch.allclose(ours.adversarial, stock(model)(x, y), atol=1e-5)
    assert ours.distance == pytest.approx((ours.adversarial - x).flatten(1).norm(dim=1).mean())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": torch.rand(4, 1, 8, 8) * 2 - 1}, r"must lie in \[0, 1\]"),
        ({"images": torch.full((4, 1, 8, 8), torch.nan)}, r"must lie in \[0, 1\]"),
        ({"images": torch.ones(4, 1, 8, 8).byte()}, "Divide bytes by 255"),
        ({"labels": torch.tensor([0, 1, 2, 10])}, "from 0 to 9.*include 10"),
        ({"labels": torch.tensor([0, 1, 2, -1])}, "include -1"),
        ({"labels": torch.tensor([0, 1])}, "as many labels"),
        ({"eps": 8}, "8/255"),
        ({"attacks": ["sqare"]}, "Did you mean 'square'"),
        ({"attacks": ["square"], "settings": {"square": {"queries": 3}}}, "'n_queries'"),
        ({"model": nn.Sequential(linear(), nn.Threshold(9, torch.nan))}, "non-finite logits"),
        ({"model": linear().half()}, "float16"),
        ({"model": nn.Sequential(Jitter(), linear()), "attacks": ["mean_field"]}, "deterministic"),
    ],
)
def test_refusals_name_the_cause(change, message):
    given = {"model": linear(), "images": torch.rand(4, 1, 8, 8), "labels": torch.arange(4)}
    with pytest.raises(ValueError, match=message):
        evaluate(**given | {"batch_size": 2} | change)


def test_expected_and_persistent_accuracy_of_a_known_coin():
    class Coin(nn.Module):
        def forward(self, x):
            return torch.stack([torch.full((len(x),), 0.9), torch.rand(len(x))], 1)

    x, y = torch.rand(4000, 1, 1, 1), torch.zeros(4000).long()
    clean = evaluate(Coin(), x, y, attacks=["clean"])["clean"]
    assert clean.accuracy == pytest.approx(0.9, abs=0.005)
    assert clean.persistent_accuracy == pytest.approx(0.9**20, abs=0.02)
    assert clean.after_resubmissions(5).value == pytest.approx(0.9**5, abs=0.02)


@pytest.mark.parametrize("attack", ["square", "query_adaptive", "own"])
def test_the_bar_moves_while_one_chunk_is_attacked(attack, monkeypatch):
    def own(model, images, labels, eps):
        for _ in range(300):  # more than it is expected to take
            model(images)
        return images

    shares = []

    class Bar(tqdm):
        def update(self, amount):
            super().update(amount)
            shares.append(self.n / self.total)

    monkeypatch.setattr("reit_support.progress.tqdm", Bar)
    budget = {"square": {"n_queries": 60}, "query_adaptive": {"n_queries": 60}}
    attacks = [own if attack == "own" else attack]
    model, x = nn.Sequential(Jitter(), linear(2)), torch.rand(8, 1, 8, 8)
    model[1][1].bias.data[0] = 9  # so that no search ends early
    evaluate(model, x, [0] * 8, attacks=attacks, settings=budget, draws=2)
    assert shares == sorted(shares)
    assert {int(4 * share) for share in shares} >= {0, 1, 2, 3}
    assert shares[-1] <= 1


def test_only_one_file_of_the_audit_knows_about_reit():
    files = Path(reit.__file__).parent.rglob("*.py")
    inside = re.compile(r"^\s*(from|import) reit_core\b", re.M)
    assert [f.name for f in files if inside.search(f.read_text(encoding="utf-8"))] == ["reit.py"]


def test_a_compiled_pass_serves_the_search_and_never_the_scores(monkeypatch):
    used = []
    monkeypatch.setattr(reit, "FastPass", lambda model, _: lambda x: used.append(x) or -model(x))
    model, x = linear(), torch.rand(4, 1, 8, 8)
    options = EVERY_ATTACK | {"compile": True, "eps": 1e-6, "attacks": "pgd"}
    assert evaluate(model, x, model(x).argmax(1), **options)["pgd"].accuracy == 1
    assert used


def test_a_result_says_which_images_came_back_unchanged(trained, digits):
    x, y = tensors_of(digits.test.head(4))
    attacked = x.clone()
    attacked[[1, 3], 0, 0, 0] = 0.01
    result = evaluate(trained["vanilla"], x, y, attacks=attacked, progress=False)["images"]
    assert result.unchanged == [1, 0, 1, 0]
    assert result.head(2).unchanged == [1, 0]
