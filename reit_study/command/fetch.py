"""`reit fetch`: download what a run needs."""

from reit_study.experiments.models import data_of
from reit_study.settings.profiles import Settings
from reit_support.backbones.classifier import timm_name
from reit_support.backbones.weights import find_weights


def fetch_command(settings: Settings, all_backbones: bool) -> None:
    for backbone in settings.backbones if all_backbones else [settings.backbone]:
        if settings.weights is not None:
            print(f"{backbone}: {find_weights(timm_name(backbone), settings.weights)}")
    data = data_of(settings)
    sizes = f"{len(data.train):,} training, {len(data.validation):,} validation"
    print(f"{data.name}: {sizes} and {len(data.test):,} test images. No network is needed now.")
