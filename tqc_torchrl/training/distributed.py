"""Divides a run among ranks: its config sections and its checkpoints."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

from tqc_torchrl.collectors.exploration import split_noise_scales
from tqc_torchrl.config.sections import RunConfig
from tqc_torchrl.errors import InputError
from tqc_torchrl.ranks import RankGroup
from tqc_torchrl.replay.sharding import merge_ring_states, split_ring_state
from tqc_torchrl.runtime import derive_seed

Checkpoint = dict[str, Any]


def get_rank_seed(seed: int, ranks: RankGroup) -> int:
    return derive_seed(seed, "rank", ranks.rank) if ranks.rank else seed


def divide_config(config: RunConfig, ranks: RankGroup, component_names: Collection[str]) -> RunConfig:
    """Return one rank's share. The settings are totals, so the algorithm does not depend on the number of ranks."""
    if (count := ranks.size) == 1:
        return config
    collection, batch_size = config.collection, config.learner.batch_size
    if collection.asynchronous or {"collector", "replay_buffer"} & set(component_names):
        raise InputError("Data-parallel training supports neither asynchronous, collector= nor replay_buffer=.")
    totals = {"num_envs": collection.num_envs, "batch_size": batch_size, "workers": collection.workers or count}
    for name, total in totals.items():
        if total % count and (name == "batch_size" or total > 1):
            raise InputError(f"{name} ({total}) must be a multiple of the number of ranks ({count}).")
    return replace(
        config,
        collection=replace(
            collection,
            num_envs=math.ceil(collection.num_envs / count),
            workers=collection.workers and math.ceil(collection.workers / count),
            noise_scales=split_noise_scales(collection.noise_scales, count)[ranks.rank],
            frames_per_batch=math.ceil(collection.frames_per_batch / count),
            # Ranks stop together on the total frame count, so no rank's last rollout may be shortened.
            frames=collection.frames + collection.frames_per_batch + collection.num_envs,
        ),
        learner=replace(config.learner, batch_size=batch_size // count),
        replay=replace(
            config.replay, batch_size=batch_size // count, buffer_size=math.ceil(config.replay.buffer_size / count)
        ),
    )


def gather_checkpoint(state: Checkpoint, ranks: RankGroup) -> Checkpoint:
    """Return, on rank 0, `state` with all replay shards merged and every rank's own state under ``ranks``."""
    if ranks.size == 1:
        return state
    own_state = {"rollout_source": state["rollout_source"], "random": state["random"]}
    own_state |= {"generator": state["learner"]["generator"]}
    if not (gathered := ranks.gather((own_state, state["replay"]))):
        return state
    own_states, shards = zip(*gathered, strict=True)
    return state | {"ranks": list(own_states), "replay": merge_ring_states(shards), "rollout_source": None}


def complete_checkpoint(
    state: Checkpoint, ranks: RankGroup, load_previous: Callable[[], Checkpoint | None]
) -> Checkpoint:
    """Like `gather_checkpoint` when other ranks cannot answer: their shards come from the previous checkpoint."""
    if ranks.size == 1 or ranks.rank:
        return state
    previous = load_previous()
    other_shards = split_ring_state(previous["replay"], ranks.size)[1:] if previous else []
    return state | {"replay": merge_ring_states([state["replay"], *other_shards]), "rollout_source": None}


def split_checkpoint(checkpoint: Checkpoint | None, rank_count: int) -> list[Checkpoint | None]:
    """Return each rank's checkpoint. With another number of ranks than before, episodes and generators start anew."""
    if checkpoint is None or rank_count == 1:
        return [checkpoint] * rank_count
    own_states, checkpoints = checkpoint.get("ranks", []), list[Checkpoint | None]()
    for rank, shard in enumerate(split_ring_state(checkpoint["replay"], rank_count)):
        learner = {name: value for name, value in checkpoint["learner"].items() if name != "generator"}
        own = dict(own_states[rank]) if len(own_states) == rank_count else {"rollout_source": None, "random": None}
        if "generator" in own:
            learner["generator"] = own.pop("generator")
        checkpoints.append(checkpoint | own | {"learner": learner, "replay": shard, "ranks": []})
    return checkpoints
