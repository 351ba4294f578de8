"""Models as people write them get the right number from every attack, or a refusal."""

import copy
import random
from collections import Counter
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import reit_audit
from reit_audit.attacks.table import ATTACKS
from reit_support.modes import frozen

evaluate = partial(reit_audit.evaluate, eps=0.03, sanity=False, progress=False)
CHEAP = {"steps": 2, "n_queries": 8, "draws": 2, "targets": 1}
SETTINGS = {n: {k: v for k, v in CHEAP.items() if k in a.defaults} for n, a in ATTACKS.items()}
EVERY_ATTACK = [name for name in ATTACKS if name not in ("transfer", "by_member")]


class Then(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.fixture
def case():
    """A small convolutional classifier, images, and its own predictions as labels."""
    net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 4)).eval()
    x = torch.rand(9, 3, 6, 6)
    net[3].bias.data -= net(x).mean(0).detach()
    return net, x, net(x).argmax(1)


def exported(net, x):
    return torch.export.export(net, (x,), dynamic_shapes=({0: torch.export.Dim("images")},))


def outcomes(model, x, y, **options):
    options = {"attacks": EVERY_ATTACK, "settings": SETTINGS, "batch_size": 8} | options
    return {name: result.correct for name, result in evaluate(model, x, y, **options).items()}


@pytest.mark.parametrize(
    "form",
    [
        lambda net, x: nn.Sequential(net, Then(torch.squeeze)),
        lambda net, x: nn.Sequential(net, Then(lambda z: z.squeeze()[:, :4])),
        lambda net, x: copy.deepcopy(net).to(memory_format=torch.channels_last),
        lambda net, x: nn.Sequential(exported(net, x).module()),
    ],
    ids=["squeezed", "fails on one image", "channels-last memory", "exported"],
)
def test_every_attack_gives_what_it_gives_on_the_plain_model(case, form):
    net, x, y = case  # the ninth image is alone in its batch
    expected = outcomes(net, x, y)
    assert sum(expected["adaptive"]) < len(x)
    assert outcomes(form(net, x), x, y) == expected


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.3)])
def test_a_float64_model_takes_float32_images(case, norm, eps):
    net, x, y = case
    options = {"attacks": EVERY_ATTACK, "settings": SETTINGS, "norm": norm, "eps": eps}
    for result in evaluate(net.double(), x, y, keep_images=True, **options).values():
        assert result.correct == (net(result.adversarial).argmax(1) == y).tolist()


def test_an_export_of_one_batch_size_is_refused_and_any_other_is_left_as_it_was(case):
    net, x, y = case
    with pytest.raises(ValueError, match=r"torch\.export.*dynamic_shapes"):
        evaluate(torch.export.export(net, (x[:8],)), x[:8], y[:8], attacks="clean")
    module = exported(net, x).module()
    assert evaluate(lambda images: module(images), x, y, attacks="clean")["clean"].accuracy == 1
    with pytest.raises(NotImplementedError):
        module.eval()


def test_channels_last_images_are_refused_where_the_layout_matters(case):
    net, x, y = case
    last, model = x.permute(0, 2, 3, 1), nn.Sequential(Then(lambda x: x.permute(0, 3, 1, 2)), net)
    assert outcomes(model, last, y, attacks="fgsm") == outcomes(net, x, y, attacks="fgsm")
    for given, attack in [(net, "fgsm"), (model, "square"), (model, "adaptive")]:
        with pytest.raises(ValueError, match=r"channels last.*permute"):
            evaluate(given, last, y, attacks=attack)


@pytest.mark.parametrize(
    "mixing",
    [
        nn.BatchNorm2d(3, track_running_stats=False),
        Then(lambda x: (x - x.mean(0)) + 0.01 * torch.randn_like(x)),
        Then(lambda x: x.flip(0)),
    ],
)
def test_a_model_that_mixes_its_batch_is_refused(case, mixing):
    net, x, y = case
    with pytest.raises(ValueError, match="other images of its batch"):
        evaluate(nn.Sequential(mixing, net), x, y, attacks="clean")


