"""Attacking and scoring in chunks of images, which are shared out to ranks and saved when done."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reit_core.evaluation import adaptive
from reit_core.evaluation.catalog import ATTACKS, AUDIT
from reit_core.evaluation.results import Result
from reit_core.evaluation.stock import stock_attack
from reit_core.evaluation.target import Images, Target
from reit_core.runtime import ranks
from reit_core.runtime.files import DamagedFileError, read_tensors, write_tensors
from reit_core.runtime.progress import notice, progress_bar
from reit_core.runtime.seeds import digest, seeded

# Square drops each image that it breaks. Starting with more keeps the batches full.
SQUARE_BATCHES = 4
Tensors = dict[str, Tensor]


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

    def run(
        self, name: str, eps: float, settings: dict[str, dict[str, Any]], count: int
    ) -> dict[str, Result]:
        """The result of one attack on the first `count` images; for `adaptive`, its parts' too."""
        size = self.target.batch_size * (SQUARE_BATCHES if name == "square" else 1)
        starts = range(0, count, size)[ranks.rank() :: ranks.world_size()]
        title = f"{self.progress}, " if isinstance(self.progress, str) else ""
        bar = progress_bar(title + ATTACKS[name].label, count, "image", show=bool(self.progress))
        passes = 0

        def tick(*_: Any) -> None:  # one chunk can take minutes, so show that it lives
            nonlocal passes
            passes += 1
            bar.set_postfix_str(f"{passes} passes", refresh=False)
            bar.update(0)

        mine = {}
        with bar, self.target.register_forward_hook(tick):
            for start in starts:
                x, y = self.images.read(start, min(size, count - start))
                mine[start] = self._chunk(name, eps, settings, start, x, y)
                bar.update(min(len(x) * ranks.world_size(), count - bar.n))
        done = {start: chunk for share in ranks.gather(mine) for start, chunk in share.items()}
        results = {}
        for part, first in done[0].items():
            whole = {key: torch.cat([done[s][part][key] for s in sorted(done)]) for key in first}
            results[part] = Result(
                attack=part,
                eps=eps,
                settings={p: settings[p] for p in self.audit}
                if part == "adaptive"
                else settings[part],
                draws=self.draws,
                correct=whole["correct"].tolist(),
                distance=whole["distance"].mean().item(),
                data_digest=digest(self.images.read(0, 1)),
                adversarial=whole.get("images"),
            )
        return results

    @property
    def audit(self) -> list[str]:
        return [name for name in AUDIT if name != "mean_field" or self.has_mean_field]

    def _chunk(
        self, name: str, eps: float, settings: dict[str, Any], start: int, x: Tensor, y: Tensor
    ) -> dict[str, Tensors]:
        identity = (eps, self.seed, self.draws, self.target.batch_size, start, digest(x, y))
        x, y = x.to(self.target.device, self.target.dtype), y.to(self.target.device)
        keep = self.keep_images or name == "adaptive"

        def finished(part: str, attack: Callable[[], Tensor], *given: Any) -> Tensors:
            def compute() -> Tensors:
                with seeded(self.seed, "attack", part, start, model=self.target.model):
                    adversarial = attack()
                return self._scored(part, x, adversarial, y, eps, start, keep)

            return self._saved(digest(part, identity, given, keep), compute)

        def single(part: str) -> Tensors:
            given = settings[part]
            return finished(part, lambda: self._attack(part, x, y, eps, given, start), given)

        chunk = {part: single(part) for part in (self.audit if name == "adaptive" else [name])}
        if name == "adaptive":
            candidates = [x, *(part["images"].to(x.device) for part in chunk.values())]
            given = [settings[part] for part in self.audit]
            chunk[name] = finished(name, lambda: self._worst(name, candidates, y, start), given)
        for part in () if self.keep_images else chunk.values():
            part.pop("images", None)
        return chunk

    def _attack(
        self, name: str, x: Tensor, y: Tensor, eps: float, settings: dict[str, Any], start: int
    ) -> Tensor:
        if name == "clean":
            return x
        if name not in AUDIT:
            return stock_attack(name, self.target, x, y, eps, **settings)
        candidates = getattr(adaptive, name)(self.target, x, y, eps, **settings)
        # A query-only attacker has no draws left to choose with.
        if ATTACKS[name].sees == "logits":
            return candidates[0]
        return self._worst(name, [x, *candidates], y, start)

    def _worst(self, name: str, candidates: list[Tensor], y: Tensor, start: int) -> Tensor:
        """For each image, the candidate that is right least often; ties go to the least margin."""
        scores = []
        for candidate in candidates:
            # The same draws for each candidate, so that luck does not choose between them.
            with seeded(self.seed, "selection", name, start, model=self.target.model):
                scores.append(self.target.score(candidate, y, self.draws))
        correct, margins = map(torch.stack, zip(*scores, strict=True))
        choice = margins.masked_fill(correct > correct.amin(0), torch.inf).argmin(0)
        return torch.stack(candidates)[choice, torch.arange(len(y), device=y.device)]

    def _scored(
        self,
        name: str,
        x: Tensor,
        adversarial: Tensor,
        y: Tensor,
        eps: float,
        start: int,
        keep: bool,
    ) -> Tensors:
        self.target.require_finite()
        change = (adversarial - x).flatten(1)
        within_ball = not ATTACKS[name].bounded or change.abs().max() <= eps + 1e-6
        if not (within_ball and 0 <= adversarial.min() <= adversarial.max() <= 1):
            raise FloatingPointError(
                f"{name} returned images that are not within ε and [0, 1]. "
                "The model's gradients may not be finite."
            )
        with seeded(self.seed, "scoring", name, start, model=self.target.model):
            correct, _ = self.target.score(adversarial, y, self.draws)
        scored = {"correct": correct.cpu(), "distance": change.norm(dim=1).cpu()}
        return scored | ({"images": adversarial.cpu()} if keep else {})

    def _saved(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        if self.folder is None:
            return compute()
        path = self.folder / f"chunk-{key}.safetensors"
        try:
            return read_tensors(path, "attack state")[0]
        except FileNotFoundError:
            pass
        except DamagedFileError as error:
            notice(f"{error} Computing that part again.")
        tensors = compute()
        write_tensors(path, "attack state", tensors, {})
        return tensors
