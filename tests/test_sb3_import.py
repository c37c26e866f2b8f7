import base64
import os
import pickle
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import get_subprocess_environment
from sb3_contrib.tqc.policies import TQCPolicy
from sb3_models import FIELD_SPACES, RandomObservations, rewrite_archive, save_model
from stable_baselines3 import SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.utils import LinearSchedule
from tensordict import TensorDict
from torch import nn
from toy_envs import CountingGoals

from tqc_torchrl import import_sb3, load_critics, load_policy
from tqc_torchrl.cli import main
from tqc_torchrl.config.toml_file import read_config
from tqc_torchrl.errors import InputError

TOLERANCE = dict(rtol=0, atol=1e-5)


def import_model(env="Pendulum-v1", path="model.zip", **options):
    return import_sb3(path, env, "run", skip_normalization_check=True, **options)


def assert_refused(message, *arguments, **options):
    with pytest.raises(InputError, match=re.escape(message)) as error:
        import_model(*arguments, **options)
    assert "\n" not in str(error.value) and not os.path.exists("run")


@torch.no_grad()
def assert_same_networks(model, run):
    """Compare actions, log-probabilities, quantiles, target quantiles and alpha."""
    space, row_count = model.observation_space, 16
    batch_space = gymnasium.vector.utils.batch_space(space, row_count)
    batch_space.seed(0)
    observation = batch_space.sample()
    inputs = model.policy.obs_to_tensor(observation)[0]
    unit_action = model.actor(inputs, deterministic=True)
    action = load_policy(run).act(observation)
    np.testing.assert_allclose(model.policy.scale_action(action), unit_action, **TOLERANCE)
    np.testing.assert_allclose(action, model.predict(observation, deterministic=True)[0], 1e-6, 1e-5)

    critics = load_critics(run)
    expected_quantiles = model.critic(inputs, unit_action).movedim(1, 0)
    np.testing.assert_allclose(critics.compute_quantiles(observation, action), expected_quantiles, **TOLERANCE)
    loss, arrays = critics.loss, observation if isinstance(space, spaces.Dict) else {"observation": observation}
    with torch.random.fork_rng():
        unit_sample, expected_log_prob = model.actor.action_log_prob(inputs)
    batch, bonus = loss.explore(TensorDict(arrays, [row_count]))
    np.testing.assert_allclose(loss.actor_network.box.to_unit(batch["action"]), unit_sample, **TOLERANCE)
    alpha = model.ent_coef_tensor if model.log_ent_coef is None else model.log_ent_coef.exp()
    is_unsaturated = unit_sample.abs().amax(1) < 0.99  # sb3 adds 1e-6 inside the logarithm of tanh's derivative.
    assert is_unsaturated.any()
    np.testing.assert_allclose(bonus[is_unsaturated], (-alpha * expected_log_prob)[is_unsaturated], atol=2e-4)

    state = loss.state_dict()
    loss.load_state_dict(state | {name[7:]: value for name, value in state.items() if name.startswith("target_")})
    expected_targets = model.critic_target(inputs, unit_action).movedim(1, 0)
    np.testing.assert_allclose(critics.compute_quantiles(observation, action), expected_targets, **TOLERANCE)
    assert not torch.allclose(expected_targets, expected_quantiles, atol=1e-3)


@pytest.mark.parametrize(
    ("policy_kwargs", "options"),
    [
        (dict(net_arch=[]), dict(ent_coef=0.3)),
        (dict(net_arch=dict(pi=[5], qf=[4] * 6), activation_fn=nn.Tanh, n_critics=11), dict(ent_coef="auto_0.1")),
        (dict(activation_fn=nn.ELU, n_critics=1, n_quantiles=3, share_features_extractor=True), dict(ent_coef=0)),
        *((dict(activation_fn=activation), {}) for activation in (nn.GELU, nn.SiLU, nn.Mish, nn.LeakyReLU)),
    ],
)
def test_networks_match_sb3(policy_kwargs, options):
    assert_same_networks(save_model(policy_kwargs=policy_kwargs, **options), import_model())


@pytest.mark.parametrize("seed", range(3))
def test_dict_observations_follow_the_saved_key_order(seed):
    saved_keys, env_keys = (random.Random(2 * seed + index).sample(list(FIELD_SPACES), 5) for index in range(2))
    with np.printoptions(precision=1):  # It rounds the bounds in the file's JSON.
        model = save_model(RandomObservations(saved_keys))
    assert_same_networks(model, import_model("sb3_models:RandomObservations", env_kwargs={"keys": env_keys}))


@pytest.mark.parametrize("key", FIELD_SPACES)
def test_each_kind_of_observation_space_matches_sb3(key):
    env = RandomObservations(space=FIELD_SPACES[key])
    model, policy = save_model(env), load_policy(import_model(env))
    observation = env.reset(seed=1)[0]
    np.testing.assert_allclose(policy.act(observation), model.predict(observation, deterministic=True)[0], 1e-6, 1e-5)


