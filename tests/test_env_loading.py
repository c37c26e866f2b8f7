"""Env factories and wrappers that are named by strings, and the rule for importing them."""

import pickle
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from helpers import run_training
from toy_envs import AnySpaces

from tqc_torchrl import make_env, resume_trainer
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.imports import import_object
from tqc_torchrl.errors import InputError

USER_MODULE = """
import gymnasium
from toy_envs import AnySpaces

class Robot(AnySpaces):
    pass

class AddBonus(gymnasium.RewardWrapper):
    def __init__(self, env, bonus=1.0):
        super().__init__(env)
        self.bonus = bonus

    def reward(self, reward):
        return reward + self.bonus

def make_robot(limit=3):
    return gymnasium.wrappers.TimeLimit(Robot(), limit)

gymnasium.register("Robot-v0", Robot, max_episode_steps=4)
"""
MARKER_MODULE = "open('imported', 'w').close()\n" + USER_MODULE


@pytest.fixture(autouse=True)
def restore_import_state(tmp_path):
    registry, meta_path, path = dict(gymnasium.registry), list(sys.meta_path), list(sys.path)
    yield
    for name, module in list(sys.modules.items()):
        if name == "user_run" or str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]
    gymnasium.registry.clear()
    gymnasium.registry.update(registry)
    assert (sys.meta_path[0], sys.path[-1]) == (meta_path[0], path[-1])


def write_module(path, source=USER_MODULE):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(source)


@pytest.mark.parametrize(
    ("name", "time_limit"), [("Robot-v0", 4), ("Robot", 4), ("make_robot", 3), ("AnySpaces", None)]
)
def test_name_is_resolved_as_an_id_or_a_factory(name, time_limit):
    write_module("user_env.py")
    assert EnvFactory(f"user_env:{name}").time_limit == time_limit


def test_factory_and_wrappers_are_rebuilt_by_workers_and_resume():
    write_module("user_env.py")
    settings = dict(env_kwargs={"limit": 2}, wrappers=("user_env:AddBonus", "user_env:AddBonus(bonus=0.5)"))
    worker_factory = pickle.loads(pickle.dumps(EnvFactory("user_env:make_robot", **settings)))
    assert [worker_factory.create_env().bonus, worker_factory.create_env().env.bonus] == [0.5, 1]
    run_training(env="user_env:make_robot", frames=150, **settings)
    trainer = resume_trainer("run", frames=200)
    assert trainer.train()["eval_return"] == 5 and (trainer.replay_buffer[:]["next", "reward"] == 2.5).all()


def test_wrapper_order():
    wrappers = ["gymnasium.wrappers:TimeAwareObservation"]
    factory = EnvFactory(AnySpaces, max_episode_steps=7, wrappers=wrappers, frame_stack=2)
    assert factory.get_probe_env().observation_space.high.tolist() == [[1, 1, 1, 7]] * 2


def test_vector_env_takes_vector_wrappers():
    wrapper = "gymnasium.wrappers.vector:ClipReward(max_reward=0.25)"
    envs = EnvFactory(lambda: SyncVectorEnv([AnySpaces] * 2), wrappers=[wrapper]).create_group()
    envs.reset(0)
    assert envs.step(np.zeros((2, 2), np.float32)).reward.tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("env", "wrapper", "message"),
    [
        (AnySpaces, "ClipAction", "must be module:Class"),
        (AnySpaces, "gymnasium.wrappers:TimeLimit(5)", "must be module:Class"),
        (AnySpaces, "gymnasium.wrappers:TimeLimit(max_episode_steps=int('5'))", "must be module:Class"),
        (AnySpaces, "gymnasium.wrappers:TimeLimit(**{'max_episode_steps': 5})", "must be module:Class"),
        (AnySpaces, "gymnasium.wrappers:ClipAction()()", "must be module:Class"),
        (AnySpaces, "gymnasium.wrappers:Missing", "Cannot apply the wrapper.*Missing"),
        (AnySpaces, "gymnasium.wrappers:TimeLimit(steps=5)", "Cannot apply the wrapper.*'steps'"),
        (AnySpaces, "builtins:print", "subclass of gymnasium.Wrapper"),
        (lambda: SyncVectorEnv([AnySpaces]), "gymnasium.wrappers:ClipAction", "subclass of .*VectorWrapper"),
        (lambda: make_env(AnySpaces), "gymnasium.wrappers:ClipAction", "require a Gymnasium env"),
    ],
)
def test_invalid_wrapper_is_refused(env, wrapper, message):
    with pytest.raises(InputError, match=message):
        EnvFactory(env, wrappers=[wrapper])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing:Robot-v0", "No module named 'missing'"),
        ("user_env:make_robt", "Unknown env"),
        ("user_env:gymnasium.envs.registry.copy", "must return a Gymnasium or TorchRL env; got dict"),
        ("broken:make", "SyntaxError"),
    ],
)
def test_invalid_name_is_refused(name, message):
    write_module("user_env.py")
    write_module("broken.py", "def make(:")
    with pytest.raises(InputError, match=message):
        EnvFactory(name)


