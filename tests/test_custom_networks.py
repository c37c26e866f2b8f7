"""Activations, backbones, users' critics, Hydra, dtypes and the NumPy acting path."""

import copy
from functools import partial

import cvar_actor_loss
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    ACTION_SIZE,
    OBSERVATION_SIZE,
    attach_updater,
    make_loss,
    make_random_batch,
    make_stock_actor,
    make_stock_critic,
    make_tiny_config,
    run_training,
    sum_losses,
)
from hydra.utils import instantiate
from tensordict import TensorDict, TensorDictParams
from torch import nn
from torch.testing import assert_close
from torchrl.modules import MLP

from tqc_torchrl import ObservationEncoder, QuantileCritic, RewardScale, TQCLoss, make_actor, make_trainer
from tqc_torchrl.errors import InputError
from tqc_torchrl.specs import Field

CRITIC_INPUT_SIZE = OBSERVATION_SIZE + ACTION_SIZE
ACTIVATION_CLASSES = dict(
    relu=nn.ReLU, elu=nn.ELU, gelu=nn.GELU, silu=nn.SiLU, tanh=nn.Tanh, mish=nn.Mish, leaky_relu=nn.LeakyReLU
)


def assert_all_parameters_train(loss, batch):
    sum_losses(attach_updater(loss)(batch)).backward()
    assert all(parameter.grad.any() for parameter in loss.parameters())


class AbstractBackbone(nn.Module):
    def forward(self, features):
        raise NotImplementedError  # Its message is empty.


def make_backbone(feature_size):
    return nn.Sequential(nn.BatchNorm1d(feature_size), nn.Linear(feature_size, 7), nn.Tanh())


@pytest.mark.parametrize("name", ACTIVATION_CLASSES)
def test_activation_matches_the_torch_module(name):
    actor = make_actor(OBSERVATION_SIZE, ACTION_SIZE, hidden_sizes=[8], activation=name)
    critic = QuantileCritic(OBSERVATION_SIZE, ACTION_SIZE, num_critics=1, hidden_sizes=[8], activation=name)
    batch, activation = make_random_batch(6), ACTIVATION_CLASSES[name]()
    observation, action = batch["observation"], batch["action"]
    expected_action = actor.layers[1](activation(actor.layers[0](observation)))[:, :ACTION_SIZE].tanh()
    assert_close(actor.act([observation]), expected_action)
    first, second = critic.module.layers
    assert_close(
        critic(observation, action)[:, 0], second(activation(first(torch.cat([observation, action], 1)[None])))[0]
    )
    assert_all_parameters_train(TQCLoss(actor, critic), batch)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(activation="swish"), "activation must be one of relu"),
        (dict(hidden_sizes=[8, 0]), "hidden_sizes must be integers"),
        (dict(hidden_sizes=8), "hidden_sizes must be integers"),
        (dict(backbone=nn.Linear(9, 3)), r"maps \[rows, 4\]"),
        (dict(backbone=nn.Flatten(0)), r"returned torch.Size\(\[8\]\)"),
        (dict(backbone=lambda size: size), "got int"),
        (dict(backbone=AbstractBackbone()), r"any size\]: NotImplementedError"),
    ],
)
@pytest.mark.parametrize("make", [make_actor, QuantileCritic])
def test_invalid_network_settings_are_rejected(make, settings, message):
    with pytest.raises(InputError, match=message):
        make(OBSERVATION_SIZE, ACTION_SIZE, **settings)


def test_backbone_receives_normalized_features():
    encoder, batch, inputs = ObservationEncoder(OBSERVATION_SIZE, normalize=True), make_random_batch(4, 16), []
    batch["observation"] = 100 * batch["observation"] + 1000
    actor = make_actor(encoder, ACTION_SIZE, hidden_sizes=[8], backbone=make_backbone)
    critic = QuantileCritic(encoder, ACTION_SIZE, hidden_sizes=[8], backbone=make_backbone)
    loss = TQCLoss(actor, critic)
    loss.observe(batch)
    assert_all_parameters_train(loss, batch)
    # Only the passes over s update the backbones' statistics.
    assert actor.backbone[0].num_batches_tracked == critic.module.backbone[0].num_batches_tracked == 1
    actor.backbone.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    actor(batch)
    assert_close(torch.std_mean(inputs[0], 0, correction=0), (torch.ones(4), torch.zeros(4)), atol=1e-4, rtol=0)


def test_only_the_critic_loss_trains_a_shared_backbone():
    backbone = nn.Linear(OBSERVATION_SIZE, 7)
    networks = [
        make(OBSERVATION_SIZE, ACTION_SIZE, hidden_sizes=[8], backbone=backbone)
        for make in (make_actor, QuantileCritic)
    ]
    output = attach_updater(TQCLoss(*networks))(make_random_batch(8))
    output["loss_actor"].backward()
    assert backbone.weight.grad is None
    output["loss_qvalue"].backward()
    assert backbone.weight.grad.any()


