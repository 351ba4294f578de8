"""Run attacks and score them in chunks of images, which ranks share and `out` stores."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import ATTACKS, Attack
from reit_audit.gradients import Finding
from reit_audit.images import Chunk, Images, marks
from reit_audit.reit import Pass, SearchPasses
from reit_audit.results import MARK, Result
from reit_audit.resuming import Tensors, attack_folder, stored
from reit_audit.suitability import check_bound
from reit_audit.target import Target
from reit_core.runtime import ranks
from reit_core.runtime.progress import Gauge, progress_bar
from reit_core.runtime.seeds import digest, seeded
from reit_core.runtime.witness import revisions

# Square drops each image that it breaks. Starting with more keeps the batches full.
SQUARE_BATCHES = 4
OWN_ATTACK_PASSES = 100  # a guess, used only by the progress bar
SPENDING = ("queries", "gradients", "selection", "scoring")
Settings = Mapping[str, dict[str, Any]]


@dataclass
class _Run:
    """Attacks that go through the images together, because a worst case chooses between them."""

    ball: Ball
    settings: Settings
    singles: list[str]
    worst_cases: dict[str, list[str]]  # each with its candidates, of which "clean" is the first
    folders: dict[str, Path] = field(default_factory=dict)  # empty without `out`


@dataclass
class Session:
    """One model and its images.

    Every seed follows from the attack's name and the chunk, so an attack's result does not depend
    on which other attacks run, or on how many ranks share the work.
    """

    target: Target
    images: Images
    seed: int
    draws: int
    has_mean_field: bool
    folder: Path | None
    progress: bool | str
    keep_images: bool
    norm: str = "Linf"
    attacks: Mapping[str, Attack] = field(default_factory=lambda: ATTACKS)
    gradient: Finding | None = None
    search_passes: SearchPasses = field(default_factory=SearchPasses)
    search_pass: Pass | None = None
    reshaped_scores: bool = False  # whether the scores lead away from the decision boundary

    def run(self, name: str, eps: float, settings: Settings, count: int) -> dict[str, Result]:
        """One attack's result on the first `count` images; for a worst case, its parts' too."""
        return self.run_together([name], eps, settings, count)

    def run_together(
        self, names: Sequence[str], eps: float, settings: Settings, count: int
    ) -> dict[str, Result]:
        """The same for several attacks. `adaptive` chooses between all of the bounded ones."""
        asked = list(dict.fromkeys(part for name in names for part in (*self.parts(name), name)))
        run = self._plan(asked, Ball(eps, self.norm), {"clean": {}, **settings})
        size = max(map(self._chunk_size, run.singles))
        starts = range(0, count, size)[ranks.rank() :: ranks.world_size()]
        mine = {}
        with self._progress(names, run, sum(min(size, count - s) for s in starts)) as gauge:
            for start in starts:
                x, y = self.images.read(start, min(size, count - start))
                mine[start] = self._attack_block(run, Chunk(start, x, y), gauge)
        done = {start: block for share in ranks.gather(mine) for start, block in share.items()}
        results = {
            name: self._result(run, name, _joined([done[start][name] for start in sorted(done)]))
            for name in (*run.singles, *run.worst_cases)
        }
        for name, candidates in run.worst_cases.items():
            within = [other for other, its in run.worst_cases.items() if {*its} < {*candidates}]
            results[name] = _no_weaker(results[name], [results[n] for n in candidates + within])
        return {name: results[name] for name in asked}

    def lacks(self, name: str) -> list[str]:
        """What an attack needs and this model does not offer."""
        offered = {
            "gradient": self.gradient is None or self.gradient.word != "absent",
            "mean field": self.has_mean_field,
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
            and attack.bounded
            and (worst_case.sees == "weights" or attack.sees == "logits")
        ]
        return [part for part in (*ours, *theirs) if part not in idle and not self.lacks(part)]

    @property
    def audit(self) -> list[str]:
        return self.parts("adaptive")

    def _plan(self, names: list[str], ball: Ball, settings: Settings) -> _Run:
        singles = [name for name in names if not self.attacks[name].parts]
        bounded = [name for name in singles if self.attacks[name].bounded]
        worst_cases = {}
        for name in names:
            if self.attacks[name].parts:
                # Whoever has the weights can also run every other attack.
                others = bounded if self.attacks[name].sees == "weights" else []
                worst_cases[name] = list(dict.fromkeys(["clean", *self.parts(name), *others]))
        if worst_cases and "clean" not in singles:
            singles.append("clean")
        singles.sort(key=lambda name: not self.attacks[name].is_own)  # so that errors come early
        run = _Run(ball, settings, singles, worst_cases)
        if self.folder is not None:
            run.folders = dict.fromkeys([*singles, *worst_cases], self.folder)
            x, _ = self.images.read(0, self.target.batch_size)
            for name in singles:
                if (attack := self.attacks[name]).is_own:
                    arguments = attack, settings[name], self.target, x, ball
                    run.folders[name] = attack_folder(self.folder, *arguments)
        return run

    def _chunk_size(self, name: str) -> int:
        return self.target.batch_size * (SQUARE_BATCHES if name == "square" else 1)

    def _attack_block(self, run: _Run, block: Chunk, gauge: Gauge) -> dict[str, Tensors]:
        """Every attack on one block. Only one block's attacked images are in memory at a time."""
        keep = self.keep_images or bool(run.worst_cases)
        done: dict[str, Tensors] = {}
        for name in run.singles:
            gauge.begin(len(block.x) * self._expected_passes(run, name))
            chunks = block.split(self._chunk_size(name))
            done[name] = _joined([self._single(run, name, chunk, keep) for chunk in chunks])
        for name, candidates in run.worst_cases.items():
            gauge.begin(len(block.x) * self._expected_passes(run, name))
            done[name] = self._worst_case(run, name, block, [done[each] for each in candidates])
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
            self.search_passes.precision if attack.float16 else "float32",
        ]
        return stored(self._path(run, name, chunk, request), compute, self.target, keep)

    def _path(self, run: _Run, name: str, chunk: Chunk, request: Any) -> Path:
        shared = run.ball.eps, run.ball.norm, self.seed, self.draws, self.target.batch_size
        return run.folders[name] / f"chunk-{digest(name, chunk, shared, request)}.safetensors"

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
                target.through(self._search_pass(attack)),
            ):
                adversarial = attack.run(target, x, y, ball, settings)
        target.require_finite()
        check_bound(attack, adversarial.to(x.device), chunk, ball)
        adversarial = adversarial.to(x)
        spent = [target.spent.forward, target.spent.backward, 0, len(x) * self.draws]
        with seeded(self.seed, "scoring", name, start, model=target.model):
            correct, _ = target.score(adversarial, y, self.draws)
        return {
            "images": adversarial.cpu(),
            "correct": correct.cpu(),
            "distance": (adversarial - x).flatten(1).norm(dim=1).cpu(),
            "spent": torch.tensor([spent]),  # in the order of SPENDING
        }

    def _search_pass(self, attack: Attack) -> Pass | None:
        if attack.float16 and self.search_passes.coarse:
            return self.search_passes.coarse
        return self.search_pass or self.search_passes.exact

    def _worst_case(self, run: _Run, name: str, block: Chunk, candidates: list[Tensors]) -> Tensors:
        """Each image takes the outcome of the candidate that does worst on selection draws.

        The scoring draws play no part in the choice, because the lowest of several noisy scores
        would understate the accuracy.
        """
        size = self.target.batch_size
        pieces = zip(block.split(size), *(c["images"].split(size) for c in candidates), strict=True)
        choice = torch.cat([self._choice(run, name, chunk, images) for chunk, *images in pieces])
        chosen = {
            key: torch.stack(
                [candidates[best][key][row] for row, best in enumerate(choice.tolist())]
            )
            for key in ("images", "correct", "distance")
        }
        queries, gradients, _, _ = torch.cat([c["spent"] for c in candidates]).sum(0).tolist()
        scoring = len(choice) * self.draws
        spent = [queries, gradients, len(candidates) * scoring, scoring]
        return chosen | {"spent": torch.tensor([spent])}

    def _choice(self, run: _Run, name: str, chunk: Chunk, candidates: list[Tensor]) -> Tensor:
        def compute() -> Tensors:
            y, *images = (tensor.to(self.target.device) for tensor in (chunk.y, *candidates))
            with seeded(self.seed, "selection", name, chunk.start):
                return {"choice": self.target.worst_index(images, y, self.draws).cpu()}

        if not run.folders:
            return compute()["choice"]
        path = self._path(run, name, chunk, [candidates, revisions("worst case")])
        return stored(path, compute, self.target, keep=False)["choice"]

    def _result(self, run: _Run, name: str, whole: Tensors) -> Result:
        attack, count = self.attacks[name], len(whole["correct"])
        spent = whole["spent"].sum(0).double() / count
        parts = {part: run.settings[part] for part in run.worst_cases.get(name, [])[1:]}
        return Result(
            attack=name,
            eps=run.ball.eps,
            settings=parts or run.settings[name],
            draws=self.draws,
            correct=whole["correct"].tolist(),
            distance=whole["distance"].mean().item(),
            data_digest=digest(self.images.read(0, 1)),
            adversarial=whole.get("images"),
            norm=self.norm,
            spent=dict(zip(SPENDING, spent.round(decimals=2).tolist(), strict=True)),
            gradient=self.gradient.word if self.gradient and attack.sees == "weights" else None,
            marks=self._marks[: MARK * count],
            unchanged=(whole["distance"] == 0).int().tolist(),
        )

    @cached_property
    def _marks(self) -> str:
        size = self.target.batch_size
        starts = range(0, self.images.count, size)
        return "".join(marks(*self.images.read(start, size)) for start in starts)

    @contextmanager
    def _progress(self, names: Sequence[str], run: _Run, images: int) -> Iterator[Gauge]:
        shown = [name for name in names if name in run.worst_cases] or names
        title = f"{self.progress}, " if isinstance(self.progress, str) else ""
        title += " and ".join(self.attacks[name].label for name in shown)
        passes = sum(self._expected_passes(run, name) for name in (*run.singles, *run.worst_cases))
        with progress_bar(title, round(images * passes), "pass", show=bool(self.progress)) as bar:
            gauge = Gauge(bar)
            with self.target.register_forward_hook(lambda _, __, out: gauge.advance(len(out))):
                yield gauge

    def _expected_passes(self, run: _Run, name: str) -> float:
        """For one image, with its scoring."""
        attack = self.attacks[name]
        if attack.parts:
            return self.draws * len(run.worst_cases[name])
        if attack.is_own and attack.images is None:
            return OWN_ATTACK_PASSES + self.draws
        cost = attack.cost(run.settings[name], self.target.classes, self.target.random)
        return cost.forward + cost.gradient + self.draws


def _joined(chunks: Sequence[Tensors]) -> Tensors:
    """Concatenate what all the chunks have. Some stored chunks may have kept their images."""
    keys = [key for key in chunks[0] if all(key in chunk for chunk in chunks)]
    return {key: torch.cat([chunk[key] for chunk in chunks]) for key in keys}


def _no_weaker(worst_case: Result, rivals: Sequence[Result]) -> Result:
    """On a random model, chance can leave the choice for each image above one whole attack.

    That attack's images and outcomes are then reported instead.
    """
    best = min([worst_case, *rivals], key=lambda result: sum(result.correct))
    return replace(
        worst_case,
        correct=list(best.correct),
        distance=best.distance,
        adversarial=best.adversarial,
        unchanged=best.unchanged,
    )
