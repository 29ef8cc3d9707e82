"""The built-in problems. Each is a function whose keywords are the problem options that it takes."""

BUILT_IN = {
    "digits": "psgd.problems.digits:digits",
    "synthetic-mlp": "psgd.problems.synthetic_mlp:synthetic_mlp",
    "lenet": "psgd.problems.lenet:lenet",
    "lenet-300-100": "psgd.problems.lenet_300_100:lenet_300_100",
    "cifar10-full": "psgd.problems.cifar10_full:cifar10_full",
    "logistic": "psgd.problems.logistic:logistic",
    "least-squares": "psgd.problems.least_squares:least_squares",
    "quadratic": "psgd.problems.quadratic:quadratic",
    "kl-square": "psgd.problems.kl_examples:Square",
    "kl-sine": "psgd.problems.kl_examples:Sine",
    "kl-softplus": "psgd.problems.kl_examples:Softplus",
}
