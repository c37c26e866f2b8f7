"""The training loop: schedules, metrics, evaluation and weight publication."""

import gymnasium
import numpy as np
import pytest
import torch
from helpers import assert_identical, make_tiny_config, read_metrics, run_training
from tensordict import TensorDict
from torchrl.record.loggers import CSVLogger
from torchrl.trainers import Trainer
from toy_envs import Counting

from tqc_torchrl import load_policy, make_env, make_trainer, resume_trainer
from tqc_torchrl.errors import InputError
from tqc_torchrl.training.episodes import EpisodeStatistics


def get_transitions(trainer):
    return trainer.replay_buffer[:].to_dict()


def get_first_weight(actor):
    return next(actor.parameters()).detach().clone()


def test_run_directory_contains_metrics_policies_and_checkpoints(tmp_path):
    trainer = run_training(preset="small", frames=2_530, eval_every=2_000, updates_per_frame=0.02)
    assert isinstance(trainer, Trainer) and len(trainer.replay_buffer) == 2_530  # Includes the warm-up frames.
    rows = read_metrics("run", drop=())
    assert [(row["frames"], row["updates"]) for row in rows] == [("1000", "18"), ("2000", "38"), ("2530", "48")]
    assert [bool(row["eval_return"]) for row in rows] == [False, True, True]
    assert 0 < float(rows[0]["seconds"]) < float(rows[2]["seconds"])
    assert -2_000 < float(rows[0]["train_return"]) < -500
    names = {path.name for path in (tmp_path / "run").iterdir()}
    assert names >= {"config.toml", "metrics.csv", "policy.npz", "best_policy.npz", "checkpoints"}
    assert_identical(load_policy("run").actor.state_dict(), trainer.loss_module.actor_network.state_dict())


