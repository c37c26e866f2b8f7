"""Builds the replay from its config section."""

import math
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDictBase
from torchrl.data import ReplayBuffer

from tqc_torchrl.config.sections import ReplayConfig
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.interfaces import Replay
from tqc_torchrl.persistence.replay_migration import rename_legacy_keys
from tqc_torchrl.replay.adapters import BufferReplay, validate_replay_buffer
from tqc_torchrl.replay.allocation import get_available_bytes
from tqc_torchrl.replay.demonstrations import load_demonstrations
from tqc_torchrl.replay.ring import RingReplay
from tqc_torchrl.replay.sequences import MAX_TRANSITIONS_PER_SEQUENCE, SequenceReplay
from tqc_torchrl.replay.transitions import compute_row_bytes, get_column_specs

# Capacity beyond the run's frames may take this fraction of the available memory.
_MAX_SPARE_MEMORY_FRACTION = 0.25


def build_replay(
    config: ReplayConfig,
    factory: EnvFactory,
    *,
    env_count: int,
    max_frames: int,
    device: torch.device,
    directory: Path,
    buffer: ReplayBuffer | None,
    demonstrations: Any,
    observe: Callable[[TensorDictBase], None],
    saved_state: dict[str, Any] | None,
    inherited_demonstration_count: int = 0,
) -> Replay:
    """`observe` updates the normalizers with new demonstrations. The caller loads `saved_state` afterwards."""
    fields, action_shape, rollout = factory.fields, factory.box.shape, None
    if saved_state:
        rename_legacy_keys(saved_state, fields)
    elif demonstrations is not None:
        rollout = load_demonstrations(demonstrations, fields, factory.box, factory.action_layout, factory.frame_stack)
        observe(rollout)
    saved_count = (saved_state or {}).get("demonstration_count", inherited_demonstration_count)
    if config.demonstration_ratio is not None and rollout is None and not saved_count:
        raise InputError("demonstration_ratio requires demonstrations.")
    options: dict[str, Any] = {
        "env_count": env_count,
        "n_step": config.n_step,
        "gamma": config.gamma,
        "demonstrations": rollout,
    }
    if buffer is not None:
        if config.prioritized or config.hindsight or config.demonstration_ratio is not None:
            raise InputError(
                "demonstration_ratio, prioritized and hindsight apply to the built-in replay, not to replay_buffer."
            )
        if config.recurrent != "none":
            raise InputError("recurrent samples sequences from the built-in replay, so it cannot use replay_buffer.")
        validate_replay_buffer(buffer, config.batch_size)
        return BufferReplay(buffer, fields, action_shape, **options)

    locations: dict[str, torch.device | Path] = {"device": device, "memory": torch.device("cpu"), "disk": directory}
    location = locations[config.buffer_storage]
    # A short run needs only its own frames. At worst one env collects them all, as a fast asynchronous worker can.
    row_bytes = compute_row_bytes(get_column_specs(fields, action_shape))
    spare_capacity = int(_MAX_SPARE_MEMORY_FRACTION * get_available_bytes(location)) // row_bytes
    # The capacity is a constant of the compiled update, so rounding it lets runs of similar length share one program.
    rounded_capacity = 10 ** math.ceil(math.log10(max(max_frames * env_count, 1)))
    capacity = max(max_frames + env_count - 1, min(rounded_capacity, spare_capacity))
    sample_count = config.batch_size
    if config.recurrent != "none":
        sample_count = math.ceil(sample_count / min(config.sequence_length, MAX_TRANSITIONS_PER_SEQUENCE))
        options |= {"sequence_length": config.sequence_length, "burn_in": config.burn_in}
    return (RingReplay if config.recurrent == "none" else SequenceReplay)(
        fields,
        action_shape,
        config.buffer_size if config.init_replay else min(config.buffer_size, capacity),
        device=device,
        storage_location=location,
        prioritized=config.prioritized,
        recency_bias=config.recency_bias,
        goal_env=factory.get_existing_env() if config.hindsight else None,
        random_goal_fraction=config.random_goal_fraction,
        demonstration_ratio=_round_to_batch(config.demonstration_ratio, sample_count),
        **options,
    )


def _round_to_batch(ratio: float | None, batch_size: int) -> Fraction | None:
    """Round `demonstration_ratio` to a whole number of samples per batch."""
    if ratio is None:
        return None
    count = round(ratio * batch_size)
    if 0 < ratio < 1 and count in (0, batch_size):
        raise InputError(f"demonstration_ratio={ratio:g} rounds to {count} of {batch_size} samples: raise batch_size.")
    return Fraction(count, batch_size)
