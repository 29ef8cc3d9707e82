"""Starting ranks on this host, and sending them the problem. MPI is never loaded here."""
