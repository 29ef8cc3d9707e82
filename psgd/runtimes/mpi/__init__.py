"""Real runs. Importing a module of this package may start MPI; no other package imports mpi4py."""
