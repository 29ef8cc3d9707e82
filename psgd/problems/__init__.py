"""The built-in problems. Each is a function whose keywords are the problem options that it takes."""

BUILT_IN = {
    "digits": "psgd.problems.digits:digits",
    "synthetic-mlp": "psgd.problems.synthetic_mlp:synthetic_mlp",
    "lenet": "psgd.problems.lenet:lenet",
}
