import copy
import math
import shutil

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import ROOT, make_loss, make_random_batch, read_metrics, run_training, sum_losses
from tensor_envs import CountingBatch
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import StepCounter
from toy_envs import Counting

from tqc_torchrl import RewardScale, TQCLoss, TQCStepper, make_env, resume_trainer
from tqc_torchrl.envs.info_values import read_info_values
from tqc_torchrl.learner.diagnostics import select_diagnostic_update
from tqc_torchrl.training.episodes import EpisodeStatistics


def test_diagnostics_equal_a_direct_computation_before_clipping():
    loss, batch = make_loss(reward_scale=RewardScale()), make_random_batch(16)
    batch["action_noise"], batch["next", "action_noise"] = torch.randn(2, 16, 2)
    loss.observe(make_random_batch(50).apply(lambda value: value * 30 if value.is_floating_point() else value))
    reference, stepper = copy.deepcopy(loss), TQCStepper(loss, max_grad_norm=1e-3, compile=False)
    atoms = reference.quantiles(batch)
    sum_losses(reference(batch.copy())).backward()
    groups = reference.qvalue_network_params, reference.actor_network_params
    norms = [torch.cat([parameter.grad.flatten() for parameter in group.parameters()]).norm() for group in groups]
    stepper.update(batch)
    assert loss.reward_unit > 2
    torch.testing.assert_close(stepper.diagnostics, torch.stack([atoms.mean(), atoms.std(-1, False).mean(), *norms]))
    stepper.update(batch)
    assert stepper.diagnostics is None


@pytest.mark.parametrize("policy_delay", [1, 2, 3, 50])
def test_the_sampled_update_is_in_range_and_trains_the_actor(policy_delay):
    first_update, sample_count = 0, 0
    for count in np.random.default_rng(policy_delay).integers(1, 30, 200).tolist():
        if (index := select_diagnostic_update(first_update, count, policy_delay)) is not None:
            assert first_update <= index < first_update + count and index % policy_delay == 0
            sample_count += 1
        first_update += count
    assert first_update / 51 <= sample_count <= math.ceil(first_update / 32)


def test_loss_that_reports_no_atoms_leaves_the_q_columns_empty():
    class LossWithoutAtoms(TQCLoss):
        def qvalue_v2_loss(self, tensordict):
            loss, metadata = super().qvalue_v2_loss(tensordict)
            return loss, {"td_error": metadata["td_error"]}

    run_training(dict(loss=LossWithoutAtoms), frames=150, eval_episodes=0)
    (row,) = read_metrics("run")
    assert row["q_mean"] == row["q_std"] == "" and float(row["critic_grad_norm"]) > 0


def test_rows_have_the_scheduled_rate_episode_length_and_throughput():
    settings = dict(schedule="linear", learning_rate=1e-3, actor_learning_rate=5e-3, max_episode_steps=25)
    run_training(frames=400, eval_every=200, frames_per_batch=50, updates_per_frame=0.2, **settings)
    first, last = ({name: float(cell or "nan") for name, cell in row.items()} for row in read_metrics("run", drop=()))
    assert [first["learning_rate"], last["learning_rate"]] == pytest.approx([5.5e-4, 1e-4])
    assert first["episode_length"] == last["episode_length"] == 25
    assert last["frames_per_second"] == pytest.approx(200 / (last["seconds"] - first["seconds"]), abs=1e-3)
    assert min(last[name] for name in ("q_std", "critic_grad_norm", "actor_grad_norm")) > 0


@pytest.mark.parametrize("seed", range(3))
def test_lengths_and_info_means_match_a_step_by_step_computation(seed):
    generator, recorder = np.random.default_rng(seed), EpisodeStatistics(3, 1, ["x"])
    running, expected = np.zeros(3), {"episode_length": [], "info/x": [], "final_info/x": []}
    for length in generator.integers(1, 9, 20).tolist():
        done, is_init, is_invalid, is_missing = generator.random((4, 3, length, 1)) < 0.2
        values = np.where(is_missing, np.nan, generator.random(done.shape))
        for env, step, _ in np.argwhere(~is_invalid):
            running[env] = running[env] * ~is_init[env, step, 0] + 1
            expected["info/x"].append(values[env, step, 0])
            if done[env, step, 0]:
                expected["episode_length"].append(running[env])
                expected["final_info/x"].append(values[env, step, 0])
                running[env] = 0
        collector = dict(
            env_index=np.arange(3)[:, None].repeat(length, 1), mask=~is_invalid[..., 0], info_values=values
        )
        columns = dict(is_init=is_init, next=dict(reward=np.zeros(done.shape), done=done), collector=collector)
        recorder.record_rollout(TensorDict(columns, [3, length]))
    assert recorder.pop_means() == pytest.approx({k: np.nanmean(v) for k, v in expected.items()} | {"train_return": 0})


