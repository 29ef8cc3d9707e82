"""The papers' assumptions. Each function yields, in words, those that a case breaks."""

from collections.abc import Iterator

from psgd.analysis.theory.case import Case
from psgd.assembly.theorem_steps import ONE_COORDINATE, SHUFFLING, analysed_as
from psgd.options.declared import Options
from psgd.theorems.smg import Powers

TOLERANCE = 1e-6  # a step that was set to a cap on another processor still meets it


def of_method(options: Options, method: str) -> Iterator[str]:
    """After one of these, the other assumptions have no meaning."""
    if analysed_as(options) == method:
        if not options.plain_sgd:
            yield "the server's step is not plain SGD"
    elif options.shuffling_momentum and not options.row.is_serial:
        yield f"no theorem covers {options.algorithm}"
    elif method == ONE_COORDINATE and options.row.read != "copy":
        yield f"an update writes {'a block' if options.write == 'block' else 'the whole vector'}; it needs {method}"
    else:
        yield f"it is about {method}"


def of_options(options: Options, samples: int) -> Iterator[str]:
    """What can be told without the problem. With one sample, every way of sampling is the same."""
    if analysed_as(options) == SHUFFLING:
        if min(options.batch_size, samples) > 1:
            yield "the paper has no minibatches; it needs --batch-size 1"
    else:
        if options.sampling != "iid" and samples > 1:
            yield f"{options.sampling} does not draw samples with replacement; it needs --sampling iid"
        if options.partition != "shared" and options.workers > 1:
            yield "workers own their rows, so their gradients are biased; it needs --partition shared"
    yield from of_update(options)


def of_update(options: Options) -> Iterator[str]:
    changes = {"--rule": options.rule, "--clip-grad-norm": options.clip_grad_norm, "--wire": options.wire != "exact"}
    changes["--local-steps"] = options.local_steps > 1
    yield from (f"{flag} changes the update" for flag, given in changes.items() if given)


def of_asynchronous(case: Case) -> Iterator[str]:
    yield from _of_both(case)
    if case.max_delay is None:
        yield "the delay has no bound; it needs --max-delay"
    if case.constants["bounded_variance"] is False:
        yield "the problem has no global sigma: its variance grows with the distance from the minimiser"
    yield from of_length(case)


def of_smg(case: Case) -> Iterator[str]:
    yield from _of_both(case)
    if not case.constants["finite_sum"]:
        yield "the gradients have noise of their own, so the problem is not a finite sum"


def of_kl(case: Case) -> Iterator[str]:
    coercive = case.constants["coercive"]
    if not coercive:
        yield f"the problem is not {'known to be ' * (coercive is None)}coercive"
    elif case.constants["kl_exponent"] is None:
        yield "the problem's KL exponent is not known"


def of_length(case: Case) -> Iterator[str]:
    if case.updates is None:
        yield "the run's length is not known; it needs --updates or --epochs"


def of_cap(lr: float, cap: float) -> Iterator[str]:
    if lr > cap * (1 + TOLERANCE):
        yield f"lr {lr:.4g} is over the cap of {cap:.4g}"


def of_constant_step(case: Case) -> Iterator[str]:
    if case.power != 0:
        yield "the step size is not constant"


def of_decay(case: Case, powers: Powers) -> Iterator[str]:
    if case.power is None or not powers.admits(case.power):
        yield f"the steps must fall as 1/t^p with {powers}; it needs --lr-schedule power:P"


def _of_both(case: Case) -> Iterator[str]:
    yield from of_options(case.options, case.spec.objective.data.samples)
    if case.kinks:
        yield f"the network is not smooth ({', '.join(case.kinks)})"
    for stage in case.run.config["earlier_stages"] if case.run else ():
        was, now = Options(**stage["options"]), case.options
        if was.aggregate != now.aggregate:
            yield "a resume changed the number of samples in an update"
        elif case.power is None and (was.updates, was.epochs) != (now.updates, now.epochs):
            yield "a resume changed the run's length, on which the schedule may depend"
