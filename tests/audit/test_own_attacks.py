"""Attacks, models and data in the forms that a researcher brings them."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchattacks
from helpers import tiny
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import reit_audit
import reit_core
from reit_audit import Attack, Result, accuracy_curve, paired_difference

EPS = 0.01
evaluate = partial(reit_audit.evaluate, eps=EPS, sanity=False, progress=False)
FEEBLE = {
    "eot_apgd": {"steps": 1},
    "mean_field": {"steps": 1, "n_queries": 1},
    "query_adaptive": {"n_queries": 1},
}


@pytest.fixture
def case():
    """A linear model of two classes, images, its own labels, and its true worst images."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)).requires_grad_(False)
    model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    x = 0.2 + 0.6 * torch.rand(70, 3, 4, 4)
    y = model(x).argmax(1)
    towards = (model[1].weight[1 - y] - model[1].weight[y]).view_as(x)
    worst = x + EPS * towards.sign()
    survive = (model(worst).argmax(1) == y).tolist()
    assert 10 < sum(survive) < 65
    return SimpleNamespace(model=model, x=x, y=y, towards=towards, worst=worst, survive=survive)


def one_step(model, images, labels, eps, share=1.0):
    F.cross_entropy(model(images.requires_grad_()), labels).backward()
    return images + share * eps * images.grad.sign()


def test_an_attack_object_may_know_the_normalisation():
    network, x = nn.Sequential(nn.Flatten(), nn.Linear(48, 4)), torch.rand(20, 3, 4, 4)
    attack = torchattacks.FGSM(network, eps=0.03)
    attack.set_normalization_used([0.5] * 3, [0.25] * 3)
    y = network(4 * x - 2).argmax(1)
    options = {"attacks": [attack], "eps": 0.03, "keep_images": True}
    found = evaluate(lambda images: network(4 * images - 2), x, y, **options)["FGSM"].adversarial
    assert torch.allclose(4 * found - 2, attack(4 * x - 2, y), atol=1e-5)
    with pytest.raises(ValueError, match="takes normalised images"):
        evaluate(network, x, y, **options)


def test_every_kind_of_attack_is_scored_alike(case):
    built = torchattacks.FGSM(case.model, EPS)
    attacks = [one_step, built, case.worst, {"saved": case.worst.numpy(), "half": one_step}]
    settings = {"half": {"share": 0.5}}
    results = evaluate(
        case.model, case.x, case.y, attacks=attacks, settings=settings, batch_size=32
    )
    half = results.pop("half")
    assert list(results) == ["one_step", "FGSM", "images", "saved"]
    assert all(result.correct == case.survive for result in results.values())
    assert paired_difference(half, results["saved"]).value > 0
    assert [result.spent["gradients"] for result in results.values()] == [1, 1, 0, 0]
    assert built.model is case.model


def test_own_attacks_join_the_worst_cases_that_they_may(case):
    def peek(model, images, labels, eps):
        assert not model(images.requires_grad_()).requires_grad
        return images

    attacks = [
        "adaptive",
        "query_adaptive",
        {"made elsewhere": case.worst},
        Attack("peek", search=peek, sees="logits"),
        Attack("grey", images=torch.full_like(case.x, 0.5), bounded=False),
    ]
    hidden = nn.Sequential(nn.Hardtanh(0, 1), case.model)
    hidden.register_forward_pre_hook(lambda _, x: x[0].detach())
    settings = FEEBLE | {"estimated_gradient": {"n_queries": 1}}
    results = evaluate(hidden, case.x, case.y, attacks=attacks, settings=settings)
    assert results["adaptive"].correct == case.survive
    assert results["query_adaptive"].accuracy > results["adaptive"].accuracy + 0.05
    assert {"made elsewhere", "peek"} < set(results["adaptive"].settings)
    assert "peek" in results["query_adaptive"].settings
    assert "grey" not in results["adaptive"].settings


def test_a_black_box_attack_joins_query_adaptive_without_the_white_box_one(case, tmp_path):
    def knowing(model, images, labels, eps, choose):
        return choose(case.worst)

    attacks = ["query_adaptive", Attack("knowing", search=knowing, sees="logits")]
    settings = {"query_adaptive": {"n_queries": 1}, "knowing": {"choose": torch.clone}}
    results = evaluate(case.model, case.x, case.y, attacks=attacks, settings=settings, out=tmp_path)
    assert results["query_adaptive"].correct == case.survive


