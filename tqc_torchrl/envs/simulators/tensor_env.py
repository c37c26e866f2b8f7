"""Envs with Gymnasium's interface that have `num_envs` and return tensors, such as Isaac Lab's and ManiSkill's."""

from collections.abc import Mapping
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import PassiveEnvChecker, TimeLimit
from torch import Tensor

from tqc_torchrl.envs.simulators.base import Simulator, SimulatorStep, is_defined_in
from tqc_torchrl.envs.validation import FINAL_OBSERVATION_KEYS, SUCCESS_KEYS, reset_env, step_env
from tqc_torchrl.errors import InputError
from tqc_torchrl.private_api import TIME_LIMIT_ATTRIBUTE


class TensorEnvSimulator(Simulator):
    """Follows ``metadata["autoreset_mode"]``. An env that declares none resets within the step, as in Isaac Lab 2.

    ManiSkill's envs, which have `elapsed_steps`, do so only inside its vector wrapper.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.imposed_time_limit = _remove_single_env_wrappers(env)
        self.num_envs = int(get_env_attribute(env, "num_envs"))
        base_env = getattr(env, "unwrapped", env)
        self._is_maniskill = hasattr(base_env, "elapsed_steps")
        self.autoreset_mode = self._get_autoreset_mode()
        limit = get_env_attribute(env, "max_episode_length") or get_env_attribute(self.env, TIME_LIMIT_ATTRIBUTE)
        self.max_episode_steps = int(limit) if limit else None
        if hasattr(config := getattr(base_env, "cfg", None), "compute_final_obs"):
            config.compute_final_obs = True  # type: ignore[union-attr]
        if is_defined_in(base_env, "isaaclab"):
            self.default_action_bounds = (-1.0, 1.0)
        self.single_action_space = self._get_action_space()
        self._read_observation_layout(reset_env(self.env)[0])

    def reset(self, seed: int) -> Any:
        return reset_env(self.env, seed=seed)[0]

    def step(self, action: Tensor) -> SimulatorStep:
        observation, reward, terminated, truncated, info = step_env(self.env, action)
        info = info if isinstance(info, Mapping) else {}
        final_observation = _get_first_entry(info, FINAL_OBSERVATION_KEYS)
        success = _get_first_entry(info.get("final_info", info), SUCCESS_KEYS)
        return SimulatorStep(observation, reward, terminated, truncated, final_observation, success, info)

    def reset_envs(self, mask: Tensor) -> Any:
        if not mask.any():  # Both interfaces need to know on the host which envs to reset.
            return None
        options = {"env_idx": mask.nonzero()[:, 0]} if self._is_maniskill else {"reset_mask": mask}
        return reset_env(self.env, options=options)[0]

    def close(self) -> None:
        self.env.close()

    def _get_autoreset_mode(self) -> AutoresetMode:
        # ManiSkill's wrapper writes SAME_STEP into metadata that all envs share, so its own flag comes first.
        if self._is_maniskill:
            return AutoresetMode.SAME_STEP if get_env_attribute(self.env, "auto_reset") else AutoresetMode.DISABLED
        mode = (getattr(self.env, "metadata", None) or {}).get("autoreset_mode", AutoresetMode.SAME_STEP)
        try:
            return AutoresetMode(mode)
        except ValueError as error:
            raise InputError(f"The env's metadata['autoreset_mode'] must be an AutoresetMode; got {mode!r}.") from error

    def _get_action_space(self) -> spaces.Space:
        space = get_env_attribute(self.env, "single_action_space")
        if space is None:
            space = getattr(self.env, "action_space", None)
            if isinstance(space, spaces.Box) and len(space.shape) > 1 and space.shape[0] == self.num_envs:
                return spaces.Box(space.low[0], space.high[0], dtype=space.dtype.type)
        if not isinstance(space, spaces.Box):
            raise InputError(f"A batched tensor env needs one continuous Box action space; got {type(space).__name__}.")
        return space


def get_env_attribute(env: Any, name: str) -> Any:
    """Return the attribute of the outermost wrapper that has it, or None."""
    if isinstance(env, gymnasium.Env):
        return env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return getattr(env, name, getattr(getattr(env, "unwrapped", None), name, None))


def _get_first_entry(info: Any, keys: tuple[str, ...]) -> Any:
    return next((info[key] for key in keys if key in info), None) if isinstance(info, Mapping) else None


def _remove_single_env_wrappers(env: Any) -> tuple[Any, int | None]:
    """Return `env` without the wrappers of `gymnasium.make` that assume one env, and the time limit removed."""
    if not isinstance(env, gymnasium.Wrapper):
        return env, None
    inner_env, limit = _remove_single_env_wrappers(env.env)
    if isinstance(env, TimeLimit):  # It has one counter, and would truncate every step once that has expired.
        return inner_env, getattr(env, TIME_LIMIT_ATTRIBUTE)
    if isinstance(env, PassiveEnvChecker):
        return inner_env, limit
    if inner_env is env.env:
        return env, limit
    # The user's instance keeps its wrappers. copy.copy would recurse in a `__getattr__` that forwards to `self.env`.
    wrapper = object.__new__(type(env))
    vars(wrapper).update(vars(env), env=inner_env)
    return wrapper, limit
