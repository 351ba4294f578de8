"""Copy a run's results into data/, as far as they have finished.

python tools/ship.py runs/deit

profile      records   weights
cpu, deit    yes       those trained by the profile's own recipe, so not those of `backbones`
pretrained   yes       none, as they are too large
quick        no        the first seed's, for the pictures of digits
"""

import argparse
import hashlib
import shutil
from pathlib import Path
from typing import Any

from reit_core.training.checkpoints import checkpoint_settings
from reit_study.experiments.methods import BUILT_IN
from reit_study.experiments.migrations import read_entry, recorded_settings
from reit_study.experiments.requests import Record, request_id, training_request
from reit_study.experiments.store import CHECKPOINT, RECORD
from reit_study.resources import shipped_checkpoints, shipped_results
from reit_study.settings.profiles import ALL_NOTEBOOKS, PROFILES, profile_settings
from reit_support.files import read_json

WITH_RECORDS = ["cpu", "deit", "pretrained"]
WITH_WEIGHTS = ["cpu", "deit", "quick"]
DATA_NAMES = ("CIFAR-10", "digits", None)


def ship(out: Path, profile: str) -> None:
    """Ship the finished notebooks, and every result on a model of the profile's own recipe."""
    stored = sorted((out / "store").glob(f"*/{RECORD}"), key=lambda path: path.stat().st_mtime)
    newest = {request_id(record["request"]): record for record in map(read_entry, stored)}
    trainings = [r for r in newest.values() if _is_a_training_of(profile, r, out / "store")]
    if profile in WITH_WEIGHTS:
        _ship_weights(trainings, out / "store", profile)
    if profile not in WITH_RECORDS:
        return
    folder = shipped_results(profile)
    (folder / "records").mkdir(parents=True, exist_ok=True)
    for path, index in _finished_notebooks(out, profile):
        shutil.copy(path, folder)
        for key in index["records"].values():
            shutil.copy(path.parent / "records" / f"{key}.json", folder / "records")
    shipped_trainings = map(read_entry, folder.glob("records/train-*.json"))
    weights = {record["result"]["weights"] for record in (*trainings, *shipped_trainings)}
    on_those = [r for r in newest.values() if r["inputs"].get("the weights", [None])[0] in weights]
    for key in (record["key"] for record in (*trainings, *on_those)):
        shutil.copy(out / "store" / key / RECORD, folder / "records" / f"{key}.json")
    _drop_replaced_records(folder, newest)
    print(f"{folder} has {len(list(folder.glob('records/*.json')))} records.")


def model_name(request: dict[str, Any], settings: dict[str, Any]) -> str:
    """The method, and whatever sets this model apart from the first seed's."""
    name = request["method"]
    if request["tokens"] and request["tokens"]["std"] != settings["std"]:
        name += f"_std{request['tokens']['std']:g}"
    if request["seed"] != settings["seeds"][0]:
        name += f"_seed{request['seed']}"
    return name


def _is_a_training_of(profile: str, record: Record, store: Path) -> bool:
    """Whether it has the profile's data and settings, but for the seed and σ."""
    request = record["request"]
    if request["kind"] != "train" or request["method"] not in BUILT_IN:
        return False
    changes = {"std": request["tokens"]["std"]} if request["tokens"] else {}
    settings = profile_settings(profile, **changes)
    own = training_request(request["method"], request["seed"], settings)
    data_name = checkpoint_settings(store / record["key"] / CHECKPOINT)["data_name"]
    return request_id(own) == request_id(request) and data_name in DATA_NAMES


def _finished_notebooks(out: Path, profile: str) -> list[tuple[Path, dict[str, Any]]]:
    found = []
    for path in sorted((out / "results").glob("*.json")):
        index = read_json(path, "study")
        is_the_profile = recorded_settings(index["settings"]) == profile_settings(profile)
        if path.stem in ALL_NOTEBOOKS and is_the_profile and index["data"] in DATA_NAMES:
            found.append((path, index))
        else:
            print(f"Left out {path.stem}: it is not a paper notebook under an unchanged {profile}.")
    return found


def _ship_weights(trainings: list[Record], store: Path, profile: str) -> None:
    folder, settings = shipped_checkpoints(profile), profile_settings(profile).portable()
    folder.mkdir(parents=True, exist_ok=True)
    for record in trainings:
        name = model_name(record["request"], settings)
        if profile in WITH_RECORDS or name == record["request"]["method"]:
            shutil.copyfile(store / record["key"] / CHECKPOINT, folder / f"{name}.safetensors")
    sums = (
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(folder.glob("*.safetensors"))
    )
    (folder / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")


def _drop_replaced_records(folder: Path, newest: dict[str, Record]) -> None:
    """Those that no notebook uses, and for whose request the run has another record."""
    indexes = (read_json(path, "study") for path in folder.glob("*.json"))
    used = {key for index in indexes for key in index["records"].values()}
    for path in folder.glob("records/*.json"):
        other = newest.get(request_id(read_entry(path)["request"]))
        if path.stem not in used and other is not None and other["key"] != path.stem:
            path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--profile", choices=PROFILES, help="by default, the folder's name")
    arguments = parser.parse_args()
    if (name := arguments.profile or arguments.out.resolve().name) not in PROFILES:
        parser.error(f"{name} is not the name of a profile, so give --profile")
    ship(arguments.out, name)
