"""Normalization layers, weight projection, and the observation and reward statistics."""

import copy
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import RescaleAction, TransformObservation, TransformReward
from helpers import (
    ACTION_SIZE,
    OBSERVATION_SIZE,
    clone_tensors,
    make_normalized_loss,
    make_random_batch,
    make_tiny_config,
    read_metrics,
    run_training,
    sum_losses,
)
from tensordict import TensorDict
from torch import nn
from toy_envs import AnySpaces, make_box

from tqc_torchrl import (
    ObservationEncoder,
    QuantileCritic,
    RewardScale,
    TQCStepper,
    functional,
    load_policy,
    make_actor,
    make_trainer,
    project_after_steps,
)
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.layers import EnsembleBatchNorm, EnsembleFlooredBatchNorm


def build_reference_member(network, member):
    """Rebuild one ensemble member from torch.nn layers."""
    reference = nn.Sequential()
    for layer, norm in zip(network.layers, [*network.norms, None], strict=True):
        reference.append(nn.Linear(*layer.weight.shape[1:]))
        reference[-1].weight.data, reference[-1].bias.data = layer.weight[member].T, layer.bias[member, 0]
        if norm is not None:
            reference.append({"batch": nn.BatchNorm1d, "layer": nn.LayerNorm}[network.norm](8))
            reference[-1].weight.data, reference[-1].bias.data = norm.weight[member, 0], norm.bias[member, 0]
            reference.append(nn.ReLU())
    return reference


@pytest.mark.parametrize("norm", ["batch", "layer"])
def test_loss_and_gradient_match_torch_layers_on_the_joint_batch(norm):
    loss, batch = make_normalized_loss(norm, huber_threshold=0.3), make_random_batch(32, terminated=0)
    network = loss.qvalue_network.module
    torch.manual_seed(1)
    next_batch, bonus = loss.explore(batch["next"])
    rows = torch.cat([torch.cat([chunk["observation"], chunk["action"]], -1) for chunk in (batch, next_batch)]).detach()
    members = [build_reference_member(network, member) for member in range(2)]
    atoms, next_atoms = torch.stack([member(rows) for member in members]).chunk(2, 1)
    targets = batch["next", "reward"] + 0.99 * (functional.pool(next_atoms).sort().values[:, :-4] + bonus[:, None])
    errors = targets.detach()[:, None] - atoms[..., None]
    huber = nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), reduction="none", beta=0.3)
    expected = ((functional.quantile_levels(5)[:, None] - (errors < 0).float()).abs() * huber).mean((1, 2, 3)).sum()

    torch.manual_seed(1)
    actual = loss.qvalue_v2_loss(batch)[0]
    (actual + expected).backward()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(network.layers[0].weight.grad[1].T, members[1][0].weight.grad)


def test_only_the_online_pass_updates_running_statistics():
    loss, batch = make_normalized_loss(), make_random_batch(32)
    norm = loss.qvalue_network.module.norms[0]
    loss.compute_target(batch), loss.quantiles(batch), loss.actor_loss(batch), loss.eval()(batch)
    assert not norm.mean.any()
    sum_losses(loss.train()(batch)).backward()
    assert norm.mean.all()
    torch.testing.assert_close(loss.quantiles(batch[:1]), loss.quantiles(batch)[:, :1])


def test_running_statistics_converge_to_batch_statistics():
    loss, batch = make_normalized_loss(), make_random_batch(4_000, terminated=0)
    for _ in range(80):
        loss.qvalue_v2_loss(batch)
    next_batch = loss.explore(batch["next"])[0]
    inputs, norm_batch = ((chunk["observation"], chunk["action"]) for chunk in (batch, next_batch))
    joint = loss.qvalue_network.module(*inputs, norm_batch=norm_batch).movedim(1, 0)
    torch.testing.assert_close(loss.quantiles(batch), joint, atol=0.05, rtol=0)


@pytest.mark.parametrize("input_norm", [False, True])
def test_variance_floor_reduces_the_effect_of_a_rare_state_on_other_rows(input_norm):
    def measure_shift(norm):
        """Return the change of the common rows' values when one other row has a rare feature, as in most batches."""
        torch.manual_seed(0)
        network = QuantileCritic(2, 1, num_critics=2, hidden_sizes=[16, 16], norm=norm, input_norm=input_norm).module
        common, actions = torch.randn(128, 2) * torch.tensor([1.0, 0.1]), torch.rand(128, 1)
        with_rare = torch.cat([common[:-1], torch.tensor([[0.0, 10.0]])])
        for _ in range(200):
            expected = network(with_rare, actions, norm_batch=(with_rare, actions), update_running_stats=True)[:-1]
        actual = network(common, actions, norm_batch=(common, actions))[:-1]
        return ((actual - expected).std() / expected.std(0).mean()).item()

    assert measure_shift("floored_batch") < 0.5 * measure_shift("batch")


