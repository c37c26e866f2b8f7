"""Training, acting and exporting with each supported observation and action space."""

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from helpers import make_tiny_config, read_metrics, run_training
from torchrl.collectors import Collector
from torchrl.envs import GymEnv
from torchrl.envs.utils import check_env_specs
from toy_envs import AnySpaces, GuessFromImage, make_box

from tqc_torchrl import load_policy, make_env, make_trainer
from tqc_torchrl.errors import InputError
from tqc_torchrl.policy.export import export_onnx


def make_uint8_box(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


MIXED_SPACE = spaces.Dict(
    action=make_box(-1, 1, 2),
    arm=spaces.Dict(joints=spaces.Box(-1, 1, (2, 3), np.float64), mode=spaces.Discrete(3, start=-1)),
    pair=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([2, 4])]),
    pixels=make_uint8_box(20, 18, 3),
    scalar=make_box(0, 1),
)
OBSERVATIONS = {
    "float16": spaces.Box(-1, 1, (3,), np.float16),
    "integers": spaces.Box(-5, 5, (2, 2), np.int32),
    "booleans": spaces.Box(0, 1, (3,), bool),
    "bytes": make_uint8_box(8),
    "discrete": spaces.Discrete(4),
    "image": make_uint8_box(40, 36, 3),
    "channels first": make_uint8_box(3, 16, 16),
    "grayscale": make_uint8_box(16, 16),
    "depth": make_box(0, 1, 16, 16, 1),
    "mixed": MIXED_SPACE,
}
ACTIONS = {
    "asymmetric": spaces.Box(np.array([0.1, -300]), np.array([0.7, -20]), dtype=np.float64),
    "matrix": make_box(0, 3, 2, 2),
    "scalar": make_box(0, 3),
    "locked joint": spaces.Box(np.float32([0, 1]), np.float32([2, 1])),
    "nested": spaces.Dict(wheels=make_box(-3, 3, 2), arm=spaces.Tuple([make_box(0, 1, 1), make_box(5, 6, 2, 1)])),
}
SPACES = {name: (space, None) for name, space in OBSERVATIONS.items()}
SPACES |= {f"{name} action": (None, space) for name, space in ACTIONS.items()}


@pytest.mark.parametrize("kind", SPACES)
@pytest.mark.parametrize("is_torchrl", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_supported_spaces_train_and_act(kind, is_torchrl):
    def make():
        return AnySpaces(*SPACES[kind])

    factory = (lambda: make_env(make)) if is_torchrl else make
    trainer = run_training(dict(env=factory), frames=150, normalize_observations=True)
    assert trainer.stepper.updates == 5 and read_metrics("run")[-1]["eval_return"] == "5.0"
    if not is_torchrl:
        env, policy = make(), load_policy("run")
        assert env.action_space.contains(policy.act(env.reset()[0]))
        batch = policy.act(batch_space(env.observation_space, 3).sample(), deterministic=False)
        assert batch_space(env.action_space, 3).contains(batch)


def test_scalar_spaces_work_with_a_stock_collector():
    def make():
        return AnySpaces(MIXED_SPACE, ACTIONS["scalar"])

    def collector(policy):
        return Collector(make_env(make, num_envs=2), policy, frames_per_batch=50, auto_register_policy_transforms=False)

    assert run_training(dict(env=make, collector=collector), frames=150).stepper.updates == 5


def test_make_env_matches_its_specs():
    check_env_specs(make_env(lambda: AnySpaces(MIXED_SPACE), num_envs=2))
    assert make_env("Hopper-v5").rollout(2)["observation"].dtype == torch.float32
    assert make_env("Hopper-v5", exclude_current_positions_from_observation=False).reset()["observation"].shape == (12,)


@pytest.mark.parametrize(
    ("observation", "action", "message"),
    [
        (None, spaces.Discrete(3), "continuous actions"),
        (None, spaces.Box(0, 5, (2,), np.int64), "continuous actions"),
        (None, spaces.Dict(move=make_box(-1, 1, 2), grip=spaces.MultiBinary(1)), "continuous actions"),
        (None, make_box(0, np.inf, 2), "unbounded"),
        (None, make_box(-1e10, 1e10, 2), "unbounded"),
        (None, make_box(np.finfo(np.float32).min, np.finfo(np.float32).max, 2), "unbounded"),
        (
            spaces.Dict(state=make_box(0, 1, 2), mission=spaces.Text(9)),
            None,
            "'mission' is a Text.*observation_keys",
        ),
    ],
)
def test_unsupported_space_is_refused(observation, action, message):
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(), env=AnySpaces(observation, action))


