"""Exploration noise, and the policy that collectors act with."""

import math
import os
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, set_exploration_type

from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.modules.actor import Actor, call_policy
from tqc_torchrl.modules.recurrent import create_recurrent_state
from tqc_torchrl.rollouts import RECURRENT_STATE
from tqc_torchrl.specs import Field


class ExplorationNoise:
    """An AR(1) process per env and action dimension, with its own generator.

    Each value is a standard normal for any `correlation`, so actions have the density that the losses assume.
    During the warm-up, the correlation is at least `warm_up_correlation`.
    """

    def __init__(self, action_size: int, correlation: float, seed: int, warm_up_correlation: float = 0.0) -> None:
        self._action_size, self._correlations = action_size, (correlation, max(correlation, warm_up_correlation))
        self.set_seed(seed)

    def set_seed(self, seed: int) -> None:
        # The second word separates this stream from that of an env with the same seed.
        self._generator, self._process_id = np.random.default_rng([seed, 1]), os.getpid()
        self._previous_noise: np.ndarray | None = None
        self._seed = seed
        self._worker_seed: int | None = None

    def get_correlation(self, is_warming_up: bool) -> float:
        return self._correlations[is_warming_up]

    def sample(self, step_count: int, env_count: int, is_warming_up: bool = False) -> np.ndarray:
        """Return float32 noise of shape ``[step_count, env_count, action_size]``."""
        if self._process_id != os.getpid() and self._worker_seed != torch.initial_seed():
            # A copy in a worker of a user's collector follows torch's seed there, which collector.set_seed changes.
            self._worker_seed, self._previous_noise = torch.initial_seed(), None
            self._generator = np.random.default_rng([self._seed, 1, self._worker_seed])
        noise = self._generator.standard_normal((step_count, env_count, self._action_size), np.float32)
        if correlation := self.get_correlation(is_warming_up):
            previous_noise, innovation_scale = self._previous_noise, math.sqrt(1 - correlation**2)
            for step_noise in noise:
                if previous_noise is not None and previous_noise.shape == step_noise.shape:
                    step_noise[:] = correlation * previous_noise + innovation_scale * step_noise
                previous_noise = step_noise
            self._previous_noise = noise[-1].copy()
        return noise

    def state_dict(self) -> dict[str, Any]:
        noise = None if self._previous_noise is None else torch.tensor(self._previous_noise)
        return {"noise": noise, "generator": self._generator.bit_generator.state}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (noise := state_dict["noise"]) is not None:
            self._previous_noise = noise.numpy(force=True).reshape(-1, self._action_size)
        if "generator" in state_dict:  # Formats 1 and 2 drew from the global generator.
            self._generator.bit_generator.state = state_dict["generator"]


class ExplorationPolicy(TensorDictModuleBase):
    """Acts uniformly at random while `warming_up`, and samples from `actor` afterwards.

    `warming_up` is a buffer, so that it reaches a collector's workers with the weights. `in_keys` locate the
    actor's inputs in the env's TensorDicts, if they differ from the actor's own keys.
    """

    warming_up: Tensor

    def __init__(
        self,
        actor: TensorDictModuleBase,
        box: ActionBox,
        correlation: float = 0.0,
        seed: int = 0,
        in_keys: Sequence[NestedKey] | None = None,
        noise_scales: Sequence[float] = (1.0, 1.0),
        warm_up_correlation: float = 0.0,
    ) -> None:
        super().__init__()
        if correlation and not isinstance(actor, Actor):
            raise InputError(f"noise_correlation={correlation} requires an actor from make_actor.")
        if set(noise_scales) != {1} and not isinstance(actor, Actor):
            raise InputError(f"noise_scales={tuple(noise_scales)} requires an actor from make_actor.")
        self.noise_scales: Sequence[float] = tuple(noise_scales)
        self.actor, self.box = actor, box
        self.noise = ExplorationNoise(box.size, correlation, seed, warm_up_correlation)
        self.in_keys, self.out_keys = [key for key in in_keys or actor.in_keys if key != RECURRENT_STATE], ["action"]
        self.recurrent_state = create_recurrent_state(actor)
        self.register_buffer("warming_up", torch.zeros(()))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        tensors, act = [tensordict[key] for key in self.in_keys], partial(self._explore, tensordict)
        if self.recurrent_state is None:
            return tensordict.set("action", act(tensors))
        self.recurrent_state.reset_new_episodes(tensordict)
        return tensordict.set("action", self.recurrent_state.act(tensors, act))

    def _explore(self, tensordict: TensorDictBase, tensors: Sequence[Tensor]) -> Tensor:
        is_warming_up = bool(self.warming_up)
        noise = torch.from_numpy(self.noise.sample(1, tensordict.numel(), is_warming_up)).view(*tensordict.shape, -1)
        noise = noise.to(self.warming_up.device)
        scales = torch.from_numpy(self.get_noise_scales(tensordict.numel())).to(noise).view(*tensordict.shape, 1)
        action = self.get_uniform_action(noise) if is_warming_up else self.sample_action(tensors, scales * noise)
        return action.where(action.isfinite(), self.box.center.view(self.box.shape))

    def get_input_indices(self, fields: Sequence[Field]) -> list[int]:
        """Return the index in `fields` of each of the actor's inputs, apart from the recurrent state."""
        keys, input_keys = [field.key for field in fields], [k for k in self.actor.in_keys if k != RECURRENT_STATE]
        if missing_keys := [key for key in input_keys if key not in keys]:
            hint = " To train a recurrent policy, set recurrent='gru'." if "is_init" in missing_keys else ""
            raise InputError(f"The actor reads {missing_keys}, but the env's observation has {keys}.{hint}")
        return [keys.index(key) for key in input_keys]

    def get_noise_scales(self, env_count: int) -> np.ndarray:
        """Return ``[env_count, 1]`` factors for the noise: the midpoints of equal parts of `noise_scales`."""
        low, high = self.noise_scales
        return np.linspace(low, high, 2 * env_count + 1, dtype=np.float32)[1::2, None].copy()

    def get_uniform_action(self, noise: Tensor) -> Tensor:
        return self.box.from_unit(torch.erf(noise / math.sqrt(2)))

    def sample_action(self, tensors: Sequence[Tensor], noise: Tensor) -> Tensor:
        """A user's actor ignores `noise`, and samples from torch's global generator."""
        if isinstance(self.actor, Actor):
            return self.actor.act(tensors, noise)
        # A distribution may reject NaN parameters. Such a transition is discarded in any case.
        tensors = [tensor.nan_to_num(0.0, 0.0, 0.0) for tensor in tensors]
        with set_exploration_type(ExplorationType.RANDOM):
            return call_policy(self.actor, tensors, noise.shape[:-1])


def split_noise_scales(noise_scales: Sequence[float], part_count: int) -> list[tuple[float, float]]:
    """Divide the range among equal groups of envs, so that each env gets the factor that it has in a single group."""
    low, high = noise_scales
    return list(pairwise(np.linspace(low, high, part_count + 1).tolist()))