def test_info_values_of_every_type():
    info = {"a": np.True_, "b": np.array([2]), "c": torch.tensor(3.0), "log": {"Metrics/speed": 4}, "d/e": 5.0}
    assert read_info_values(info, ["a", "b", "c", "log/Metrics/speed", "d/e"]) == [1, 2, 3, 4, 5]
    info = {"text": "1", "none": None, "vector": np.zeros(2), "nested": {}}
    assert np.isnan(read_info_values(info, [*info, "missing", "text/x"])).all()


class InfoEnv(Counting):
    """Episodes have 4 steps. It reuses one info dict, which `reset` overwrites."""

    get_episode_length = staticmethod(lambda env_id, episode: 4)

    def reset(self, **arguments):
        self.info = getattr(self, "info", {})
        self.info["step_count"] = -100.0
        return super().reset(**arguments)[0].copy(), self.info

    def step(self, action):
        observation, reward, terminated, truncated, _ = super().step(action)
        self.info["step_count"] = reward
        return observation.copy(), reward, terminated, truncated, self.info


class InfoBatch(CountingBatch):
    def step(self, action):
        observation, reward, terminated, _, _ = super().step(action)
        return observation, reward, terminated & False, self.state[:, 2] >= 4, {"step_count": self.state[:, 2]}


def make_vector_env(mode):
    def make_sub_env():
        env = gymnasium.Wrapper(InfoEnv())
        env.step = lambda action: copy.deepcopy(env.env.step(action))  # Gymnasium does not copy final_info.
        return env

    return VectorWrapper(SyncVectorEnv([make_sub_env] * 2, autoreset_mode=mode))


def make_torchrl_env():
    return make_env("Pendulum-v1").append_transform(StepCounter(4))


@pytest.mark.parametrize(
    ("components", "settings"),
    [
        (dict(env=InfoEnv), dict(num_envs=2, frame_stack=2, stack_actions=True)),
        (dict(env=lambda: make_vector_env(AutoresetMode.NEXT_STEP)), {}),
        (dict(env=lambda: make_vector_env(AutoresetMode.SAME_STEP)), {}),
        (dict(env=InfoBatch), dict(num_envs=2, action_bounds=(-1, 1))),
        (dict(env=make_torchrl_env), {}),
        (dict(collector=lambda policy: Collector(make_torchrl_env(), policy, frames_per_batch=8)), {}),
        pytest.param(dict(env=InfoEnv), dict(collector="process", workers=1), marks=pytest.mark.slow),
        pytest.param(dict(env=InfoEnv), dict(realtime=True), marks=pytest.mark.slow),
    ],
    ids=["single", "next-step", "same-step", "simulator", "TorchRL", "collector", "worker", "realtime"],
)
def test_info_keys_are_logged_from_every_source(components, settings, caplog):
    keys = ("step_count", "misspelled")
    run_training(components, frames=48, frames_per_batch=8, eval_episodes=0, log_info_keys=keys, **settings)
    (row,) = read_metrics("run")
    assert [float(row[name]) for name in ("info/step_count", "final_info/step_count", "episode_length")] == [2.5, 4, 4]
    assert row["info/misspelled"] == "" and ("realtime" in settings or caplog.text.count("'misspelled'") == 1)


def test_run_with_fewer_columns_resumes():
    shutil.copytree(ROOT / "tests/fixtures/format-2/run", "run")
    (old_row,) = read_metrics("run")
    resume_trainer("run", frames=700).train()
    first, *_, last = read_metrics("run")
    assert first.items() >= old_row.items() and first["q_mean"] == first["episode_length"] == ""
    assert float(last["q_std"]) > 0 and float(last["episode_length"]) == 200


def test_resuming_with_other_info_keys_keeps_the_earlier_columns():
    trainer = run_training(dict(env=InfoEnv), frames=8, eval_episodes=0, log_info_keys=("step_count",))
    trainer.run.config_file.write_text(trainer.run.config_file.read_text().replace('"step_count",', ""))
    resume_trainer("run", frames=16, env=InfoEnv).train()
    assert [row["info/step_count"] for row in read_metrics("run")] == ["2.5", ""]
