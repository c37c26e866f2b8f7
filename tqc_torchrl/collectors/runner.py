"""The inner loop of collection: steps an `EnvGroup` with a policy, on NumPy arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NestedKey

from tqc_torchrl.collectors.exploration import ExplorationPolicy
from tqc_torchrl.envs.vector import EnvGroup, Step
from tqc_torchrl.modules.actor import Actor
from tqc_torchrl.rollouts import DONE, INFO_VALUES, IS_INIT, MASK, REWARD, TERMINATED, TRUNCATED

# One ``[env, time, ...]`` array per rollout key. `MASK` is always present.
RolloutArrays: TypeAlias = dict[NestedKey, np.ndarray]


class RolloutRunner:
    """Runs in the learner's process for `DirectCollector`, and in each worker for `WorkerCollector`."""

    def __init__(self, envs: EnvGroup, policy: ExplorationPolicy, seed: int) -> None:
        self.envs, self.policy = envs, policy
        self._input_indices = policy.get_input_indices(envs.fields)
        self._noise_scales = policy.get_noise_scales(envs.env_count)
        self._starts_episode, self._is_collecting = np.ones(envs.env_count, bool), False
        self.reset_seed: int | None = seed  # If not None, the next rollout starts with a reset.

    def collect_rollout(self, step_count: int) -> RolloutArrays:
        """Step each env `step_count` times. A rollout without any valid transition is collected again."""
        envs, state, self._is_collecting = self.envs, self.policy.recurrent_state, True
        if self.reset_seed is not None:
            envs.reset(self.reset_seed)
            self.reset_seed, self._starts_episode = None, np.ones(envs.env_count, bool)
            if state is not None:
                state.reset()
        valid_count = 0
        while not valid_count:
            observations, actions, steps = [], [], []
            with torch.no_grad():
                get_action = self._create_action_function(step_count)
                for time_index in range(step_count):
                    observations.append(observation := envs.observation)
                    inputs = [observation[index] for index in self._input_indices]
                    if state is None:
                        action = get_action(inputs, time_index)
                    else:
                        action = state.act_on_arrays(inputs, partial(get_action, time_index=time_index))
                    actions.append(action)
                    steps.append(step := envs.step(action))
                    if state is not None and (has_ended := step.terminated | step.truncated | ~step.is_valid).any():
                        state.reset(torch.from_numpy(has_ended))
            arrays = self._stack_steps(observations, actions, steps)
            valid_count = int(np.count_nonzero(arrays[MASK]))
            envs.discard_monitor.check_rate(valid_count)
        self._is_collecting = False
        return arrays

    def save_episodes(self) -> list[dict[str, Any]] | None:
        """Return None unless the envs are exactly at the end of the last returned rollout, and can be restored."""
        episodes = None if self._is_collecting or self.reset_seed is not None else self.envs.save_episodes()
        if episodes is None or (state := self.policy.recurrent_state) is None:
            return episodes
        rows = state.get_value([len(episodes)]).tolist()
        return [episode | {"recurrent_state": row} for episode, row in zip(episodes, rows, strict=True)]

    def restore_episodes(self, episodes: list[dict[str, Any]]) -> None:
        if self.envs.restore_episodes(episodes):
            self.reset_seed, self._starts_episode = None, np.array([not episode["actions"] for episode in episodes])
            if (state := self.policy.recurrent_state) is not None:
                state.value = torch.tensor([episode["recurrent_state"] for episode in episodes])

    def _create_action_function(self, step_count: int) -> Callable[..., np.ndarray]:
        """Return a function of the actor's inputs and `time_index`. The noise is drawn once per rollout."""
        policy, device = self.policy, self.policy.warming_up.device
        is_warming_up = bool(policy.warming_up.numpy(force=True))
        noise = policy.noise.sample(step_count, self.envs.env_count, is_warming_up)
        if is_warming_up:
            actions = policy.get_uniform_action(torch.from_numpy(noise).to(device)).numpy(force=True)
            return lambda _, time_index: actions[time_index]
        noise = noise * self._noise_scales
        if isinstance(policy.actor, Actor) and device.type == "cpu":
            act = policy.actor.create_numpy_policy()
            return lambda inputs, time_index: act(inputs, noise[time_index])
        noise_tensor, shape = torch.from_numpy(noise).to(device), (self.envs.env_count, *policy.box.shape)

        def sample_with_torch(inputs: list[np.ndarray], time_index: int) -> np.ndarray:
            tensors = [torch.from_numpy(array).to(device) for array in inputs]
            return policy.sample_action(tensors, noise_tensor[time_index]).float().numpy(force=True).reshape(shape)

        return sample_with_torch

    def _stack_steps(
        self, observations: list[list[np.ndarray]], actions: list[np.ndarray], steps: list[Step]
    ) -> RolloutArrays:
        reward, terminated, truncated, is_valid = (
            _stack_over_time([getattr(step, name) for step in steps])
            for name in ("reward", "terminated", "truncated", "is_valid")
        )
        done = terminated | truncated
        starts_episode = np.concatenate([self._starts_episode[:, None], done | ~is_valid], axis=1)
        self._starts_episode = starts_episode[:, -1]
        arrays: RolloutArrays = {
            "action": _stack_over_time(actions),
            IS_INIT: (starts_episode[:, :-1] & is_valid)[..., None],
            REWARD: np.where(is_valid, reward, 0).astype(np.float32)[..., None],
            TERMINATED: terminated[..., None],
            TRUNCATED: truncated[..., None],
            DONE: done[..., None],
            MASK: is_valid,
        }
        if info_values := [step.info_values for step in steps if step.info_values is not None]:
            arrays[INFO_VALUES] = _stack_over_time(info_values)
        for index, field in enumerate(self.envs.fields):
            arrays[field.key] = _stack_over_time([observation[index] for observation in observations])
            arrays["next", field.key] = _stack_over_time([step.next_observation[index] for step in steps])
        return arrays


def _stack_over_time(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Compute ``np.stack(arrays, axis=1)``, which takes several times longer for small arrays."""
    first = arrays[0]
    if first.ndim == 1:
        return np.array(arrays).T.copy()
    return np.concatenate(arrays, axis=1).reshape(len(first), len(arrays), *first.shape[1:])
