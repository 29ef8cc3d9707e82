"""Several optimizers, each with parameters of its own, behind the interface of one."""

from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer


class Combined(Optimizer):
    """It has no settings and no state but its members'. A scheduler sees all their groups, in order."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        # A cyclic scheduler looks here for a momentum that it can set in every group.
        self.defaults = {
            key: own for key, own in members[0].defaults.items() if all(key in m.defaults for m in members)
        }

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
