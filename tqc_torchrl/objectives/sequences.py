"""Turns sampled sequences into transitions that hold their recurrent state, which `TQCLoss` reads like any others."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tqc_torchrl.modules.parameters import call_with_params
from tqc_torchrl.modules.recurrent import encode_steps
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.rollouts import (
    BURN_IN,
    FIRST_STEP,
    IS_INIT,
    LAST_STEP,
    NOISE_KEYS,
    RECURRENT_STATE,
    SEQUENCE,
    SEQUENCE_KEYS,
)


def unroll_sequences(loss: TQCLoss, batch: TensorDictBase) -> TensorDictBase:
    """Return the flat transitions of a batch from `SequenceReplay`, with the states of the current GRU.

    The state of each transition carries a gradient into its sequence, but not into the burn-in.
    """
    sequence, params = batch[SEQUENCE], loss.qvalue_network_params.get_tensors()
    states = call_with_params(loss.qvalue_network, params, _compute_states, loss.actor_network, batch)
    first_steps, last_steps = batch[FIRST_STEP], batch[LAST_STEP]
    row_count, keys = first_steps.numel(), loss.tensor_keys

    def select_states(steps: Tensor) -> Tensor:
        return states.gather(1, steps.unsqueeze(-1).expand(-1, -1, states.shape[-1]))

    is_init = sequence[IS_INIT].gather(1, first_steps).unsqueeze(-1)
    columns = dict(batch.exclude(*SEQUENCE_KEYS, "index").items(True, True))
    columns[RECURRENT_STATE] = torch.where(is_init, 0, select_states(first_steps))
    columns["next", RECURRENT_STATE] = select_states(last_steps + 1).detach()
    if (weights := columns.get(keys.priority_weight)) is not None:
        columns[keys.priority_weight] = weights.unsqueeze(1).expand_as(first_steps)
    for key in NOISE_KEYS:
        if key in columns:
            columns[key] = columns[key].reshape(*first_steps.shape, -1)
    return TensorDict({key: column.flatten(0, 1) for key, column in columns.items()}, [row_count])


def _compute_states(actor: Any, batch: TensorDictBase) -> Tensor:
    """Return the ``[batch, 1 + time, H]`` states after the burn-in and after each step of the sequence."""
    memory = actor.encoder.field_encoders[-1]

    def run_memory(steps: TensorDictBase, state: Tensor) -> Tensor:
        observations = [steps[key].transpose(0, 1) for key in actor.in_keys[:-1]]
        inputs = encode_steps(actor, observations, steps["action"].transpose(0, 1))
        return memory.compute_states(inputs, steps[IS_INIT].T, state)

    state = memory.state_weight.new_zeros(len(batch), memory.feature_size)
    if (burn_in := batch.get(BURN_IN, None)) is not None:
        with torch.no_grad():
            state = run_memory(burn_in, state)[-1]
    return torch.cat([state[None], run_memory(batch[SEQUENCE], state)]).transpose(0, 1)
