"""A problem or a run, held against both papers' theorems."""

from psgd.analysis.theory.findings import theory

__all__ = ["theory"]
