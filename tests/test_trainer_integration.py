"""Combinations of the trainer with the command line, run directories and custom components."""

import io
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.wrappers import RecordEpisodeStatistics, RescaleAction
from helpers import TINY_FLAGS, get_subprocess_environment, make_tiny_config, read_metrics, run_training
from torch import nn
from torchrl.data import LazyTensorStorage, ReplayBuffer, TensorDictPrioritizedReplayBuffer

from tqc_torchrl import load_policy, make_env, make_trainer, resume_trainer
from tqc_torchrl.cli import main
from tqc_torchrl.errors import InputError, TrainingError

TRAIN_COMMAND = ["train", *TINY_FLAGS, "--frames", "150", "--out", "run"]


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("[!.]*") if path.is_file()}


def test_trainers_without_out_reserve_distinct_directories():
    trainers = [make_trainer(make_tiny_config(out=None, frames=50)) for _ in range(2)]
    for trainer in trainers:
        trainer.train()
    assert sorted(os.listdir("runs")) == ["Pendulum-v1-fast-seed0", "Pendulum-v1-fast-seed0-2"]


def test_refused_trainer_removes_its_reserved_directory():
    with pytest.raises(InputError, match="demonstration_ratio"):
        make_trainer(make_tiny_config(out=None, demonstration_ratio=0.5))
    assert not os.listdir()


def test_directory_renamed_in_the_last_round_receives_the_last_metrics_row():
    trainer = make_trainer(make_tiny_config(frames=150, eval_episodes=0))
    trainer.register_op("pre_optim_steps", lambda: trainer.collected_frames == 150 and os.rename("run", "renamed"))
    with pytest.raises(TrainingError, match="was renamed"):
        trainer.train()
    assert [row["frames"] for row in read_metrics("renamed")] == ["150"] and not os.path.exists("run")


@pytest.mark.parametrize("wrap", [RecordEpisodeStatistics, lambda env: lambda: env])
def test_eval_env_that_shares_the_training_env_does_not_affect_training(wrap):
    env = gymnasium.make("Pendulum-v1")
    actual = run_training(dict(env=env, eval_env=wrap(env)), frames=150, eval_every=50)
    expected = run_training(dict(env=gymnasium.make("Pendulum-v1")), frames=150, eval_episodes=0, out="expected")
    assert torch.equal(actual.replay_buffer[:]["observation"], expected.replay_buffer[:]["observation"])


class InfiniteBufferBackbone(nn.Linear):
    def __init__(self, input_size):
        super().__init__(input_size, 8)
        self.register_buffer("minimum", torch.tensor(-torch.inf))

    def forward(self, features):
        return super().forward(features).maximum(self.minimum)


def test_infinite_constant_in_a_network_is_not_divergence():
    run_training(dict(backbone=InfiniteBufferBackbone), frames=150)
    assert resume_trainer("run", frames=200, backbone=InfiniteBufferBackbone).train()["updates"] == 10
    assert np.isfinite(load_policy("run", backbone=InfiniteBufferBackbone).act(np.zeros(3))).all()


@pytest.mark.parametrize("transform", [lambda batch: batch.reshape(-1), lambda batch: batch.select("next")])
def test_batch_process_hook_may_flatten_the_rollout_or_select_keys(transform):
    trainer = make_trainer(make_tiny_config(frames=150, num_envs=2))
    trainer.register_op("batch_process", transform)
    trainer.register_op("batch_process", lambda batch: batch.set(("next", "reward"), batch["next", "reward"] * 0 + 7))
    assert trainer.train()["updates"] == 5 and (trainer.replay_buffer[:]["next", "reward"] == 7).all()


def test_batch_process_hook_that_removes_flat_rows_is_refused():
    trainer = make_trainer(make_tiny_config())
    trainer.register_op("batch_process", lambda batch: batch.reshape(-1)[::2])
    with pytest.raises(InputError, match=r"from \[1, 50\] to \[25\]"):
        trainer.train()


def test_empty_hook_list_is_not_required_to_resume():
    run_training(dict(hooks=[]), frames=50)
    assert resume_trainer("run").collected_frames == 50


def make_rescaled_pendulum():
    return RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))


