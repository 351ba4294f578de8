"""Make a finished run the shipped one: python tools/ship.py runs/cpu; make redraw

profile      records   weights
cpu          yes       all but those of `backbones`, so that any record can be checked or added to
pretrained   yes       none, as they are too large
quick        no        the first seed's, for the pictures of digits
"""

import argparse
import hashlib
import shutil
from pathlib import Path
from typing import Any

from reit_core.runtime.files import read_json
from reit_study.resources import DIGITS_CHECKPOINTS, SHIPPED_CHECKPOINTS, shipped_results
from reit_study.settings.profiles import ALL_NOTEBOOKS, profile_settings, recorded_settings

WITH_RECORDS = ("cpu", "pretrained")
WITH_WEIGHTS = {"cpu": ("table_s1", "audit", "ablations"), "quick": ("table_s1",)}


def ship(out: Path) -> None:
    for path in sorted((out / "results").glob("*.json")):
        index = read_json(path, "study")
        profile = index["settings"]["profile"]
        is_the_profile = recorded_settings(index["settings"]) == profile_settings(profile)
        has_its_data = index["data"] in ("CIFAR-10", "digits", None)
        if path.stem not in ALL_NOTEBOOKS or not is_the_profile or not has_its_data:
            print(f"Left out {path.stem}: it is not a paper notebook under an unchanged profile.")
            continue
        if profile in WITH_RECORDS:
            ship_records(path, index, shipped_results(profile))
        if path.stem in WITH_WEIGHTS.get(profile, ()):
            ship_weights(out, index)


def ship_records(path: Path, index: dict[str, Any], folder: Path) -> None:
    (folder / "records").mkdir(parents=True, exist_ok=True)
    shutil.copy(path, folder)
    for key in index["records"].values():
        shutil.copy(path.parent / "records" / f"{key}.json", folder / "records")
    drop_unused_records(folder)


def ship_weights(out: Path, index: dict[str, Any]) -> None:
    settings = index["settings"]
    folder = SHIPPED_CHECKPOINTS if settings["profile"] == "cpu" else DIGITS_CHECKPOINTS
    folder.mkdir(exist_ok=True)
    for key in index["records"].values():
        request = read_json(out / "results" / "records" / f"{key}.json", "record")["request"]
        if request["kind"] != "train":
            continue
        if folder == SHIPPED_CHECKPOINTS or request["seed"] == settings["seeds"][0]:
            weights = folder / f"{model_name(request, settings)}.safetensors"
            shutil.copyfile(out / "store" / key / "model.safetensors", weights)
    sums = (
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(folder.glob("*.safetensors"))
    )
    (folder / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")


def model_name(request: dict[str, Any], settings: dict[str, Any]) -> str:
    """The method, and whatever sets this model apart from the first seed's."""
    name = request["method"]
    if request["tokens"] and request["tokens"]["std"] != settings["std"]:
        name += f"_std{request['tokens']['std']:g}"
    if request["seed"] != settings["seeds"][0]:
        name += f"_seed{request['seed']}"
    return name


def drop_unused_records(folder: Path) -> None:
    indexes = (read_json(path, "study") for path in folder.glob("*.json"))
    used = {key for index in indexes for key in index["records"].values()}
    for path in (folder / "records").iterdir():
        if path.stem not in used:
            path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    ship(parser.parse_args().out)
