"""A GRU over a whole sequence, with state resets, as one operator.

`nn.GRU` cannot reset its state inside a sequence, and the compiler would build two kernels for each step of an
unrolled cell. Only the sequential parts are opaque operators here, so the compiler still fuses the rest.
"""

from typing import Any

import torch
from torch import Tensor


def run_gru(input_gates: Tensor, weight: Tensor, candidate_bias: Tensor, keep: Tensor, initial_state: Tensor) -> Tensor:
    """Return the ``[time, batch, H]`` state after each step. `initial_state` receives no gradient.

    `input_gates` is the input's ``[time, batch, 3 * H]`` contribution to the reset, update and candidate gates, and
    `weight` is ``[3 * H, H]``, both as in `nn.GRU`. The state is multiplied by `keep`, ``[time, batch, 1]``, before
    each step.
    """
    return _scan_forward(input_gates, weight, candidate_bias, keep, initial_state.detach())[0]


@torch.library.custom_op("tqc_torchrl::gru_scan_forward", mutates_args=())
def _scan_forward(
    input_gates: Tensor, weight: Tensor, candidate_bias: Tensor, keep: Tensor, initial_state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the states, the gates (reset, update, and the state's term of the candidate) and the candidates."""
    states, gates, candidates = _allocate_outputs(input_gates, weight)
    sigmoid_gates, state_terms = gates.split(2 * weight.shape[1], -1)
    sigmoid_inputs, candidate_inputs = input_gates.split(2 * weight.shape[1], -1)
    sigmoid_gates.copy_(sigmoid_inputs)
    state_terms.copy_(candidate_bias)
    candidates.copy_(candidate_inputs)
    state, transposed_weight = initial_state, weight.T.contiguous()
    columns = keep, gates, sigmoid_gates, *gates.chunk(3, -1), candidates, states
    for step_keep, step_gates, step_sigmoid_gates, reset, update, state_term, candidate, output in zip(
        *(column.unbind(0) for column in columns), strict=True
    ):
        state = state * step_keep
        step_gates.addmm_(state, transposed_weight)
        step_sigmoid_gates.sigmoid_()
        state = torch.lerp(candidate.addcmul_(reset, state_term).tanh_(), state, update, out=output)
    return states, gates, candidates


@torch.library.custom_op("tqc_torchrl::gru_scan_backward", mutates_args=())
def _scan_backward(output_gradients: Tensor, gate_slopes: Tensor, state_slopes: Tensor, weight: Tensor) -> Tensor:
    """Return the gradient of each state, including what reaches it through later steps."""
    gradients = output_gradients.clone(memory_format=torch.contiguous_format)
    gate_gradient = gate_slopes.new_empty(gate_slopes.shape[1:])
    flat_gate_gradient = gate_gradient.flatten(1)
    columns = gradients[:-1], gradients[1:], gradients[1:, :, None], gate_slopes[1:], state_slopes[1:]
    for previous, current, broadcast_current, gate_slope, state_slope in zip(
        *(reversed(column.unbind(0)) for column in columns), strict=True
    ):
        torch.mul(broadcast_current, gate_slope, out=gate_gradient)
        previous.addcmul_(current, state_slope).addmm_(flat_gate_gradient, weight)
    return gradients


@_scan_forward.register_fake
def _allocate_fake_outputs(input_gates: Tensor, weight: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _allocate_outputs(input_gates, weight)


@_scan_backward.register_fake
def _allocate_fake_gradients(output_gradients: Tensor, *_: Tensor) -> Tensor:
    return output_gradients.new_empty(output_gradients.shape)


def _allocate_outputs(input_gates: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    state_shape = (*input_gates.shape[:-1], weight.shape[1])
    return weight.new_empty(state_shape), weight.new_empty(input_gates.shape), weight.new_empty(state_shape)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    _, weight, _, keep, initial_state = inputs
    ctx.save_for_backward(weight, keep, initial_state, *output)


def _compute_gradients(ctx: Any, output_gradients: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    weight, keep, initial_state, states, gates, candidates = ctx.saved_tensors
    reset, update, state_terms = gates.chunk(3, -1)
    previous_states = torch.cat([initial_state[None], states[:-1]]) * keep
    # The derivatives of each state element with respect to the pre-activations of its gates.
    candidate_slope = (1 - update) * (1 - candidates.square())
    reset_slope = candidate_slope * state_terms * reset * (1 - reset)
    update_slope = (previous_states - candidates) * update * (1 - update)
    gate_slopes = torch.stack([reset_slope, update_slope, candidate_slope * reset], -2)
    gradients = _scan_backward(output_gradients, gate_slopes * keep[..., None], update * keep, weight)
    gate_gradients = gradients.unsqueeze(-2) * gate_slopes
    input_gradient = torch.cat([gate_gradients[:, :, :2].flatten(2), gradients * candidate_slope], -1)
    weight_gradient = gate_gradients.view(-1, len(weight)).T @ previous_states.flatten(0, 1)
    return input_gradient, weight_gradient, gate_gradients[:, :, 2].sum((0, 1)), None, None


_scan_forward.register_autograd(_compute_gradients, setup_context=_save_for_backward)
