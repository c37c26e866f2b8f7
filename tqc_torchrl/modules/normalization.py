"""Running moments, and the observation normalizer.

An update consists of dozens of operations on small arrays, which NumPy dispatches several times faster than
PyTorch. Each is therefore written once against the API that both share: `xp` is NumPy for data on the host,
and torch for data on an accelerator, where shapes are static and nothing is read back.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tqc_torchrl.private_api import get_tensor_version

Array: TypeAlias = Any  # A NumPy array or a tensor.

_MAX_STANDARD_SCORE = 10.0
_NORMAL_MEAN_ABS_DEVIATION = math.sqrt(2 / math.pi)
_MAX_INITIAL_OUTLIERS = 4
_OUTLIER_RATIO = 10


class RunningMoments(nn.Module):
    """The count, mean and variance of a stream of vectors, in float64."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    host_only_attributes: tuple[str, ...] = ("_host_arrays", "_uploaded_versions")  # A CUDA graph never reads these.

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.zeros((), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(size, dtype=torch.float64))
        self._host_arrays: dict[str, np.ndarray] = {}
        self._uploaded_versions: list[int] = []

    @property
    def is_on_host(self) -> bool:
        return self.count.is_cpu

    @contextmanager
    def _edit_statistics(self, is_host_data: bool) -> Iterator[tuple[Any, SimpleNamespace]]:
        """Yield the array library and the buffers as its arrays, to be modified in place."""
        buffers: dict[str, Any] = self._buffers
        if self.is_on_host:
            yield np, SimpleNamespace(**{name: buffer.numpy() for name, buffer in buffers.items()})
        elif is_host_data:
            # Updating a host copy and uploading it replaces every kernel launch with one transfer per buffer.
            if self._uploaded_versions != list(map(get_tensor_version, buffers.values())):
                self._host_arrays = {name: buffer.cpu().numpy().copy() for name, buffer in buffers.items()}
            yield np, SimpleNamespace(**self._host_arrays)
            for name, buffer in buffers.items():
                buffer.copy_(torch.from_numpy(self._host_arrays[name]), non_blocking=True)
            self._uploaded_versions = list(map(get_tensor_version, buffers.values()))
        else:
            yield torch, SimpleNamespace(**buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Convert in place, as for parameters, so that the buffers stay tied to the groups of a loss.
        for name, buffer in self.named_buffers():
            converted = fn(buffer)
            if converted.is_meta or buffer.is_meta:
                setattr(self, name, converted)
            else:
                buffer.data = converted
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_uploaded_versions": []}  # Version counters restart in a copy.


class ObservationNormalizer(RunningMoments):
    """Standardizes vectors by running statistics, and clips the result to ``±max_value``.

    No epsilon is added to the variance, because it would make the result depend on the units. Instead, a feature
    that has varied by no more than its rounding error maps to 0. With `damp_rare`, the divisor is the variance over
    the mean absolute deviation, scaled to equal the standard deviation of a normal distribution. For a sparse
    feature, such as a contact force, that is the size of its spikes, not the much smaller standard deviation.
    """

    mean_abs_deviation: Tensor
    inverse_scale: Tensor
    held_out_value: Tensor

    def __init__(self, size: int, damp_rare: bool = False, max_value: float = _MAX_STANDARD_SCORE) -> None:
        super().__init__(size)
        self.damp_rare, self.max_value = damp_rare, max_value
        if damp_rare:
            self.register_buffer("mean_abs_deviation", torch.full_like(self.mean, _NORMAL_MEAN_ABS_DEVIATION))
        self.register_buffer("inverse_scale", torch.ones(size))
        self.register_buffer("held_out_value", torch.zeros_like(self.mean))

    def forward(self, values: Tensor) -> Tensor:
        inverse_scale = self.inverse_scale
        # Subtract in the input's precision: float64 values with a large offset would not survive a cast.
        centered = values - self.mean.to(torch.promote_types(values.dtype, inverse_scale.dtype))
        return (centered * inverse_scale).clamp(-self.max_value, self.max_value).to(inverse_scale.dtype)

    def update(self, values: Tensor, mask: Tensor | None = None) -> None:
        """Add the ``[*batch, size]`` `values` for which the ``[*batch]`` `mask` is true to the statistics."""
        if not values.numel():
            return
        epsilon = torch.finfo(torch.float64 if values.dtype == torch.float64 else torch.float32).eps
        with self._edit_statistics(values.is_cpu) as (xp, state):
            rows = convert_tensor(xp, values, xp.float64).reshape(-1, len(state.mean))
            is_valid = None if mask is None else convert_tensor(xp, mask, xp.bool).reshape(-1, 1)
            if is_valid is not None:
                rows = xp.where(is_valid, rows, state.mean)
            deviations = self._clip_outliers(xp, state, rows, is_valid) - state.mean
            previous_count = state.count + 0
            shift = accumulate_moments(state, deviations, is_valid)
            if self.damp_rare:
                distances = abs(deviations - shift) if is_valid is None else abs(deviations - shift) * is_valid
                total = previous_count * state.mean_abs_deviation + distances.sum(0)
                state.mean_abs_deviation[...] = total / (state.count + (state.count == 0))
            state.inverse_scale[...] = self._compute_inverse_scale(xp, state, epsilon)

    def complete_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Derive the entries that state dicts of version 0.2 lack from the moments that they have."""
        if f"{prefix}deviation" in state_dict:
            state_dict[f"{prefix}mean_abs_deviation"] = state_dict.pop(f"{prefix}deviation")
        names = ["count", "mean", "variance", *["mean_abs_deviation"] * self.damp_rare]
        if all(prefix + name in state_dict for name in names):
            if state_dict[f"{prefix}count"].ndim:  # Stacked once per critic.
                state_dict.update({prefix + name: state_dict[prefix + name][0] for name in names})
            state = SimpleNamespace(**{name: state_dict[prefix + name] for name in names})
            inverse_scale = self._compute_inverse_scale(torch, state, torch.finfo(torch.float32).eps)
            state_dict.setdefault(f"{prefix}inverse_scale", inverse_scale.to(self.inverse_scale.dtype))
            state_dict.setdefault(f"{prefix}held_out_value", state.mean)

    def _compute_scale(self, xp: Any, state: SimpleNamespace) -> Array:
        if not self.damp_rare:
            return xp.sqrt(state.variance)
        deviation = state.mean_abs_deviation
        return _NORMAL_MEAN_ABS_DEVIATION * state.variance / (deviation + (deviation == 0))

    def _compute_inverse_scale(self, xp: Any, state: SimpleNamespace, epsilon: float) -> Array:
        """Return the gain: 0 below the rounding error, and never so large that one rounding step exceeds 1/4."""
        scale, rounding_error = self._compute_scale(xp, state), epsilon * abs(state.mean)
        return (scale > rounding_error) / (xp.maximum(scale, 4 * rounding_error) + torch.finfo(torch.float32).tiny)

    def _clip_outliers(self, xp: Any, state: SimpleNamespace, rows: Array, is_valid: Array | None) -> Array:
        """Clip `rows` so that one outlier has a bounded effect, while a lasting change still takes over quickly."""
        scale, center = self._compute_scale(xp, state), state.mean
        # Beyond the range of `forward`, one value adds at most a quarter to the variance.
        limit = xp.maximum(_MAX_STANDARD_SCORE * scale, xp.sqrt(state.variance * (state.count / 4)))
        has_no_scale = scale * state.count == 0
        if xp is torch or (has_no_scale & (rows != center)).any():
            initial_center, initial_limit = self._estimate_initial_range(xp, state, rows, is_valid)
            center, limit = xp.where(has_no_scale, initial_center, center), xp.where(has_no_scale, initial_limit, limit)
            state.mean[...] = state.mean.clip(center - limit, center + limit)
        return xp.minimum(xp.maximum(rows, center - limit), center + limit)

    @staticmethod
    def _estimate_initial_range(
        xp: Any, state: SimpleNamespace, rows: Array, is_valid: Array | None
    ) -> tuple[Array, Array]:
        """Return a robust center and half-width for features that have been constant so far.

        The first value that differs cannot be told from an outlier, so it is held out until a second one arrives.
        """
        earlier = [
            xp.where(state.count > 0, state.mean, xp.nan),
            xp.where(state.count > 1, state.held_out_value, xp.nan),
        ]
        values = xp.concatenate([xp.stack(earlier), rows if is_valid is None else xp.where(is_valid, rows, xp.nan)])
        is_present = values == values
        median = _sort(xp, values)[(is_present[:, :1].sum(0) - 1) // 2][0]  # NaN sorts last.
        center = xp.where((state.count > 2) | (median != median), state.mean, median)
        deviations = xp.where(is_present, values - center, 0.0)
        lowest, highest = xp.amin(deviations, 0), xp.amax(deviations, 0)
        state.held_out_value[...] = center + xp.where(highest > -lowest, highest, lowest)
        return center, estimate_initial_limit(xp, abs(deviations), _OUTLIER_RATIO)


def accumulate_moments(state: SimpleNamespace, deviations: Array, is_valid: Array | None) -> Array:
    """Add ``[row_count, size]`` deviations from the current mean to the moments. Returns the change in the mean."""
    count = state.count + (len(deviations) if is_valid is None else is_valid.sum())
    deviations = deviations if is_valid is None else deviations * is_valid
    divisor = count + (count == 0)
    shift = deviations.sum(0) / divisor
    # abs removes a negative rounding error.
    state.variance[...] = abs(
        (state.count * state.variance + (deviations * deviations).sum(0)) / divisor - shift * shift
    )
    state.mean[...] = state.mean + shift
    state.count[...] = count
    return shift


def estimate_initial_limit(xp: Any, magnitudes: Array, outlier_ratio: float) -> Array:
    """Return the maximum over axis 0, or the maximum of the inliers if it exceeds that by more than `outlier_ratio`.

    The inliers are all but the few largest values or, in sparse data, all but the largest.
    """
    ascending = _sort(xp, magnitudes)
    inlier_maximum = ascending[-2 - min(_MAX_INITIAL_OUTLIERS - 1, len(ascending) // 16)]
    inlier_maximum = xp.where(inlier_maximum > 0, inlier_maximum, ascending[-2])
    return xp.where(ascending[-1] > outlier_ratio * inlier_maximum, inlier_maximum, ascending[-1])


def _sort(xp: Any, values: Array) -> Array:
    return np.sort(values, 0) if xp is np else values.sort(0).values


def convert_tensor(xp: Any, tensor: Tensor, dtype: Any) -> Array:
    if xp is torch:
        return tensor.detach().to(dtype)
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True).astype(dtype, copy=False)
