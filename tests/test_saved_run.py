"""Evaluating and auditing saved runs: rebuilt envs and networks, and the caller's process state."""

import pickle
import random
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from broken_envs import PointMass
from helpers import run_training
from torch import nn

from tqc_torchrl import TQCLoss, audit, audit_run, check_collection, check_env, load_policy, make_env
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.errors import InputError


class ConstantReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2.0


class ClosedFlag(PointMass):
    """Also draws from every global generator."""

    is_closed = False

    def reset(self, **options):
        random.random(), np.random.random(), torch.rand(1)
        return super().reset(**options)

    def close(self):
        self.is_closed = True


def create_point_mass():
    return PointMass()


def get_process_state():
    generators = pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))
    return generators, torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()


@pytest.fixture
def restore_default_dtype():
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("restore_default_dtype")
def test_analyses_keep_process_state_and_env_instance_under_float64_default():
    loss, env = run_training(dict(env=PointMass), gamma=0.3).loss_module, ClosedFlag()
    analyses = [
        lambda: load_policy("run").act(np.ones(3)).tolist(),
        lambda: evaluate_run("run", 1, env=env).returns.tolist(),
        lambda: audit(loss, env, effort=0.25, quiet=True)["bias"],
        lambda: check_env(env),
        lambda: check_collection(ClosedFlag, lambda create_env: [make_env(create_env).rollout(10)]),
    ]
    expected = [analysis() for analysis in analyses]
    torch.set_default_dtype(torch.float64)
    state = get_process_state()
    for analysis, result in zip(analyses, expected, strict=True):
        assert analysis() == result
        assert get_process_state() == state and not env.is_closed


def test_recorded_factory_and_wrappers_are_rebuilt():
    run_training(env=f"{__name__}:create_point_mass", wrappers=(f"{__name__}:ConstantReward",), gamma=0.0001)
    assert evaluate_run("run", 1).returns.tolist() == [2 * 60]
    assert audit_run("run", effort=0.25, quiet=True)["mean_absolute_return"] == pytest.approx(2, abs=0.01)


def test_custom_loss_and_backbone_are_passed_again():
    class LossWithState(TQCLoss):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.register_buffer("extra", torch.zeros(1))

    components = dict(loss=LossWithState, backbone=lambda feature_size: nn.Linear(feature_size, 5))
    loss = run_training(components, gamma=0.3).loss_module
    with pytest.raises(InputError, match=r"audit_run\(run, backbone=..., loss=...\)"):
        audit_run("run")
    with pytest.raises(InputError, match=r"evaluate_run\(run, backbone=...\)"):
        evaluate_run("run", 1)
    report = audit_run("run", effort=0.25, quiet=True, **components)
    assert report["bias"] == audit(loss, "Pendulum-v1", effort=0.25, quiet=True)["bias"]
    assert evaluate_run("run", 1, backbone=components["backbone"]).lengths.tolist() == [200]


def test_module_in_run_directory_is_imported_only_if_the_caller_names_it(monkeypatch):
    run_training(max_episode_steps=3)
    config = Path("run/config.toml")
    config.write_text(config.read_text().replace('"Pendulum-v1"', '"shipped_module:Pendulum-v1"'))
    Path("run/shipped_module.py").touch()
    monkeypatch.syspath_prepend("run")
    for analyze in (lambda: evaluate_run("run", 1), lambda: audit_run("run")):
        with pytest.raises(InputError, match="shipped_module"):
            analyze()
    assert "shipped_module" not in sys.modules
    assert evaluate_run("run", 1, env="shipped_module:Pendulum-v1").lengths.tolist() == [3]
    del sys.modules["shipped_module"]
