"""A run folder's names, and claiming one."""

import fcntl
import itertools
import os
import re
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from psgd.core.objective import plain_name
from psgd.errors import InputError
from psgd.options.declared import FIELDS, FORMAT_VERSION, Options
from psgd.runs.files import read_json
from psgd.runs.ledger import BLOCKS, FORMATS, SHARE


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.config = self.path / "config.json"
        self.summary = self.path / "summary.json"
        self.ledger = self.path / "ledger.csv"
        self.metrics = self.path / "metrics.csv"
        self.initial = self.path / "initial.safetensors"
        self.model = self.path / "model.safetensors"
        self.ema = self.path / "ema.safetensors"
        self.best = self.path / "best.safetensors"
        self.best_since_checkpoint = self.path / "best-since-checkpoint.safetensors"
        self.best_at_checkpoint = self.path / "best-at-checkpoint.safetensors"
        self.checkpoint = self.path / "checkpoint.safetensors"
        self.optimizer_log = self.path / "optimizer.jsonl"
        self.initial_optimizer = self.path / "initial-optimizer.safetensors"
        self._lock: int | None = None

    def bookmarks(self, version: int) -> Path:
        """Where a resume from that version took up each stream."""
        return self.path / f"streams-at-{version}.safetensors"

    @property
    def holds_run(self) -> bool:
        """config.json is the last file that a starting run writes."""
        return os.path.isfile(self.config)  # Path.is_file raises for a name that is too long

    def read_config(self) -> dict[str, Any]:
        if not self.holds_run:
            raise InputError(f"{self.path} is not a run folder: it has no {self.config.name}")
        config = read_json(self.config)
        found = config.get("format_version")
        if not isinstance(found, int) or not isinstance(config.get("options"), dict):
            raise InputError(f"{self.config} was not written by psgd")
        if found > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {found}, from a newer psgd; upgrade to open it")
        config = read_json(self.config, "problem", "data", "model", "libraries", "ranks", "earlier_stages")
        if strange := [name for name in config["options"] if name not in FIELDS]:
            raise InputError(f"{self.config} has the option {strange[0]!r}, which this psgd does not know")
        # A folder from before an option existed was run as that option's default.
        for stage in (config, *config["earlier_stages"]):
            stage["options"] = Options(tables="").record() | stage["options"] | {"format_version": found}
        if found == 1:
            config["model"] = without_wrappers(config["model"])
        return config

    def check_usable(self, resume: bool) -> None:
        """Refuse a folder whose contents a run would overwrite, or that cannot be made."""
        nearest = next(path for path in (self.path, *self.path.parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"--out {self.path}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"--out {self.path}: {nearest} is not writable")
        if nearest != self.path or (resume and (self.holds_run or self._holds_aborted_start())):
            return
        if self.holds_run:
            raise InputError(f"--out {self.path} already holds a run; choose another folder, or add --resume")
        if any(self.path.iterdir()):
            raise InputError(f"--out {self.path} already exists and is not empty; choose another folder")

    def claim(self, resume: bool) -> None:
        """Make the folder, and keep other runs out of it until `release` or this process's end."""
        self.check_usable(resume)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock = os.open(self.ledger, os.O_WRONLY | os.O_CREAT | (0 if resume else os.O_EXCL), 0o666)
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (FileExistsError, BlockingIOError):
            self.release()
            raise InputError(f"--out {self.path} is in use by another run") from None
        except OSError as error:
            if self._lock is None:  # otherwise the file system has no locks, as on some clusters
                raise InputError(f"--out {self.path} cannot be made: {error.strerror}") from None

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def remove(self, keeps_folder: bool) -> None:
        """The run's own files. Whatever else was put there stays."""
        with suppress(OSError):
            for file in vars(self).values():
                if isinstance(file, Path) and file != self.path:
                    file.unlink(missing_ok=True)
            if not keeps_folder:
                self.path.rmdir()

    def _holds_aborted_start(self) -> bool:
        """The ledger comes first, and has no rows until config.json is there."""
        if not self.ledger.is_file() or self.ledger.stat().st_size > 256 or self.model.exists():
            return False
        header = self.ledger.read_text(errors="replace").removesuffix("\n")
        names = {path.name.removesuffix(".partial") for path in self.path.iterdir()}
        later = {path.name for path in (self.summary, self.metrics, self.config)} if header else set()
        is_ours = ",".join(FORMATS).startswith(header.removesuffix(f",{BLOCKS}").removesuffix(f",{SHARE}"))
        return is_ours and names <= {self.ledger.name, self.initial.name, *later}


def without_wrappers(by_name: dict[str, Any]) -> dict[str, Any]:
    """Format version 1 named a compiled model's tensors as torch.compile does."""
    return {plain_name(name): item for name, item in by_name.items()}


def run_named_by(path: str) -> RunFolder:
    """The folder itself, or its ledger."""
    folder = RunFolder(path)
    return RunFolder(folder.path.parent) if folder.path.name == folder.ledger.name else folder


def fresh_path(problem_name: str | None) -> str:
    """A new, empty folder under runs/."""
    label = re.sub(r"\W+", "-", (problem_name or "run").rpartition(":")[2])
    stem = f"runs/{label}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        path = Path(stem if attempt == 1 else f"{stem}-{attempt}").absolute()
        if not os.path.lexists(path):
            RunFolder(path).check_usable(resume=False)
            try:
                path.mkdir(parents=True)
                break
            except FileExistsError:  # another run was started in the same second
                continue
    return str(path)
