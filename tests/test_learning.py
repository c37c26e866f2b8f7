"""Short learning runs."""

from pathlib import Path

import pytest
from helpers import read_metrics, run_cli

from recipes import bias_toy, compare_algorithms, custom_loop
from tqc_torchrl.analysis.curves import read_experiments

pytestmark = pytest.mark.slow


def train_and_get_return(*flags, run="run"):
    result = run_cli("train", "--out", "run", *flags)
    assert result.returncode == 0, result.stderr
    return float(read_metrics(run)[-1]["eval_return"])


@pytest.mark.parametrize(
    "flags",
    ["", "--num-envs 8", "--collector process --num-envs 2", "--collector process --num-envs 2 --asynchronous"],
)
def test_each_collector_learns_pendulum(flags):
    flags += " --env Pendulum-v1 --frames 15000 --random-frames 2000 --critic-hidden 64 64 --actor-hidden 64 64"
    assert train_and_get_return("--threads", 1, *flags.split()) > -200


def test_custom_loop_learns():
    assert custom_loop.main() > -250


def test_truncation_reduces_bias_in_single_state_mdp():
    untruncated, truncated = (
        bias_toy.measure_errors("truncation", drop, seeds=5, updates=1_000).mean(1).median() for drop in (0, 4)
    )
    assert untruncated > 2 * abs(truncated)


def test_baseline_runs_can_be_plotted_but_not_resumed():
    returns = compare_algorithms.main(frames=1_100, ppo_frames=4_096, out=Path("runs"))
    experiments = read_experiments(sorted(Path("runs").iterdir()))
    assert [experiment.label for experiment in experiments] == ["DDPG", "PPO", "SAC", "TD3", "fast"]
    assert [experiment.curves[0]["eval_return"][-1] for experiment in experiments] == [
        returns[key] for key in sorted(returns)
    ]
    assert "only a learning curve of SAC" in run_cli("resume", "runs/sac-seed0").stderr
