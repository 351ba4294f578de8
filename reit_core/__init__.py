"""ReiT: a random entangled token in each attention layer of a vision transformer, and its trainers.

To learn the method, read method/layer.py, method/derivation.py and training/objectives.py.
"""

import lazy_loader

from reit_support import __version__ as __version__

# The names are listed in __init__.pyi. Each is imported on first use, so that `reit --help` does
# not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
