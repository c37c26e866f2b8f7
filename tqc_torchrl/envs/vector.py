"""`EnvGroup`, the interface for stepping several envs on NumPy arrays, and its implementation for single envs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

from tqc_torchrl.envs.actions import get_action_layout, to_env_action
from tqc_torchrl.envs.discards import DiscardMonitor
from tqc_torchrl.envs.episode_log import EpisodeLog
from tqc_torchrl.envs.info_values import read_info_values
from tqc_torchrl.envs.validation import ObservationReader, read_success, step_single_env
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.specs import Field

_FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(slots=True)
class Step:
    """The result of `EnvGroup.step`, with one row per env. Callers must not modify the arrays.

    `next_observation` is the true final observation where an episode ended. `is_valid` is False where the row is
    no transition: the env only reset, or `is_discarded`. `is_aborted` marks the discards that also invalidate the
    episode's return. `success` is NaN unless an episode ended and reported it. `info_values` has one column per
    entry of the group's `info_keys`, if there are any.
    """

    next_observation: list[np.ndarray]
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    is_valid: np.ndarray
    success: np.ndarray
    is_discarded: np.ndarray
    is_aborted: np.ndarray | bool = False
    info_values: np.ndarray | None = None


class EnvGroup(ABC):
    """Steps `env_count` envs together, and resets each when its episode ends.

    `observation` holds one ``[env_count, *field.shape]`` array per field. A step replaces these arrays and never
    overwrites them. `close` leaves the envs open unless the group `owns_envs`.
    """

    observation: list[np.ndarray]
    info_keys: Sequence[str] = ()

    def __init__(self, fields: Sequence[Field], box: ActionBox, env_count: int, owns_envs: bool) -> None:
        self.fields, self.env_count, self._must_close = fields, env_count, owns_envs
        self.discard_monitor = DiscardMonitor(env_count)
        self._reader = ObservationReader(fields, env_count)
        self._float_indices = [index for index, field in enumerate(fields) if field.dtype == "float32"]
        self._center_action = box.center.numpy(force=True).reshape(box.shape)
        # Shared by all the steps in which no episode ends.
        self._all_false, self._all_true = np.zeros(env_count, bool), np.ones(env_count, bool)
        self._all_nan = np.full(env_count, np.nan)
        self._awaits_reset, self._has_finite_observation = self._all_false, True

    def reset(self, seed: int) -> None:
        """Start new episodes, in env i with ``seed + i``."""
        self._reset_all(seed)
        self._awaits_reset, self._has_finite_observation = self._all_false, self._is_finite(self.observation)

    def step(self, actions: np.ndarray) -> Step:
        """Apply `actions`, of shape ``[env_count, *box.shape]``.

        A transition with a non-finite observation, action or reward is discarded, and its episode is truncated. The
        next observation of a terminated step is exempt, since no target reads it. No env receives a non-finite action.
        """
        observation = self.observation
        if self._has_finite_observation and np.vdot(actions, actions) < np.inf:
            step = self._step_all(actions, self._all_false)
            if self._is_finite(step.next_observation) and np.vdot(step.reward, step.reward) < _FLOAT32_MAX:
                if self.observation is not step.next_observation:
                    self._has_finite_observation = self._is_finite(self.observation)
                self._awaits_reset = self._all_false
                return step
        else:
            is_blocked = np.any([_find_non_finite_rows(array) for array in (*observation, actions)], axis=0)
            safe_actions = actions.copy()
            safe_actions[is_blocked] = self._center_action
            step = self._step_all(safe_actions, is_blocked)
        return self._discard_non_finite(observation, actions, step)

    def close(self) -> None:
        if self._must_close:
            self._must_close = False
            self._close_envs()

    def save_episodes(self) -> list[dict[str, Any]] | None:
        """Return the input of `restore_episodes`, or None if the envs cannot be restored in mid-episode."""
        return None

    def restore_episodes(self, episodes: list[dict[str, Any]]) -> bool:
        """Return whether every env was restored exactly. If not, the caller must call `reset`."""
        return False

    @abstractmethod
    def _reset_all(self, seed: int) -> None: ...

    @abstractmethod
    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        """Step the envs. Those where `is_blocked` have a placeholder action, and are skipped if possible."""

    @abstractmethod
    def _reset_selected(self, mask: np.ndarray) -> bool:
        """Reset the envs where `mask` is True, and return True; or return False if that is not supported."""

    @abstractmethod
    def _close_envs(self) -> None: ...

    def _create_step(
        self,
        next_observation: list[np.ndarray],
        reward: np.ndarray,
        terminated: np.ndarray,
        truncated: np.ndarray,
        success: np.ndarray,
    ) -> Step:
        return Step(next_observation, reward, terminated, truncated, self._all_true, success, self._all_false)

    def _is_finite(self, arrays: Sequence[np.ndarray]) -> bool:
        """A fast screen by sum of squares, which is also False for finite values above 1e19."""
        for index in self._float_indices:  # noqa: SIM110 (a generator costs more than the check)
            if not np.vdot(arrays[index], arrays[index]) < np.inf:
                return False
        return True

    def _discard_non_finite(self, observation: list[np.ndarray], actions: np.ndarray, step: Step) -> Step:
        faults = {}
        for field, array, next_array in zip(self.fields, observation, step.next_observation, strict=True):
            is_faulty = _find_non_finite_rows(array) | (_find_non_finite_rows(next_array) & ~step.terminated)
            faults[f"observation {field.key!r}" if field.path else "observation"] = is_faulty
        faults |= {"action": _find_non_finite_rows(actions), "reward": _find_non_finite_rows(step.reward)}
        is_discarded = step.is_valid & np.any(list(faults.values()), axis=0)
        needs_reset = is_discarded & ~(step.terminated | step.truncated)
        if is_discarded.any():
            cause = next(name for name, is_faulty in faults.items() if (is_faulty & is_discarded).any())
            self.discard_monitor.record(int(is_discarded.sum()), int((is_discarded & self._awaits_reset).sum()), cause)
        is_reset = not needs_reset.any() or self._reset_selected(needs_reset)
        self._awaits_reset = self._all_false if is_reset else needs_reset
        self._has_finite_observation = self._is_finite(self.observation)
        step.truncated, step.is_valid = step.truncated | needs_reset, step.is_valid & ~is_discarded
        step.is_discarded = is_discarded
        step.is_aborted = needs_reset | (is_discarded & (faults["reward"] | faults["action"]))
        return step


class GymnasiumGroup(EnvGroup):
    """Single Gymnasium envs, stepped one after another."""

    def __init__(self, envs: Sequence[gymnasium.Env], fields: Sequence[Field], box: ActionBox, owns_envs: bool) -> None:
        super().__init__(fields, box, len(envs), owns_envs)
        self.envs = envs
        self._layout = get_action_layout(envs[0].action_space)
        self._logs = [EpisodeLog(env) for env in envs]

    def save_episodes(self) -> list[dict[str, Any]] | None:
        if not all(log.can_replay for log in self._logs):
            return None
        return [
            log.state_dict() | {"observation_bytes": self._get_observation_bytes(env_index)}
            for env_index, log in enumerate(self._logs)
        ]

    def restore_episodes(self, episodes: list[dict[str, Any]]) -> bool:
        if len(episodes) != self.env_count or not all(log.can_replay for log in self._logs):
            return False
        self.observation = self._reader.allocate()
        for env_index, (log, state) in enumerate(zip(self._logs, episodes, strict=True)):
            self._reader.write_row(self.observation, env_index, log.replay_episode(state, self._layout))
            if self._get_observation_bytes(env_index) != state["observation_bytes"]:
                return False
        self._has_finite_observation = self._is_finite(self.observation)
        return True

    def _reset_all(self, seed: int) -> None:
        self.observation = self._reader.allocate()
        for env_index, log in enumerate(self._logs):
            self._reader.write_row(self.observation, env_index, log.reset_env(seed + env_index))

    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        reader, rewards = self._reader, np.zeros(self.env_count)
        terminations = truncations = self._all_false
        successes = self._all_nan
        info_values = np.full((self.env_count, len(self.info_keys)), np.nan, np.float32) if self.info_keys else None
        env_indices: Sequence[int]
        if is_blocked is self._all_false:
            env_indices, next_observation = range(self.env_count), reader.allocate()
        else:
            env_indices, next_observation = np.flatnonzero(~is_blocked).tolist(), self._copy_observation()
        for env_index in env_indices:
            action = actions[env_index]
            self._logs[env_index].record_action(action)
            result = step_single_env(self.envs[env_index], to_env_action(self._layout, action))
            observation, rewards[env_index], terminated, truncated, info = result
            reader.write_row(next_observation, env_index, observation)
            if info_values is not None:
                info_values[env_index] = read_info_values(info, self.info_keys)
            if terminated or truncated:
                if terminations is self._all_false:
                    terminations, truncations, successes = terminations.copy(), truncations.copy(), successes.copy()
                terminations[env_index], truncations[env_index] = terminated, truncated
                successes[env_index] = read_success(info)
        self.observation = next_observation
        if terminations is not self._all_false:
            self._reset_selected(terminations | truncations)
        step = self._create_step(next_observation, rewards, terminations, truncations, successes)
        step.info_values = info_values
        return step

    def _reset_selected(self, mask: np.ndarray) -> bool:
        self.observation = self._copy_observation()
        for env_index in np.flatnonzero(mask).tolist():
            self._reader.write_row(self.observation, env_index, self._logs[env_index].reset_env())
        return True

    def _close_envs(self) -> None:
        for env in self.envs:
            env.close()

    def _copy_observation(self) -> list[np.ndarray]:
        return [array.copy() for array in self.observation]

    def _get_observation_bytes(self, env_index: int) -> list[bytes]:
        return [array[env_index].tobytes() for array in self.observation]


def _find_non_finite_rows(array: np.ndarray) -> np.ndarray:
    """Return which rows hold a value that is not finite as a float32."""
    return ~(np.abs(array.reshape(len(array), -1)) <= _FLOAT32_MAX).all(1)
