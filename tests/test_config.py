"""Presets, resolution and limits of the configuration."""

import resource
import shutil
from dataclasses import fields

import gymnasium
import numpy as np
import psutil
import pytest
from helpers import ROOT, make_tiny_config, run_training
from hydra.utils import instantiate

from tqc_torchrl import TQCConfig, make_trainer, resume_trainer, runtime
from tqc_torchrl.config.presets import FORMAT_2_VALUES
from tqc_torchrl.config.sections import RunConfig, resolve_config
from tqc_torchrl.config.toml_file import clear_preset_values, get_explicit_keys, read_config, read_overrides
from tqc_torchrl.errors import InputError


def test_presets_have_the_published_values():
    paper = TQCConfig(env="Hopper-v5", preset="paper").resolved()
    assert (paper.num_critics, paper.critic_hidden, paper.num_quantiles) == (5, (512,) * 3, 25)
    assert (paper.actor_hidden, paper.learning_rate, paper.batch_size) == ((256, 256), 3e-4, 256)
    assert (paper.gamma, paper.target_rate, paper.buffer_size, paper.updates_per_frame) == (0.99, 0.005, 1e6, 1)
    drops = {"Hopper-v5": 5, "HalfCheetah-v5": 0, "Walker2d-v5": 2, "Ant-v5": 2, "Humanoid-v5": 2, "HopperBot-v0": 2}
    assert {env: TQCConfig(env=env, preset="small").resolved().drop_per_critic for env in drops} == drops
    small = TQCConfig(preset="small").resolved()
    assert (small.num_critics, small.critic_hidden) == (2, (256, 256)) and small.random_frames <= 5_000
    loss = make_trainer(TQCConfig(env="Hopper-v5", preset="small", device="cpu")).loss_module
    assert (loss.alpha, loss.target_entropy, loss.top_quantiles_to_drop_per_net) == (1, -3, 5)
    assert make_trainer(make_tiny_config(preset="small"), env=gymnasium.make("Hopper-v5")).config.drop_per_critic == 5


@pytest.mark.parametrize("env_count", [None, 64, 16_384])
def test_parallel_preset_keeps_its_rates_per_step_for_any_env_count(env_count):
    config = resolve_config(TQCConfig(preset="parallel", num_envs=env_count))
    count = config.collection.num_envs
    assert count == (env_count or 1_024) and config.learner.updates_per_frame * count == 4
    intervals = config.collection.frames_per_batch, config.learner.random_frames, config.evaluation.eval_every
    assert [interval / count for interval in intervals] == [4, 10, 250]


def test_either_update_rate_replaces_the_one_of_the_preset():
    assert resolve_config(TQCConfig(preset="parallel", updates_per_frame=0.5)).learner.updates_per_frame == 0.5
    assert resolve_config(TQCConfig(updates_per_step=2, num_envs=8)).learner.updates_per_frame == 0.25


@pytest.mark.parametrize("bounds", [("-1,-2", "3"), ([-1, -2], 3), (np.array([-1, -2]), np.float32(3))])
def test_action_bounds_are_numbers_or_lists(bounds):
    assert TQCConfig(action_bounds=bounds).resolved().action_bounds == ((-1.0, -2.0), 3.0)


def test_every_setting_reaches_a_section():
    section_fields = {field.name for section in fields(RunConfig) for field in fields(section.type)}
    indirect_fields = {"preset", "out", "updates_per_step", "init_from"}
    assert {field.name for field in fields(TQCConfig)} - section_fields == indirect_fields
    assert resolve_config(TQCConfig(learning_rate=0.5)).learner.actor_learning_rate == 0.5