def test_variance_floor_changes_only_the_features_below_it():
    plain, floored = EnsembleBatchNorm(1, 2), EnsembleFlooredBatchNorm(1, 2)
    features = torch.randn(1, 64, 2) * torch.tensor([3.0, 0.1])
    expected, actual = plain(features, True, True), floored(features, True, True)
    running_variance = 0.97 + 0.03 * features.var(1, correction=0, keepdim=True)
    torch.testing.assert_close(floored.variance, running_variance)
    expected[..., 1] = ((features - features.mean(1)) / (0.75 * running_variance).sqrt())[..., 1]
    torch.testing.assert_close(actual, expected)


def run_updates(loss, **options):
    stepper = TQCStepper(loss, torch.optim.SGD(loss.parameters(), 0.1), policy_delay=2, seed=0, **options)
    project_after_steps(stepper.optimizer, loss.actor_network, loss.qvalue_network)
    torch.manual_seed(2)
    for _ in range(4):
        batch = make_random_batch(16)
        loss.observe(batch)
        stepper.update(batch)
    return loss


def test_projection_normalizes_only_hidden_weights():
    loss = run_updates(make_normalized_loss(), compile=False)
    for *hidden, last in (loss.actor_network.layers, loss.qvalue_network.module.layers):
        assert all((layer.weight.norm(dim=1) - 1).abs().max() < 1e-6 for layer in hidden)
        assert (last.weight.norm(dim=1) - 1).abs().min() > 1e-3


@pytest.mark.slow
def test_compiled_update_equals_eager_update():
    loss = make_normalized_loss(reward_scale=RewardScale(), huber_threshold=0.05)
    compiled, eager = run_updates(copy.deepcopy(loss)), run_updates(loss, compile=False)
    torch.testing.assert_close(clone_tensors(compiled), clone_tensors(eager), atol=1e-4, rtol=1e-4)


def test_projection_requires_normalization_layers():
    actor = make_actor(OBSERVATION_SIZE, ACTION_SIZE)
    with pytest.raises(InputError, match="built with a norm"):
        project_after_steps(torch.optim.Adam(actor.parameters()), actor)


@pytest.mark.parametrize("seed", range(3))
def test_reward_scale_separates_interleaved_trajectories(seed):
    rng, scale = np.random.default_rng(seed), RewardScale(0.5)
    rewards, episodes = rng.standard_t(1 + 9 * seed, 200), rng.integers(3, size=200)
    rewards[0] = np.abs(rewards).max()  # So that no later reward is clipped.
    next_step = {"reward": torch.tensor(rewards), "done": torch.zeros(200, dtype=torch.bool)}
    rows = TensorDict(next=next_step, collector={"traj_ids": torch.tensor(episodes)}, batch_size=200)
    for chunk in rows.split(7):
        scale.observe(chunk)
    episode_rewards = [rewards[: row + 1][episodes[: row + 1] == episodes[row]] for row in range(200)]
    sums = np.array([np.polyval(history, 0.5) for history in episode_rewards])
    assert scale.value.item() == pytest.approx(max(sums.std(), np.abs(sums).max() / 5))


def observe_in_batches(statistics, values):
    next_step = {"reward": values, "done": torch.arange(len(values)) % 100 == 99}
    for rows in TensorDict(observation=values[:, None], next=next_step, batch_size=len(values)).split(50):
        statistics.observe(rows)
    return statistics


def measure_reward_scale(rewards):
    return observe_in_batches(RewardScale(), rewards).value.item()


def measure_observation_scale(values, damp_rare=False):
    encoder = observe_in_batches(ObservationEncoder(1, normalize=True, damp_rare=damp_rare), values)
    return 1 / encoder(encoder.field_encoders[0].mean.float() + 1).item()


SCALE_FUNCTIONS = [measure_reward_scale, measure_observation_scale, partial(measure_observation_scale, damp_rare=True)]


@pytest.mark.parametrize("measure_scale", SCALE_FUNCTIONS)
@pytest.mark.parametrize("seed", range(3))
def test_single_outlier_has_bounded_effect_on_scale(measure_scale, seed):
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.normal(seed, 1, 3_000)).float()
    baseline = measure_scale(values)
    values[rng.integers(50, 3_000)] = rng.choice([-1, 1]) * 10.0 ** rng.uniform(4, 12)
    assert 0.9 * baseline < measure_scale(values) < 2.1 * baseline


@pytest.mark.parametrize("measure_scale", SCALE_FUNCTIONS)
@pytest.mark.parametrize("initial_scale", [0, 1e-6])
def test_persistent_large_values_determine_the_scale(measure_scale, initial_scale):
    values = torch.randn(4_000)
    assert measure_scale(torch.cat([initial_scale * torch.randn(1_000), values])) == pytest.approx(
        measure_scale(values), rel=0.4
    )


