"""Worked examples of the loss, and its behavior with users' TorchRL modules."""

import math

import pytest
import torch
from helpers import (
    ACTION_SIZE,
    OBSERVATION_SIZE,
    attach_updater,
    clone_tensors,
    get_changed_parameters,
    make_loss,
    make_random_batch,
    make_stock_actor,
    make_stock_critic,
    sum_losses,
)
from tensordict import TensorDict
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close
from torchrl.data import Bounded
from torchrl.modules import MLP
from torchrl.objectives import HardUpdate, SoftUpdate

from tqc_torchrl import ObservationEncoder, PolyakUpdate, QuantileCritic, TQCLoss, TQCStepper, make_actor
from tqc_torchrl.errors import InputError

CRITIC_INPUT_SIZE = OBSERVATION_SIZE + ACTION_SIZE


def call_seeded(function, *arguments):
    torch.manual_seed(1)
    return function(*arguments)


def make_linear_loss(biases, slopes, **settings):
    """Critics z = bias + slope * a, and an almost deterministic actor a = tanh(theta * s)."""
    critic, actor = (
        QuantileCritic(1, 1, num_critics=2, num_quantiles=3, hidden_sizes=[]),
        make_actor(1, 1, hidden_sizes=[]),
    )
    with torch.no_grad():
        critic.module.layers[0].bias.copy_(torch.tensor(biases).view(2, 1, 3))
        critic.module.layers[0].weight.zero_()[:, 1] = torch.tensor(slopes).view(2, 3)
        actor.layers[0].weight.zero_()
        actor.layers[0].bias.copy_(torch.tensor([0.0, -15.0]))
    next_step = dict(observation=torch.ones(1, 1), reward=torch.ones(1, 1), terminated=torch.tensor([[False]]))
    batch = TensorDict(observation=torch.full((1, 1), 2.0), action=torch.zeros(1, 1), next=next_step, batch_size=1)
    return attach_updater(TQCLoss(actor, critic, top_quantiles_to_drop_per_net=1, **settings)), batch


def test_worked_target_pools_before_truncating():
    loss, batch = make_linear_loss([4.0, 5, 7, 6, 8, 12], [0.0] * 6, alpha_init=0.2)
    loss.make_value_estimator(gamma=0.9)
    log_prob = call_seeded(loss.actor_network.sample, [batch["next", "observation"]])[1]
    expected = 1 + 0.9 * (torch.tensor([[4.0, 5, 6, 7]]) - 0.2 * log_prob)
    assert_close(call_seeded(loss.compute_target, batch), expected)


