"""Every exit that can be caught leaves a valid checkpoint, and the caller's process unchanged."""

import gc
import os
import random
import signal
import sys

import gymnasium
import numpy as np
import pytest
import torch
from helpers import assert_identical, make_tiny_config, read_metrics, run_training

from tqc_torchrl import load_policy, make_trainer, resume_trainer
from tqc_torchrl.errors import TrainingError
from tqc_torchrl.training.backup import is_finite


class StepCallback(gymnasium.Wrapper):
    """Pendulum that passes each step's index and reward through `function`."""

    def __init__(self, function=lambda index, reward: reward):
        super().__init__(gymnasium.make("Pendulum-v1"))
        self.function, self.step_count, self.is_closed = function, 0, False

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.step_count += 1
        return observation, self.function(self.step_count, reward), *rest

    def close(self):
        self.is_closed = True


def raise_at(step_index):
    return lambda index, reward: reward * (1 // (index != step_index))


def assert_resumes_identically(trainer, settings, **components):
    resumed = resume_trainer(trainer.run.path, **components)
    resumed.train()
    uninterrupted = run_training(components, out="uninterrupted", **settings)
    assert_identical(resumed.loss_module.state_dict(), uninterrupted.loss_module.state_dict())
    assert_identical(resumed.policy.actor.state_dict(), uninterrupted.policy.actor.state_dict())
    assert read_metrics(trainer.run.path) == read_metrics("uninterrupted")


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1"])
def test_signal_stops_with_a_checkpoint(name):
    number = getattr(signal, name)
    inherited = signal.signal(number, signal.SIG_DFL)
    try:
        trainer = make_trainer(make_tiny_config())
        trainer.register_op("post_steps", lambda: trainer.collected_frames == 150 and os.kill(os.getpid(), number))
        trainer.train()
    finally:
        assert signal.signal(number, inherited) is signal.SIG_DFL
    assert not trainer.is_finished and resume_trainer("run").collected_frames == 150


def test_signal_interrupts_a_long_round_of_updates():
    settings = dict(frames=200, updates_per_frame=2, batch_size=4)
    trainer = make_trainer(make_tiny_config(**settings))
    trainer.register_op("pre_optim_steps", lambda: trainer.collected_frames == 150 and signal.raise_signal(15))
    trainer.train()
    assert 0 < trainer.learner.updates < 100
    assert_resumes_identically(trainer, settings)


def test_signal_interrupts_the_final_evaluation_and_resuming_completes_it():
    eval_env = StepCallback(lambda index, reward: signal.raise_signal(15) or reward if index == 5 else reward)
    trainer = make_trainer(make_tiny_config(), eval_env=eval_env)
    trainer.train()
    assert eval_env.step_count == 5 and not trainer.is_finished
    assert_resumes_identically(trainer, {}, eval_env=StepCallback())


@pytest.mark.parametrize(("failing", "expected_frames"), [("env", 100), ("eval_env", 300)])
def test_env_error_keeps_its_type_and_leaves_a_checkpoint(failing, expected_frames):
    components = dict(env=StepCallback, eval_env=StepCallback)
    with pytest.raises(ZeroDivisionError) as raised:
        run_training(components | {failing: StepCallback(raise_at(133))})
    assert "saved in run" in raised.value.__notes__[0]
    resumed = resume_trainer("run", **components)
    assert resumed.collected_frames == expected_frames and resumed.train()["updates"] == 20


@pytest.mark.parametrize("stage", ["batch_process", "pre_optim_steps", "post_optim", "post_steps"])
def test_hook_error_leaves_a_checkpoint(stage):
    trainer = make_trainer(make_tiny_config())
    trainer.register_op(stage, lambda *_: 1 // (trainer.collected_frames < 200))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    resumed = resume_trainer("run")
    assert resumed.collected_frames == len(resumed.replay_buffer) == 200 and resumed.train()["updates"] == 20


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_divergence_checkpoints_the_last_finite_state(is_asynchronous):
    trainer = make_trainer(make_tiny_config(frames=400))
    trainer.learner.is_asynchronous = is_asynchronous

    def corrupt_critic():
        if trainer.collected_frames == 250:
            next(trainer.loss_module.qvalue_network_params.parameters()).data.fill_(np.nan)

    trainer.register_op("pre_optim_steps", corrupt_critic)
    with pytest.raises(TrainingError, match=r"loss_qvalue became NaN or infinite .* frame 250.*saved in run"):
        trainer.train()
    assert np.isfinite(load_policy("run").act(np.zeros(3))).all()
    resumed = resume_trainer("run")
    assert resumed.collected_frames >= 250 and is_finite(resumed.loss_module.state_dict())
    assert resumed.train()["updates"] == 30


def test_broken_standard_output_stops_with_a_checkpoint_and_one_line(monkeypatch, caplog):
    read_end, write_end = os.pipe()
    trainer = make_trainer(make_tiny_config(quiet=False, eval_every=100))
    trainer.register_op("setup", lambda: os.close(read_end))
    monkeypatch.setattr(sys, "stdout", stream := os.fdopen(write_end, "w"))
    trainer.train()
    with pytest.raises(BrokenPipeError):
        stream.close()
    assert resume_trainer("run").collected_frames == 100
    assert [message for message in caplog.messages if "tqc resume run" in message] == caplog.messages[-1:] != []


def test_missing_standard_output_does_not_stop_training(monkeypatch):
    monkeypatch.setattr(sys, "stdout", None)
    assert run_training(quiet=False).is_finished


def test_damaged_best_policy_is_replaced_at_the_next_evaluation(tmp_path):
    run_training(frames=150)
    (tmp_path / "run/best_policy.npz").write_bytes(b"damaged")
    resume_trainer("run", frames=200).train()
    assert load_policy("run", best=True).metadata["frames"] == 200


def get_process_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state()
    return *generators, torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()


def test_training_leaves_the_process_unchanged_and_ignores_its_default_dtype():
    run_training(out="expected", threads=2)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.no_grad():
            before = get_process_state()
            trainer = make_trainer(make_tiny_config(threads=2))
            assert_identical(get_process_state(), before)
            trainer.train()
            resume_trainer("run")
            assert_identical(get_process_state(), before)
    finally:
        torch.set_default_dtype(torch.float32)
    assert read_metrics("run") == read_metrics("expected")


def test_env_instances_of_the_caller_are_never_closed():
    env, eval_env = StepCallback(), StepCallback()
    make_trainer(make_tiny_config(), env=env, eval_env=eval_env)
    gc.collect()
    run_training(dict(env=env, eval_env=eval_env), frames=50)
    assert not env.is_closed and not eval_env.is_closed
