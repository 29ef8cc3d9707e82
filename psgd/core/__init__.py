"""The algorithms, free of MPI, torch, clocks and files."""