def test_explicit_value_equal_to_the_preset_survives_a_change_of_preset(tmp_path):
    run_training(learning_rate=1e-3, frames=50)
    small = TQCConfig(**read_overrides("run/config.toml") | {"preset": "small"}).resolved()
    assert (small.learning_rate, small.target_rate) == (1e-3, 0.005)
    (tmp_path / "copy.toml").write_text((tmp_path / "run/config.toml").read_text())
    assert read_overrides("copy.toml")["target_rate"] == 0.05


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (True, 0)),
        ({"preset": "large", "num_envs": 64}, (True, 0)),
        ({"drop_per_critic": 0}, (False, 0)),
        ({"drop_per_critic": 5, "auto_drop": True}, (True, 5)),
        ({"auto_drop": False}, (False, 3)),
        ({"recurrent": "gru"}, (False, 3)),
        ({"noise_scales": (0.5, 2)}, (False, 3)),
        ({"num_envs": 65}, (False, 3)),
        ({"preset": "parallel", "num_envs": 8}, (False, 3)),
    ],
    ids=str,
)
def test_drop_is_tuned_unless_it_is_set_or_cannot_be_measured(settings, expected):
    config = TQCConfig(**settings)
    resolved = config.resolved()
    assert (resolved.auto_drop, resolved.drop_per_critic) == expected
    assert resolved.resolved() == resolved and clear_preset_values(resolved, get_explicit_keys(config)) == config


@pytest.mark.parametrize("is_upgraded", [False, True])
def test_format_2_run_keeps_its_settings_although_the_preset_changed(is_upgraded):
    shutil.copytree(ROOT / "tests/fixtures/format-2-n-step/run", "run")
    if is_upgraded:
        resume_trainer("run", frames=400).train()
    for config in (resume_trainer("run").config, TQCConfig(**read_overrides("run/config.toml")).resolved()):
        assert (config.preset, config.auto_drop, config.drop_per_critic) == ("fast", False, 3)
        assert {name: getattr(config, name) for name in FORMAT_2_VALUES} == FORMAT_2_VALUES


def test_hydra_instantiates_the_config():
    settings = dict(critic_hidden=[8, 8], frames=1e3, env_kwargs=dict(sizes=[1, 2], table=dict(g=1.0)))
    config = instantiate({"_target_": "tqc_torchrl.TQCConfig", **settings}).resolved()
    assert config == TQCConfig(**settings).resolved() and type(config.env_kwargs["sizes"]) is list
    assert config.critic_hidden == (8, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(critic_hidden=(10**6, 10**6)), "Lower critic_hidden"),
        (dict(actor_hidden=(10**6, 10**6)), "actor_hidden"),
        (dict(num_quantiles=10**12), "GB"),
        (dict(batch_size=10**8, buffer_size=10**8, num_critics=100), "Lower batch_size"),
        (dict(frames=10**13, frames_per_batch=10**13), "Lower frames_per_batch"),
        (dict(frame_stack=10**9), "frame_stack must be from 1 to 1000"),
        (dict(num_envs=100_000), "num_envs must be from 1 to 65536"),
        (dict(critic_hidden=(1,) * 1_000), "at most 100 layers"),
        (dict(updates_per_step=2), "not both"),
        (dict(action_bounds=(1, -1)), "LOW <= HIGH"),
        (dict(action_bounds=(-1, 0, 1)), "must be LOW HIGH"),
        (dict(action_bounds=((-1, -1), (1, 1, 1))), "one per dimension"),
        (dict(action_bounds=(-1, float("inf"))), "finite number"),
        (dict(noise_scales=(0.5, 2), auto_drop=True), "noise_scales of 1 1"),
        (dict(eval_episodes=0, target_return=1), "requires evaluation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_beyond_the_limits_are_refused_before_allocation(settings, message):
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(**settings))


@pytest.mark.parametrize(
    "text",
    ["frames = " + "[" * 3_000 + "]" * 3_000, "env_kwargs" + ".a" * 3_000 + " = 1", "seed" + ".a" * 3_000 + "=1"],
)
def test_deeply_nested_toml_is_refused(tmp_path, text):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match="nested too deeply"):
        read_config("run.toml")


def test_available_memory_honors_the_address_space_limit():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 10**8, limits[1]))
    try:
        available = runtime.get_available_memory()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert available == pytest.approx(10**8, rel=0.2)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "{limit}", "cpu.max": "50000 100000"},
        {"memory/memory.limit_in_bytes": "{limit}", "cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_are_honored(tmp_path, monkeypatch, files):
    monkeypatch.setattr(runtime, "_CGROUP_ROOT", tmp_path)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text.format(limit=psutil.Process().memory_info().rss + 10**8))
    assert runtime.get_available_memory() == pytest.approx(10**8, rel=0.2) and runtime.get_cpu_count() == 1
