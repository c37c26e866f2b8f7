"""The default `Replay`: a ring with n-step targets, priorities and hindsight goals computed at sampling time."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tqc_torchrl import defaults
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.replay.buffer import RingReplayBuffer, get_ring_columns
from tqc_torchrl.replay.hindsight import HindsightRelabeler
from tqc_torchrl.replay.storage import TransitionRing
from tqc_torchrl.replay.transitions import EPISODE_INDEX, count_episode_boundaries, get_column_specs
from tqc_torchrl.specs import Field


class RingReplay:
    """Stores the latest ``capacity // env_count`` transitions of each env, and samples from all of them.

    `device` is the learner's. `storage_location` is another device, or a directory for memory-mapped files.
    `goal_env` enables hindsight, with that env's `compute_reward`. `demonstrations` is a ``[1, time]`` rollout from
    `load_demonstrations`; it is stored in addition to `capacity`, and makes up `demonstration_ratio` of the samples.
    """

    fixed_batch_size = None

    def __init__(
        self,
        fields: Sequence[Field],
        action_shape: Sequence[int],
        capacity: int = defaults.BUFFER_SIZE,
        *,
        env_count: int = 1,
        device: torch.device | str = "cpu",
        storage_location: torch.device | Path | None = None,
        n_step: int = 1,
        gamma: float = defaults.GAMMA,
        prioritized: bool = False,
        recency_bias: float = 0.0,
        tracks_episodes: bool = False,
        goal_env: Any = None,
        random_goal_fraction: float = 0.0,
        demonstrations: TensorDictBase | None = None,
        demonstration_ratio: Fraction | None = None,
    ) -> None:
        if min(capacity, env_count, n_step) < 1:
            raise InputError(f"capacity, env_count and n_step must be at least 1, got {capacity, env_count, n_step}.")
        if goal_env is not None and n_step > 1:
            raise InputError(f"hindsight relabels single steps, so it needs n_step=1, got {n_step}.")
        self._learner_device = torch.empty(0, device=device).device
        self._relabeler = None if goal_env is None else HindsightRelabeler(goal_env, fields, random_goal_fraction)
        self.ring = TransitionRing(
            get_column_specs(fields, action_shape),
            env_count,
            max(capacity // env_count, n_step),
            storage_location or self._learner_device,
            demonstration_count=0 if demonstrations is None else demonstrations.numel(),
            demonstration_ratio=demonstration_ratio,
            n_step=n_step,
            gamma=gamma,
            tracks_episodes=tracks_episodes or goal_env is not None,
            prioritized=prioritized,
            recency_bias=recency_bias,
        )
        self.buffer = RingReplayBuffer(self.ring, fields, self._relabeler)
        self.is_prioritized, self.device, self.transition_bytes = prioritized, self.ring.device, self.ring.row_bytes
        self._has_added_rollout = False
        if demonstrations is not None:
            self._set_demonstrations(demonstrations)

    def __len__(self) -> int:
        return self.ring.count_transitions()

    @property
    def is_capturable(self) -> bool:
        is_uniform = not self.is_prioritized and self._relabeler is None
        return is_uniform and self.device == self._learner_device and not len(self.buffer.transform)

    @property
    def gather_dependencies(self) -> list[Tensor | int]:
        """A CUDA graph that captured `gather_batch` is stale once any of these has been replaced."""
        return self.ring.get_sampling_inputs()

    def add_rollout(self, rollout: TensorDictBase) -> None:
        if self._relabeler is not None:
            try:
                self._relabeler.check_transitions(rollout)
            except InputError as error:
                raise TrainingError(str(error)) from error
        self.ring.write_rollout(rollout)
        if not self._has_added_rollout:  # A trainer holds the run directory's lock by now.
            self._has_added_rollout = True
            self.ring.allocator.delete_stale_files()

    def gather_batch(self, random_integers: Tensor) -> TensorDictBase:
        """A uniform batch, as a pure function of int64 `random_integers` in [0, 2**62)."""
        return self.read_batch(self.ring.select_slots(random_integers))

    def read_batch(self, slots: Tensor) -> TensorDictBase:
        return TensorDict(self.ring.read_transitions(slots), batch_size=slots.shape)

    def sample_batch(self, batch_size: int, generator: torch.Generator | None = None) -> TensorDictBase:
        """Independent samples on the storage's device. ``"index"`` holds their slots, for `update_priorities`."""
        self.ring.write_pending_demonstrations()
        if not self.ring.columns:
            raise InputError("Cannot sample from an empty replay buffer.")
        sample_info = {}
        if self.ring.priority_table is None:
            slots = self.ring.sample_slots(batch_size, generator)
        else:
            slots, sample_info["priority_weight"] = self.ring.sample_by_priority(batch_size, generator)
        batch = self.read_batch(slots)
        if self._relabeler is not None:
            self._relabeler.relabel_batch(batch, self.ring, slots, generator)
        if len(self.buffer.transform):
            batch = self.buffer.transform(batch)
        return batch.update(sample_info | {"index": slots})

    def update_priorities(self, index: Tensor, td_error: Tensor) -> None:
        if self.ring.priority_table is not None:
            self.ring.priority_table.update_priorities(index, td_error)

    def flush(self) -> None:
        """Do nothing: every transition can be sampled as soon as it is added."""

    def state_dict(self) -> dict[str, Any]:
        state = self.buffer.storage.state_dict()
        return state if self._relabeler is None else state | {"hindsight": self._relabeler.state_dict()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.buffer.storage.load_state_dict(state_dict)
        if self._relabeler is not None and "hindsight" in state_dict:
            self._relabeler.load_state_dict(state_dict["hindsight"])

    def close(self) -> None:
        """Delete the memory-mapped files, whose transitions are in the checkpoint."""
        self.ring.allocator.delete_files()

    def _set_demonstrations(self, rollout: TensorDictBase) -> None:
        if self._relabeler is not None:
            try:
                self._relabeler.check_transitions(rollout)
            except InputError as error:
                raise InputError(f"In the demonstrations: {error}") from error
        episode_indices = count_episode_boundaries(rollout)[0][0]
        self.ring.set_demonstrations(get_ring_columns(rollout[0], self.ring) | {EPISODE_INDEX: episode_indices})
