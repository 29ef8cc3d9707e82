"""What moves the bytes and supplies the order of arrivals: MPI, a virtual clock, or a ledger."""
