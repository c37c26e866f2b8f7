"""Q statistics and gradient norms. They are computed outside the compiled update, from its intermediate tensors."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm

from tqc_torchrl.learner.update import UpdatePlan, UpdateResult

DIAGNOSTIC_NAMES = ("q_mean", "q_std", "critic_grad_norm", "actor_grad_norm")
# A norm needs a reduction per parameter, which is too expensive for every update on a GPU.
_MIN_INTERVAL = 32


def select_diagnostic_update(first_update: int, count: int, policy_delay: int) -> int | None:
    """Return the index of the update to sample among `count` updates, or None. It starts a policy-delay cycle."""
    interval = math.ceil(_MIN_INTERVAL / policy_delay) * policy_delay
    return first_update + -first_update % policy_delay if -first_update % interval < count else None


@torch.no_grad()
def compute_diagnostics(plan: UpdatePlan, result: UpdateResult, foreach: bool | None = None) -> Tensor:
    """Return the values of `DIAGNOSTIC_NAMES`, with NaN for those that `result` does not provide."""
    loss, missing = plan.loss, plan.metric_sums.new_full((), math.nan)
    gradients = dict(zip(map(id, plan.parameters), result.raw_gradients, strict=True))

    def compute_norm(parameters: Iterable[Tensor]) -> Tensor:
        present = [gradient for parameter in parameters if (gradient := gradients.get(id(parameter))) is not None]
        return get_total_norm(present, foreach=foreach) if present else missing

    q_statistics = [missing, missing]
    if result.atoms is not None:
        atoms = result.atoms.float() * loss.reward_unit
        q_statistics = [atoms.mean(), atoms.std(-1, correction=0).mean()]
    norms = [compute_norm(group.parameters()) for group in (loss.qvalue_network_params, loss.actor_network_params)]
    return torch.stack(q_statistics + norms)
