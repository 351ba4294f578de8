"""The faster Square and OnePixel, held to torchattacks' own."""

import numpy as np
import pytest
import torch
import torchattacks
from helpers import pictures, tiny
from scipy import stats
from torch import nn

from reit_audit.attacks.onepixel import OnePixel
from reit_audit.attacks.square import Square
from reit_core import entangle, seed_tokens


class Linear(nn.Module):
    """Each image's logits are the same to the bit in any batch. The noise has its own generator."""

    def __init__(self, shape=(3, 10, 10), noise=0.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, *shape), requires_grad=False)
        self.noise, self.generator, self.sizes = noise, torch.Generator().manual_seed(0), []

    def forward(self, x):
        self.sizes.append(len(x))
        logits = ((x[:, None].double() - 0.5) * self.weight).sum((2, 3, 4)).float()
        return logits + self.noise * torch.randn(logits.shape, generator=self.generator)


def labelled(model, count):
    x = torch.rand(count, *model.weight.shape[1:])
    return x, ((x[:, None] - 0.5) * model.weight).sum((2, 3, 4)).argmax(1)


class EagerSquare(Square):
    """Drops an image as soon as it breaks, so that draws made for each image stay in step."""

    shortest_stretch = longest_stretch = 1


@pytest.mark.parametrize(
    ("ours", "options"),
    [
        (Square, {}),
        (Square, {"loss": "ce", "n_restarts": 2}),
        (Square, {"eps": 0.5}),
        (EagerSquare, {"norm": "L2", "eps": 0.4}),
    ],
)
def test_square_is_torchattacks_to_the_bit(ours, options):
    model = Linear()
    (x, y), images = labelled(model, 40), []
    for kind in (ours, torchattacks.Square):
        attack = kind(model, **{"eps": 0.03, "n_queries": 80, "seed": 3} | options)
        images.append(attack(x, y))
    assert torch.equal(*images)
    assert not torch.equal(images[0], x)


@pytest.mark.parametrize(("shape", "same"), [((3, 10, 12), True), ((3, 4, 30), False)])
def test_on_oblong_images_square_differs_only_if_a_window_would_not_fit(shape, same):
    model = Linear(shape)
    x, y = labelled(model, 20)
    kinds = (Square, torchattacks.Square)
    images = [kind(model, eps=0.02, n_queries=30, seed=3)(x, y) for kind in kinds]
    assert torch.equal(*images) == same


def test_square_is_torchattacks_to_the_bit_on_the_same_tokens():
    model, x = entangle(tiny(depth=1).float()), pictures(12).float()
    y = model(x).argmax(1)
    images = []
    for kind in (EagerSquare, torchattacks.Square):
        seed_tokens(model, 0)
        images.append(kind(model, eps=0.3, n_queries=30, seed=3)(x, y))
    assert torch.equal(*images)
    assert not torch.equal(images[0], x)


@pytest.mark.parametrize(("norm", "eps"), [("Linf", 0.03), ("L2", 0.5)])
def test_square_stops_at_a_random_models_first_miss_as_torchattacks_does(norm, eps):
    model = Linear(noise=1.5)
    x, y = labelled(model, 1500)
    margins = []
    for kind in (Square, torchattacks.Square):
        attack = kind(model, norm=norm, eps=eps, n_queries=40, p_init=0.3)
        attack.init_hyperparam(x)
        torch.manual_seed(0)
        found = attack.attack_single_run(x, y)[1]
        margins.append(attack.margin_and_loss(found, y)[0])
    assert stats.ks_2samp(*margins).pvalue > 0.01


def test_no_query_changes_an_image_after_its_first_miss():
    seen = []

    class MissesOnce(Square):
        def margin_and_loss(self, x, y):
            seen.append(x.clone())
            lead = torch.full((len(x),), -1.0 if len(seen) == 3 else 1.0)
            return lead, torch.full((len(x),), -float(len(seen)))  # each query is the best yet

    model = Linear()
    _, found = MissesOnce(model, n_queries=50).attack_single_run(*labelled(model, 2))
    assert len(seen) == 1 + Square.shortest_stretch
    assert torch.equal(found, seen[2])
    assert not torch.equal(found, seen[-1])


@pytest.mark.parametrize("shape", [(1, 2, 2), (3, 4, 30), (1, 33, 7)])
@pytest.mark.parametrize(("norm", "order"), [("Linf", torch.inf), ("L2", 2)])
def test_square_keeps_its_bound_on_small_and_oblong_images(shape, norm, order):
    model = Linear(shape)
    x, y = labelled(model, 20)
    _, found = Square(model, norm=norm, eps=0.1, n_queries=30).attack_single_run(x, y)
    distances = (found - x).flatten(1).norm(order, dim=1)
    assert 0.05 < distances.min() <= distances.max() <= 0.1 + 1e-6
    assert 0 <= found.min() <= found.max() <= 1


class SharedDraws(OnePixel):
    """Picks one image's partners with the very draws that torchattacks spends on them."""

    def _partners(self, count, members):
        pairs, genes = [], 5 * self.pixels
        for member in range(members):
            others = [other for other in range(members) if other != member]
            np.random.randint(0, genes)
            np.random.shuffle(others)
            np.random.rand(genes)
            pairs.append(others[:2])
        return np.array(pairs).T[:, None]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("noise", [0.0, 1.0])
@pytest.mark.parametrize("options", [{}, {"pixels": 3, "popsize": 34}, {"popsize": 2}])
def test_onepixel_is_torchattacks_to_the_bit_on_one_image(options, noise):
    model, lengths = Linear((3, 6, 9), noise), set()
    for number, (x, y) in enumerate(zip(*labelled(model, 8), strict=True)):
        outcomes = []
        for kind in (SharedDraws, torchattacks.OnePixel):
            np.random.seed(number)
            model.generator.manual_seed(number)
            model.sizes = []
            attack = kind(model, **options)
            outcomes.append((attack(x[None], y[None]).tolist(), model.sizes))
        assert outcomes[0] == outcomes[1]
        lengths.add(len(model.sizes))
    assert len(lengths) > 1  # some stopped early


def test_onepixel_partners_are_any_two_others():
    np.random.seed(0)
    first, second = OnePixel(Linear())._partners(3000, 5)
    for member in range(5):
        pairs, counts = np.unique([first[:, member], second[:, member]], axis=1, return_counts=True)
        others = set(range(5)) - {member}
        assert set(map(tuple, pairs.T)) == {(a, b) for a in others for b in others if a != b}
        assert stats.chisquare(counts).pvalue > 0.001


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_onepixel_in_step_is_as_strong_as_torchattacks_in_far_fewer_calls(noise):
    model = Linear(noise=noise)
    x, y = labelled(model, 128)
    np.random.seed(0)
    drops, passes, calls = [], [], []
    for kind in (OnePixel, torchattacks.OnePixel):
        model.sizes = []
        found = kind(model)(x, y)
        assert (found != x).any(1).sum((1, 2)).tolist() == [1] * len(x)
        drops.append(((x - found) * (model.weight[y] - model.weight.mean(0))).sum((1, 2, 3)))
        passes.append(sum(model.sizes))
        calls.append(len(model.sizes))
    assert stats.ttest_rel(*drops).pvalue > 0.01
    assert drops[0].mean() > 0.5  # a pixel painted at random gives about 0.1
    assert passes[0] == pytest.approx(passes[1], rel=0.08)
    assert calls[0] <= 125 < calls[1] / 10