def test_trainer_registers_no_hooks():
    trainer = make_trainer(make_tiny_config(auto_drop=True))
    stages = [value for name, value in vars(trainer).items() if name.endswith("_ops")]
    assert len(stages) > 10 and not any(stages)


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_same_seed_reproduces_exactly(tmp_path, compile):
    trainers = [make_trainer(make_tiny_config(out=f"run{i}", seed=i // 2, compile=compile)) for i in range(3)]
    for trainer in trainers:
        trainer.train()
        assert trainer.stepper.is_compiled == compile
    policies = [(tmp_path / f"run{i}" / "policy.npz").read_bytes() for i in range(3)]
    assert read_metrics("run0") == read_metrics("run1") != read_metrics("run2")
    assert policies[0] == policies[1] != policies[2]


class GlobalRandomEnv(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 10, (3,))
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            np.random.seed(seed), torch.manual_seed(seed)
        self.state = np.array([0, np.random.random(), torch.rand(())], np.float32)
        return self.state, {}

    def step(self, action):
        self.state[0] += 1
        return self.state, 0.0, False, bool(self.state[0] >= 7), {}


@pytest.mark.parametrize(
    "create_env",
    [
        lambda: "Pendulum-v1",
        lambda: GlobalRandomEnv,
        GlobalRandomEnv,
        lambda: gymnasium.make_vec("Pendulum-v1", 4, max_episode_steps=30),
        lambda: make_env(Counting),
    ],
    ids=["id", "global generators", "instance", "vector instance", "TorchRL instance"],
)
@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_evaluation_does_not_affect_training(create_env, is_asynchronous):
    trainers = []
    for index, settings in enumerate([dict(eval_every=50), dict(eval_every=0), dict(eval_episodes=0)]):
        trainers.append(make_trainer(make_tiny_config(out=f"run{index}", **settings), env=create_env()))
        trainers[-1].learner.is_asynchronous = is_asynchronous
        trainers[-1].train()
        assert_identical(get_transitions(trainers[-1]), get_transitions(trainers[0]))
        assert_identical(trainers[-1].policy.actor.state_dict(), trainers[0].policy.actor.state_dict())
    assert read_metrics("run1")[-1]["eval_return"] and not read_metrics("run2")[-1]["eval_return"]


def test_single_env_instance_reports_training_returns_until_the_end(capsys):
    env = gymnasium.make("Pendulum-v1", max_episode_steps=100)
    run_training(dict(env=env), eval_every=100, quiet=False)
    *periodic, final = read_metrics("run")
    assert "mean return of the last 1 training episodes" in capsys.readouterr().out
    assert len(periodic) == 2 and all(row["eval_return"] == row["train_return"] != "" for row in periodic)
    assert final["eval_return"] not in ("", final["train_return"])


@pytest.mark.parametrize(("eval_every", "expected_attempts"), [(0, 1), (100, 2)])
def test_env_that_can_be_opened_only_once_trains(eval_every, expected_attempts):
    attempts = []

    def open_robot():
        attempts.append(None)
        if len(attempts) > 1:
            raise OSError("the device is busy")
        return Counting()

    run_training(dict(env=open_robot), eval_every=eval_every)
    assert len(attempts) == expected_attempts and read_metrics("run")[-1]["eval_return"]


@pytest.mark.parametrize("seed", range(5))
def test_episode_returns_match_a_step_by_step_sum(seed):
    generator, recorder = np.random.default_rng(seed), EpisodeStatistics(env_count=4, window_size=1 + 3 * seed)
    running, expected = np.zeros(4), []
    for _ in range(20):
        envs, length = generator.permutation(4)[: generator.integers(1, 5)], generator.integers(1, 9)
        reward = generator.integers(10, size=(len(envs), length, 1)).astype(np.float32)
        done, is_init, invalid = generator.random((3, len(envs), length, 1)) < 0.15
        for row, step in np.argwhere(~invalid[..., 0]):
            running[envs[row]] = running[envs[row]] * ~is_init[row, step, 0] + reward[row, step, 0]
            if done[row, step, 0]:
                expected.append(running[envs[row]])
                running[envs[row]] = 0
        bookkeeping = dict(env_index=np.repeat(envs[:, None], length, 1), mask=~invalid[..., 0])
        columns = dict(is_init=is_init, next=dict(reward=reward, done=done), collector=bookkeeping)
        recorder.record_rollout(TensorDict(columns, [len(envs), length]))
    assert sorted(recorder.get_recent_returns()) == sorted(expected[-recorder.window_size :])
    assert recorder.pop_means()["train_return"] == pytest.approx(np.mean(expected)) and not recorder.pop_means()


def test_time_limits_bootstrap_and_terminations_do_not():
    trainer = run_training(env="Counting-v0", frames=100)
    transitions = trainer.replay_buffer[:]
    env_id, episode, step, _ = transitions["next", "observation"].long().T
    is_last = step == 1 + (env_id + 3 * episode) % 7
    terminated, truncated = is_last & (episode % 2 == 0), is_last & (episode % 2 == 1)
    assert terminated.sum() > 5 and truncated.sum() > 5
    assert torch.equal(transitions["next", "terminated"].view(-1), terminated)
    assert torch.equal(step, transitions["observation"][:, 2].long() + 1)  # Never the next episode's first step.
    equals_reward = trainer.loss_module.compute_target(transitions).isclose(transitions["next", "reward"]).all(1)
    assert torch.equal(equals_reward, terminated)


def test_asynchronous_learner_publishes_exactly_one_round_late():
    trainer = make_trainer(make_tiny_config(frames=400, eval_every=150, checkpoint_minutes=0))
    trainer.learner.is_asynchronous = True  # As on a GPU.
    learner_weights, published_weights = [], []

    def record_weights():
        learner_weights.append(get_first_weight(trainer.loss_module.actor_network))
        published_weights.append(get_first_weight(trainer.collector.policy.actor))

    trainer.register_op("post_steps", record_weights)
    trainer.train()
    assert_identical(published_weights[1:], learner_weights[:-1])
    assert not torch.equal(learner_weights[-1], learner_weights[-2])


def test_hook_logs_reach_the_logger_and_stay_bounded(tmp_path):
    logger = CSVLogger("experiment", log_dir=str(tmp_path))
    trainer = make_trainer(make_tiny_config(frames=150, frames_per_batch=1), logger=logger)
    trainer.register_op("post_steps_log", lambda batch: {"action": batch["action"].item()})
    trainer.train()
    assert len(trainer._log_dict["action"]) == 100
    assert len((tmp_path / "experiment/scalars/action.csv").read_text().splitlines()) == 150
    assert (tmp_path / "experiment/scalars/eval_return.csv").read_text().startswith("150,-")


def test_tensorboard_receives_the_metrics():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run_training(tensorboard=True)
    (event,) = EventAccumulator("run/tensorboard").Reload().Scalars("eval_return")
    assert (event.step, event.value) == (300, pytest.approx(float(read_metrics("run")[-1]["eval_return"])))


def test_run_stops_at_target_return_and_can_be_extended():
    assert run_training(target_return=-1e6, eval_every=100).collected_frames == 100
    assert resume_trainer("run").is_finished
    resume_trainer("run", frames=300).train()
    assert read_metrics("run")[-1]["frames"] == "300"


def record_learning_rates(trainer):
    rates = []
    trainer.register_op("post_steps", lambda: rates.append(float(trainer.stepper.optimizer.param_groups[0]["lr"])))
    trainer.train()
    return rates


@pytest.mark.parametrize(("schedule", "first_quarter"), [("linear", 0.775), ("cosine", 0.8682)])
def test_learning_rate_schedules(schedule, first_quarter):
    rates = record_learning_rates(make_trainer(make_tiny_config(schedule=schedule, learning_rate=1e-3, frames=200)))
    assert [rates[0], rates[1], rates[3]] == pytest.approx([first_quarter * 1e-3, 0.55e-3, 1e-4], rel=1e-4)


def test_extending_a_run_keeps_its_final_learning_rate_and_the_record_reproduces_it():
    from tqc_torchrl.config.toml_file import read_config

    run_training(learning_rate=1e-3, frames=200)
    extended = resume_trainer("run", frames=400)
    assert record_learning_rates(extended) == pytest.approx([1e-4] * 4)
    repeated = make_trainer(read_config("run/config.toml"))
    repeated.train()
    assert_identical(repeated.loss_module.state_dict(), extended.loss_module.state_dict())


def test_init_policy_accepts_an_alpha_that_has_underflowed():
    assert run_training(initial_alpha=1e-60, fixed_alpha=True, frames=150).policy.metadata["alpha"] == 0
    trainer = run_training(init_policy="run", out="second", frames=150)
    assert trainer.is_finished and trainer.loss_module.log_alpha.isfinite() and trainer.loss_module.alpha < 1e-30


def test_init_policy_trains_the_critics_first_and_then_the_actor():
    first = run_training(learning_rate=0.05)
    trainer, weights = make_trainer(make_tiny_config(init_policy="run", out="second", seed=1)), []
    assert trainer.loss_module.alpha.item() == pytest.approx(first.loss_module.alpha.item())
    trainer.register_op("post_steps", lambda: weights.append(get_first_weight(trainer.loss_module.actor_network)))
    trainer.train()
    is_unchanged = [torch.equal(weight, get_first_weight(first.policy.actor)) for weight in weights]
    assert is_unchanged == [True] * 4 + [False] * 2
    with pytest.raises(InputError, match="do not fit"):
        run_training(init_policy="run", out="third", actor_hidden=(8,))
