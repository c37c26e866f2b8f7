"""Data-parallel training with Gloo, on loopback or between network namespaces that the test creates."""

import shlex
import socket
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TINY_FLAGS, get_subprocess_environment, read_metrics, run_training

from tqc_torchrl import resume_trainer
from tqc_torchrl.replay.sharding import merge_ring_states, split_ring_state

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def run_two_ranks(function_name):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [*TORCHRUN, "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command += [ROOT / "tests/distributed_checks.py", function_name]
    variables = get_subprocess_environment(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    return subprocess.run(command, capture_output=True, text=True, env=variables, timeout=600)


def get_sorted_transitions(trainer):
    transitions = trainer.replay_buffer[:]
    columns = [transitions[key] for key in ("observation", "action", ("next", "observation"), ("next", "reward"))]
    return sorted(torch.cat(columns, 1).tolist())


def assert_counting_transitions_are_real(trainer, expected_count):
    transitions = trainer.replay_buffer[:]
    steps = transitions["next", "observation"][:, :3] - transitions["observation"][:, :3]
    assert len(transitions) == expected_count and not steps[:, :2].any()
    assert torch.equal(steps[:, 2], transitions["steps_to_next_obs"][:, 0].float())


@pytest.mark.slow
def test_two_ranks_agree_and_runs_resume_on_another_number_of_ranks():
    run_training(env="Counting-v0", n_step=3, gamma=0.5, frames=200, out="one-rank")
    result = run_two_ranks("check_training")
    assert result.returncode == 0, result.stderr[-5000:]
    assert read_metrics("run") == read_metrics("uninterrupted")
    assert_counting_transitions_are_real(resume_trainer("one-rank"), 400)
    resumed = resume_trainer("two-ranks", frames=280)
    resumed.train()
    assert_counting_transitions_are_real(resumed, 280)


@pytest.mark.parametrize("shard_count", [2, 3, 5])
@pytest.mark.parametrize("buffer_size", [90, 1_000])
def test_splitting_and_merging_shards_keeps_every_transition(shard_count, buffer_size):
    trainer = run_training(env="Counting-v0", num_envs=3, n_step=2, prioritized=True, buffer_size=buffer_size)
    expected = get_sorted_transitions(trainer)
    shards = split_ring_state(trainer.replay.state_dict(), shard_count)
    assert sum(int(shard["write_counts"].sum()) for shard in shards) == trainer.collected_frames
    restored = resume_trainer("run")
    restored.replay.load_state_dict(merge_ring_states(shards))
    assert get_sorted_transitions(restored) == expected


@pytest.mark.slow
def test_compiled_ranks_stay_identical():
    result = run_two_ranks("check_compiled_training")
    assert result.returncode == 0, result.stderr[-5000:]


@pytest.mark.slow
def test_dead_rank_stops_the_job_with_a_checkpoint():
    result = run_two_ranks("kill_second_rank")
    assert result.returncode != 0 and "Another rank exited" in result.stderr
    resumed = resume_trainer("run", frames=500)
    assert resumed.collected_frames == 400 and len(resumed.replay_buffer) == 200 + 100
    assert resumed.train()["updates"] == 40


@pytest.mark.slow
def test_two_nodes_in_separate_network_namespaces():
    def format_node_command(index):
        flags = ["--nnodes=2", f"--node-rank={index}", "--master-addr=10.77.0.1", "--master-port=29500"]
        training = shlex.join(
            [*TORCHRUN, *flags, "-m", "tqc_torchrl", "train", *TINY_FLAGS, "--frames=400", "--out=run"]
        )
        network = (
            f"ip link set lo up && ip address add 10.77.0.{index + 1}/24 dev node{index} && ip link set node{index} up"
        )
        return f"{network} && GLOO_SOCKET_IFNAME=node{index} {training}"

    script = f"""
        mount -t tmpfs tmpfs /run && ip netns add second || exit
        ip link add node0 type veth peer name node1 netns second || exit
        ip netns exec second sh -c {shlex.quote(format_node_command(1))} &
        {format_node_command(0)} && wait $!
    """
    namespaces = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]
    variables = get_subprocess_environment(CUDA_VISIBLE_DEVICES="")
    result = subprocess.run(
        [*namespaces, "sh", "-c", script], capture_output=True, text=True, env=variables, timeout=600
    )
    assert result.returncode == 0, result.stderr[-5000:]
    assert result.stdout.count("on 2 ranks") == 1 and read_metrics("run")[-1]["updates"] == "30"
