"""The parts of reit_support that users of ReiT need. `reit_core` offers them under its own name."""

from reit_support.backbones.classifier import build_classifier
from reit_support.backbones.weights import WeightsWarning
from reit_support.files import DamagedFileError
from reit_support.outputs import Outputs
from reit_support.stopping import OutOfTime

__all__ = ["DamagedFileError", "OutOfTime", "Outputs", "WeightsWarning", "build_classifier"]
