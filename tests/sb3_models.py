"""Envs and helpers for saving real sb3-contrib models."""

import json
import zipfile

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import TQC

FIELD_SPACES = {
    "position": spaces.Box(-1, 1, (2, 2), np.float32),
    "it's a mode": spaces.Discrete(3),
    "dials": spaces.MultiDiscrete([2, 4]),
    "switches": spaces.MultiBinary(3),
    "force": spaces.Box(np.array([-1.0, -20.0]), np.array([1.0, 30.0]), dtype=np.float64),
}


class RandomObservations(gymnasium.Env):
    """Observes samples of `space`, or of a Dict space with `keys` in that order. Its action box is asymmetric."""

    action_space = spaces.Box(np.float32([0, -0.5236]), np.float32([100, 0.1]))

    def __init__(self, keys=tuple(FIELD_SPACES), space=None):
        self.observation_space = spaces.Dict([(key, FIELD_SPACES[key]) for key in keys]) if space is None else space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        return self.observation_space.sample(), 1.0, False, False, {}


def save_model(env="Pendulum-v1", *, path="model.zip", steps=12, policy=None, policy_kwargs=None, **options):
    """Train and save a small model. A large learning rate separates the critics from their targets."""
    env = gymnasium.make(env) if isinstance(env, str) else env
    policy = policy or ("MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy")
    defaults = dict(learning_starts=max(0, steps - 2), batch_size=4, buffer_size=500, learning_rate=0.01, seed=0)
    model = TQC(
        policy, env, policy_kwargs={"net_arch": [8]} | (policy_kwargs or {}), device="cpu", **defaults | options
    )
    if steps:
        model.learn(steps)
    model.save(path)
    return model


def rewrite_archive(path, edit):
    """Call `edit` on the archive's members, with ``data`` parsed and the tensor files loaded, and save the result."""
    with zipfile.ZipFile(path) as archive:
        members = {name: torch.load(archive.open(name)) for name in archive.namelist() if name.endswith(".pth")}
        members["data"] = json.loads(archive.read("data"))
    edit(members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in members.items():
            with archive.open(name, "w") as file:
                torch.save(value, file) if name.endswith(".pth") else file.write(json.dumps(value).encode())
