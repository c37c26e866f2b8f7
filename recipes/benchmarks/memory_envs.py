"""Partially observable tasks, as env factories: ``tqc train --env memory_envs:make_pendulum``."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation


def make_pendulum() -> gymnasium.Env:
    """Pendulum-v1 without its angular velocity."""
    return _keep_positions(gymnasium.make("Pendulum-v1"), 2)


def make_half_cheetah() -> gymnasium.Env:
    """HalfCheetah-v5 with its 8 positions, and without its 9 velocities."""
    return _keep_positions(gymnasium.make("HalfCheetah-v5"), 8)


class DelayedCue(gymnasium.Env):
    """Shows a cue of -1 or 1 once, and asks for it `delay` steps later. The answer earns ``cue * action``.

    The observation is the cue, and a flag that is set when the answer is due. Without memory the mean return is 0;
    the maximum is 1.
    """

    observation_space, action_space = Box(-1, 1, (2,)), Box(-1, 1, (1,))

    def __init__(self, delay: int = 12) -> None:
        self._delay = delay

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._cue, self._step_count = self.np_random.choice([-1.0, 1.0]), 0
        return np.array([self._cue, 0], np.float32), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        is_answer = self._step_count == self._delay
        self._step_count += 1
        reward = float(self._cue * action[0]) * is_answer
        observation = np.array([0, self._step_count == self._delay], np.float32)
        return observation, reward, is_answer, False, {"is_success": reward > 0}


def _keep_positions(env: gymnasium.Env, position_count: int) -> gymnasium.Env:
    space = Box(-np.inf, np.inf, (position_count,), np.float32)
    return TransformObservation(env, lambda observation: observation[:position_count].astype(np.float32), space)
