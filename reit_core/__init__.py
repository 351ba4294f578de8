"""Random entangled tokens for vision transformers, and the tools to test whether they help."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from reit_core.aliases import Aliases

if TYPE_CHECKING:
    from reit_core.data.datasets import load_data as load_data
    from reit_core.evaluation.catalog import Attack as Attack
    from reit_core.evaluation.comparison import compare as compare
    from reit_core.evaluation.curves import accuracy_curve as accuracy_curve
    from reit_core.evaluation.evaluate import evaluate as evaluate
    from reit_core.evaluation.results import Result as Result
    from reit_core.evaluation.results import paired_difference as paired_difference
    from reit_core.method.architectures import register_attention as register_attention
    from reit_core.method.backbones import build_classifier as build_classifier
    from reit_core.method.calibration import calibrate as calibrate
    from reit_core.method.calibration import term_sizes as term_sizes
    from reit_core.method.layer import entangle as entangle
    from reit_core.method.sampler import seed_tokens as seed_tokens
    from reit_core.method.sampler import token_mode as token_mode
    from reit_core.method.tokens import entangled_term as entangled_term
    from reit_core.method.tokens import s7_gradient as s7_gradient
    from reit_core.method.tokens import search_partner as search_partner
    from reit_core.training.checkpoints import load_checkpoint as load_checkpoint
    from reit_core.training.checkpoints import save_checkpoint as save_checkpoint
    from reit_core.training.loop import train as train

__version__ = "0.1.0"

sys.meta_path.append(Aliases())

# Imported on first use, so that `reit --help` does not wait for torch.
_HOMES = {
    "Attack": "evaluation.catalog",
    "Result": "evaluation.results",
    "accuracy_curve": "evaluation.curves",
    "build_classifier": "method.backbones",
    "entangle": "method.layer",
    "entangled_term": "method.tokens",
    "evaluate": "evaluation.evaluate",
    "load_checkpoint": "training.checkpoints",
    "load_data": "data.datasets",
    "paired_difference": "evaluation.results",
    "s7_gradient": "method.tokens",
    "save_checkpoint": "training.checkpoints",
    "search_partner": "method.tokens",
    "seed_tokens": "method.sampler",
    "token_mode": "method.sampler",
    "calibrate": "method.calibration",
    "term_sizes": "method.calibration",
    "register_attention": "method.architectures",
    "compare": "evaluation.comparison",
    "train": "training.loop",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'reit_core' has no attribute {name!r}")
    return getattr(import_module(f"reit_core.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
