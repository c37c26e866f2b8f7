"""Runs on every rank under torchrun. test_distributed.py passes the name of one function."""

import os
import sys

import torch
import torch.distributed as dist
import toy_envs  # noqa: F401  (registers the envs)
from helpers import assert_identical, make_loss, make_random_batch, make_tiny_config, run_training

from tqc_torchrl import TQCStepper, make_trainer, resume_trainer
from tqc_torchrl.learner.distributed import DistributedLearner

SETTINGS = dict(num_envs=4, n_step=3, prioritized=True, frames=480, frames_per_batch=40, buffer_size=200)


def assert_same_on_all_ranks(value):
    dist.all_gather_object(values := [None] * dist.get_world_size(), value)
    assert_identical(values[0], values[-1])


def check_ranks_stay_identical(compile=False):
    trainer = run_training(out="uninterrupted", eval_every=200, auto_drop=True, compile=compile, **SETTINGS)
    assert trainer.stepper.is_compiled == compile and trainer.stepper.updates == 38
    assert_same_on_all_ranks([trainer.loss_module.state_dict(), trainer.policy.actor.state_dict()])
    assert len(trainer.replay_buffer) == 100
    dist.all_gather_object(shards := [None] * 2, trainer.replay_buffer[:]["observation"])
    assert not torch.equal(*shards)
    return trainer


def check_stop_on_one_rank_resumes_identically(expected):
    trainer = make_trainer(make_tiny_config(eval_every=200, auto_drop=True, **SETTINGS))
    trainer.register_op(
        "post_steps", lambda: dist.get_rank() and trainer.learner.updates > 20 and trainer.request_stop()
    )
    assert trainer.train()["frames"] == 320
    resumed = resume_trainer("run")
    resumed.train()
    assert_identical(resumed.loss_module.state_dict(), expected.loss_module.state_dict())


def check_two_ranks_match_the_joined_batch():
    losses = []
    for is_distributed in (False, True):
        torch.manual_seed(0)
        stepper = TQCStepper(make_loss(), max_grad_norm=0.5, compile=False)
        learner = DistributedLearner(stepper) if is_distributed else stepper
        for _ in range(5):
            batch = make_random_batch(16)
            batch["action_noise"], batch["next", "action_noise"] = torch.randn(2, *batch["action"].shape)
            learner.update(batch.chunk(2)[dist.get_rank()] if is_distributed else batch)
        losses.append(list(stepper.loss.parameters()))
    torch.testing.assert_close(*losses, atol=1e-6, rtol=1e-5)


def check_training():
    check_stop_on_one_rank_resumes_identically(check_ranks_stay_identical())
    check_two_ranks_match_the_joined_batch()
    run_training(env="Counting-v0", num_envs=4, n_step=3, gamma=0.5, frames=200, frames_per_batch=40, out="two-ranks")
    resume_trainer("one-rank", frames=400).train()


def check_compiled_training():
    check_ranks_stay_identical(compile=True)


def kill_second_rank():
    trainer = make_trainer(make_tiny_config(frames=10**6, frames_per_batch=40, worker_timeout=20))
    trainer.register_op("post_steps", lambda: trainer.collected_frames == 200 and trainer.save_checkpoint())
    trainer.register_op("post_steps", lambda: trainer.collected_frames == 400 and dist.get_rank() and os._exit(9))
    trainer.train()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
