"""A frozen CPU copy of a loss's actor and critics, with NumPy inputs and outputs in the env's units."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase

from tqc_torchrl.envs.evaluation import MAX_EPISODE_STEPS
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.recurrent import get_memory
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.rollouts import ACTION_NOISE

Observation = Sequence[np.ndarray]

# Rollouts end once gamma ** step falls to this value, and bootstrap from the critic.
_MIN_DISCOUNT = 0.01


class FrozenAgent:
    def __init__(self, loss: TQCLoss, env_factory: EnvFactory, n_step: int) -> None:
        if get_memory(loss.actor_network) is not None:
            raise InputError("The audit evaluates the critics on single steps, so it does not support recurrent runs.")
        self._loss, self._fields = copy.deepcopy(loss).cpu().eval(), env_factory.fields
        self.box, self.n_step = env_factory.box, n_step
        self.gamma = float(loss.value_estimator.gamma)
        self.drop_per_critic = float(loss.top_quantiles_to_drop_per_net)
        steps = math.log(_MIN_DISCOUNT) / math.log(max(self.gamma, 1e-9)) if self.gamma < 1 else MAX_EPISODE_STEPS
        self.horizon = min(math.ceil(steps), MAX_EPISODE_STEPS)
        keys = [field.key for field in env_factory.fields]
        input_keys = {*loss.actor_network.in_keys, *loss.qvalue_network.in_keys} - {loss.tensor_keys.action}
        if missing := sorted(map(str, input_keys - set(keys))):
            raise InputError(f"The networks read the keys {missing}, but the env's observation has {keys}.")
        try:
            self._loss.quantiles(self._loss.explore(env_factory.create_example_batch())[0])
        except RuntimeError as error:
            raise InputError(f"The networks do not fit the observations of {env_factory.name}: {error}") from error

    @torch.no_grad()
    def sample_actions(self, observation: Observation, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return actions and their entropy bonuses. A custom actor ignores `noise` and samples from torch's RNG."""
        batch = self._create_batch(observation).set(ACTION_NOISE, torch.from_numpy(noise).float())
        batch, bonus = self._loss.explore(batch)
        return batch[self._loss.tensor_keys.action].numpy(), bonus.numpy()

    @torch.no_grad()
    def compute_atoms(self, observation: Observation, actions: np.ndarray) -> np.ndarray:
        """Return the critics' atoms as ``[batch, N, M]``."""
        batch = self._create_batch(observation).set(self._loss.tensor_keys.action, torch.from_numpy(actions).float())
        return self._loss.quantiles(batch).movedim(0, 1).double().numpy()

    def to_unit(self, actions: np.ndarray) -> np.ndarray:
        return self.box.to_unit(torch.from_numpy(actions)).numpy()

    def from_unit(self, unit_actions: np.ndarray) -> np.ndarray:
        return self.box.from_unit(torch.from_numpy(unit_actions).float()).numpy()

    def _create_batch(self, observation: Observation) -> TensorDictBase:
        tensors = {field.key: torch.from_numpy(array) for field, array in zip(self._fields, observation, strict=True)}
        return TensorDict(tensors, batch_size=[len(observation[0])])
