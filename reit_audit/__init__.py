"""Attack any image classifier, random or not, and say how much of its accuracy is left."""

import lazy_loader

from reit_support import __version__ as __version__

# The names are listed in __init__.pyi. Each is imported on first use, so that `reit --help` does
# not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
