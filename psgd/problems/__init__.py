"""The built-in problems. Each is a function whose keywords are the problem options that it takes."""

from psgd.errors import InputError

BUILT_IN = {
    "digits": "psgd.problems.digits:digits",
    "synthetic-mlp": "psgd.problems.synthetic_mlp:synthetic_mlp",
    "lenet": "psgd.problems.lenet:lenet",
    "lenet-300-100": "psgd.problems.lenet:lenet_300_100",
    "cifar10-full": "psgd.problems.cifar10_full:cifar10_full",
    "logistic": "psgd.problems.logistic:logistic",
    "least-squares": "psgd.problems.least_squares:least_squares",
    "quadratic": "psgd.problems.quadratic:quadratic",
    "kl-square": "psgd.problems.kl_examples:Square",
    "kl-sine": "psgd.problems.kl_examples:Sine",
    "kl-softplus": "psgd.problems.kl_examples:Softplus",
}


class NumpyProblem:
    """What the built-in ones declare alike. `psgd.Problem` says what each means."""

    uses_global_generators = False
    evaluation_batch = 4096
    lr_delay: int | None = 31  # a step of 0.04 / L is stable up to a fixed delay of 38


def check_fits_in_memory(cause: str, nbytes: int) -> None:
    """Refuse a generated problem that this host cannot hold, before any of it is made."""
    import psutil  # `psgd --help` imports this module

    total = psutil.virtual_memory().total
    if nbytes > total / 2:
        raise InputError(f"{cause} needs {nbytes / 1e9:,.1f} GB; the limit is half of this host's {total / 1e9:.1f} GB")
