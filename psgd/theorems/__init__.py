"""The papers' formulas, their constants, and estimates of those."""
