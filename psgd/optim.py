"""Optimizers for a plain torch training loop."""

from psgd.pytorch.smg import SMG

__all__ = ["SMG"]
