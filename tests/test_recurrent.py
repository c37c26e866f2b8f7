"""`recurrent="gru"` through the trainer, the collectors and the saved policy."""

from contextlib import closing
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from helpers import assert_identical, make_stock_actor, make_tiny_config, read_metrics, run_training
from tensor_envs import IsaacLab2Batch, IsaacLab3Batch, NextStepBatch
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import InitTracker, TransformedEnv

from tqc_torchrl import audit_run, load_critics, load_policy, make_env, make_trainer, resume_trainer
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.envs.evaluation import run_episodes
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.recurrent import get_memory
from tqc_torchrl.policy.export import export_onnx
from tqc_torchrl.rollouts import ENV_INDEX, IS_INIT, MASK

RECURRENT = dict(recurrent="gru", recurrent_size=8, sequence_length=6, burn_in=2)
make_short_pendulum = partial(gymnasium.make, "Pendulum-v1", max_episode_steps=5)


def make_stock_collector(policy, **options):
    return Collector(make_env(make_short_pendulum, num_envs=2), policy, frames_per_batch=12, **options)


def make_vector_env():
    return gymnasium.vector.VectorWrapper(gymnasium.vector.SyncVectorEnv([make_short_pendulum] * 3))


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("recurrent") / "run"
    run_training(**RECURRENT, out=str(out), eval_episodes=2, max_episode_steps=40)
    return out


