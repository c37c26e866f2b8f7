"""`init_from`, `load_critics`, and evaluation on another env."""

import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from counting import assert_real
from helpers import ROOT, assert_identical, make_stock_critic, make_tiny_config, read_metrics, run_training
from tensordict import TensorDict
from test_demonstrations import ENV_ID, record_counting_episodes
from torchrl.modules import MLP
from toy_envs import AnySpaces

from tqc_torchrl import TQCConfig, load_critics, load_policy, make_trainer, resume_trainer
from tqc_torchrl.analysis.evaluate import evaluate_run
from tqc_torchrl.cli import main
from tqc_torchrl.config.toml_file import read_config
from tqc_torchrl.errors import InputError
from tqc_torchrl.persistence.run_directory import RunDirectory

SETTINGS = dict(
    frames=100, random_frames=50, batch_size=16, updates_per_frame=0.1, eval_episodes=0, compile=False, device="cpu"
)
FLAGS = ["--frames", "50", "--eval-episodes", "0", "--device", "cpu", "--out", "new"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    settings = dict(env_kwargs={"g": 9.0}, max_episode_steps=20, gamma=0.9, frames=200, drop_per_critic=1)
    return run_training(out=str(tmp_path_factory.mktemp("source") / "run"), **settings)


def create_trainer(source_path, components=None, **settings):
    defaults = SETTINGS | {"env": read_config(Path(source_path, "config.toml")).env, "out": "new", "quiet": True}
    return make_trainer(TQCConfig(init_from=str(source_path), **defaults | settings), **(components or {}))


def read_files(directory):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in directory.rglob("*") if path.is_file()}


def get_learned_tensors(loss):
    return {name: value for name, value in loss.state_dict().items() if not name.endswith(("_init", "_extra_state"))}


def test_loads_every_learned_tensor_and_leaves_the_source_unchanged(source, capsys):
    files, trainer = read_files(source.run.root), create_trainer(source.run.path, seed=1, quiet=False)
    assert_identical(get_learned_tensors(trainer.loss_module), get_learned_tensors(source.loss_module))
    assert (trainer.config.critic_hidden, trainer.config.gamma, trainer.config.drop_per_critic) == ((16,), 0.9, 1)
    assert not trainer.is_warming_up and not len(trainer.replay)
    assert trainer.train()["updates"] == 5 and read_files(source.run.root) == files
    report = "200: the actor, 2 critics and their targets, the observation normalizer, the reward scale, alpha 0.0"
    assert report in capsys.readouterr().out


def test_loss_settings_of_the_new_run_take_precedence(source):
    loss = create_trainer(source.run.path, initial_alpha=0.5, entropy_per_dimension=-3, drop_per_critic=2).loss_module
    assert (float(loss.alpha), float(loss.target_entropy), loss.top_quantiles_to_drop_per_net) == (0.5, -3, 2)


@pytest.mark.parametrize("fixture", sorted(ROOT.glob("tests/fixtures/*/run")), ids=lambda path: path.parent.name)
def test_released_formats_load_with_their_replay(fixture):
    shutil.copytree(fixture, "old")
    config, old = read_config("old/config.toml"), resume_trainer("old")
    settings = {name: getattr(config, name) for name in ("hindsight", "prioritized", "max_episode_steps")}
    trainer = create_trainer("old", init_replay=True, **settings)
    assert_identical(get_learned_tensors(trainer.loss_module), get_learned_tensors(old.loss_module))
    batch = old.replay_buffer[:]
    assert sorted(trainer.replay_buffer[:]["action"].tolist()) == sorted(batch["action"].tolist())
    fields = old.policy.fields
    observation = {field.name: batch[field.key] for field in fields} if fields[0].path else batch["observation"]
    quantiles = load_critics("old").compute_quantiles(observation, batch["action"])
    np.testing.assert_allclose(quantiles, old.loss_module.eval().quantiles(batch).detach(), rtol=1e-4, atol=1e-5)
    assert trainer.train()["updates"] == 5 and len(trainer.replay) == len(batch) + 100


def test_run_killed_after_its_start_resumes_without_the_source(source):
    shutil.copytree(source.run.path, "old")
    create_trainer("old", init_replay=True, out="uninterrupted").train()
    trainer = create_trainer("old", init_replay=True)

    def copy_run(_):
        if not Path("killed").exists():
            shutil.copytree("new", "killed")

    trainer.register_op("batch_process", copy_run)
    trainer.train()
    shutil.rmtree("old")
    resume_trainer("killed").train()
    assert read_metrics("killed") == read_metrics("uninterrupted")
    extended = resume_trainer("new", frames=400)
    extended.train()
    assert len(extended.replay) == 600


