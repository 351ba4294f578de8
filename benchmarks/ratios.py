"""Time ReiT and the attacks against their baselines.

python benchmarks/ratios.py (on an idle machine)
"""

import argparse

import numpy as np

from reit_study.experiments.speed import speed_ratios
from reit_support.devices import choose_device, describe, true_float32
from reit_support.seeds import seeded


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
