"""Writing for a person. A closed or broken stream must not end a run."""

import sys
from contextlib import suppress
from typing import TextIO


def say(text: str, stream: TextIO | None) -> None:
    if stream is not None:
        with suppress(OSError, ValueError):
            encoding = getattr(stream, "encoding", None) or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def is_watched() -> bool:
    """Whether a person sees this process's standard error, in a terminal or a notebook, and not a log file."""
    return (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules
