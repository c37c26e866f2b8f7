"""The `Replay` interface over a user's TorchRL buffer, which receives flat transitions."""

import copy
import io
import pickle
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import HERReplayBuffer, PrioritizedSampler, ReplayBuffer, RoundRobinWriter
from torchrl.envs.transforms import MultiStepTransform

from tqc_torchrl import defaults
from tqc_torchrl.buffer_sampler import BufferSampler
from tqc_torchrl.errors import InputError
from tqc_torchrl.private_api import read_priorities, set_write_count, write_priorities
from tqc_torchrl.replay.transitions import (
    STEPS_TO_NEXT_OBSERVATION,
    count_episode_boundaries,
    export_tensor,
    get_column_specs,
    sum_discounted_rewards,
)
from tqc_torchrl.rollouts import DONE, ENV_INDEX, MASK, REWARD, TRAJECTORY_ID
from tqc_torchrl.specs import Field


def validate_replay_buffer(buffer: Any, batch_size: int) -> None:
    """Raise `InputError` for a buffer that would store false transitions, or that cannot be checkpointed."""
    if not isinstance(buffer, ReplayBuffer):
        raise InputError(
            f"replay_buffer must be a TorchRL ReplayBuffer, got {type(buffer).__name__}. "
            "To train on offline data too, pass it as demonstrations."
        )
    if isinstance(buffer, HERReplayBuffer):
        raise InputError("HERReplayBuffer takes goals from other episodes when envs interleave. Set hindsight instead.")
    if any(isinstance(transform, MultiStepTransform) for transform in buffer.transform.modules()):
        raise InputError(
            "MultiStepTransform sums the rewards of consecutive rows, which can belong to different envs or to an "
            "interrupted episode. Set n_step instead."
        )
    if buffer.storage.ndim != 1 or buffer.storage.max_size < batch_size:
        raise InputError(f"replay_buffer must be one-dimensional, and hold at least batch_size={batch_size} rows.")
    if not isinstance(buffer.sampler, PrioritizedSampler):
        file = io.BytesIO()
        try:
            torch.save(buffer.sampler.state_dict(), file)
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, TypeError, AttributeError, NotImplementedError) as error:
            raise InputError(
                f"The state_dict of {type(buffer.sampler).__name__} cannot be checkpointed: it may contain only "
                "tensors, numbers, strings and containers of those."
            ) from error


class BufferReplay(BufferSampler):
    """Extends `buffer` with flat transitions that have ``("next", "done")`` and ``("collector", "traj_ids")``.

    With `n_step` above 1, a transition stays pending until its window is complete or its episode ends.
    A round-robin writer skips the rows that hold `demonstrations`, a rollout from `load_demonstrations`.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        fields: Sequence[Field],
        action_shape: Sequence[int],
        *,
        env_count: int = 1,
        n_step: int = 1,
        gamma: float = defaults.GAMMA,
        demonstrations: TensorDictBase | None = None,
    ) -> None:
        super().__init__(buffer)
        self.n_step, self.gamma = n_step, gamma
        self._keys = [*get_column_specs(fields, action_shape), DONE]
        self._pending_transitions: TensorDictBase | None = None
        self._open_trajectory_ids = torch.full((env_count,), -1)  # -1: the env's next step starts a trajectory.
        self._trajectory_count = self._demonstration_start = self._demonstration_count = 0
        if demonstrations is not None:
            if demonstrations.numel() >= buffer.storage.max_size:
                raise InputError(
                    f"replay_buffer holds {buffer.storage.max_size:,} rows, which leaves no room after "
                    f"{demonstrations.numel():,} demonstrations."
                )
            self._demonstration_start = buffer.write_count % buffer.storage.max_size
            self.add_rollout(demonstrations)
            self.flush()
            self._demonstration_count = demonstrations.numel()

    def add_rollout(self, rollout: TensorDictBase) -> None:
        is_valid = rollout.get(MASK, torch.ones(rollout.shape, dtype=torch.bool)).cpu()
        trajectory_ids = self._assign_trajectory_ids(rollout, is_valid)
        transitions = rollout.select(*self._keys).set(TRAJECTORY_ID, trajectory_ids.to(rollout[DONE].device))
        transitions = transitions.transpose(0, 1)[is_valid.T]  # A copy, in collection order.
        if self.n_step == 1:
            self._extend_buffer(transitions)
        elif len(transitions):
            if self._pending_transitions is not None:
                device = transitions[DONE].device
                transitions = torch.cat([self._pending_transitions.to(device), transitions.to(device)])
            self._store_complete_windows(transitions)

    def flush(self) -> None:
        """Store the pending transitions, as if their episodes had been truncated."""
        self._open_trajectory_ids.fill_(-1)
        if self._pending_transitions is not None:
            self._store_complete_windows(self._pending_transitions)

    def state_dict(self) -> dict[str, Any]:
        """Return the filled rows. The buffer's own `state_dict` holds its capacity, and priorities as C++ objects."""
        pending = self._pending_transitions
        state: dict[str, Any] = {
            "pending_transitions": None if pending is None else _export_columns(pending.clone()),
            "open_trajectory_ids": self._open_trajectory_ids.clone(),
            "trajectory_count": self._trajectory_count,
            "demonstration_start": self._demonstration_start,
            "demonstration_count": self._demonstration_count,
        }
        if row_count := len(self.buffer.storage):
            rows = self.buffer.storage[:row_count]
            state["transitions"] = _export_columns(rows if isinstance(rows, TensorDictBase) else torch.stack(rows))
            state["write_count"] = self.buffer.write_count
            if self.is_prioritized:
                state["sampler_priorities"] = read_priorities(self.buffer.sampler, row_count)
            else:
                state["sampler"] = self.buffer.sampler.state_dict()
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        buffer = self.buffer
        if "buffer_state" in state_dict:  # Formats 1 and 2 saved list storages this way.
            buffer.load_state_dict(copy.deepcopy(state_dict["buffer_state"]))
        write_count = state_dict.get("write_count", 0)
        if "transitions" in state_dict:
            rows = _import_columns(state_dict["transitions"])
            if len(rows) > (capacity := buffer.storage.max_size):
                raise InputError(f"The checkpoint has {len(rows):,} transitions, but replay_buffer holds {capacity:,}.")
            buffer.empty()
            # The writer bypasses the buffer's transforms, which were applied before saving. A list storage keeps
            # references to its rows, which must not map the checkpoint.
            for part in rows.split(1024):
                buffer.writer.extend(part.clone())
            set_write_count(buffer, write_count if len(rows) == capacity else len(rows))
            if "sampler" in state_dict:
                buffer.sampler.load_state_dict(copy.deepcopy(state_dict["sampler"]))
            else:
                write_priorities(buffer.sampler, copy.deepcopy(state_dict["sampler_priorities"]))
        pending, open_ids = state_dict["pending_transitions"], state_dict["open_trajectory_ids"]
        self._pending_transitions = None if pending is None else _import_columns(pending).clone()
        self._open_trajectory_ids[:] = open_ids if len(open_ids) == len(self._open_trajectory_ids) else -1
        self._trajectory_count = state_dict["trajectory_count"]
        self._demonstration_start = state_dict["demonstration_start"]
        self._demonstration_count = state_dict["demonstration_count"]

    def close(self) -> None:
        """Do nothing: the buffer belongs to the user."""

    def _assign_trajectory_ids(self, rollout: TensorDictBase, is_valid: Tensor) -> Tensor:
        """An id for each step, unique to its episode within the run."""
        env_indices = rollout[ENV_INDEX][:, 0].cpu()
        open_ids = self._open_trajectory_ids[env_indices].unsqueeze(1)
        boundary_counts, totals = (counts.cpu() for counts in count_episode_boundaries(rollout))
        # Masked steps repeat the count of the previous valid step. Count 0 continues the open trajectory.
        initial_counts = open_ids.clamp_max(0)
        boundary_counts = boundary_counts.where(is_valid, initial_counts).cummax(1).values
        is_init = boundary_counts.diff(dim=1, prepend=initial_counts) > 0
        new_ids = self._trajectory_count - 1 + is_init.reshape(-1).cumsum(0).view(rollout.shape)
        self._trajectory_count += int(is_init.sum())
        trajectory_ids = new_ids.where(is_init, open_ids).cummax(1).values
        self._open_trajectory_ids[env_indices] = trajectory_ids[:, -1].where(totals == boundary_counts[:, -1], -1)
        return trajectory_ids

    def _store_complete_windows(self, transitions: TensorDictBase) -> None:
        transitions = transitions[transitions[TRAJECTORY_ID].argsort(stable=True)]
        trajectory_ids = transitions[TRAJECTORY_ID].contiguous()
        rows = torch.arange(len(transitions), device=trajectory_ids.device)
        last_rows = torch.searchsorted(trajectory_ids, trajectory_ids, right=True) - 1
        is_open = torch.isin(trajectory_ids, self._open_trajectory_ids.to(rows))
        is_pending = is_open & (last_rows - rows < self.n_step - 1)
        self._pending_transitions = transitions[is_pending] if is_pending.any() else None

        windows = rows[~is_pending].unsqueeze(1) + torch.arange(self.n_step, device=rows.device)
        last_rows = last_rows[~is_pending].unsqueeze(1)
        is_in_window, windows = windows <= last_rows, windows.minimum(last_rows)
        complete = transitions.exclude("next")[windows[:, 0]].set("next", transitions["next"][windows[:, -1]])
        complete[REWARD] = sum_discounted_rewards(transitions[REWARD][windows, 0], is_in_window, self.gamma)
        complete[STEPS_TO_NEXT_OBSERVATION] = is_in_window.sum(1, keepdim=True, dtype=torch.int16)
        self._extend_buffer(complete)

    def _extend_buffer(self, transitions: TensorDictBase) -> None:
        buffer, capacity = self.buffer, self.buffer.storage.max_size
        while len(transitions):
            # One write must not pass the same row twice, which would leave it undefined, nor the demonstrations.
            row_count = capacity
            if 0 < self._demonstration_count < capacity and isinstance(buffer.writer, RoundRobinWriter):
                if buffer.write_count % capacity == self._demonstration_start:
                    set_write_count(buffer, buffer.write_count + self._demonstration_count)
                row_count = (self._demonstration_start - buffer.write_count) % capacity
            buffer.extend(transitions[:row_count])
            transitions = transitions[row_count:]


def _export_columns(transitions: TensorDictBase) -> dict[Any, Tensor]:
    return {key: export_tensor(column) for key, column in transitions.items(include_nested=True, leaves_only=True)}


def _import_columns(columns: Mapping[Any, Tensor]) -> TensorDictBase:
    return TensorDict(dict(columns), batch_size=[len(next(iter(columns.values())))])
