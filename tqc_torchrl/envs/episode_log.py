"""Restores a simulator in mid-episode by replaying the episode's actions.

Unlike a snapshot of the physics, this also restores the time limit, wrappers, stacked frames and the env's RNG.
"""

from typing import Any

import gymnasium
import numpy as np

from tqc_torchrl.envs.actions import ActionLayout, to_env_action
from tqc_torchrl.envs.validation import reset_env, step_env

# Only these are known to be simulators. Replaying actions on any other env might move a real robot.
_SIMULATOR_PACKAGES = ("gymnasium.envs.", "gymnasium_robotics.")
_MAX_REPLAY_STEPS = 100_000


class EpisodeLog:
    """The seed and RNG state with which the current episode of `env` began, and the actions since then."""

    def __init__(self, env: gymnasium.Env) -> None:
        self._env = env
        self._is_simulator = any(cls.__module__.startswith(_SIMULATOR_PACKAGES) for cls in type(env.unwrapped).__mro__)
        self._start_state: dict[str, Any] = {}
        self._actions: list[np.ndarray] = []
        self.can_replay = self._is_simulator

    def reset_env(self, seed: int | None = None) -> Any:
        """Start an episode and return its first observation."""
        if self._is_simulator:
            self._start_state = {"seed": seed, "random": self._env.np_random.bit_generator.state}
        self._actions, self.can_replay = [], self._is_simulator
        return reset_env(self._env, seed=seed)[0]

    def record_action(self, action: np.ndarray) -> None:
        if self.can_replay:
            self._actions.append(action)
            self.can_replay = len(self._actions) < _MAX_REPLAY_STEPS

    def state_dict(self) -> dict[str, Any]:
        return self._start_state | {"actions": np.array(self._actions).tolist()}

    def replay_episode(self, state: dict[str, Any], layout: ActionLayout) -> Any:
        """Replay the episode in `state` and return its latest observation."""
        self._env.np_random.bit_generator.state = state["random"]
        observation = self.reset_env(state["seed"])
        for action in np.array(state["actions"], np.float32):
            self.record_action(action)
            observation = step_env(self._env, to_env_action(layout, action))[0]
        return observation
