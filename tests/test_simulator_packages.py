"""The real mjlab, MuJoCo Playground and ManiSkill, on their bundled tasks. Each is skipped unless it is installed."""

from contextlib import closing
from importlib.util import find_spec

import gymnasium
import numpy as np
import pytest
import torch
from helpers import make_tiny_config, read_metrics

from tqc_torchrl import make_trainer
from tqc_torchrl.cli import main
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.simulators.loading import BatchRequest
from tqc_torchrl.errors import InputError

pytestmark = pytest.mark.slow
requires_mjlab = pytest.mark.skipif(not find_spec("mjlab"), reason="requires mjlab")
requires_playground = pytest.mark.skipif(not find_spec("mujoco_playground"), reason="requires playground")
requires_maniskill = pytest.mark.skipif(not find_spec("mani_skill"), reason="requires ManiSkill and a Vulkan device")
requires_warp = pytest.mark.skipif(not find_spec("warp"), reason="requires Warp")
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")

MJLAB_TASK, PLAYGROUND_TASK = "mjlab/Mjlab-Cartpole-Balance", "playground/CartpoleBalance"
ENV_COUNT, TIME_LIMIT, STEP_COUNT = 8, 10, 25


@pytest.fixture(autouse=True)
def disable_wandb(monkeypatch):
    """mjlab imports it."""
    monkeypatch.setenv("WANDB_MODE", "disabled")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")


def build_trainer(env, **settings):
    defaults = dict(preset="parallel", num_envs=ENV_COUNT, frames=ENV_COUNT * STEP_COUNT, n_step=1)
    return make_trainer(make_tiny_config(**defaults | settings), env=env)


def assert_true_cartpole_transitions(trainer, key, time_step):
    """The cart's position must follow from its velocities in every transition, and jump only between episodes."""
    rollouts = []
    trainer.register_op("batch_process", lambda rollout: rollouts.append(rollout.cpu()))
    trainer.train()
    rollout = torch.cat(rollouts, 1)
    assert rollout["collector", "mask"].all() and not rollout["next", "terminated"].any()
    truncated = rollout["next", "truncated"][..., 0]
    assert (truncated == (torch.arange(1, STEP_COUNT + 1) % TIME_LIMIT == 0)).all()
    observation, next_observation = rollout[key], rollout["next", key]
    displacement = time_step * (observation[..., 3] + next_observation[..., 3]) / 2
    torch.testing.assert_close(next_observation[..., 0] - observation[..., 0], displacement, atol=4e-3, rtol=0)
    assert ((next_observation[:, :-1] != observation[:, 1:]).any(-1) == truncated[:, :-1]).all()
    initial_positions = observation[:, ::TIME_LIMIT, 0]
    assert len(initial_positions.unique()) == initial_positions.numel()


@requires_mjlab
def test_mjlab_keeps_final_observations():
    trainer = build_trainer(MJLAB_TASK, max_episode_steps=TIME_LIMIT)
    assert trainer.config.critic_only_keys == ("critic",)
    assert_true_cartpole_transitions(trainer, "critic", 0.05)


@requires_mjlab
@pytest.mark.parametrize(("native_autoreset", "has_transform"), [(False, False), (True, False), (False, True)])
def test_torchrl_mjlab_env_keeps_final_observations(native_autoreset, has_transform):
    from mjlab.tasks.registry import load_env_cfg
    from torchrl.envs import MJLabEnv, RewardSum

    config = load_env_cfg(task := MJLAB_TASK.partition("/")[2])
    config.episode_length_s = 0.05 * (TIME_LIMIT - 0.5)
    env = MJLabEnv(task, cfg=config, num_envs=ENV_COUNT, device="cpu", native_autoreset=native_autoreset)
    trainer = build_trainer(env.append_transform(RewardSum()) if has_transform else env)
    assert_true_cartpole_transitions(trainer, "critic", 0.05)


@requires_mjlab
def test_mjlab_humanoid_gets_joint_bounds_and_a_privileged_critic():
    with closing(build_trainer("mjlab/Mjlab-Velocity-Flat-Unitree-G1", num_envs=2)) as trainer:
        actor, rollout = trainer.policy.actor, next(iter(trainer.rollout_source))
    assert actor.in_keys == ["actor"] and rollout["collector", "mask"].all() and rollout["critic"].shape[-1] > 99
    assert (actor.box.low == -actor.box.high).all() and 0 < actor.box.high.min() < actor.box.high.max() == 3


