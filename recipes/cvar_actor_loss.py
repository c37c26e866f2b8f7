"""A risk-averse actor, as a `TQCLoss` subclass.

TQC itself is not risk-averse: truncation only offsets overestimation in the critic target, and the actor maximizes
the mean of all atoms. Here it maximizes their conditional value at risk (CVaR), the mean of the lowest fraction.
The atoms are not calibrated probabilities, so this gives no guarantee on the failure rate.
"""

import math
from functools import partial
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor

from tqc_torchrl import TQCConfig, TQCLoss, functional, make_trainer


class CVaRLoss(TQCLoss):
    def __init__(self, *args: Any, risk_level: float = 0.25, **kwargs: Any) -> None:
        if not 0 < risk_level <= 1:
            raise ValueError(f"risk_level must be greater than 0 and at most 1, got {risk_level}.")
        super().__init__(*args, **kwargs)
        self.risk_level = risk_level

    def actor_loss(self, tensordict: TensorDictBase) -> tuple[Tensor, dict[str, Tensor]]:
        batch, log_prob = self.sample_action(tensordict)
        atoms = functional.pool(self.quantiles(batch)) / self.reward_unit  # alpha refers to scaled rewards.
        cvar = atoms.topk(math.ceil(self.risk_level * atoms.shape[-1]), largest=False).values.mean(-1)
        return self.apply_reduction(self.alpha * log_prob - cvar, tensordict), {"log_prob": log_prob.detach()}


if __name__ == "__main__":
    config = TQCConfig(env="Hopper-v5", frames=100_000)
    print(make_trainer(config, loss=partial(CVaRLoss, risk_level=0.25)).train())
