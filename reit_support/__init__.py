"""What any long PyTorch job needs. Nothing here imports our other packages.

backbones/                     plain classifiers from timm, and their pretrained weights
classifiers, modes, devices    running a user's model: its logits, its mode and its precision
batches                        reading a user's images and labels
seeds, ranks                   repeatable randomness, and the processes of a torchrun job
files, outputs                 files that we read again, and files that the user reads
identity, reach, release       whether a stored result may be reused
progress, stopping, settings   progress bars, time limits, and reading the values that users type
"""

import reit_support.release  # noqa: F401  (it reads our files now, before any can be edited)

__version__ = "0.4.0"
