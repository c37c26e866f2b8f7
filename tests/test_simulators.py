"""Training on batched tensor envs: stored transitions, host reads, action bounds and the commands on such runs."""

import sys
from collections import Counter
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import make_tiny_config, read_metrics
from tensor_envs import (
    TIME_LIMIT,
    CountingBatch,
    IsaacLab2Batch,
    IsaacLab3Batch,
    ManiSkillBatch,
    ManiSkillVectorBatch,
    NextStepBatch,
    PointBatch,
    count_false_transitions,
    get_reward,
    get_terminal_step,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.envs import IsaacLabWrapper, PendulumEnv, RewardSum, TransformedEnv

from tqc_torchrl import check_env, load_policy, make_trainer, resume_trainer
from tqc_torchrl.cli import main
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.modules.parameters import get_named_tensors

SELF_RESETTING_ENVS = [IsaacLab2Batch, IsaacLab3Batch, ManiSkillVectorBatch, NextStepBatch]
ALL_ENVS = [*SELF_RESETTING_ENVS, ManiSkillBatch, CountingBatch]
requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires CUDA")


def build_trainer(env, env_count=8, step_count=24, **settings):
    defaults = dict(preset="parallel", num_envs=env_count, frames=step_count * env_count, action_bounds=(-1, 1))
    defaults |= dict(updates_per_frame=None, updates_per_step=1, random_frames=4 * env_count, gamma=0.5, n_step=3)
    return make_trainer(make_tiny_config(**defaults | settings), env=env)


def read_replay(trainer):
    """Every stored transition, once."""
    return trainer.replay.gather_batch(torch.arange(len(trainer.replay), device=trainer.replay.device)).cpu()


def count_expected_transitions(env_count, step_count, drops_timeouts=False, has_reset_steps=False):
    count = 0
    for env_id, multiplicity in Counter(np.arange(env_count) % 11).items():
        is_transition = []
        for episode in range(step_count):
            length = min(terminal_step := get_terminal_step(env_id, episode), TIME_LIMIT)
            is_transition += [True] * (length - 1) + [not drops_timeouts or terminal_step <= TIME_LIMIT]
            is_transition += [False] * has_reset_steps
        count += multiplicity * sum(is_transition[:step_count])
    return count


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=requires_cuda)])
@pytest.mark.parametrize("env_class", ALL_ENVS)
def test_replay_holds_every_true_transition_and_no_other(env_class, device):
    instance_count = CountingBatch.instance_count
    trainer = build_trainer(env_class, 4_096, device=device)
    trainer.train()
    batch = read_replay(trainer)
    assert count_false_transitions(batch, 0.5, 3) == 0
    assert len(batch) == count_expected_transitions(4_096, 24, env_class is IsaacLab2Batch, env_class is NextStepBatch)
    assert batch["steps_to_next_obs"].max() == 3 and batch["next", "terminated"].any()
    assert CountingBatch.instance_count == instance_count + 1 and trainer.collector.envs.simulator.env.is_closed
    assert trainer.learner.updates == 20 and trainer.config.critic_only_keys == ("critic",)
    assert [field.name for field in trainer.policy.fields if field.key in trainer.policy.actor.in_keys] == ["policy"]


def test_the_check_detects_reset_observations_stored_as_final_ones():
    class Mislabeled(IsaacLab3Batch):
        def get_extras(self):
            return {"final_obs": self.observation}

    trainer = build_trainer(Mislabeled, 64)
    trainer.train()
    assert count_false_transitions(read_replay(trainer), 0.5, 3) > 100


@pytest.mark.parametrize("env_class", ALL_ENVS)
def test_training_returns_include_timeouts(env_class):
    trainer = build_trainer(env_class, 11, step_count=TIME_LIMIT, eval_episodes=0)
    trainer.episodes = trainer.metrics.episodes = type(trainer.episodes)(11, window_size=100)
    trainer.train()
    assert sum(get_reward(9, step + 1) for step in range(TIME_LIMIT)) in trainer.episodes.get_recent_returns()