@pytest.mark.parametrize(("storage", "has_new_demonstrations"), [("device", False), ("device", True), ("disk", True)])
def test_replay_and_demonstrations_carry_over(storage, has_new_demonstrations):
    episodes = record_counting_episodes()
    run_training({"demonstrations": episodes}, env="Counting-v0", gamma=0.5, n_step=3, num_envs=2, frames=100)
    components = {"demonstrations": episodes[:3]} if has_new_demonstrations else {}
    settings = dict(init_replay=True, demonstration_ratio=0.5, pretrain_updates=3, buffer_storage=storage, seed=1)
    trainer = create_trainer("run", components, **settings)
    assert not Path("new").exists() and trainer.train()["updates"] == 8
    transitions = trainer.replay_buffer[:]
    assert_real(transitions, n_step=3)
    expected_count = sum(len(episode["rewards"]) for episode in components.get("demonstrations", episodes))
    assert (transitions["observation"][:, 0] == ENV_ID).sum() == expected_count == len(transitions) - 200


@pytest.mark.parametrize(
    ("settings", "components", "message"),
    [
        ({"critic_hidden": (32,)}, {}, r"critic_hidden is \(32,\), but init_from .* has \(16,\)"),
        ({"preset": "paper"}, {}, "preset is paper"),
        ({"normalize_rewards": False}, {}, "normalize_rewards is False"),
        ({"init_replay": True, "n_step": 2}, {}, "n_step is 2"),
        ({"init_replay": True, "buffer_size": 199}, {}, "200 transitions, more than buffer_size"),
        ({"init_replay": True, "demonstration_ratio": 0.5}, {}, "requires demonstrations"),
        ({"init_policy": "policy.npz"}, {}, "not both"),
        ({"env": "Counting-v0"}, {}, r"observes observation float32\[3\], but Counting-v0 .*\[4\]"),
        ({"env": "Pendulum-v1"}, {"env": AnySpaces()}, r"actions of shape \[1\], but AnySpaces .* \[2\]"),
        ({}, {"env": AnySpaces(action_space=gymnasium.spaces.Box(-1, 1, (1,)))}, "other action bounds"),
        ({}, {"critic": make_stock_critic()}, "without a custom critic="),
    ],
)
def test_conflicts_are_refused_before_any_write(source, settings, components, message):
    with pytest.raises(InputError, match=message):
        create_trainer(source.run.path, components, **settings)
    assert not Path("new").exists()


def test_renamed_fields_and_missing_checkpoints_are_refused():
    def create_env(*names):
        return AnySpaces(gymnasium.spaces.Dict({name: gymnasium.spaces.Box(-1, 1, (2,)) for name in names}))

    run_training({"env": create_env("a", "b")}, frames=50)
    assert load_critics("run").compute_quantiles({"a": [0, 0], "b": [1, 1]}).shape == (2, 7)
    with pytest.raises(InputError, match=r"observes a float32\[2\], b .* observes b float32\[2\], c"):
        create_trainer("run", {"env": create_env("b", "c")})
    shutil.rmtree("run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint"):
        create_trainer("run", {"env": create_env("a", "b")})


def test_custom_critic_is_loaded_when_passed_again():
    def create_components():
        return {"critic": make_stock_critic(7, MLP(4, 7, num_cells=[8]))}

    old = run_training(create_components(), frames=150)
    trainer = create_trainer("run", create_components())
    assert_identical(get_learned_tensors(trainer.loss_module), get_learned_tensors(old.loss_module))
    assert load_critics("run", **create_components()).compute_quantiles([0, 1, 0]).shape == (2, 7)


def test_command_line_inherits_the_env_and_refuses_explicit_defaults(source, capsys):
    main(["train", "--init-from", str(source.run.path), "--env-kwargs", "g=12.0", *FLAGS])
    config = read_config("new/config.toml")
    assert (config.env, config.env_kwargs, config.max_episode_steps) == ("Pendulum-v1", {"g": 12.0}, 20)
    assert (config.num_quantiles, config.random_frames) == (7, 1_000)
    with pytest.raises(SystemExit) as error:
        main(["train", "--init-from", str(source.run.path), "--num-quantiles", "25", *FLAGS])
    assert "num_quantiles is 25" in f"{error.value}{capsys.readouterr().err}"


