"""Peak memory of one epoch from an image folder, at N and at 10 N images.

python benchmarks/streaming.py (Linux only, as it reads /proc)
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image


def make_folder(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for number in range(count + 20):
        path = folder / ("train" if number < count else "val") / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = generator.integers(0, 256, (15, 20, 3), dtype=np.uint8)
        Image.fromarray(pixels).resize((320, 240)).save(path)


def family_megabytes(pid: int) -> float:
    """Anonymous resident memory of a process and its workers."""
    with suppress(OSError, IndexError):  # it may end while we look
        own = Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return int(own) / 1024 + sum(family_megabytes(int(child)) for child in children)
    return 0.0


def peak_megabytes(count: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        make_folder(Path(folder, "data"), count)
        command = [
            sys.executable,
            "-m",
            "reit_study",
            "train",
            "--method",
            "reit",
            "--data",
            "data",
        ]
        command += ["--profile", "cpu", "--set", "dataset=imagenette", "workers=2", "epochs=1"]
        command += ["trainer=natural", "batch_size=32", "validation_images=32", "crop_padding=4"]
        environment = os.environ | {"XDG_CACHE_HOME": folder}
        run = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        peak = 0.0
        while run.poll() is None:
            peak = max(peak, family_megabytes(run.pid))
            time.sleep(0.1)
        if run.returncode:
            raise SystemExit(run.returncode)
    return peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=1000)
    images = parser.parse_args().images
    for count in (images, 10 * images):
        whole = count * 3 * 224**2 / 2**20
        print(f"{count:,} images: peak {peak_megabytes(count):,.0f} MB ({whole:,.0f} MB of pixels)")
