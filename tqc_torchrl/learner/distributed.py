"""Data-parallel updates: every rank samples its own batch, and all apply the mean gradient."""

from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict, TensorDictBase
from torch import nn

from tqc_torchrl.learner.optimizer import Gradients
from tqc_torchrl.learner.stepper import TQCStepper
from tqc_torchrl.learner.update import METRIC_NAMES


def average_gradients(gradients: Gradients) -> Gradients:
    """All-reduce one flat buffer. `DistributedDataParallel` does not support the update's `autograd.grad`."""
    present = [gradient for gradient in gradients if gradient is not None]
    flat = torch.cat([gradient.reshape(-1) for gradient in present])
    dist.all_reduce(flat)
    parts = iter((flat / dist.get_world_size()).split([gradient.numel() for gradient in present]))
    return [None if gradient is None else next(parts).view(gradient.shape) for gradient in gradients]


class DistributedLearner:
    """A `Learner` whose weights, statistics and metrics are identical on every rank."""

    def __init__(self, stepper: TQCStepper) -> None:
        self._stepper, stepper.reduce_gradients = stepper, average_gradients

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stepper, name)

    def update_from_replay(self, updates: int) -> TensorDictBase:
        return self._synchronize_ranks(self._stepper.update_from_replay(updates))

    def update_with_hooks(self, trainer: Any) -> TensorDictBase:
        return self._synchronize_ranks(self._stepper.update_with_hooks(trainer))

    @torch.no_grad()
    def _synchronize_ranks(self, metrics: TensorDictBase) -> TensorDictBase:
        """Average the metrics, and adopt rank 0's batch norm statistics, as `DistributedDataParallel` does."""
        loss = self._stepper.loss
        buffers = _get_statistics(loss.actor_network_params) + _get_statistics(loss.qvalue_network_params)
        buffers += _get_statistics(loss.qvalue_network_params, loss.target_qvalue_network_params)
        means = torch.stack([metrics[name] for name in METRIC_NAMES]) / dist.get_world_size()
        flat = torch.cat([means, *(buffer.reshape(-1) for buffer in buffers)])
        if dist.get_rank():
            flat[len(means) :] = 0
        dist.all_reduce(flat)
        means, *parts = flat.split([len(means), *(buffer.numel() for buffer in buffers)])
        for buffer, part in zip(buffers, parts, strict=True):
            buffer.copy_(part.view(buffer.shape))
        return TensorDict(dict(zip(METRIC_NAMES, means.clone(), strict=True)))


def _get_statistics(online: TensorDictBase, target: TensorDictBase | None = None) -> list[torch.Tensor]:
    """Return the float32 buffers of `online`, or their counterparts in `target`."""
    items = online.items(include_nested=True, leaves_only=True)
    keys = [key for key, tensor in items if not isinstance(tensor, nn.Parameter) and tensor.dtype == torch.float32]
    return [(online if target is None else target)[key] for key in keys]
