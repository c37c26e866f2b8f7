"""TorchRL's wrappers of Isaac Lab and mjlab, when the user's transforms must run."""

from typing import Any

from torch import Tensor
from torchrl.envs import EnvBase

from tqc_torchrl.envs.action_bounds import get_action_space
from tqc_torchrl.envs.simulators.base import Simulator, SimulatorStep
from tqc_torchrl.envs.torchrl_envs import validate_torchrl_keys
from tqc_torchrl.specs import get_observation_fields


class TorchRLSimulator(Simulator):
    """Steps `env` with its transforms. `base` is the adapter of the simulator below them, and describes that.

    Unless `has_final_observations`, TorchRL fills the last observation of an episode with a placeholder.
    """

    def __init__(self, env: EnvBase, base: Simulator, has_final_observations: bool) -> None:
        validate_torchrl_keys(env)
        self.env, self.num_envs, self._has_final_observations = env, base.num_envs, has_final_observations
        self.max_episode_steps, self.default_action_bounds = base.max_episode_steps, base.default_action_bounds
        self.single_action_space = get_action_space(env)
        keys = [field.key for field in get_observation_fields(env.observation_spec)]
        self._read_observation_layout(env.reset().select(*keys).exclude("final").to_dict())

    def reset(self, seed: int) -> Any:
        self.env.set_seed(seed)
        self._state = self.env.reset()
        return self._state

    def step(self, action: Tensor) -> SimulatorStep:
        transition, self._state = self.env.step_and_maybe_reset(self._state.set("action", action))
        result = transition["next"]
        final_observation = result if self._has_final_observations else None
        flags = result["terminated"], result["done"]
        return SimulatorStep(self._state, result["reward"], *flags, final_observation, info=result)

    def close(self) -> None:
        self.env.close(raise_if_closed=False)
