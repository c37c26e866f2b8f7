"""One TQC update as a function of tensors. Eager, compiled and CUDA-graphed runs all call `run_update`."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from tqc_torchrl.learner.optimizer import AdamState, Gradients, apply_adam_, clip_gradients
from tqc_torchrl.objectives.loss import ATOMS_KEY, TQCLoss
from tqc_torchrl.objectives.polyak import PolyakUpdate
from tqc_torchrl.objectives.sequences import unroll_sequences
from tqc_torchrl.rollouts import NOISE_KEYS, SEQUENCE

METRIC_NAMES = ("loss_qvalue", "loss_actor", "loss_alpha", "alpha", "entropy")

Columns = dict[NestedKey, Tensor]


class UpdatePlan(NamedTuple):
    """The state and settings of a series of updates. A stage that is None is left to the caller."""

    loss: TQCLoss
    parameters: list[Tensor]
    metric_sums: Tensor
    replay: Any
    has_custom_forward: bool
    mixed_precision: bool
    reduce_gradients: Callable[[Gradients], Gradients] | None
    max_grad_norm: float | None
    max_grad_value: float | None
    adam: AdamState | None
    projection_mask: tuple[bool, ...]
    polyak: PolyakUpdate | None


class UpdateResult(NamedTuple):
    gradients: Gradients | None  # None if they have been applied.
    td_error: Tensor | None  # None if the update gathered its own batch.
    raw_gradients: Gradients  # Before clipping.
    atoms: Tensor | None  # None if a subclass of the loss does not report them.


def run_update(plan: UpdatePlan, source: Tensor | Columns, noise: Tensor, train_actor: bool) -> UpdateResult:
    """Update the state in `plan` in place, and add the metrics to `plan.metric_sums`.

    `source` is either the random integers for `plan.replay.gather_batch` or the columns of a batch. `noise` is
    the ``[2, *batch, action_size]`` policy noise for s and s', used unless the batch has its own.
    """
    is_gathered = isinstance(source, Tensor)
    batch = plan.replay.gather_batch(source) if is_gathered else TensorDict(source, noise.shape[1:-1])
    if plan.loss.noise_size is not None:
        for key, values in zip(NOISE_KEYS, noise.unbind(0), strict=True):
            if batch.get(key, None) is None:
                batch.set(key, values)
    if batch.get(SEQUENCE, None) is None:
        total, metrics, td_error, atoms = _compute_losses(plan, batch, train_actor)
    else:
        total, metrics, td_error, atoms = _compute_losses(plan, unroll_sequences(plan.loss, batch), train_actor)
        td_error = td_error.view(len(batch), -1).mean(1)
    gradients = _compute_gradients(total, plan.parameters)
    if plan.reduce_gradients is not None:
        gradients = plan.reduce_gradients(gradients)
    raw_gradients = gradients
    if plan.max_grad_norm is not None:
        gradients = clip_gradients(gradients, plan.max_grad_norm)
    if (bound := plan.max_grad_value) is not None:
        gradients = [None if gradient is None else gradient.clamp(-bound, bound) for gradient in gradients]
    if plan.adam is not None:
        apply_adam_(plan.adam, gradients, plan.projection_mask)
        plan.loss.clamp_log_alpha()
    if plan.polyak is not None:
        plan.polyak.step()
    plan.metric_sums[: len(metrics)].add_(metrics)
    return UpdateResult(
        gradients if plan.adam is None else None, None if is_gathered else td_error, raw_gradients, atoms
    )


@cache
def overrides_forward(loss_type: type[TQCLoss]) -> bool:
    """Return whether a subclass may add loss terms in `forward`, which critic-only updates must then call too."""
    return inspect.unwrap(loss_type.forward) is not inspect.unwrap(TQCLoss.forward)


def _compute_losses(
    plan: UpdatePlan, batch: TensorDictBase, train_actor: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the total loss, metrics, TD error and atoms. Without `train_actor`, the only metric is the first."""
    loss, device_type = plan.loss, plan.metric_sums.device.type
    with torch.autocast(device_type, torch.bfloat16, cache_enabled=False) if plan.mixed_precision else nullcontext():
        if train_actor or plan.has_custom_forward:
            batch.set(ATOMS_KEY, plan.metric_sums.new_empty(*batch.shape, 0))
            output = dict(loss(batch).items())
            td_error, atoms = batch.get(loss.tensor_keys.priority), batch.get(ATOMS_KEY)
            atoms = atoms if atoms.numel() else None
        else:
            loss_qvalue, details = loss.qvalue_v2_loss(batch)
            output, td_error, atoms = {"loss_qvalue": loss_qvalue}, details["td_error"], details.get("atoms")
    skipped_names = () if train_actor else METRIC_NAMES[1:]
    total: Any = sum(value for name, value in output.items() if name.startswith("loss") and name not in skipped_names)
    metrics = torch.stack([output[name].detach() for name in METRIC_NAMES if name not in skipped_names])
    return total, metrics, td_error, atoms


def _compute_gradients(total: Tensor, parameters: list[Tensor]) -> Gradients:
    """Return the gradient of `total` for each parameter, or None for a frozen or unused one."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    gradients = iter(torch.autograd.grad(total, trainable, allow_unused=True))
    return [next(gradients) if parameter.requires_grad else None for parameter in parameters]
