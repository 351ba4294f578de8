"""Time ReiT and the attacks against their baselines.

python benchmarks/ratios.py (on an idle machine)
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reit_audit.attacks.ball import Ball
from reit_audit.attacks.table import ATTACKS
from reit_audit.duration import seconds
from reit_audit.examination import look
from reit_audit.session import FULL_BATCHES
from reit_audit.target import Target
from reit_study import load_shipped
from reit_study.experiments.speed import Case, measured, speed_ratios
from reit_support.devices import choose_device, describe, true_float32
from reit_support.modes import frozen
from reit_support.seeds import seeded

EPS, ATTACK_BATCH = 8 / 255, 256

Attack = Callable[[Target, Tensor, Tensor], Any]


def _attack_cases(device: torch.device, rounds: int) -> list[Case]:
    """Fewer rounds also make each of them shorter."""
    model = load_shipped("cpu/reit", seed=0).to(device)
    few, pixel_images = max(rounds // 5, 1), min(20 * rounds, 256)

    def onepixel(target: Target, x: Tensor, y: Tensor) -> None:
        ATTACKS["onepixel"].run(target, x, y, Ball(EPS), ATTACKS["onepixel"].defaults)

    def square(target: Target, x: Tensor, y: Tensor) -> None:
        ATTACKS["square"].run(target, x, y, Ball(EPS), {"n_queries": 2 * rounds})

    def probes(target: Target, x: Tensor, y: Tensor) -> None:
        ATTACKS["wide_probes"].run(target, x, y, Ball(EPS), ATTACKS["wide_probes"].defaults)

    def calls() -> list[float]:
        return [len(_attacked(device, model, onepixel, pixel_images)[1])]

    def overhead(attack: Attack, images: int) -> Callable[[], list[float]]:
        return lambda: list(_against_bare_passes(device, model, attack, images, few))

    bare = "the model's passes alone"
    return [
        Case(f"OnePixel, {pixel_images} images: model calls", None, 250, calls),
        Case(f"OnePixel, {pixel_images} images", bare, 1.3, overhead(onepixel, pixel_images)),
        Case("Square", bare, 1.15, overhead(square, FULL_BATCHES * ATTACK_BATCH)),
        Case("wide probes", bare, 1.15, overhead(probes, max(rounds // 10, 1))),
    ]


def _attacked(
    device: torch.device, model: nn.Module, attack: Attack, images: int
) -> tuple[float, list[int]]:
    """An attack's seconds, and the size of each batch that it gave the model.

    The images are smooth and random, under the model's own labels. They drop out as real ones do.
    """
    x = F.interpolate(torch.rand(images, 3, 4, 4, device=device), 32, mode="bilinear")
    y, sizes = model(x).argmax(1), []
    with frozen(model):
        target = look(Target(model, ATTACK_BATCH, x), x)
        with model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0]))):
            return seconds(device, partial(attack, target, x, y)), sizes


def _against_bare_passes(
    device: torch.device, model: nn.Module, attack: Attack, images: int, rounds: int
) -> Iterator[float]:
    """The attack's time over that of as many images in full batches, with nothing around them."""
    bare_pass = partial(model, torch.rand(ATTACK_BATCH, 3, 32, 32, device=device))
    bare_pass()
    for _ in range(rounds):
        taken, sizes = _attacked(device, model, attack, images)
        batches = sum(sizes) / ATTACK_BATCH
        yield taken / (batches * seconds(device, bare_pass, max(round(batches), 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument(
        "--backbones", nargs=2, default=["deit_t", "swin_t"], metavar=("VIT", "SWIN")
    )
    args = parser.parse_args()
    device = choose_device(args.device)
    with seeded("benchmark"), true_float32(device):
        rows = speed_ratios(device, args.backbones, args.rounds)
        rows += measured(_attack_cases(device, args.rounds))
    print(f"{describe(device)}. Case, baseline, and the median ratio with its quartiles.")
    for row in rows:
        low, high = np.quantile(row["ratios"], [0.25, 0.75])
        print(
            f"{row['what']:<35}{row['against']:<21}{row['median']:7.3f} "
            f"({low:.3f} to {high:.3f})  target {row['target']}: "
            f"{'holds' if row['holds'] else 'MISSED'}"
        )


if __name__ == "__main__":
    main()
