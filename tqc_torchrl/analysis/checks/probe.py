"""Open-loop rollouts from a given seed, on which every env check is built."""

from typing import Any, NamedTuple

import numpy as np
import torch

from tqc_torchrl.envs.actions import to_env_action
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.vector import EnvGroup


class NonFiniteError(Exception):
    """The env returned a NaN or an infinity, which invalidates the remaining checks."""


class ProbeRollout(NamedTuple):
    """T steps of one episode: T + 1 flattened observations, T actions and rewards, and the last step's flags."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    truncated: bool


class Probe:
    """Takes flat actions normalized to [-1, 1]. `env` is None unless the env is a single Gymnasium env."""

    def __init__(self, env_factory: EnvFactory) -> None:
        self.env_factory, self.action_size, self._rng = env_factory, env_factory.box.size, np.random.default_rng(0)
        self.env: Any = None if env_factory.is_torchrl or env_factory.is_vector else env_factory.get_probe_env()
        self._envs: EnvGroup = env_factory.create_group()

    def sample_actions(self, step_count: int) -> np.ndarray:
        return self._rng.uniform(-1, 1, (step_count, self.action_size))

    def run_actions(self, seed: int, unit_actions: np.ndarray) -> ProbeRollout:
        """Reset with `seed`, then apply `unit_actions` until they or the episode end."""
        envs, rewards, terminated, truncated = self._envs, [], False, False
        envs.reset(seed)
        observations = [_flatten_first_env(envs.observation)]
        self._validate_observation(observations[0], 0)
        for action in self._from_unit(unit_actions):
            step = envs.step(np.repeat(action[None], envs.env_count, 0))
            observations.append(_flatten_first_env(step.next_observation))
            rewards.append(step.reward[0])
            terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
            if not terminated:  # Training never reads a terminal observation.
                self._validate_observation(observations[-1], len(rewards))
            if not np.isfinite(rewards[-1]):
                raise NonFiniteError(f"The reward of step {len(rewards)} is {rewards[-1]}.")
            if step.is_discarded.any():  # Another env of a batch, or a reward that overflows float32.
                source = f"{envs.discard_monitor.cause} of env {step.is_discarded.argmax()}"
                raise NonFiniteError(f"The {source} is not finite in float32 after {len(rewards)} steps.")
            if terminated or truncated:
                break
        actions = unit_actions[: len(rewards)]
        return ProbeRollout(np.array(observations), actions, np.array(rewards, float), terminated, truncated)

    def to_env_action(self, unit_action: np.ndarray) -> Any:
        return to_env_action(self.env_factory.action_layout, self._from_unit(unit_action))

    def get_feature_name(self, index: int) -> str:
        """The name of element `index` of a flattened observation, such as ``arm/joints[2]``."""
        for field in self.env_factory.fields:
            if index < field.size:
                break
            index -= field.size
        return f"{field.name}[{index}]"

    def close(self) -> None:
        self._envs.close()

    def _validate_observation(self, observation: np.ndarray, step_count: int) -> None:
        if not (is_finite := np.isfinite(observation)).all():
            index = int(is_finite.argmin())
            raise NonFiniteError(f"{self.get_feature_name(index)} is {observation[index]} after {step_count} steps.")

    def _from_unit(self, unit_actions: np.ndarray) -> np.ndarray:
        return self.env_factory.box.from_unit(torch.from_numpy(unit_actions).float()).numpy()


def _flatten_first_env(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array[0].ravel() for array in arrays], dtype=np.float32)
