"""TorchRL collectors that build one TensorDict per rollout, where the stock ones build several per step."""

import math
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.collectors import BaseCollector

from tqc_torchrl.collectors.exploration import ExplorationPolicy
from tqc_torchrl.collectors.runner import RolloutArrays, RolloutRunner
from tqc_torchrl.envs.vector import EnvGroup
from tqc_torchrl.rollouts import ENV_INDEX, IS_INIT, MASK, TRAJECTORY_ID


class ArrayCollector(BaseCollector):
    """Yields the arrays of `RolloutRunner`s as ``[env, time]`` rollouts, until `total_frames` valid frames."""

    init_random_frames = 0

    def __init__(self, policy: ExplorationPolicy, env_count: int, frames_per_batch: int, total_frames: int) -> None:
        super().__init__()
        self.policy, self.env_count, self.total_frames = policy, env_count, total_frames
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch
        # Env i numbers its episodes i, i + env_count, i + 2 * env_count and so on.
        self._frames, self._episode_ids = 0, np.arange(env_count) - env_count

    @property
    @abstractmethod
    def discarded_count(self) -> int:
        """The number of non-finite transitions discarded so far."""

    def iterator(self) -> Iterator[TensorDictBase]:
        while self._frames < self.total_frames:
            yield self._create_rollout(*self._collect(min(self.frames_per_batch, self.total_frames - self._frames)))

    def state_dict(self) -> dict[str, Any]:
        return {"episode_ids": self._episode_ids.tolist(), "episodes": None}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict["episode_ids"] or ()) == self.env_count:
            self._episode_ids = np.array(state_dict["episode_ids"])

    @abstractmethod
    def _collect(self, frame_count: int) -> tuple[RolloutArrays, np.ndarray]:
        """Return about `frame_count` frames, and the env index of each row."""

    def _create_rollout(self, arrays: RolloutArrays, env_indices: np.ndarray) -> TensorDictBase:
        is_valid = arrays[MASK]
        episode_ids = self._episode_ids[env_indices, None] + self.env_count * arrays[IS_INIT][..., 0].cumsum(1)
        self._episode_ids[env_indices] = episode_ids[:, -1]
        arrays[TRAJECTORY_ID], arrays[ENV_INDEX] = episode_ids, env_indices[:, None].repeat(is_valid.shape[1], 1)
        self._frames += (valid_count := int(np.count_nonzero(is_valid)))
        if valid_count == is_valid.size:
            del arrays[MASK]
        return TensorDict({key: torch.from_numpy(array) for key, array in arrays.items()}, batch_size=is_valid.shape)


class DirectCollector(ArrayCollector):
    """Steps `envs` in this process, with `policy` itself."""

    def __init__(
        self, envs: EnvGroup, policy: ExplorationPolicy, *, frames_per_batch: int, total_frames: int, seed: int
    ) -> None:
        super().__init__(policy, envs.env_count, frames_per_batch, total_frames)
        self.envs, self.runner = envs, RolloutRunner(envs, policy, seed)

    @property
    def discarded_count(self) -> int:
        return self.envs.discard_monitor.count

    @property
    def continues_episodes(self) -> bool:
        """Whether the next rollout continues the envs' current episodes."""
        return self.runner.reset_seed is None

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """The next rollout starts new episodes, in env i with ``seed + i``."""
        self.runner.reset_seed = seed
        return seed + self.env_count

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: every rollout reads the current weights of `policy`."""

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        if close_env:
            self.envs.close()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"episodes": self.runner.save_episodes()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if state_dict["episodes"] is not None:
            self.runner.restore_episodes(state_dict["episodes"])

    def _collect(self, frame_count: int) -> tuple[RolloutArrays, np.ndarray]:
        return self.runner.collect_rollout(math.ceil(frame_count / self.env_count)), np.arange(self.env_count)