def test_slight_mixing_is_a_warning_and_noise_is_none(case):
    net, x, y = case
    slight = Then(lambda x: x + 0.02 * x.mean(0))
    unseeded = torch.Generator().manual_seed(0)  # in a closure, where no seed reaches it
    noisy = Then(lambda x: x + torch.randn(x.shape, generator=unseeded))
    for front, warned in [(slight, True), (noisy, False), (Then(torch.rand_like), False)]:
        result = evaluate(nn.Sequential(front, net), x, y, attacks="clean")["clean"]
        assert any("batch" in message for message in result.warnings) == warned


@pytest.mark.parametrize(
    ("back", "cause"),
    [
        (lambda z: F.one_hot(z.argmax(1), 4).float(), "hard labels"),
        (lambda z: F.one_hot((z + 0.01 * torch.randn_like(z)).argmax(1), 4) * 0.9, "hard labels"),
        (lambda z: z.softmax(1).round(decimals=2), "rounded"),
        (lambda z: z.round(decimals=1), "rounded"),
        (lambda z: z.softmax(1), None),
        (lambda z: z + torch.randn_like(z), None),
    ],
)
def test_a_search_by_scores_that_has_none_to_follow_says_so(case, back, cause):
    net, x, y = case
    model, attacks = nn.Sequential(net, Then(back)), ["clean", "square", "query_adaptive"]
    results = evaluate(model, x, y, attacks=attacks, settings=SETTINGS, eps=0.004, draws=2)
    assert not results["clean"].may_overstate
    for name in attacks[1:]:
        said = [message for message in results[name].warnings if "nothing to follow" in message]
        assert [cause in message for message in said] == ([True] if cause else [])


def test_scores_that_lead_the_wrong_way_are_named():
    def mirrored(x):
        logits = net(x)
        return logits / (logits.diff().square() + 1e-9)  # the lead grows towards the boundary

    net, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.rand(24, 3, 4, 4)
    net[1].bias.data -= net(x).mean(0).detach()
    settings = {"square": {"n_queries": 20}, "query_adaptive": {"n_queries": 600}}
    options = {"attacks": ["square", "query_adaptive"], "settings": settings}
    results = evaluate(mirrored, x, net(x).argmax(1), **options)
    assert "do not fall steadily" in results["square"].warnings[0]
    assert "follows the boundary itself" in results["query_adaptive"].warnings[0]
    results = evaluate(net, x, net(x).argmax(1), **options)
    assert "boundary_probes" not in results["query_adaptive"].settings
    assert not any(result.warnings for result in results.values())


class Caching(nn.Module):
    """Like a merged adapter, it holds a cache that only `train` fills and empties."""

    cached = False

    def train(self, mode=True):
        self.cached = not mode
        return super().train(mode)


def test_modes_change_and_return_through_train():
    shared = Caching()
    parts = [nn.Sequential(Caching(), shared), nn.Sequential(shared, Caching())]
    model = nn.Sequential(*parts, torch.jit.freeze(torch.jit.script(nn.Linear(2, 2).eval())))
    modules = [*parts, parts[0][0], shared, parts[1][1]]
    for _ in range(20):
        modes = (torch.rand(len(modules)) < 0.5).tolist()
        for module, mode in zip(modules, modes, strict=True):
            module.train(mode)
        with frozen(model):
            assert all(module.cached != module.training for module in modules[2:])
        assert [module.training for module in modules] == modes
        assert all(module.cached != module.training for module in modules[2:])


def mc_dropout(net):
    model = nn.Sequential(nn.Dropout(0.5), net).eval()
    model[0].train()
    return model


def calling(model):
    return lambda x: model(x)


@pytest.mark.parametrize(
    ("form", "stays_on"),
    [
        (mc_dropout, True),
        (lambda net: nn.Sequential(nn.Identity(), mc_dropout(net)), True),
        (lambda net: calling(mc_dropout(net)), True),
        (lambda net: nn.Sequential(nn.Dropout(0.5), net), True),
        (lambda net: nn.Sequential(nn.Dropout(0.5), net).train(), False),
        (lambda net: calling(mc_dropout(net).train()), False),
    ],
)
def test_dropout_stays_on_where_it_was_put_around_or_into_an_eval_model(case, form, stays_on):
    net, x, y = case
    direct = (net(F.dropout(x.repeat(400, 1, 1, 1), 0.5)).argmax(1) == y.repeat(400)).float().mean()
    model = form(net)
    found = evaluate(model, x, y, attacks="clean", draws=200)["clean"].accuracy
    assert direct < 0.8
    assert found == (pytest.approx(direct.item(), abs=0.05) if stays_on else 1)


