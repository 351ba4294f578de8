"""Run attacks and score them in chunks of images, which ranks share and `out` stores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reit_audit.attacks.attack import Attack
from reit_audit.attacks.ball import Ball
from reit_audit.attacks.order import Turn, plan_turns
from reit_audit.attacks.table import ATTACKS
from reit_audit.attacks.turns import Standing
from reit_audit.gradients import Finding
from reit_audit.images import Chunk, Images, check_bound, marks
from reit_audit.reit import Pass
from reit_audit.results import MARK, Result
from reit_audit.resuming import Tensors, own_attack_folder, stored_chunk
from reit_audit.target import Target, score_one_by_one, shares_draws
from reit_support import ranks
from reit_support.identity import revisions
from reit_support.progress import StagedBar, progress_bar
from reit_support.seeds import digest, seeded

# Square and the worst cases drop each image that they break. Starting with several batches of
# images keeps the batches full.
FULL_BATCHES = 4
OWN_ATTACK_PASSES = 100  # a guess, used only by the progress bar
SPENDING = ("queries", "gradients", "selection", "scoring")
STANDING = ("images", "unbroken", "clean_leads")  # what one turn hands to the next
Settings = Mapping[str, dict[str, Any]]


@dataclass
class _Run:
    """Attacks that go through the images together, because a worst case takes up their images."""

    ball: Ball
    settings: Settings
    singles: list[str]
    worst_cases: dict[str, list[str]]  # each with the attacks of this run whose images it takes up
    turns: dict[str, list[Turn]]  # of each worst case
    folders: dict[str, Path] = field(default_factory=dict)  # empty without `out`


@dataclass
class Session:
    """One model and its images.

    Every seed follows from the attack's name and the chunk, so a single attack's result does not
    depend on which other attacks run, and no result on how many ranks share the work.
    """

    target: Target
    images: Images
    seed: int
    draws: int
    folder: Path | None
    progress: bool | str
    keep_images: bool
    norm: str = "Linf"
    attacks: Mapping[str, Attack] = field(default_factory=lambda: ATTACKS)
    gradient: Finding | None = None
    search_pass: Pass | None = None
    reshaped_scores: bool = False  # whether the scores lead away from the decision boundary
    deadline: float | None = None  # a value of time.time()

    def run(self, name: str, eps: float, settings: Settings, count: int) -> dict[str, Result]:
        """One attack's result on the first `count` images, under its name."""
        return self.run_together([name], eps, settings, count)

    def run_together(
        self, names: Sequence[str], eps: float, settings: Settings, count: int
    ) -> dict[str, Result]:
        """The same for several attacks. `adaptive` takes up the images of all the bounded ones."""
        run = self._plan(list(names), Ball(eps, self.norm), {"clean": {}, **settings})
        size = max(map(self._chunk_size, names))
        starts = range(0, count, size)[ranks.rank() :: ranks.world_size()]
        mine = {}
        with self._progress(names, run, sum(min(size, count - s) for s in starts)) as bar:
            for start in starts:
                x, y = self.images.read(start, min(size, count - start))
                mine[start] = self._attack_block(run, Chunk(start, x, y), bar)
        done = {start: block for share in ranks.gather(mine) for start, block in share.items()}
        results = {
            name: self._result(run, name, _joined([done[start][name] for start in sorted(done)]))
            for name in (*run.singles, *run.worst_cases)
        }
        for name, taken in run.worst_cases.items():
            results[name] = _no_weaker(results[name], [results[n] for n in ("clean", *taken)])
        return {name: results[name] for name in names}

    def lacks(self, name: str) -> list[str]:
        """What an attack needs and this model does not offer."""
        offered = {
            "gradient": self.gradient is None or self.gradient.word != "absent",
            "mean field": self.target.has_mean_field,
            "members": len(self.target.ensemble_members) > 0,
            "surrogates": len(self.target.surrogates) > 0,
        }
        return [need for need in self.attacks[name].needs if not offered[need]]

    def parts(self, name: str) -> list[str]:
        """The attacks that a worst case runs on this model, the user's own among them."""
        worst_case, idle = self.attacks[name], set()
        if not worst_case.parts:
            return []
        if not self.target.random:
            idle.add("single_square")  # it would repeat averaged_square
        if self.gradient is None or self.gradient.word == "sound":
            idle.add("estimated_gradient")
        # boundary_probes takes the place of single_square in the budget.
        idle.add("single_square" if self.reshaped_scores else "boundary_probes")
        ours = (*worst_case.parts, *worst_case.reserves)
        theirs = [
            part
            for part, attack in self.attacks.items()
            if attack is not ATTACKS.get(part)
            and not attack.parts
            and attack.bounded
            and (worst_case.sees == "weights" or attack.sees != "weights")
        ]
        return [part for part in (*ours, *theirs) if part not in idle and not self.lacks(part)]

    def _plan(self, names: list[str], ball: Ball, settings: Settings) -> _Run:
        singles = [name for name in names if not self.attacks[name].parts]
        worst_cases: dict[str, list[str]] = {}
        turns = {}
        for name in sorted({*names} - {*singles}, key=lambda n: self.attacks[n].sees == "weights"):
            parts = self.parts(name)
            taken = [other for other in singles if other in parts]
            if self.attacks[name].sees == "weights":  # they can also run every other attack
                taken = [n for n in (*singles, *worst_cases) if self.attacks[n].bounded]
                taken = [other for other in taken if other != "clean"]
            within = {part for other in taken for part in self.parts(other)}
            parts = [part for part in parts if part not in within]
            worst_cases[name] = taken
            turns[name] = plan_turns(parts, taken, self.target, ball, self.attacks, settings)
        if worst_cases and "clean" not in singles:
            singles.append("clean")
        singles.sort(key=lambda name: not self.attacks[name].is_own)  # so that errors come early
        run = _Run(ball, settings, singles, worst_cases, turns)
        if self.folder is not None:
            run.folders = dict.fromkeys([*singles, *worst_cases], self.folder)
            for name in singles:
                if (attack := self.attacks[name]).is_own:
                    run.folders[name] = own_attack_folder(self.folder, attack, settings[name])
        return run

    def _chunk_size(self, name: str) -> int:
        drops_images = name == "square" or self.attacks[name].parts
        return self.target.batch_size * (FULL_BATCHES if drops_images else 1)

    def _attack_block(self, run: _Run, block: Chunk, bar: StagedBar) -> dict[str, Tensors]:
        """Every attack on one block. Only one block's attacked images are in memory at a time."""
        keep = self.keep_images or bool(run.worst_cases)
        done: dict[str, Tensors] = {}
        for name in run.singles:
            bar.begin(len(block.x) * self._expected_passes(run, name))
            chunks = block.split(self._chunk_size(name))
            done[name] = _joined([self._single(run, name, chunk, keep) for chunk in chunks])
        for name in run.worst_cases:
            done[name] = self._worst_case(run, name, block, done, bar)
        if not self.keep_images:
            for tensors in done.values():
                tensors.pop("images", None)
        return done

    def _single(self, run: _Run, name: str, chunk: Chunk, keep: bool) -> Tensors:
        attack = self.attacks[name]
        compute = partial(self._attack_and_score, name, chunk, run.ball, run.settings[name])
        if not run.folders:
            return compute()
        request = [
            attack.stock,
            attack.sees,
            attack.bounded,
            None if attack.is_own else run.settings[name],  # the witness has a user's settings
            self.gradient.word if self.gradient and attack.sees == "weights" else None,
            "float32",  # the precision of the search, which stored chunks name
        ]
        if attack.searches:
            request.append(revisions("worst case"))
        return stored_chunk(self._path(run, name, chunk, request), compute, keep, self.deadline)

    def _path(self, run: _Run, name: str, chunk: Chunk, request: Any) -> Path:
        shared = run.ball.eps, run.ball.norm, self.seed, self.draws, self.target.batch_size
        scoring = ["one image a call"] if self._shares_draws else []
        key = digest(name, chunk, [*shared, *scoring], request)
        return run.folders[name] / f"chunk-{key}.safetensors"

    def _attack_and_score(
        self, name: str, chunk: Chunk, ball: Ball, settings: dict[str, Any]
    ) -> Tensors:
        attack, target = self.attacks[name], self.target
        start, x, y = chunk = chunk.to(target.device, target.dtype)
        target.spent.forward = target.spent.backward = 0
        if attack.images is not None:
            adversarial = attack.images[start : start + len(x)]
        else:
            with (
                seeded(self.seed, "attack", name, start, model=target),
                target.through(self.search_pass),
            ):
                adversarial = attack.run(target, x, y, ball, settings)
        target.require_finite()
        check_bound(attack, adversarial.to(x.device), chunk, ball)
        adversarial = adversarial.to(x)
        spent = [target.spent.forward, target.spent.backward, 0, len(x) * self.draws]
        correct = self._score(adversarial, y, name, start)
        return {
            "images": adversarial.cpu(),
            "correct": correct.cpu(),
            "distance": (adversarial - x).flatten(1).norm(dim=1).cpu(),
            "spent": torch.tensor([spent]),  # in the order of SPENDING
        }

    def _score(self, x: Tensor, y: Tensor, *names: Any) -> Tensor:
        """For each image, how many fresh draws are right."""
        with seeded(self.seed, "scoring", *names, model=self.target.model):
            if self._shares_draws:
                return score_one_by_one(self.target, x, y, self.draws)
            return self.target.score(x, y, self.draws)

    @cached_property
    def _shares_draws(self) -> bool:
        return shares_draws(self.target, self.images.read(0, 1)[0])

    def _worst_case(
        self, run: _Run, name: str, block: Chunk, done: dict[str, Tensors], bar: StagedBar
    ) -> Tensors:
        """Take the turns, each from where the last one ended. Each is stored by itself."""
        state, states = {key: done["clean"][key] for key in ("images", "correct")}, []
        for number, turn in enumerate(run.turns[name]):
            offered = None if turn.searches else done[turn.attack]["images"]
            bar.begin(len(block.x) * self._expected_in_turn(run, turn))
            compute = partial(self._turn, run.ball, (name, number), turn, block, state, offered)
            if run.folders:
                is_own = self.attacks[turn.attack].is_own  # its images stand for its settings
                settings = [None if is_own else run.settings[turn.attack], len(turn.searches)]
                findings = self.reshaped_scores, self.gradient and self.gradient.word
                request = [number, turn.attack, settings, findings, state, offered]
                path = self._path(run, name, block, [request, revisions("worst case")])
                state = stored_chunk(path, compute, True, self.deadline)
            else:
                state = compute()
            states.append({key: state[key] for key in ("correct", "met", "spent")})
            if offered is not None:
                states[-1]["spent"] = state["spent"] + done[turn.attack]["spent"].sum(0)
        return {
            "images": state["images"],
            "correct": state["correct"],
            "distance": (state["images"] - done["clean"]["images"]).flatten(1).norm(dim=1),
            "spent": torch.cat([each["spent"] for each in states]),
            "left": torch.stack([each["correct"] for each in states], 1),
            "met": torch.stack([each["met"] for each in states], 1),
        }

    def _turn(
        self,
        ball: Ball,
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
                standing.take_turn(search, gives_up=not self.reshaped_scores)
        target.require_finite()
        check_bound(self.attacks[turn.attack], standing.worst, block, ball)
        (changed,) = (standing.worst != before).flatten(1).any(1).nonzero(as_tuple=True)
        queries, selection = target.spent.forward - standing.selection, standing.selection
        spent = [queries, target.spent.backward, selection, len(changed) * self.draws]
        if len(changed):
            scores = self._score(standing.worst[changed], y[changed], place, start)
            state["correct"][changed] = scores
        state |= zip(
            STANDING, (standing.worst, standing.unbroken, standing.clean_leads), strict=True
        )
        state |= {"met": met, "spent": torch.tensor([spent])}
        return {key: value.cpu() for key, value in state.items()}

    def _result(self, run: _Run, name: str, whole: Tensors) -> Result:
        attack, count = self.attacks[name], len(whole["correct"])
        parts = self.parts(name)
        for other in run.worst_cases.get(name, ()):
            parts += self.parts(other) or [other]
        return Result(
            attack=name,
            eps=run.ball.eps,
            settings={part: run.settings[part] for part in parts} or run.settings[name],
            draws=self.draws,
            correct=whole["correct"].tolist(),
            distance=whole["distance"].mean().item(),
            data_digest=digest(self.images.read(0, 1)),
            adversarial=whole.get("images"),
            norm=self.norm,
            spent=_per_image(whole["spent"], count),
            gradient=self.gradient.word if self.gradient and attack.sees == "weights" else None,
            marks=self._marks[: MARK * count],
            unchanged=(whole["distance"] == 0).int().tolist(),
            turns=[
                {
                    "attack": turn.attack,
                    "follows_gradient": turn.follows_gradient,
                    "images": int(whole["met"][:, number].sum()),
                    "left": whole["left"][:, number].tolist(),
                    **_per_image(whole["spent"][number :: len(run.turns[name])], count),
                }
                for number, turn in enumerate(run.turns.get(name, ()))
            ],
        )

    @cached_property
    def _marks(self) -> str:
        size = self.target.batch_size
        starts = range(0, self.images.count, size)
        return "".join(marks(*self.images.read(start, size)) for start in starts)

    @contextmanager
    def _progress(self, names: Sequence[str], run: _Run, images: int) -> Iterator[StagedBar]:
        shown = [name for name in names if name in run.worst_cases] or names
        title = f"{self.progress}, " if isinstance(self.progress, str) else ""
        title += " and ".join(self.attacks[name].label for name in shown)
        passes = sum(self._expected_passes(run, name) for name in (*run.singles, *run.worst_cases))
        with progress_bar(title, round(images * passes), "pass", show=bool(self.progress)) as whole:
            bar = StagedBar(whole)
            with self.target.register_forward_hook(lambda _, __, out: bar.advance(len(out))):
                yield bar

    def _expected_passes(self, run: _Run, name: str) -> float:
        """For one image, with its scoring."""
        attack = self.attacks[name]
        if attack.parts:
            return sum(self._expected_in_turn(run, turn) for turn in run.turns[name])
        if attack.is_own and attack.images is None:
            return OWN_ATTACK_PASSES + self.draws
        cost = attack.cost(run.settings[name], self.target.classes, self.target.random)
        return cost.forward + cost.gradient + self.draws

    def _expected_in_turn(self, run: _Run, turn: Turn) -> float:
        if not turn.searches:
            return self.draws
        return self.attacks[turn.attack].share * self._expected_passes(run, turn.attack)


def _per_image(spent: Tensor, count: int) -> dict[str, float]:
    means = (spent.sum(0).double() / count).round(decimals=2)
    return dict(zip(SPENDING, means.tolist(), strict=True))


def _joined(chunks: Sequence[Tensors]) -> Tensors:
    """Concatenate what all the chunks have. Some stored chunks may have kept their images."""
    keys = [key for key in chunks[0] if all(key in chunk for chunk in chunks)]
    return {key: torch.cat([chunk[key] for chunk in chunks]) for key in keys}


def _no_weaker(worst_case: Result, rivals: Sequence[Result]) -> Result:
    """Report one of the `rivals` instead, if it left less accuracy.

    On a random model that can happen by chance, because each image is chosen on a few draws.
    """
    best = min([worst_case, *rivals], key=lambda result: sum(result.correct))
    return replace(
        worst_case,
        correct=list(best.correct),
        distance=best.distance,
        adversarial=best.adversarial,
        unchanged=best.unchanged,
    )
