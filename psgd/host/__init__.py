"""This machine: threads, affinity, memory, and what a launcher has said."""
