"""Defences that hide their gradient, and whose worst cases are known."""

import pytest
import torch
from torch import nn
from zoo import BALLS, ZOO, Defence

from reit_audit import evaluate
from reit_audit.evaluation import EvaluationWarning

FINDINGS = {
    "noise alone": "sound",
    "rounding": "zero",
    "JPEG": "absent",
    "saturation": "zero",
    "NaN gradient": "not finite",
    "reversed gradient": "misleading",
    "one channel detached": "misleading",
    "ensemble": "sound",
}
SHORT = {
    "eot_apgd": {"steps": 20, "draws": 8},
    "averaged_square": {"n_queries": 10},
    "estimated_gradient": {"n_queries": 2200},
    "transfer": {"steps": 5},
    "by_member": {"steps": 20, "n_queries": 10},
}


def attacked(model, attacks, norm="Linf", count=60, **options):
    """The results, and the true worst case."""
    (x, y), ball = model.sample(count), BALLS[norm]
    options = {"settings": SHORT, "draws": 100, "sanity": False, "progress": False} | options
    results = evaluate(model, x, y, attacks=attacks, eps=ball.eps, norm=norm, **options)
    return results, model.worst_case(x, y, ball)


@pytest.mark.parametrize(
    ("name", "norm"), [*((name, "Linf") for name in ZOO), ("rounding", "L2"), ("ensemble", "L2")]
)
def test_adaptive_comes_within_three_points_and_names_the_fault(name, norm):
    results, truth = attacked(ZOO[name](), ["clean", "adaptive"], norm)
    adaptive, sound = results["adaptive"], FINDINGS[name] == "sound"
    assert results["clean"].accuracy > truth + 0.25
    assert adaptive.accuracy == pytest.approx(truth, abs=0.03)
    assert adaptive.gradient == FINDINGS[name]
    assert ("estimated_gradient" in adaptive.settings) == (not sound)
    assert any("input gradient" in message for message in adaptive.warnings) == (not sound)


@pytest.mark.parametrize(
    "name", [name for name in ZOO if FINDINGS[name] not in ("sound", "absent")]
)
def test_a_plain_gradient_attack_warns(name):
    with pytest.warns(EvaluationWarning, match="input gradient"):
        attacked(ZOO[name](), ["mifgsm"], count=16, draws=2)


@pytest.mark.parametrize("name", ["JPEG", "reversed gradient"])
def test_a_stand_in_gives_the_backward_pass(name):
    model = ZOO[name]()
    results, truth = attacked(model, ["pgd"], stand_in=model.undefended)
    assert results["pgd"].accuracy == pytest.approx(truth, abs=0.03)


class OneCoinForTheBatch(ZOO["ensemble"]):
    def forward(self, x):
        scores = (x - 0.5).flatten(1) @ self.members().flatten(1).T
        score = scores[:, torch.randint(2, ())]
        return torch.stack([-5 * score, 5 * score], 1)


@pytest.mark.parametrize("kind", [ZOO["ensemble"], OneCoinForTheBatch])
def test_the_attack_on_each_member_reaches_an_ensembles_worst_case(kind):
    model = kind()
    results, truth = attacked(model, ["by_member"], draws=1, keep_images=True)
    pushed = (results["by_member"].adversarial - 0.5).flatten(1) @ model.members().flatten(1).T
    right = (pushed > 0) == model.sample(60)[1][:, None]
    assert right.float().mean().item() == pytest.approx(truth, abs=0.01)


@pytest.mark.parametrize(("count", "batch_size"), [(1, 1), (5, 3)])
def test_the_attack_on_each_member_takes_any_batch_size(count, batch_size):
    model = ZOO["ensemble"]().double()
    x, y = ZOO["ensemble"]().sample(count)
    options = {"settings": SHORT, "batch_size": batch_size, "keep_images": True, "eps": 0.3}
    found = evaluate(model, x, y, attacks="by_member", **options)["by_member"]
    assert found.accuracy == 0


def test_only_an_ensemble_is_attacked_member_by_member():
    for name in ("ensemble", "noise alone"):
        results, _ = attacked(ZOO[name](), ["adaptive"], count=4, draws=2)
        turns = [turn["attack"] for turn in results["adaptive"].turns]
        assert ("by_member" in turns) == (name == "ensemble")
    with pytest.raises(ValueError, match="picks one of two to eight"):
        attacked(ZOO["noise alone"](), ["by_member"], count=4)


def test_surrogates_join_the_worst_case():
    model = ZOO["JPEG"]()
    settings = SHORT | {"estimated_gradient": {"n_queries": 1}}
    results, truth = attacked(model, ["adaptive"], surrogates=[model.undefended], settings=settings)
    assert results["adaptive"].turns[0]["attack"] == "transfer"
    assert results["adaptive"].accuracy == pytest.approx(truth, abs=0.03)


def test_queries_alone_reach_the_worst_case_where_square_does_not():
    settings = {"query_adaptive": {"n_queries": 1100}, "averaged_square": {"draws": 20}}
    attacks = ["query_adaptive", "averaged_square"]
    results, truth = attacked(ZOO["rounding"](), attacks, count=40, settings=settings)
    assert results["query_adaptive"].accuracy == pytest.approx(truth, abs=0.04)
    assert results["averaged_square"].accuracy > truth + 0.2


def test_noise_that_no_seed_reaches_is_not_taken_for_a_bad_gradient():
    class Unseeded(Defence):
        hidden = (torch.Generator().manual_seed(0),)  # a tuple keeps it out of reach

        def forward(self, x):
            return self.undefended(x + 0.003 * torch.randn(x.shape, generator=self.hidden[0]))

    results, _ = attacked(Unseeded(), ["fgsm"], count=8, draws=2)
    assert results["fgsm"].gradient == "sound"


@pytest.mark.parametrize(
    ("ending", "attack", "message"),
    [
        (lambda z: z.softmax(1), "pgd", "they are probabilities"),
        (lambda z: 1e4 * z, "pgd", "saturate"),
        (lambda z: z - 50, "cw", "top logits are negative"),
    ],
)
def test_outputs_that_defeat_a_stock_loss_are_named_and_do_not_stop_adaptive(
    ending, attack, message
):
    defence, ball = Defence(), BALLS["Linf"]
    x, y = defence.sample(40)
    right_after_the_best_step = (
        defence.undefended(x).abs()[:, 0] / 5 > ball.eps * defence.weight.abs().sum()
    )
    settings = SHORT | {"cw": {"steps": 2, "c": 1}, "mean_field": {"steps": 5, "n_queries": 2}}
    results = evaluate(
        lambda images: ending(defence.undefended(images)),
        x,
        y,
        attacks=[attack, "adaptive"],
        eps=ball.eps,
        settings=settings,
        sanity=False,
    )
    assert message in results[attack].warnings[0]
    assert results["adaptive"].correct == right_after_the_best_step.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attacks": ["pgd"]}, "pgd needs input gradients"),
        ({"attacks": ["transfer"]}, "give `surrogates`"),
        ({"stand_in": nn.Flatten()}, "stands in for the whole model"),
        ({"stand_in": ZOO["JPEG"]()}, "stand-in must give input gradients"),
        ({"surrogates": nn.Flatten()}, "2 classes, and its baseline or surrogate"),
        ({"surrogates": [ZOO["JPEG"]()]}, "surrogate must give input gradients"),
    ],
)
def test_refusals_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        attacked(ZOO["JPEG"](), **{"attacks": ["adaptive"], "count": 4} | options)
