"""Loads and validates recorded transitions."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import NestedKey, TensorDict, TensorDictBase
from torch import Tensor

from tqc_torchrl.envs.actions import ActionLayout
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.replay.datasets import read_dataset
from tqc_torchrl.replay.transitions import (
    ColumnSpec,
    compute_episode_indices,
    get_column_specs,
    get_next_key,
    get_renamed_keys,
)
from tqc_torchrl.rollouts import DONE, ENV_INDEX, IS_INIT, MASK, PAST_ACTIONS, TERMINATED, TRUNCATED
from tqc_torchrl.specs import Field

_ACTION_TOLERANCE = 1e-4  # Relative to the box's half-width: recorded actions may have been rounded.
_FLAG_SPEC = ColumnSpec((1,), torch.bool)


def load_demonstrations(
    source: Any,
    fields: Sequence[Field],
    box: ActionBox,
    action_layout: ActionLayout | None = None,
    frame_stack: int = 1,
) -> TensorDictBase:
    """Return a validated ``[1, time]`` rollout from any `source` that `read_dataset` accepts."""
    if fields[-1].key == PAST_ACTIONS:
        return _add_past_actions(
            load_demonstrations(source, fields[:-1], box, action_layout, frame_stack), fields[-1], box
        )
    recorded, names = read_dataset(source, fields, action_layout, frame_stack)
    recorded = recorded.reshape(-1).detach().cpu()  # Env by env, so that each episode stays contiguous.
    recorded = recorded.copy()
    for old_key, key in get_renamed_keys(fields).items():
        if key not in recorded and old_key in recorded:
            recorded[key] = recorded[old_key]
    if (mask := recorded.get(MASK, None)) is not None:
        recorded = recorded[mask.reshape(-1).bool()]
    if not len(recorded):
        raise InputError("The demonstrations contain no transitions.")

    specs = get_column_specs(fields, box.shape)
    specs |= {key: _FLAG_SPEC for key in (DONE, TRUNCATED) if recorded.get(key, None) is not None}
    columns = {key: _convert_column(recorded.get(key, None), spec, names.get(key, key)) for key, spec in specs.items()}
    transitions = TensorDict(columns, batch_size=[len(recorded)])
    terminal_keys = {get_next_key(field.key) for field in fields}
    for key, column in columns.items():
        is_invalid = ~column.isfinite().reshape(len(recorded), -1).all(1)
        if key in terminal_keys:
            is_invalid &= ~columns[TERMINATED].view(-1)
        _refuse_rows(is_invalid, names.get(key, key), "is NaN, infinite or too large for float32")
    for field in fields:
        if field.counts:
            starts, counts = torch.tensor(field.starts), torch.tensor(field.counts)
            for key in (field.key, get_next_key(field.key)):
                values = transitions[key].reshape(len(recorded), -1) - starts
                is_invalid = ((values < 0) | (values >= counts)).any(1)
                _refuse_rows(is_invalid, names.get(key, key), "is outside the env's discrete space")
    is_outside = box.to_unit(columns["action"]).abs() > 1 + _ACTION_TOLERANCE
    _refuse_rows(is_outside, names.get("action", "action"), "is outside the env's box")

    is_init = compute_episode_indices(transitions, fields).diff(prepend=torch.tensor([-1])).bool().unsqueeze(1)
    is_last = is_init.roll(-1, 0)
    transitions.update({IS_INIT: is_init, DONE: is_last, TRUNCATED: is_last & ~columns[TERMINATED]})
    return transitions.set(ENV_INDEX, torch.zeros(len(recorded), dtype=torch.int64)).unsqueeze(0)


def _add_past_actions(rollout: TensorDictBase, field: Field, box: ActionBox) -> TensorDictBase:
    """Stack each episode's actions as `FrameStack` does."""
    rows = torch.arange(rollout.numel())
    first_rows = (rows * rollout[IS_INIT].view(-1)).cummax(0).values.unsqueeze(1)
    windows = rows.unsqueeze(1) + torch.arange(-field.shape[0], 1)
    actions = box.to_unit(rollout["action"])[:, windows.clamp_min(0)] * (windows >= first_rows).unsqueeze(-1)
    return rollout.update({field.key: actions[:, :, :-1], get_next_key(field.key): actions[:, :, 1:]})


def _convert_column(column: Tensor | None, spec: ColumnSpec, name: NestedKey) -> Tensor:
    """A copy with the shape and dtype of `spec`. Only rounding to a floating-point dtype may change a value."""
    expected_sizes = [size for size in spec.shape if size != 1]
    if not isinstance(column, Tensor) or [size for size in column.shape[1:] if size != 1] != expected_sizes:
        found = f"shape {list(column.shape[1:])}" if isinstance(column, Tensor) else "no such tensor"
        raise InputError(f"Each demonstration needs {name!r} of shape {list(spec.shape)}; found {found}.")
    if column.is_complex():
        raise InputError(f"The demonstrations' {name!r} has dtype {column.dtype}; expected real numbers.")
    if spec.dtype == torch.uint8 and column.is_floating_point():
        raise InputError(f"The env returns {name!r} as uint8, but the demonstrations contain floats.")
    converted = column.to(spec.dtype, copy=True)
    if column.dtype != spec.dtype and not spec.dtype.is_floating_point:
        expected = "0 or 1" if spec.dtype == torch.bool else f"representable as {spec.dtype}"
        _refuse_rows(converted.double() != column.double(), name, f"is not {expected}")
    return converted.reshape(len(column), *spec.shape)


def _refuse_rows(is_invalid: Tensor, name: NestedKey, problem: str) -> None:
    if len(rows := is_invalid.reshape(len(is_invalid), -1).any(1).nonzero()):
        raise InputError(f"{name!r} in row {int(rows[0])} of the demonstrations {problem}.")
