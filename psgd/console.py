"""Writing for a person. A closed or broken stream must not end a run."""

from contextlib import suppress
from typing import TextIO


def say(text: str, stream: TextIO | None) -> None:
    if stream is not None:
        with suppress(OSError, ValueError):
            print(text, file=stream, flush=True)
