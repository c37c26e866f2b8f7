import numpy as np
import pytest
import torch
from helpers import ACTION_SIZE, OBSERVATION_SIZE, attach_updater, make_random_batch, make_tiny_config, run_training
from tensordict import TensorDict

from tqc_torchrl import QuantileCritic, TQCLoss, load_policy, make_actor, make_trainer
from tqc_torchrl.errors import InputError


def scale_to_unit_rms(features):
    return torch.nn.functional.rms_norm(features, features.shape[-1:], eps=1e-5)


def test_actor_matches_an_explicit_residual_network():
    actor, observation = make_actor(3, 2, hidden_sizes=[5], residual_blocks=2, norm="layer"), torch.randn(7, 3)
    assert [layer.out_features for layer in actor.layers] == [5, 20, 5, 20, 5, 4]
    units = [torch.nn.Sequential(*pair, torch.nn.ReLU()) for pair in zip(actor.layers, actor.norms, strict=False)]
    features = units[0](observation)
    features = features + units[2](units[1](features))
    features = features + units[4](units[3](features))
    expected = actor.layers[-1](scale_to_unit_rms(features))[:, :2].tanh().detach()
    torch.testing.assert_close(actor.act([observation]), expected)
    act = actor.create_numpy_policy()
    np.testing.assert_allclose(act([observation.numpy()]), expected, atol=1e-5)
    np.testing.assert_allclose(act([observation[0].numpy()]), expected[0], atol=1e-5)


def test_critic_with_zeroed_blocks_passes_its_first_layer_through():
    critic = QuantileCritic(3, 2, num_critics=2, num_quantiles=4, hidden_sizes=[5], residual_blocks=1)
    first, _, last_in_block, output = critic.module.layers
    for parameter in last_in_block.parameters():
        parameter.data.zero_()
    batch = TensorDict(observation=torch.randn(7, 3), action=torch.rand(7, 2), batch_size=[7])
    rows = torch.cat([batch["observation"], batch["action"]], -1).expand(2, -1, -1)
    expected = output(scale_to_unit_rms(first(rows).relu())).transpose(0, 1)
    torch.testing.assert_close(critic(batch)["state_action_value"], expected)


@pytest.mark.parametrize("norm", ["none", "layer", "batch", "floored_batch"])
def test_input_norm_tracks_statistics_with_any_hidden_norm(norm):
    critic = QuantileCritic(OBSERVATION_SIZE, ACTION_SIZE, hidden_sizes=[5], norm=norm, input_norm=True)
    batch = make_random_batch(64)
    batch["observation"] = batch["next", "observation"] = batch["observation"] + 50
    attach_updater(TQCLoss(make_actor(OBSERVATION_SIZE, ACTION_SIZE, hidden_sizes=[5]), critic))(batch)
    expected = 0.1 * batch["observation"].mean(0)  # One step from 0, with a momentum of 0.1.
    torch.testing.assert_close(critic.module.input_norm.mean[0, 0, :OBSERVATION_SIZE], expected)


def test_input_that_was_constant_in_training_has_a_bounded_effect():
    critic = QuantileCritic(1, 1, hidden_sizes=[5], input_norm=True)
    critic.module.input_norm.variance[..., 0] = 0
    batch = TensorDict(observation=torch.tensor([[0.1], [10.0]]), action=torch.zeros(2, 1), batch_size=[2])
    torch.testing.assert_close(*critic(batch)["state_action_value"])


@pytest.mark.parametrize("settings", [{}, {"env": "GuessFromImage-v0"}, {"recurrent": "gru"}], ids=str)
def test_preset_normalizes_inputs_unless_the_critics_train_a_shared_encoder(settings):
    assert make_trainer(make_tiny_config(**settings)).config.critic_input_norm == (not settings)


def test_trained_blocks_are_projected_and_saved_in_the_policy():
    trainer = run_training(critic_blocks=1, actor_blocks=2, average_policy=False)
    actor, critic = trainer.loss_module.actor_network, trainer.loss_module.qvalue_network.module
    assert (len(actor.layers), len(critic.layers)) == (6, 4)
    for layer in (*actor.layers[:-1], *critic.layers[:-1]):
        torch.testing.assert_close(layer.weight.norm(dim=1), torch.ones_like(layer.weight.sum(1)))
    observations = torch.randn(5, 3)
    expected = actor.act([observations]).detach()
    np.testing.assert_allclose(load_policy("run").act(observations.numpy()), expected, atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda: make_actor(3, 1, residual_blocks=-1),
        lambda: QuantileCritic(3, 1, hidden_sizes=[], residual_blocks=1),
        lambda: make_trainer(make_tiny_config(actor_hidden=(), actor_blocks=1)),
    ],
)
def test_invalid_block_counts_are_refused(build):
    with pytest.raises(InputError, match="_blocks"):
        build()
