"""The settings under which earlier releases wrote the files in tests/data."""

import torch

import reit_core

SETTINGS = {
    "backbone": "swin_micro",
    "optimizer": "sgd",
    "epochs": 2,
    "train_images": 128,
    "batch_size": 32,
    "validation_images": 8,
    "draws": 2,
}
RECIPE = {"trainer": "fgsm", "eps": 0.1, "epochs": 2, "batch_size": 32, "lr": 0.05, "flip": False}
EVALUATION = {"attacks": ["clean", "pgd"], "eps": 0.02, "draws": 2, "batch_size": 4}


def small_model():
    torch.manual_seed(0)
    shape = {"embed_dim": 12, "depth": 1, "statistics": ([0.3], [0.38])}
    return reit_core.build_classifier("vit_micro", 10, image_size=8, **shape)
