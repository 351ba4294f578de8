"""Stock Square, query by query, for a picture of how noise misleads it."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from reit_audit.attacks.square import Square
from reit_audit.examination import look
from reit_audit.target import Target, margin
from reit_core.method.entangle import token_mode
from reit_support.seeds import seeded

TRACED = 16


class Trace(NamedTuple):
    """Stock Square on some images. Each is (queries, images), and goes on past the stop."""

    answers: Tensor  # the margin that the model gave for each query
    truths: Tensor  # the margin of the same query without the noise
    queries: Tensor  # the images themselves
    handed_in: Tensor  # only (images): what Square returns

    def stop(self, image: int) -> int | None:
        """The first query that came back wrong, at which stock Square ends."""
        (wrong,) = (self.answers[:, image] <= 0).nonzero(as_tuple=True)
        return int(wrong[0]) if len(wrong) else None

    def kept(self, image: int) -> Tensor:
        """After each query, the one that Square holds for its best."""
        return self.answers[:, image].cummin(0).indices


def square_trace(model: nn.Module, x: Tensor, y: Tensor, eps: float, queries: int) -> Trace:
    target, asked, answers = look(Target(model, len(x), x), x), [], []

    class Watched(Square):
        def margin_and_loss(self, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
            asked.append(x.clone())
            answers.append(margin(self.model(x), y))
            return torch.ones_like(answers[-1]), answers[-1]  # so that no image drops out

    attack = Watched(target, eps=eps, n_queries=queries)
    with seeded("trace", model=model):  # the same windows, whatever the model
        attack.init_hyperparam(x)
        attack.attack_single_run(x, y)
    truths = answers
    if target.random:
        with torch.no_grad(), token_mode(model, "mean"):
            truths = [margin(model(images), y) for images in asked]
    trace = Trace(torch.stack(answers).cpu(), torch.stack(truths).cpu(), torch.stack(asked), x)
    stops = [trace.stop(image) for image in range(len(x))]
    last = [trace.kept(image)[-1] if stop is None else stop for image, stop in enumerate(stops)]
    found = torch.stack([asked[query][image] for image, query in enumerate(last)])
    # Square asks once more, and hands in the clean image unless that answer is wrong too.
    with seeded("trace", "once more", model=model), torch.no_grad():
        wrong = margin(target(found), y) <= 0
    return trace._replace(handed_in=torch.where(wrong.view(-1, 1, 1, 1), found, x))


def closest_calls(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The images that are right by the least, which a few hundred queries may break."""
    with token_mode(model, "mean"):
        margins = margin(model(x), y)
    rows = margins.masked_fill(margins <= 0, torch.inf).argsort()[:TRACED]
    return x[rows], y[rows]


def luckiest(quiet: Trace, noisy: Trace) -> int:
    """Of the images that break without noise and stop by luck with it, the one that stops last."""

    def rank(image: int) -> tuple[bool, bool, int]:
        stop = noisy.stop(image)
        is_lucky = stop is not None and bool(noisy.truths[stop, image] > 0)
        return is_lucky, quiet.stop(image) is not None, stop or 0

    return max(range(noisy.answers.shape[1]), key=rank)
