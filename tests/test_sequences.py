"""The GRU operator, sequence replay, and the recurrent update."""

import copy

import pytest
import torch
from helpers import assert_identical, attach_updater, sum_losses
from tensordict import TensorDict
from torch import nn

from tqc_torchrl import ObservationEncoder, QuantileCritic, TQCLoss, TQCStepper, make_actor
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.recurrent import GRUMemory, RecurrentState, add_memory, get_memory
from tqc_torchrl.objectives.sequences import unroll_sequences
from tqc_torchrl.replay.sequences import SequenceReplay
from tqc_torchrl.rollouts import BURN_IN, ENV_INDEX, FIRST_STEP, IS_INIT, MASK, RECURRENT_STATE, SEQUENCE
from tqc_torchrl.specs import get_observation_fields

FIELDS = get_observation_fields(3)


def make_recurrent_loss():
    torch.manual_seed(0)
    encoders = ObservationEncoder(3), ObservationEncoder(3)
    add_memory(encoders, 1, 6)
    critic = QuantileCritic(encoders[1], 1, num_critics=2, num_quantiles=5, hidden_sizes=[8], norm="batch")
    return attach_updater(TQCLoss(make_actor(encoders[0], 1, hidden_sizes=[8]), critic))


def make_rollout(env_count, step_count, seed=0, end_rate=0.2):
    """An observation is (env, episode, step) / 10. Episodes end with and without flags, and masked steps are NaN."""
    generator, shape = torch.Generator().manual_seed(seed), (env_count, step_count)
    done, is_masked = torch.rand(shape, generator=generator) < end_rate, torch.rand(shape, generator=generator) < 0.1
    is_masked &= end_rate > 0
    is_init = torch.cat([torch.ones(env_count, 1, dtype=torch.bool), (done | is_masked)[:, :-1]], 1)
    times, envs = torch.arange(step_count).expand(shape), torch.arange(env_count).unsqueeze(1).expand(shape)
    observation = torch.stack([envs, is_init.cumsum(1), times - (times * is_init).cummax(1).values], -1) / 10
    observation[is_masked] = torch.nan
    next_step = {"observation": observation + torch.tensor([0, 0, 0.1]), "reward": observation[..., 2:]}
    next_step |= {"done": done[..., None], "terminated": (done & (times % 2 == 0))[..., None]}
    columns = {"observation": observation, "action": (7 * observation.sum(-1, keepdim=True)).sin(), "next": next_step}
    return TensorDict(columns | {IS_INIT: is_init[..., None], MASK: ~is_masked, ENV_INDEX: envs}, shape)


def make_replay(rollout, capacity=1000, **options):
    replay = SequenceReplay(FIELDS, (1,), capacity, env_count=len(rollout), **options)
    for part in rollout.split(7, 1):
        replay.add_rollout(part)
    return replay


def compute_acting_state(actor, env, episode, step_count):
    state = RecurrentState(actor)
    for step in range(step_count):
        observation = torch.tensor([env, episode, step]) / 10
        state.act([observation], lambda inputs: (7 * inputs[0].sum(-1, keepdim=True)).sin())
    return state.get_value(())


def test_gru_matches_torch_in_values_and_gradients():
    memory, cell = GRUMemory(3, 4).double(), nn.GRUCell(3, 4).double()
    nn.init.normal_(memory.candidate_bias)
    parameters = {
        "weight_ih": memory.input_layer.weight,
        "bias_ih": memory.input_layer.bias,
        "weight_hh": memory.state_weight,
        "bias_hh": torch.cat([torch.zeros(8), memory.candidate_bias]),
    }
    inputs, is_init = torch.randn(9, 5, 3, dtype=torch.float64, requires_grad=True), torch.rand(9, 5) < 0.3
    states = [torch.randn(5, 4, dtype=torch.float64)]
    for step_inputs, starts in zip(inputs, is_init, strict=True):
        state = states[-1] * ~starts[:, None]
        states.append(torch.func.functional_call(cell, parameters, (step_inputs, state)))
        torch.testing.assert_close(memory.compute_next_state(step_inputs, state), states[-1])
    actual, expected = memory.compute_states(inputs, is_init, states[0]), torch.stack(states[1:])
    torch.testing.assert_close(actual, expected)
    leaves, direction = [inputs, *memory.parameters()], torch.randn_like(actual)
    torch.testing.assert_close(*(torch.autograd.grad(output, leaves, direction) for output in (actual, expected)))


