"""Opening a data file, plain or compressed, and saying what is wrong with one."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from psgd.errors import InputError

_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def format_suffix(path: Path) -> str:
    """`.csv` for both a.csv and A.CSV.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def opened(path: Path) -> Iterator[io.BufferedReader]:
    """The file, decompressed as its name says. A failure to open or to read it is an InputError."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"there is no file {path}") from None
    except EOFError:
        raise InputError(f"{path} is truncated: its compressed data ends early") from None
    except (OSError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}") from None


@contextmanager
def opened_text(path: Path) -> Iterator[io.TextIOWrapper]:
    """UTF-8 or UTF-16. Other bytes are escaped: they can only be in names, which stay distinct that way."""
    with opened(path) as file:
        yield io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "backslashreplace")


def line_error(path: Path, line: int, fault: str) -> InputError:
    return InputError(f"{path}, line {line}: {fault}")