def test_custom_encoder_implements_the_backbone_protocol():
    class Encoder(nn.Linear):
        in_keys, feature_size = ("observation",), 7

    encoder = Encoder(OBSERVATION_SIZE, 7)
    actor = make_actor(encoder, ACTION_SIZE, hidden_sizes=[8])
    assert_all_parameters_train(
        TQCLoss(actor, QuantileCritic(encoder, ACTION_SIZE, hidden_sizes=[8])), make_random_batch(8)
    )
    assert actor.get_architecture() is None
    with pytest.raises(InputError, match="pass it as backbone"):
        make_actor(nn.Linear(OBSERVATION_SIZE, 7), ACTION_SIZE)


def test_trainer_builds_both_networks_with_the_backbone_and_activation():
    loss = run_training(dict(backbone=lambda size: nn.Linear(size, 7)), activation="silu").loss_module
    actor, critic = loss.actor_network, loss.qvalue_network.module
    assert actor.backbone is not critic.backbone and actor.activation == critic.activation == "silu"
    assert actor.encoder.field_encoders[0].count == 300


class TwoInputCritic(nn.Linear):
    def forward(self, observation, action):
        return super().forward(torch.cat([observation, action], -1))


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("critic_class", [nn.Linear, TwoInputCritic, partial(MLP, num_cells=[8])])
def test_plain_module_is_a_critic(critic_class, as_list):
    critics, batch = [critic_class(CRITIC_INPUT_SIZE, 5) for _ in range(2)], make_random_batch(3, 4)
    inputs = batch["observation"], batch["action"]
    expected = critics[0](torch.cat(inputs, -1)) if critic_class is nn.Linear else critics[0](*inputs)
    loss = TQCLoss(make_stock_actor(), critics if as_list else critics[0], num_qvalue_nets=2)
    assert_close(loss.quantiles(batch)[0], expected)
    assert_all_parameters_train(loss, batch)


def test_trainer_accepts_a_plain_critic():
    assert run_training(dict(critic=TwoInputCritic(4, 7)), critic_norm="none").stepper.updates == 20


def test_unusable_networks_are_rejected():
    class ThreeInputCritic(nn.Linear):
        def forward(self, observation, action, goal): ...

    holder = nn.Linear(CRITIC_INPUT_SIZE, 5)
    holder.extra = TensorDictParams(TensorDict(nested=dict(scale=torch.ones(1))))
    for actor, critic, message in [
        (make_stock_actor(), ThreeInputCritic(1, 1), "forward must accept"),
        (make_stock_actor(), "critic", "must be an nn.Module"),
        (make_stock_actor(), holder, "TensorDictParams"),
        (nn.Linear(1, 1), make_stock_critic(), "ProbabilisticActor"),
    ]:
        with pytest.raises(InputError, match=message):
            TQCLoss(actor, critic)


@pytest.mark.parametrize("spectral_norm", [nn.utils.parametrizations.spectral_norm, nn.utils.spectral_norm])
def test_critic_that_vmap_cannot_batch_runs_sequentially(spectral_norm):
    def make_critic():
        return make_stock_critic(head=nn.Sequential(spectral_norm(nn.Linear(CRITIC_INPUT_SIZE, 8)), nn.Linear(8, 5)))

    critics, batch = [make_critic(), make_critic()], make_random_batch(8)
    references = copy.deepcopy(critics)
    loss = TQCLoss(make_stock_actor(), critics)
    assert_all_parameters_train(loss, batch)
    for reference in references:  # The online pass has run one power iteration.
        reference(batch.copy())
    assert_close(loss.quantiles(batch), torch.stack([each(batch.copy())["state_action_value"] for each in references]))
    assert_all_parameters_train(TQCLoss(make_stock_actor(), make_critic()), batch)


def test_normalizer_inside_a_custom_critic_is_updated():
    encoder, batch = ObservationEncoder(OBSERVATION_SIZE, normalize=True), make_random_batch(32)
    critic = make_stock_critic(trunk=encoder)
    loss = TQCLoss(make_stock_actor(), critic)
    loss.observe(batch.apply(lambda value: 10 * value))
    assert_close(loss.quantiles(batch)[0], critic(batch.copy())["state_action_value"])


def test_hydra_instantiates_every_component():
    encoder = dict(_target_="tqc_torchrl.ObservationEncoder", observation_spec=OBSERVATION_SIZE, normalize=True)
    common = dict(observation_spec=encoder, action_spec=ACTION_SIZE, hidden_sizes=[8, 8], action_key=["action"])
    backbone = dict(_target_="torch.nn.Linear", _partial_=True, out_features=7)
    actor = dict(_target_="tqc_torchrl.make_actor", backbone=backbone, **common)
    plain_critic = dict(_target_="torch.nn.Linear", in_features=CRITIC_INPUT_SIZE, out_features=5)
    for critic in (dict(_target_="tqc_torchrl.QuantileCritic", **common), [plain_critic] * 2):
        networks = dict(
            actor_network=actor, qvalue_network=critic, reward_scale=dict(_target_="tqc_torchrl.RewardScale")
        )
        loss = dict(_target_="tqc_torchrl.TQCLoss", **networks)
        updater = instantiate(dict(_target_="tqc_torchrl.PolyakUpdate", loss_module=loss, tau=0.1))
        assert_all_parameters_train(updater.loss_module, make_random_batch(8))
        assert updater.loss_module.actor_network.hidden_sizes == (8, 8)


