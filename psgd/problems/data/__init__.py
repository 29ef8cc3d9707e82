"""Readers of data files. Whatever is wrong with a file becomes one InputError that names it."""
