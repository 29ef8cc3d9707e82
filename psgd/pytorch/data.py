"""A torch problem's data, in whichever form it was given, as the jobs, the trials and the evaluations see it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from psgd.core.fingerprint import digest
from psgd.core.sampling import Batch, Feed, Rows, evaluation_rows
from psgd.errors import InputError
from psgd.options.declared import FIELDS, Options, flag_name
from psgd.pytorch.batches import Batches, repeatable_digest
from psgd.pytorch.contents import Contents, copied_apart
from psgd.pytorch.loaders import Drawn, Loader
from psgd.pytorch.loading import LoadedFeed, Source
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.seeding import seeded
from psgd.pytorch.shards import Shards
from psgd.pytorch.streams import batches_of_stream, is_stream
from psgd.pytorch.tensors import to_arrays

_STREAMS_EVALUATED_EVERY = "1000"  # updates
_DIGESTED_DRAWS = 64  # batches


class Part(Protocol):
    """The training data or the test data."""

    samples: int
    has_rows: bool  # so that any of them make a batch

    def __getitem__(self, rows: np.ndarray) -> Any:
        """Their batch, or where batches are fixed, the one that has the first of them."""

    def split(self, rows: np.ndarray | None, size: int) -> Iterable[Rows]:
        """These rows or all, in batches. Where those are fixed, they have about as many rows."""

    def fingerprint(self) -> str: ...


def batch_of(part: Part, rows: Rows) -> Any:
    return rows.make() if isinstance(rows, Batch) else part[rows]


class TorchData:
    def __init__(self, problem: TorchProblem, options: Options, shards: Shards | None) -> None:
        """`options` then has those that the data settles, and `notices` what the user would not expect."""
        self._problem, self._shards, self.options, self.notices = problem, shards, options, list[str]()
        self._source: Source | None = None
        self._drawn: Drawn | None = None
        self.train = self._own_shards(shards) if shards else self._shared()
        self.test = self._test_part()
        self.samples = self.train.samples
        self.is_plain = isinstance(self.train, _ByRow) and self.train.batches.is_plain  # no code of the user's runs
        parts = {"train_data": self.train, "test_data": self.test}
        self._parts = {name: part for name, part in parts.items() if part is not None}
        self._contents = Contents({name: getattr(part, "dataset", None) for name, part in self._parts.items()})

    @property
    def users(self) -> Any:
        """The training data, as `before_job` gets it."""
        return self._shards.in_use if self._shards else self._problem.train_data

    def feed(self, by_options: Callable[[], Feed]) -> Feed:
        options = self.options
        if self._shards:
            return self._shards.feed(options)
        draws = self._drawn or by_options()
        if not self._source or self.is_plain:
            return draws
        return LoadedFeed(draws, self._source, options.seed, len(draws.sizes) == options.workers)

    def fingerprint(self) -> dict[str, str]:
        """Of a Dataset it reads a few samples, and digests what that holds in memory for each row."""
        with self._contents.noting_caches():
            digests = {name: part.fingerprint() for name, part in self._parts.items()}
        return digests | self._contents.stored_rows() if self.options.format_version > 1 else digests

    def attributes(self) -> dict[str, Any]:
        return self._contents.attributes()

    def owners(self) -> list[object]:
        return [owner for _, owner in self._contents.owners()]

    def labels(self) -> np.ndarray:
        assert isinstance(self.train, _ByRow)
        return self.train.batches.labels()

    def trial_batch(self, rows: int, seed: int) -> Any:
        return self.train[evaluation_rows(self.samples, rows, seed)]

    def _shared(self) -> Part:
        problem, options = self._problem, self.options
        if (loader := problem.train_loader) is None:
            return _ByRow(Batches(problem.train_data, problem.collate_fn, problem.float_dtype))
        if loader.batch_size:
            loader = loader._replace(batch_size=options.batch_size, drop_last=options.drop_last)
        self._source = source = Source(problem.train_data, loader, problem)
        if loader.processes and problem.before_job and not source.is_plain:
            self.notices.append("each job loads its own batch, since num_workers' processes would miss before_job")
        if loader.sampling and source.by_row:
            return _ByRow(source.by_row, source)
        self._drawn = drawn = Drawn(loader, problem.train_data, options.seed)
        self._leave_to("the DataLoader's sampler", sampling=FIELDS["sampling"].default)
        if not loader.batch_size:
            self._leave_to("the DataLoader's sampler", batch_size=drawn.size_of(drawn.first_epoch[0]), drop_last=False)
        if options.partition != "shared" or options.from_theorem:
            raise InputError(
                "the DataLoader's sampler chooses the rows, which a --partition, local-smg or a theorem's step cannot "
                "follow; pass its data set, or give each worker its own with train_data=lambda shard, shards: ..."
            )
        return _as_drawn(source, drawn.first_epoch, drawn.size_of)

    def _own_shards(self, shards: Shards) -> Part:
        options, surveys = self.options, shards.surveys
        if options.partition not in ("shared", "own", "streams") or options.from_theorem:
            raise InputError("train_data makes its own shards, and takes neither a --partition nor a theorem's step")
        if size := surveys[0].batch_size:
            self._leave_to("the shards' DataLoader", batch_size=size, sampling="rr", drop_last=False)
        elif shards.are_streams:
            self._leave_to("the stream", sampling="rr")
        if shards.are_streams:
            self._without_lengths()
        digests = [survey.digest for survey in surveys if survey.digest]
        if len(digests) < len(surveys):
            self.notices.append(
                "train_data gives other batches each time that it is opened; seed it, or a resume will repeat or "
                "skip rows, and the run will not replay"
            )
        if len(set(digests)) < len(digests):
            self.notices.append(
                "some shards of train_data begin with the same data, so their workers may be reading the same rows; "
                "the function must return only the part that `shard` stands for"
            )
        sample = [batch for row in itertools.zip_longest(*(s.sample for s in surveys)) for batch in row if batch]
        sizes = list(map(len, sample))
        self.options = dataclasses.replace(
            self.options,
            partition="streams" if shards.are_streams else "own",
            eval_samples=options.eval_samples or (options.batch_size if options.eval_every == "never" else None),
        )
        return _Fixed(sizes, lambda places: map(sample.__getitem__, places), lambda: digest([s[:4] for s in surveys]))

    def _without_lengths(self) -> None:
        options = self.options
        if options.eval_every == FIELDS["eval_every"].default:
            self.options = options = dataclasses.replace(options, eval_every=_STREAMS_EVALUATED_EVERY)
        by_epoch = {
            f"--algorithm {options.algorithm}": options.shuffling_momentum,
            f"--epochs {options.epochs}": (options.epochs or 0) % 1,
            f"--eval-every {options.eval_every}": "epoch" in options.eval_every,
            f"--checkpoint-every {options.checkpoint_every}": "epoch" in options.checkpoint_every,
            'lr_scheduler_interval="epoch"': options.lr_scheduler_interval == "epoch",
        }
        for name in filter(by_epoch.get, by_epoch):
            raise InputError(f"{name} needs the length of an epoch, which a stream does not tell; count in updates")

    def _leave_to(self, owner: str, **settled: Any) -> None:
        for name, value in settled.items():
            if getattr(self.options, name) not in (value, FIELDS[name].default):
                raise InputError(f"{owner} decides what {flag_name(name)} would; leave that option out")
        self.options = dataclasses.replace(self.options, **settled)

    def _test_part(self) -> Part | None:
        problem, data, loader = self._problem, self._problem.test_data, self._problem.test_loader
        collate_fn = problem.collate_fn or (problem.train_loader and problem.train_loader.collate_fn)
        if data is None:
            return None
        if is_stream(data):
            return _Streamed(data, collate_fn or None)
        if loader is None:
            return _ByRow(Batches(data, collate_fn or None, problem.float_dtype))
        source = Source(data, loader, problem)
        if loader.sampling and source.by_row and self.train.has_rows:
            return _ByRow(source.by_row, source)
        drawn = Drawn(_in_order(loader, data), data, 0)
        return _as_drawn(source, drawn.first_epoch, drawn.size_of)


def _in_order(loader: Loader, data: Any) -> Loader:
    return loader._replace(sampler=range(len(data))) if loader.sampling else loader


class _ByRow:
    has_rows = True

    def __init__(self, batches: Batches, source: Source | None = None) -> None:
        self.batches, self._source = batches, source
        self.samples, self.dataset, self.fingerprint = batches.samples, batches.dataset, batches.fingerprint
        if source and source.processes:
            self.dataset = source.dataset

    def __getitem__(self, rows: np.ndarray) -> Any:
        return self.batches[rows]

    def split(self, rows: np.ndarray | None, size: int) -> Iterable[Rows]:
        rows = np.arange(self.samples) if rows is None else rows
        parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        return self._source.in_turn(parts) if self._source and self._source.processes else parts


class _Fixed:
    """Batches that are taken whole, since rows from several might not fit together. Their rows count on."""

    has_rows = False

    def __init__(
        self,
        sizes: Sequence[int],
        at: Callable[[Sequence[int]], Iterator[Batch]],
        fingerprint: Callable[[], str],
        dataset: Any = None,
    ) -> None:
        self._ends, self._at, self.fingerprint, self.dataset = np.cumsum(sizes), at, fingerprint, dataset
        self.samples = sum(sizes)

    def __getitem__(self, rows: np.ndarray) -> Any:
        return next(self._at([int(self._ends.searchsorted(rows[0], "right"))])).make()

    def split(self, rows: np.ndarray | None, size: int) -> Iterable[Rows]:
        batches = len(self._ends)
        wanted = batches if rows is None else -(-len(rows) * batches // self.samples)
        return self._at([place * batches // wanted for place in range(wanted)])


def _as_drawn(source: Source, epoch: list[np.ndarray], size_of: Callable[[np.ndarray], int]) -> _Fixed:
    def fingerprint() -> str:
        return digest([len(epoch), epoch[:_DIGESTED_DRAWS], repeatable_digest(lambda: source.load(epoch[0], 0))])

    def at(places: Sequence[int]) -> Iterator[Batch]:
        return source.in_turn([epoch[place] for place in places], size_of)

    return _Fixed(list(map(size_of, epoch)), at, fingerprint, source.dataset)


class _Streamed:
    """Test data, which each evaluation reads from its start. It reads a copy, since a stream may keep its place."""

    has_rows = False
    samples = 2**31  # at most; only a brief evaluation asks for a number of rows

    def __init__(self, stream: Any, collate_fn: Callable[[Any], Any] | None) -> None:
        self._stream, self._collate_fn = stream, collate_fn

    def __getitem__(self, rows: np.ndarray) -> Any:
        raise AssertionError("a stream's batches come with their rows")

    def split(self, rows: np.ndarray | None, size: int) -> Iterable[Rows]:
        batches = batches_of_stream(copied_apart(self._stream), size, self._collate_fn)
        if (first := next(batches, None)) is None:
            raise InputError("test_data yields nothing; it must start anew each time that it is read")
        return itertools.islice(itertools.chain([first], batches), None if rows is None else -(-len(rows) // size))

    def fingerprint(self) -> str:
        with seeded(0):
            return digest(to_arrays(batch_of(self, next(iter(self.split(None, 1))))))
