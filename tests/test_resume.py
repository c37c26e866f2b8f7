import errno
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from counting import assert_real
from helpers import (
    ROOT,
    TINY_FLAGS,
    assert_identical,
    get_subprocess_environment,
    make_tiny_config,
    read_metrics,
    run_training,
)
from torchrl.trainers import TrainerHookBase

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.errors import InputError, TrainingError


def train_until(trainer, frames, action=None):
    """Train, and call `action` (by default, send SIGTERM) after each iteration from `frames` on."""
    action = action or (lambda: os.kill(os.getpid(), signal.SIGTERM))
    trainer.register_op("post_steps", lambda: trainer.collected_frames >= frames and action())
    trainer.train()
    return trainer


def load_last_checkpoint(run):
    return torch.load(sorted(run.glob("checkpoints/*.pt"))[-1], weights_only=True)


def assert_same_run(left, right):
    assert_identical(load_last_checkpoint(left), load_last_checkpoint(right))
    assert read_metrics(left) == read_metrics(right)
    for name in ("policy.npz", "best_policy.npz"):
        assert (left / name).read_bytes() == (right / name).read_bytes()


@pytest.mark.parametrize(
    "settings",
    [
        dict(),
        dict(compile=True, preset="small"),
        pytest.param(dict(compile=True, auto_drop=True), marks=pytest.mark.slow),
        dict(preset="small"),
        dict(auto_drop=True, frames=2_400, num_envs=2),
        dict(env="Hopper-v5", num_envs=3, n_step=3, prioritized=True, noise_correlation=0.8, buffer_size=500),
        dict(env="Humanoid-v5", normalize_observations=True, schedule="cosine", policy_delay=3, frame_stack=2),
        dict(env="Ant-v5", buffer_storage="disk", max_episode_steps=170),
        dict(env="gymnasium_robotics:PointMaze_UMaze-v3", hindsight=True, max_episode_steps=70),
    ],
    ids=str,
)
def test_stopped_moved_and_resumed_run_is_bit_identical(tmp_path, caplog, settings):
    settings = dict(frames=1_300, eval_every=400, updates_per_frame=0.03) | settings
    run_training(out="uninterrupted", **settings)
    assert not train_until(make_trainer(make_tiny_config(**settings)), 50).is_finished
    assert not train_until(resume_trainer("run"), 730).is_finished
    shutil.move("run", "moved")
    resume_trainer("moved").train()
    assert "fresh" not in caplog.text
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "moved")


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_process_group_saves_checkpoint(signal_number):
    command = [sys.executable, "-m", "tqc_torchrl", "train", *TINY_FLAGS, "--collector", "process", "--out", "run"]
    with subprocess.Popen(
        command, env=get_subprocess_environment(), stdout=subprocess.PIPE, text=True, process_group=0
    ) as process:
        process.stdout.readline()
        time.sleep(1)
        os.killpg(process.pid, signal_number)
        assert "To continue: tqc resume run" in process.communicate(timeout=15)[0]
    assert process.returncode == 130 and resume_trainer("run").collected_frames == load_policy("run").metadata["frames"]


def test_extended_run_equals_longer_run():
    run_training(frames=350, n_step=3, schedule="constant")
    extended = resume_trainer("run", frames=600)
    extended.train()
    assert_identical(
        extended.loss_module.state_dict(),
        run_training(frames=600, n_step=3, schedule="constant", out="long").loss_module.state_dict(),
    )
    assert resume_trainer("run").is_finished
    with pytest.raises(InputError, match="at frame 600 already"):
        resume_trainer("run", frames=100)


def test_unrestorable_env_starts_fresh_episodes(caplog):
    train_until(make_trainer(make_tiny_config(env="Counting-v0", n_step=3, gamma=0.5, num_envs=2)), 150)
    trainer = resume_trainer("run")
    trainer.train()
    assert "fresh episodes" in caplog.text and len(trainer.replay_buffer) == 300
    assert_real(trainer.replay_buffer[:], n_step=3)


def test_observation_mismatch_after_restore_starts_fresh_episodes(tmp_path, caplog):
    train_until(make_trainer(make_tiny_config(env_kwargs=dict(g=10.0))), 150)
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace("g = 10.0", "g = 9.0"))
    resume_trainer("run").train()
    assert "fresh episodes" in caplog.text


def test_hook_state_is_restored():
    class BatchCounter(TrainerHookBase):
        batches = 0

        def register(self, trainer, name):
            trainer.register_module(name, self)
            trainer.register_op("post_steps", lambda: setattr(self, "batches", self.batches + 1))

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state):
            self.batches = state["batches"]

    run_training(dict(hooks=[BatchCounter()]))
    resume_trainer("run", frames=400, hooks=[hook := BatchCounter()]).train()
    assert hook.batches == 8


def flip_tensor_bit(path):
    content = bytearray(path.read_bytes())
    largest_tensor = max(torch.load(path)["policy_state"]["published"].values(), key=torch.numel)
    content[content.index(largest_tensor.contiguous().numpy().tobytes()) + 5] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip_tensor_bit, lambda path: os.truncate(path, 9_000), lambda path: os.truncate(path, 0)]
)
def test_damaged_checkpoint_is_reported_and_previous_one_is_used(tmp_path, caplog, damage):
    run_training(checkpoint_minutes=0, eval_every=50, out="uninterrupted")
    shutil.copytree("uninterrupted", "run")
    older, newer = sorted(tmp_path.glob("run/checkpoints/*"))
    damage(newer)
    trainer = resume_trainer("run")
    assert trainer.collected_frames == 250 and f"{newer} is damaged" in caplog.text
    assert not newer.with_suffix(".damaged").exists()
    trainer.train()
    assert newer.with_suffix(".damaged").exists()
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "run")
    damage(older), damage(newer)
    with pytest.raises(InputError, match="Every checkpoint is damaged"):
        resume_trainer("run")