def test_source_directory_is_never_imported_from(source, monkeypatch, capsys):
    directory = Path(shutil.copytree(source.run.path, "old")).absolute()
    (directory / "bundled_env.py").write_text("")
    config_file = directory / "config.toml"
    config_file.write_text(config_file.read_text().replace("Pendulum-v1", "bundled_env:Pendulum-v1"))
    monkeypatch.chdir(directory)
    with pytest.raises(SystemExit) as error:
        main(["train", "--init-from", ".", *FLAGS])
    assert "If you trust it" in f"{error.value}{capsys.readouterr().err}" and "bundled_env" not in sys.modules


def test_quantiles_match_the_loss_and_broadcast(source):
    critics, batch = load_critics(source.run.path), source.replay_buffer[:5]
    loss, observations = source.loss_module.eval(), batch["observation"].numpy()
    expected = loss.quantiles(batch).detach()
    np.testing.assert_allclose(critics.compute_quantiles(observations, batch["action"]), expected, atol=1e-4)
    grid = critics.compute_quantiles(observations[:, None], batch["action"])
    np.testing.assert_allclose(grid[:, range(5), range(5)], expected, atol=1e-4)
    with torch.no_grad():
        actions = loss.explore(TensorDict(observation=observations, action_noise=torch.zeros(5, 1), batch_size=5))[0]
        np.testing.assert_allclose(critics.compute_quantiles(observations[0]), loss.quantiles(actions)[:, 0], atol=1e-4)
    for arguments, message in (([[0, 0]], "must have shape"), ([observations, np.zeros((2, 1))], "do not broadcast")):
        with pytest.raises(InputError, match=message):
            critics.compute_quantiles(*arguments)


def test_evaluation_of_a_policy_file_and_with_other_env_kwargs(source):
    path = source.run.path
    returns = evaluate_run(path, 2).returns
    assert np.array_equal(evaluate_run(path / "policy.npz", 2).returns, returns)
    changed_returns = evaluate_run(path, 2, env_kwargs={"g": 12.0}).returns
    assert (changed_returns != returns).all()
    shutil.copy(path / "policy.npz", "bare.npz")
    bare_results = evaluate_run("bare.npz", 2, env="Pendulum-v1", env_kwargs={"g": 12.0, "max_episode_steps": 20})
    assert np.array_equal(bare_results.returns, changed_returns)
    for options, message in (
        ({}, "requires --env"),
        ({"env": "Pendulum-v1", "best": True}, "is a file"),
        ({"env": AnySpaces(action_space=gymnasium.spaces.Box(-1, 1, (1,)))}, r"\[-2, 2\], do not fit"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate_run("bare.npz", 1, **options)


def test_bare_policy_restores_frame_stacking():
    run_training(frame_stack=2, frames=50, eval_episodes=0)
    assert load_policy("run").frame_stack == 2
    assert evaluate_run("run/policy.npz", 1, env="Pendulum-v1").returns == evaluate_run("run", 1).returns


def test_group_evaluation_reports_each_run_and_their_mean(source, capsys):
    group = RunDirectory("group")
    group.create(make_tiny_config(), seeds=[0, 1, 2])
    group.unlock()
    shutil.copytree(source.run.path, "group/seed-0")
    run_training(out="group/seed-1", seed=1, frames=50, max_episode_steps=20)
    main(["eval", "group", "--episodes", "2", "--env-kwargs", "g=12.0"])
    means = [evaluate_run(f"group/seed-{seed}", 2, env_kwargs={"g": 12.0}).returns.mean() for seed in (0, 1)]
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].startswith(f"seed-1: Mean return {means[1]:.1f} (") and lines[2] == "seed-2: no policy yet"
    assert lines[3].startswith(f"All runs: Mean return {np.mean(means):.1f} (") and lines[3].endswith("over 2 seeds")


def test_recurrent_run_is_fine_tuned_with_demonstrations():
    settings = dict(env="Counting-v0", sequence_length=4, burn_in=1)
    old = run_training(recurrent="gru", recurrent_size=4, frames=150, **settings)
    settings |= dict(init_replay=True, demonstration_ratio=0.25, pretrain_updates=2)
    trainer = create_trainer("run", {"demonstrations": record_counting_episodes()}, **settings)
    assert_identical(list(trainer.loss_module.parameters()), list(old.loss_module.parameters()))
    assert trainer.train()["updates"] == 7
    is_demonstration = trainer.replay.sample_batch(40)["observation"][..., 0] == ENV_ID
    assert is_demonstration.view(10, 16).sum(1).tolist() == [4] * 10