def test_worked_actor_gradient_uses_every_atom(maybe_compile):
    loss, batch = make_linear_loss([4.0, 5, 7, 6, 8, 12], [0.2, 0.4, 0.6, 0.3, 0.5, 0.4], alpha_init=1e-12)
    maybe_compile(loss)(batch)["loss_actor"].backward()
    assert loss.actor_network.layers[0].weight.grad[0, 0].item() == pytest.approx(-0.8, abs=1e-5)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_critic_learns_a_return_distribution(compile):
    count = 256
    action = torch.tensor([-1.0, 1.0]).repeat_interleave(count // 2).view(-1, 1)
    reward = torch.where(action < 0, 6.0, 12.0 * (torch.arange(count).view(-1, 1) % 2))
    state = torch.zeros(count, 1)
    next_step = dict(observation=state, reward=reward, terminated=torch.ones(count, 1, dtype=torch.bool))
    batch = TensorDict(observation=state, action=action, next=next_step, batch_size=count)
    critic = QuantileCritic(1, 1, num_critics=2, num_quantiles=10, hidden_sizes=[32])
    loss = TQCLoss(make_actor(1, 1, hidden_sizes=[]), critic)
    stepper = TQCStepper(loss, torch.optim.Adam(loss.parameters(), 0.03), compile=compile)
    for _ in range(400):
        stepper.update(batch)
    assert stepper.is_compiled == compile
    deterministic, stochastic = loss.quantiles(batch[[0, -1]]).unbind(1)
    assert (deterministic - 6).abs().max() < 0.2
    assert stochastic.mean().item() == pytest.approx(6, abs=0.4)
    assert stochastic[:, :3].abs().max() < 0.6 and (stochastic[:, -3:] - 12).abs().max() < 0.6


@pytest.mark.parametrize(("target", "direction"), [(100.0, 1), (-100.0, -1)])
def test_alpha_moves_towards_the_entropy_target(target, direction):
    loss = make_loss(target_entropy=target)
    TQCStepper(loss, compile=False).update(make_random_batch(8))
    assert loss.log_alpha.sign() == direction


@pytest.mark.parametrize(("low", "high"), [(-0.4, 0.4), (-0.1, 0.1), (0.0, 100.0)])
def test_learning_is_invariant_to_the_action_box(low, high):
    def train_in_box(low, high):
        torch.manual_seed(0)
        loss, batch = make_loss(Bounded(low, high, (ACTION_SIZE,))), make_random_batch(32)
        batch["action"] = low + (high - low) * (batch["action"] + 1) / 2
        stepper = TQCStepper(loss, torch.optim.SGD(loss.parameters(), 0.02), compile=False)
        return [stepper.update(batch) for _ in range(30)][-1]

    assert_close(train_in_box(low, high).to_dict(), train_in_box(-1.0, 1.0).to_dict(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("spec", [None, Bounded(0.0, 100.0, (8, ACTION_SIZE))], ids=["actor spec", "batched env spec"])
def test_custom_actor_entropy_refers_to_the_unit_box(spec):
    def compute_outputs(low, high, spec):
        torch.manual_seed(0)
        loss = attach_updater(TQCLoss(make_stock_actor(low=low, high=high), make_stock_critic(), action_spec=spec))
        return loss(make_random_batch(5)).select("entropy", "loss_alpha").to_dict(), loss.target_entropy

    assert_close(compute_outputs(0.0, 100.0, spec), compute_outputs(-1.0, 1.0, None))
    assert compute_outputs(0.0, 100.0, spec)[1] == -ACTION_SIZE


@pytest.mark.parametrize("invalid_value", [math.nan, math.inf, 3e38])
@pytest.mark.parametrize("use_custom_modules", [False, True])
def test_non_finite_terminal_observation_is_ignored(invalid_value, use_custom_modules):
    head = nn.Sequential(nn.Linear(CRITIC_INPUT_SIZE, 8), nn.BatchNorm1d(8), nn.Linear(8, 5))
    loss = (
        attach_updater(TQCLoss(make_stock_actor(), make_stock_critic(head=head))) if use_custom_modules else make_loss()
    )
    batch = make_random_batch(16, terminated=0.5)
    terminated, expected = batch["next", "terminated"].view(-1), call_seeded(loss.compute_target, batch)
    batch["next", "observation"][terminated] = invalid_value
    target = call_seeded(loss.compute_target, batch)
    assert torch.equal(target, expected) and (target[terminated] == batch["next", "reward"][terminated]).all()
    sum_losses(loss(batch)).backward()
    assert all(weight.grad.isfinite().all() for weight in loss.parameters())


def test_truncated_transition_bootstraps():
    loss, batch = make_loss(), make_random_batch(8, terminated=0)
    continuing_target = call_seeded(
        loss.compute_target, batch.set(("next", "done"), torch.zeros(8, 1, dtype=torch.bool))
    )
    truncated_target = call_seeded(loss.compute_target, batch.set(("next", "done"), torch.ones(8, 1, dtype=torch.bool)))
    assert torch.equal(truncated_target, continuing_target) and (truncated_target != batch["next", "reward"]).all()


def test_custom_initialization_is_preserved_and_members_differ():
    layer = nn.Linear(CRITIC_INPUT_SIZE, CRITIC_INPUT_SIZE)
    nn.init.orthogonal_(layer.weight)
    nn.init.zeros_(layer.bias)
    loss = TQCLoss(make_stock_actor(), make_stock_critic(head=layer), num_qvalue_nets=3)
    weights = loss.qvalue_network_params["module", "head"]
    assert_close(weights["weight"] @ weights["weight"].mT, torch.eye(CRITIC_INPUT_SIZE).expand(3, -1, -1))
    assert torch.equal(weights["weight"][0], layer.weight) and not weights["bias"].any()
    assert len(loss.quantiles(make_random_batch(4)).flatten(1).unique(dim=0)) == 3


def test_quantiles_come_from_the_trained_critics():
    loss, batch = (
        TQCLoss(make_stock_actor(), make_stock_critic(), num_qvalue_nets=2),
        make_random_batch(3, 4, terminated=1),
    )
    batch["next", "reward"].fill_(3.0)
    stepper = TQCStepper(loss, torch.optim.Adam(loss.parameters(), 0.03), compile=False)
    for _ in range(150):
        stepper.update(batch)
    assert_close(loss.quantiles(batch), torch.full((2, 3, 4, 5), 3.0), atol=0.2, rtol=0)


def make_batch_norm_loss():
    head = nn.Sequential(nn.BatchNorm1d(CRITIC_INPUT_SIZE, momentum=1.0), nn.Linear(CRITIC_INPUT_SIZE, 5))
    return TQCLoss(
        make_stock_actor(trunk=nn.BatchNorm1d(OBSERVATION_SIZE)), make_stock_critic(head=head), num_qvalue_nets=2
    )


def test_only_replayed_transitions_update_running_statistics():
    loss, batch = attach_updater(make_batch_norm_loss()), make_random_batch(16)
    before = clone_tensors(loss)
    loss.compute_target(batch), loss.quantiles(batch)
    assert not any(get_changed_parameters(loss, before))
    loss(batch)
    key = ("module", "head", "0", "running_mean")
    expected = torch.cat([batch["observation"], batch["action"]], -1).mean(0).expand(2, -1)
    assert_close(loss.qvalue_network_params[key], expected)
    loss.updater.step()
    assert_close(loss.target_qvalue_network_params[key], expected)


@pytest.mark.parametrize("updater", [PolyakUpdate, lambda loss: SoftUpdate(loss, tau=0.1), HardUpdate])
def test_targets_use_current_statistics_with_any_updater(updater):
    loss, batch = make_batch_norm_loss(), make_random_batch(16, terminated=0)
    updater(loss)
    before = call_seeded(loss.eval().compute_target, batch)
    loss.qvalue_network_params["module", "head", "0", "running_mean"].add_(5)
    assert not torch.allclose(call_seeded(loss.compute_target, batch), before)


def test_eval_mode_propagates_to_the_networks():
    head = MLP(CRITIC_INPUT_SIZE, 5, num_cells=[16], dropout=0.5)
    loss, batch = TQCLoss(make_stock_actor(), make_stock_critic(head=head)), make_random_batch(4)
    assert not torch.equal(loss.quantiles(batch), loss.quantiles(batch))
    loss.eval()
    assert torch.equal(loss.quantiles(batch), loss.quantiles(batch)) and not loss.actor_network.training


def make_shared_trunk_loss(**settings):
    trunk = nn.Linear(OBSERVATION_SIZE, OBSERVATION_SIZE)
    return TQCLoss(make_stock_actor(trunk), make_stock_critic(trunk=trunk), **settings)


def make_multi_head_loss():
    trunk = nn.Linear(OBSERVATION_SIZE, OBSERVATION_SIZE)
    return TQCLoss(make_stock_actor(), [make_stock_critic(trunk=trunk) for _ in range(3)])


class Uncompilable(nn.Module):
    @torch.compiler.disable
    def forward(self, observation):
        return observation.sin()


LOSS_FACTORIES = {
    "graph break": lambda: TQCLoss(make_stock_actor(Uncompilable()), make_stock_critic(trunk=Uncompilable())),
    "dropout": lambda: TQCLoss(
        make_stock_actor(), make_stock_critic(head=MLP(CRITIC_INPUT_SIZE, 5, num_cells=[16], dropout=0.1))
    ),
    "list": lambda: TQCLoss(make_stock_actor(), [make_stock_critic() for _ in range(3)]),
    "lazy": lambda: TQCLoss(
        make_stock_actor(nn.LazyLinear(OBSERVATION_SIZE)), make_stock_critic(head=MLP(out_features=5))
    ),
    "copied trunk": make_shared_trunk_loss,
    "actor's trunk": lambda: make_shared_trunk_loss(separate_losses=True),
    "critics' trunk": make_multi_head_loss,
    "no vmap": lambda: TQCLoss(make_stock_actor(), make_stock_critic(), deactivate_vmap=True),
    "spectral norm": lambda: TQCLoss(
        make_stock_actor(), make_stock_critic(head=spectral_norm(nn.Linear(CRITIC_INPUT_SIZE, 5))), num_qvalue_nets=2
    ),
}
SLOW_COMPILE_CASES = ["lazy", "actor's trunk", "graph break", "spectral norm"]


def check_gradients_and_targets(loss, batch, updater):
    expected_parameters = {
        "loss_actor": set(loss.actor_network_params.parameters()),
        "loss_qvalue": set(loss.qvalue_network_params.parameters()),
        "loss_alpha": {loss.log_alpha},
    }
    optimizer, updater = torch.optim.SGD(loss.parameters(), 0.1), updater(loss)
    for name, expected in expected_parameters.items():
        optimizer.zero_grad()
        loss(batch)[name].backward()
        assert {weight for weight in loss.parameters() if weight.grad is not None and weight.grad.any()} == expected
    assert sum(map(len, expected_parameters.values())) == len(list(loss.parameters()))
    targets = nn.ModuleList(group for name, group in loss.named_children() if name.startswith("target_"))
    storages = {weight.untyped_storage().data_ptr() for weight in loss.parameters()}
    assert not storages & {tensor.untyped_storage().data_ptr() for tensor in targets.buffers()}
    before = clone_tensors(targets)
    sum_losses(loss(batch)).backward()
    optimizer.step()
    assert not any(get_changed_parameters(targets, before))
    updater.step()
    return get_changed_parameters(targets, before)


@pytest.mark.parametrize("updater", [PolyakUpdate, lambda loss: SoftUpdate(loss, tau=0.1)], ids=["polyak", "torchrl"])
@pytest.mark.parametrize("case", [case for case in LOSS_FACTORIES if case != "spectral norm"])
def test_each_loss_trains_only_its_own_parameters(case, updater):
    loss, batch = LOSS_FACTORIES[case](), make_random_batch(8)
    assert all(check_gradients_and_targets(loss, batch, updater))
    assert len(loss.quantiles(batch).flatten(1).unique(dim=0)) == loss.num_qvalue_nets


@pytest.mark.parametrize(
    "case", ["dropout", *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW_COMPILE_CASES)]
)
def test_custom_modules_train_compiled(case, monkeypatch):
    # Tracing is under test here, so skip code generation.
    compile_function = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **_: compile_function(function, backend="aot_eager"))
    loss, batch = LOSS_FACTORIES[case](), make_random_batch(8)
    stepper = TQCStepper(loss)
    stepper.update(batch)
    before = [weight.clone() for weight in loss.parameters()]
    stepper.update(batch)
    assert stepper.is_compiled
    assert not any(torch.equal(old, new) for old, new in zip(before, loss.parameters(), strict=True))


def test_only_the_critic_loss_trains_a_shared_image_encoder():
    encoder = ObservationEncoder(Bounded(0, 255, (16, 16, 3), dtype=torch.uint8))
    loss = TQCLoss(
        make_actor(encoder, ACTION_SIZE), QuantileCritic(encoder, ACTION_SIZE, num_critics=2, hidden_sizes=[16])
    )
    batch = make_random_batch(8)
    for key in ("observation", ("next", "observation")):
        batch[key] = torch.randint(0, 256, (8, 16, 16, 3), dtype=torch.uint8)
    is_changed = check_gradients_and_targets(loss, batch, PolyakUpdate)
    assert set(encoder.parameters()) < set(loss.qvalue_network_params.parameters())
    assert sum(is_changed) == len(list(loss.qvalue_network_params.parameters()))

    def compute_separately(batch):
        return {"loss_qvalue": loss.qvalue_v2_loss(batch)[0], "loss_actor": loss.actor_loss(batch)[0]}

    forward_calls = []
    encoder.field_encoders[0].layers.register_forward_hook(lambda *_: forward_calls.append(1))
    joint_losses = call_seeded(loss, batch).select("loss_qvalue", "loss_actor").to_dict()
    assert len(forward_calls) == 3  # One for s; for s', one with the online and one with the target weights.
    assert_close(joint_losses, call_seeded(compute_separately, batch))


@pytest.mark.parametrize("drop", [-1, 5])
@pytest.mark.parametrize("use_custom_critic", [False, True])
def test_invalid_drop_count_error_names_the_range(drop, use_custom_critic):
    settings = dict(top_quantiles_to_drop_per_net=drop)
    with pytest.raises(InputError, match=r"must be from 0 to (4|one less)"):
        loss = (
            attach_updater(TQCLoss(make_stock_actor(), make_stock_critic(), **settings))
            if use_custom_critic
            else make_loss(**settings)
        )
        loss(make_random_batch(2))


def test_zero_drop_count_keeps_every_atom():
    assert make_loss(top_quantiles_to_drop_per_net=0).compute_target(make_random_batch(3)).shape == (3, 10)


def test_transition_with_zero_priority_weight_has_no_gradient():
    loss, batch = make_loss(), make_random_batch(2, terminated=0)
    batch["priority_weight"] = torch.tensor([1.0, 0.0])
    observation = batch["observation"].requires_grad_()
    sum_losses(loss(batch)).backward()
    assert observation.grad[0].all() and not observation.grad[1].any()


def test_mismatched_critics_are_rejected():
    with pytest.raises(InputError, match="is 3, but 2"):
        make_loss(num_qvalue_nets=3)
    with pytest.raises(InputError, match="same layers"):
        TQCLoss(make_stock_actor(), [make_stock_critic(5), make_stock_critic(6)])


def test_polyak_update_interpolates_by_tau():
    loss = make_loss()
    key = ("module", "layers", "0", "weight")
    start = loss.qvalue_network_params[key].detach().clone()
    updater = PolyakUpdate(loss, tau=0.25)
    loss.qvalue_network_params[key].data.add_(1)
    updater.step()
    assert_close(loss.target_qvalue_network_params[key], start + 0.25)