def test_full_disk_is_reported_and_keeps_previous_checkpoint(tmp_path):
    run_training()
    trainer, limits = resume_trainer("run", frames=400), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(TrainingError, match=rf"Cannot write .*400\.pt: {os.strerror(errno.EFBIG)}"):
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["000000000300.pt"]
    assert resume_trainer("run").collected_frames == 300


def test_locked_run_directory_is_refused():
    def open_locked_run():
        with pytest.raises(InputError, match="Another process"):
            resume_trainer("run")
        with pytest.raises(InputError, match="Another process"):
            second_trainer.train()
        trainer.request_stop()

    trainer, second_trainer = make_trainer(make_tiny_config()), make_trainer(make_tiny_config())
    assert train_until(trainer, 100, open_locked_run).collected_frames == 100


def test_stale_trainer_cannot_overwrite_later_checkpoint():
    run_training()
    stale = resume_trainer("run", frames=350)
    resume_trainer("run", frames=400).train()
    with pytest.raises(InputError, match="trained further"):
        stale.train()


@pytest.mark.parametrize("file", ["run.json", "checkpoint", "policy.npz"])
def test_newer_format_is_refused_naming_both_versions(tmp_path, file):
    run_training()
    run = tmp_path / "run"
    if file == "run.json":
        (run / file).write_text('{"format_version": 7}')
    elif file == "checkpoint":
        torch.save({"format_version": 7}, run / "checkpoints/000000000300.pt")
    else:
        np.savez(run / file, header=json.dumps({"format_version": 7}))
    with pytest.raises(InputError, match=r"version 7.*up to version 3"):
        (load_policy if file == "policy.npz" else resume_trainer)(run)


def test_checkpoint_size_depends_on_stored_rows_not_capacity(tmp_path):
    def get_size(frames, rows):
        config = make_tiny_config(frames=frames, prioritized=True, random_frames=10**6, out=f"run{frames}-{rows}")
        return next(train_until(make_trainer(config), rows).run.checkpoints.iterdir()).stat().st_size

    assert get_size(10**6, 1_000) - get_size(2_000, 1_000) < 100
    assert get_size(10**6, 3_000) - get_size(10**6 + 1, 1_000) == pytest.approx(2_000 * 45, rel=0.4)


def test_run_from_unavailable_gpu_resumes_on_cpu(tmp_path, caplog):
    run_training()
    config = tmp_path / "run/config.toml"
    config.write_text(config.read_text().replace('device = "cpu"', 'device = "cuda:99"'))
    state = load_last_checkpoint(tmp_path / "run")
    state["random"]["learner_gpu"] = torch.zeros(16, dtype=torch.uint8)
    state["learner"]["optimizer"]["param_groups"][0].update(capturable=True, lr=torch.tensor(3e-4))
    torch.save(state, tmp_path / "run/checkpoints/000000000300.pt")
    resume_trainer("run", frames=400).train()
    assert "no cuda:99" in caplog.text and read_metrics("run")[-1]["updates"] == "30"


@pytest.mark.parametrize("fixture", sorted((ROOT / "tests/fixtures").glob("format-*")), ids=lambda path: path.name)
def test_runs_of_every_format_resume_and_are_upgraded(tmp_path, fixture):
    shutil.copytree(fixture / "run", "run")
    expected, saved = json.loads((fixture / "expected.json").read_text()), load_last_checkpoint(tmp_path / "run")
    np.testing.assert_allclose(load_policy("run").act(expected["observations"]), expected["actions"], atol=1e-5)
    trainer = resume_trainer("run", frames=400)
    restored = trainer.state_dict()
    for name, parameter in trainer.loss_module.named_parameters():
        assert torch.equal(parameter, saved["loss"][name]), name
    saved_optimizer = saved["hooks"]["optimization_stepper"]["optimizer"]
    assert_identical(restored["learner"]["optimizer"]["state"], saved_optimizer["state"])
    trainer.train()
    rows = read_metrics("run")
    assert [row["frames"] for row in rows] == ["250", "400"] and "discarded_transitions" in rows[0]
    manifest = json.loads((tmp_path / "run/run.json").read_text())
    assert (manifest["format_version"], manifest["custom_components"]) == (3, []) and "own_parts" not in manifest


@pytest.mark.slow
def test_resume_after_fifty_random_kills_is_bit_identical(tmp_path):
    flags = [*TINY_FLAGS, "--env", "Hopper-v5", "--frames", "15000", "--eval-every", "1000"]

    def start_command(*arguments):
        command = [sys.executable, "-m", "tqc_torchrl", *arguments]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=get_subprocess_environment())

    command = [sys.executable, ROOT / "tests/kill_repeatedly.py", *flags, "--checkpoint-minutes", "0"]
    staging_file_counts = subprocess.check_output(command, text=True, env=get_subprocess_environment()).split()
    assert len(staging_file_counts) == 50 and set(staging_file_counts) <= {"0", "1"}
    assert staging_file_counts.count("1") >= 10  # These kills interrupted a save.
    with (
        start_command("resume", "run") as resumed,
        start_command("train", *flags, "--out", "uninterrupted") as uninterrupted,
    ):
        resumed.communicate(), uninterrupted.communicate()
    assert (resumed.returncode, uninterrupted.returncode) == (0, 0)
    assert_same_run(tmp_path / "uninterrupted", tmp_path / "run")
