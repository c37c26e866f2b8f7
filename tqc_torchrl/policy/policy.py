"""A trained policy that maps an env's observations to its actions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import ExplorationType, exploration_type, set_exploration_type

from tqc_torchrl.envs.actions import ActionLayout, to_env_action
from tqc_torchrl.envs.frame_stack import FrameStack
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.actor import Actor, call_policy
from tqc_torchrl.modules.recurrent import create_recurrent_state
from tqc_torchrl.policy.numpy_cache import NumpyPolicyCache
from tqc_torchrl.rollouts import PAST_ACTIONS, RECURRENT_STATE
from tqc_torchrl.specs import Field


class Policy(TensorDictModuleBase):
    """Use `act` in a Gymnasium loop. As a TensorDict module, it samples only under `ExplorationType.RANDOM`.

    `fields` describe `in_keys`, after frame stacking. `metadata` describes the run that saved it.
    """

    def __init__(
        self,
        actor: TensorDictModuleBase,
        fields: Sequence[Field],
        action_layout: ActionLayout,
        frame_stack: int = 1,
        metadata: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        fields_by_key = {field.key: field for field in fields}
        self.in_keys, self.out_keys = [key for key in actor.in_keys if key != RECURRENT_STATE], ["action"]
        if unknown := [key for key in self.in_keys if key not in fields_by_key]:
            raise InputError(f"The actor reads {unknown}, but the env's observation has {list(fields_by_key)}.")
        self.actor, self.fields = actor, [fields_by_key[key] for key in self.in_keys]
        self.action_layout, self.frame_stack, self.metadata = action_layout, frame_stack, metadata or {}
        self._state = create_recurrent_state(actor)
        self.stack_actions = PAST_ACTIONS in self.in_keys
        if self.stack_actions and not isinstance(actor, Actor):
            raise InputError("stack_actions requires an actor from make_actor.")
        self._stack = FrameStack(self.fields, frame_stack, actor.box if self.stack_actions else None)
        self._last_step: tuple[list[np.ndarray], np.ndarray] | None = None  # The stacks, and the action for them.
        self._numpy_cache = NumpyPolicyCache()

    def act(self, observation: Any, *, deterministic: bool = True) -> Any:
        """Return the action for `env.step`, for one observation or a batch.

        A policy trained with `frame_stack` or `recurrent` has a state: call `reset` at the start of each episode.
        """
        arrays = [self._read_field(field, observation) for field in self._stack.frame_fields]
        if self.frame_stack == 1 and not self.stack_actions:
            return to_env_action(self.action_layout, self.act_on_fields(arrays, deterministic=deterministic))
        stacks = self._stack_frames(arrays)
        action = self.act_on_fields(stacks, deterministic=deterministic)
        self._last_step = stacks, action.copy()
        return to_env_action(self.action_layout, action)

    def reset(self) -> None:
        """Clear the frame stack and the recurrent state."""
        self._last_step = None
        if self._state is not None:
            self._state.reset()

    def act_on_fields(self, arrays: Sequence[np.ndarray], *, deterministic: bool = True) -> np.ndarray:
        """Return actions without their nesting, from one array per entry of `fields`."""
        if self._state is None:
            return self._act_on_inputs(arrays, deterministic)
        return self._state.act_on_arrays(arrays, lambda inputs: self._act_on_inputs(inputs, deterministic))

    def _act_on_inputs(self, arrays: Sequence[np.ndarray], deterministic: bool) -> np.ndarray:
        actor = self.actor
        if numpy_policy := self._numpy_cache.get_policy(actor):
            if deterministic:
                return numpy_policy(arrays)
            noise = torch.randn(*self._get_batch_shape(arrays), actor.noise_size, dtype=torch.float32)
            return numpy_policy(arrays, noise.numpy())
        with torch.inference_mode():
            device = next(actor.parameters()).device
            tensors = [torch.from_numpy(array).to(device) for array in arrays]
            return self.compute_actions(tensors, deterministic).cpu().numpy()

    def compute_actions(self, tensors: Sequence[Tensor], deterministic: bool = True) -> Tensor:
        mode = ExplorationType.DETERMINISTIC if deterministic else ExplorationType.RANDOM
        with set_exploration_type(mode, thread_local=True):
            return call_policy(self.actor, tensors, self._get_batch_shape(tensors))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        # An env that did not come from `make_env` has a reserved name without our prefix, at the field's path.
        keys = [field.key if field.key in tensordict or not field.path else field.path for field in self.fields]
        tensors = [
            tensordict[key].to(getattr(torch, field.dtype)) for key, field in zip(keys, self.fields, strict=True)
        ]
        act = partial(self.compute_actions, deterministic=exploration_type() is not ExplorationType.RANDOM)
        if self._state is None:
            return tensordict.set("action", act(tensors))
        if not self._state.reset_new_episodes(tensordict):
            raise InputError("A recurrent policy needs 'is_init': add InitTracker() to the env, or use policy.act.")
        return tensordict.set("action", self._state.act(tensors, act))

    def _get_batch_shape(self, arrays: Sequence[np.ndarray | Tensor]) -> tuple[int, ...]:
        return arrays[0].shape[: arrays[0].ndim - len(self.fields[0].shape)]

    def _read_field(self, field: Field, observation: Any) -> np.ndarray:
        try:
            array = np.asarray(field.read(observation)).astype(field.dtype, order="C")
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise InputError(
                f"Cannot read {field.name!r} from this {type(observation).__name__}. Pass the observation alone, "
                "without the info that env.reset also returns."
            ) from error
        shape = field.shape[1:] if self.frame_stack > 1 else field.shape
        if array.shape[array.ndim - len(shape) :] != shape:
            raise InputError(f"{field.name!r} must have shape {shape}, or be a batch of those; got {array.shape}.")
        if field.dtype == "float32" and not np.isfinite(array).all():
            raise InputError(f"{field.name!r} contains a NaN or an infinity.")
        return array

    def _stack_frames(self, arrays: list[np.ndarray]) -> list[np.ndarray]:
        if self._last_step is None:
            return self._stack.start(arrays)
        try:
            return self._stack.push(self._last_step[0], arrays, self._last_step[1])
        except ValueError as error:
            raise InputError("The observation's batch shape has changed. Call reset() first.") from error
