from .method.architectures import register_attention as register_attention
from .method.calibration import calibrate as calibrate
from .method.calibration import term_sizes as term_sizes
from .method.derivation import entangled_term as entangled_term
from .method.derivation import s7_gradient as s7_gradient
from .method.derivation import search_partner as search_partner
from .method.entangle import entangle as entangle
from .method.entangle import seed_tokens as seed_tokens
from .method.entangle import token_mode as token_mode
from .support import DamagedFileError as DamagedFileError
from .support import OutOfTime as OutOfTime
from .support import Outputs as Outputs
from .support import WeightsWarning as WeightsWarning
from .support import build_classifier as build_classifier
from .training.checkpoints import CheckpointWarning as CheckpointWarning
from .training.checkpoints import load_checkpoint as load_checkpoint
from .training.checkpoints import save_checkpoint as save_checkpoint
from .training.loop import train as train

__version__: str
