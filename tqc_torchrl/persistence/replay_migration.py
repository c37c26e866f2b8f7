"""Converts the flat replay buffer of a format 1 or 2 checkpoint to a format 3 replay state dict."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from tqc_torchrl.replay.transitions import EPISODE_INDEX, STEPS_TO_NEXT_OBSERVATION, Columns, get_renamed_keys
from tqc_torchrl.rollouts import DONE, TRAJECTORY_ID
from tqc_torchrl.specs import Field

# In a hindsight buffer: the number of rows of the same episode that follow.
_STEPS_LEFT = "steps_left"


def migrate_replay(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict for `BufferReplay` and, unless the checkpoint shows that the buffer was a user's, `RingReplay`."""
    saved = checkpoint["replay"]
    rows, pending = _read_columns(saved.get("rows")), _read_columns(checkpoint["hooks"]["storing"]["waiting"])
    evicted_count = demonstration_count = oldest_row = 0
    if rows:
        evicted_count = saved["written"] - len(rows["action"])
        oldest_row = evicted_count % len(rows["action"])
        # Demonstrations were written first, so they were also the first to be overwritten.
        demonstration_count = max(0, checkpoint["prefilled"] - evicted_count)
    state = _migrate_user_buffer(saved, rows, pending)
    state |= {"demonstration_start": oldest_row, "demonstration_count": demonstration_count, "has_legacy_keys": True}
    if "whole" in saved or TRAJECTORY_ID in rows:
        return state
    return state | _migrate_ring(saved, dict(rows), dict(pending), oldest_row, demonstration_count)


def rename_legacy_keys(state: dict[str, Any], fields: Sequence[Field]) -> None:
    """Update the observation keys of a migrated `state` in place. This step has to wait until the env is known."""
    if state.pop("has_legacy_keys", False):
        renamed_keys = get_renamed_keys(fields)
        for name in ("columns", "transitions", "pending_transitions"):
            if state.get(name):
                state[name] = {renamed_keys.get(key, key): column for key, column in state[name].items()}


def _read_columns(saved: Mapping[Any, Any] | None) -> Columns:
    return dict(TensorDict(saved or {}).items(include_nested=True, leaves_only=True))


def _migrate_user_buffer(saved: Mapping[str, Any], rows: Columns, pending: Columns) -> dict[str, Any]:
    state: dict[str, Any] = {"pending_transitions": pending or None, "open_trajectory_ids": torch.zeros(0)}
    used_ids = [int(columns[TRAJECTORY_ID].max()) for columns in (rows, pending) if TRAJECTORY_ID in columns]
    state["trajectory_count"] = max(used_ids, default=-1) + 1
    if "whole" in saved:
        # The ids inside the buffer's own state dict are not read, so new ids start above any that a run can use.
        state |= {"buffer_state": saved["whole"], "trajectory_count": 2**40}
    if rows:
        state |= {"transitions": rows, "write_count": saved["written"]}
        if "sampler" in saved:
            state["sampler"] = saved["sampler"]
        else:
            state["sampler_priorities"] = {"priorities": saved["priorities"], "max_priority": saved["largest"]}
    return state


def _migrate_ring(
    saved: Mapping[str, Any], rows: Columns, pending: Columns, oldest_row: int, demonstration_count: int
) -> dict[str, Any]:
    """The state of a one-env ring in chronological order. Loading distributes its episodes over the run's envs."""
    priorities = saved.get("priorities")
    if oldest_row:
        rows = {key: column.roll(-oldest_row, 0) for key, column in rows.items()}
        priorities = None if priorities is None else priorities.roll(-oldest_row)
    parts = []
    if rows:
        # An n-step row already covers its window, so it is an episode of its own.
        is_last = rows.pop(_STEPS_LEFT, torch.zeros(len(rows["action"]))) == 0
        parts.append(rows | {EPISODE_INDEX: is_last})
    if pending:
        # These are one-step rows, sorted by episode, that had not reached the buffer.
        trajectory_ids = pending.pop(TRAJECTORY_ID)
        del pending[DONE]
        pending[EPISODE_INDEX] = trajectory_ids.diff(append=trajectory_ids[-1:] + 1) != 0
        parts.append(pending)
    for part in parts:
        part.setdefault(STEPS_TO_NEXT_OBSERVATION, torch.ones(len(part["action"]), 1, dtype=torch.int16))
    columns = {key: _concatenate([part[key] for part in parts]) for key in (parts[0] if parts else ())}
    row_count = sum(len(part["action"]) for part in parts)
    if columns:
        is_last = columns[EPISODE_INDEX]
        columns[EPISODE_INDEX] = is_last.cumsum(0, dtype=torch.int32) - is_last.int()
    state = {
        "columns": columns,
        "demonstration_count": demonstration_count,
        "time_capacity": max(1, row_count - demonstration_count),
        "write_counts": torch.tensor([row_count - demonstration_count]),
        "episode_counts": torch.tensor([row_count]),
    }
    if priorities is not None:
        state["priorities"] = torch.cat([priorities, priorities.max().expand(row_count - len(priorities))])
        state["max_td_error"] = float(saved["largest"][0])
    return state


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Avoid copying a single tensor, which may map a checkpoint that is larger than memory."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