@pytest.mark.parametrize("env_class", ALL_ENVS)
def test_nan_discards_only_the_transitions_of_that_env(env_class):
    trainer = build_trainer(partial(env_class, nan_env=5), 64, eval_episodes=0)
    results = trainer.train()
    batch, simulator = read_replay(trainer), trainer.collector.envs.simulator
    assert count_false_transitions(batch, 0.5, 3, nan_env=5) == 0 and simulator.env.has_finite_actions
    # An env that can be reset alone loses one step. Any other loses the rest of its episode.
    assert results["discarded_transitions"] == (TIME_LIMIT - 1 if env_class in SELF_RESETTING_ENVS else 1)
    healthy_trainer = build_trainer(env_class, 64, eval_episodes=0, out="healthy")
    healthy_trainer.train()
    assert (batch["policy"][:, 0] != 5).sum() == (read_replay(healthy_trainer)["policy"][:, 0] != 5).sum()


def test_persistent_nan_stops_the_run():
    class NanReward(IsaacLab3Batch):
        def get_extras(self):
            self.reward[::2] = torch.nan
            return super().get_extras()

    with pytest.raises(TrainingError, match="reward is NaN or infinite"):
        build_trainer(NanReward, 64, step_count=200).train()


def test_non_finite_weights_never_reach_the_simulator():
    with closing(build_trainer(IsaacLab3Batch)) as trainer:
        weights = {name: tensor * torch.nan for name, tensor in get_named_tensors(trainer.policy.actor).items()}
        source = trainer.rollout_source
        source.set_weights({name: tensor.detach() for name, tensor in weights.items()} | get_box(trainer), False)
        assert not next(iter(source))["collector", "mask"].any() and source.envs.simulator.env.has_finite_actions


def get_box(trainer):
    return {name: tensor for name, tensor in get_named_tensors(trainer.policy.actor).items() if name.startswith("box")}


def test_env_that_wrongly_claims_to_reset_itself_is_reported():
    class NeverResets(CountingBatch):
        metadata = {}  # noqa: RUF012

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, reward, terminated & False, truncated, info

    with pytest.raises(TrainingError, match="autoreset_mode"):
        build_trainer(NeverResets, 64, step_count=200).train()


class OperatorCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        return operator(*args, **(kwargs or {}))


def run_iterations(trainer, enter, leave):
    """Calls `enter` after the third rollout's iteration, and `leave` after the sixth's."""
    callbacks = iter([None, None, enter, None, None, leave])
    trainer.register_op("post_steps", lambda: (callback := next(callbacks, None)) and callback())
    trainer.train()


@pytest.mark.parametrize("env_class", SELF_RESETTING_ENVS)
def test_iteration_makes_no_host_read_and_no_work_per_env(env_class):
    totals = []
    for env_count in (256, 1_024):
        counter = OperatorCounter()
        settings = dict(out=f"run{env_count}", noise_correlation=0.5, updates_per_step=0.5, eval_episodes=0)
        trainer = build_trainer(env_class, env_count, step_count=28, **settings)
        run_iterations(trainer, counter.__enter__, partial(counter.__exit__, None, None, None))
        assert not counter.counts.keys() & {"_local_scalar_dense", "nonzero", "is_nonzero", "equal"}
        totals.append(counter.counts.total())
    assert 0 < totals[1] < 1.3 * totals[0]  # The trainer's backups depend on the clock.


@requires_cuda
@pytest.mark.parametrize("env_class", SELF_RESETTING_ENVS)
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_iteration_never_waits_for_the_gpu(env_class, cuda_graph):
    trainer = build_trainer(env_class, 4_096, step_count=28, device="cuda", cuda_graph=cuda_graph)
    try:
        run_iterations(trainer, *(partial(torch.cuda.set_sync_debug_mode, mode) for mode in ("error", "default")))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert trainer.replay.device.type == "cuda" and trainer.config.mixed_precision


def test_evaluation_does_not_change_training():
    replays = []
    for eval_every in (0, 32):
        trainer = build_trainer("tensor_envs:PointBatch-v0", eval_every=eval_every, out=f"run{eval_every}")
        trainer.train()
        replays.append(read_replay(trainer))
    assert (replays[0] == replays[1]).all()
    assert sum(bool(row["eval_return"]) for row in read_metrics("run32")) == 4


