"""The mathematics of TQC (Kuznetsov et al., 2020, arXiv 2005.04269) as functions of plain tensors.

``atoms`` are always ``[N, *batch, M]``: N critics, each with M quantile estimates of the return.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError

# Above this number of target atoms, sorting is faster on a CPU than a fused pass over all pairs.
_MAX_FUSED_TARGET_COUNT = 400
_IS_TRACING = ContextVar("is_tracing", default=False)


class QuantileLoss(NamedTuple):
    """Each critic's loss and its mean absolute error (without gradient), both of shape ``[N, *batch]``."""

    loss: Tensor
    absolute_error: Tensor


def quantile_levels(
    num_quantiles: int, *, dtype: torch.dtype | None = None, device: torch.device | None = None
) -> Tensor:
    """Return the quantile level ``(m - 1/2) / M`` of each of a critic's M atoms.

    >>> quantile_levels(2)
    tensor([0.2500, 0.7500])
    """
    if num_quantiles < 1:
        raise InputError(f"num_quantiles must be at least 1, got {num_quantiles}.")
    return (torch.arange(num_quantiles, dtype=dtype, device=device) + 0.5) / num_quantiles


def pool(atoms: Tensor) -> Tensor:
    """Concatenate all critics' atoms: ``[N, *batch, M]`` to ``[*batch, N * M]``.

    >>> pool(torch.tensor([[4, 5], [6, 8]]))
    tensor([4, 5, 6, 8])
    """
    if atoms.ndim < 2:
        raise InputError(f"Atoms must be [N, *batch, M], got shape {list(atoms.shape)}.")
    return atoms.movedim(0, -2).flatten(-2)


def truncate(pooled: Tensor, dropped: float) -> Tensor:
    """Sort the pooled atoms and remove the ``floor(dropped)`` largest.

    >>> truncate(pool(torch.tensor([[4, 5, 7], [6, 8, 12]])), 2)
    tensor([4, 5, 6, 7])
    """
    _validate_drop_count(dropped, pooled.shape[-1])
    return pooled.sort(-1).values[..., : pooled.shape[-1] - math.floor(dropped)]


def soft_target(
    next_atoms: Tensor, reward: Tensor, terminated: Tensor, discount: Tensor | float, entropy_bonus: Tensor
) -> Tensor:
    """Return ``reward + discount * (atom + entropy_bonus)``, or only the reward where the episode terminated.

    ``next_atoms`` is ``[*batch, K]``. The others are ``[*batch]``, and ``entropy_bonus`` is
    ``-alpha * log pi(a'|s')``. The atoms of a terminated transition are ignored, even if NaN.

    >>> soft_target(torch.tensor([4.0, 5.0]), torch.tensor(1.0), torch.tensor(False), 0.9, torch.tensor(0.1))
    tensor([4.6900, 5.5900])
    """
    batch_shape = next_atoms.shape[:-1]
    for name, value in (("reward", reward), ("terminated", terminated), ("entropy_bonus", entropy_bonus)):
        if value.shape != batch_shape:
            raise InputError(f"{name} must have the batch's shape {list(batch_shape)}, got {list(value.shape)}.")
    if isinstance(discount, Tensor):
        discount = discount.unsqueeze(-1)
    bootstrap = discount * (next_atoms + entropy_bonus.unsqueeze(-1))
    return reward.unsqueeze(-1) + torch.where(terminated.unsqueeze(-1), 0.0, bootstrap)


def quantile_huber_loss(
    atoms: Tensor, targets: Tensor, dropped: Tensor | float = 0, threshold: Tensor | float = defaults.HUBER_THRESHOLD
) -> QuantileLoss:
    """Return the mean quantile Huber loss over all pairs of an atom and a kept target.

    ``targets`` is ``[*batch, K]``, in any order, and receives no gradient. Its ``dropped`` largest are
    excluded by weight, so shapes stay static: the j-th smallest has weight ``clamp(K - dropped - j, 0, 1)``.
    The loss is quadratic for errors up to ``threshold`` and has slope 1 beyond. It is differentiable only once.

    >>> quantile_huber_loss(torch.tensor([[5.0]]), torch.tensor([5.5, 99.0]), dropped=1).loss
    tensor([0.0625])
    """
    if atoms.ndim < 2 or targets.ndim < 1 or atoms.shape[1:-1] != targets.shape[:-1]:
        raise InputError(
            f"Atoms must be [N, *batch, M] and targets [*batch, K], got {list(atoms.shape)} and {list(targets.shape)}."
        )
    num_critics, num_quantiles, num_targets = atoms.shape[0], atoms.shape[-1], targets.shape[-1]
    if not isinstance(dropped, Tensor):
        _validate_drop_count(dropped, num_targets)
    kept_count = num_targets - dropped
    is_fused = (torch.compiler.is_compiling() or _IS_TRACING.get()) and num_targets <= _MAX_FUSED_TARGET_COUNT
    sum_over_targets = _sum_sorted if atoms.device.type == "cpu" and not is_fused else _sum_pairs
    compute_dtype = torch.promote_types(atoms.dtype, torch.float32)
    locations, targets = pool(atoms.to(compute_dtype)) / threshold, targets.detach().to(compute_dtype) / threshold
    levels = quantile_levels(num_quantiles, dtype=compute_dtype, device=atoms.device).repeat(num_critics)
    loss, gradient, error = sum_over_targets(locations.detach(), targets, levels, kept_count)
    # Attach the precomputed gradient, so that the backward pass does not iterate over all pairs again.
    loss = loss + gradient * (locations - locations.detach())

    def average_per_critic(sums: Tensor) -> Tensor:
        return sums.unflatten(-1, (num_critics, num_quantiles)).mean(-1).movedim(-1, 0) * threshold / kept_count

    return QuantileLoss(average_per_critic(loss), average_per_critic(error))


