"""One replay shard per rank. A checkpoint holds the shards merged into one ring, so any number of ranks can load it."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tqc_torchrl.interfaces import Replay
from tqc_torchrl.ranks import RankGroup
from tqc_torchrl.rollouts import ENV_INDEX

RingState = dict[str, Any]


class ReplayShard:
    """A `Replay` that stores only this rank's envs of each joined rollout."""

    def __init__(self, replay: Replay, ranks: RankGroup) -> None:
        self._replay, self._ranks, self._has_empty_shard = replay, ranks, True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._replay, name)

    def __len__(self) -> int:
        """Zero until every shard can be sampled, so that all ranks start updating together."""
        return 0 if self._has_empty_shard else len(self._replay)

    def add_rollout(self, rollout: TensorDictBase) -> None:
        env_count = len(rollout) // self._ranks.size
        local = rollout[self._ranks.rank * env_count : (self._ranks.rank + 1) * env_count]
        self._replay.add_rollout(local.set(ENV_INDEX, local.get(ENV_INDEX) % env_count))
        self._check_for_empty_shards()

    def load_state_dict(self, state_dict: RingState) -> None:
        self._replay.load_state_dict(state_dict)
        self._check_for_empty_shards()

    def _check_for_empty_shards(self) -> None:
        self._has_empty_shard = self._has_empty_shard and self._ranks.reduce_any(not len(self._replay))


def split_ring_state(state: RingState, shard_count: int) -> list[RingState]:
    """Divide the saved envs among the shards. Each shard gets all demonstrations."""
    if not state["columns"]:
        return [state] * shard_count
    shards = []
    for envs in torch.arange(len(state["write_counts"])).tensor_split(shard_count):
        # A shard that gets no env still needs the layout: it takes an emptied copy of env 0.
        is_empty, envs = not len(envs), envs if len(envs) else torch.zeros(1, dtype=torch.int64)
        counts = {name: state[name][envs] * (not is_empty) for name in ("write_counts", "episode_counts")}
        columns = {key: _join_segments(state, key, _get_ring(state, key)[:, envs]) for key in _get_keys(state)}
        shards.append(_replace_columns(state | counts, columns))
    if len(max_td_errors := state.get("shard_max_td_errors", ())) == shard_count:
        return [shard | {"max_td_error": error} for shard, error in zip(shards, max_td_errors, strict=True)]
    return shards


def merge_ring_states(shards: Sequence[RingState]) -> RingState:
    """Concatenate the shards' envs. The demonstrations are those of the first shard."""
    if not (shards := [shard for shard in shards if shard["columns"]] or shards[:1])[0]["columns"]:
        return shards[0]
    capacity = max(shard["time_capacity"] for shard in shards)
    # With a larger capacity a wrapped ring's slots change, so such a shard is reordered from its oldest step.
    write_counts = [
        shard["write_counts"]
        if shard["time_capacity"] == capacity
        else shard["write_counts"].clamp_max(shard["time_capacity"])
        for shard in shards
    ]
    steps = torch.arange(min(capacity, int(torch.cat(write_counts).max()))).unsqueeze(1)
    columns = {}
    for key in _get_keys(shards[0]):
        rings = []
        for shard, counts in zip(shards, write_counts, strict=True):
            ring = _get_ring(shard, key)
            times = (steps + shard["write_counts"] - counts) % shard["time_capacity"]
            rings.append(ring[times.clamp_max(len(ring) - 1), torch.arange(len(counts))])
        columns[key] = _join_segments(shards[0], key, torch.cat(rings, 1))
    episode_counts = torch.cat([shard["episode_counts"] for shard in shards])
    merged = {"time_capacity": capacity, "write_counts": torch.cat(write_counts), "episode_counts": episode_counts}
    if "priorities" in shards[0]:
        merged["shard_max_td_errors"] = [shard["max_td_error"] for shard in shards]
        merged["max_td_error"] = max(shard["max_td_error"] for shard in shards)
    return _replace_columns(shards[0] | merged, columns)


# None stands for the priorities, which have one entry per slot like a column.
def _get_keys(state: RingState) -> list[Any]:
    return [*state["columns"], *([None] if "priorities" in state else [])]


def _get_column(state: RingState, key: Any) -> Tensor:
    return state["priorities"] if key is None else state["columns"][key]


def _get_ring(state: RingState, key: Any) -> Tensor:
    """Return the ``[time, env, ...]`` part of a column, with at least one step."""
    column, env_count = _get_column(state, key)[state["demonstration_count"] :], len(state["write_counts"])
    return column.unflatten(0, (-1, env_count)) if len(column) else column.new_zeros(1, env_count, *column.shape[1:])


def _join_segments(state: RingState, key: Any, ring: Tensor) -> Tensor:
    return torch.cat([_get_column(state, key)[: state["demonstration_count"]], ring.flatten(0, 1)])


def _replace_columns(state: RingState, columns: dict[Any, Tensor]) -> RingState:
    priorities = {"priorities": columns.pop(None)} if None in columns else {}
    return state | priorities | {"columns": columns}