@pytest.mark.parametrize(
    ("env", "message"), [("MountainCarContinuous-v0", "does not fit"), (make_rescaled_pendulum, "action bounds")]
)
def test_resume_on_an_incompatible_env_is_refused(env, message):
    run_training(frames=50)
    expected_files = read_files("run")
    with pytest.raises(InputError, match=message):
        resume_trainer("run", frames=100, env=env)
    assert read_files("run") == expected_files


def test_path_that_standard_output_cannot_encode_does_not_stop_training(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    assert run_training(out="résultat", quiet=False, frames=50).is_finished


def test_closed_pipe_stops_the_train_command_with_exit_code_130(monkeypatch, capsys):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with os.fdopen(write_end, "w") as stream, monkeypatch.context() as patch, pytest.raises(SystemExit) as raised:
        patch.setattr(sys, "stdout", stream)
        main(TRAIN_COMMAND)
    assert raised.value.code == 130 and "Broken pipe" not in capsys.readouterr().err


class FailingWrapper(gymnasium.Wrapper):
    step_count = 0

    def step(self, action):
        self.step_count += 1
        if self.step_count > 160:
            raise RuntimeError("The simulator crashed")
        return self.env.step(action)


def test_env_error_in_evaluation_gives_one_line_and_a_checkpoint(capsys):
    with pytest.raises(SystemExit) as raised:
        main([*TRAIN_COMMAND, "--wrappers", f"{__name__}:FailingWrapper"])
    (line,) = capsys.readouterr().err.splitlines()
    assert raised.value.code == 1 and "RuntimeError: The simulator crashed" in line and "saved in run" in line
    assert "in step" in Path("run/traceback.txt").read_text() and resume_trainer("run").collected_frames == 150


def test_diverged_run_with_a_custom_prioritized_buffer_resumes():
    pytest.importorskip("torchrl._torchrl", exc_type=ImportError)

    def create_buffer():
        return TensorDictPrioritizedReplayBuffer(alpha=0.6, beta=0.4, storage=LazyTensorStorage(300))

    trainer = make_trainer(make_tiny_config(frames=200), replay_buffer=create_buffer())
    weight = next(trainer.loss_module.qvalue_network_params.parameters()).data
    trainer.register_op("pre_optim_steps", lambda: trainer.collected_frames == 150 and weight.fill_(torch.nan))
    with pytest.raises(TrainingError, match="NaN"):
        trainer.train()
    assert np.isfinite(resume_trainer("run", replay_buffer=create_buffer()).train()["loss_qvalue"])


def test_resume_refuses_to_add_demonstrations_or_a_replay_buffer():
    run_training(frames=50)
    components = dict(
        demonstrations=make_env("Pendulum-v1").rollout(5), replay_buffer=ReplayBuffer(storage=LazyTensorStorage(300))
    )
    for name, component in components.items():
        with pytest.raises(InputError, match=f"created without {name}="):
            resume_trainer("run", frames=100, **{name: component})


def test_failed_checkpoint_callback_does_not_hide_the_saved_checkpoint():
    class FailingCallback:
        def on_checkpoint(self, trainer, path):
            raise ConnectionError("The upload failed")

    with pytest.raises(ConnectionError) as raised:
        run_training(dict(callbacks=[FailingCallback()]), frames=50)
    assert raised.value.__notes__ == ["The last valid state is saved in run."]


def test_training_ignores_the_inference_mode_of_the_caller():
    with torch.inference_mode():
        assert run_training(frames=150).learner.updates == 5 and torch.is_inference_mode_enabled()


@pytest.mark.slow
def test_signals_to_the_job_stop_workers_cleanly_with_closed_standard_output():
    arguments = [*TRAIN_COMMAND, "--frames", "1e5", "--collector", "process", "--workers", "1", "--asynchronous"]
    command = ["sh", "-c", 'exec "$@" >&-', "sh", sys.executable, "-m", "tqc_torchrl", *arguments]
    options = dict(stderr=subprocess.PIPE, text=True, start_new_session=True, env=get_subprocess_environment())
    with subprocess.Popen(command, **options) as process:
        while process.poll() is None and not (os.path.exists("run/metrics.csv") and read_metrics("run")):
            time.sleep(0.1)
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            os.killpg(process.pid, number)
        error_output = process.communicate()[1]
    assert (process.returncode, error_output) == (130, "") and os.listdir("run/checkpoints")
