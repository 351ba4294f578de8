"""Move the `deit` study's unfinished attacks between a run's store and this folder.

python pending/carry.py pack runs/deit      replace pending/store with the run's unfinished attacks
python pending/carry.py unpack runs/deit    put them into the run's store, to go on from them

Some of these attacks take a core most of a day, and only finished results are shipped. The
repository holds no CIFAR image, so a chunk's images are kept as their changes from the test images.
"""

import argparse
import lzma
import shutil
import tempfile
from pathlib import Path

import torch
from torch import Tensor

from reit_audit.resuming import KIND
from reit_core.runtime.files import read_tensors, write_atomically, write_tensors
from reit_study.experiments.models import data_of, first_images
from reit_study.experiments.store import BEGUN, WORK
from reit_study.settings.profiles import profile_settings

PACKED = Path(__file__).parent / "store"
IMAGE_KEYS = {"images", "replayed"}


def pack(store: Path, clean: Tensor) -> None:
    shutil.rmtree(PACKED, ignore_errors=True)
    for chunk in store.glob(f"attack-*/{WORK}/model-*/chunk-*.safetensors"):
        for path in (chunk.parents[2] / BEGUN, chunk.with_name("witness.json")):
            write_atomically(PACKED / path.relative_to(store), path.read_bytes())
        tensors, witness = read_tensors(chunk, KIND)
        for key in IMAGE_KEYS & tensors.keys():
            images = tensors[key]
            rows = torch.cdist(images.flatten(1), clean.flatten(1)).argmin(1)
            changes = images.double() - clean[rows].double()
            assert torch.equal(_changed(clean[rows], changes), images), f"{chunk} would be rounded"
            tensors |= {key: changes, f"{key} rows": rows}
        with tempfile.NamedTemporaryFile() as file:
            write_tensors(Path(file.name), KIND, tensors, witness)
            packed = lzma.compress(Path(file.name).read_bytes())
        write_atomically(PACKED / chunk.relative_to(store).with_suffix(".xz"), packed)


def unpack(store: Path, clean: Tensor) -> None:
    for path in PACKED.rglob("*.json"):
        write_atomically(store / path.relative_to(PACKED), path.read_bytes())
    for path in PACKED.rglob("*.xz"):
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(lzma.decompress(path.read_bytes()))
            tensors, witness = read_tensors(Path(file.name), KIND)
        for key in IMAGE_KEYS & tensors.keys():
            tensors[key] = _changed(clean[tensors.pop(f"{key} rows")], tensors[key])
        chunk = store / path.relative_to(PACKED).with_suffix(".safetensors")
        write_tensors(chunk, KIND, tensors, witness)


def _changed(clean: Tensor, changes: Tensor) -> Tensor:
    return (clean.double() + changes).float()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("action", choices=("pack", "unpack"))
    parser.add_argument("out", type=Path, help="the run's folder")
    parser.add_argument("--data", help="a folder with CIFAR-10, which is otherwise downloaded")
    arguments = parser.parse_args()
    settings = profile_settings("deit", data=arguments.data)
    test_images = first_images(data_of(settings).test, settings.images or 10_000)
    (pack if arguments.action == "pack" else unpack)(arguments.out / "store", test_images)
