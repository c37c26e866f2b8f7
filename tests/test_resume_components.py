"""Resuming with components, or in an environment, other than the original."""

import subprocess
import sys
from functools import partial

import gymnasium
import pytest
import torch
from helpers import get_subprocess_environment, run_training

from tqc_torchrl import resume_trainer
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.errors import InputError


def test_another_optimizer_is_refused_unless_its_state_is_interchangeable():
    run_training(dict(optimizer=torch.optim.Adam), frames=120, eval_episodes=0)
    for optimizer in (torch.optim.Adamax, partial(torch.optim.SGD, lr=0.1)):
        with pytest.raises(InputError, match=r"saved optimizer is Adam .* got (Adamax|SGD) "):
            resume_trainer("run", frames=140, optimizer=optimizer)
    with pytest.raises(InputError, match=r"got Adam with \[1, "):
        resume_trainer("run", optimizer=lambda p: torch.optim.Adam([{"params": p[:1]}, {"params": p[1:]}]))
    assert resume_trainer("run", frames=140, optimizer=torch.optim.AdamW).train()["updates"] == 4


def test_env_instances_are_accepted_for_a_run_with_env_kwargs():
    make_instance = partial(gymnasium.make, "Pendulum-v1", g=3.0, max_episode_steps=10)
    run_training(frames=120, env_kwargs={"g": 3.0}, max_episode_steps=10)
    assert evaluate_run("run", env=make_instance(), episodes=1) is not None
    trainer = resume_trainer("run", frames=140, env=make_instance(), eval_env=make_instance())
    assert trainer.train()["frames"] == 140 and trainer.run.read_config().env_kwargs == {"g": 3.0}


@pytest.mark.slow
def test_prioritized_replay_needs_no_cpp_extension():
    program = """
import sys
sys.modules["torchrl._torchrl"] = None  # Importing it now raises ImportError, as an ABI mismatch does.
from helpers import run_training
from torchrl.data import PrioritizedSampler
from tqc_torchrl import resume_trainer

try:
    PrioritizedSampler(10, 0.6, 0.4)
except Exception:
    run_training(prioritized=True, frames=200)
    trainer = resume_trainer("run", frames=300)
    print(trainer.train()["updates"], trainer.learner.sample_batch()["priority_weight"].unique().numel() > 1)
"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=get_subprocess_environment()
    )
    assert result.stdout.split()[-2:] == ["20", "True"], result.stderr