@pytest.mark.parametrize("batch_dtype", [torch.float32, torch.float64])
def test_default_dtype_float64(batch_dtype):
    batch = make_random_batch(8).apply(lambda value: value.to(batch_dtype) if value.is_floating_point() else value)
    torch.set_default_dtype(torch.float64)
    try:
        encoder = ObservationEncoder(OBSERVATION_SIZE, normalize=True)
        actor = make_actor(encoder, ACTION_SIZE, hidden_sizes=[8], norm="layer")
        critic = QuantileCritic(encoder, ACTION_SIZE, hidden_sizes=[8], norm="layer")
        for loss in (TQCLoss(actor, critic, reward_scale=RewardScale()), make_loss()):
            loss.observe(batch)
            assert_all_parameters_train(loss, batch)
            assert loss(batch)["loss_qvalue"].dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("key", ["_image_features", "tqc_image_features", "action_noise"])
def test_observation_key_may_equal_an_internal_key(key):
    def compute_loss(key):
        torch.manual_seed(0)
        encoder = ObservationEncoder(
            [Field("pixels", ("pixels",), (16, 16, 1)), Field(key, (key,), (OBSERVATION_SIZE,))]
        )
        critic = QuantileCritic(encoder, ACTION_SIZE, hidden_sizes=[8])
        loss, batch = TQCLoss(make_actor(encoder, ACTION_SIZE, hidden_sizes=[8]), critic), make_random_batch(4)
        for step in (batch, batch["next"]):
            step["pixels"], step[key] = torch.rand(4, 16, 16, 1), step.pop("observation")
        return sum_losses(attach_updater(loss)(batch))

    assert compute_loss(key) == compute_loss("joints")


@pytest.mark.parametrize("seed", range(14))
def test_numpy_policy_equals_the_torch_path(seed):
    fields = dict(vector=spaces.Box(-5, 5, (2, 3)), scalar=spaces.Box(0, 1, ()), discrete=spaces.MultiDiscrete([2, 3]))
    fields |= dict(constant=spaces.Box(0, 1, (2,)), counts=spaces.Box(0, 255, (2,), np.uint8))
    space = spaces.Dict(fields | (dict(image=spaces.Box(0, 1, (16, 16, 1))) if seed == 13 else {}), seed=seed)
    encoder = ObservationEncoder(space, normalize=seed % 4 > 0, damp_rare=seed % 4 > 2)
    actor = make_actor(
        encoder,
        spaces.Box(np.float32([[-1, 0], [2, 2]]), np.float32([[1, 100], [2, 3]])),
        hidden_sizes=[8] * (seed % 3),
        norm=["none", "layer"][seed % 2],
        activation=list(ACTIVATION_CLASSES)[seed % 7],
        backbone=partial(nn.Linear, out_features=5) if seed == 12 else None,
    )
    for parameter in actor.norms.parameters():
        nn.init.normal_(parameter)
    samples = [space.sample() | dict(constant=np.float32([0.3, 0])) for _ in range(12)]
    arrays = {key: np.stack([sample[key] for sample in samples]) for key in space}
    encoder.observe(TensorDict(arrays, batch_size=12))
    arrays["constant"] += 1e-6
    policy, noise = actor.create_numpy_policy(), np.random.default_rng(seed).normal(size=(12, 4)).astype(np.float32)
    for index in (0, slice(1), slice(None), np.arange(12).reshape(3, 4)):
        observations = [np.asarray(arrays[key][index]) for key in actor.in_keys]
        tensors = [torch.tensor(array) for array in observations]
        assert_close(torch.tensor(policy(observations)), actor.act(tensors), atol=1e-3, rtol=1e-4)
        expected = actor.act(tensors, torch.tensor(noise[index]))
        assert_close(torch.tensor(policy(observations, noise[index])), expected, atol=1e-3, rtol=1e-4)


def test_cvar_loss_exceeds_the_default_and_equals_it_at_level_one():
    base, batch = make_loss(), make_random_batch(8)
    batch["action_noise"] = torch.randn(8, ACTION_SIZE)
    neutral, averse = (
        cvar_actor_loss.CVaRLoss(base.actor_network, base.qvalue_network, risk_level=level).actor_loss(batch)[0]
        for level in (1.0, 0.2)
    )
    assert_close(neutral, base.actor_loss(batch)[0])
    assert averse > neutral


def test_trainer_uses_a_loss_subclass():
    trainer = run_training(dict(loss=partial(cvar_actor_loss.CVaRLoss, risk_level=0.5)))
    assert trainer.loss_module.risk_level == 0.5 and trainer.stepper.updates == 20
    with pytest.raises(InputError, match="loss must build"):
        make_trainer(make_tiny_config(out="other"), loss=lambda *args, **kwargs: None)
