"""A run's options: declared, parsed and resolved."""
