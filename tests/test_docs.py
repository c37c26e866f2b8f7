import doctest
import importlib
import pkgutil
import re
import shlex
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest
from helpers import ROOT, get_subprocess_environment, run_training

import tqc_torchrl
from tqc_torchrl import TQCConfig
from tqc_torchrl.cli import main
from tqc_torchrl.config.toml_file import read_overrides
from tqc_torchrl.training import sweep

MODULES = [module.name for module in pkgutil.walk_packages(tqc_torchrl.__path__, "tqc_torchrl.")]
MODULES_WITH_EXAMPLES = [name for name in MODULES if ">>>" in Path(importlib.util.find_spec(name).origin).read_text()]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def get_snippets(page):
    return re.findall(r"^```(\S*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def get_python_commands():
    return sorted({line for page in PAGES for line in get_commands(page) if line.startswith("python ")})


def get_commands(page):
    return [line for language, code in get_snippets(page) if language == "sh" for line in code.splitlines()]


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_docstring_examples(name):
    assert not doctest.testmod(importlib.import_module(name)).failed


@pytest.fixture
def short_runs(monkeypatch):
    """Shrink every run to a second of training, with a horizon short enough for a quick audit."""
    resolved = TQCConfig.resolved
    small = dict(frames=200, random_frames=150, max_episode_steps=20, gamma=0.3, compile=False, device="cpu")
    small |= dict(critic_hidden=(8,), actor_hidden=(8,), batch_size=8)
    monkeypatch.setattr(TQCConfig, "resolved", lambda config: replace(resolved(config), **small))
    # The patch does not reach the processes of a group, so its members are resolved here.
    create_configs = sweep.create_member_configs
    monkeypatch.setattr(
        sweep, "create_member_configs", lambda *args: {n: c.resolved() for n, c in create_configs(*args).items()}
    )


@pytest.mark.parametrize("page", [page for page in PAGES if get_snippets(page)], ids=lambda page: page.name)
def test_every_snippet_runs(page, short_runs):
    if "runs/hopper" in page.read_text() and "--out runs/hopper" not in page.read_text():
        run_training(env="Hopper-v5", out="runs/hopper")
    names = {}
    for language, code in get_snippets(page):
        assert language in ("python", "pycon", "toml", "sh", "text", "{eval-rst}", "{toctree}", "{include}")
        if language == "python":
            exec(code, names)
        elif language == "pycon":
            assert not doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(code, names, "", "", 0)).failed
        elif language == "toml":
            Path("run.toml").write_text(code)
            overrides = read_overrides("run.toml")
            seeds, swept_values = overrides.pop("seeds", None), overrides.pop("sweep", None)
            sweep.create_member_configs(TQCConfig(**overrides), seeds, swept_values)
    for words in (shlex.split(line) for line in get_commands(page) if line.startswith("tqc ")):
        if "--video" in words:  # MuJoCo picks its renderer on import.
            subprocess.run(
                [sys.executable, "-m", "tqc_torchrl", *words[1:]], env=get_subprocess_environment(), check=True
            )
        else:
            main(words[1:])


@pytest.mark.slow
@pytest.mark.parametrize("line", get_python_commands())
def test_recipes_accept_the_documented_flags(line):
    usage = subprocess.run([sys.executable, line.split()[1], "--help"], cwd=ROOT, capture_output=True, text=True)
    assert usage.returncode == 0, usage.stderr
    assert all(flag in usage.stdout for flag in re.findall(r"--[\w-]+", line))


def test_readme_example_trains_every_parameter():
    names = {}
    exec(dict(get_snippets(ROOT / "README.md"))["python"], names)
    assert all(weight.grad.any() for weight in names["loss"].parameters())


def test_every_public_name_imports_and_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text()
    assert all(getattr(tqc_torchrl, name) and f"tqc_torchrl.{name}\n" in reference for name in tqc_torchrl.__all__)


def test_preset_table_matches_the_presets():
    pattern = r"^\| `(\w+)` \|" + r" (.*) \|" * 4 + "$"
    rows = re.findall(pattern, (ROOT / "docs/training.md").read_text(), re.MULTILINE)
    configs = [TQCConfig(env="Ant-v5", preset=preset).resolved() for preset in ("fast", "large", "small", "paper")]
    differing = {field.name for field in fields(TQCConfig) if len({str(getattr(c, field.name)) for c in configs}) > 1}
    assert differing - {"preset"} <= {name for name, *_ in rows}
    for name, *cells in rows:
        assert cells == [str(getattr(config, name)).strip("(),").removesuffix(".0") for config in configs], name


def test_configuration_reference_is_current():
    from docs import generate_configuration

    assert generate_configuration.PAGE.read_text() == generate_configuration.generate_page()


@pytest.mark.slow
def test_site_builds_without_warnings():
    subprocess.run([sys.executable, "-m", "sphinx", "-W", "-q", ROOT / "docs", "site"], check=True)
    assert "top_quantiles_to_drop_per_net" in Path("site/api.html").read_text()
