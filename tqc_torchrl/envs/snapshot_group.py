"""Instances of a simulator that can each continue from any snapshot."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium
import numpy as np

from tqc_torchrl.envs.actions import to_env_action
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.snapshots import Snapshot, restore_snapshot, take_snapshot
from tqc_torchrl.envs.validation import step_single_env
from tqc_torchrl.envs.vector import GymnasiumGroup, Step
from tqc_torchrl.private_api import set_remaining_steps

_MAX_ENV_COUNT = 64
_VERIFICATION_EPISODES, _VERIFICATION_STEPS = 3, 20


class SnapshotEnvGroup(GymnasiumGroup):
    """Does not autoreset: an env whose episode has ended is not stepped, and its rows are not valid."""

    def __init__(self, factory: EnvFactory, env_count: int) -> None:
        env_count = min(env_count, 1 if factory.is_instance else _MAX_ENV_COUNT)
        envs: list[Any] = [factory.create_env() for _ in range(env_count)]
        super().__init__(envs, factory.fields, factory.box, not factory.is_instance)
        self._box, self._is_running = factory.box, self._all_false
        self.observation = [np.zeros_like(array) for array in self._reader.allocate()]

    def take_snapshot(self, env_index: int) -> Snapshot:
        return take_snapshot(self.envs[env_index], self._seed + env_index)

    def restore_states(self, states: Sequence[tuple[Snapshot, Sequence[np.ndarray], int]]) -> None:
        """Restore one ``(snapshot, observation, rng_seed)`` into each of the first envs, without a time limit."""
        self._is_running, self.observation = np.arange(self.env_count) < len(states), self._copy_observation()
        for env_index, (snapshot, observation, rng_seed) in enumerate(states):
            restore_snapshot(self.envs[env_index], snapshot, rng_seed)
            set_remaining_steps(self.envs[env_index], float("inf"))
            for array, row in zip(self.observation, observation, strict=True):
                array[env_index] = row
        self._has_finite_observation = self._is_finite(self.observation)

    def verify_snapshot_restore(self) -> bool:
        """Return whether the last env, restored from a snapshot of the first, repeats its steps exactly."""
        box, rng, first_env, last_env = self._box, np.random.default_rng(0), self.envs[0], self.envs[-1]
        for seed in range(_VERIFICATION_EPISODES):
            actions = rng.uniform(box.low.numpy(), box.high.numpy(), (2, _VERIFICATION_STEPS, box.size))
            prefix_actions, test_actions = actions.reshape(2, -1, *box.shape)
            first_env.reset(seed=seed)
            prefix_length = min(len(self._record_steps(first_env, prefix_actions)) - 1, _VERIFICATION_STEPS // 2)
            first_env.reset(seed=seed)
            self._record_steps(first_env, prefix_actions[:prefix_length])
            try:
                snapshot = take_snapshot(first_env, seed)
                expected_steps = self._record_steps(first_env, test_actions)
                restore_snapshot(last_env, snapshot)
                if self._record_steps(last_env, test_actions) != expected_steps:
                    return False
            except Exception:  # Copying an env's arbitrary attributes may raise anything.
                return False
        return True

    def _reset_all(self, seed: int) -> None:
        self._seed, self._is_running = seed, self._all_true
        super()._reset_all(seed)

    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        was_running = self._is_running
        step = super()._step_all(actions, is_blocked | ~was_running)
        step.is_valid = was_running
        return step

    def _reset_selected(self, mask: np.ndarray) -> bool:
        self._is_running = self._is_running & ~mask
        return True

    def _record_steps(self, env: gymnasium.Env, actions: np.ndarray) -> list[list[bytes]]:
        """Return the bytes of each step's reward and observation, up to the end of the episode."""
        steps = []
        with fix_global_seed():
            for action in actions:
                observation, reward, *flags, _ = step_single_env(env, to_env_action(self._layout, action))
                values = (reward, *(field.read(observation) for field in self.fields))
                steps.append([np.array(value).tobytes() for value in values])
                if any(flags):
                    break
        return steps


@contextmanager
def fix_global_seed(seed: int = 0) -> Iterator[None]:
    """Seed NumPy's and Python's global RNGs, for envs that draw from them, and restore both on exit."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    np.random.seed(seed)
    random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
