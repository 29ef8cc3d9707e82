"""Sweeps, speedups, reports, and a run held against the theory."""
