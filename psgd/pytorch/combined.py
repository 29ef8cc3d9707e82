"""Several optimizers, each with parameters of its own, behind the interface of one."""

from collections import ChainMap
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class Combined(Optimizer):
    """It has no settings and no state but its members'. A scheduler sees all their groups, in order."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        self.defaults = dict(ChainMap(*(member.defaults for member in members)))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for member in self.members for group in member.param_groups]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return {parameter: state for member in self.members for parameter, state in member.state.items()}

    def step(self) -> None:  # type: ignore[override]
        for member in self.members:
            if any(parameter.grad is not None for group in member.param_groups for parameter in group["params"]):
                member.step()


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, Combined) else [optimizer]
