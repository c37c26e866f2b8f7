"""`observe`: rollout layouts, outliers, constant features, images, devices and state dicts."""

import copy
import io
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import ROOT, assert_identical
from tensordict import TensorDict
from torch.testing import assert_close

from tqc_torchrl import ObservationEncoder, QuantileCritic, RewardScale, TQCLoss, make_actor, make_env
from tqc_torchrl.modules.normalization import RunningMoments


def make_loss(observation_spec=3, gamma=0.99):
    encoder = ObservationEncoder(observation_spec, normalize=True, damp_rare=True)
    critic = QuantileCritic(encoder, 1, num_critics=2, hidden_sizes=[4])
    return TQCLoss(make_actor(encoder, 1, hidden_sizes=[4]), critic, reward_scale=RewardScale(gamma))


def make_rollout(env_index, step_count):
    """Return a rollout with resets and masked steps, which hold NaN."""
    shape = (len(env_index), step_count)
    mask = torch.rand(shape) < 0.8
    observation = torch.randn(*shape, 3) * torch.tensor([1, 100, 0]) + 5
    reward = torch.rand(*shape, 1) - 0.3
    observation[~mask], reward[~mask] = torch.nan, torch.nan
    return TensorDict(
        observation=observation,
        is_init=torch.rand(*shape, 1) < 0.1,
        collector=dict(mask=mask, env_index=env_index[:, None].expand(shape)),
        next=dict(reward=reward, done=torch.rand(*shape, 1) < 0.1),
        batch_size=shape,
    )


def make_rollouts():
    first = make_rollout(torch.arange(5), 40)
    return [first, *(make_rollout(torch.randperm(5)[: 1 + index % 5], 1 + 3 * index) for index in range(8))]


def observe_values(module, values, batch_size):
    next_step = dict(reward=values, done=torch.arange(len(values)) % 100 == 99)
    for batch in TensorDict(observation=values[:, None], next=next_step, batch_size=len(values)).split(batch_size):
        module.observe(batch)
    return module


def use_torch_path(monkeypatch):
    """Run the code for accelerators on the CPU."""

    @contextmanager
    def edit_buffers(module, is_host_data):
        yield torch, SimpleNamespace(**dict(module.named_buffers()))

    monkeypatch.setattr(RunningMoments, "_edit_statistics", edit_buffers)


@pytest.mark.parametrize("path", ["numpy", "torch", "host copy"])
@pytest.mark.parametrize("seed", range(3))
def test_statistics_equal_a_loop_over_valid_steps(seed, path, monkeypatch):
    if path == "torch":
        use_torch_path(monkeypatch)
    monkeypatch.setattr(RunningMoments, "is_on_host", path == "numpy")
    torch.manual_seed(seed)
    loss, carries, returns, observations = make_loss(gamma=0.9), [0.0] * 5, [], []
    for rollout in make_rollouts():
        loss.observe(rollout)
        for step in rollout[rollout["collector", "mask"]].unbind(0):
            env = step["collector", "env_index"].item()
            returns.append(0.9 * carries[env] * (not step["is_init"]) + step["next", "reward"].item())
            carries[env] = 0.0 if step["next", "done"] else returns[-1]
            observations.append(step["observation"].double())
    scale, normalizer = loss.reward_scale, loss.actor_network.encoder.field_encoders[0]
    assert scale.count == normalizer.count == len(returns)
    assert scale.value.item() == pytest.approx(max(np.std(returns), np.abs(returns).max() / 5))
    assert_close((normalizer.variance, normalizer.mean), torch.var_mean(torch.stack(observations), 0, correction=0))


def test_host_copy_follows_a_loaded_state(monkeypatch):
    monkeypatch.setattr(RunningMoments, "is_on_host", False)
    loss, (first, second, *_) = make_loss(), make_rollouts()
    initial_state = copy.deepcopy(loss.state_dict())
    loss.observe(first)
    loss.load_state_dict(initial_state)
    loss.observe(second)
    assert loss.reward_scale.count == second["collector", "mask"].sum()


def test_device_path_reads_no_values():
    # Meta tensors have no values, so any host read or data-dependent shape raises.
    encoder, scale = ObservationEncoder(3, normalize=True, damp_rare=True).to("meta"), RewardScale().to("meta")
    rollout = make_rollout(torch.arange(4096), 4).to("meta")
    encoder.observe(rollout)
    scale.observe(rollout)
    assert encoder(rollout["observation"]).is_meta and scale.value.is_meta


def test_envs_of_a_torchrl_rollout_are_separate_episodes():
    loss, rollout = make_loss(), make_env("Pendulum-v1", num_envs=8, seed=0).rollout(20)
    loss.observe(rollout)
    rewards = rollout["next", "reward"].squeeze(-1).numpy()
    returns = [np.polyval(episode[: step + 1], 0.99) for episode in rewards for step in range(20)]
    assert loss.reward_unit.item() == pytest.approx(np.std(returns)) == pytest.approx(46, abs=2)


def test_restored_statistics_continue_identically():
    original, restored, (*earlier, last) = make_loss(), make_loss(), make_rollouts()
    for rollout in earlier:
        original.observe(rollout)
    torch.save(original.state_dict(), file := io.BytesIO())
    restored.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    original.observe(last)
    restored.observe(last)
    assert_identical(original.state_dict(), restored.state_dict())


