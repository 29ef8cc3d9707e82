"""Asynchronous SGD on MPI, under a guaranteed delay bound.

The names in __init__.pyi are imported on first use, so that `import psgd` starts neither MPI nor torch.
"""

import lazy_loader

from psgd.version import VERSION

__version__ = VERSION
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
