"""The 12-epoch DeiT-T study, which lands piece by piece beside `deit` and will replace it.

python tools/deit_12.py train vanilla OUT     train, unless the weights are shipped
python tools/deit_12.py attack vanilla OUT    each attack that has no record yet

Each finished piece is copied into data/ under the name deit_12. When all are there, RECIPE becomes
the `deit` profile, and this file goes.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ship

from reit_study import Study, open_study, profile_settings
from reit_study.experiments.migrations import SETTINGS_FORMAT
from reit_study.experiments.models import Trained
from reit_study.experiments.records import shipped
from reit_study.resources import shipped_results
from reit_study.settings.profiles import PROFILES
from reit_support.files import write_json

NAME = "deit_12"
RECIPE = {
    "trainer": "n_fgsm",
    "epochs": 12,
    "restarts": (2, 6),
    "precision": "auto",
    "micro_batch": 32,
    "validation_images": 1000,
    "clean_images": 10_000,
    "images": 2000,
    "onepixel_images": 1000,
    "square_budgets": (10, 100, 300, 1000),
    "audit_images": 256,
    "audit_in_ball": True,
}


def train(method: str, out: Path, data: str | None) -> None:
    open_study(NAME, profile=NAME, out=out, data=data).train(method)
    ship.ship(out, NAME)


def attacks(study: Study, model: Trained) -> Iterator[tuple[Trained, str, int, dict[str, Any]]]:
    """The requests of `table_s1`, and then those of `audit`."""
    s = study.settings
    counts: dict[str, Any] = {"clean": s.clean_images, "eot_pgd20": s.images, "eot_pgd": s.images}
    counts |= {"onepixel": s.onepixel_images, "square": s.query_images}
    yield from ((model, name, count, {}) for name, count in counts.items())
    yield model, "square", s.count("released_code_images"), {"n_queries": 100}
    for budget in s.square_budgets:  # the record above answers for 100
        yield model, "square", counts["square"], {"n_queries": budget}
    for in_ball in ({}, {"in_ball": True}):
        yield model, "query_adaptive", s.count("query_audit_images"), in_ball
    yield model, "adaptive", s.audit_images, {}
    if model.method.name == "vanilla":  # which has less to do
        token = study.train("reit").at_inference(inference="token")
        yield from ((token, name, counts[name], {}) for name in ("clean", "eot_pgd20"))
        yield token, "square", s.count("released_code_images"), {"n_queries": 100}


def attack(method: str, out: Path, data: str | None) -> None:
    def opened() -> Study:
        shipped.cache_clear()  # so that it sees the records that have just been shipped
        return open_study(NAME, profile=NAME, out=out, data=data)

    study = opened()
    for model, name, count, given in attacks(study, study.train(method)):
        result = opened().attack(model, name, count, **given)
        print(f"{model.label} {model.changes} {name} {given}: {result.accuracy:.2%}", flush=True)
        ship.ship(out, NAME)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("stage", choices=["train", "attack"])
    parser.add_argument("method", choices=["vanilla", "reit"])
    parser.add_argument("out", type=Path, help="a folder for this method alone")
    parser.add_argument("--data", help="a local copy of CIFAR-10")
    given = parser.parse_args()
    PROFILES[NAME] = PROFILES["deit"] | RECIPE
    ship.WITH_RECORDS.append(NAME)
    ship.WITH_WEIGHTS.append(NAME)
    index = {"settings": profile_settings(NAME).portable() | SETTINGS_FORMAT, "records": {}}
    write_json(shipped_results(NAME) / "table_s1.json", "study", index | {"data": "CIFAR-10"})
    (train if given.stage == "train" else attack)(given.method, given.out, given.data)
