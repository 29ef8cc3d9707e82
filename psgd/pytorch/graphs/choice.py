"""Choosing a worker's graph. On a trial batch it must do what autograd does, time after time."""

import logging
import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from psgd.core.objective import COMPILED, EAGER, TRACED, Choice
from psgd.pytorch import private
from psgd.pytorch.graphs.job_graph import JobGraph, Untraceable
from psgd.pytorch.tensors import map_leaves

_TOLERANCE, _IN_HALF_PRECISION = 2e-3, 0.1  # of a norm
_BY_A_FLIP = 0.05  # of a gradient's norm, on a batch where rounding flips a ReLU of a deep net
_TRIAL_BATCHES = 4  # whose shapes tell which sizes vary
_TIMINGS = 5
_OTHER_SEED = 1  # than the capture's


class Outcome(NamedTuple):
    """All that a job leaves."""

    loss: float
    weight: float
    marks: np.ndarray
    gradient: np.ndarray
    buffers: np.ndarray  # their values, end to end
    draws: str  # a digest of the global generators; Dynamo freezes some of Python's draws, and replaces NumPy's


class Trials(Protocol):
    def trial_batch(self, number: int) -> Any:
        """On the worker's device."""

    def trial_job(self, graph: JobGraph | None, batch: Any, seed: int = 0) -> Outcome | None:
        """None if the graph does not hold."""

    def new_graph(self, kind: str) -> JobGraph: ...


def chosen_graph(trials: Trials, kind: str, is_proven: bool, must_pay: bool) -> tuple[JobGraph | None, Choice]:
    """The best, from `kind` down. One that `is_proven` has been held against autograd before."""
    if why := "" if is_proven else _why_autograd_does_not_repeat(trials):
        return None, Choice(EAGER, why)
    for each in (COMPILED, TRACED)[kind == TRACED :]:
        graph = trials.new_graph(each)
        try:
            with _quietly():
                graph.capture(_with_varying_sizes([trials.trial_batch(n) for n in range(_TRIAL_BATCHES)]))
            if not is_proven:
                _check(trials, graph)
            if not (must_pay and seconds_of(trials, graph) > seconds_of(trials, None)):
                return graph, Choice(each, why)
            graph.close()
            return None, Choice(EAGER, "its graph is no faster")
        except Exception as error:
            why = _cause(error)
            graph.close()
            if not graph.used:  # so it did not get as far as the compiler
                break
    return None, Choice(EAGER, why)


def seconds_of(trials: Trials, graph: JobGraph | None, timings: int = _TIMINGS) -> float:
    def once(batch: Any) -> float:
        began = time.perf_counter()
        trials.trial_job(graph, batch)
        return time.perf_counter() - began

    return min(once(trials.trial_batch(0)) for _ in range(timings))


def _tensors(batch: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_leaves(batch, Tensor, tensors.append)
    return tensors


def _with_varying_sizes(batches: list[Any]) -> Any:
    """The first, marked so that its graph also takes other sizes wherever these batches differ."""
    for tensors in zip(*map(_tensors, batches), strict=False):
        for axis, sizes in enumerate(zip(*(tensor.shape for tensor in tensors), strict=False)):
            if len(set(sizes)) > 1:
                private.let_vary(tensors[0], axis)
    return batches[0]


def _why_autograd_does_not_repeat(trials: Trials) -> str:
    """No graph could then be held against it."""
    try:
        first, second = (trials.trial_job(None, trials.trial_batch(0)) for _ in range(2))
    except Exception as error:  # a job will meet it again, and report it
        return _cause(error)
    differ = first and second and math.isfinite(first.loss) and first.loss != second.loss
    return "two passes over one batch, under one seed, give different losses" if differ else ""


def _check(trials: Trials, graph: JobGraph) -> None:
    """Twice, since a forward pass that counts its calls in Python outdates its graph by running."""
    for _ in range(2):
        if (found := trials.trial_job(graph, trials.trial_batch(0), _OTHER_SEED)) is None:
            raise Untraceable("its forward pass changes something in Python that it also reads")
    with _noting_dtypes() as dtypes:
        expected = trials.trial_job(None, trials.trial_batch(0), _OTHER_SEED)
    if not (found and expected and math.isfinite(expected.loss)):
        raise Untraceable("a trial batch has no finite loss to compare")
    is_rough = dtypes & {torch.float16, torch.bfloat16} or torch.get_float32_matmul_precision() != "highest"
    tolerance = _IN_HALF_PRECISION if is_rough else _TOLERANCE
    name = _first_difference(found, expected, tolerance)
    if name == "gradient" and not _first_difference(found, expected, _BY_A_FLIP):
        for number in range(1, _TRIAL_BATCHES):
            one, other = (trials.trial_job(way, trials.trial_batch(number), _OTHER_SEED) for way in (graph, None))
            if one and other and not _first_difference(one, other, tolerance):
                return
    if name:
        raise Untraceable(f"on a trial batch, its graph and autograd differ in the {name}")


def _first_difference(found: Outcome, expected: Outcome, tolerance: float) -> str | None:
    for name, one, other in zip(Outcome._fields, found, expected, strict=True):
        one, other = np.asarray(one), np.asarray(other)
        if name in ("marks", "draws"):
            agree = np.array_equal(one, other)
        else:
            agree = bool(np.linalg.norm(one - other) <= tolerance * np.linalg.norm(other))
        if not agree:
            return name
    return None


@contextmanager
def _noting_dtypes() -> Iterator[set[torch.dtype]]:
    """Of what a backward pass keeps."""
    dtypes: set[torch.dtype] = set()

    def noted(saved: Tensor) -> Tensor:
        dtypes.add(saved.dtype)
        return saved.detach()

    unchanged: Callable[[Tensor], Tensor] = lambda saved: saved  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(noted, unchanged):
        yield dtypes


@contextmanager
def _quietly() -> Iterator[None]:
    """Torch explains at length why it cannot trace, where psgd says it in a line."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _cause(error: BaseException) -> str:
    inner = getattr(error, "inner_exception", None) or error
    lines = str(inner).strip().splitlines()
    return (lines[0] if isinstance(inner, Untraceable) else f"{type(inner).__name__}: {''.join(lines[:1])}")[:200]
