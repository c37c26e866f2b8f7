"""The columns of a stored transition, and the tensor operations that the ring and the buffer adapter share."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import torch
from tensordict import NestedKey, TensorDictBase, unravel_key
from torch import Tensor

from tqc_torchrl.rollouts import DONE, IS_INIT, MASK, REWARD, TERMINATED, TRUNCATED
from tqc_torchrl.specs import Field, get_legacy_key

STEPS_TO_NEXT_OBSERVATION = "steps_to_next_obs"
EPISODE_INDEX = ("collector", "episode_index")

Columns: TypeAlias = dict[NestedKey, Tensor]


class ColumnSpec(NamedTuple):
    """The shape and dtype of one transition's value in a column."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def get_next_key(key: NestedKey) -> NestedKey:
    return unravel_key(("next", key))


def is_next_key(key: NestedKey) -> bool:
    return isinstance(key, tuple) and key[0] == "next"


def get_renamed_keys(fields: Sequence[Field]) -> dict[NestedKey, NestedKey]:
    """Map the unprefixed key of each field whose name is reserved to its current key, under ``"next"`` too."""
    renamed_keys = {unravel_key(get_legacy_key(field)): unravel_key(field.key) for field in fields}
    renamed_keys = {old_key: key for old_key, key in renamed_keys.items() if old_key != key}
    return renamed_keys | {get_next_key(old_key): get_next_key(key) for old_key, key in renamed_keys.items()}


def get_column_specs(fields: Sequence[Field], action_shape: Sequence[int]) -> dict[NestedKey, ColumnSpec]:
    """The columns that the loss reads from a one-step transition."""
    specs: dict[NestedKey, ColumnSpec] = {
        "action": ColumnSpec(tuple(action_shape), torch.float32),
        REWARD: ColumnSpec((1,), torch.float32),
        TERMINATED: ColumnSpec((1,), torch.bool),
    }
    for field in fields:
        spec = ColumnSpec(tuple(field.shape), getattr(torch, field.dtype))
        specs[unravel_key(field.key)] = specs[get_next_key(field.key)] = spec
    return specs


def compute_row_bytes(specs: Mapping[NestedKey, ColumnSpec]) -> int:
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in specs.values())


def sum_discounted_rewards(rewards: Tensor, is_in_window: Tensor, gamma: float) -> Tensor:
    """The n-step reward ``[batch, 1]``, from `rewards` and the mask `is_in_window`, both ``[batch, n_step]``."""
    discounts = gamma ** torch.arange(rewards.shape[1], device=rewards.device, dtype=torch.float32)
    return (rewards.where(is_in_window, 0) * discounts).sum(1, keepdim=True)


def count_episode_boundaries(rollout: TensorDictBase) -> tuple[Tensor, Tensor]:
    """The number of ``is_init`` and ``done`` flags before each step, ``[env, time]``, and in total, ``[env]``.

    Two valid steps of an env belong to the same episode if their counts are equal.
    """
    is_init, done = rollout.get(IS_INIT).squeeze(-1), rollout.get(DONE).squeeze(-1)
    if (mask := rollout.get(MASK, None)) is not None:
        is_init, done = is_init & mask, done & mask
    counts = torch.stack([is_init, done], -1).flatten(1).cumsum(1)
    return counts[:, ::2], counts[:, -1]


def compute_episode_indices(transitions: TensorDictBase, fields: Sequence[Field]) -> Tensor:
    """Number the episodes of flat `transitions` from 0.

    An episode ends at a done flag, and wherever a next observation differs from the following row's observation.
    """
    row_count = len(transitions)
    is_last = transitions[TERMINATED].reshape(row_count).bool()
    for key in (DONE, TRUNCATED):
        is_last = is_last | transitions.get(key, is_last).reshape(row_count).bool()
    for field in fields:
        differs = transitions[get_next_key(field.key)] != transitions[field.key].roll(-1, 0)
        is_last = is_last | differs.reshape(row_count, -1).any(1)
    return is_last.cumsum(0) - is_last.long()


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Like ``tensor.to(device)``, but a host-to-device copy goes through pinned memory and does not block."""
    if tensor.device == device:
        return tensor
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def export_tensor(tensor: Tensor) -> Tensor:
    """A CPU tensor for a state dict. For a view, `torch.save` would otherwise write the whole base storage."""
    if tensor.dtype == torch.bfloat16:  # NumPy has no such dtype.
        return tensor.to("cpu", copy=True)
    return torch.from_numpy(tensor.cpu().numpy())


def draw_uniform(count: int, generator: torch.Generator | None, device: torch.device) -> Tensor:
    """`count` float64 samples from [0, 1) on `device`. `generator` may be on another device."""
    source_device = device if generator is None else generator.device
    return copy_to_device(torch.rand(count, generator=generator, dtype=torch.float64, device=source_device), device)
