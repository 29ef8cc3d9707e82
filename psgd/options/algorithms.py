"""The algorithms. Each is one row of choices, and no code elsewhere asks for one by name."""

from typing import Literal, NamedTuple


class Algorithm(NamedTuple):
    # A worker reads a copy of one version, blocks that may be of several, or the iterate while others write to it.
    read: Literal["copy", "blocks", "shared"]
    # It returns one gradient, or the weights and the momentum after an epoch of its shard.
    job: Literal["gradient", "epoch"]
    # The server runs the user's optimizer, grants the worker a write, makes SMG's step, or averages the epochs.
    rule: Literal["optimizer", "grant", "smg", "merge"]
    # All jobs under way are applied before the next round of one job for each worker, or before the next epoch.
    fence: Literal["none", "round", "epoch"]
    is_serial: bool = False  # one worker, in the caller's process
    is_automatic: bool = False  # psgd chooses its rule for delays, and under a partition weighs the shards by size


ALGORITHMS = {
    "con": Algorithm("copy", "gradient", "optimizer", "none"),
    "auto": Algorithm("copy", "gradient", "optimizer", "none", is_automatic=True),
    "incon": Algorithm("blocks", "gradient", "optimizer", "none"),
    "hogwild": Algorithm("shared", "gradient", "grant", "none"),
    "sync": Algorithm("copy", "gradient", "optimizer", "round"),
    "smg": Algorithm("copy", "epoch", "merge", "round", is_serial=True),
    "async-smg": Algorithm("copy", "gradient", "smg", "epoch"),
    "local-smg": Algorithm("copy", "epoch", "merge", "round"),
}
