"""A collector whose rollouts never leave the simulator's device."""

import logging
import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.collectors import BaseCollector

from tqc_torchrl.collectors.exploration import ExplorationPolicy
from tqc_torchrl.envs.simulators.group import DeviceStep, SimulatorGroup, find_non_finite_rows, select_rows
from tqc_torchrl.errors import TrainingError
from tqc_torchrl.modules.parameters import get_named_tensors
from tqc_torchrl.private_api import foreach_copy_
from tqc_torchrl.rollouts import (
    DONE,
    ENV_INDEX,
    EPISODE_MASK,
    INFO_VALUES,
    IS_INIT,
    MASK,
    REWARD,
    TERMINATED,
    TRUNCATED,
)

_FAULT_CAUSES = ("observation", "action", "reward")
_logger = logging.getLogger(__name__)


class DeviceCollector(BaseCollector):
    """Steps `envs` with `policy` on their device, and is its own `RolloutSource`. It makes no host read.

    Every step counts as a frame. A step is masked if it only resets its env, has a non-finite value, or is a
    timeout whose final observation the simulator withheld. A withheld observation is stored as NaN.
    """

    init_random_frames, is_device_resident = 0, True

    def __init__(
        self, envs: SimulatorGroup, policy: ExplorationPolicy, *, frames_per_batch: int, total_frames: int, seed: int
    ) -> None:
        super().__init__()
        device, self.env_count = envs.device, envs.env_count
        self.envs, self.policy, self.total_frames = envs, policy.to(device), total_frames
        self.frames_per_batch = self.requested_frames_per_batch = frames_per_batch
        self._actor_tensors, self._is_warming_up, self._frames = get_named_tensors(policy.actor), False, 0
        self._input_indices, self._generator = policy.get_input_indices(envs.fields), torch.Generator(device)
        self._noise_scales = torch.from_numpy(policy.get_noise_scales(self.env_count)).to(device)
        self._env_indices = torch.arange(self.env_count, device=device).unsqueeze(1)
        # Since `discarded_count` was last read: the steps with each cause, all discarded, repeated and valid steps.
        self._counters = torch.zeros(len(_FAULT_CAUSES) + 3, dtype=torch.int64, device=device)
        self._unchecked_valid_count = self._counted_frames = self._checked_frames = 0
        self._clear_episode_state()
        self.set_seed(seed)

    @property
    def collector(self) -> BaseCollector:
        return self

    @property
    def discarded_count(self) -> int:
        """Wait for the device. The next rollout then raises `TrainingError` if discards are persistent."""
        *cause_counts, count, repeat_count, valid_count = self._counters.tolist()
        self._counters.zero_()
        if count:
            self.envs.discard_monitor.record(count, repeat_count, _FAULT_CAUSES[cause_counts.index(max(cause_counts))])
        self._unchecked_valid_count += valid_count
        self._counted_frames = self._frames
        return self.envs.discard_monitor.count

    def iterator(self) -> Iterator[TensorDictBase]:
        while self._frames < self.total_frames:
            self._check_counters()
            step_count = math.ceil(min(self.frames_per_batch, self.total_frames - self._frames) / self.env_count)
            rollout = self._collect_rollout(step_count)
            self._frames += rollout.numel()
            yield rollout

    @torch.no_grad()
    def set_weights(self, weights: Mapping[str, Tensor], warming_up: bool) -> None:
        foreach_copy_(list(self._actor_tensors.values()), [weights[name] for name in self._actor_tensors])
        self._is_warming_up = warming_up

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """The next rollout starts new episodes."""
        self._reset_seed: int | None = seed
        self._generator.manual_seed(seed + 2**32)  # A simulator may seed a generator of its own with `seed`.
        return seed + 1

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: every rollout reads the current weights of `policy`."""

    def state_dict(self) -> dict[str, Any]:
        """Empty, because a simulator cannot be restored. A resumed run has a seed of its own."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        _logger.warning("The simulator cannot be restored in mid-episode, so the run continues with fresh episodes.")

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        if close_env:
            self.envs.close()

    def close(self) -> None:
        self.shutdown()

    def _check_counters(self) -> None:
        frame_count, valid_count = self._counted_frames - self._checked_frames, self._unchecked_valid_count
        if frame_count >= 10 * self.env_count:
            self._checked_frames, self._unchecked_valid_count = self._counted_frames, 0
            self.envs.discard_monitor.check_rate(valid_count)
            if not valid_count and not self.envs.discard_monitor.count:
                raise TrainingError(
                    f"None of the last {frame_count:,} steps was a transition: the envs time out at every step. "
                    "If they do not reset themselves, set metadata['autoreset_mode'] to AutoresetMode.DISABLED."
                )

    def _clear_episode_state(self) -> None:
        self._previous_noise: Tensor | None = None
        self._is_continuing = self._was_discarded = torch.zeros_like(self._env_indices, dtype=torch.bool)
        if self.policy.recurrent_state is not None:
            self.policy.recurrent_state.reset()

    @torch.no_grad()
    def _collect_rollout(self, step_count: int) -> TensorDictBase:
        envs, policy, state = self.envs, self.policy, self.policy.recurrent_state
        if self._reset_seed is not None:
            envs.reset_on_device(self._reset_seed)
            self._reset_seed = None
            self._clear_episode_state()
        observations, actions, steps = [], [], []
        center = policy.box.center.view(policy.box.shape)
        for noise in self._sample_noise(step_count):
            observations.append(envs.device_observation)
            inputs, act = [observations[-1][i] for i in self._input_indices], partial(self._get_action, noise)
            actions.append(act(inputs) if state is None else state.act(inputs, act))
            # Non-finite weights or observations must not reach the simulator as actions.
            steps.append(step := envs.step_on_device(actions[-1].where(actions[-1].isfinite(), center)))
            if state is not None:
                is_discarded = find_non_finite_rows([step.reward, *observations[-1], *step.next_observation])
                state.reset(step.terminated | step.truncated | step.is_reset_step | is_discarded)
        return self._create_rollout(observations, torch.stack(actions, 1), steps)

    def _get_action(self, noise: Tensor, inputs: list[Tensor]) -> Tensor:
        policy = self.policy
        return policy.get_uniform_action(noise) if self._is_warming_up else policy.sample_action(inputs, noise)

    def _sample_noise(self, step_count: int) -> Tensor:
        shape = (step_count, self.env_count, self.policy.box.size)
        correlation = self.policy.noise.get_correlation(self._is_warming_up)
        noise = torch.randn(shape, generator=self._generator, device=self.envs.device)
        for step_noise in noise if correlation else ():
            if self._previous_noise is not None:
                step_noise.mul_(math.sqrt(1 - correlation**2)).add_(self._previous_noise, alpha=correlation)
            self._previous_noise = step_noise
        return noise if self._is_warming_up else noise * self._noise_scales

    def _create_rollout(self, observations: list[list[Tensor]], action: Tensor, steps: list[DeviceStep]) -> TensorDict:
        """Stack and validate all steps at once, so that the number of kernels does not grow with their count."""
        next_observations, *columns, _, info_values = zip(*steps, strict=True)
        reward, terminated, truncated, lacks_final, is_reset_step = (torch.stack(column, 1) for column in columns)
        observation, next_observation = (
            [torch.stack(column, 1) for column in zip(*rows, strict=True)] for rows in (observations, next_observations)
        )
        has_bad_next = find_non_finite_rows(next_observation, 2) & ~(terminated | lacks_final)
        has_bad, *others = (find_non_finite_rows(tensors, 2) for tensors in (observation, [action], [reward]))
        faults = torch.stack([has_bad | has_bad_next, *others]) & ~is_reset_step
        is_discarded, done = faults.any(0), terminated | truncated
        is_step = ~(is_discarded | is_reset_step)
        is_valid = is_step & ~(lacks_final & truncated)

        # Each of these is shifted by one step, with the last column carried over to the next rollout.
        is_continuing = torch.cat([self._is_continuing, is_valid & ~done], 1)
        was_discarded = torch.cat([self._was_discarded, is_discarded & ~done], 1)
        self._is_continuing, self._was_discarded = is_continuing[:, -1:], was_discarded[:, -1:]
        is_repeat = is_discarded & was_discarded[:, :-1]
        self._counters += torch.cat([faults, torch.stack([is_discarded, is_repeat, is_valid])]).sum((1, 2))

        missing = [torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0) for tensor in observation]
        keys, flags = [field.key for field in self.envs.fields], (terminated, truncated, done, ~is_continuing[:, :-1])
        entries: dict[Any, Tensor] = {"action": action, MASK: is_valid, EPISODE_MASK: is_step}
        if info_values[0] is not None:
            entries[INFO_VALUES] = torch.stack(info_values, 1)
        entries |= zip(keys, observation, strict=True)
        entries |= zip(
            [("next", key) for key in keys], select_rows(lacks_final, missing, next_observation), strict=True
        )
        for key, column in zip((REWARD, TERMINATED, TRUNCATED, DONE, IS_INIT), (reward, *flags), strict=True):
            entries[key] = column.unsqueeze(-1)
        return TensorDict(entries | {ENV_INDEX: self._env_indices.expand(reward.shape)}, batch_size=reward.shape)
