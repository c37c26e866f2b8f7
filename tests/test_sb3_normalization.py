import os
from contextlib import closing

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib import TQC
from sb3_models import RandomObservations, save_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from tqc_torchrl import import_sb3, make_actor
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.training.sb3.normalization import collect_samples, is_standardized

ENVS = {
    "float32": lambda: gymnasium.make("Pendulum-v1", max_episode_steps=20),
    "float64": lambda: RandomObservations(["force", "position"]),
    "dict": lambda: RandomObservations(space=spaces.Dict(a=spaces.Box(3, 4, (2,)), b=spaces.Box(-1, 1, (3,)))),
}


@pytest.mark.parametrize(
    ("name", "env_count", "steps", "options", "evidence"),
    [
        ("float32", 1, 15, {}, "is standardized"),
        ("float32", 1, 20, {}, "is standardized"),  # The last observation is that of a reset.
        ("float32", 3, 30, dict(norm_obs=False), "norm_obs=False"),
        ("float64", 1, 15, {}, "cast to float32"),
        ("dict", 2, 30, dict(norm_obs_keys=["a"]), "is standardized"),
    ],
)
def test_model_is_refused_exactly_if_it_was_normalized(name, env_count, steps, options, evidence):
    save_model(VecNormalize(make_vec_env(ENVS[name], env_count), **options), steps=steps)
    with pytest.raises(InputError, match=f"VecNormalize.*{evidence}"):
        import_sb3("model.zip", ENVS[name])
    assert os.listdir() == ["model.zip"]
    save_model(make_vec_env(ENVS[name], env_count), steps=steps)
    assert (import_sb3("model.zip", ENVS[name]) / "policy.npz").is_file()


def test_model_without_last_observation_needs_the_flag():
    save_model()
    TQC.load("model.zip", gymnasium.make("Pendulum-v1")).save("model.zip")
    with pytest.raises(InputError, match=r"lacks the last observations.*--skip-normalization-check"):
        import_sb3("model.zip", "Pendulum-v1")
    assert import_sb3("model.zip", "Pendulum-v1", skip_normalization_check=True).is_dir()


@pytest.mark.parametrize("path", ["vec_normalize.pkl", "model/vecnormalize.pkl"])
def test_untrained_model_is_refused_only_with_saved_statistics(path):
    env = VecNormalize(make_vec_env("Pendulum-v1"))
    save_model(env, steps=0)
    assert import_sb3("model.zip", "Pendulum-v1").is_dir()
    os.mkdir("model")
    env.save(path)
    with pytest.raises(InputError, match=f"{path} exists"):
        import_sb3("model.zip", "Pendulum-v1")


@pytest.mark.parametrize("env", ["Pendulum-v1", "MountainCarContinuous-v0", "Hopper-v5"])
def test_raw_and_standardized_observations_are_distinguished(env):
    with closing(EnvFactory(env)) as factory:
        policy = Policy(make_actor(factory.fields, factory.box, hidden_sizes=[8]), factory.fields, {})
        samples, training = (collect_samples(factory, policy, factory.fields) for _ in range(2))
    for index in np.random.default_rng(0).integers(100, len(training.before), 15):
        original, history = training.before[index, None], training.before[:index]
        assert not is_standardized(training.after[index, None], original, samples)
        assert not is_standardized(training.resets[index % 100, None], original, samples)
        assert is_standardized((original - history.mean(0)) / history.std(0), original, samples)
