"""What ReiT costs, as ratios to a baseline that is timed in turn with it."""

import copy
import statistics
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torchattacks
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from reit_core.evaluation.session import SQUARE_BATCHES
from reit_core.evaluation.stock import stock_attack
from reit_core.evaluation.target import Target
from reit_core.method.backbones import build_classifier
from reit_core.method.derivation import searching_literally
from reit_core.method.layer import entangle
from reit_core.method.sampler import token_mode
from reit_core.runtime.devices import frozen, synchronize
from reit_core.runtime.progress import progress_bar
from reit_core.training.checkpoints import load_checkpoint
from reit_core.training.loop import take_step
from reit_core.training.objectives import Objective
from reit_core.training.settings import TrainSettings
from reit_study.resources import SHIPPED_CHECKPOINTS

Job = Callable[[], Any]


def speed_ratios(device: torch.device, backbones: list[str], rounds: int) -> list[dict[str, Any]]:
    """For each case, the ratio in every round and its median. `backbones` is a ViT and a Swin."""
    vit, swin = backbones
    x = torch.rand(64, 3, 32, 32, device=device)
    plain, reit = _pair(vit, device)
    plain_swin, reit_swin = _pair(swin, device)
    few = max(rounds // 3, 1)
    timed = partial(_interleaved, device)

    def literal() -> None:
        with searching_literally(reit):
            reit(x)

    def inference(ours: nn.Module, stock: nn.Module, images: Tensor, count: int) -> list[float]:
        return timed(partial(ours, images), partial(stock, images), count)

    stock = "stock timm"
    cases: list[tuple[str, str, str, Callable[[], list[float]]]] = [
        (
            f"{vit} inference, batch 64",
            stock,
            "≤ 1.05",
            partial(inference, reit, plain, x, 4 * rounds),
        ),
        (
            f"{vit} inference, batch 1",
            stock,
            "≤ 1.25",
            partial(inference, reit, plain, x[:1], 20 * rounds),
        ),
        (
            f"{swin} inference, batch 64",
            stock,
            "≤ 1.15",
            partial(inference, reit_swin, plain_swin, x, 4 * rounds),
        ),
        (
            f"{vit} literal search, batch 64",
            "the closed form",
            "≥ 15",
            lambda: timed(literal, partial(reit, x), few),
        ),
        (
            f"{vit} peak memory, batch 64",
            stock,
            "≤ 1.1",
            lambda: [_peak(reit, x) / _peak(plain, x)],
        ),
        (
            f"{vit} PGD-10 step, batch 32",
            "timm + torchattacks",
            "≤ 1.05",
            lambda: timed(*_steps(reit, plain, x[:32]), few),
        ),
        (
            "Square on the cpu model",
            "as many bare passes",
            "≤ 1.25",
            lambda: list(_square(device, few, 10 * rounds)),
        ),
    ]
    rows = []
    with progress_bar("timing", len(cases), "case") as bar, torch.no_grad():
        for what, against, target, measure in cases:
            ratios = [round(ratio, 4) for ratio in measure()]
            median, limit = statistics.median(ratios), float(target[2:])
            holds = median <= limit if target[0] == "≤" else median >= limit
            row = {"what": what, "against": against, "target": target, "median": median}
            rows.append(row | {"holds": holds, "ratios": ratios})
            bar.update()
    return rows


def _pair(backbone: str, device: torch.device) -> tuple[nn.Module, nn.Module]:
    plain = build_classifier(backbone, 10).to(device).eval()
    return plain, entangle(copy.deepcopy(plain), seed=0)


def _seconds(device: torch.device, job: Job) -> float:
    synchronize(device)
    start = time.perf_counter()
    job()
    synchronize(device)
    return time.perf_counter() - start


def _interleaved(device: torch.device, job: Job, baseline: Job, rounds: int) -> list[float]:
    ratios = []
    for number in range(rounds + 1):
        order = (job, baseline) if number % 2 else (baseline, job)
        seconds = {each: _seconds(device, each) for each in order}
        ratios.append(seconds[job] / seconds[baseline])
    return ratios[1:]  # the first round is a warm-up


def _steps(reit: nn.Module, plain: nn.Module, x: Tensor) -> tuple[Job, Job]:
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


def _square(device: torch.device, rounds: int, queries: int) -> Iterator[float]:
    """Smooth random images under the model's own labels, which drop out as real ones do."""
    model = load_checkpoint(SHIPPED_CHECKPOINTS / "reit.safetensors", seed=0).to(device)
    x = F.interpolate(torch.rand(256 * SQUARE_BATCHES, 3, 4, 4, device=device), 32, mode="bilinear")
    y, sizes = model(x).argmax(1), []
    with frozen(model):
        target = Target(model, 256, x[:8])
        target.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        for _ in range(rounds):
            sizes.clear()
            job = partial(stock_attack, "square", target, x, y, 8 / 255, n_queries=queries)
            attack, batches = _seconds(device, job), sum(sizes) // 256
            bare = sum(_seconds(device, partial(model, x[:256])) for _ in range(batches))
            yield attack / sum(sizes) / (bare / (256 * batches))


class _LiveBytes(TorchDispatchMode):
    """The most bytes that new tensors held at once, on any device."""

    def __init__(self, old: set[int]) -> None:
        super().__init__()
        self.sizes, self.peak = dict.fromkeys(old, 0), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        for storage in (t.untyped_storage() for t in tree_leaves(result) if isinstance(t, Tensor)):
            if storage.data_ptr() not in self.sizes:
                self.sizes[storage.data_ptr()] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage.data_ptr(), None)
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


def _peak(model: nn.Module, x: Tensor) -> int:
    """Peak bytes of one pass, weights included."""
    weights = list(model.parameters())
    with _LiveBytes({weight.data_ptr() for weight in weights}) as live:
        model(x)
    return live.peak + sum(weight.nbytes for weight in weights)