def test_a_function_may_have_the_name_of_an_attack_that_is_not_in_use(case):
    def pgd(model, images, labels, eps):
        return images

    assert evaluate(case.model, case.x, case.y, attacks=pgd)["pgd"].accuracy == 1
    with pytest.raises(ValueError, match="Two attacks are called 'pgd'"):
        evaluate(case.model, case.x, case.y, attacks=["pgd", pgd])


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda c: partial(one_step, share=1.01), "one_step breaks the bound"),
        (lambda c: torchattacks.FGSM(c.model, 2 * EPS), "FGSM breaks the bound"),
        (lambda c: c.worst.flip(0), "breaks the bound: it moves image 0"),
        (lambda c: c.worst[:5], "shape of the clean ones"),
        (lambda c: (255 * c.worst).byte(), "Divide bytes by 255"),
        (lambda c: lambda model, x, y, eps: x * torch.nan, r"must lie in \[0, 1\]"),
        (lambda c: lambda model, x, y, eps: (x, y), "must return images"),
        (lambda c: lambda x, y: x, r"must take \(model, images, labels, eps\)"),
        (lambda c: torchattacks.PGD, "Cannot use"),
    ],
)
def test_a_faulty_attack_is_an_error(case, attack, message):
    with pytest.raises(ValueError, match=message):
        evaluate(case.model, case.x, case.y, attacks=[attack(case)])


@pytest.mark.parametrize("attack", ["fgsm", "mifgsm", "pgd20", "eot_apgd", "wide_probes"])
def test_under_l2_the_attacks_reach_a_linear_models_worst_case(case, attack):
    worst = case.x + 0.06 * F.normalize(case.towards.flatten(1)).view_as(case.x)
    settings = {"eot_apgd": {"steps": 10}, "wide_probes": {"n_queries": 300}}
    options = {"attacks": [attack], "eps": 0.06, "norm": "l2", "settings": settings}
    result = evaluate(case.model, case.x, case.y, **options)[attack]
    exact = (case.model(worst).argmax(1) == case.y).float().mean().item()
    assert exact - 1e-6 <= result.accuracy <= exact + 1.5 / 70 < 0.95
    assert result.norm == "L2"


def test_the_bound_follows_the_norm(case):
    run = partial(evaluate, case.model, case.x, case.y, attacks=[case.worst])
    assert run(norm=2, eps=1.5)["images"].correct == case.survive
    for options, message in [
        ({"norm": "L2"}, "breaks the bound"),
        ({"norm": "L1"}, "Linf"),
        ({"norm": "L2", "eps": 128}, "128/255"),
        ({"eps": [0.1, 0.2]}, "accuracy_curve"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(**options)


def test_a_curve_has_the_exact_accuracy_at_each_eps(case):
    batches = iter([(case.x, case.y)])  # can be read only once
    frame = accuracy_curve(case.model, batches, eps=["2/100", 0, EPS], attacks=["fgsm"])
    reach = case.towards.abs().sum((1, 2, 3))
    lead = case.model(case.x).diff().abs()[:, 0]
    assert frame.eps.tolist() == [0, EPS, 0.02]
    exact = [100 * (lead > eps * reach).float().mean().item() for eps in frame.eps]
    assert frame.accuracy.tolist() == pytest.approx(exact)
    assert (frame.accuracy_low < frame.accuracy).all()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: lambda x: net(x),
        lambda net: net.forward,
        lambda net: partial(lambda holder, x: holder.net(x), SimpleNamespace(net=net)),
        lambda net: lambda x: SimpleNamespace(logits=net(x)),
        lambda net: lambda x: (net(x), x),
        lambda net: lambda x: {"logits": net(x), "features": x.flatten(1)},
        lambda net: lambda x: net(x.mul_(2).div(2)),
    ],
)
def test_models_of_every_form_give_one_result(case, wrap):
    net = nn.Sequential(nn.Dropout(), case.model).train()  # only eval mode makes it fixed
    before = case.x.clone()
    results = evaluate(wrap(net), case.x, case.y, attacks=["clean", "pgd"])
    assert (results["clean"].accuracy, results["clean"].draws) == (1, 1)
    assert results["pgd"].correct == case.survive
    assert not results["pgd"].warnings
    assert net.training
    assert torch.equal(case.x, before)


