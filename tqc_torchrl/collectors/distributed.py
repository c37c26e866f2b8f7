"""Joins the rollouts of all ranks, so that frame counts, episode returns and normalizers agree by construction."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from tensordict import TensorDict, TensorDictBase

from tqc_torchrl.interfaces import RolloutSource
from tqc_torchrl.rollouts import ENV_INDEX, MASK, TRAJECTORY_ID


class JoinedRolloutSource:
    """A `RolloutSource` over every rank's envs, in rank order. All ranks must collect rollouts of one shape."""

    def __init__(self, local_source: RolloutSource) -> None:
        self._local_source, self.env_count = local_source, local_source.env_count * dist.get_world_size()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._local_source, name)

    def __iter__(self) -> Iterator[TensorDictBase]:
        rank, rank_count = dist.get_rank(), dist.get_world_size()
        for rollout in self._local_source:
            columns = dict(rollout.items(include_nested=True, leaves_only=True))
            columns[ENV_INDEX] = columns[ENV_INDEX] + rank * self._local_source.env_count
            columns.setdefault(MASK, torch.ones_like(columns[ENV_INDEX], dtype=torch.bool))
            if TRAJECTORY_ID in columns:
                columns[TRAJECTORY_ID] = columns[TRAJECTORY_ID] * rank_count + rank
            # One collective for all keys: each env's data travels as one row of bytes.
            keys = sorted(columns, key=str)
            rows = [columns[key].reshape(-1).contiguous().view(torch.uint8).view(len(rollout), -1) for key in keys]
            local_bytes = torch.cat(rows, 1)
            joined_bytes = local_bytes.new_empty(rank_count * len(rollout), local_bytes.shape[1])
            dist.all_gather(list(joined_bytes.chunk(rank_count)), local_bytes)
            parts = joined_bytes.split([row.shape[1] for row in rows], 1)
            joined = {
                key: part.flatten().clone().view(columns[key].dtype).view(len(part), *columns[key].shape[1:])
                for key, part in zip(keys, parts, strict=True)
            }
            yield TensorDict(joined, [len(joined_bytes), rollout.shape[1]])
