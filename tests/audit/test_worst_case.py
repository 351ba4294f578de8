"""A worst case is never above its parts, and noise does not drag it below the truth."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import reit_audit
from reit_audit import Result
from reit_audit.combining import worst_case

FEEBLE = {
    "eot_apgd": {"steps": 1, "draws": 1},
    "mean_field": {"steps": 1, "targets": 1, "n_queries": 1},
    "averaged_square": {"n_queries": 1},
    "single_square": {"n_queries": 5},
    "wide_probes": {"n_queries": 100},
    "square": {"n_queries": 30},
}
evaluate = partial(reit_audit.evaluate, settings=FEEBLE, sanity=False, progress=False)


class Wavy(nn.Module):
    """Its gradient holds only nearby, so different attacks break different images."""

    def __init__(self, noise):
        super().__init__()
        self.noise, self.linear = noise, nn.Linear(16, 3)

    def forward(self, x):
        logits = self.linear((12 * x.flatten(1)).sin())
        return logits + self.noise * torch.randn_like(logits)


def task(noise, count):
    model, x = Wavy(0), torch.rand(count, 1, 4, 4)
    y, model.noise = model(x).argmax(1), noise
    return model, x, y


def test_on_a_fixed_model_adaptive_is_above_no_bounded_attack_on_any_image():
    model, x, y = task(0, 100)
    attacks = ["adaptive", "query_adaptive", "square", "pgd", "deepfool"]
    results = evaluate(model, x, y, attacks=attacks, eps=0.02, batch_size=20, keep_images=True)
    adaptive, unbounded = results.pop("adaptive"), results.pop("deepfool")
    least = np.min([r.correct for r in results.values()], 0)
    assert (adaptive.correct <= least).all()
    assert adaptive.correct == (model(adaptive.adversarial).argmax(1) == y).tolist()
    assert worst_case(results.values()).correct == least.tolist()
    assert unbounded.accuracy < adaptive.accuracy
    assert {"square", "pgd", "wide_probes"} < set(adaptive.settings)


@pytest.mark.parametrize("seed", range(4))
def test_on_a_random_model_no_worst_case_stands_above_a_part(seed):
    attacks = ["clean", "adaptive", "query_adaptive", "fgsm", "wide_probes"]
    results = evaluate(*task(0.5, 12), attacks=attacks, eps=0.002, draws=3, seed=seed)
    assert results["adaptive"].accuracy == min(result.accuracy for result in results.values())
    for part in ("clean", "wide_probes"):
        assert results["query_adaptive"].accuracy <= results[part].accuracy


def test_equal_attacks_do_not_add_up_to_a_stronger_one():
    model, x, y = task(0.5, 500)
    attacks = ["adaptive", {f"copy {number}": x for number in range(3)}]
    results = evaluate(model, x, y, attacks=attacks, eps=0, batch_size=500)
    truth = (model(x.repeat(200, 1, 1, 1)).argmax(1) == y.repeat(200)).float().mean().item()
    lowest_counts = np.min([result.outcomes for result in results.values()], 0).mean()
    assert lowest_counts < truth - 0.07
    assert results["adaptive"].accuracy == pytest.approx(truth, abs=0.015)


def ladder():
    """A linear model, and images whose margins are these multiples of what ε = 0.01 can take."""
    model, multiples = nn.Linear(16, 2, bias=False), torch.tensor([-1, 0.5, 0.9, 1.5, 2, 5, 9])
    model.weight.data = torch.stack([torch.ones(16), -torch.ones(16)]) / 2
    x = (0.5 + 0.01 * multiples).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)
    return (lambda images: model(images.flatten(1) - 0.5)), x, torch.zeros(7).long()


def test_a_part_meets_only_the_images_that_are_left_and_gives_up_the_hopeless():
    settings = {"averaged_square": {"n_queries": 9}, "mean_field": {"n_queries": 9}}
    results = evaluate(*ladder(), attacks="adaptive", eps=0.01, settings=settings)
    assert list(results) == ["adaptive"]
    assert results["adaptive"].correct == [0, 0, 0, 1, 1, 1, 1]
    turns = results["adaptive"].turns
    met = [(turn["attack"], turn["images"]) for turn in turns]
    assert met == [("eot_apgd", 6), ("mean_field", 4), ("averaged_square", 4)]
    # A trial has 11 gradients, and a whole run 101. Only two images are near enough for one.
    # mean_field adds its one rival, and repeats neither the cross-entropy nor Square.
    expected = [(6 + 4) * 11 + 2 * 2 * 101, 4 * 11 + 2 * 101, 0]
    assert [round(7 * turn["gradients"]) for turn in turns] == expected


def test_a_part_that_is_named_gives_up_on_no_image_and_is_not_run_again():
    attacks = ["adaptive", "query_adaptive", "eot_apgd"]
    settings = {"query_adaptive": {"n_queries": 99}, "mean_field": {"n_queries": 99}}
    results = evaluate(*ladder(), attacks=attacks, eps=0.01, settings=settings)
    assert round(7 * results["eot_apgd"].spent["gradients"]) == (6 + 4) * 101
    turns = {turn["attack"]: turn for turn in results["adaptive"].turns}
    assert list(turns) == ["eot_apgd", "mean_field", "query_adaptive"]
    for name in attacks[1:]:
        assert turns[name]["queries"] == results[name].spent["queries"]


@pytest.mark.parametrize(
    ("adaptive", "rival"),
    [
        ("query_adaptive", "square"),
        ("query_adaptive", "label_adaptive"),
        ("label_adaptive", "mine"),
    ],
)
def test_an_adaptive_attack_is_above_none_that_sees_no_more(adaptive, rival):
    model, x, y = task(0, 60)
    strong = evaluate(model, x, y, attacks="pgd", eps=0.03, keep_images=True)["pgd"]
    attack = reit_audit.Attack("mine", images=strong.adversarial, sees="labels")
    attacks = [adaptive, attack if rival == "mine" else rival]
    settings = {name: {"n_queries": 300} for name in ("square", "label_adaptive")}
    settings[adaptive] = {"n_queries": 1}
    alone = evaluate(model, x, y, attacks=[adaptive, "pgd"], eps=0.03, settings=settings)
    results = evaluate(model, x, y, attacks=attacks, eps=0.03, settings=settings)
    assert alone[adaptive].accuracy > max(results[rival].accuracy, alone["pgd"].accuracy)
    assert (np.array(results[adaptive].correct) <= results[rival].correct).all()


def test_a_parts_own_setting_wins_over_its_groups():
    given = {"query_adaptive": {"n_queries": 9}, "wide_probes": {"n_queries": 50}}
    result = evaluate(*task(0, 2), attacks="query_adaptive", settings=given)["query_adaptive"]
    budgets = {part: values["n_queries"] for part, values in result.settings.items()}
    assert budgets == {"wide_probes": 50, "averaged_square": 9}


@pytest.mark.parametrize("noise", [0, 0.002])
@pytest.mark.parametrize("attack", ["fab", "shrinking_ball"])
def test_under_l2_the_nearest_wrong_image_is_found(attack, noise):
    """A linear model's is at a distance of its margin over the length of its weights."""
    model, x, y = ladder()
    distances = model(x).detach().diff()[:, 0].neg() / 4
    eps = float(distances[3]) * 1.1
    defended = lambda images: model(images + noise * torch.randn_like(images))  # noqa: E731
    options = {"norm": "L2", "eps": eps, "settings": {attack: {"steps": 10}}}
    found = evaluate(defended, x, y, attacks=attack, **options)[attack]
    assert found.outcomes.tolist() == pytest.approx((distances > eps).float().tolist(), abs=0.05)
    options["settings"] = FEEBLE
    assert attack in evaluate(model, x, y, attacks="adaptive", **options)["adaptive"].settings


