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

pytestmark = pytest.mark.filterwarnings("ignore::reit_audit.evaluation.EvaluationWarning")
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


def test_on_a_fixed_model_adaptive_is_the_least_of_all_bounded_attacks_for_each_image():
    model, x, y = task(0, 100)
    attacks = ["adaptive", "query_adaptive", "square", "pgd", "deepfool"]
    results = evaluate(model, x, y, attacks=attacks, eps=0.02, batch_size=20, keep_images=True)
    adaptive, unbounded = results.pop("adaptive"), results.pop("deepfool")
    assert adaptive.correct == np.min([r.correct for r in results.values()], 0).tolist()
    assert adaptive.correct == (model(adaptive.adversarial).argmax(1) == y).tolist()
    assert adaptive.correct == worst_case(results.values()).correct
    assert unbounded.accuracy < adaptive.accuracy
    assert {"square", "pgd", "wide_probes"} < set(adaptive.settings)
    alone = evaluate(model, x, y, attacks="square", eps=0.02, batch_size=20)["square"]
    assert (alone.correct, alone.distance) == (
        results["square"].correct,
        results["square"].distance,
    )


@pytest.mark.parametrize("seed", range(4))
def test_on_a_random_model_no_worst_case_stands_above_a_part(seed):
    attacks = ["clean", "adaptive", "query_adaptive", "fgsm"]
    results = evaluate(*task(0.5, 12), attacks=attacks, eps=0.002, draws=3, seed=seed)
    assert results["adaptive"].accuracy == min(result.accuracy for result in results.values())
    for part in ("clean", *results["query_adaptive"].settings):
        assert results["query_adaptive"].accuracy <= results[part].accuracy


def test_equal_attacks_do_not_add_up_to_a_stronger_one():
    model, x, y = task(0.5, 500)
    attacks = ["adaptive", {f"copy {number}": x for number in range(3)}]
    results = evaluate(model, x, y, attacks=attacks, eps=0, batch_size=500)
    truth = (model(x.repeat(200, 1, 1, 1)).argmax(1) == y.repeat(200)).float().mean().item()
    lowest_counts = np.min([result.outcomes for result in results.values()], 0).mean()
    assert lowest_counts < truth - 0.1
    assert results["adaptive"].accuracy == pytest.approx(truth, abs=0.015)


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