@pytest.mark.parametrize(
    ("components", "settings"),
    [
        pytest.param(dict(env=make_short_pendulum), dict(num_envs=2), id="direct"),
        pytest.param(dict(env=make_vector_env), {}, id="next-step vector env"),
        pytest.param(dict(env=partial(make_env, make_short_pendulum)), dict(num_envs=2), id="TorchRL env"),
        pytest.param(dict(collector=make_stock_collector), {}, id="stock collector"),
        *(
            pytest.param(dict(env=partial(cls, nan_env=3)), dict(action_bounds=(-1, 1)), id=cls.__name__)
            for cls in (IsaacLab2Batch, IsaacLab3Batch, NextStepBatch)
        ),
        pytest.param(
            {},
            dict(collector="process", workers=2, asynchronous=True, max_episode_steps=5),
            id="workers",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_collectors_carry_the_state_within_an_episode_only(components, settings):
    """Without noise, each action must equal that of a policy that is reset exactly where `IS_INIT` is set."""
    settings |= dict(random_frames=0, noise_scales=(0, 0), frames_per_batch=12, frames=10_000, eval_episodes=0)
    with closing(make_trainer(make_tiny_config(**RECURRENT, **settings), **components)) as trainer:
        source, policy, steps_by_env = trainer.rollout_source, trainer.policy, {}
        for _, rollout in zip(range(10), source, strict=False):
            for row in rollout:
                steps = row[row[MASK]] if MASK in row else row
                steps_by_env.setdefault(int(row[ENV_INDEX][0]), []).extend(steps.unbind(0))
    steps = [step for env_steps in steps_by_env.values() for step in env_steps]
    assert len(steps_by_env) < sum(int(step[IS_INIT]) for step in steps) < len(steps)
    for step in steps:
        if step[IS_INIT]:
            policy.reset()
        action = policy.act_on_fields([step[field.key].numpy() for field in policy.fields])
        np.testing.assert_allclose(action, step["action"], atol=1e-5)


def test_resume_in_mid_episode_is_bit_identical():
    settings = RECURRENT | dict(num_envs=2, schedule="constant", n_step=2, max_episode_steps=60, eval_every=100)
    expected = run_training(**settings, out="whole")
    run_training(**settings, frames=200)
    (actual := resume_trainer("run", frames=300)).train()
    assert_identical(actual.loss_module.state_dict(), expected.loss_module.state_dict())
    assert_identical(actual.replay.state_dict()["columns"], expected.replay.state_dict()["columns"])
    assert read_metrics("run")[-1] == read_metrics("whole")[-1]


def test_saved_policy_remembers_until_reset(run):
    policy, observations = load_policy(run), np.random.default_rng(0).normal(size=(4, 3, 3))
    actions = [policy.act(observation) for observation in observations]
    assert not np.allclose(policy.act(observations[0]), actions[0])
    with pytest.raises(InputError, match="reset"):
        policy.act(observations[0, 0])
    policy.reset()
    single_actions = [policy.act(observation[1]) for observation in observations]
    np.testing.assert_allclose(single_actions, np.array(actions)[:, 1], atol=1e-5)


def test_policy_as_tensordict_module_resets_at_is_init(run):
    policy, env = load_policy(run), make_env(make_short_pendulum, seed=0)
    with pytest.raises(InputError, match="InitTracker"):
        env.rollout(2, policy)
    rollout = TransformedEnv(env, InitTracker()).rollout(12, policy, break_when_any_done=False)
    policy.reset()
    np.testing.assert_allclose([policy.act(row) for row in rollout["observation"][5:10]], rollout["action"][5:10], 1e-4)


@pytest.mark.slow
def test_onnx_takes_and_returns_the_state(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    export_onnx(policy := load_policy(run), "policy.onnx")
    session, state = onnxruntime.InferenceSession("policy.onnx"), np.zeros((3, 8), np.float32)
    for observation in np.random.default_rng(0).standard_normal((5, 3, 3), np.float32):
        inputs = {"observation": observation, "recurrent_state": state}
        action, state = session.run(["action", "next_recurrent_state"], inputs)
        np.testing.assert_allclose(action, policy.act(observation), atol=1e-5)


def test_evaluation_episodes_are_independent(run):
    policy, envs = load_policy(run), EnvFactory(make_short_pendulum).create_group()
    assert run_episodes(envs, policy, 2, seed=0).returns[1] == run_episodes(envs, policy, 1, seed=1).returns[0]
    assert evaluate_run(run, 1).lengths.tolist() == [40]


def test_gru_reads_no_critic_only_key_and_is_trained():
    settings = dict(action_bounds=(-1, 1), critic_only_keys=("critic",), prioritized=True, eval_episodes=0)
    trainer = make_trainer(make_tiny_config(**RECURRENT, **settings), env=IsaacLab3Batch)
    memory = get_memory(trainer.loss_module.actor_network)
    initial_weight = memory.state_weight.detach().clone()
    trainer.train()
    assert memory.input_layer.in_features == 4 + 1 and not torch.equal(memory.state_weight, initial_weight)
    assert load_policy("run").act({"policy": np.zeros(4)}).shape == (1,)


def test_gru_combines_with_a_backbone_and_stacks():
    settings = RECURRENT | dict(sequence_length=1, burn_in=0, frame_stack=2, stack_actions=True, max_episode_steps=9)
    backbone = partial(torch.nn.Linear, out_features=5)
    assert run_training(dict(backbone=backbone), **settings, frames=150).learner.updates
    assert load_policy("run", backbone=backbone).act(np.zeros(3)).shape == (1,)


@pytest.mark.parametrize(
    ("settings", "components", "message"),
    [
        (dict(hindsight=True), {}, "hindsight"),
        (dict(auto_drop=True), {}, "auto_drop"),
        (dict(recurrent="none"), {}, "sequence_length requires recurrent"),
        (dict(burn_in=-1), {}, "burn_in must be at least 0"),
        ({}, dict(actor=make_stock_actor()), "built-in actor"),
        ({}, dict(replay_buffer=ReplayBuffer(storage=LazyTensorStorage(100))), "replay_buffer"),
        ({}, dict(collector=partial(make_stock_collector, track_traj_ids=False)), "track_traj_ids"),
    ],
)
def test_unsupported_combinations_are_refused(settings, components, message):
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(**RECURRENT | settings), **components)


@pytest.mark.parametrize("function", [audit_run, load_critics])
def test_single_step_analyses_are_refused(run, function):
    with pytest.raises(InputError, match="recurrent runs"):
        function(run)


def test_init_from_inherits_the_gru(run):
    with closing(make_trainer(make_tiny_config(init_from=str(run)))) as trainer:
        assert get_memory(trainer.loss_module.actor_network).feature_size == 8
