"""One run on one rank, from the first handshake to the weights that every rank returns."""

import os
import pickle
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, cast

from psgd.assembly.builders import build_server, build_worker
from psgd.assembly.probing import advice_on_hashes, computes_otherwise
from psgd.assembly.settling import changes_since, make_spec, options_for, shards_of
from psgd.assembly.spec import Spec
from psgd.core.coordinator import FAILED, FINISHED, STOPPED
from psgd.core.fingerprint import differences
from psgd.core.job import Topology
from psgd.core.objective import EAGER, Weights
from psgd.core.server import Server
from psgd.core.time_sheet import Links
from psgd.errors import InputError
from psgd.host import provenance
from psgd.host.allocator import keeping_freed_memory
from psgd.host.anonymous_file import Handle
from psgd.host.threads import Threads
from psgd.launching import pickling
from psgd.options.declared import PROBLEM_OPTIONS, Options, check, is_object
from psgd.options.resolution import refuse_conflicts
from psgd.problems import BUILT_IN
from psgd.problems.loading import load_problem
from psgd.runtimes.mpi import roll_call, worker_loop
from psgd.runtimes.mpi.connecting import connect
from psgd.runtimes.mpi.part_server import PartServer
from psgd.runtimes.mpi.process import PROCESS
from psgd.runtimes.mpi.protocol import STOP
from psgd.runtimes.mpi.remote_workers import RemoteWorkers, remote_workers_for
from psgd.runtimes.mpi.servers import LeadServer, LeadWorkers, share_first_state
from psgd.runtimes.mpi.world import Ended, World
from psgd.runtimes.outcome import Outcome, failure, weights_to_keep
from psgd.runtimes.watcher import Watcher
from psgd.training import resuming
from psgd.training.engines import choose_on_ranks
from psgd.training.progress import Console
from psgd.training.recorder import Recorder
from psgd.training.setup import prepare, settle, train_in_process


