"""Real-time training: the env in this process, the learner in another."""

import os
import signal
import socket
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from helpers import make_tiny_config, read_metrics
from toy_envs import Counting

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.collectors.stream import StepSender
from tqc_torchrl.collectors.weight_sync import WeightBuffer
from tqc_torchrl.errors import InputError, TrainingError


class Robot(Counting):
    """Cannot be pickled, so it cannot reach the learner. `on_step` gets the number of steps so far."""

    def __init__(self, on_step=lambda count: None):
        super().__init__()
        self.on_step, self.step_count, self.close_count = on_step, 0, 0

    def __reduce__(self):
        raise TypeError("a robot cannot be copied")

    def step(self, action):
        self.step_count += 1
        self.on_step(self.step_count)
        return super().step(action)

    def close(self):
        self.close_count += 1


def get_learner_process():
    (process,) = (child for child in psutil.Process().children() if "run_learner_process" in str(child.cmdline()))
    return process


def assert_all_steps_are_saved(robot):
    checkpoint = torch.load(max(os.scandir("run/checkpoints"), key=lambda entry: entry.name).path)
    columns = checkpoint["replay"]["columns"]
    assert checkpoint["frames"] == robot.step_count == len(columns["action"]) and robot.close_count == 1
    assert torch.equal(columns["next", "observation"][:, 2], columns["observation"][:, 2] + 1)
    assert torch.equal(columns["next", "observation"][:, 3], columns["action"][:, 0])


def test_env_does_not_wait_for_a_suspended_learner_and_then_gets_its_weights():
    def on_step(count):
        if count == 120:
            get_learner_process().suspend()
        elif count == 1_500:
            get_learner_process().resume()
            while not os.path.exists("run/policy.npz"):  # The first evaluation, which follows updates.
                time.sleep(0.01)

    robot = Robot(on_step)
    trainer = make_trainer(make_tiny_config(realtime=True, frames=1_600, eval_every=200), env=lambda: robot)
    metrics = trainer.train()
    assert trainer.is_finished and metrics["frames"] == 1_600 and 0 < metrics["updates"] <= 150
    assert_all_steps_are_saved(robot)
    rows = read_metrics("run")
    assert all(float(row["latency_max_ms"]) >= float(row["latency_p99_ms"]) > 0 for row in rows)
    assert max(float(row["policy_lag"]) for row in rows) > 50 and metrics["update_ratio"] >= 0
    assert load_policy("run").act(np.zeros(4)).shape == (1,)


@pytest.mark.slow
def test_dead_learner_closes_the_env_and_saves_every_step():
    robot = Robot(lambda count: count == 170 and get_learner_process().kill())
    with pytest.raises(TrainingError, match=r"exit code -9.*saved in run"):
        make_trainer(make_tiny_config(realtime=True, frames=10**6), env=robot).train()
    assert_all_steps_are_saved(robot)
    total = robot.step_count + 100
    assert resume_trainer("run", frames=total, env=Robot()).train()["frames"] == total


@pytest.mark.slow
def test_interrupt_closes_the_env_and_saves_every_step():
    robot = Robot(lambda count: count == 173 and signal.raise_signal(signal.SIGINT))
    trainer = make_trainer(make_tiny_config(realtime=True, frames=10**6), env=robot)
    assert trainer.train()["frames"] == 173 and not trainer.is_finished
    assert_all_steps_are_saved(robot)


@pytest.mark.parametrize("settings", [dict(collector="process"), dict(hindsight=True)], ids=str)
def test_unsupported_combinations_are_refused(settings):
    with pytest.raises(InputError, match="realtime"):
        make_trainer(make_tiny_config(realtime=True, **settings))


@pytest.mark.slow
def test_learner_that_runs_out_of_memory_is_reported_without_a_traceback(capfd):
    callback = SimpleNamespace(on_train_start=lambda trainer: bytearray(2**62))
    with pytest.raises(TrainingError, match="learner process failed: Out of memory"):
        make_trainer(make_tiny_config(realtime=True), callbacks=[callback]).train()
    assert "Traceback" not in capfd.readouterr().err


def test_weight_buffer_delivers_each_version_once_and_skips_a_torn_one():
    weights = {"weight": torch.randn(3, 2), "count": torch.tensor(7.0, dtype=torch.float64)}
    with tempfile.TemporaryFile() as file:
        writer, reader = (WeightBuffer(file.fileno(), weights) for _ in range(2))
    assert reader.read_if_newer() is None
    writer.write(weights, frames=5)
    torch.testing.assert_close(reader.read_if_newer(), (weights, 5), atol=0, rtol=0)
    assert reader.read_if_newer() is None
    writer.write(weights, frames=6)
    writer._slots["f0"][0, 0, 0] += 1
    assert reader.read_if_newer() is None


def test_sender_never_blocks_and_loses_nothing():
    sending, receiving = socket.socketpair()
    sender, records = StepSender(sending), [bytes([index]) * 100_000 for index in range(20)]
    for index, record in enumerate(records):
        sender.send(record, frames=index + 1, checkpointed_frames=0)
    assert sender.unsent_count > 0 and list(sender.get_records_after(15)) == records[15:]
    received = b""
    while len(received) < 2_000_000:
        received += receiving.recv(1 << 20)
        sender.send(b"", frames=20, checkpointed_frames=20)
    assert received == b"".join(records)
