"""Recurrent networks: one GRU summarizes the episode's earlier observations and actions.

Its state is one more observation field of the actor and the critics, which are otherwise feedforward. The state at
step t + 1 is ``GRU(state, observation, action)`` of step t, and zero at the start of an episode.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.nn.functional import linear

from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.encoder import ObservationEncoder
from tqc_torchrl.modules.gru_scan import run_gru
from tqc_torchrl.rollouts import IS_INIT, RECURRENT_STATE, TRAJECTORY_ID
from tqc_torchrl.specs import Field

# The initial update gate biases. They give the units time constants from about 1 to 30 steps.
_UPDATE_BIAS_RANGE = (-2.0, 3.5)


class GRUMemory(nn.Module):
    """The field encoder of the state. It holds the GRU's weights, so sharing it makes the critic loss train them."""

    def __init__(self, input_size: int, state_size: int) -> None:
        super().__init__()
        self.feature_size = state_size
        self.input_layer = nn.Linear(input_size, 3 * state_size)
        blocks = [nn.init.orthogonal_(torch.empty(state_size, state_size)) for _ in range(3)]
        self.state_weight = nn.Parameter(torch.cat(blocks))
        self.candidate_bias = nn.Parameter(torch.zeros(state_size))
        self.input_layer.bias.data[state_size : 2 * state_size] = torch.linspace(*_UPDATE_BIAS_RANGE, state_size)

    def forward(self, state: Tensor) -> Tensor:
        # A loss freezes a network by detaching its weights. `state` is a function of them, so it is detached too.
        return state if self.state_weight.requires_grad else state.detach()

    def compute_next_state(self, inputs: Tensor, state: Tensor) -> Tensor:
        input_gates = linear(inputs, self.input_layer.weight, self.input_layer.bias)
        state_gates, split = linear(state, self.state_weight), 2 * self.feature_size
        gates = (input_gates[..., :split] + state_gates[..., :split]).sigmoid()
        reset, update = gates[..., : self.feature_size], gates[..., self.feature_size :]
        candidate = (input_gates[..., split:] + reset * (state_gates[..., split:] + self.candidate_bias)).tanh()
        return candidate + update * (state - candidate)

    def compute_states(self, inputs: Tensor, is_init: Tensor, initial_state: Tensor) -> Tensor:
        """Return the state after each step of ``[time, batch, ...]`` `inputs`. It is zeroed before `is_init` steps."""
        weight = self.state_weight
        input_gates, keep = self.input_layer(inputs).to(weight.dtype), (~is_init).to(weight.dtype).unsqueeze(-1)
        return run_gru(input_gates, weight, self.candidate_bias, keep, initial_state)


class RecurrentState:
    """The state of a recurrent `actor` in a batch of episodes. `value` is None until the first step."""

    def __init__(self, actor: Any) -> None:
        self._actor, self._fields = actor, actor.encoder.fields
        self.value: Tensor | None = None
        self._trajectory_ids: Tensor | None = None

    def get_value(self, batch_shape: Sequence[int]) -> Tensor:
        if self.value is None:
            weight = self._actor.encoder.field_encoders[-1].state_weight
            self.value = weight.new_zeros(*batch_shape, weight.shape[1])
        if self.value.shape[:-1] != tuple(batch_shape):
            raise InputError(
                f"The recurrent state has the batch shape {tuple(self.value.shape[:-1])}, but the observation has "
                f"{tuple(batch_shape)}. Call reset() before changing the number of envs."
            )
        return self.value

    def act(self, observations: Sequence[Tensor], get_action: Callable[[list[Tensor]], Tensor]) -> Tensor:
        """Return the result of `get_action` for the `observations` and the state, and advance the state."""
        first_shape = observations[0].shape
        inputs = [*observations, self.get_value(first_shape[: len(first_shape) - len(self._fields[0].shape)])]
        action = get_action(inputs)
        with torch.no_grad():
            state = compute_next_state(self._actor, inputs, action)
        # A step with a non-finite value is discarded, and the next one starts a new episode.
        self.value = state.where(state.sum(-1, keepdim=True).isfinite(), 0)
        return action

    def act_on_arrays(
        self, observations: Sequence[np.ndarray], get_action: Callable[[list[np.ndarray]], np.ndarray]
    ) -> np.ndarray:
        """`act` for NumPy arrays."""
        device = self._actor.box.low.device

        def get_action_tensor(inputs: list[Tensor]) -> Tensor:
            return torch.as_tensor(get_action([*observations, inputs[-1].numpy(force=True)]), device=device)

        tensors = [torch.tensor(array, device=device) for array in observations]
        return self.act(tensors, get_action_tensor).numpy(force=True)

    def reset(self, mask: Tensor | None = None) -> None:
        """Zero the state where the ``[*batch]`` `mask` is true, or everywhere."""
        if mask is None or self.value is None:
            self.value = None
        else:
            self.value = self.value.where(~mask.to(self.value.device).unsqueeze(-1), 0)

    def reset_new_episodes(self, tensordict: TensorDictBase) -> bool:
        """Zero the state of the envs that start an episode. Returns False if `tensordict` does not identify them."""
        if self.value is not None and self.value.shape[:-1] != tensordict.shape:
            self.reset()
        previous_ids, ids = self._trajectory_ids, tensordict.get(TRAJECTORY_ID, None)
        self._trajectory_ids = None if ids is None else ids.clone()
        if (is_init := tensordict.get(IS_INIT, None)) is not None:
            self.reset(is_init.reshape(tensordict.shape))
        else:
            self.reset(None if ids is None or previous_ids is None or self.value is None else ids != previous_ids)
        return is_init is not None or ids is not None


def add_memory(encoders: Sequence[ObservationEncoder], action_size: int, state_size: int) -> None:
    """Append the state of one new GRU to the fields of `encoders`. The GRU reads the fields of the first."""
    memory = GRUMemory(encoders[0].feature_size + action_size, state_size)
    for encoder in encoders:
        encoder.fields = [*encoder.fields, Field(RECURRENT_STATE, ("recurrent_state",), (state_size,))]
        encoder.field_encoders.append(memory)


def get_memory(actor: Any) -> GRUMemory | None:
    """Return the GRU of `actor`, or None if `add_memory` has not given it one."""
    encoder = getattr(actor, "encoder", None)
    module = encoder.field_encoders[-1] if isinstance(encoder, ObservationEncoder) else None
    return module if isinstance(module, GRUMemory) else None


def create_recurrent_state(actor: Any) -> RecurrentState | None:
    return None if get_memory(actor) is None else RecurrentState(actor)


def encode_steps(actor: Any, observations: Sequence[Tensor], action: Tensor) -> Tensor:
    """Return the GRU's input, from the action and one tensor per entry of `actor.in_keys` but the state."""
    features = [module.forward(value) for module, value in zip(actor.encoder.field_encoders, observations)]  # noqa: B905
    return torch.cat([*features, actor.box.to_unit(action)], -1)


def compute_next_state(actor: Any, inputs: Sequence[Tensor], action: Tensor) -> Tensor:
    """Return the state that follows the actor's `inputs`, which end with the current state, and `action`."""
    *observations, state = inputs
    return actor.encoder.field_encoders[-1].compute_next_state(encode_steps(actor, observations, action), state)
