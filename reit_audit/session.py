"""Attacking and scoring in chunks of images, which are shared out to ranks and saved when done."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.catalog import ATTACKS, Attack
from reit_audit.gradients import Finding
from reit_audit.images import Images, check_pixels, marks
from reit_audit.reit import Pass, SearchPasses
from reit_audit.results import MARK, Result
from reit_audit.target import Target
from reit_core.runtime import ranks
from reit_core.runtime.deadline import stop_if_out_of_time
from reit_core.runtime.files import DamagedFileError, read_tensors, write_tensors
from reit_core.runtime.fingerprints import fingerprint
from reit_core.runtime.progress import Gauge, notice, progress_bar
from reit_core.runtime.seeds import digest, seeded

# Square drops each image that it breaks. Starting with more keeps the batches full.
SQUARE_BATCHES = 4
OWN_ATTACK_PASSES = 100  # for the progress bar alone
SPENDING = ("queries", "gradients", "selection", "scoring")
Tensors = dict[str, Tensor]
Settings = Mapping[str, dict[str, Any]]


class Chunk(NamedTuple):
    start: int
    x: Tensor
    y: Tensor


@dataclass
class Session:
    """Every seed follows from the attack and the chunk, so no result depends on another."""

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

    def run(self, name: str, eps: float, settings: Settings, count: int) -> dict[str, Result]:
        """One attack's result on the first `count` images; for a worst case, its parts' too."""
        return self.run_together([name], eps, settings, count)

    def run_together(
        self, names: Sequence[str], eps: float, settings: Settings, count: int
    ) -> dict[str, Result]:
        """The same for several attacks, of which two worst cases share what they have in common."""
        order = list(dict.fromkeys(part for name in names for part in (*self.parts(name), name)))
        order.sort(key=lambda name: not self.attacks[name].is_own)  # their errors come early
        keys = {name: self._key(name, settings) for name in order}
        ball = Ball(eps, self.norm)
        size = self.target.batch_size * (SQUARE_BATCHES if list(names) == ["square"] else 1)
        mine = {}
        starts = range(0, count, size)[ranks.rank() :: ranks.world_size()]
        images = sum(min(size, count - start) for start in starts)
        passes = images * sum(self._expected_passes(name, settings) for name in order)
        with self._progress(names, passes) as gauge:
            for start in starts:
                chunk = Chunk(start, *self.images.read(start, min(size, count - start)))
                mine[start] = self._attack_chunk(chunk, keys, ball, settings, gauge)
        done = {start: chunk for share in ranks.gather(mine) for start, chunk in share.items()}
        chunks = [done[start] for start in sorted(done)]
        return {
            name: self._result(name, eps, settings, [chunk[name] for chunk in chunks])
            for name in order
        }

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
            idle.add("single_square")  # it is averaged_square then
        if self.gradient is None or self.gradient.word == "sound":
            idle.add("estimated_gradient")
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

    @contextmanager
    def _progress(self, names: Sequence[str], passes: float) -> Iterator[Gauge]:
        title = f"{self.progress}, " if isinstance(self.progress, str) else ""
        title += " and ".join(self.attacks[name].label for name in names)
        with progress_bar(title, round(passes), "pass", show=bool(self.progress)) as bar:
            gauge = Gauge(bar)
            with self.target.register_forward_hook(lambda _, __, out: gauge.advance(len(out))):
                yield gauge

    def _expected_passes(self, name: str, settings: Settings) -> float:
        """For one image, with its scoring. A user's attack is guessed at."""
        attack = self.attacks[name]
        if attack.parts:
            return self.draws * (len(self.parts(name)) + 2)
        if callable(attack.search):
            return OWN_ATTACK_PASSES + self.draws
        cost = attack.cost(settings[name], self.target.classes, self.target.random)
        return cost.forward + cost.gradient + self.draws

    def _key(self, name: str, settings: Settings) -> str:
        """All that decides an attack's images, beside the model, the chunk and ε."""
        if self.folder is None:
            return ""
        attack = self.attacks[name]
        if attack.parts:
            return digest([self._key(part, settings) for part in self.parts(name)])
        gradient = self.gradient if attack.sees == "weights" else None
        coarse = self._search_pass(attack) is not self.search_passes.exact
        return digest(fingerprint(attack, settings[name]).digest, gradient, coarse)

    def _attack_chunk(
        self, chunk: Chunk, keys: Mapping[str, str], ball: Ball, settings: Settings, gauge: Gauge
    ) -> dict[str, Tensors]:
        keep = self.keep_images or any(self.attacks[name].parts for name in keys)
        identity = [ball.eps, ball.norm, self.seed, self.draws, self.target.batch_size, keep]
        identity.append(digest(chunk) if self.folder else None)
        device, dtype = self.target.device, self.target.dtype
        chunk = Chunk(chunk.start, chunk.x.to(device, dtype), chunk.y.to(device))
        done: dict[str, Tensors] = {}

        def compute(name: str) -> Tensors:
            if self.attacks[name].parts:
                parts = [done[part] for part in self.parts(name)]
                adversarial, spent = self._worst_case(name, chunk, parts)
            else:
                adversarial, spent = self._single(name, chunk, ball, settings[name])
            scored = self._scored(name, chunk, adversarial) | {"spent": spent}
            return scored | ({"images": adversarial.cpu()} if keep else {})

        for name, key in keys.items():
            gauge.begin(len(chunk.x) * self._expected_passes(name, settings))
            done[name] = self._saved(digest(name, key, identity), compute, name)
        if not self.keep_images:
            for tensors in done.values():
                tensors.pop("images", None)
        return done

    def _single(
        self, name: str, chunk: Chunk, ball: Ball, settings: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """The attacked images, and the passes that they took, in the order of SPENDING."""
        attack, (start, x, y), spent = self.attacks[name], chunk, self.target.spent
        spent.forward = spent.backward = 0
        if attack.images is not None:
            adversarial = attack.images[start : start + len(x)]
        else:
            with (
                seeded(self.seed, "attack", name, start, model=self.target),
                self.target.through(self._search_pass(attack)),
            ):
                adversarial = attack.run(self.target, x, y, ball, settings)
        self.target.require_finite()
        check_bound(attack, adversarial.to(x.device), chunk, ball)
        passes = [spent.forward, spent.backward, 0, len(x) * self.draws]
        return adversarial.to(x), torch.tensor(passes)

    def _search_pass(self, attack: Attack) -> Pass | None:
        if attack.float16 and self.search_passes.coarse:
            return self.search_passes.coarse
        return self.search_passes.exact

    def _worst_case(self, name: str, chunk: Chunk, parts: list[Tensors]) -> tuple[Tensor, Tensor]:
        start, x, y = chunk
        candidates = [x, *(part["images"].to(x.device) for part in parts)]
        with seeded(self.seed, "selection", name, start):
            worst = self.target.worst_of(candidates, y, self.draws)
        queries, gradients, _, _ = sum(part["spent"] for part in parts).tolist()  # type: ignore[union-attr]
        scoring = len(x) * self.draws
        return worst, torch.tensor([queries, gradients, len(candidates) * scoring, scoring])

    def _scored(self, name: str, chunk: Chunk, adversarial: Tensor) -> Tensors:
        with seeded(self.seed, "scoring", name, chunk.start, model=self.target.model):
            correct, _ = self.target.score(adversarial, chunk.y, self.draws)
        distance = (adversarial - chunk.x).flatten(1).norm(dim=1)
        return {"correct": correct.cpu(), "distance": distance.cpu()}

    def _saved(self, key: str, compute: Callable[[str], Tensors], name: str) -> Tensors:
        if self.folder is None:
            return compute(name)
        path = self.folder / f"chunk-{key}.safetensors"
        try:
            return read_tensors(path, "attack state")[0]
        except FileNotFoundError:
            pass
        except DamagedFileError as error:
            notice(f"{error} Computing that part again.")
        tensors = compute(name)
        write_tensors(path, "attack state", tensors, {})
        stop_if_out_of_time()
        return tensors

    def _result(self, name: str, eps: float, settings: Settings, chunks: list[Tensors]) -> Result:
        attack = self.attacks[name]
        whole = {key: torch.cat([chunk[key] for chunk in chunks]) for key in chunks[0]}
        count = len(whole["correct"])
        spent = whole["spent"].view(len(chunks), -1).sum(0).double() / count
        parts = {part: settings[part] for part in self.parts(name)}
        return Result(
            attack=name,
            eps=eps,
            settings=parts or settings[name],
            draws=self.draws,
            correct=whole["correct"].tolist(),
            distance=whole["distance"].mean().item(),
            data_digest=digest(self.images.read(0, 1)),
            adversarial=whole.get("images"),
            norm=self.norm,
            spent=dict(zip(SPENDING, spent.round(decimals=2).tolist(), strict=True)),
            gradient=self.gradient.word if self.gradient and attack.sees == "weights" else None,
            marks=self._marks[: MARK * count],
        )

    @cached_property
    def _marks(self) -> str:
        size = self.target.batch_size
        starts = range(0, self.images.count, size)
        return "".join(marks(*self.images.read(start, size)) for start in starts)


def check_bound(attack: Attack, adversarial: Tensor, chunk: Chunk, ball: Ball) -> None:
    if not attack.is_own and not adversarial.isfinite().all():
        raise FloatingPointError(
            f"{attack.label} returned NaN. The model's gradient may be zero or not finite."
        )
    check_pixels(adversarial, f"The images of {attack.label}")
    change = adversarial.to(chunk.x) - chunk.x
    (outside,) = (~ball.holds(change)).nonzero(as_tuple=True)
    if attack.bounded and len(outside) > 0:
        row = int(outside[0])
        raise ValueError(
            f"{attack.label} breaks the bound: it moves image {chunk.start + row} by "
            f"{ball.size(change)[row]:.6g} in {ball.norm}, and eps is {ball.eps:.6g}. For an "
            "attack that has no bound, give reit_audit.Attack(..., bounded=False)."
        )