def test_a_model_in_numpy_is_audited_without_a_gradient(case):
    weight, bias = (p.numpy() for p in case.model.parameters())

    def predict(x):
        return x.flatten(1).numpy() @ weight.T + bias

    settings = {"averaged_square": {"n_queries": 1}, "estimated_gradient": {"n_queries": 300}}
    result = evaluate(predict, case.x, case.y, attacks=["adaptive"], settings=settings)["adaptive"]
    assert (result.gradient, result.correct) == ("absent", case.survive)


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.pairs = list(zip(x, y, strict=True))

    def __iter__(self):
        return iter(self.pairs)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x.numpy(), F.one_hot(y).float().numpy()),
        lambda x, y: (list(x), y[:, None]),
        lambda x, y: (TensorDataset(x, F.one_hot(y), y),),
        lambda x, y: ([(a, F.one_hot(b, 2).tolist()) for a, b in zip(x, y, strict=True)],),
        lambda x, y: ([{"pixel_values": a, "label": int(b)} for a, b in zip(x, y, strict=True)],),
        lambda x, y: (DataLoader(TensorDataset(x, y), 16, shuffle=True, drop_last=True),),
        lambda x, y: (DataLoader(Stream(x, y), 16),),
        lambda x, y: (Stream(x, y),),
    ],
)
def test_data_of_every_form_gives_one_result(case, form):
    run = partial(evaluate, case.model, attacks=["fgsm"], batch_size=50)
    assert run(*form(case.x, case.y)) == run(case.x, case.y)


def test_results_pair_only_on_the_same_images_throughout(case):
    def clean(x, y):
        return evaluate(case.model, x, y, attacks=["clean"])["clean"]

    other_image, other_label = case.x.clone(), case.y.clone()
    other_image[-1, 0, 0, 0] += 0.01
    other_label[-1] = 1 - other_label[-1]
    whole = clean(case.x, case.y)
    for other in (clean(other_image, case.y), clean(case.x, other_label)):
        with pytest.raises(ValueError, match="same images"):
            paired_difference(whole, other)
        assert paired_difference(whole.head(69), other.head(69)).value == 0
    released = {key: value for key, value in whole.to_dict().items() if key != "marks"}
    assert paired_difference(Result(**released), whole).value == 0


class Rounding(nn.Module):
    def __init__(self, net, passes_gradient):
        super().__init__()
        self.net, self.passes_gradient = net, passes_gradient

    def forward(self, x):
        rounded = (x * 1000).round() / 1000
        return self.net(x + (rounded - x).detach() if self.passes_gradient else rounded)


def test_a_stored_chunk_is_never_stale(case, tmp_path):
    hidden, plain = Rounding(case.model, False), Rounding(case.model, True)
    later_image = case.x.clone()
    later_image[-1] = 0.5
    calls = [
        {"model": hidden},
        {"model": plain},
        {"model": hidden, "stand_in": case.model},
        {"model": plain, "images": later_image},
        {"model": plain, "norm": "L2"},
        {"model": plain, "attacks": {"fgsm": one_step}},
        {"model": plain, "attacks": {"fgsm": partial(one_step, share=0.1)}},
        {"model": plain, "attacks": {"fgsm": case.worst}},
        {"model": plain, "attacks": {"fgsm": case.x}},
    ]
    for call in calls:
        call = {"images": case.x, "labels": case.y, "attacks": ["fgsm"]} | call
        assert evaluate(**call, out=tmp_path) == evaluate(**call)
    evaluate(**call, out=tmp_path)
    assert len(list(tmp_path.rglob("*.safetensors"))) == len(calls)


def test_draws_share_a_call_only_where_each_row_has_its_own():
    class OneCoin(nn.Module):
        def forward(self, x):
            return torch.rand(1, 2).expand(len(x), 2)

    x, y, sizes = torch.rand(5, 3, 16, 16).double(), torch.zeros(5).long(), []
    model = reit_core.entangle(tiny())
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    evaluate(model, x, y, attacks=["clean"], draws=20, batch_size=64)
    assert [size for size in sizes if size > 8] == [60, 40]
    coin = evaluate(OneCoin(), x, y, attacks=["clean"], draws=40)["clean"]
    assert 0.2 < coin.accuracy < 0.8
