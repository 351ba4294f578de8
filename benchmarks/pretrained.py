"""What `entangle` and `calibrate` leave of a pretrained model's features, with no training.

python benchmarks/pretrained.py --backbone dinov2_s --weights facebook/dinov2-small --image-size 56
"""

import argparse
from collections.abc import Callable

import torch
import torch.nn.functional as F
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from reit_core import build_classifier, calibrate, entangle, term_sizes
from reit_study import load_data

CALIBRATION_IMAGES = 64


@torch.no_grad()
def features(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch) for batch in images.split(50)])


def main(backbone: str, weights: str, source: str, count: int, image_size: int = 32) -> None:
    data = load_data(source, validation_images=max(count, 1000))
    fitted, scored = data.train.head(count), data.validation.head(count)
    assert isinstance(fitted.images, Tensor) and isinstance(scored.images, Tensor)
    fitted_images, scored_images = (
        F.interpolate(images / 255, image_size, mode="bilinear")
        for images in (fitted.images, scored.images)
    )
    sample = fitted_images[:CALIBRATION_IMAGES]
    model = build_classifier(
        backbone, data.classes, image_size=image_size, statistics=data.statistics, weights=weights
    ).eval()
    model.backbone.reset_classifier(0)  # type: ignore[operator]
    variants: dict[str, Callable[[], object]] = {
        "plain": lambda: entangle(model, std=0),
        "as published": lambda: entangle(model, seed=0),
        "σ = 0.01": lambda: entangle(model, std=0.01, step_size=0.001, seed=0),
        "bias=False": lambda: entangle(model, bias=False, seed=0),
        "calibrated": lambda: calibrate(entangle(model, seed=0), sample),
    }
    print(f"A linear probe, fitted on {len(fitted)} images and scored on {len(scored)} others")
    print(f"{'':<16}{'accuracy':<12}{'two draws differ by':<24}R over the layer's output")
    for label, change in variants.items():
        change()
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        probe.fit(features(model, fitted_images), fitted.labels)
        first = features(model, scored_images)
        accuracy = probe.score(first, scored.labels)
        second = features(model, scored_images[:200])
        difference = (first[:200] - second).norm() / second.norm()
        sizes = list(term_sizes(model, sample).values()) or [0.0]
        span = f"{min(sizes):.2f} to {max(sizes):.2f}"
        print(f"{label:<16}{accuracy:<12.1%}{difference:<24.1%}{span}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="deit_t")
    parser.add_argument("--weights", default="timm")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--images", type=int, default=500)
    parser.add_argument("--image-size", type=int, default=32)
    args = parser.parse_args()
    main(args.backbone, args.weights, args.data, args.images, args.image_size)
