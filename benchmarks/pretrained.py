"""What is left of a pretrained model's features after the patch adaptation, and after `entangle`.

python benchmarks/pretrained.py [--backbone NAME] [--weights FILE] [--data DIR]
"""

import argparse

import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor, nn

from reit_core import build_classifier, entangle, load_data, token_mode
from reit_core.runtime.seeds import seeded


@torch.no_grad()
def features(model: nn.Module, images: Tensor) -> Tensor:
    return torch.cat([model(batch / 255) for batch in images.split(50)])


def main(backbone: str, weights: str, source: str, count: int) -> None:
    data = load_data(source)
    fitted, scored = data.train.head(count), data.validation.head(count)
    assert isinstance(fitted.images, Tensor) and isinstance(scored.images, Tensor)
    variants = {
        "random weights": (None, 0.0),
        "pretrained, adapted": (weights, 0.0),
        "entangled, σ = 1e-6 (the biases' part of R)": (weights, 1e-6),
        "entangled, σ = 0.01": (weights, 0.01),
        "entangled, σ = 0.1": (weights, 0.1),
    }
    print(f"Accuracy of a linear probe, fitted for each row on {len(fitted)} training images")
    for label, (start, std) in variants.items():
        with seeded("probe"):
            model = build_classifier(
                backbone, data.classes, statistics=data.statistics, weights=start
            )
        model.backbone.reset_classifier(0)  # type: ignore[operator]
        entangle(model.eval(), std=std, seed=0)
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, max_iter=1000))
        with token_mode(model, "single"):  # as training begins
            probe.fit(features(model, fitted.images), fitted.labels)
            accuracy = probe.score(features(model, scored.images), scored.labels)
        print(f"{label:<46}{accuracy:.1%} of {len(scored)} validation images", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="deit_t")
    parser.add_argument("--weights", default="timm")
    parser.add_argument("--data", default="cifar10")
    parser.add_argument("--images", type=int, default=500)
    args = parser.parse_args()
    main(args.backbone, args.weights, args.data, args.images)
