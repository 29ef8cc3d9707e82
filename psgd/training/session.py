"""One run on one rank, from the first handshake to the weights that every rank returns."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, TypeVar

from psgd.assembly.probing import Probe, take_probe
from psgd.assembly.spec import Plan, make_plan
from psgd.core.coordinator import FAILED, FINISHED, STOPPED
from psgd.core.objective import Weights
from psgd.host import provenance
from psgd.host.allocator import keeping_freed_memory
from psgd.host.threads import Threads
from psgd.options.declared import PROBLEM_OPTIONS, check
from psgd.runtimes.mpi import roll_call, worker_loop
from psgd.runtimes.mpi.connecting import connect
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.server_loop import serve
from psgd.runtimes.mpi.world import Ended, World
from psgd.runtimes.outcome import Outcome, weights_to_keep
from psgd.runtimes.simulated import simulate
from psgd.runtimes.watcher import Watcher
from psgd.training import resuming
from psgd.training.recorder import describe

Value = TypeVar("Value")


class Caller(NamedTuple):
    """The user's own process, where that has started the ranks and is none of them."""

    probe: Probe | None


class Session:
    """Every rank takes the same steps. Rank 0's options, data and first weights hold for all."""

    plan: Plan  # once the run has got that far
    _coordinator: Any  # on rank 0
    _worker: Any  # on the others

    def __init__(self, watcher: Watcher, caller: Caller | None = None) -> None:
        PROCESS.join()
        self._watcher, self._caller = watcher, caller
        self.is_main = PROCESS.rank == 0
        self.weights: Weights | None = None  # those that the user's model is to hold
        self._optimizer_state: Any = None

    def run(self, problem: Any, given: Mapping[str, Any], name: str | None, return_weights: bool) -> Outcome:
        if PROCESS.absent:
            return Outcome(FAILED, f"rank {min(PROCESS.absent)} was lost in an earlier run of this job")
        self._world = World(self._watcher)
        try:
            config = self._agree(problem, given, name)
            outcome = self._on_main(lambda: self._take_up(config, return_weights)) or self._train(config)
            if return_weights:
                self.weights = self._world.broadcast(weights_to_keep(outcome, self.weights) if self.is_main else None)
        except Ended as ended:
            outcome = ended.outcome
        self._world.close()
        self._coordinator = self._worker = None  # they hold the shared memory
        PROCESS.exit_status = int(outcome.status not in (FINISHED, STOPPED))
        return outcome._replace(optimizer_state=self._optimizer_state)

    def _on_main(self, step: Callable[[], Value]) -> Value:
        return self._world.together(lambda: [step()] if self.is_main else [])[0][0]

    def _for_all(self, outcome: Outcome) -> Outcome:
        """Only rank 0 has the optimizer, so its state stays here."""
        self._optimizer_state = outcome.optimizer_state
        return outcome._replace(optimizer_state=None)

    def _take_up(self, config: dict[str, Any], return_weights: bool) -> Outcome | None:
        if not (earlier := resuming.earlier_run(self.plan.options)):
            return None
        if return_weights:
            self.weights = self.plan.objective.copy_of_weights()  # in case the resume ends badly
        finished = resuming.take_up(earlier, self.plan, config, self._watcher)
        return finished and self._for_all(finished)

    def _agree(self, problem: Any, given: Mapping[str, Any], name: str | None) -> dict[str, Any]:
        """Make each rank's plan, and return the run's description."""
        world, settled = self._world, {}
        self._places = world.together(roll_call.Whereabouts.here)

        def settle_options() -> dict[str, Any]:
            own, workers = check(given), world.size - 1
            settled.update(resuming.with_saved_options(own))
            if not (settled.get("simulate") or settled.get("algorithm") == "smg"):
                if own.get("workers", workers) != workers:
                    self._watcher.notice(f"using the launcher's {workers} workers, not {own['workers']}")
                if own.get("restarts"):
                    self._watcher.notice("psgd cannot restart a launcher's ranks; launch/mpiexec.sh can")
                settled["workers"] = workers
            return {key: settled[key] for key in ("seed", *PROBLEM_OPTIONS) if key in settled}

        def lead() -> tuple[Any, dict[str, Any]]:
            self.plan = make_plan(problem, name, settled)
            self._watcher.planned(self.plan)
            if self._caller and (hooked := getattr(self.plan.stepper, "hooked", None)):
                hooked.forbid_other_effects()
            return self.plan.options.for_workers(), describe(self.plan)

        def follow() -> None:
            if not self.is_main:
                self.plan = Plan(problem, name, options)
                self.plan.objective.settings = config["settings"]
                roll_call.check_against_rank_0(config, self.plan)

        problem_options = self._on_main(settle_options)
        if name is None or isinstance(problem, str):  # otherwise psgd's launcher has built it from its name
            problem = roll_call.load_everywhere(world, self._places, problem, problem_options)
        options, config = self._on_main(lead)
        world.together(follow)
        return config

    def _train(self, config: dict[str, Any]) -> Outcome:
        world, plan = self._world, self.plan
        probe = self._caller.probe if self._caller else self._on_main(lambda: take_probe(plan))
        config |= {"probe": probe}
        with ExitStack() as cleanup:
            if plan.options.in_process:
                cleanup.enter_context(self._watcher.catching_signals())
                return self._on_main(lambda: self._for_all(simulate(plan, config, self._watcher)))
            link = connect(world, self._places, plan, cleanup)
            roll_call.share_weights(world, plan)
            world.together(lambda: roll_call.check_probe(plan, probe if world.rank else None, bool(self._caller)))
            cleanup.enter_context(self._watcher.catching_signals())
            ranks = world.together(lambda: self._get_ready(link, cleanup))
            if self.is_main:
                outcome = serve(world, link, plan, self._coordinator, config | {"ranks": ranks}, self._watcher)
                world.broadcast((self._for_all(outcome), PROCESS.absent))
                return outcome
            times = plan.worker_times(world.rank)
            worker_loop.work(world, link, self._worker, times and times(world.rank - 1))
            outcome, PROCESS.absent = world.receive(0)
            return outcome

    def _get_ready(self, link: Any, cleanup: ExitStack) -> dict[str, Any]:
        """Build this rank's role, and describe the rank for config.json."""
        plan, rank, details = self.plan, self._world.rank, {}
        hogwild = plan.options.algorithm == "hogwild"
        if self.is_main:
            self._coordinator = plan.coordinator(plan.initial_vector(link.region.iterate if hogwild else None))
        else:
            workers_here = [other for other in roll_call.neighbours(self._places, rank) if other]
            details = {"device": plan.objective.place(workers_here.index(rank)), "transport": link.name}
            self._worker = plan.worker()
            cleanup.enter_context(keeping_freed_memory())
            cleanup.enter_context(self._worker.working(link.read, link.result))
        threads = cleanup.enter_context(Threads().restored())  # last, when every library is loaded
        count = roll_call.thread_count(self._places, rank, plan.options.threads)
        threads.use(count)
        return provenance.describe_rank(rank, count, threads, **details)
