"""The GRU, demonstrations and `init_from` with each way of distributing a run."""

import socket
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from feature_checks import FINE_TUNING, RECURRENT, assert_run_is_fine_tuned, create_prior_knowledge
from helpers import ROOT, get_subprocess_environment, make_tiny_config, run_training
from test_ray import run_on_ray

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.errors import InputError
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.training.sweep import train_sweep

pytestmark = pytest.mark.slow


def test_process_workers():
    create_prior_knowledge(**RECURRENT)
    run_training(**FINE_TUNING, collector="process", workers=2)
    assert_run_is_fine_tuned("run")


def test_ray_workers():
    create_prior_knowledge(**RECURRENT)
    run_on_ray(f"from helpers import run_training; run_training(**{FINE_TUNING}, collector='ray', workers=2)")
    assert_run_is_fine_tuned("run")


def test_two_ranks():
    create_prior_knowledge(**RECURRENT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={port}", ROOT / "tests/feature_checks.py", "check_two_ranks"]
    variables = get_subprocess_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    result = subprocess.run(command, capture_output=True, text=True, env=variables, timeout=600)
    assert result.returncode == 0, result.stderr[-5000:]
    assert_run_is_fine_tuned("run")


@pytest.mark.parametrize("settings", [RECURRENT, {}], ids=["recurrent", "batched"])
def test_sweep(settings):
    create_prior_knowledge(**settings)
    assert train_sweep(make_tiny_config(**FINE_TUNING), sweep={"target_rate": [0.01, 0.1]}, batch_agents=True)
    members = RunDirectory("run").get_members()
    assert len(members) == 2
    for member in members:
        assert_run_is_fine_tuned(member.path)


def test_realtime_acts_with_the_loaded_recurrent_policy_and_resumes():
    create_prior_knowledge(**RECURRENT, normalize_observations=False)  # The statistics would change the policy.
    settings = FINE_TUNING | dict(realtime=True, noise_scales=(0, 0), max_episode_steps=5)
    make_trainer(make_tiny_config(**settings)).train()
    assert_run_is_fine_tuned("run")
    columns, policy = RunDirectory("run").load_checkpoint()["replay"]["columns"], load_policy("run")
    first_row = len(columns["action"]) - FINE_TUNING["frames"]
    for step in range(15):
        if step % 5 == 0:
            policy.reset()
        action = policy.act(columns["observation"][first_row + step].numpy())
        np.testing.assert_allclose(action, columns["action"][first_row + step], atol=0.01)
    resume_trainer("run", frames=300).train()
    assert_run_is_fine_tuned("run")


def test_realtime_refuses_invalid_demonstrations_before_the_first_step():
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make("Pendulum-v1"))
    np.savez("invalid.npz", observations=np.zeros((3, 2)), actions=np.zeros((2, 1)), rewards=[0, 0], terminals=[0, 1])
    with pytest.raises(InputError, match="observation"):
        make_trainer(make_tiny_config(realtime=True, demonstrations="invalid.npz"), env=env).train()
    assert env.episode_lengths == env.episode_count == 0