@pytest.mark.parametrize(("cost", "goals"), [(0.03, 7), (1e-4, 16)])
def test_recurring_goal_reward_determines_the_scale(cost, goals):
    rewards = torch.full((200 * goals,), -cost)
    rewards[199::200] = 100
    assert measure_reward_scale(rewards) == pytest.approx(100 / 5, rel=0.03)


def make_pendulum_factory(observations=(1, 0), actions=(-2, 2), rewards=1):
    def make():
        env = RescaleAction(gymnasium.make("Pendulum-v1"), *np.float32(actions))
        env = TransformObservation(env, lambda value: value * observations[0] + observations[1], make_box(-1e9, 1e9, 3))
        return TransformReward(env, lambda reward: reward * rewards)

    return make


@pytest.mark.parametrize(
    "units",
    [
        dict(observations=(np.float32([1e-6, 1e5, -3]) ** 2, 0)),
        dict(observations=(1, np.float32([30, -20, 5]))),
        dict(actions=(100, 900)),
        dict(rewards=1e-8),
        dict(rewards=1e8),
    ],
    ids=["observation units", "observation origin", "action box", "tiny rewards", "huge rewards"],
)
def test_learning_does_not_depend_on_units(units):
    def compute_metrics(out, **units):
        run_training(dict(env=make_pendulum_factory(**units)), preset="fast", out=out, frames=600, schedule="constant")
        last = {name: float(cell or 0) for name, cell in read_metrics(out)[-1].items()}
        return [last["loss_qvalue"], last["loss_actor"], last["entropy"], last["eval_return"] / units.get("rewards", 1)]

    assert compute_metrics("changed", **units) == pytest.approx(compute_metrics("plain"), rel=0.01)


def test_constant_observations_and_zero_rewards_leave_everything_finite():
    env = TransformReward(TransformObservation(AnySpaces(), lambda value: 0 * value + 0.1, None), lambda _: 0.0)
    loss = run_training(dict(env=env), preset="fast", updates_per_frame=1).stepper.loss
    assert all(tensor.isfinite().all() and tensor.abs().max() < 1e3 for tensor in clone_tensors(loss))
    assert not loss.actor_network.encoder(torch.full((3,), 0.1)).any()
    assert loss.reward_unit == 1


def test_values_are_returned_in_env_units():
    loss, batch = make_normalized_loss(reward_scale=RewardScale()), make_random_batch(8, terminated=1)
    before = loss.quantiles(batch)
    loss.reward_scale.value.fill_(4)
    torch.testing.assert_close(loss.quantiles(batch), 4 * before)
    torch.testing.assert_close(loss.compute_target(batch), batch["next", "reward"].expand(8, 6))


@pytest.mark.parametrize("sign", [-1, 1])
def test_target_atoms_stay_in_the_feasible_return_range(sign):
    # The bound must follow the loss's discount, not the scale's.
    loss = make_normalized_loss(reward_scale=RewardScale(0.5), alpha_init=1e-12, top_quantiles_to_drop_per_net=0)
    batch = make_random_batch(64, terminated=0)
    batch["next", "reward"].clamp_(-1, 1)
    loss.target_qvalue_network_params["module", "layers", "2", "bias"].data[..., 0] = sign * 1e6
    assert (sign * loss.compute_target(batch)).max() > 9e5  # No bound applies before the first observe.
    loss.observe(batch)
    assert (sign * loss.compute_target(batch)).max().item() == pytest.approx(
        1 + 0.99 * (100 + loss.reward_unit.item()), rel=1e-4
    )


def test_saved_policy_has_averaged_weights_and_current_normalizer():
    trainer, history = make_trainer(make_tiny_config(frames=2_100, updates_per_frame=0.5, frames_per_batch=10)), []
    actor = trainer.stepper.loss.actor_network
    trainer.register_op("post_steps", lambda: history.append(actor.layers[0].weight.detach().clone()))
    trainer.train()
    saved, ages = load_policy("run").actor, torch.arange(len(history)).flip(0)
    weights = (-ages / 10).exp()  # 5% of 1,000 updates is ten iterations.
    expected = (torch.stack(history) * weights[:, None, None]).sum(0) / weights.sum()
    assert (saved.layers[0].weight - expected).norm() < 0.2 * (history[-1] - expected).norm()
    assert torch.equal(saved.encoder.field_encoders[0].mean, actor.encoder.field_encoders[0].mean)


def test_damping_preserves_normal_features_and_shrinks_sparse_ones():
    encoder, spikes = ObservationEncoder(2, normalize=True, damp_rare=True), (torch.rand(20_000) < 0.01) * 700.0
    rows = TensorDict(observation=torch.stack([5 + 3 * torch.randn(20_000), spikes], 1), batch_size=20_000)
    for chunk in rows.split(500):
        encoder.observe(chunk)
    assert encoder(torch.tensor([8.0, 700.0])).tolist() == pytest.approx([1, 2.5], rel=0.05)
