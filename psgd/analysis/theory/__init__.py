"""A problem or a run, held against both papers' theorems."""
