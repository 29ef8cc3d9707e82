"""Grids of runs: from a sweep file to its cells, their folders and their results."""
