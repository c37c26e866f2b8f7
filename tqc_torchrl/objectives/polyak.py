"""The target network update."""

import torch
from torch import Tensor, nn
from torchrl.objectives import LossModule
from torchrl.objectives.utils import TargetNetUpdater

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.parameters import get_named_tensors


class PolyakUpdate(TargetNetUpdater):
    """Sets each target parameter to ``(1 - tau) * target + tau * source``, and copies each buffer.

    `step` has no Python-side state, so it can be compiled and captured in a CUDA graph. Buffers hold running
    statistics, which need no further averaging.

    >>> from tqc_torchrl import QuantileCritic, TQCLoss, make_actor
    >>> updater = PolyakUpdate(TQCLoss(make_actor(3, 1), QuantileCritic(3, 1)), tau=0.005)
    >>> updater.step()
    """

    def __init__(self, loss_module: LossModule, *, tau: float = defaults.TARGET_RATE) -> None:
        if not 0 < tau <= 1:
            raise InputError(f"tau must be greater than 0 and at most 1, got {tau}.")
        super().__init__(loss_module)
        self.tau = tau
        self._parameters: tuple[list[Tensor], list[Tensor]] = ([], [])
        self._buffers: tuple[list[Tensor], list[Tensor]] = ([], [])
        for source_name, target_name in zip(self._source_names, self._target_names, strict=True):
            targets = get_named_tensors(getattr(loss_module, target_name))
            for name, source in get_named_tensors(getattr(loss_module, source_name)).items():
                pairs = self._parameters if isinstance(source, nn.Parameter) else self._buffers
                pairs[0].append(targets[name])
                pairs[1].append(source)

    @torch.no_grad()
    def step(self) -> None:
        # The compiler fuses per-tensor operators with the optimizer step, but not foreach operators.
        for target, source in zip(*self._parameters, strict=True):
            target.lerp_(source, self.tau)
        for target, source in zip(*self._buffers, strict=True):
            target.copy_(source)