class Session:
    """Every rank takes the same steps. The leader's options, data and first weights hold for all."""

    spec: Spec  # once the run has got that far

    def __init__(self, watcher: Watcher) -> None:
        PROCESS.join()
        self._watcher, self.is_main = watcher, PROCESS.rank == 0
        self.weights: Weights | None = None  # those that the user's model is to hold
        self._optimizer_state: Any = None
        self._has_caller = False
        self._shards: Any = None

    def run_script(self, problem: Any, name: str | None, options: Mapping[str, Any], console: Console) -> Outcome:
        """Under the user's launcher, where rank 0 leads."""
        given: dict[str, Any] = {}

        def read_options() -> dict[str, Any]:
            given.update(self._with_launchers_workers(check(options)))
            return {key: given[key] for key in ("seed", *PROBLEM_OPTIONS) if key in given}

        def lead(loaded: Any) -> tuple[dict[str, Any], Outcome | None]:
            self.spec, config, ended, self.weights = prepare(loaded, name, given, console, shards=self._shards)
            return config, ended and self._for_all(ended)

        def steps() -> Outcome:
            loaded = self._load_everywhere(problem, self._on_main(read_options))
            self._survey(loaded, lambda: options_for(loaded, given).record())
            config, outcome = self._on_main(lambda: lead(loaded))
            self._world.together(lambda: None if self.is_main else self._follow(loaded, options, config))
            outcome = outcome or self._train(config)
            keeps = name is None and self.is_main
            self.weights = self._world.broadcast(weights_to_keep(outcome, self.weights) if keeps else None)
            return outcome

        return self._in_a_world(steps)

    def run_for_caller(self, problem: Any, objects: Mapping[str, Any], config: dict[str, Any]) -> Outcome:
        """On ranks that psgd started, whose caller has prepared the run."""

        def take_first_weights() -> None:
            if earlier := resuming.earlier_run(self.spec.options):
                resuming.load_first_weights(earlier, self.spec)

        def lead(loaded: Any) -> tuple[dict[str, Any], Outcome | None]:
            options = self._options_of(loaded, objects, config["options"])
            self.spec, settled, ended, _ = settle(loaded, config["problem"], options, self._watcher, self._shards)
            return settled, ended and self._for_all(ended)

        def steps() -> Outcome:
            loaded = self._load_everywhere(problem, config["options"]) if isinstance(problem, str) else problem
            if self._survey(loaded, lambda: config["options"]):
                settled, outcome = self._on_main(lambda: lead(loaded))
                self._world.together(lambda: None if self.is_main else self._follow(loaded, objects, settled))
                return outcome or self._train(settled)
            self._world.together(lambda: self._follow(loaded, objects, config))
            self._on_main(take_first_weights)
            return self._train(config)

        self._has_caller = True
        return self._in_a_world(steps)

    def _in_a_world(self, steps: Callable[[], Outcome]) -> Outcome:
        if PROCESS.absent:
            return Outcome(FAILED, f"rank {min(PROCESS.absent)} was lost in an earlier run of this job")
        self._world = World(self._watcher)
        try:
            self._places = self._world.together(roll_call.Whereabouts.here)
            outcome = steps()
        except Ended as ended:
            outcome = ended.outcome
        PROCESS.exit_status = int(outcome.status not in (FINISHED, STOPPED))
        self._world.close(has_failed=bool(PROCESS.exit_status))
        return outcome._replace(optimizer_state=self._optimizer_state)

    def _on_main[Value](self, step: Callable[[], Value]) -> Value:
        return self._world.together(lambda: [step()] if self.is_main else [])[0][0]

    def _for_all(self, outcome: Outcome) -> Outcome:
        """Only rank 0 has the optimizer, so its state stays here."""
        self._optimizer_state = outcome.optimizer_state
        return outcome._replace(optimizer_state=None)

    def _with_launchers_workers(self, own: dict[str, Any]) -> dict[str, Any]:
        given = resuming.with_saved_options(own)
        if not (options := Options(**given)).in_process:
            if (workers := Topology.of(self._world.size, options.servers).workers) < 1:
                raise InputError(
                    f"{options.servers} servers leave no worker among the launcher's {self._world.size} ranks"
                )
            if own.get("workers", workers) != workers:
                self._watcher.notice(f"using the launcher's {workers} workers, not {own['workers']}")
            if own.get("restarts"):
                self._watcher.notice("psgd cannot restart a launcher's ranks; launch/mpiexec.sh can")
            given["workers"] = workers
        refuse_conflicts(given)
        return given

    def _load_everywhere(self, problem: Any, given: Mapping[str, Any]) -> Any:
        """A built-in problem is built once on each host, and its data shared. A user's own runs on each rank."""
        world, ranks = self._world, roll_call.neighbours(self._places, self._world.rank)
        sharing = isinstance(problem, str) and problem in BUILT_IN
        loaded, descriptors = [], []

        def build() -> Handle | None:
            if not sharing or len(ranks) == 1:
                loaded.append(load_problem(problem, given))
            elif world.rank == ranks[0]:
                descriptors.append(pickling.pack(load_problem(problem, given)))
                return Handle.of(descriptors[0])
            return None

        def attach() -> None:
            if handle := handles[ranks[0]]:
                try:
                    descriptor = os.dup(descriptors[0]) if descriptors else handle.open(os.O_RDONLY)
                except OSError:
                    loaded.append(load_problem(problem, given))
                else:
                    loaded.append(pickling.unpack(descriptor))

        try:
            handles = world.together(build)
            if sharing:
                world.together(attach)
        finally:
            for descriptor in descriptors:
                os.close(descriptor)
        return loaded[0]

    def _survey(self, problem: Any, recorded: Callable[[], dict[str, Any]]) -> bool:
        """Whether the workers have opened shards of their own. Every rank then has the surveys."""
        if not getattr(problem, "has_own_shards", False) or (options := Options(**self._on_main(recorded))).in_process:
            return False

        def survey() -> list[Any]:
            self._shards, workers = shards_of(problem, options), Topology(options.workers, options.servers)
            return [pickling.dumps(self._shards.survey(shard)) for shard in workers.workers_among([self._world.rank])]

        surveys = self._world.together(survey)
        self._shards.surveys = [pickle.loads(survey) for of_rank in surveys for survey in of_rank]
        return True

    def _options_of(self, problem: Any, objects: Mapping[str, Any], recorded: Mapping[str, Any]) -> Options:
        """Of those that are Python objects, a worker needs the optimizer at most."""
        objects = dict(getattr(problem, "defaults", None) or {}) | dict(objects)
        needed = (
            [*recorded] if self._world.rank < recorded["servers"] else ["optimizer"] * (recorded["local_steps"] > 1)
        )
        given = {key: objects[key] for key in needed if key in objects and is_object(recorded[key])}
        return Options(**{**recorded, **given})

    def _follow(self, problem: Any, objects: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        """Make the leader's spec here."""
        options = self._options_of(problem, objects, config["options"])
        self.spec = make_spec(problem, config["problem"], options, config["settings"], self._shards)
        changed = changes_since(config, self.spec, "model")
        if changed := changed or differences(config["structure"], self.spec.objective.state.structure()):
            raise InputError(f"the ranks' models differ, first at {changed[0]}")
        if changed := changes_since(config, self.spec, "data"):
            raise InputError(
                f"the ranks' data differ, in {', '.join(changed)}; every rank must build the same data, "
                f"so seed whatever draws or splits it, such as random_split{advice_on_hashes()}"
            )

    def _check_probe(self, config: Mapping[str, Any]) -> None:
        is_worker = self.spec.topology.worker_at(self._world.rank) >= 0
        if is_worker and (difference := computes_otherwise(self.spec, config["probe"])):
            other, cause = "rank 0", "code that differs by rank"
            if self._has_caller:
                other = "the process that called psgd.train"
                cause = "a library's global setting, a patch or a global hook, which ranks get only under mpiexec"
            raise InputError(
                f"a worker computes another function than {other}: {difference}. "
                f"The cause may be {cause}{advice_on_hashes()}"
            )

    def _train(self, config: dict[str, Any]) -> Outcome:
        world, spec = self._world, self.spec
        roles: list[Any] = []
        with ExitStack() as cleanup:
            if spec.options.in_process:
                cleanup.enter_context(self._watcher.catching_signals())
                return self._on_main(lambda: self._for_all(train_in_process(spec, config, self._watcher)))
            roll_call.share_weights(world, spec.objective.state)
            link, links = connect(world, self._places, spec, cleanup)
            world.together(lambda: self._check_probe(config))
            cleanup.enter_context(self._watcher.catching_signals())
            ranks = world.together(lambda: self._get_ready(link, roles, cleanup))
            if set(kinds := self._choose_engines(roles[0])) != {EAGER}:
                ranks = [rank | {"engine": kind} for rank, kind in zip(ranks, kinds, strict=True)]
            is_server = world.rank < spec.options.servers
            if spec.cuts:
                share_first_state(world, spec, roles[0] if is_server else None)
            if self.is_main:
                outcome = self._serve(link, links, roles.pop(), config | {"ranks": ranks})
                world.broadcast((self._for_all(outcome), PROCESS.absent))
                return outcome
            if is_server:
                PartServer(spec.of_part(world.rank), roles.pop(), world, link).serve()
            else:
                worker_loop.work(world, link, roles.pop(), spec)
            outcome, PROCESS.absent = world.receive(0)
            return outcome

    def _get_ready(self, link: Any, roles: list[Any], cleanup: ExitStack) -> dict[str, Any]:
        """Add this rank's server or worker to `roles`, and describe the rank for config.json."""
        spec, rank, details = self.spec, self._world.rank, {}
        if rank < spec.options.servers:
            iterate = link.region.iterate if spec.options.row.read == "shared" else None
            roles.append(server := build_server(spec.of_part(rank), iterate))
            if self._has_caller and (hooked := getattr(server.stepper, "hooked", None)):
                hooked.forbid_other_effects()
        else:
            workers_here = spec.topology.workers_among(roll_call.neighbours(self._places, rank))
            place = workers_here.index(spec.topology.worker_at(rank))
            roles.append(worker := build_worker(spec, place, link.is_across_link))
            details = {"device": worker.engine.device, "transport": link.name}
            cleanup.enter_context(keeping_freed_memory())
            cleanup.enter_context(worker.working(link.read, link.result))
        threads = cleanup.enter_context(Threads().restored())  # last, when every library is loaded
        count = roll_call.thread_count(self._places, rank, spec)
        threads.use(count)
        return provenance.describe_rank(rank, count, threads, **details)

    def _choose_engines(self, role: Any) -> list[str]:
        """By rank."""
        world, topology = self._world, self.spec.topology
        here = topology.workers_among(roll_call.neighbours(self._places, world.rank))
        first, engine = topology.rank_of(here[0]) if here else -1, getattr(role, "engine", None)
        return choose_on_ranks(self.spec, engine, world.together, world.rank, first, self._watcher.notice)

    def _serve(self, link: Any, links: Links, server: Server, config: dict[str, Any]) -> Outcome:
        spec, world, notice = self.spec, self._world, self._watcher.notice
        with ExitStack() as ending:
            lead = LeadServer(spec, server, world, link) if spec.cuts else None
            if lead:
                ending.callback(lead.end)
            try:
                recorder = Recorder(spec, cast(Server, lead or server), config, self._watcher, links)
            except BaseException as error:
                for worker in range(spec.options.workers):
                    link.send(worker, STOP)
                return failure(error, 0)
            workers: RemoteWorkers = (
                LeadWorkers(spec, recorder.coordinator, lead, world, notice)
                if lead
                else remote_workers_for(spec)(spec, recorder.coordinator, server, world, link, notice)
            )
            outcome = recorder.record(workers)
            PROCESS.absent |= workers.dismiss(in_haste=outcome.status not in (FINISHED, STOPPED))
        return outcome
