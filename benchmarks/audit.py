"""`adaptive` beside AutoAttack's version for random models: accuracy left, and passes spent.

pip install --no-deps pyautoattack
python benchmarks/audit.py                                # the zoo
python benchmarks/audit.py --data FOLDER_OF_CIFAR_10      # the shipped ReiT

Both run at their defaults, and `evaluate` scores both on fresh draws. Each has a call of its own,
since an attack that is given beside `adaptive` would join its worst case.
"""

import argparse
import warnings
from typing import Any

import pandas as pd
from pyautoattack import AutoAttack
from torch import Tensor, nn

from reit_audit import Result, evaluate, paired_difference
from reit_audit.comparison import percent
from reit_core import load_checkpoint
from reit_core.runtime.progress import notice
from reit_study import load_data
from reit_study.experiments.zoo import BALLS, ZOO
from reit_study.report.tables import show
from reit_study.resources import SHIPPED_CHECKPOINTS

ZOO_DRAWS = 400  # so that scoring adds about 0.1 points of noise


def autoattack_rand(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    attack = AutoAttack(model, eps=eps, version="rand", seed=0)
    return attack.run_standard_evaluation(images, labels, batch_size=len(images))[0]


def with_a_third_class(model: nn.Module, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """AutoAttack's DLR loss needs three classes, so it is shown one that never wins."""
    padded = nn.Sequential(model, nn.ConstantPad1d((0, 1), -100.0))
    return autoattack_rand(padded, images, labels, eps)


def row(ours: Result, theirs: Result | None) -> dict[str, Any]:
    cells = {"ours": f"{100 * ours.accuracy:.1f}", "our passes": _passes(ours)}
    if theirs is None:
        return cells | {"AutoAttack": "cannot run"}
    return cells | {
        "AutoAttack": f"{100 * theirs.accuracy:.1f}",
        "its passes": _passes(theirs),
        "ours minus its": show(percent(paired_difference(ours, theirs)), "+.1f"),
    }


def _passes(result: Result) -> str:
    forward = result.spent["queries"] + result.spent["selection"]
    return f"{forward:,.0f} / {result.spent['gradients']:,.0f}"


def on_the_zoo(count: int) -> list[dict[str, Any]]:
    rows, ball = [], BALLS["Linf"]
    options: dict[str, Any] = {"eps": ball.eps, "draws": ZOO_DRAWS, "sanity": False}
    for name, build in ZOO.items():
        model = build()
        x, y = model.sample(count)
        ours, theirs = evaluate(model, x, y, attacks=["adaptive"], **options)["adaptive"], None
        if ours.gradient != "absent":
            theirs = evaluate(model, x, y, attacks={"rand": with_a_third_class}, **options)["rand"]
        truth = f"{100 * model.worst_case(x, y, ball):.1f}"
        rows.append({"defence": name, "worst case": truth} | row(ours, theirs))
        notice(f"{name}: {rows[-1]['ours']} against {rows[-1]['AutoAttack']}")
    return rows


def on_the_shipped_model(data: str, count: int) -> list[dict[str, Any]]:
    model = load_checkpoint(SHIPPED_CHECKPOINTS / "reit.safetensors")
    test = load_data(data).test.head(count)
    ours = evaluate(model, test, attacks=["adaptive"], sanity=False)["adaptive"]
    theirs = evaluate(model, test, attacks={"rand": autoattack_rand})["rand"]
    return [{"defence": "the shipped ReiT"} | row(ours, theirs)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="DIR", help="a local copy of CIFAR-10")
    parser.add_argument("--images", type=int, default=100)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    rows = (
        on_the_shipped_model(given.data, given.images) if given.data else on_the_zoo(given.images)
    )
    print("Accuracy in percent. Passes are forward / backward, for one image.")
    print(pd.DataFrame(rows).fillna("").to_string(index=False))
