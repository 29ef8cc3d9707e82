"""Refusing a problem that this host cannot hold, before any of it is made."""

import psutil

from psgd.errors import InputError


def check_fits_in_memory(cause: str, nbytes: int) -> None:
    total = psutil.virtual_memory().total
    if nbytes > total / 2:
        raise InputError(f"{cause} needs {nbytes / 1e9:,.1f} GB; the limit is half of this host's {total / 1e9:.1f} GB")