def test_registered_time_limit_truncates_with_true_final_observations():
    trainer = build_trainer("tensor_envs:PointBatch-v0", step_count=25, n_step=1)
    trainer.train()
    batch = read_replay(trainer)
    assert (
        len(batch) == 200 and not batch["next", "terminated"].any() and len(trainer.episodes.get_recent_returns()) == 8
    )
    torch.testing.assert_close(batch["next", "observation"], 0.9 * batch["observation"] + 0.3 * batch["action"])


def test_env_instance_keeps_its_time_limit_for_a_second_trainer():
    env = gymnasium.Wrapper(gymnasium.make("PointBatch-v0", disable_env_checker=True))
    description = str(env)
    assert [EnvFactory(env, action_bounds=(-1, 1)).time_limit for _ in range(2)] == [10, 10] and str(env) == description


def test_max_episode_steps_resets_single_envs_where_possible():
    trainer = build_trainer(ManiSkillBatch, 11, max_episode_steps=3)
    trainer.train()
    batch = read_replay(trainer)
    assert count_false_transitions(batch, 0.5, 3) == 0 and len(batch) == 11 * 24
    assert batch["next", "policy"][:, 2].max() == 3


@pytest.mark.parametrize("env", ["tensor_envs:PointBatch-v0", "Pendulum-v1"])
def test_noise_scales_differ_between_envs(env):
    with closing(
        build_trainer(env, 2, 400, noise_scales=(0, 0.04), frames_per_batch=800, action_bounds=(-1, 1))
    ) as trainer:
        weights = {name: torch.zeros_like(tensor) for name, tensor in get_named_tensors(trainer.policy.actor).items()}
        trainer.rollout_source.set_weights(weights | get_box(trainer), False)
        actions = next(iter(trainer.rollout_source))["action"]
    assert actions.flatten(1).std(1).tolist() == pytest.approx([0.01, 0.03], rel=0.15)


def test_env_count_comes_from_the_env_unless_given():
    with closing(
        build_trainer(lambda: IsaacLab3Batch(4_096), num_envs=None, preset="fast", random_frames=None)
    ) as trainer:
        config = trainer.config
        assert (config.num_envs, config.random_frames, config.eval_every) == (4_096, 40_960, 1_024_000)
        assert trainer.sections.learner.updates_per_frame == 1 / 4_096
    with closing(build_trainer(gymnasium.make_vec("Pendulum-v1", 3), num_envs=None)) as trainer:
        assert trainer.sections.learner.updates_per_frame == 1 / 3


@pytest.fixture
def isaac_lab(monkeypatch):
    """Makes TorchRL treat the mocks as Isaac Lab's envs."""
    classes = dict(ManagerBasedEnv=IsaacLab2Batch, DirectRLEnv=SimpleNamespace, DirectMARLEnv=SimpleNamespace)
    monkeypatch.setitem(sys.modules, "isaaclab", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "isaaclab.envs", SimpleNamespace(**classes))
    for module in ("gym", "isaac_lab"):
        monkeypatch.setattr(f"torchrl.envs.libs.{module}._has_isaaclab", True)


@pytest.mark.parametrize("native_autoreset", [False, True])
@pytest.mark.parametrize("has_transform", [False, True])
@pytest.mark.parametrize("env_class", [IsaacLab2Batch, IsaacLab3Batch])
def test_torchrl_isaac_lab_wrapper_trains_through_timeouts(isaac_lab, env_class, has_transform, native_autoreset):
    base_env = env_class(22)
    env = IsaacLabWrapper(base_env, device="cpu", native_autoreset=native_autoreset)
    trainer = build_trainer(TransformedEnv(env, RewardSum()) if has_transform else env, 22, action_bounds=())
    assert trainer.train()["discarded_transitions"] == 0
    batch = read_replay(trainer)
    assert count_false_transitions(batch, 0.5, 3) == 0 and batch["action"].abs().max() <= 1 and not base_env.is_closed
    assert len(batch) == count_expected_transitions(22, 24, has_transform or env_class is IsaacLab2Batch)


