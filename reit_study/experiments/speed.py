"""What ReiT costs, against baselines that are timed in turn with them."""

import copy
import statistics
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from reit_audit.duration import Job, seconds
from reit_core.method.entangle import entangle, token_mode
from reit_core.training.loop import take_step
from reit_core.training.settings import TrainSettings
from reit_core.training.step import Objective
from reit_study.report.wording import short_name
from reit_support.backbones.classifier import build_classifier
from reit_support.progress import progress_bar

# On a CPU, tokens for small batches are prepared in blocks. Single passes would hide that cost.
CONSECUTIVE_PASSES = 192


@dataclass
class Case:
    what: str
    against: str | None  # None for a count
    limit: float  # the target: the median is at most this
    measure: Callable[[], list[float]]


def speed_ratios(device: torch.device, backbones: list[str], rounds: int) -> list[dict[str, Any]]:
    """For each case, its value in every round and their median. `backbones` is a ViT and a Swin."""
    vit, swin = backbones
    return measured(_model_cases(device, vit, swin, rounds))


def measured(cases: list[Case]) -> list[dict[str, Any]]:
    rows = []
    with progress_bar("timing", len(cases), "case") as bar, torch.no_grad():
        for case in cases:
            ratios = [round(ratio, 4) for ratio in case.measure()]
            median = statistics.median(ratios)
            rows.append(
                {
                    "what": case.what,
                    "against": case.against or "(a count)",
                    "is_ratio": case.against is not None,
                    "limit": case.limit,
                    "target": f"≤ {case.limit:g}",
                    "median": median,
                    "holds": median <= case.limit,
                    "ratios": ratios,
                }
            )
            bar.update()
    return rows


def _model_cases(device: torch.device, vit: str, swin: str, rounds: int) -> list[Case]:
    x = torch.rand(64, 3, 32, 32, device=device)
    vits, swins = _pair(vit, device), _pair(swin, device)

    def inference(models: list[nn.Module], images: Tensor, count: int, times: int) -> list[float]:
        ours, stock = (partial(model, images) for model in models)
        return _in_turn(device, ours, stock, count, times)

    def memory() -> list[float]:
        ours, stock = (_peak_bytes(model, x) for model in vits)
        return [ours / stock]

    def training() -> list[float]:
        reit, plain = _pair(vit, device)
        ours, stock = _training_steps(reit, plain, x[:8])
        return _in_turn(device, ours, stock, max(rounds // 3, 1))

    large = partial(inference, images=x, count=2 * rounds, times=1)
    single = partial(inference, vits, x[:1], max(rounds // 5, 1), CONSECUTIVE_PASSES)
    vit_name, swin_name, plain = short_name(vit), short_name(swin), "the plain model"
    return [
        Case(f"{vit_name} inference, batch 64", plain, 1.03, partial(large, vits)),
        Case(f"{vit_name} inference, batch 1", plain, 1.15, single),
        Case(f"{swin_name} inference, batch 64", plain, 1.08, partial(large, swins)),
        Case(f"{vit_name} peak memory, batch 64", plain, 1.05, memory),
        Case(f"{vit_name} PGD-10 step, batch 8", "timm with torchattacks", 1.05, training),
    ]


def _pair(backbone: str, device: torch.device) -> list[nn.Module]:
    """ReiT and the plain model, with the same random weights."""
    plain = build_classifier(backbone, 10).to(device).eval()
    return [entangle(copy.deepcopy(plain), seed=0), plain]


def _in_turn(
    device: torch.device, job: Job, baseline: Job, rounds: int, times: int = 1
) -> list[float]:
    """Each round's ratio. The two take turns to go first, after one run each to warm up."""
    job()
    baseline()
    ratios = []
    for number in range(rounds):
        order = (job, baseline) if number % 2 else (baseline, job)
        taken = {each: seconds(device, each, times) for each in order}
        ratios.append(taken[job] / taken[baseline])
    return ratios


def _training_steps(reit: nn.Module, plain: nn.Module, x: Tensor) -> tuple[Job, Job]:
    y = torch.arange(len(x), device=x.device) % 10
    settings = TrainSettings()
    ours, theirs = (torch.optim.SGD(m.parameters(), 1e-3, momentum=0.9) for m in (reit, plain))
    objective, attack = Objective(reit.train(), settings), torchattacks.PGD(plain.train())

    @torch.enable_grad()
    def our_step() -> None:
        with token_mode(reit, "single"):
            take_step(objective, [ours], [(x, y)], settings.eps, 1 / len(x), 1.0)

    @torch.enable_grad()
    def stock_step() -> None:
        theirs.zero_grad()
        F.cross_entropy(plain(attack(x, y)), y).backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        theirs.step()

    return our_step, stock_step


class _LiveBytes(TorchFunctionMode):
    """The most bytes that new tensors held at once, on any device."""

    def __init__(self, old: set[int]) -> None:
        super().__init__()
        self.sizes, self.peak = dict.fromkeys(old, 0), 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        parts = result if isinstance(result, tuple) else [result]
        for storage in (part.untyped_storage() for part in parts if isinstance(part, Tensor)):
            if storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def _peak_bytes(model: nn.Module, x: Tensor) -> int:
    """Peak bytes of one pass, weights included."""
    weights = list(model.parameters())
    with _LiveBytes({weight.data_ptr() for weight in weights}) as live:
        model(x)
    return live.peak + sum(weight.nbytes for weight in weights)
