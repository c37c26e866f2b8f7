"""`Simulator`, the protocol that every adapter implements."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from torch import Tensor

from tqc_torchrl.envs.validation import EnvContractError

# Isaac Lab's wrappers declare bounds of 100, to mean none.
_MAX_USABLE_ACTION = 100


class SimulatorStep(NamedTuple):
    """What a simulator returns, with one row per env. It may overwrite these tensors in its next call.

    After a same-step reset, `observation` starts the next episode. `final_observation` then has the last one of
    the old episode in the same row, unless it is None.
    """

    observation: Any
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    final_observation: Any = None
    success: Tensor | None = None
    info: Any = None


class Simulator(ABC):
    """A batch of `num_envs` envs on `device`. An observation is a tensor, or nested dicts of tensors.

    With `AutoresetMode.DISABLED`, the caller resets finished envs through `reset_envs`. `default_action_bounds`
    apply if the user gives none. `max_episode_steps` is the time limit that the simulator itself enforces, and
    `imposed_time_limit` one that the caller must enforce.
    """

    num_envs: int
    device: torch.device
    single_observation_space: spaces.Space
    single_action_space: spaces.Space
    autoreset_mode = AutoresetMode.SAME_STEP
    default_action_bounds: tuple[Any, ...] = ()
    max_episode_steps: int | None = None
    imposed_time_limit: int | None = None

    @abstractmethod
    def reset(self, seed: int) -> Any:
        """Start new episodes in all envs, and return their observations."""

    @abstractmethod
    def step(self, action: Tensor) -> SimulatorStep: ...

    def reset_envs(self, mask: Tensor) -> Any:
        """Reset the envs where `mask` is True. Returns observations for all envs, or None if `mask` is all False."""
        raise NotImplementedError

    def get_default_action_bounds(self) -> tuple[Any, ...]:
        """A space that has usable bounds of its own keeps them."""
        space = self.single_action_space
        is_bounded = isinstance(space, spaces.Box) and np.abs([space.low, space.high]).max() < _MAX_USABLE_ACTION
        return () if is_bounded else self.default_action_bounds

    def close(self) -> None:  # noqa: B027 (optional)
        """Release the simulator's resources."""

    def _read_observation_layout(self, observation: Any) -> None:
        """Take the space and the device from a real observation, since simulators declare spaces inconsistently."""
        if isinstance(observation, Mapping):
            subspaces = {}
            for key, value in observation.items():
                self._read_observation_layout(value)
                subspaces[key] = self.single_observation_space
            self.single_observation_space = spaces.Dict(subspaces)
        elif isinstance(observation, Tensor) and observation.shape[:1] == (self.num_envs,):
            self.device, shape = observation.device, observation.shape[1:]
            is_byte = observation.dtype == torch.uint8
            self.single_observation_space = spaces.Box(0, 255, shape, np.uint8) if is_byte else create_box(shape)
        else:
            raise EnvContractError(
                f"With num_envs={self.num_envs}, each observation must be a tensor with that first dimension; "
                f"got {describe_value(observation)}."
            )


def create_box(shape: tuple[int, ...]) -> spaces.Box:
    """Return an unbounded float32 space."""
    return spaces.Box(-np.inf, np.inf, tuple(shape))


def describe_value(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def reduce_warp_logging() -> None:
    """By default, Warp prints a line for each of the hundreds of kernels that it loads."""
    import warp

    if hasattr(warp, "LOG_WARNING") and warp.config.log_level == warp.LOG_INFO:
        warp.config.log_level = warp.LOG_WARNING


def is_defined_in(instance: object, package_prefix: str) -> bool:
    """Whether the class of `instance`, or a base class, comes from that package. This imports nothing."""
    return any(cls.__module__.startswith(package_prefix) for cls in type(instance).__mro__)
