"""SMG's steps per second: with batch size 1 on a LIBSVM file, and on a torch problem.

python benchmarks/smg.py path/to/w8a
"""

import sys
import warnings
from typing import Any

import numpy as np
import torch
from peers import Trial, gradients_per_second
from sklearn.linear_model import SGDClassifier
from timing import medians, print_table, seconds, summary_of
from workloads import build

import psgd
from psgd.problems.logistic import PENALTY_WEIGHT, logistic

EPOCHS, LR, BETA = 50, 0.001, 0.5


def numpy_epoch(rows: np.ndarray, labels: np.ndarray) -> None:
    x, u, v = np.zeros((3, rows.shape[1]))
    for step, row in enumerate(np.random.default_rng(0).permutation(len(rows)), 1):
        a, y = rows[row], labels[row]
        g = -y / (1 + np.exp(y * a.dot(x))) * a + PENALTY_WEIGHT * x / (1 + x * x) ** 2
        u += (g - u) / step
        x -= LR * (BETA * v + (1 - BETA) * g)


def steps_per_second(problem: Any, steps: float, epochs: int, **options: Any) -> float:
    return (
        steps
        * epochs
        / summary_of(problem, algorithm="smg", epochs=epochs, lr=LR, threads=1, **options)["train_seconds"]
    )


def main(path: str) -> None:
    warnings.simplefilter("ignore")
    problem = logistic(path)
    count, dense = problem.samples, problem.features.toarray()
    sparse = problem.features.copy()
    sparse.indices, sparse.indptr = sparse.indices.astype(np.int32), sparse.indptr.astype(np.int32)
    classifier = SGDClassifier("log_loss", max_iter=EPOCHS, tol=None, fit_intercept=False)
    model, loss, data, batch_size, _ = build("mlp")
    mlp = psgd.TorchProblem(model, loss, data)
    torch.set_num_threads(1)
    rates = medians(
        {
            "smg": lambda: steps_per_second(problem, count, EPOCHS, batch_size=1),
            "smg, evaluating all rows each epoch": lambda: steps_per_second(
                problem, count, EPOCHS, batch_size=1, eval_every="1epoch", eval_samples="all"
            ),
            "NumPy loop": lambda: count / seconds(lambda: numpy_epoch(dense, problem.labels)),
            "SGDClassifier": lambda: count * EPOCHS / seconds(lambda: classifier.fit(sparse, problem.labels)),
            "smg on mlp": lambda: steps_per_second(mlp, len(data) / batch_size, 6, batch_size=batch_size),
            "torch SGD loop on mlp": lambda: gradients_per_second(Trial("serial", "mlp", 2)),
        },
        3,
    )
    bases = {name: "torch SGD loop on mlp" if "mlp" in name else "NumPy loop" for name in rates}
    rows = [(name, f"{rate:,.0f}", f"{rate / rates[bases[name]]:.2f}") for name, rate in rates.items()]
    print_table(("method", "steps a second", "ratio to the plain loop"), rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
