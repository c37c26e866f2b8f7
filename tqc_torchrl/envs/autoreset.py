"""Steps a Gymnasium vector env in any autoreset mode, and recovers the true final observation of each episode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from tqc_torchrl.envs.actions import get_action_layout, to_env_action
from tqc_torchrl.envs.info_values import read_info_values
from tqc_torchrl.envs.validation import (
    FINAL_OBSERVATION_KEYS,
    EnvContractError,
    read_flags,
    read_success,
    reset_env,
    step_env,
    validate_array,
)
from tqc_torchrl.envs.vector import EnvGroup, Step
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.specs import Field

_MAX_OVERWRITTEN_COUNT = 8
_MISSING_FINAL_OBSERVATION = (
    "The vector env ended an episode without info['final_obs'], and {reason}, so the episode's final observation "
    "is unknown. Return info['final_obs'], or use and declare another metadata['autoreset_mode']."
)


def get_autoreset_mode(env: VectorEnv) -> AutoresetMode | None:
    """Return the mode that `env` declares, or None."""
    # Vector envs of one env class share a metadata dict, so the attribute is more reliable.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    try:
        return None if mode is None else AutoresetMode(mode)
    except ValueError as error:
        raise EnvContractError(f"The vector env's autoreset_mode must be an AutoresetMode; got {mode!r}.") from error


class VectorGroup(EnvGroup):
    """A Gymnasium vector env. If it declares no autoreset mode, the mode is inferred from its episode ends."""

    def __init__(self, env: VectorEnv, fields: Sequence[Field], box: ActionBox, owns_envs: bool) -> None:
        super().__init__(fields, box, env.num_envs, owns_envs)
        self.env = env
        self._layout = get_action_layout(env.single_action_space)
        self._mode = get_autoreset_mode(env)
        self._is_stock_env = isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        self._supports_reset_mask = self._is_stock_env or self._mode is AutoresetMode.DISABLED
        # Per field that has not yet shown a distinct final observation: how many were equal to the reset observation.
        self._overwritten_counts = dict.fromkeys(range(len(fields)) if self._is_stock_env else (), 0)
        self._is_resetting, self._has_nonzero_reward = self._all_false, False

    def _reset_all(self, seed: int) -> None:
        self.observation = self._reader.read_batch(reset_env(self.env, seed=seed)[0])
        self._is_resetting = self._all_false

    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        previous_observation, shape = self.observation, (self.env_count,)
        observation, reward, terminated, truncated, info = step_env(self.env, to_env_action(self._layout, actions))
        self.observation = self._reader.read_batch(observation)
        reward = validate_array(reward, shape, "reward").astype(float)
        terminated, truncated = read_flags(terminated, shape, "terminated"), read_flags(truncated, shape, "truncated")
        step = self._create_step(self.observation, reward, terminated, truncated, self._all_nan)
        done = terminated | truncated
        if self.info_keys:
            step.info_values = self._read_info_values(info, done)
        if self._mode is None:
            self._has_nonzero_reward |= bool(reward.any())
        if self._is_resetting is not self._all_false:
            self._validate_reset_step(reward[self._is_resetting], done[self._is_resetting])
            step.is_valid, self._is_resetting = ~self._is_resetting, self._all_false
        if not done.any():
            return step

        env_infos = {index: _select_env(info, index, self.env_count) for index in np.flatnonzero(done).tolist()}
        step.success = self._all_nan.copy()
        step.success[done] = [read_success(entry.get("final_info") or entry) for entry in env_infos.values()]
        if self._mode is AutoresetMode.DISABLED:
            self._reset_selected(done)
        elif self._mode is AutoresetMode.SAME_STEP or any(map(_find_final_key, env_infos.values())):
            step.next_observation = self._read_final_observations(env_infos)
            step.is_valid = step.is_valid & ~self._find_overwritten(previous_observation, step, done)
        else:
            self._is_resetting = done
        return step

    def _reset_selected(self, mask: np.ndarray) -> bool:
        if not self._supports_reset_mask:
            return False
        try:
            observation = reset_env(self.env, options={"reset_mask": mask.copy()})[0]
        except EnvContractError:
            if self._mode is AutoresetMode.DISABLED:
                raise
            self._supports_reset_mask = False  # Some vector wrappers reject a partial reset.
            return False
        arrays = self._reader.read_batch(observation)
        for array, previous_array in zip(arrays, self.observation, strict=True):
            if self._is_stock_env:  # A wrapper may have transformed the other rows again.
                array[~mask] = previous_array[~mask]
            elif not np.array_equal(array[~mask], previous_array[~mask], equal_nan=True):
                raise EnvContractError("The vector env's reset changed envs outside options['reset_mask'].")
        self.observation = arrays
        return True

    def _close_envs(self) -> None:
        self.env.close()

    def _read_info_values(self, info: Any, done: np.ndarray) -> np.ndarray:
        """After a same-step reset, the step's own entries are under ``final_info``."""
        entries = [_select_env(info, index, self.env_count) for index in range(self.env_count)]
        entries = [(is_done and entry.get("final_info")) or entry for entry, is_done in zip(entries, done, strict=True)]
        return np.array([read_info_values(entry, self.info_keys) for entry in entries], np.float32)

    def _validate_reset_step(self, reward: np.ndarray, done: np.ndarray) -> None:
        """In next-step mode, the step after an episode's end has no flag set and, without wrappers, no reward."""
        if done.any():
            raise EnvContractError(_MISSING_FINAL_OBSERVATION.format(reason="its next step was not a reset"))
        if self._mode is None and (reward.any() or not self._has_nonzero_reward):
            raise EnvContractError(_MISSING_FINAL_OBSERVATION.format(reason="declares no autoreset mode"))

    def _read_final_observations(self, env_infos: dict[int, Mapping[str, Any]]) -> list[np.ndarray]:
        arrays = [array.copy() for array in self.observation]
        for env_index, env_info in env_infos.items():
            if not (key := _find_final_key(env_info)):
                raise EnvContractError(_MISSING_FINAL_OBSERVATION.format(reason="resets in the same step"))
            self._reader.write_row(arrays, env_index, env_info[key])
        return arrays

    def _find_overwritten(self, previous_observation: list[np.ndarray], step: Step, done: np.ndarray) -> np.ndarray:
        """Gymnasium does not copy ``final_obs``, so the reset of a sub-env that reuses its array overwrites it.

        The two observations may also be equal by chance. Such steps are masked until one episode disproves reuse.
        """
        is_overwritten = self._all_false
        for index in list(self._overwritten_counts):
            final_array = step.next_observation[index]
            if (done & _find_different_rows(final_array, self.observation[index])).any():
                del self._overwritten_counts[index]
                continue
            is_suspect = done & _find_different_rows(final_array, previous_observation[index])
            is_overwritten = is_overwritten | is_suspect
            self._overwritten_counts[index] += bool(is_suspect.any())
            if self._overwritten_counts[index] >= _MAX_OVERWRITTEN_COUNT:
                raise EnvContractError(
                    f"info['final_obs'] always equals the next episode's first {self.fields[index].name!r}: the "
                    "sub-envs reuse that array. Return a copy from reset and step, or use AutoresetMode.NEXT_STEP."
                )
        return is_overwritten


def _select_env(batch: Any, env_index: int, env_count: int) -> Any:
    """Return one env's entry of a vector env's `info`, or of a value nested in it."""
    if isinstance(batch, Mapping):
        masks = {key: batch.get(f"_{key}") for key in batch}
        return {
            key: _select_env(value, env_index, env_count)
            for key, value in batch.items()
            if masks[key] is None or _select_env(masks[key], env_index, env_count)
        }
    if isinstance(batch, tuple):
        return tuple(_select_env(value, env_index, env_count) for value in batch)
    is_batched = len(batch) == env_count if isinstance(batch, list) else getattr(batch, "shape", ())[:1] == (env_count,)
    return batch[env_index] if is_batched else batch


def _find_final_key(env_info: Mapping[str, Any]) -> str | None:
    return next((key for key in FINAL_OBSERVATION_KEYS if env_info.get(key) is not None), None)


def _find_different_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return (left != right).reshape(len(left), -1).any(1)