def test_an_attack_that_calls_eval_does_not_switch_the_defence_off(case):
    net, x, y = case
    model = mc_dropout(net)
    result = evaluate(model, x, y, attacks={"idle": lambda _, x, y, eps: (model.eval(), x)[1]})
    assert result["idle"].accuracy < 0.8
    assert model[0].training


def test_a_batch_norm_in_train_mode_is_refused_and_learns_nothing(case):
    net, x, y = case
    model = nn.Sequential(nn.BatchNorm2d(3), net).eval()
    model[0].train()
    with pytest.raises(ValueError, match="BatchNorm"):
        evaluate(model, x, y, attacks="clean")
    assert not model[0].running_mean.any()


@pytest.mark.parametrize("reseed", [torch.manual_seed, np.random.seed, random.seed])
def test_a_model_that_reseeds_leaves_the_attacks_draws_alone(case, reseed):
    net, x, y = case
    options = {"attacks": ["square", "onepixel", "pgd"], "settings": SETTINGS, "keep_images": True}
    plain, reseeding = (
        evaluate(model, x, y, **options) for model in (net, lambda x: (reseed(7), net(x))[1])
    )
    assert all(torch.equal(plain[name].adversarial, reseeding[name].adversarial) for name in plain)


class Counting(nn.Module):
    """Gives up on an image that it has seen `patience` times."""

    def __init__(self, net, patience):
        super().__init__()
        self.net, self.patience, self.history = net, patience, SimpleNamespace(seen=Counter())

    def forward(self, x):
        keys = x.flatten(1).sum(1).tolist()
        self.history.seen.update(keys)
        answered = torch.tensor([self.history.seen[key] <= self.patience for key in keys])
        return self.net(x) * answered[:, None]


class Drifting(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.register_buffer("mean", torch.zeros(()))

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(), 0.01)
        return self.net(x - self.mean)


@pytest.mark.parametrize(
    "form",
    [
        lambda net: Counting(net, 1),
        lambda net: Counting(net, 50),
        lambda net: Counting(net, 1).forward,
        Drifting,
    ],
)
def test_a_model_that_keeps_state_is_refused_every_time(case, form):
    net, x, y = case
    model = form(net)
    for _ in range(2):
        with pytest.raises(ValueError, match="keeps state"):
            evaluate(model, x, y, attacks="clean")


def test_a_model_that_only_counts_its_queries_is_evaluated(case):
    net, x, y = case
    assert outcomes(Counting(net, 10**9), x, y, attacks="pgd") == outcomes(net, x, y, attacks="pgd")


def test_a_model_that_an_attack_has_changed_gives_no_result(case):
    net, x, y = case
    with pytest.raises(ValueError, match="before the attacks"):
        evaluate(net, x, y, attacks=[lambda _, x, y, eps: (net[3].weight.neg_(), x)[1]])


def test_masked_classes_are_as_if_the_model_had_none(case):
    net, x, y = case
    attacks = ["clean", "pgd", "square", "onepixel", "deepfool", "eot_apgd"]
    masked = nn.Sequential(net, Then(lambda z: F.pad(z, (0, 3), value=-torch.inf)))
    assert outcomes(masked, x, y, attacks=attacks) == outcomes(net, x, y, attacks=attacks)
    with pytest.raises(ValueError, match="non-finite"):
        evaluate(lambda x: net(x) - torch.inf, x, y, attacks="clean")


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, partial(torch.autocast, "cpu"), float64_by_default],
)
def test_the_callers_torch_mode_changes_nothing(case, mode):
    net, x, y = case
    expected = outcomes(net, x, y, attacks=["pgd", "square"])
    with mode():
        made_inside = copy.deepcopy(net), x.clone(), y.clone()
        assert outcomes(*made_inside, attacks=["pgd", "square"]) == expected


def test_a_model_on_another_kind_of_device_is_refused(case):
    net, x, y = case
    with pytest.raises(ValueError, match="'meta' is not supported"):
        evaluate(net.to("meta"), x, y)