def linear_schedule(initial_value, final_value=0):
    def func(progress_remaining):
        return final_value + progress_remaining * (initial_value - final_value)

    return func


@pytest.mark.parametrize(
    ("options", "expected", "inexact"),
    [
        (
            dict(gamma=np.float32(0.5), tau=0.02, n_steps=3, top_quantiles_to_drop_per_net=5, target_entropy=-0.25),
            dict(gamma=0.5, target_rate=0.02, n_step=3, drop_per_critic=5, target_entropy=-0.25, fixed_alpha=False),
            "",
        ),
        (
            dict(env=make_vec_env("Pendulum-v1", 2), train_freq=3, gradient_steps=3, ent_coef=0.2),
            dict(num_envs=2, frames_per_batch=6, updates_per_frame=0.5, initial_alpha=0.2, fixed_alpha=True),
            "",
        ),
        (
            dict(learning_rate=LinearSchedule(0.002, 1e-5, 1), gradient_steps=-1, ent_coef="auto_0.1"),
            dict(learning_rate=0.002, schedule="linear", updates_per_frame=1, initial_alpha=0.1, target_entropy=-1),
            "the final learning rate",
        ),
        (
            dict(learning_rate=lambda _: 0.5, train_freq=(1, "episode"), target_update_interval=2, steps=0),
            dict(learning_rate=3e-4, schedule="constant", batch_size=4, buffer_size=500),
            "the learning rate schedule, target_update_interval, train_freq in episodes",
        ),
        (dict(learning_rate=linear_schedule(7.3e-4)), dict(learning_rate=7.3e-4), "the final learning rate"),
        (dict(learning_rate=linear_schedule(7.3e-4, 1e-5)), dict(learning_rate=3e-4), "the learning rate schedule"),
        (dict(buffer_size=1, steps=0), dict(buffer_size=1_000_000), "buffer_size"),
    ],
)
def test_settings_are_converted_or_listed(caplog, options, expected, inexact):
    save_model(**options)
    config = read_config(import_model() / "config.toml")
    assert {name: getattr(config, name) for name in expected} == expected
    assert caplog.text.partition("not converted: ")[2].rstrip(".\n") == inexact


def test_hindsight_model_matches_sb3(caplog):
    options = dict(replay_buffer_class=HerReplayBuffer, replay_buffer_kwargs=dict(n_sampled_goal=2))
    model = save_model(CountingGoals(), steps=0, **options)
    run = import_model("toy_envs:CountingGoals")
    observation = {"observation": np.ones(4), "achieved_goal": np.zeros(3), "desired_goal": -np.ones(3)}
    expected = model.predict(observation, deterministic=True)[0]
    np.testing.assert_allclose(load_policy(run).act(observation), expected, **TOLERANCE)
    assert read_config(run / "config.toml").hindsight and "n_sampled_goal" in caplog.text


def test_layout_of_sb3_0_matches():
    def convert_to_old_layout(members):
        members["tensors.pth"] = members.pop("pytorch_variables.pth") | {"log_ent_coef": None}
        data = members["data"]
        del data["n_steps"], data["replay_buffer_class"], data["replay_buffer_kwargs"]
        data["train_freq"] = 1
        for name in ("observation_space", "action_space"):
            data[name]["shape"] = data[name].pop("_shape")
        pickled_space = pickle.dumps(model.action_space, protocol=4)
        data["action_space"][":serialized:"] = base64.b64encode(pickled_space).decode()
        for name in list(members):
            members[f"model/{name}"] = members.pop(name)

    model = save_model(ent_coef=0.1)
    rewrite_archive("model.zip", convert_to_old_layout)
    assert_same_networks(model, import_model(path="model"))


class ScaledExtractor(FlattenExtractor):
    def forward(self, observations):
        return 2 * super().forward(observations)


def create_policy_subclass():
    class TunedPolicy(TQCPolicy):
        pass

    return TunedPolicy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(use_sde=True), "gSDE"),
        (
            dict(policy_kwargs=dict(features_extractor_class=ScaledExtractor)),
            "extractor test_sb3_import.ScaledExtractor",
        ),
        (dict(policy_kwargs=dict(activation_fn=nn.Softplus)), "Softplus"),
        (dict(policy=create_policy_subclass()), "policy class test_sb3_import.TunedPolicy"),
        (
            dict(env=RandomObservations(space=spaces.Dict(camera=spaces.Box(0, 255, (36, 36, 1), np.uint8)))),
            "NatureCNN",
        ),
        (dict(env="MountainCarContinuous-v0"), "observes {'observation': shape [2]}, but Pendulum-v1 provides"),
        (dict(env=RandomObservations(space=spaces.Discrete(3))), "observes {'observation': discrete [3]}"),
        (dict(env=RandomObservations(space=spaces.Box(-1, 1, (3,)))), "actions of shape [2]"),
        (
            dict(env=gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))),
            "action bounds [[-1.0], [1.0]], but Pendulum-v1 has [[-2.0], [2.0]]",
        ),
    ],
)
def test_unconvertible_model_is_refused_by_name(options, message):
    save_model(steps=0, **options)
    assert_refused(message)