@requires_playground
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("backend", ["jax", pytest.param("warp", marks=requires_warp)])
def test_playground_keeps_final_observations(backend, device):
    settings = dict(max_episode_steps=TIME_LIMIT, env_kwargs={"impl": backend}, log_info_keys=("reward/upright",))
    trainer = build_trainer(PLAYGROUND_TASK, device=device, **settings)
    assert trainer.collector.envs.device.type == device
    assert_true_cartpole_transitions(trainer, "observation", 0.01)
    assert 0.9 < float(read_metrics("run")[-1]["info/reward/upright"]) <= 1


@requires_playground
def test_playground_restarts_only_the_env_that_diverged():
    with closing(EnvFactory(PLAYGROUND_TASK, batch_request=BatchRequest(ENV_COUNT, "cpu"))) as factory:
        simulator, action = factory.get_probe_env(), torch.zeros(ENV_COUNT, 1)
        expected = simulator.step(action).observation.clone()
        simulator.reset(0)
        step = simulator.step(action.index_fill(0, torch.tensor(2), torch.nan))
    is_faulty = torch.arange(ENV_COUNT) == 2
    assert (step.truncated == is_faulty).all() and not step.terminated.any() and step.observation.isfinite().all()
    assert (step.observation[~is_faulty] == expected[~is_faulty]).all()


@requires_maniskill
@pytest.mark.parametrize("has_vector_wrapper", [False, True])
def test_maniskill_keeps_final_observations(has_vector_wrapper):
    """ManiSkill's CPU back end has one env. An observation starts with the positions of the arm's 7 joints."""
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    task, env_kwargs = "mani_skill.envs:PickCube-v1", dict(sim_backend="cpu", render_backend="none")
    if has_vector_wrapper:
        trainer = build_trainer(ManiSkillVectorEnv(gymnasium.make(task, **env_kwargs)), num_envs=1, frames=110)
    else:
        trainer = build_trainer(task, env_kwargs=env_kwargs, num_envs=1, frames=110)
    rollouts = []
    trainer.register_op("batch_process", rollouts.append)
    assert "eval_success" in trainer.train()
    rollout = torch.cat(rollouts, 1)[0]
    truncated = rollout["next", "truncated"][:, 0]
    assert rollout["collector", "mask"].all() and truncated.nonzero()[:, 0].tolist() == [49, 99]
    positions, next_positions = rollout["observation"][:, :7], rollout["next", "observation"][:, :7]
    assert ((next_positions[:-1] != positions[1:]).any(-1) == truncated[:-1]).all()
    assert (next_positions - positions).abs().max() < 0.12  # An action moves a joint's target by at most 0.1.


@pytest.mark.parametrize(
    "task", [pytest.param(MJLAB_TASK, marks=requires_mjlab), pytest.param(PLAYGROUND_TASK, marks=requires_playground)]
)
def test_commands_work_on_the_real_simulator(task, capsys):
    import onnxruntime

    sizes = "--batch-size 16 --critic-hidden 8 --actor-hidden 8 --no-compile --device cpu --gamma 0.5 --out run"
    for line in (
        f"train --env {task} --preset parallel --num-envs 8 --frames 160 --max-episode-steps 10 {sizes}",
        "resume run --frames 240",
        "eval run --episodes 8",
        "export run policy.onnx",
        "audit run --effort 0.25",
    ):
        main(line.split())
    output = capsys.readouterr().out
    assert "240/240 frames" in output and "over 8 episodes" in output and "cannot be restored" in output
    session = onnxruntime.InferenceSession("policy.onnx")
    (actor_input,) = session.get_inputs()
    assert session.run(None, {actor_input.name: np.zeros((3, 5), np.float32)})[0].shape == (3, 1)
    with pytest.raises(InputError, match=f"Did you mean {task}"):
        EnvFactory(task[:-1])
    with pytest.raises(InputError, match="env_kwargs"):
        EnvFactory(task, {"no_such_setting": 1})