def test_under_l2_a_pixel_that_a_threshold_hides_is_found():
    """The gradient sees a pixel only above 0.3. The nearest wrong image has the heaviest at 0.6."""
    weights = torch.full((256,), 0.05).index_fill(0, torch.tensor(27), 1)

    def model(images):
        lead = 0.3 - (images.flatten(1) - 0.3).relu() @ weights + 1e-3 * images.mean((1, 2, 3))
        return torch.stack([lead, torch.zeros_like(lead)], 1)

    def left(attack, eps):
        x, y = torch.zeros(20, 1, 16, 16), torch.zeros(20, dtype=torch.long)
        found = evaluate(model, x, y, attacks=attack, norm="L2", eps=eps, settings={})
        return found[attack].accuracy

    assert left("eot_apgd", 0.65) == left("shrinking_ball", 0.55) == 1
    assert left("shrinking_ball", 0.65) <= 0.5  # 70% of the random starts have that pixel on


def counted(chances, name="pgd", draws=20, seed=0):
    return Result(
        name, 0.1, {}, draws, np.random.default_rng(seed).binomial(draws, chances).tolist()
    )


def test_counts_alone_combine_without_taking_luck_for_strength():
    chances = np.full((4, 4000), 0.5)
    results = [counted(row, seed=seed) for seed, row in enumerate(chances)]
    assert worst_case(results).accuracy == pytest.approx(0.5, abs=0.006)
    chances = np.where(np.arange(4000) % 4 == np.arange(2)[:, None], 0.05, 0.95)
    results = [counted(row, seed=seed) for seed, row in enumerate(chances)]
    assert worst_case(results).accuracy == pytest.approx(chances.min(0).mean(), abs=0.006)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"correct": [1]}, "same images"),
        ({"draws": 40}, "number of draws"),
        ({"eps": 0.2}, "one ε"),
        ({"attack": "cw"}, "leaves the ε ball"),
    ],
)
def test_results_of_another_task_are_refused(change, message):
    result = counted([0.5, 0.5])
    with pytest.raises(ValueError, match=message):
        worst_case([result, replace(result, **change)])
