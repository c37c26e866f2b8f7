import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.collectors import Collector
from torchrl.data import Bounded
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type

from tqc_torchrl import ObservationEncoder, QuantileCritic, make_actor, make_env
from tqc_torchrl.precision import use_onednn_matmul


@pytest.mark.parametrize("seed", range(10))
def test_actor_support_equals_the_action_box(seed):
    generator = np.random.default_rng(seed)
    low = generator.normal(size=(2, 3)) * 10.0 ** generator.integers(-2, 3)
    box = spaces.Box(low, low + generator.uniform(0.1, 5, (2, 3)), dtype=np.float64)
    batch = TensorDict(observation=100 * torch.randn(2000, 4), batch_size=2000)
    actions = make_actor(4, box, hidden_sizes=[])(batch)["action"].detach().double().numpy()
    assert (actions >= box.low).all() and (actions <= box.high).all()
    np.testing.assert_allclose([actions.min(0), actions.max(0)], [box.low, box.high], atol=1e-4)


def test_log_prob_matches_the_sampled_actions():
    actor = make_actor(4, Bounded(torch.tensor([0.0, -3]), torch.tensor([100.0, -2])))
    batch = TensorDict(observation=torch.randn(50, 4), batch_size=50)
    action, log_prob = actor.sample([batch["observation"]])
    assert_close(log_prob, actor.get_dist(batch).log_prob(action) + np.log(50 * 0.5), atol=1e-2, rtol=0)


def test_actor_follows_the_exploration_type():
    actor, batch = make_actor(4, 2), TensorDict(observation=torch.zeros(9, 4), batch_size=9)
    assert len(actor(batch)["action"].unique(dim=0)) == 9
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        assert_close(actor(batch)["action"], actor.get_dist(batch).deterministic_sample)


def test_torchrl_collector_accepts_a_policy_device():
    env = GymEnv("Pendulum-v1")
    actor = make_actor(env.observation_spec, env.action_spec)
    batch = next(iter(Collector(env, actor, frames_per_batch=5, policy_device="cpu")))
    assert len(batch["action"].unique()) == 5


def test_batched_env_specs_are_reduced_to_one_env():
    env = make_env("HalfCheetah-v5", num_envs=3)
    specs = env.observation_spec, env.action_spec
    rollout = env.rollout(2, make_actor(*specs))
    assert rollout["action"].shape == (3, 2, 6)
    assert QuantileCritic(*specs, hidden_sizes=[8])(rollout)["state_action_value"].shape == (3, 2, 5, 25)


def test_critics_are_independent_and_each_layer_is_one_matmul():
    critic = QuantileCritic(4, 2, num_critics=3, hidden_sizes=[8, 8])
    with torch.profiler.profile() as profile:
        atoms = critic(torch.randn(5, 4), torch.randn(5, 2))
    assert [event.name for event in profile.events() if event.cpu_parent is None].count("aten::bmm") == 3
    atoms[:, 1].sum().backward()
    assert all(weight.grad[1].any() and not weight.grad[[0, 2]].any() for weight in critic.parameters())


def test_normalizer_matches_the_observed_moments_in_any_units():
    rows = torch.randn(300, 4) * torch.tensor([1e-6, 1, 1e5, 0]) + torch.tensor([0, -40, 1e6, 7.3])
    encoder = ObservationEncoder(4, normalize=True)
    for chunk in rows.split([1, 120, 179]):
        encoder.observe(TensorDict(observation=chunk, batch_size=len(chunk)))
    expected = ((rows.double() - rows.double().mean(0)) / rows.double().std(0, correction=0)).float()
    assert_close(encoder(rows)[:, :3], expected[:, :3], atol=1e-4, rtol=0)
    assert not encoder(rows)[:, 3].any()


def test_discrete_fields_are_one_hot_encoded():
    encoder = ObservationEncoder(spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiDiscrete([2, 3])]))
    assert encoder(torch.tensor(0), torch.tensor([1, 2])).tolist() == [0, 1, 0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("shape", [(2, 256, 256), (5, 64, 23), (2, 1024, 512)])
def test_onednn_matmul_keeps_float32_precision(shape):
    left, right = torch.randn(shape), torch.randn(shape).mT
    before = torch.backends.mkldnn.matmul.fp32_precision
    with use_onednn_matmul():
        product = left @ right
    assert_close(product.double(), left.double() @ right.double(), atol=1e-3, rtol=0)
    assert torch.backends.mkldnn.matmul.fp32_precision == before
