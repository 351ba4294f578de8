"""Make a finished `cpu` study the shipped one: python tools/ship.py runs/cpu; make redraw"""

import argparse
import hashlib
import shutil
from pathlib import Path

from reit_core.runtime.files import read_json
from reit_study.resources import SHIPPED_CHECKPOINTS, SHIPPED_RESULTS
from reit_study.settings.profiles import NOTEBOOKS, profile_settings, recorded_settings

RECORDS = SHIPPED_RESULTS / "records"


def ship(out: Path) -> None:
    RECORDS.mkdir(parents=True, exist_ok=True)
    for path in sorted((out / "results").glob("*.json")):
        index = read_json(path, "study")
        is_the_profile = recorded_settings(index["settings"]) == profile_settings("cpu")
        if (
            path.stem not in NOTEBOOKS
            or not is_the_profile
            or index["data"] not in ("CIFAR-10", None)
        ):
            print(f"Left out {path.stem}: it is not a paper notebook's cpu profile on CIFAR-10.")
            continue
        shutil.copyfile(path, SHIPPED_RESULTS / path.name)
        for key in index["records"].values():
            shutil.copyfile(out / "results" / "records" / f"{key}.json", RECORDS / f"{key}.json")
            if path.stem == "table_s1" and key.startswith("train"):
                request = read_json(RECORDS / f"{key}.json", "record")["request"]
                if request["seed"] == index["settings"]["seeds"][0]:
                    weights = SHIPPED_CHECKPOINTS / f"{request['method']}.safetensors"
                    shutil.copyfile(out / "store" / key / "model.safetensors", weights)
    drop_unused_records()
    sums = (
        f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n"
        for path in sorted(SHIPPED_CHECKPOINTS.glob("*.safetensors"))
    )
    (SHIPPED_CHECKPOINTS / "SHA256SUMS").write_text("".join(sums), encoding="utf-8")


def drop_unused_records() -> None:
    indexes = (read_json(path, "study") for path in SHIPPED_RESULTS.glob("*.json"))
    used = {key for index in indexes for key in index["records"].values()}
    for path in RECORDS.iterdir():
        if path.stem not in used:
            path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    ship(parser.parse_args().out)
