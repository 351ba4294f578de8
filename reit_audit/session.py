"""Run attacks and score them in chunks of images, which ranks share and `out` stores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from reit_audit.attacks.attack import SIGHT
from reit_audit.attacks.plan import Plan, Task, Turn, expected_passes, plans_for, rivals_of
from reit_audit.attacks.turns import Standing
from reit_audit.combining import lowest
from reit_audit.images import Chunk, Images, check_bound, marks
from reit_audit.reit import Pass
from reit_audit.results import MARK, Result
from reit_audit.resuming import Chunks, Tensors
from reit_audit.target import Target
from reit_support import ranks
from reit_support.identity import revisions
from reit_support.progress import StagedBar, progress_bar
from reit_support.seeds import digest, seeded

# Square and the worst cases drop each image that they break. Starting with several batches of
# images keeps the batches full.
FULL_BATCHES = 4
SPENDING = ("queries", "gradients", "selection", "scoring")
STANDING = ("images", "unbroken", "clean_leads")  # what one turn hands to the next


@dataclass(frozen=True)
class Session:
    """One examined model and its images.

    Every seed follows from the attack's name and the chunk, so a single attack's result does not
    depend on which other attacks run, and no result on how many ranks share the work.
    """

    target: Target
    images: Images
    seed: int
    draws: int
    chunks: Chunks
    progress: bool | str
    keep_images: bool
    search_pass: Pass | None = None

    def run(self, task: Task, count: int) -> dict[str, Result]:
        """The results of the task's attacks on the first `count` images."""
        task = task._replace(settings={"clean": {}, **task.settings})
        results: dict[str, Result] = {}
        for plan in plans_for(task, self.target):
            results |= self._run_plan(plan, count)
        for name in sorted(task.names, key=lambda name: SIGHT.index(task.catalog[name].sees)):
            # Points are chosen on a few draws, so by chance a rival may have left less.
            if rivals := ["clean"] * bool(task.catalog[name].parts) + rivals_of(name, task):
                results[name] = lowest([results[each] for each in (name, *rivals)])
        return {name: results[name] for name in task.names}

    def _run_plan(self, plan: Plan, count: int) -> dict[str, Result]:
        names = [*plan.singles, *plan.turns]
        size = max(self._chunk_size(plan, name) for name in names)
        starts = range(0, count, size)[ranks.rank() :: ranks.world_size()]
        mine, whole = {}, self._whole(plan)  # every rank must ask for the folders
        with self._progress(plan, sum(min(size, count - start) for start in starts)) as bar:
            for start in starts:
                block = Chunk(start, *self.images.read(start, min(size, count - start)))
                attack = partial(self._attack_block, plan, block, bar)
                if plan.turns:
                    request = self._request(plan, "block", block, whole)
                    attack = partial(self.chunks.block, request, attack)
                mine[start] = attack()
        done = {start: block for share in ranks.gather(mine) for start, block in share.items()}
        return {
            name: self._result(plan, name, _joined([done[start][name] for start in sorted(done)]))
            for name in names
        }

    def _chunk_size(self, plan: Plan, name: str) -> int:
        drops_images = name == "square" or name in plan.turns
        return self.target.batch_size * (FULL_BATCHES if drops_images else 1)

    def _attack_block(self, plan: Plan, block: Chunk, bar: StagedBar) -> dict[str, Tensors]:
        """Every attack on one block. Only one block's attacked images are in memory at a time."""
        stages = iter(expected_passes(plan, self.target, self.draws))
        done: dict[str, Tensors] = {}
        for name in plan.singles:
            bar.begin(len(block.x) * sum(next(stages)))
            chunks = block.split(self._chunk_size(plan, name))
            done[name] = _joined([self._single(plan, name, chunk) for chunk in chunks])
        for name, turns in plan.turns.items():
            states = [{key: done["clean"][key] for key in ("images", *self._outcomes)}]
            for number in range(len(turns)):
                bar.begin(len(block.x) * sum(next(stages)))
                states.append(self._turn(plan, (name, number), block, states[-1], done))
                states[-2].pop("images")
            done[name] = self._worst_case(turns, states[1:], done)
        if not self.keep_images:
            for tensors in done.values():
                tensors.pop("images", None)
        return done

    # What a stored piece of work depends on, beside the model.

    def _request(self, plan: Plan, name: str, chunk: Chunk, particulars: Any) -> str:
        ball = plan.task.ball
        shared = [ball.eps, ball.norm, self.seed, self.draws, self.target.batch_size]
        shared += ["one image a call"] * self.target.found.shares_draws
        shared += [self.target.abstain] * (self.target.abstain is not None)
        return digest(name, chunk, shared, particulars)

    def _of_single(self, plan: Plan, name: str) -> list[Any]:
        attack = plan.task.catalog[name]
        return [
            attack.stock,
            attack.sees,
            attack.bounded,
            None if attack.is_own else plan.task.settings[name],  # a user's has an identity
            self._gradient_word(plan, name),
            "float32",  # the precision of the search, which stored chunks name
            *[revisions("worst case")] * bool(attack.searches),
        ]

    def _of_turn(self, plan: Plan, turn: Turn) -> list[Any]:
        found, is_own = self.target.found, plan.task.catalog[turn.attack].is_own
        settings = None if is_own else plan.task.settings[turn.attack]
        findings = found.reshaped_scores, found.gradient and found.gradient.word
        return [turn.attack, settings, len(turn.searches), findings, revisions("worst case")]

    def _whole(self, plan: Plan) -> list[Any]:
        singles = {
            name: [self._of_single(plan, name), self.chunks.place_of(plan.task, name)]
            for name in plan.singles
        }
        turns = {name: [self._of_turn(plan, t) for t in each] for name, each in plan.turns.items()}
        return [singles, turns, self.keep_images]

    # A single attack.

    def _single(self, plan: Plan, name: str, chunk: Chunk) -> Tensors:
        request = self._request(plan, name, chunk, self._of_single(plan, name))
        compute = partial(self._attack_and_score, plan.task, name, chunk)
        keep = self.keep_images or bool(plan.turns)
        return self.chunks.single(name, request, compute, keep)

    def _attack_and_score(self, task: Task, name: str, chunk: Chunk) -> Tensors:
        attack, target = task.catalog[name], self.target
        start, x, y = chunk = chunk.to(target.device, target.dtype)
        target.spent.forward = target.spent.backward = 0
        if attack.images is not None:
            adversarial = attack.images[start : start + len(x)]
        else:
            with (
                seeded(self.seed, "attack", name, start, model=target),
                target.through(self.search_pass),
            ):
                adversarial = attack.run(target, x, y, task.ball, task.settings[name])
        target.require_finite()
        check_bound(attack, adversarial.to(x.device), chunk, task.ball)
        adversarial = adversarial.to(x)
        spent = [target.spent.forward, target.spent.backward, 0, len(x) * self.draws]
        tensors = self._score(adversarial, y, name, start) | {
            "images": adversarial,
            "distance": (adversarial - x).flatten(1).norm(dim=1),
            "spent": torch.tensor([spent]),  # in the order of SPENDING
        }
        return {key: value.cpu() for key, value in tensors.items()}

    @property
    def _outcomes(self) -> tuple[str, ...]:
        return ("correct",) if self.target.abstain is None else ("correct", "abstained")

    def _score(self, x: Tensor, y: Tensor, *names: Any) -> Tensors:
        """For each image, how many fresh draws have each outcome."""
        size = 1 if self.target.found.shares_draws else len(x)  # so that images stay independent
        pairs = zip(x.split(size), y.split(size), strict=True)
        with seeded(self.seed, "scoring", *names, model=self.target.model):
            counts = torch.cat([self.target.score(*pair, self.draws) for pair in pairs], 1)
        return dict(zip(self._outcomes, counts, strict=False))

    # A worst case, whose turns each go on from where the last one ended.

    def _turn(
        self,
        plan: Plan,
        place: tuple[str, int],
        block: Chunk,
        state: Tensors,
        done: dict[str, Tensors],
    ) -> Tensors:
        name, number = place
        turn = plan.turns[name][number]
        offered = None if turn.searches else done[turn.attack]["images"]
        request = self._request(plan, name, block, [self._of_turn(plan, turn), state, offered])
        compute = partial(self._take_turn, plan.task, place, turn, block, state, offered)
        return self.chunks.turn(request, compute)

    def _take_turn(
        self,
        task: Task,
        place: tuple[str, int],
        turn: Turn,
        block: Chunk,
        state: Tensors,
        offered: Tensor | None,
    ) -> Tensors:
        """Points are chosen on some draws, and those that changed are scored on others.

        The lowest of several noisy scores would understate the accuracy.
        """
        target = self.target
        start, x, y = block = block.to(target.device, target.dtype)
        state = {key: value.to(x.device, copy=True) for key, value in state.items()}
        before = state["images"].clone()
        target.spent.forward = target.spent.backward = 0
        with (
            seeded(self.seed, "attack", place, start, model=target),
            target.through(self.search_pass),
        ):
            if "unbroken" in state:
                images, unbroken, leads = (state[key] for key in STANDING)
                standing = Standing(target, x, y, images, unbroken, leads)
            else:
                standing = Standing.at_first(target, x, y)
            met = standing.unbroken.clone()
            if offered is not None:
                standing.offer(offered.to(x))
            for search in turn.searches:
                # Reshaped scores do not tell how far a search has come.
                standing.take_turn(search, gives_up=not target.found.reshaped_scores)
        target.require_finite()
        check_bound(task.catalog[turn.attack], standing.worst, block, task.ball)
        (changed,) = (standing.worst != before).flatten(1).any(1).nonzero(as_tuple=True)
        queries, selection = target.spent.forward - standing.selection, standing.selection
        spent = [queries, target.spent.backward, selection, len(changed) * self.draws]
        if len(changed):
            scores = self._score(standing.worst[changed], y[changed], place, start)
            for outcome, counts in scores.items():
                state[outcome][changed] = counts
        state |= zip(
            STANDING, (standing.worst, standing.unbroken, standing.clean_leads), strict=True
        )
        state |= {"met": met, "spent": torch.tensor([spent])}
        return {key: value.cpu() for key, value in state.items()}

    def _worst_case(
        self, turns: list[Turn], states: list[Tensors], done: dict[str, Tensors]
    ) -> Tensors:
        last = states[-1]
        spent = [
            state["spent"] + (0 if turn.searches else done[turn.attack]["spent"].sum(0))
            for turn, state in zip(turns, states, strict=True)
        ]
        left = [state["correct"] + state.get("abstained", 0) for state in states]
        return {key: last[key] for key in ("images", *self._outcomes)} | {
            "distance": (last["images"] - done["clean"]["images"]).flatten(1).norm(dim=1),
            "spent": torch.cat(spent),
            "left": torch.stack(left, 1),
            "met": torch.stack([state["met"] for state in states], 1),
        }

    def _result(self, plan: Plan, name: str, whole: Tensors) -> Result:
        count, turns = len(whole["correct"]), plan.turns.get(name, [])
        return Result(
            attack=name,
            eps=plan.task.ball.eps,
            settings=_settings_of_parts(plan, name) if turns else plan.task.settings[name],
            draws=self.draws,
            distance=whole["distance"].mean().item(),
            data_digest=digest(self.images.read(0, 1)),
            adversarial=whole.get("images"),
            norm=plan.task.ball.norm,
            spent=_per_image(whole["spent"], count),
            gradient=self._gradient_word(plan, name),
            marks=self._marks[: MARK * count],
            unchanged=(whole["distance"] == 0).int().tolist(),
            turns=[
                {
                    "attack": turn.attack,
                    "follows_gradient": turn.follows_gradient,
                    "images": int(whole["met"][:, number].sum()),
                    "left": whole["left"][:, number].tolist(),
                    **_per_image(whole["spent"][number :: len(turns)], count),
                }
                for number, turn in enumerate(turns)
            ],
            correct=whole["correct"].tolist(),
            abstained=whole["abstained"].tolist() if "abstained" in whole else None,
        )

    def _gradient_word(self, plan: Plan, name: str) -> str | None:
        gradient = self.target.found.gradient
        return gradient.word if gradient and plan.task.catalog[name].sees == "weights" else None

    @cached_property
    def _marks(self) -> str:
        size = self.target.batch_size
        starts = range(0, self.images.count, size)
        return "".join(marks(*self.images.read(start, size)) for start in starts)

    @contextmanager
    def _progress(self, plan: Plan, images: int) -> Iterator[StagedBar]:
        title = f"{self.progress}, " if isinstance(self.progress, str) else ""
        title += " and ".join(plan.task.catalog[name].label for name in plan.turns or plan.singles)
        passes = sum(map(sum, expected_passes(plan, self.target, self.draws)))
        with progress_bar(title, round(images * passes), "pass", show=bool(self.progress)) as whole:
            bar = StagedBar(whole)
            with self.target.register_forward_hook(lambda _, __, out: bar.advance(len(out))):
                yield bar


def _settings_of_parts(plan: Plan, name: str) -> dict[str, Any]:
    """Those of every attack that has gone into a worst case."""
    settings: dict[str, Any] = {}
    for part in (turn.attack for turn in plan.turns[name]):
        is_a_worst_case = part in plan.turns
        settings |= (
            _settings_of_parts(plan, part) if is_a_worst_case else {part: plan.task.settings[part]}
        )
    return settings


def _per_image(spent: Tensor, count: int) -> dict[str, float]:
    means = (spent.sum(0).double() / count).round(decimals=2)
    return dict(zip(SPENDING, means.tolist(), strict=True))


def _joined(chunks: Sequence[Tensors]) -> Tensors:
    """Concatenate what all the chunks have. Some stored chunks may have kept their images."""
    keys = [key for key in chunks[0] if all(key in chunk for chunk in chunks)]
    return {key: torch.cat([chunk[key] for chunk in chunks]) for key in keys}
