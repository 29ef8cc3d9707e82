"""Running the user's code under a seed, without a trace in any generator."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from psgd.core.randomness import Purpose, fresh_generator, global_generators_kept, seed_global_generators


def loading_seed(use: str, *numbers: int) -> int:
    """Saved runs replay only as long as the words for each use stay."""
    return int(np.random.SeedSequence([Purpose.LOADING, *use.encode(), *numbers]).generate_state(1)[0])


@contextmanager
def seeded(seed: int, owners: Iterable[object] = ()) -> Iterator[None]:
    """The global generators, and those that the `owners` have as attributes."""
    swaps = [
        (vars(owner), name, own, fresh)
        for place, owner in enumerate(owners)
        for name, own in getattr(owner, "__dict__", {}).items()
        if (fresh := fresh_generator(own, (seed + 1 + place) % 2**32))
    ]
    torch_state = torch.default_generator.get_state()
    try:
        with global_generators_kept():
            seed_global_generators(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            for attributes, name, _, fresh in swaps:
                attributes[name] = fresh
            yield
    finally:
        torch.default_generator.set_state(torch_state)
        for attributes, name, own, _ in swaps:
            attributes[name] = own
