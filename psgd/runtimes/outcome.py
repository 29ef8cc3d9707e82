"""How a run ended, in a form that can travel between processes."""

import traceback
from typing import Any, NamedTuple

from psgd.core.coordinator import DIVERGED, FAILED, INTERRUPTED
from psgd.core.objective import Weights
from psgd.errors import InputError, RunFailed, WriteFailed
from psgd.host import provenance
from psgd.runs.files import read_weights
from psgd.runs.first_weights import read_first_weights
from psgd.runs.folder import RunFolder, without_wrappers

REFUSED = "refused"  # bad input; a run folder, if there is one, calls it failed


class Outcome(NamedTuple):
    status: str
    reason: str = ""
    path: str | None = None
    config: dict[str, Any] | None = None
    summary: dict[str, Any] | None = None
    optimizer_state: Any = None  # for an optimizer that the user built
    is_disks_fault: bool = False

    @property
    def is_bad(self) -> bool:
        """Whether the run left no weights that are worth having."""
        return self.status in (DIVERGED, FAILED, REFUSED)


def failure(error: BaseException, rank: int) -> Outcome:
    if isinstance(error, InputError):
        return Outcome(REFUSED, f"{error} (rank {rank} on {provenance.host_name()})" if rank else str(error))
    if isinstance(error, WriteFailed):
        return Outcome(FAILED, f"{error}; make room there, and add --resume to go on", is_disks_fault=True)
    if type(error) is RunFailed:  # on another server, which has said why
        return Outcome(FAILED, str(error))
    if isinstance(error, KeyboardInterrupt):
        return Outcome(INTERRUPTED)
    return Outcome(
        FAILED,
        f"rank {rank} on {provenance.host_name()} failed:\n{''.join(traceback.format_exception(error)).rstrip()}",
    )


def weights_to_keep(outcome: Outcome, before_resume: Weights | None) -> Weights | None:
    """What the user's model should hold afterwards. After a bad run that is what it held before."""
    if outcome.path is None:
        return before_resume
    folder = RunFolder(outcome.path)
    if outcome.summary is None or outcome.summary["status"] in (DIVERGED, FAILED):
        return before_resume or without_wrappers(read_first_weights(folder))
    return without_wrappers(read_weights(folder.model))
