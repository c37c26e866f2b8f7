"""Gives every `Simulator` one stepping behavior: on its device for training, and on the host for everything else."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from tqc_torchrl.envs.info_values import read_info_tensor
from tqc_torchrl.envs.simulators.base import Simulator, describe_value
from tqc_torchrl.envs.validation import EnvContractError
from tqc_torchrl.envs.vector import EnvGroup, Step
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.specs import Field


class DeviceStep(NamedTuple):
    """One row per env, in tensors that nothing overwrites.

    `next_observation` is meaningless where `lacks_final_observation`, and the whole row where `is_reset_step`.
    """

    next_observation: list[Tensor]
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    lacks_final_observation: Tensor
    is_reset_step: Tensor
    success: Tensor | None
    info_values: Tensor | None


class SimulatorGroup(EnvGroup):
    """`reset_on_device` and `step_on_device` use `device_observation`. `reset` and `step` copy to NumPy arrays."""

    device_observation: list[Tensor]

    def __init__(self, simulator: Simulator, fields: Sequence[Field], box: ActionBox, owns_envs: bool) -> None:
        super().__init__(fields, box, simulator.num_envs, owns_envs)
        self.simulator, self.device = simulator, simulator.device
        self._no_envs = torch.zeros(self.env_count, dtype=torch.bool, device=self.device)

    def reset_on_device(self, seed: int) -> None:
        self.device_observation = self._copy_observation(self.simulator.reset(seed))
        self._was_done, self._elapsed_steps = self._no_envs, self._no_envs.long()

    def step_on_device(self, action: Tensor) -> DeviceStep:
        """Apply `action`, which the simulator may keep or modify, and start a new episode wherever one ends."""
        simulator, mode = self.simulator, self.simulator.autoreset_mode
        result = simulator.step(action)
        self.device_observation = next_observation = self._copy_observation(result.observation)
        reward = self._copy_column(result.reward, "reward", torch.float32)
        terminated = self._copy_column(result.terminated, "terminated", torch.bool)
        truncated = self._copy_column(result.truncated, "truncated", torch.bool)
        success = result.success.clone() if isinstance(result.success, Tensor) else None
        done, lacks_final_observation, is_reset_step = terminated | truncated, self._no_envs, self._no_envs
        info_values = self._read_info_values(result.info, done) if self.info_keys else None
        if mode == AutoresetMode.NEXT_STEP:
            is_reset_step, self._was_done = self._was_done, done
        elif mode == AutoresetMode.SAME_STEP and result.final_observation is None:
            lacks_final_observation = done
        elif mode == AutoresetMode.SAME_STEP:
            final_observation = self._read_observation(result.final_observation, "final observation")
            next_observation = select_rows(done, final_observation, next_observation)
        if simulator.imposed_time_limit:
            done = done | self._enforce_time_limit(done, is_reset_step, simulator.imposed_time_limit)
        if mode == AutoresetMode.DISABLED:
            done = done | find_non_finite_rows(next_observation)
            self._elapsed_steps = self._elapsed_steps * ~done
            # The other rows are kept, because a simulator may draw their observation noise again.
            if (observation := simulator.reset_envs(done)) is not None:
                self.device_observation = select_rows(done, self._read_observation(observation), next_observation)
        flags = terminated, done & ~terminated, lacks_final_observation, is_reset_step
        return DeviceStep(next_observation, reward, *flags, success, info_values)

    def _read_info_values(self, info: Any, done: Tensor) -> Tensor:
        """After a same-step reset, the step's own entries are under ``final_info``."""
        values = read_info_tensor(info, self.info_keys, done.shape, self.device)
        if isinstance(info, Mapping) and (final_info := info.get("final_info", None)) is not None:
            values = values.where(~done[:, None], read_info_tensor(final_info, self.info_keys, done.shape, self.device))
        return values

    def _enforce_time_limit(self, done: Tensor, is_reset_step: Tensor, time_limit: int) -> Tensor:
        """Return the envs to truncate. A simulator that resets its envs itself can only be reset as a whole."""
        self._elapsed_steps = (self._elapsed_steps + 1) * ~(done | is_reset_step)
        is_overdue = self._elapsed_steps >= time_limit
        if self.simulator.autoreset_mode == AutoresetMode.DISABLED or not is_overdue.any():
            return is_overdue
        self.reset_on_device(int(torch.randint(2**31, ())))
        return ~self._no_envs

    def _read_observation(self, observation: Any, label: str = "observation") -> list[Tensor]:
        tensors = []
        for field in self.fields:
            try:
                value = field.read(observation)
            except (KeyError, IndexError, TypeError) as error:
                raise EnvContractError(f"The env's {label} has no entry {field.name!r}.") from error
            if not isinstance(value, Tensor) or value.shape != (self.env_count, *field.shape):
                expected = f"a tensor of shape {(self.env_count, *field.shape)}"
                raise EnvContractError(f"The env's {label} must be {expected}; got {describe_value(value)}.")
            tensors.append(value.detach().to(self.device, getattr(torch, field.dtype)))
        return tensors

    def _copy_observation(self, observation: Any) -> list[Tensor]:
        return [tensor.clone() for tensor in self._read_observation(observation)]

    def _copy_column(self, value: Any, label: str, dtype: torch.dtype) -> Tensor:
        if not isinstance(value, Tensor) or value.shape not in ((self.env_count,), (self.env_count, 1)):
            expected = f"a tensor of shape ({self.env_count},)"
            raise EnvContractError(f"The env's {label} must be {expected}; got {describe_value(value)}.")
        return value.detach().to(self.device, dtype, copy=True).reshape(-1)

    @torch.no_grad()
    def _reset_all(self, seed: int) -> None:
        self.reset_on_device(seed)
        self.observation = _to_arrays(self.device_observation)

    @torch.no_grad()
    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        observation = self.device_observation
        step = self.step_on_device(torch.tensor(actions, dtype=torch.float32, device=self.device))
        self.observation = _to_arrays(self.device_observation)
        # The last known observation stands in for a missing one, in a row that is marked as no transition.
        next_observation = _to_arrays(select_rows(step.lacks_final_observation, observation, step.next_observation))
        is_valid = ~(step.is_reset_step | (step.lacks_final_observation & step.truncated))
        reward, terminated, truncated, mask = _to_arrays([step.reward, step.terminated, step.truncated, is_valid])
        success = self._all_nan
        if step.success is not None and step.success.numel() == self.env_count:
            success = np.where(terminated | truncated, step.success.double().reshape(-1).numpy(force=True), np.nan)
        return Step(next_observation, reward.astype(float), terminated, truncated, mask, success, self._all_false)

    def _reset_selected(self, mask: np.ndarray) -> bool:
        return False

    def _close_envs(self) -> None:
        self.simulator.close()


def select_rows(mask: Tensor, if_true: Sequence[Tensor], if_false: Sequence[Tensor]) -> list[Tensor]:
    """`torch.where` for each pair of tensors, with a `mask` over their leading dimensions."""
    pairs = zip(if_true, if_false, strict=True)
    return [torch.where(mask.view(mask.shape + (1,) * (old.ndim - mask.ndim)), new, old) for new, old in pairs]


def find_non_finite_rows(tensors: Sequence[Tensor], batch_ndim: int = 1) -> Tensor:
    """Return, over the first `batch_ndim` dimensions, where any of `tensors` has a NaN or an infinity."""
    # 0 * x is NaN for exactly those values. This needs fewer kernels and less memory traffic than isfinite.
    sums = [(tensor * 0).reshape(*tensor.shape[:batch_ndim], -1).sum(-1) for tensor in tensors]
    return sum(sums[1:], sums[0]).isnan()


def _to_arrays(tensors: Sequence[Tensor]) -> list[np.ndarray]:
    return [tensor.numpy(force=True) for tensor in tensors]