@pytest.mark.parametrize("n_step", [1, 3])
@pytest.mark.parametrize("has_demonstrations", [False, True])
def test_training_state_equals_acting_state_of_the_same_episode(n_step, has_demonstrations):
    demonstrations = make_rollout(1, 12, end_rate=0).exclude(MASK) if has_demonstrations else None
    replay = make_replay(make_rollout(3, 40), n_step=n_step, burn_in=40, demonstrations=demonstrations)
    loss = make_recurrent_loss()
    rows = unroll_sequences(loss, replay.sample_batch(6, torch.Generator().manual_seed(0)))
    assert rows.shape == (48,)
    for row in [*rows, *rows["next"]]:
        expected = compute_acting_state(loss.actor_network, *(row["observation"] * 10).round().long().tolist())
        torch.testing.assert_close(row[RECURRENT_STATE], expected)


@pytest.mark.parametrize(("capacity", "step_count"), [(1000, 3), (1000, 50), (45, 50), (6, 50)])
@pytest.mark.parametrize("end_rate", [0, 0.2])
def test_sequences_hold_only_real_steps_and_flag_every_discontinuity(capacity, step_count, end_rate):
    replay = make_replay(make_rollout(3, step_count, end_rate=end_rate), capacity, sequence_length=12, burn_in=4)
    batch = replay.gather_batch(torch.arange(len(replay)))
    steps, is_init = (torch.cat([batch[BURN_IN, key], batch[SEQUENCE, key]], 1) for key in ("observation", IS_INIT))
    assert steps.isfinite().all()
    is_consecutive = ((steps.diff(dim=1) * 10).round() == torch.tensor([0, 0, 1])).all(-1)
    assert torch.equal(is_init[:, 1:], ~is_consecutive)
    # Every stored transition is trained on equally often.
    counts = batch["observation"].flatten(0, 1).unique(dim=0, return_counts=True)[1]
    assert counts.tolist() == [replay.transitions_per_sample] * len(replay)


def test_burn_in_and_other_episodes_reach_neither_loss_nor_batch_norm():
    replay = make_replay(make_rollout(2, 60), sequence_length=16, burn_in=4)
    batch = replay.sample_batch(12, torch.Generator().manual_seed(0))
    batch["action_noise"] = batch["next", "action_noise"] = torch.randn(12, 8, 1)
    batch[SEQUENCE, IS_INIT][:, 1] = True  # The first transition is step 1.
    assert batch[FIRST_STEP].min() == 1
    changed, results = batch.clone(), []
    changed[BURN_IN, "observation"] += 100
    changed[SEQUENCE, "observation"][:, 0] -= 100
    for sequences in (batch, changed):
        loss = make_recurrent_loss()
        output = loss(unroll_sequences(loss, sequences))
        gradients = torch.autograd.grad(sum_losses(output), list(loss.parameters()))
        results.append([output.to_dict(), gradients, dict(loss.named_buffers())])
    assert_identical(*results)


def test_only_the_critic_loss_trains_the_gru_and_not_through_the_burn_in():
    loss, batch = make_recurrent_loss(), make_replay(make_rollout(2, 60, end_rate=0)).sample_batch(8)
    inputs = [batch[group, "observation"].requires_grad_() for group in (BURN_IN, SEQUENCE)]
    output, parameters = loss(unroll_sequences(loss, batch)), list(get_memory(loss.actor_network).parameters())
    assert not any(map(torch.is_tensor, torch.autograd.grad(output["loss_actor"], parameters, allow_unused=True)))
    burn_in_gradient, *gradients = torch.autograd.grad(output["loss_qvalue"], inputs + parameters, allow_unused=True)
    assert burn_in_gradient is None and all(gradient.any() for gradient in gradients)


def test_priorities_belong_to_sequences():
    replay = make_replay(make_rollout(2, 30), prioritized=True, n_step=2)
    TQCStepper(make_recurrent_loss(), replay_buffer=replay, batch_size=4, compile=False).update_from_replay(3)
    priorities = replay.ring.priority_table.priorities
    assert 4 < len(priorities[priorities > 0].unique()) <= 13


def test_buffer_transforms_are_refused():
    replay = make_replay(make_rollout(1, 10))
    replay.buffer.append_transform(lambda batch: batch)
    with pytest.raises(InputError, match="transform"):
        replay.sample_batch(2)


@pytest.mark.slow
def test_compiled_update_matches_eager():
    losses = [loss := make_recurrent_loss(), copy.deepcopy(loss)]
    for loss, is_compiled in zip(losses, (False, True), strict=True):
        replay = make_replay(make_rollout(2, 60), n_step=2)
        stepper = TQCStepper(loss, replay_buffer=replay, batch_size=4, seed=0, compile=is_compiled)
        stepper.update_from_replay(3)
        assert replay.is_capturable and stepper.is_compiled == is_compiled
    torch.testing.assert_close(*(get_memory(loss.actor_network).state_dict() for loss in losses), atol=2e-5, rtol=0)
