"""Does a search in float16 leave another float32 score?

python benchmarks/precision.py --data FOLDER_OF_CIFAR_10

Square and OnePixel search a shipped model in each precision, on the same random draws, and the
images that they find are scored in float32.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import default_collate

from reit_audit.attacks.onepixel import OnePixel
from reit_audit.attacks.square import Square
from reit_audit.target import margin
from reit_core import load_checkpoint
from reit_core.runtime.devices import choose_device, describe, frozen, true_float32
from reit_core.runtime.seeds import seeded
from reit_core.training.objectives import pgd
from reit_study import load_data
from reit_study.resources import SHIPPED_CHECKPOINTS

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution)
SCORING_DRAWS = 20


class SummedInFloat32(TorchDispatchMode):
    """Narrow products as a GPU forms them: sums in float32, rounded once. A CPU's own are slow."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket not in PRODUCTS or not args[0].is_cpu:
            return func(*args, **kwargs or {})
        wide = [value.float() if isinstance(value, Tensor) else value for value in args]
        return func(*wide, **kwargs or {}).to(args[0].dtype)


class InFloat16(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with SummedInFloat32(), torch.autocast(x.device.type, torch.float16):
            return self.model(x).float()


def scores_after(attack: Callable[..., Tensor], model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """Each image's float32 accuracy in percent."""
    with seeded("search", model=model):
        found = attack(x, y)
    with seeded("scoring", model=model):
        right = [model(found).argmax(1) == y for _ in range(SCORING_DRAWS)]
    return 100 * torch.stack(right).float().mean(0)


def in_doubt(model: nn.Module, x: Tensor, y: Tensor, safe: float) -> Tensor:
    """Leaves out the images that PGD is far from breaking, which would take most of the queries."""
    with torch.enable_grad(), frozen(model), seeded("doubt", model=model):
        parts = zip(x.split(256), y.split(256), strict=True)
        leads = [margin(model(pgd(model, *part, 8 / 255, 10)), part[1]) for part in parts]
    return torch.cat(leads) < safe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--method", default="vanilla", choices=["vanilla", "reit"])
    parser.add_argument("--attack", default="square", choices=["square", "onepixel"])
    parser.add_argument("--plain-stop", action="store_true", help="Square without its clearance")
    parser.add_argument("--images", type=int, default=2000)
    parser.add_argument("--queries", type=int, default=5000)
    parser.add_argument("--safe", type=float, default=0.05, help="a margin left by PGD, or inf")
    parser.add_argument("--device", default="auto")
    args = parser.parse_args()
    device = choose_device(args.device)
    model = load_checkpoint(SHIPPED_CHECKPOINTS / f"{args.method}.safetensors").to(device)
    test = load_data(args.data).test.head(args.images)
    x, y = (part.to(device) for part in default_collate([test[row] for row in range(len(test))]))
    rounded = InFloat16(model).eval()

    with torch.no_grad(), true_float32(device):
        searches = [OnePixel(model), OnePixel(rounded)]
        rows = torch.ones_like(y, dtype=torch.bool)
        if args.attack == "square":
            square = partial(Square, n_queries=args.queries)
            clears = args.method == "vanilla" and not args.plain_stop
            searches = [square(model), square(rounded, float16=clears)]
            rows = in_doubt(model, x, y, args.safe)
        exact, coarse = (scores_after(search, model, x[rows], y[rows]) for search in searches)
    change = torch.zeros(len(x), device=device).masked_scatter(rows, coarse - exact)
    print(f"{describe(device)}. {args.attack} on {args.method}: {rows.sum()} of {len(x)} images.")
    print(
        f"Float16 changes the float32 accuracy by {change.mean():+.2f} ± "
        f"{1.96 * change.std() / len(x) ** 0.5:.2f} points (95%, paired over images). "
        f"It is higher on {(change > 0).sum()} images and lower on {(change < 0).sum()}."
    )


if __name__ == "__main__":
    main()
