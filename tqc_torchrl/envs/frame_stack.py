"""Stacks the latest observations and actions, for any `EnvGroup` and for a saved policy."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tqc_torchrl.envs.simulators.group import DeviceStep, SimulatorGroup, find_non_finite_rows
from tqc_torchrl.envs.vector import EnvGroup, Step
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.modules.normalization import Array
from tqc_torchrl.rollouts import PAST_ACTIONS
from tqc_torchrl.specs import Field


def stack_fields(fields: Sequence[Field], frame_count: int, action_size: int | None) -> list[Field]:
    """Return `fields` with a leading axis of `frame_count` > 1, and the past actions if `action_size` is given."""
    stacked_fields = list(fields)
    for index, field in enumerate(fields if frame_count > 1 else ()):
        counts, starts = field.counts * frame_count, field.starts * frame_count
        stacked_fields[index] = replace(field, shape=(frame_count, *field.shape), counts=counts, starts=starts)
    if action_size is None:
        return stacked_fields
    if any(field.name == "past_actions" for field in fields):
        raise InputError("stack_actions adds the observation 'past_actions', but the env has one of that name.")
    return [*stacked_fields, Field(PAST_ACTIONS, ("past_actions",), (frame_count, action_size))]


class FrameStack:
    """Pure functions of stacks: lists with one NumPy array or tensor per entry of `fields`, from `stack_fields`.

    Frames are ordered from the oldest to the newest, and an episode's first frame pads the stack, as in Gymnasium's
    `FrameStackObservation`. Past action i led to frame i. It is scaled from `box` to [-1, 1], and padded with 0.
    """

    def __init__(self, fields: Sequence[Field], frame_count: int, box: ActionBox | None) -> None:
        self.fields, self.frame_count = list(fields), frame_count
        self.frame_fields = [field for field in fields if field.key != PAST_ACTIONS]
        self.box = box if len(self.frame_fields) < len(fields) else None

    def start(self, frames: Sequence[Array]) -> list[Array]:
        """Return the stacks at the start of an episode, from one array per entry of `frame_fields`."""
        xp, stacks, count = _get_library(frames[0]), list(frames), self.frame_count
        if count > 1:
            stacks = [xp.stack([frame] * count, -len(f.shape)) for f, frame in zip(self.fields, frames, strict=False)]
        if self.box is not None:
            shape = (*stacks[0].shape[: stacks[0].ndim - len(self.fields[0].shape)], count, self.box.size)
            stacks.append(xp.zeros(shape, dtype=xp.float32, device=stacks[0].device))
        return stacks

    def push(self, stacks: Sequence[Array], frames: Sequence[Array], action: Array) -> list[Array]:
        """Return the stacks after `action`, in the env's units, has led to `frames`."""
        xp, entries = _get_library(frames[0]), list(frames)
        if self.box is not None:
            unit_action = self.box.to_unit(action if xp is torch else torch.tensor(action, device=self.box.low.device))
            entries.append(unit_action if xp is torch else unit_action.numpy(force=True))
        for index, (field, stack) in enumerate(zip(self.fields, stacks, strict=True)):
            if self.frame_count > 1 or field.key == PAST_ACTIONS:
                frame_axes = (slice(None),) * (len(field.shape) - 1)
                parts = stack[..., 1:, *frame_axes], entries[index][..., None, *frame_axes]
                entries[index] = xp.concatenate(parts, -len(field.shape))
        return entries

    def restart(self, mask: Array, stacks: Sequence[Array], frames: Sequence[Array]) -> list[Array]:
        """Return `stacks`, restarted from `frames` in the envs where `mask` is true."""
        pairs = zip(self.start(frames), stacks, strict=True)
        return [_get_library(old).where(mask.reshape(-1, *[1] * (old.ndim - 1)), new, old) for new, old in pairs]


class StackedGroup(EnvGroup):
    """Observes the stacks of `envs`. It takes over the handling of non-finite values from that group."""

    def __init__(self, envs: EnvGroup, stack: FrameStack, box: ActionBox) -> None:
        super().__init__(stack.fields, box, envs.env_count, owns_envs=True)
        self._envs, self._stack = envs, stack

    def save_episodes(self) -> list[dict[str, Any]] | None:
        if (episodes := self._envs.save_episodes()) is None:
            return None
        rows = zip(episodes, zip(*map(torch.tensor, self.observation), strict=True), strict=True)
        return [episode | {"stacks": list(stacks)} for episode, stacks in rows]

    def restore_episodes(self, episodes: list[dict[str, Any]]) -> bool:
        if not self._envs.restore_episodes(episodes):
            return False
        columns = zip(*(episode["stacks"] for episode in episodes), strict=True)
        self.observation = [torch.stack(column).numpy(force=True) for column in columns]
        self._has_finite_observation = self._is_finite(self.observation)
        return True

    def _reset_all(self, seed: int) -> None:
        self._envs._reset_all(seed)
        self.observation = self._stack.start(self._envs.observation)

    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        step = self._envs._step_all(actions, is_blocked)
        self.observation = step.next_observation = self._stack.push(self.observation, step.next_observation, actions)
        if (has_ended := step.terminated | step.truncated | ~step.is_valid).any():
            self.observation = self._stack.restart(has_ended, self.observation, self._envs.observation)
        return step

    def _reset_selected(self, mask: np.ndarray) -> bool:
        is_reset = self._envs._reset_selected(mask)
        self.observation = self._stack.restart(mask, self.observation, self._envs.observation)
        return is_reset

    def _close_envs(self) -> None:
        self._envs.close()


class StackedSimulatorGroup(SimulatorGroup):
    """Observes the stacks of `envs`, on their device and without a host read."""

    def __init__(self, envs: SimulatorGroup, stack: FrameStack, box: ActionBox) -> None:
        super().__init__(envs.simulator, stack.fields, box, owns_envs=True)
        self._envs, self._stack = envs, FrameStack(stack.fields, stack.frame_count, copy.deepcopy(box).to(envs.device))

    def reset_on_device(self, seed: int) -> None:
        self._envs.reset_on_device(seed)
        self.device_observation = self._stack.start(self._envs.device_observation)

    def step_on_device(self, action: Tensor) -> DeviceStep:
        step = self._envs.step_on_device(action.clone())
        stacks = self._stack.push(self.device_observation, step.next_observation, action)
        is_discarded = find_non_finite_rows([step.reward, *stacks])
        has_ended = step.terminated | step.truncated | step.is_reset_step | is_discarded
        self.device_observation = self._stack.restart(has_ended, stacks, self._envs.device_observation)
        return step._replace(next_observation=stacks)

    def _close_envs(self) -> None:
        self._envs.close()


def _get_library(array: Array) -> Any:
    return torch if isinstance(array, Tensor) else np
