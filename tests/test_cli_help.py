import re
from dataclasses import fields
from importlib.metadata import version

import pytest

from tqc_torchrl import TQCConfig
from tqc_torchrl.cli import COMMANDS, main
from tqc_torchrl.cli.reference import describe_arguments, describe_settings, format_flag
from tqc_torchrl.config.presets import PRESETS


@pytest.fixture
def get_help(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def get_help(*arguments):
        main([*arguments, "--help"])
        return capsys.readouterr().out

    return get_help


@pytest.mark.parametrize("name", COMMANDS)
def test_every_argument_has_a_sentence_and_a_real_default(name, get_help):
    arguments = describe_arguments(COMMANDS[name])
    if name == "train":
        arguments += [setting for settings in describe_settings().values() for setting in settings]
    text = get_help(name)
    assert "None" not in text and max(map(len, text.splitlines())) <= 80
    for argument in arguments:
        assert argument.description.endswith("."), argument.name
        assert argument.description in " ".join(text.split())


def test_train_help_lists_each_flag_once_with_common_flags_on_first_screen(get_help):
    text = get_help("train").replace("[no-]", "")
    flags = re.findall(r"^  (--[\w-]+)", text, re.MULTILINE)
    assert len(flags) == len(set(flags)) and {format_flag(field.name) for field in fields(TQCConfig)} <= set(flags)
    assert "--untrusted-run" not in flags
    first_screen = "\n".join(text.splitlines()[:24])
    assert all(f"  --{name} " in first_screen for name in ("env", "preset", "frames", "seeds", "out", "config"))


def test_defaults_follow_the_presets(monkeypatch):
    for preset, values in list(PRESETS.items()):
        monkeypatch.setitem(PRESETS, preset, values | {"batch_size": 7 if preset in ("small", "paper") else 9})
    defaults = {setting.name: setting.default for settings in describe_settings().values() for setting in settings}
    assert defaults["batch_size"] == "9; small, paper: 7"
    assert re.search(r"parallel: \d+ x num_envs", defaults["random_frames"])
    assert (defaults["actor_learning_rate"], defaults["compile"]) == ("learning_rate", "on")


def test_version_is_that_of_the_package(capsys):
    main(["--version"])
    assert capsys.readouterr().out == f"tqc {version('tqc-torchrl')}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --tau 0.01", "Unknown flag --tau. Did you mean --target-rate?"),
        ("train --lr=1e-3", "Unknown flag --lr. Did you mean --learning-rate?"),
        ("train --learning_starts 5", "--random-frames?"),
        ("train -n 1000", "--frames?"),
        ("train --framez 3", "--frames?"),
        ("train --zzz", "See `tqc train --help`."),
        ("train --sweep tau=0.1,0.2", "Did you mean 'target_rate'?"),
        ("train --config sb3.toml", "Did you mean 'initial_alpha'?"),
        ("eval run --n-eval-episodes 3", "--episodes?"),
        ("train --frames x", "--frames must be an integer, got 'x'."),
        ("train --critic-hidden 64 64,64", "--critic-hidden must be an integer, got '64,64'."),
        ("train --learning_rate=fast", "--learning-rate must be a number, got 'fast'."),
        ("train --critic-norm group", "one of none, layer, batch, floored_batch; got 'group'."),
        ("train --frames --seed 1", "--frames requires a value: --frames INT."),
        ("import-sb3 model.zip", "tqc import-sb3 requires --env TEXT."),
    ],
)
def test_invalid_flag_is_refused_in_one_line(tmp_path, capsys, arguments, message):
    (tmp_path / "sb3.toml").write_text("ent_coef = 0.1")
    with pytest.raises(SystemExit) as exit:
        main(arguments.split())
    (line,) = capsys.readouterr().err.splitlines()
    assert exit.value.code == 2 and line.endswith(message)
