import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, TINY_FLAGS, get_subprocess_environment, read_metrics, run_cli, run_training

from tqc_torchrl import TQCConfig
from tqc_torchrl.cli import commands, main
from tqc_torchrl.config.toml_file import read_config, write_config
from tqc_torchrl.errors import InputError


def run_tiny_command(*flags):
    main(["train", *TINY_FLAGS, "--frames", "2e2", *flags])


def test_mujoco_recipe_equals_train_command(tmp_path):
    (tmp_path / "robots.py").write_text(
        "import gymnasium\n"
        "gymnasium.register('Arm-v0', 'gymnasium.envs.classic_control:PendulumEnv', max_episode_steps=9)"
    )
    command = [
        sys.executable,
        ROOT / "recipes/tqc_mujoco.py",
        *TINY_FLAGS,
        "--frames",
        "200",
        "--env",
        "robots:Arm-v0",
    ]
    result = subprocess.run(command, capture_output=True, text=True, env=get_subprocess_environment())
    errors = re.sub(r".*TorchRL support for torch<.*\n.*\n", "", result.stderr)  # TorchRL's notice for torch 2.11.
    assert (result.returncode, errors) == (0, "")
    first, *_, last = result.stdout.splitlines()
    assert "preset fast" in first and "cpu" in first
    assert last == "The policy is in runs/robots_Arm-v0-fast-seed0/policy.npz"
    run_tiny_command("--env", "robots:Arm-v0")
    assert read_metrics("runs/robots_Arm-v0-fast-seed0-2") == read_metrics("runs/robots_Arm-v0-fast-seed0")


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["train", "--help"],
        ["train", "--framez", "3"],
        ["train", "--frames", "0"],
        ["train", "--sweep", "gamma=0.9,2"],
    ],
)
def test_help_and_flag_errors_import_no_torch(arguments):
    program = "import sys\nfrom tqc_torchrl.cli import main\n"
    program += f"try: main({arguments})\nfinally: print('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.splitlines()[-1] == "False" and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env Hoper-v5", "Did you mean Hopper-v5"),
        ("--env halfcheetah-v9", "HalfCheetah-v5"),
        ("--env missing_module:Arm-v0", "missing_module"),
        ("--env CartPole-v1", "continuous actions"),
        ("--env Unbounded-v0", "unbounded"),
        ("--drop-per-critic 25", "from 0 to 24"),
        ("--drop-per-critic -1", "from 0 to 24"),
        ("--buffer-size 10", "larger than buffer_size"),
        ("--device cuda:99", "no device 'cuda:99'"),
        ("--device gpu", "no device 'gpu'"),
        ("--learning-rate nan", "finite"),
        ("--gamma 1.5", "from 0 to 1"),
        ("--env HalfCheetah-v5 --hindsight", "compute_reward"),
        ("--asynchronous", "'process' or 'ray'"),
        ("--collector process --num-envs 3 --workers 2", "multiple"),
        ("--init-policy nowhere", "no policy at"),
        ("--config nowhere.toml", "Cannot read"),
        ("--seeds 1 1", "different"),
        ("--seeds 0 -1", "seed"),
        ("--seeds 0 1 --env CartPole-v1", "continuous actions"),
        ("--sweep gamma=0.9,1.5", "gamma=1.5,seed-0: gamma must be"),
        ("--sweep gamma=0.9,9e-1", "different"),
        ("--sweep gamma=", "one or more"),
        ("--sweep gama=0.9", "Did you mean 'gamma'"),
        ("--sweep out=a,b", "Cannot sweep 'out'"),
        ("--sweep n_step=1,two", "n_step must be"),
        ("--sweep env=Pendulum-v1,CartPole-v1", "continuous actions"),
        ("--sweep seed=0,1 --seeds 2", "not both"),
    ],
)
def test_bad_input_is_refused_in_one_line_and_writes_nothing(tmp_path, capfd, flags, message):
    with pytest.raises(SystemExit) as exit:
        run_tiny_command(*flags.split())
    (line,) = capfd.readouterr().err.splitlines()
    assert exit.value.code == 2 and message in line and not list(tmp_path.iterdir())


def test_existing_run_is_never_overwritten(tmp_path, capsys):
    run_tiny_command("--out", "run")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for out in ("run", "run/metrics.csv"):
        with pytest.raises(SystemExit):
            run_tiny_command("--out", out, "--seed", "1")
    assert "already holds a run" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


