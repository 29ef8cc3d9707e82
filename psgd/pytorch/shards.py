"""`train_data=lambda shard, shards: …`: data that only its own worker opens.

Before a run, each worker surveys its shard. The surveys are all that the other ranks see of the data: its size, a
digest, and a few batches for trials and evaluations.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from psgd.core.fingerprint import digest
from psgd.core.limits import UNLIMITED
from psgd.core.sampling import Batch, Feed, Rows, Sampler
from psgd.core.streams import Bookmark, StreamFeed
from psgd.errors import InputError
from psgd.options.declared import EVAL_SAMPLES, Options
from psgd.pytorch.batches import checked_data, repeatable_digest
from psgd.pytorch.loaders import Drawn, Loader, taken_apart
from psgd.pytorch.loading import LoadedFeed, Source
from psgd.pytorch.problem import TorchProblem
from psgd.pytorch.seeding import loading_seed, seeded
from psgd.pytorch.streams import Stream, held, is_stream
from psgd.pytorch.tensors import map_leaves, to_arrays

_MOST_SAMPLED = 32  # shards that give batches to the evaluations
_MOST_BYTES = 1 << 26  # of all those batches, unless a single one has more


class Survey(NamedTuple):
    batches: int | None  # in an epoch; None for a stream
    rows: int
    batch_size: int | None  # if a DataLoader has settled it
    digest: str | None  # None if the data does not repeat itself
    sample: list[Batch]


class Shards:
    def __init__(self, problem: TorchProblem, options: Options) -> None:
        """Until it is given the `surveys`, it stands for data of which nothing is known."""
        if options.eval_samples == "all":
            raise InputError("--eval-samples all needs all of train_data on one worker, and each has only its shard")
        self._problem, self._options = problem, options
        self.surveys: Sequence[Survey] = [Survey(1, 1, None, str(shard), []) for shard in range(options.workers)]
        self._sources: dict[int, tuple[Any, Source]] = {}  # with what the user's function returned
        self.in_use: Any = None  # the user's object of the last job, unless that is a stream

    @property
    def are_streams(self) -> bool:
        if len(kinds := {survey.batches is None for survey in self.surveys}) > 1:
            raise InputError("train_data must return a stream for every shard, or for none")
        return kinds.pop()

    def survey(self, shard: int) -> Survey:
        opened = self._open(shard, 0)
        survey = self._survey_stream(shard, opened) if is_stream(opened) else self._survey_rows(shard, opened)
        is_sampled = shard % math.ceil(self._options.workers / _MOST_SAMPLED) == 0
        return survey if is_sampled else survey._replace(sample=[])

    def survey_all(self) -> "Shards":
        self.surveys = list(map(self.survey, range(self._options.workers)))
        return self

    def feed(self, options: Options) -> Feed:
        if self.are_streams:
            streams = [
                Stream(functools.partial(self._open, shard), shard, options, self._problem.collate_fn)
                for shard in range(options.workers)
            ]
            return _Streams(streams, options.batch_size)
        return _DataSets(self)

    def feed_of(self, shard: int, loads_early: bool) -> Feed:
        source, seed = self._sources[shard][1], loading_seed("shard", self._options.seed, shard)
        feed = LoadedFeed(self._draws(shard), source, seed, is_in_order=True)
        feed.loads_early = loads_early
        return feed

    def use(self, shard: int) -> None:
        self.in_use = self._sources[shard][0]

    def _survey_stream(self, shard: int, opened: Any) -> Survey:
        def first_pass(stream: Any) -> Iterable[Batch]:
            return Stream(lambda epoch: stream, shard, self._options, self._problem.collate_fn).first_pass()

        sample, again = self._sample(first_pass(opened)), self._open(shard, 0)
        first, second = (_digest_of_start(batches, min(2, len(sample))) for batches in (sample, first_pass(again)))
        if first != second and _read_by(opened) is _read_by(again):
            raise InputError("train_data returns a stream that goes on where it was; make a new one in each call")
        size = (opened.batch_size or len(sample[0])) if isinstance(opened, DataLoader) else None
        return Survey(None, 0, size, first if first == second else None, sample)

    def _survey_rows(self, shard: int, opened: Any) -> Survey:
        source, draws = self._source(shard, opened), self._draws(shard)
        feed = LoadedFeed(draws, source, 0, is_in_order=True)
        sample = self._sample(feed.rows(0, turn) for turn in range(draws.batches[0]))
        size = (source.loader.batch_size or len(sample[0])) if isinstance(opened, DataLoader) else None
        keys = draws.first_epoch[0] if isinstance(draws, Drawn) else np.arange(min(draws.sizes[0], 4))
        first = repeatable_digest(lambda: source.load(keys, 0))
        found = first and digest([first, source.by_row and source.is_plain and source.by_row.fingerprint()])
        return Survey(draws.batches[0], draws.lengths[0], size, found, sample)

    def _open(self, shard: int, epoch: int) -> Any:
        """Under one seed for all shards, so that a shuffled list of files is split without overlap."""
        with seeded(loading_seed("opening", self._options.seed, epoch)):
            opened = self._problem.train_data(shard, self._options.workers)
            parts = [opened, opened.dataset, opened.sampler] if isinstance(opened, DataLoader) else [opened]
            for part in parts if is_stream(opened) else ():
                if hasattr(part, "set_epoch"):
                    part.set_epoch(epoch)
        return opened

    def _source(self, shard: int, opened: Any) -> Source:
        problem, options, name = self._problem, self._options, f"shard {shard} of train_data"
        if isinstance(opened, DataLoader):
            dataset, loader = opened.dataset, taken_apart(name, opened, is_for_all=False)
        else:
            dataset = checked_data(name, opened, problem.needs_parts)
            loader = Loader(options.sampling, None, options.batch_size, options.drop_last, problem.collate_fn)
        self._sources[shard] = dataset, (source := Source(dataset, loader, problem))
        self.use(shard)
        return source

    def _draws(self, shard: int) -> Feed:
        source, seed = self._sources[shard][1], loading_seed("shard", self._options.seed, shard)
        loader = source.loader
        if not (loader.sampling and loader.batch_size and source.by_row):
            return Drawn(loader, source.dataset, self._options.seed)  # one seed for all, as in `_open`
        rows = [np.arange(source.by_row.samples)]
        return Sampler(rows, loader.batch_size, loader.sampling, seed, loader.drop_last)

    def _sample(self, batches: Iterable[Batch]) -> list[Batch]:
        options, sample, rows, sizes = self._options, [], 0, list[int]()
        givers = min(options.workers, _MOST_SAMPLED)
        wanted = options.eval_samples or (options.batch_size if options.eval_every == "never" else EVAL_SAMPLES)
        for batch in batches:
            sample.append(held(made := batch.make(), len(batch)))
            map_leaves(made, (torch.Tensor, np.ndarray), lambda array: sizes.append(array.nbytes))
            rows += len(batch)
            if rows * givers >= int(wanted) or sum(sizes) * givers >= _MOST_BYTES:
                break
        return sample


def _digest_of_start(batches: Iterable[Batch], count: int) -> str:
    return digest([to_arrays(batch.make()) for batch in itertools.islice(batches, count)])


def _read_by(stream: Any) -> Any:
    return stream.dataset if isinstance(stream, DataLoader) else stream


class _DataSets(Feed):
    def __init__(self, shards: Shards) -> None:
        self._shards, self._feeds = shards, dict[int, Feed]()
        self.sizes = self.lengths = [survey.rows for survey in shards.surveys]
        self.batches = [survey.batches or 0 for survey in shards.surveys]

    def rows(self, shard: int, turn: int) -> Rows:
        if shard not in self._feeds:
            self._feeds[shard] = self._shards.feed_of(shard, self.loads_early)
        self._shards.use(shard)
        return self._feeds[shard].rows(0, turn)

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()


class _Streams(StreamFeed):
    def __init__(self, streams: list[Stream], batch_size: int) -> None:
        self._streams, self._epoch = streams, 0
        self.batches = [UNLIMITED] * len(streams)
        self.sizes = self.lengths = [UNLIMITED * batch_size] * len(streams)

    def rows(self, shard: int, turn: int) -> Rows:
        batch, self._epoch = self._streams[shard].at(turn)
        return batch

    def epoch(self, shard: int, turn: int) -> int:
        return self._epoch

    def is_over_at(self, shard: int, turn: int) -> bool:
        return self._streams[shard].is_over_at(turn)

    def news(self, shard: int) -> list[Bookmark]:
        news, self._streams[shard].news = self._streams[shard].news, []
        return news

    def seek(self, shard: int, bookmark: Bookmark) -> None:
        self._streams[shard].seek(bookmark)

    def close(self) -> None:
        for stream in self._streams:
            stream.close()
