"""`TQCLoss` with TorchRL's recurrent modules, on slices from `SliceSampler`."""

import copy

import pytest
import torch
from helpers import attach_updater, make_normalized_loss, make_random_batch, sum_losses
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, SliceSampler, TensorDictReplayBuffer
from torchrl.envs import InitTracker, TransformedEnv
from torchrl.modules import GRUModule, LSTMModule, ProbabilisticActor, TanhNormal

from tqc_torchrl import QuantileCritic, TQCLoss, TQCStepper, make_env
from tqc_torchrl.rollouts import MASK


def make_loss_and_buffer(module_class, **sampler_options):
    """The actor has almost no noise, so the loss must reproduce the collected actions."""
    torch.manual_seed(0)
    rnn, head = module_class(3, 8, in_key="observation", out_key="features"), nn.Linear(8, 1)
    head.weight.data *= 5
    scale_module = TensorDictModule(lambda loc: torch.full_like(loc, 1e-5), ["loc"], ["scale"])
    network = TensorDictSequential(rnn, TensorDictModule(head, ["features"], ["loc"]), scale_module)
    actor = ProbabilisticActor(network, ["loc", "scale"], distribution_class=TanhNormal)
    env = TransformedEnv(make_env("Pendulum-v1", max_episode_steps=9, seed=0), InitTracker())
    env.append_transform(rnn.make_tensordict_primer())
    sampler = SliceSampler(traj_key=("collector", "traj_ids"), **sampler_options)
    buffer = TensorDictReplayBuffer(storage=LazyTensorStorage(50), sampler=sampler, batch_size=24)
    buffer.extend(next(iter(Collector(env, actor, frames_per_batch=31))))
    critic = QuantileCritic(3, 1, num_critics=2, num_quantiles=5, hidden_sizes=[8])
    return attach_updater(TQCLoss(actor, critic, alpha_init=1e-9)), buffer, rnn


@pytest.mark.parametrize("module_class", [GRUModule, LSTMModule])
@pytest.mark.parametrize("layout", ["flat", "batch_time"])
def test_slices_equal_single_steps_with_their_stored_state(module_class, layout):
    loss, buffer, _ = make_loss_and_buffer(module_class, slice_len=6, strict_length=False, output_layout=layout)
    batch = buffer.sample()
    mask = batch.get(MASK, torch.ones(batch.shape, dtype=torch.bool)).reshape(batch.shape)
    stored = batch.clone()
    torch.testing.assert_close(loss.sample_action(batch)[0]["action"][mask], batch["action"][mask], atol=2e-3, rtol=0)
    single_steps = batch[mask].exclude(MASK).unsqueeze(1)
    expected = loss.compute_target(single_steps).squeeze(1)
    torch.testing.assert_close(loss.compute_target(batch)[mask], expected, atol=2e-4, rtol=0)
    assert loss(batch)["loss_qvalue"].item() == pytest.approx(loss(single_steps)["loss_qvalue"].item(), rel=1e-3)
    assert (batch.exclude("td_error") == stored).all()


@pytest.mark.parametrize("module_class", [GRUModule, LSTMModule])
def test_stepper_trains_the_recurrent_weights(module_class):
    loss, buffer, rnn = make_loss_and_buffer(module_class, slice_len=6)
    initial_weights = copy.deepcopy(list(rnn.parameters()))
    TQCStepper(loss, replay_buffer=buffer, batch_size=24, policy_delay=2, compile=False).update_from_replay(3)
    assert not any(map(torch.equal, initial_weights, rnn.parameters()))


def test_padding_reaches_neither_the_loss_nor_the_batch_norm_statistics():
    losses = [loss := attach_updater(make_normalized_loss()), copy.deepcopy(loss)]
    batch, mask = make_random_batch(4, 6), torch.arange(6) < torch.tensor([[6], [1], [3], [5]])
    batch["action_noise"], batch["next", "action_noise"] = torch.randn(2, 4, 6, 2)
    batch["observation"][~mask] += 30
    results = []
    for loss, inputs in zip(losses, (batch.clone().set(MASK, mask), batch[mask]), strict=True):
        total = sum_losses(loss(inputs))
        results.append([total, torch.autograd.grad(total, list(loss.parameters())), dict(loss.named_buffers())])
    torch.testing.assert_close(*results)