def test_flattened_image_is_refused():
    env = RandomObservations(space=spaces.Box(0, 255, (4, 4, 1), np.uint8))
    save_model(env, steps=0)
    assert_refused("image", RandomObservations(space=spaces.Box(0, 255, (1, 4, 4), np.uint8)))


def test_other_algorithm_is_refused():
    SAC("MlpPolicy", "Pendulum-v1", buffer_size=1, policy_kwargs=dict(net_arch=[])).save("model")
    assert_refused("stable_baselines3.sac.policies.SACPolicy")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda members: members.pop("policy.pth"), "needs the members data and policy.pth"),
        (lambda members: members.pop("pytorch_variables.pth"), "lacks a part"),
        (lambda members: members.update(data=[]), "lacks a part"),
        (lambda members: members["policy.pth"].pop("critic_target.qf1.2.weight"), "lacks a part"),
        (lambda members: members["policy.pth"].update({"critic.qf1.2.bias": torch.zeros(1)}), "lacks a part"),
        (lambda members: members["policy.pth"]["actor.mu.bias"].fill_(torch.nan), "NaN or infinity in actor.mu.bias"),
        (lambda members: members["policy.pth"].update({"actor.gain": torch.ones(1)}), "the weight actor.gain"),
    ],
)
def test_incomplete_archive_is_refused(edit, message):
    save_model(steps=0)
    rewrite_archive("model.zip", edit)
    assert_refused(message)


def test_missing_or_truncated_file_is_refused():
    assert_refused("Cannot read model.zip: No such file")
    save_model(steps=0)
    os.truncate("model.zip", os.path.getsize("model.zip") // 2)
    assert_refused("is damaged")


class CreatesMarker:
    def __reduce__(self):
        return os.mkdir, ("marker",)


def test_no_pickle_is_executed():
    def prepend_payload(members):
        payload = pickle.dumps(CreatesMarker())[:-1] + pickle.POP
        for name in (
            "lr_schedule",
            "learning_rate",
            "observation_space",
            "action_space",
            "train_freq",
            "policy_kwargs",
        ):
            value = members["data"][name]
            value[":serialized:"] = base64.b64encode(payload + base64.b64decode(value[":serialized:"])).decode()

    model = save_model(learning_rate=lambda _: 0.01, policy_kwargs=dict(activation_fn=nn.Tanh))
    rewrite_archive("model.zip", prepend_payload)
    assert_same_networks(model, import_model())
    shutil.rmtree("run")
    rewrite_archive("model.zip", lambda members: members["policy.pth"].update(extra=CreatesMarker()))
    assert_refused("objects other than tensors")
    assert not os.path.exists("marker")


def test_commands_work_on_an_imported_run(capsys):
    wrapper = "gymnasium.wrappers:TimeAwareObservation"
    model = save_model(
        gymnasium.wrappers.TimeAwareObservation(gymnasium.make("Pendulum-v1", max_episode_steps=5)), gamma=0.3
    )
    command = f"import-sb3 model.zip --env Pendulum-v1 --wrappers {wrapper} --max-episode-steps 5 --out run"
    main(command.split())
    main(["eval", "run", "--episodes", "2"])
    flags = "--init-from run --out tuned --frames 20 --random-frames 20 --no-compile --eval-episodes 0"
    main(["train", *flags.split()])
    assert (
        f"at frame 12: the actor, 2 critics and their targets, alpha {model.log_ent_coef.exp().item():.3g}"
        in capsys.readouterr().out
    )
    assert_same_networks(model, "tuned")
    files = {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    for arguments, message in (("resume run", "tqc train --init-from run"), (command, "already holds a run")):
        with pytest.raises(SystemExit):
            main(arguments.split())
        assert message in capsys.readouterr().err
    assert files == {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.slow
def test_import_audit_and_export_need_no_sb3():
    save_model(gamma=0.3)
    commands = [
        "import-sb3 model.zip --env Pendulum-v1 --max-episode-steps 20 --out run",
        "audit run --effort 0.25",
        "export run policy.onnx",
    ]
    program = "import sys\nsys.modules.update(stable_baselines3=None, sb3_contrib=None)\n"
    program += f"from tqc_torchrl.cli import main\nfor command in {commands}: main(command.split())"
    subprocess.run([sys.executable, "-c", program], check=True, env=get_subprocess_environment())
    assert Path("run/audit/report.json").is_file() and Path("policy.onnx").is_file()