def test_observation_keys_exclude_an_unsupported_space():
    env = AnySpaces(spaces.Dict(state=make_box(0, 1, 2), mission=spaces.Text(9)))
    assert run_training(dict(env=env), observation_keys=("state",)).policy.in_keys == ["state"]


def test_stacked_images_are_stored_as_uint8_and_the_policy_stacks_identically():
    def make():
        return AnySpaces(MIXED_SPACE)

    trainer = run_training(dict(env=make), frame_stack=3, frames=150)
    stored = trainer.replay_buffer[:]["next", "pixels"]
    assert (stored.dtype, stored.shape) == (torch.uint8, (150, 3, 20, 18, 3))
    env, policy = gymnasium.wrappers.FrameStackObservation(make(), 3), load_policy("run")
    for _ in range(2):
        stacked = env.reset()[0]
        policy.reset()
        for _ in range(4):
            action = policy.act(env.obs_queue[-1])
            expected = policy.act_on_fields([np.array(field.read(stacked), field.dtype) for field in policy.fields])
            np.testing.assert_array_equal(action, expected)
            stacked = env.step(action)[0]


def test_critic_only_keys_are_hidden_from_the_policy():
    trainer = run_training(env="GuessFromNestedKey-v0", critic_only_keys=("arm",))
    assert "arm/mode" in trainer.loss_module.qvalue_network.in_keys
    assert load_policy("run").act(dict(action=0.3)).shape == (1,)
    with pytest.raises(InputError, match="no part 'leg'"):
        make_trainer(make_tiny_config(env="GuessFromNestedKey-v0", critic_only_keys=("leg",), out="other"))


@pytest.mark.parametrize("env", ["GuessFromNestedKey-v0", "GuessFromImage-v0"])
@pytest.mark.slow
def test_task_is_learned_from_the_informative_field(env):
    settings = dict(frames=1_000, updates_per_frame=1, learning_rate=1e-3, initial_alpha=0.02, batch_size=32)
    run_training(env=env, critic_hidden=(64, 64), actor_hidden=(64,), eval_episodes=50, **settings)
    metrics = read_metrics("run")[-1]
    assert float(metrics["eval_success"]) > 0.95 and float(metrics["eval_return"]) > -0.2  # Without it, at best -0.7.


def test_onnx_with_nested_and_image_observations():
    run_training(dict(env=lambda: AnySpaces(MIXED_SPACE, ACTIONS["asymmetric"])), normalize_observations=True)
    policy = load_policy("run")
    export_onnx(policy, "policy.onnx")
    session = onnxruntime.InferenceSession("policy.onnx")
    for batch_size in (1, 7):
        batch = batch_space(MIXED_SPACE, batch_size).sample()
        inputs = {
            model_input.name: np.array(field.read(batch), field.dtype)
            for model_input, field in zip(session.get_inputs(), policy.fields, strict=True)
        }
        np.testing.assert_allclose(session.run(["action"], inputs)[0], policy.act(batch), atol=1e-5, rtol=1e-6)


@pytest.mark.slow
def test_image_update_compiles():
    assert run_training(dict(env=GuessFromImage), compile=True, frames=150).stepper.is_compiled


def test_float64_torchrl_env_is_stored_as_float32():
    trainer = run_training(dict(env=lambda: GymEnv("InvertedPendulum-v5")))
    assert trainer.replay_buffer[:]["observation"].dtype == torch.float32
    assert GymEnv("InvertedPendulum-v5").rollout(3, load_policy("run"))["action"].abs().max() <= 3


def test_dm_control():
    run_training(env="dm_control/cartpole-balance-v0", max_episode_steps=20)
    observation, _ = gymnasium.make("dm_control/cartpole-balance-v0").reset(seed=0)
    assert load_policy("run").act(observation).shape == (1,)
    assert 10 < float(read_metrics("run")[-1]["eval_return"]) <= 20


def test_env_kwargs_and_a_longer_time_limit_reach_the_env():
    run_training(env_kwargs=dict(g=0.0), max_episode_steps=250, frames=240)
    assert not read_metrics("run")[-1]["train_return"]
    with pytest.raises(InputError, match="unexpected keyword argument 'gravity'"):
        make_trainer(make_tiny_config(env_kwargs=dict(gravity=1), out="other"))
