"""ReiT: a random entangled token in each attention layer of a vision transformer, and its trainers.

To learn the method, read method/layer.py, method/derivation.py and training/objectives.py.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import reit_core.runtime.release  # noqa: F401  (it notes our files before any is loaded)

if TYPE_CHECKING:
    from reit_core.method.architectures import register_attention as register_attention
    from reit_core.method.backbones import build_classifier as build_classifier
    from reit_core.method.calibration import calibrate as calibrate
    from reit_core.method.calibration import term_sizes as term_sizes
    from reit_core.method.derivation import entangled_term as entangled_term
    from reit_core.method.derivation import s7_gradient as s7_gradient
    from reit_core.method.derivation import search_partner as search_partner
    from reit_core.method.entangle import entangle as entangle
    from reit_core.method.entangle import seed_tokens as seed_tokens
    from reit_core.method.entangle import token_mode as token_mode
    from reit_core.runtime.outputs import Outputs as Outputs
    from reit_core.training.checkpoints import load_checkpoint as load_checkpoint
    from reit_core.training.checkpoints import save_checkpoint as save_checkpoint
    from reit_core.training.loop import train as train

__version__ = "0.2.0"

# Imported on first use, so that `reit --help` does not wait for torch.
_HOMES = {
    "entangle": "method.entangle",
    "seed_tokens": "method.entangle",
    "token_mode": "method.entangle",
    "entangled_term": "method.derivation",
    "s7_gradient": "method.derivation",
    "search_partner": "method.derivation",
    "calibrate": "method.calibration",
    "term_sizes": "method.calibration",
    "register_attention": "method.architectures",
    "build_classifier": "method.backbones",
    "Outputs": "runtime.outputs",
    "train": "training.loop",
    "save_checkpoint": "training.checkpoints",
    "load_checkpoint": "training.checkpoints",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_HOMES[name]}:{name}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