def test_isaac_lab_task_id_gets_its_config(monkeypatch):
    utilities = SimpleNamespace(parse_env_cfg=lambda task, device, num_envs: SimpleNamespace(num_envs=num_envs))
    monkeypatch.setitem(sys.modules, "isaaclab_tasks.utils", utilities)
    spec = gymnasium.envs.registration.EnvSpec(
        "Isaac-Counting-v0", lambda cfg, **_: IsaacLab3Batch(cfg=cfg), kwargs={"env_cfg_entry_point": "unused"}
    )
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    with closing(build_trainer(spec.id, 12)) as trainer:
        assert trainer.rollout_source.env_count == 12


def make_malformed_batch(index, value):
    env = PointBatch()
    step = env.step
    env.step = lambda action: tuple(value if i == index else item for i, item in enumerate(step(action)))
    return env


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (IsaacLab2Batch, dict(action_bounds=()), "unbounded.*action_bounds"),
        (IsaacLab2Batch, dict(action_bounds=((-1, -1), 1)), "need 1 or 1 values"),
        (lambda: IsaacLab2Batch(3), {}, "num_envs is 8, but .* batch of 3"),
        (IsaacLab2Batch, dict(collector="process", workers=2), "collector='direct'"),
        (partial(make_malformed_batch, 0, torch.zeros(8, 3)), {}, r"observation must be a tensor of shape \(8, 2\)"),
        (partial(make_malformed_batch, 1, 0.0), {}, r"reward must be a tensor of shape \(8,\); got float"),
        ("Pendulum-v1", dict(action_bounds=(3, 4)), "outside the env's action space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_settings_name_their_cause(env, settings, message):
    with pytest.raises((InputError, TrainingError), match=message):
        build_trainer(env, **settings).train()


class NestedActions(gymnasium.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Dict(arm=spaces.Box(-np.inf, np.inf, (2,)), grip=spaces.Box(0, 1, ()))


@pytest.mark.parametrize(
    ("env", "bounds", "low", "high"),
    [
        ("Pendulum-v1", (-0.5, 9), [-0.5], [2]),
        (lambda: gymnasium.make_vec("Pendulum-v1", 2), (-0.5, 1), [-0.5], [1]),
        (PendulumEnv, (-0.5, 1), [-0.5], [1]),
        (NestedActions, ((-1, -2, -3), 0.5), [-1, -2, 0], [0.5, 0.5, 0.5]),
    ],
)
def test_action_bounds_intersect_any_action_space(env, bounds, low, high):
    with closing(EnvFactory(env, action_bounds=bounds)) as factory:
        assert (factory.box.low.tolist(), factory.box.high.tolist()) == (low, high)


def test_action_bounds_are_saved_in_the_policy():
    make_trainer(make_tiny_config(action_bounds=(0.25, 0.5))).train()
    actions = load_policy("run").act(1e3 * np.random.default_rng(0).normal(size=(20, 3)))
    assert np.min(actions) >= 0.25 and np.max(actions) <= 0.5


def test_nondeterministic_simulator_is_a_suspicion():
    class Unseeded(PointBatch):
        def reset(self, *, seed=None, options=None):
            return super().reset()

        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, reward, terminated, ~truncated, info

    assert [finding[:2] for finding in check_env(Unseeded, action_bounds=(-1, 1))] == [("seed", False)]


def test_commands_work_on_a_simulator_run(capsys):
    def run_command(line):
        assert not main(line.split()), capsys.readouterr().err
        return capsys.readouterr().out

    sizes = "--batch-size 16 --critic-hidden 8 --actor-hidden 8 --no-compile --device cpu --gamma 0.5 --out run"
    run_command(
        f"train --env tensor_envs:PointBatch-v0 --preset parallel --num-envs 32 --frames 640 {sizes} "
        "--action-bounds -1,-2 1,2"
    )
    run_command("resume run --frames 1280")
    trainer = resume_trainer("run")
    assert (len(trainer.replay), trainer.learner.updates) == (1_280, 120)
    trainer.close()
    assert "over 5 episodes\nMean length 10.0" in run_command("eval run --episodes 5")
    assert "cannot be restored" in run_command("audit run --effort 0.25")
    assert "No fault" in run_command("check-env tensor_envs:PointBatch-v0 --action-bounds -1 1")
