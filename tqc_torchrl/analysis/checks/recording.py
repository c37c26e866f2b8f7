"""Records an env's transitions to files, so that envs in worker processes are covered too."""

import pickle
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces

from tqc_torchrl.envs.factory import EnvFactory


class Transition(NamedTuple):
    """Observations are stored as float32 bytes, which can be dictionary keys."""

    observation: bytes
    action: np.ndarray
    reward: float
    next_observation: bytes
    terminated: bool
    truncated: bool


class RecordTransitions(gymnasium.Wrapper):
    """Wraps a new env from `env_factory`, and writes each episode to its own file in `directory`."""

    def __init__(self, env_factory: EnvFactory, directory: Path) -> None:
        super().__init__(env_factory.create_env())  # type: ignore[arg-type]
        self._fields, self._directory = env_factory.fields, directory

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**options)
        self._observation, self._episode_file = self._serialize(observation), self._directory / uuid.uuid4().hex
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        flat_action = np.array(spaces.flatten(self.action_space, action), float)
        next_observation, reward, terminated, truncated, _ = result = self.env.step(action)
        observation, self._observation = self._observation, self._serialize(next_observation)
        reward = np.asarray(reward, float).item()
        transition = Transition(observation, flat_action, reward, self._observation, bool(terminated), bool(truncated))
        with self._episode_file.open("ab") as file:
            file.write(pickle.dumps(transition))
        return result

    def _serialize(self, observation: Any) -> bytes:
        return b"".join(np.asarray(field.read(observation), np.float32).tobytes() for field in self._fields)


def read_episodes(directory: Path) -> Iterator[list[Transition]]:
    for path in directory.iterdir():
        episode = []
        # A terminated worker may leave an incomplete last record.
        with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
            while True:
                episode.append(pickle.load(file))
        yield episode
