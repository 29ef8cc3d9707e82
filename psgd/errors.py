"""What psgd raises. The command line turns each into one message and an exit status."""

import difflib
from collections.abc import Iterable
from typing import Any


class PsgdError(Exception):
    """An error whose message says all there is to say."""


class InputError(PsgdError, ValueError):
    """An option, file, model or launch that cannot work."""


class RunFailed(PsgdError, RuntimeError):
    """A run that ended early. `run` is its `psgd.Run`, if it got as far as a run folder."""

    run: Any = None


class Diverged(RunFailed):
    """A loss or a gradient stopped being finite."""


class WriteFailed(RunFailed, OSError):
    """The run folder cannot be written, as on a full disk."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended a run. `run` is its `psgd.Run`, with the weights so far."""

    run: Any = None


class ReplayMismatch(PsgdError, RuntimeError):
    """A replay that did not rebuild the run's weights."""


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`, with the nearest one that is."""
    choices = list(known)
    by_letters = {choice.lstrip("-"): choice for choice in choices}  # the dashes would make any two flags alike
    nearest = difflib.get_close_matches(str(name).lstrip("-"), by_letters, n=1)
    advice = f"did you mean {by_letters[nearest[0]]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {kind} {name!r}; {advice}")
