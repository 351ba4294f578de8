"""The published defences by name, so that a request can say which one goes round a model."""

from collections.abc import Callable

from torch import nn

from reit_audit.defences import AAA, FeatureNoise, LogitNoise, PixelNoise, ResizeAndPad
from reit_support.settings import unknown


def _noise_after_each_block(model: nn.Module, std: float) -> nn.Module:
    blocks = [module for module in model.modules() if hasattr(module, "attn")]
    return FeatureNoise(model, std, blocks)


DEFENCES: dict[str, Callable[[nn.Module, float], nn.Module]] = {
    "pixel noise": PixelNoise,
    "feature noise": _noise_after_each_block,
    "resize and pad": ResizeAndPad,
    "logit noise": LogitNoise,
    "AAA": AAA,
}


def defended(model: nn.Module, name: str, strength: float) -> nn.Module:
    """The model inside the named defence, in eval mode."""
    if name not in DEFENCES:
        raise ValueError(unknown("defence", name, DEFENCES))
    return DEFENCES[name](model, strength).eval()