def test_working_directory_serves_the_users_imports_but_not_a_librarys(tmp_path_factory, monkeypatch):
    library_directory = tmp_path_factory.mktemp("library") / "site-packages"
    write_module(library_directory / "user_library.py", "try:\n    import stray\nexcept ImportError:\n    pass")
    write_module("stray.py", MARKER_MODULE)
    write_module("sibling.py", "import user_library\nVALUE = 3")
    write_module("entry.py")
    write_module(
        "user_env.py", "import gymnasium\nfrom sibling import VALUE\ngymnasium.register('A-v0', 'entry:Robot')"
    )
    monkeypatch.syspath_prepend(library_directory)
    assert import_object("user_env:VALUE") == 3 and EnvFactory("user_env:A-v0").fields
    del sys.modules["user_library"]
    assert not Path("imported").exists()
    with pytest.raises(ImportError):
        import stray  # noqa: F401


@pytest.mark.parametrize("is_on_path", [False, True])
@pytest.mark.parametrize(
    ("directory", "settings"),
    [
        (".", dict(env="user_run.marker:Pendulum-v1")),
        ("user_run", dict(env="user_run.marker:make_robot")),
        ("user_run", dict(env="user_run.package.empty:Pendulum-v1")),
        ("user_run", dict(env="link:Robot-v0")),
        ("user_run", dict(env="EntryPoint-v0")),
        ("user_run", dict(env="Pendulum-v1", wrappers=["user_run.marker:AddBonus"])),
    ],
)
def test_no_file_in_an_untrusted_directory_is_imported(directory, settings, is_on_path, tmp_path, monkeypatch):
    write_module("user_run/marker.py", MARKER_MODULE)
    write_module("user_run/package/__init__.py", MARKER_MODULE)
    write_module("user_run/package/empty.py", "")
    Path("link.py").symlink_to("user_run/marker.py")
    gymnasium.register("EntryPoint-v0", "user_run.marker:Robot")
    if is_on_path:
        monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="inside the run directory"):
        EnvFactory(**settings, untrusted_directory=directory)
    assert not Path("imported").exists()


def test_module_named_by_the_user_may_be_in_the_run_directory():
    write_module("user_run/marker.py", MARKER_MODULE)
    EnvFactory("user_run.marker:make_robot", untrusted_directory="user_run", trusted_modules=["user_run.marker"])
    assert Path("imported").exists()


@pytest.mark.parametrize(
    ("name", "env_kwargs"),
    [
        ("os:mkdir", {"path": "called"}),
        ("pip.__main__:Pendulum-v1", {}),
        ("user_env:makedirs", {"name": "called"}),
        ("numpy:savetxt", {"fname": "called", "X": [1]}),
        ("tqc_torchrl:make_env", {"env": "os:mkdir", "path": "called"}),
        ("gymnasium:make", {"id": "Pendulum-v1"}),
    ],
)
def test_stored_config_cannot_call_an_arbitrary_function(name, env_kwargs):
    write_module("user_env.py", "from os import makedirs")
    with pytest.raises(InputError, match="stored config"):
        EnvFactory(name, env_kwargs, untrusted_directory="run")
    assert not Path("called").exists()


def test_stored_config_may_name_evident_env_factories(monkeypatch):
    write_module("user_env.py")
    source = "import gymnasium\ndef make() -> 'gymnasium.Env':\n    return gymnasium.make('Pendulum-v1')"
    write_module("site-packages/installed_env.py", source)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    for name in ("user_env:make_robot", "installed_env:make", "gymnasium.envs.classic_control:PendulumEnv"):
        assert EnvFactory(name, untrusted_directory="run").fields
