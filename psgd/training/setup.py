"""Setting a run up, in the one process that leads it: the caller's, or rank 0 under a launcher."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from psgd.assembly.builders import build_server
from psgd.assembly.probing import take_probe
from psgd.assembly.settling import check_spec, make_spec, options_for, shards_of
from psgd.assembly.spec import Spec
from psgd.core.objective import EAGER, Weights
from psgd.errors import WriteFailed
from psgd.host import provenance
from psgd.host.threads import Threads, allowed_cores, explicit_threads
from psgd.options.declared import Options
from psgd.runtimes.in_process import LocalWorker
from psgd.runtimes.outcome import Outcome
from psgd.runtimes.simulated import simulated_links, simulator_for
from psgd.runtimes.watcher import Watcher
from psgd.training import resuming
from psgd.training.engines import choose_here
from psgd.training.guarded_callback import GuardedCallback
from psgd.training.progress import Console
from psgd.training.recorder import Recorder


class Prepared(NamedTuple):
    spec: Spec
    config: dict[str, Any]  # config.json, but for the ranks
    ended: Outcome | None  # of a run that the resume adds nothing to
    weights_before: Weights | None  # the model's, where a resume has replaced them


def prepare(
    problem: Any,
    name: str | None,
    given: Mapping[str, Any],
    console: Console,
    needs_ranks: Callable[[], None] = lambda: None,
    shards: Any = None,
) -> Prepared:
    """Whatever is wrong with the options or the problem is raised here, before anything starts.

    `needs_ranks` is called, if the run does, before the problem is first used. If those ranks have yet to survey their
    `shards`, the config has only the options, and rank 0 will `settle` the rest.
    """
    options = options_for(problem, given)
    earlier = resuming.earlier_run(options)
    unseen = None if shards or options.in_process else shards_of(problem, options)
    if unseen or not (options.in_process or (earlier and resuming.adds_nothing(earlier, options))):
        needs_ranks()
    if unseen:
        spec = make_spec(problem, name, options, shards=unseen)
        config = {"problem": spec.name, "options": options.record(), "settings": spec.objective.settings}
        prepared = Prepared(spec, config, None, spec.objective.state.copy_of_weights() if earlier else None)
    else:
        prepared = settle(problem, name, options, console, shards)
    fingerprint = prepared.config.get("data") or prepared.spec.objective.data.fingerprint()
    console.callback = console.callback and GuardedCallback(console.callback, prepared.spec, fingerprint)
    return prepared


def settle(problem: Any, name: str | None, options: Options, watcher: Watcher, shards: Any) -> Prepared:
    earlier = resuming.earlier_run(options)
    check_spec(spec := make_spec(problem, name, options, shards=shards))
    for notice in spec.notices:
        watcher.notice(notice)
    data, state = spec.objective.data, spec.objective.state
    config: dict[str, Any] = {
        "problem": spec.name,
        "options": spec.options.record(),
        "samples": None if spec.streams else sum(spec.feed.sizes),
        "total_updates": spec.budget.total_updates(),
        "data": data.fingerprint(),
        "model": spec.layout.describe(),
        "structure": state.structure(),
        "settings": spec.objective.settings,
        "libraries": spec.libraries(),
    }
    if not earlier:
        return Prepared(spec, config | {"probe": take_probe(spec)}, None, None)
    before = state.copy_of_weights()
    try:
        probe = resuming.take_up(earlier, spec, config)
        ended = resuming.final_outcome(earlier, spec, watcher)
    except BaseException:
        state.load(before)
        raise
    return Prepared(spec, config | {"probe": probe}, ended, before)


def train_in_process(spec: Spec, config: dict[str, Any], watcher: Watcher) -> Outcome:
    """An exception of the user's own code is raised as it is, once the run folder is complete."""
    local = LocalWorker(spec, build_server(spec))
    count = explicit_threads(spec.options.threads) or len(allowed_cores())
    with Threads().restored() as threads, watcher.catching_signals():
        threads.use(count)
        ranks = [provenance.describe_rank(0, count, threads, device=local.worker.engine.device)]
        recorder = Recorder(spec, local.server, config | {"ranks": ranks}, watcher, simulated_links(spec))
        with recorder.abandoned_on_error(), local.working():
            if (kind := choose_here(spec, local.worker.engine, watcher.notice)) != EAGER:
                recorder.describe_again(ranks=[ranks[0] | {"engine": kind}])
            outcome = recorder.record(simulator_for(spec)(spec, recorder.coordinator, local))
    if isinstance(recorder.error, Exception) and not isinstance(recorder.error, WriteFailed):
        raise recorder.error
    return outcome