@contextmanager
def fuse_pairwise_loss() -> Iterator[None]:
    """Make `quantile_huber_loss` use the operators that are fastest when compiled, for tracers other than Dynamo."""
    token = _IS_TRACING.set(True)
    try:
        yield
    finally:
        _IS_TRACING.reset(token)


def squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``tanh(mean + std * noise)`` and its log-probability on [-1, 1], summed over the last dimension.

    The log-probability is computed from the pre-tanh value, so it stays accurate where the tanh saturates.

    >>> squashed_gaussian(torch.zeros(1), torch.zeros(1), torch.zeros(1))
    (tensor([0.]), tensor(-0.9189))
    """
    unsquashed = mean + log_std.exp() * noise
    log_gaussian = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_tanh_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return unsquashed.tanh(), (log_gaussian - log_tanh_slope).sum(-1)


def _validate_drop_count(dropped: float, atom_count: int) -> None:
    if not 0 <= dropped <= atom_count - 1:
        raise InputError(f"The number of dropped atoms must be from 0 to {atom_count - 1}, got {dropped}.")


def _sum_pairs(
    locations: Tensor, targets: Tensor, levels: Tensor, kept_count: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the loss, gradient and absolute error of each location, summed pairwise over the kept targets.

    Ranks come from comparisons instead of a sort, so that the compiler can fuse the whole computation. The batch
    is the innermost dimension, which vectorizes without a remainder or a reduction across vector lanes.
    """
    locations, targets = (_materialize_tensor(tensor.movedim(-1, 0)) for tensor in (locations, targets))
    levels = _materialize_tensor(levels).view(-1, *[1] * targets.ndim)
    each_target = targets.unsqueeze(1)
    smaller_count = torch.where(targets < each_target, 1.0, 0.0).sum(1)
    tie_count = torch.where(targets == each_target, 1.0, 0.0).sum(1)
    weights = _materialize_tensor(((kept_count - smaller_count.to(targets.dtype)) / tie_count).clamp(0, 1))

    residual = targets - locations.unsqueeze(1)
    distance = residual.abs()
    clipped = torch.where(distance > 1, 1.0, distance)
    gradient = weights * clipped * torch.where(residual < 0, 1 - levels, -levels)
    loss, error = gradient.abs() * (distance - 0.5 * clipped), weights * distance
    loss, gradient, error = (_materialize_tensor(pairs.sum(1)).movedim(0, -1) for pairs in (loss, gradient, error))
    return loss, gradient, error


def _materialize_tensor(tensor: Tensor) -> Tensor:
    """Return the same values, but force the compiler to store them instead of recomputing them for every pair."""
    tensor = tensor.contiguous()
    return tensor.as_strided(tensor.shape, tensor.stride())


def _sum_sorted(
    locations: Tensor, targets: Tensor, levels: Tensor, kept_count: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sums of `_sum_pairs` without forming the pairs.

    For each location, the loss is a polynomial in the target on each of four intervals, so prefix sums over the
    sorted targets give it exactly. They are prone to cancellation, so they are centered and in float64.
    """
    ascending = targets.sort(-1).values.double()
    origin = ascending[..., :1]
    y, z = (ascending - origin).contiguous(), locations - origin
    weights = (kept_count - torch.arange(y.shape[-1], dtype=y.dtype, device=y.device)).clamp(0, 1).expand_as(y)
    prefixes = pad(torch.stack([weights, weights * y, weights * y * y]).cumsum(-1), (1, 0))

    def sum_moments_below(boundary: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        end_indices = torch.searchsorted(y, boundary.contiguous())
        count, total, squares = prefixes.gather(-1, end_indices.expand(3, *end_indices.shape))
        residuals = total - count * z
        return count, residuals, squares - (total + residuals) * z

    count_far_left, residuals_far_left, squares_far_left = sum_moments_below(z - 1)
    _, residuals_left, squares_left = sum_moments_below(z)
    count_near, residuals_near, squares_near = sum_moments_below(z + 1)
    residuals_all = prefixes[1, ..., -1:] - kept_count * z
    count_far_right = kept_count - count_near

    loss_left = 0.5 * (squares_left - squares_far_left - count_far_left) - residuals_far_left
    loss_right = 0.5 * (squares_near - squares_left - count_far_right) + residuals_all - residuals_near
    gradient_left = count_far_left + residuals_far_left - residuals_left
    gradient_right = residuals_left - residuals_near - count_far_right
    loss = torch.lerp(loss_left, loss_right, levels.double())
    gradient = torch.lerp(gradient_left, gradient_right, levels.double())
    return (
        loss.to(locations.dtype),
        gradient.to(locations.dtype),
        (residuals_all - 2 * residuals_left).to(locations.dtype),
    )