@pytest.mark.parametrize("path", ["numpy", "torch"])
@pytest.mark.parametrize(
    ("batch_size", "outlier_indices", "zero_count"),
    [(50, [0], 0), (50, [7, 8, 9], 0), (1, [0], 0), (1, [1], 0), (2, [1], 0), (50, [20], 100)],
)
def test_outlier_among_the_first_values_has_bounded_effect(batch_size, outlier_indices, zero_count, path, monkeypatch):
    def measure_statistics(values):
        encoder = observe_values(ObservationEncoder(1, normalize=True, damp_rare=True), values, batch_size)
        scale = observe_values(RewardScale(), values, batch_size)
        return encoder.field_encoders[0].inverse_scale.item(), scale.value.item()

    if path == "torch":
        use_torch_path(monkeypatch)
    values = torch.cat([torch.zeros(zero_count), 1 + torch.randn(150)])
    expected = measure_statistics(values)
    values[outlier_indices] = -1e12
    assert measure_statistics(values) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("batch_size", [1, 50])
def test_sparse_feature_is_scaled_once_it_recurs(batch_size):
    values = 700.0 * (torch.arange(300) % 100 == 70)
    encoder = observe_values(ObservationEncoder(1, normalize=True, damp_rare=True), values, batch_size)
    assert 1 < encoder(torch.tensor([700.0])).item() < 3


@pytest.mark.parametrize("damp_rare", [False, True])
@pytest.mark.parametrize("constant", [0.0, 0.3, -4e6])
def test_constant_feature_ignores_deviations_at_deployment(constant, damp_rare):
    values = torch.full((200,), constant)
    encoder = observe_values(ObservationEncoder(1, normalize=True, damp_rare=damp_rare), values, 50)
    assert not encoder(constant * torch.tensor([[1 + 1.2e-7], [1.001]]) + 1e-9).any()


@pytest.mark.parametrize("damp_rare", [False, True])
@pytest.mark.parametrize("probability", [0.02, 0.5])
def test_rounding_noise_is_not_amplified(probability, damp_rare):
    constant = torch.tensor(0.3)
    values = torch.where(torch.rand(500) < probability, constant.nextafter(torch.tensor(1.0)), constant)
    encoder = observe_values(ObservationEncoder(1, normalize=True, damp_rare=damp_rare), values, 50)
    assert encoder(values[:, None]).abs().max() <= 0.25


def test_float64_observation_keeps_small_changes_on_a_large_offset():
    values = 5.4e6 + 0.01 * torch.arange(10, dtype=torch.float64)
    features = observe_values(ObservationEncoder(1, normalize=True), values, 10)(values[:, None])
    assert_close(features[:, 0], ((values - values.mean()) / values.std(correction=0)).float())


@pytest.mark.parametrize(("scale", "offset"), [(0.01, 0), (1000, -50), ([1e-3, 255], [0, 7])])
def test_image_features_do_not_depend_on_units(scale, offset):
    def encode(images):
        torch.manual_seed(1)
        encoder = ObservationEncoder(spaces.Box(-np.inf, np.inf, (16, 16, 2)), normalize=True)
        encoder.observe(TensorDict(observation=images, batch_size=[2, 10]))
        return encoder(images)

    images = torch.rand(2, 10, 16, 16, 2)
    assert_close(encode(images * torch.tensor(scale) + torch.tensor(offset)), encode(images), atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_image_state_of_version_0_2_keeps_its_outputs(dtype):
    space = spaces.Box(0, 255, (16, 16, 3), dtype)
    batch = TensorDict(observation=torch.tensor(np.stack([space.sample() for _ in range(4)])), batch_size=4)
    encoder, original, loss = ObservationEncoder(space, normalize=True), ObservationEncoder(space), make_loss(space)

    def convert_to_old_layout(state):
        return {key.replace("field_encoders", "parts"): state[key] for key in state if "normalizer" not in key}

    encoder.load_state_dict(convert_to_old_layout(original.state_dict()))
    loss.actor_network.encoder.load_state_dict(encoder.state_dict())
    old_state, loss = convert_to_old_layout(loss.state_dict()), make_loss(space)
    loss.load_state_dict(old_state)
    for restored in (encoder, loss.actor_network.encoder):
        restored.observe(batch.apply(lambda images: images // 4))
        assert_close(restored(batch["observation"]), original(batch["observation"]), atol=1e-4, rtol=0)


def test_loss_state_of_version_0_2_is_migrated():
    saved = torch.load(next((ROOT / "tests/fixtures/format-2/run/checkpoints").glob("*.pt")), weights_only=True)["loss"]
    prefix = "actor_network_params.encoder.parts.0"
    for key in [key for key in saved if key.endswith(("parts.0.variance", "parts.0.deviation"))]:
        saved[key][0] = 0  # A constant feature.
    actor_sizes, (critic_count, _, critic_size) = (
        saved["actor_network_params.layers.0.bias"].shape,
        saved["qvalue_network_params.module.layers.0.weight"].shape,
    )
    quantile_count = saved["qvalue_network_params.module.layers.1.bias"].shape[-1]
    encoder = ObservationEncoder(3, normalize=True, damp_rare=f"{prefix}.deviation" in saved)
    settings = dict(num_critics=critic_count, num_quantiles=quantile_count, hidden_sizes=[critic_size], norm="batch")
    actor = make_actor(encoder, 1, hidden_sizes=actor_sizes, norm="layer")
    loss = TQCLoss(actor, QuantileCritic(encoder, 1, **settings), reward_scale=RewardScale())
    loss.load_state_dict(saved)
    features = encoder(saved[f"{prefix}.mean"].float() + 0.1)
    assert features[0] == 0 and (features[1:] > 0).all()
    assert loss.reward_scale.max_abs_return == saved["reward_scale.largest"] > 0
    assert loss.reward_scale.min_reward == saved["reward_scale.worst_reward"] < 0