def test_saved_config_reproduces_run_and_flags_override_it():
    run_tiny_command("--out", "first", "--seed", "3", "--env-kwargs", "g=5", "--target-entropy", "-0.5")
    main(["train", "--config", "first/config.toml", "--out", "second"])
    assert read_metrics("first") == read_metrics("second")
    main(["train", "--config", "first/config.toml", "--out", "third", "--preset", "paper", "--frames", "1_00"])
    third = read_config("third/config.toml")
    assert (third.num_critics, third.critic_hidden, third.frames, third.seed) == (5, (16,), 100, 3)
    assert third.env_kwargs == {"g": 5}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--preset small --normalize-observations --seed 1", True),
        ("--preset small", False),
        ("--no-normalize-observations", False),
        ("--normalize-observations False", False),
    ],
)
def test_boolean_flag_overrides_preset(flags, expected):
    run_tiny_command("--out", "run", *flags.split())
    assert read_config("run/config.toml").normalize_observations is expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_file_encodings_and_number_formats(tmp_path, encoding):
    text = "# für später\r\nframes = 1e6\r\nbuffer-size = 1_000_000\r\ngamma = 1\r\n"
    text += 'critic_hidden = [1e2]\r\nseed = "3"\r\n'
    (tmp_path / "run.toml").write_bytes(text.encode(encoding))
    config = read_config("run.toml")
    assert config == TQCConfig(frames=10**6, buffer_size=10**6, gamma=1.0, critic_hidden=(100,), seed=3)
    assert type(config.frames) is int


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("learnig_rate = 1", "Did you mean 'learning_rate'"),
        ("frames = 1.5", "an integer"),
        ("frames = true", "an integer"),
        ('compile = "no"', "true or false"),
        ('preset = "big"', "one of fast, large, small, paper"),
        ("env = 3", "env"),
        ("", "no settings"),
        ("frames = 1,000", "line 1"),
    ],
)
def test_invalid_config_file_is_refused(tmp_path, text, message):
    (tmp_path / "run.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_config("run.toml")


def test_special_characters_survive_toml_round_trip(tmp_path):
    config = TQCConfig(env='a"\nframes = 1\\', env_kwargs={"a.b": {"path": "C:\\new\\ü'\""}}).resolved()
    write_config(config, tmp_path / "config.toml")
    assert read_config("config.toml") == config


def test_explicit_file_value_wins_over_preset_flag(tmp_path):
    (tmp_path / "settings.toml").write_text("learning_rate = 1e-3\nnum_critics = 2")  # Both equal the fast preset's.
    run_tiny_command("--config", "settings.toml", "--out", "first")
    run_tiny_command("--config", "first/config.toml", "--preset", "paper", "--out", "second")
    second = read_config("second/config.toml")
    assert (second.learning_rate, second.num_critics, second.critic_norm) == (1e-3, 2, "none")


@pytest.mark.parametrize(
    ("flags", "seeds", "sweep"),
    [
        ("", (0, 1), {"learning_rate": [1e-3, 3e-4]}),
        ("--seeds 5 --sweep n-step=1,3", (5,), {"learning_rate": [1e-3, 3e-4], "n_step": [1, 3]}),
        ("--seed 5 --sweep learning_rate=1e-2", None, {"learning_rate": [1e-2]}),
        ("--learning-rate=1e-2", (0, 1), {}),
        (
            "--learning-rate 1 --sweep critic_hidden=[8,8],16 critic_norm=none,layer compile=true,False",
            (0, 1),
            {"critic_hidden": [[8, 8], 16], "critic_norm": ["none", "layer"], "compile": [True, False]},
        ),
    ],
)
def test_flags_override_seeds_and_sweep_from_file(tmp_path, monkeypatch, flags, seeds, sweep):
    calls = []
    monkeypatch.setattr("tqc_torchrl.training.sweep.train_sweep", lambda config, **options: calls.append(options))
    (tmp_path / "sweep.toml").write_text("seeds = [0, 1]\n[sweep]\nlearning-rate = [1e-3, 3e-4]")
    main(["train", "--config", "sweep.toml", *flags.split()])
    assert (calls[0]["seeds"], calls[0]["sweep"]) == (seeds, sweep)


@pytest.mark.slow
def test_working_directory_is_not_imported(tmp_path):
    run_training()
    for name in ("colorama", "typing", "signal", "pickle", "tyro", "torch", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'a').write({name!r})")
    result = run_cli("train", *TINY_FLAGS, "--config", "run/config.toml", "--seeds", "1", "--out", "group")
    assert result.returncode == 0 and not (tmp_path / "imported").exists(), result.stderr


def test_main_restores_import_path_and_environment(monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.delenv("RL_LOGGING_LEVEL", raising=False)
    paths_during_command, expected = [], (list(sys.path), dict(os.environ))
    monkeypatch.setattr(commands, "_import_function", lambda name: paths_during_command.extend(sys.path))
    main(["check-env", "Pendulum-v1", "--collector", "unused:function"])
    assert paths_during_command == expected[0][1:] and (sys.path, dict(os.environ)) == expected


@pytest.mark.parametrize("arguments", ["--help >&-", "--help >/dev/full", "unknown 2>&-", "unknown >&- 2>/dev/full"])
def test_unusable_output_stream_gives_no_traceback(arguments):
    command = f"{sys.executable} -m tqc_torchrl {arguments}"
    result = subprocess.run(command, shell=True, capture_output=True, text=True, env=get_subprocess_environment())
    assert result.returncode == (2 if "unknown" in arguments else "full" in arguments)
    assert not result.stdout and result.stderr in ("", "tqc: [Errno 28] No space left on device\n")


@pytest.mark.parametrize("allocate", [lambda: bytearray(2**62), lambda: torch.empty(2**58)])
def test_out_of_memory_is_reported_in_one_line(monkeypatch, capsys, allocate):
    monkeypatch.setattr("tqc_torchrl.training.builders.make_trainer", lambda *_, **__: allocate())
    with pytest.raises(SystemExit) as exit:
        run_tiny_command()
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 1 and line.startswith("tqc: Out of memory.")


@pytest.mark.parametrize("run", [".", "seed-0"], ids=["run", "group member"])
def test_module_inside_run_directory_is_imported_only_if_named(tmp_path, capsys, run):
    run_training(out=run, frames=150)
    if run != ".":
        shutil.copy("seed-0/config.toml", ".")
        (tmp_path / "run.json").write_text('{"format_version": 2, "seeds": [0]}')
    (tmp_path / "bundled.py").write_text("open('imported', 'w').close()")
    config_file = tmp_path / run / "config.toml"
    config_file.write_text(config_file.read_text().replace("Pendulum-v1", "bundled:Pendulum-v1"))
    train_command = f"train --config {run}/config.toml --out new"
    for command in ("eval .", "audit .", "resume . --frames 200"):
        with pytest.raises(SystemExit):
            main(command.replace(".", run).split())
    for command in ("resume . --frames 200", train_command, f"{train_command} --seeds 1"):
        with pytest.raises(SystemExit):
            main(command.split())
    assert capsys.readouterr().err.count("inside the run directory") == 6 and not os.path.exists("imported")
    for command in (f"eval {run} --episodes 1", f"resume {run} --frames 200", train_command):
        main([*command.split(), "--env", "bundled:Pendulum-v1"])
        os.remove("imported")
        del sys.modules["bundled"]


def test_wrappers_are_recorded_and_rebuilt(capsys):
    wrapper = "gymnasium.wrappers:ClipReward(min_reward=-1, max_reward=-1)"
    run_tiny_command("--out", "run", "--wrappers", wrapper, "--quiet")
    main(["eval", "run", "--episodes", "1"])
    assert read_config("run/config.toml").wrappers == (wrapper,) and "-200.0" in capsys.readouterr().out


@pytest.mark.parametrize(("bounds", "expected"), [("-1 1", (-1, 1)), ("-1,-2 1,2", ((-1, -2), (1, 2)))])
def test_action_bounds_flag_accepts_negative_numbers(monkeypatch, bounds, expected):
    configs = []
    monkeypatch.setattr("tqc_torchrl.training.sweep.train_sweep", lambda config, **_: configs.append(config))
    main(["train", "--action-bounds", *bounds.split(), "--seeds", "0"])
    assert configs[0].resolved().action_bounds == expected
