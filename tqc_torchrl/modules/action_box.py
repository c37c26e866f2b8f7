"""The affine map between an env's action box and the [-1, 1] box that the networks use."""

import math
from typing import TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torchrl.data import Composite, TensorSpec

from tqc_torchrl.errors import InputError

# Bounds of ±1e6 or wider are a common placeholder for an unbounded space.
_MAX_ACTION_RANGE = 2e6


class ActionBox(nn.Module):
    """A bounded, continuous action space. An integer `action_spec` means a [-1, 1] box of that size."""

    low: Tensor
    high: Tensor
    center: Tensor
    half_range: Tensor

    def __init__(self, action_spec: "ActionSpec", batch_shape: tuple[int, ...] = ()) -> None:
        super().__init__()
        low, high = _get_bounds(action_spec)
        if batch_shape and low.shape[: len(batch_shape)] == batch_shape:
            low, high = low[(0,) * len(batch_shape)], high[(0,) * len(batch_shape)]
        if not (high - low < _MAX_ACTION_RANGE).all():
            raise InputError(
                f"The actions are unbounded (from {low.min():g} to {high.max():g}), but TQC requires finite bounds. "
                "Set action_bounds (--action-bounds LOW HIGH) to the limits of the actuators."
            )
        self.shape = tuple(low.shape)
        self.size = math.prod(self.shape)
        # Round inward, so that every float32 action is within the env's float64 bounds.
        low32, high32 = low.float(), high.float()
        self.register_buffer("low", torch.where(low32 < low, low32.nextafter(high32), low32).flatten())
        self.register_buffer("high", torch.where(high32 > high, high32.nextafter(low32), high32).flatten())
        self.register_buffer("center", (self.low + self.high) / 2)
        self.register_buffer("half_range", (self.high - self.low) / 2)

    def from_unit(self, unit_action: Tensor) -> Tensor:
        """Map ``[*batch, size]`` in [-1, 1] to ``[*batch, *shape]`` in the env's units."""
        action = torch.addcmul(self.center, self.half_range, unit_action).clamp(self.low, self.high)
        return action if len(self.shape) == 1 else action.reshape(action.shape[:-1] + self.shape)

    def to_unit(self, action: Tensor) -> Tensor:
        """Invert `from_unit`. A dimension whose bounds are equal maps to 0."""
        flat = action.reshape(*action.shape[: action.ndim - len(self.shape)], self.size).to(self.center.dtype)
        return (flat - self.center) / torch.where(self.half_range > 0, self.half_range, 1.0)


ActionSpec: TypeAlias = int | TensorSpec | spaces.Space | ActionBox


def get_batch_shape(observation_spec: object) -> tuple[int, ...]:
    """Return the leading dimensions that a batched env adds to all its specs."""
    return tuple(observation_spec.shape) if isinstance(observation_spec, Composite) else ()


def _get_bounds(spec: ActionSpec) -> tuple[Tensor, Tensor]:
    if isinstance(spec, ActionBox):
        return spec.low.double().view(spec.shape), spec.high.double().view(spec.shape)
    if isinstance(spec, int):
        spec = spaces.Box(-1, 1, (spec,))
    if isinstance(spec, Composite):
        leaves = list(spec.values(include_nested=True, leaves_only=True))
        if len(leaves) != 1:
            raise InputError(f"The env has {len(leaves)} action keys. Concatenate them into one Bounded action.")
        spec = leaves[0]
    if isinstance(spec, spaces.Box) and np.issubdtype(spec.dtype, np.floating):
        return torch.tensor(spec.low).double(), torch.tensor(spec.high).double()
    if isinstance(spec, TensorSpec) and spec.dtype.is_floating_point and hasattr(spec.space, "low"):
        low, high = spec.space.low.cpu().double(), spec.space.high.cpu().double()
        return low.expand(spec.shape), high.expand(spec.shape)
    description = f"{type(spec).__name__}, {getattr(spec, 'dtype', None)}"
    raise InputError(
        f"TQC needs continuous actions (a float Box), but these are discrete ({description}). Try DQN or PPO."
    )
