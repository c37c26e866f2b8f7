import copy
import functools
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from counting import assert_real
from helpers import assert_identical, make_tiny_config, read_metrics, run_training
from torchrl.data import LazyTensorStorage, ReplayBuffer
from toy_envs import AnySpaces

from tqc_torchrl import make_env, make_trainer, resume_trainer
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.replay.demonstrations import load_demonstrations
from tqc_torchrl.replay.priorities import PriorityTable
from tqc_torchrl.specs import get_observation_fields

ENV_ID = 7  # The counting env reports its seed as the first element of every observation.


def record_arrays():
    env, rows = gymnasium.make("Counting-v0", disable_env_checker=True), []
    observation = env.reset(seed=ENV_ID)[0].copy()
    for _ in range(40):
        action = env.action_space.sample()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((observation, action, reward, next_observation.copy(), terminated, truncated))
        observation = (env.reset()[0] if terminated or truncated else next_observation).copy()
    names = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True))


@pytest.mark.parametrize("source", ["npz", "directory", "tensordict"])
def test_demonstrations_come_first_and_survive_resuming(source):
    np.savez("demos.npz", **record_arrays(), infos=np.array([{"unused": None}]))
    rollout = make_env("Counting-v0", num_envs=2, seed=ENV_ID).rollout(20, break_when_any_done=False)
    rollout.save("demos")
    path = {"npz": "demos.npz", "directory": "demos"}.get(source)
    components = None if path else {"demonstrations": rollout}
    trainer = run_training(components, env="Counting-v0", demonstrations=path, n_step=3, gamma=0.5)
    assert len(trainer.replay_buffer) == 340 and trainer.replay_buffer[0]["observation"][0] == ENV_ID
    assert_real(trainer.replay_buffer[:], n_step=3)
    resumed = resume_trainer("run", frames=400)
    resumed.train()
    assert len(resumed.replay_buffer) == 440


@pytest.mark.parametrize("has_user_buffer", [False, True])
def test_demonstrations_are_never_evicted(has_user_buffer):
    def create_components():
        return {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(70))} if has_user_buffer else {}

    np.savez("demos.npz", **record_arrays())
    run_training(create_components(), env="Counting-v0", demonstrations="demos.npz", buffer_size=30, gamma=0.5)
    trainer = resume_trainer("run", frames=400, **create_components())
    trainer.train()
    transitions = trainer.replay_buffer[:]
    assert_real(transitions)
    assert len(transitions) == 70 and (transitions["observation"][:, 0] == ENV_ID).sum() == 40


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        ("rewards", None, r"lacks the arrays \['rewards'\]"),
        ("actions", lambda array: array - 3, "outside the env's box"),
        ("rewards", lambda array: array[1:], "lengths"),
        ("rewards", lambda array: array * np.nan, "'rewards' in row 0 .* is NaN"),
        ("rewards", lambda array: array * 1e300, "too large for float32"),
        ("rewards", lambda array: array * 1j, "expected real numbers"),
        ("observations", lambda array: array[:, :2], r"shape \[4\]"),
        ("actions", lambda array: array.astype(object), "Cannot read"),
        ("actions", lambda array: array.astype(str), "Cannot read"),
        ("terminals", lambda array: array * np.nan, "'terminals' in row 0 .* is not 0 or 1"),
        ("terminals", lambda array: array + 0.5, "is not 0 or 1"),
        ("timeouts", lambda array: array - 1, "'timeouts' in row .* is not 0 or 1"),
        ("timeouts", lambda array: np.stack([array, array], 1), r"'timeouts' of shape \[1\]"),
    ],
)
def test_invalid_demonstrations_are_refused(name, corrupt, message):
    arrays = record_arrays()
    array = arrays.pop(name)
    np.savez("demos.npz", **arrays, **({} if corrupt is None else {name: corrupt(array)}))
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(env="Counting-v0", demonstrations="demos.npz"))


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (gymnasium.spaces.Box(0, 255, (), np.uint8), 255, None),
        (gymnasium.spaces.Box(0, 255, (), np.uint8), 256, "not representable as torch.uint8"),
        (gymnasium.spaces.Discrete(3), 2.0, None),
        (gymnasium.spaces.Discrete(3), 1.5, "not representable as torch.int64"),
        (gymnasium.spaces.Discrete(3), 3, "outside the env's discrete space"),
    ],
)
def test_observation_cast_must_preserve_values(space, value, message):
    zeros = np.zeros(1, ">f8")  # Big-endian, and floats as flags: neither changes a value.
    np.savez("demos.npz", observations=[0], next_observations=[value], actions=zeros, rewards=zeros, terminals=zeros)
    arguments = "demos.npz", get_observation_fields(space), ActionBox(1)
    if message is None:
        assert load_demonstrations(*arguments)["next", "observation"].item() == value
    else:
        with pytest.raises(InputError, match=message):
            load_demonstrations(*arguments)


def record_episodes(env, count=8):
    """Return episodes in Minari's layout. Counting envs reuse their observation array, hence the copies."""
    episodes = []
    for index in range(count):
        observations, steps = [copy.deepcopy(env.reset(seed=None if index else ENV_ID)[0])], []
        while not (steps and any(steps[-1][2:])):
            action = env.action_space.sample()
            observation, *outcome, _ = env.step(action)
            observations.append(copy.deepcopy(observation))
            steps.append((action, *outcome))
        actions, *outcomes = zip(*steps, strict=True)
        episode = dict(zip(("rewards", "terminations", "truncations"), map(np.array, outcomes), strict=True))
        episodes.append(episode | {"observations": stack_nested(observations), "actions": stack_nested(actions)})
    return episodes


def stack_nested(values):
    if isinstance(values[0], dict):
        return {key: stack_nested([value[key] for value in values]) for key in values[0]}
    return tuple(map(stack_nested, zip(*values, strict=True))) if isinstance(values[0], tuple) else np.array(values)


def record_counting_episodes(env_id="Counting-v0"):
    return record_episodes(gymnasium.make(env_id, disable_env_checker=True))


def concatenate_episodes(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def load_for_env(source, env="Counting-v0", **options):
    factory = EnvFactory(env, **options)
    return load_demonstrations(source, factory.fields, factory.box, factory.action_layout, factory.frame_stack)[0]


@pytest.mark.parametrize("layout", ["list", "dict of lists", "concatenated", "npz", "tensors", "without flags"])
def test_episodes_with_an_extra_observation(layout):
    episodes = record_counting_episodes()
    np.savez("demos.npz", **concatenate_episodes(episodes))
    source = {
        "list": episodes,
        "dict of lists": {name: [episode[name] for episode in episodes] for name in episodes[0]},
        "concatenated": concatenate_episodes(episodes),
        "npz": "demos.npz",
        "tensors": {name: torch.from_numpy(array) for name, array in concatenate_episodes(episodes).items()},
        "without flags": [{name: array for name, array in e.items() if name != "truncations"} for e in episodes],
    }[layout]
    transitions = load_for_env(source)
    assert_real(transitions)
    assert len(transitions) == sum(len(episode["rewards"]) for episode in episodes)
    assert torch.equal(transitions["is_init"][:, 0], transitions["observation"][:, 2] == 0)


@pytest.mark.parametrize("is_episodic", [False, True])
def test_single_frames_are_stacked_as_in_the_env(is_episodic):
    stacked_episodes = record_episodes(EnvFactory("Counting-v0", frame_stack=3).create_env())
    episodes = [episode | {"observations": episode["observations"][:, -1]} for episode in stacked_episodes]
    if not is_episodic:  # Without flags, only the observations show where a truncated episode ends.
        pairs = [{"observations": e["observations"][:-1], "next_observations": e["observations"][1:]} for e in episodes]
        episodes = concatenate_episodes(episodes) | concatenate_episodes(pairs)
        del episodes["truncations"]
    assert (load_for_env(episodes, frame_stack=3) == load_for_env(stacked_episodes, frame_stack=3)).all()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda e: [*e, e[1] | {"observations": e[1]["observations"][1:]}], "one more observation .* episode 8 has 4"),
        (lambda e: [e[1] | {"terminations": np.ones(4)}], "'terminals' is set at step 0 of episode 0"),
        (lambda e: [e[0], e[1] | {"actions": e[1]["actions"][1:]}], "episode 1 must have one row per transition"),
        (lambda e: [e[0], e[1] | {"actions": np.zeros((4, 2))}], "episode 1 have other shapes"),
        (lambda e: [e[0], {"rewards": [1.0]}], "episode 1 lacks the arrays"),
        (lambda e: concatenate_episodes(e) | {"truncations": np.zeros(29)}, "for 29 actions in 5 episodes"),
        (lambda e: {name: [e[1][name]] * (1 + (name == "rewards")) for name in e[1]}, "one entry per episode"),
        (lambda e: e[1] | {"observations": [[0.0], [0.0, 1.0]]}, "Cannot read 'observations'"),
        (lambda e: [], "no transitions"),
        (lambda e: 3, "got a int"),
    ],
)
def test_invalid_episodes_are_refused(corrupt, message):
    with pytest.raises(InputError, match=message):
        load_for_env(corrupt(record_counting_episodes()))


@pytest.fixture
def minari(monkeypatch, tmp_path):
    module = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))
    monkeypatch.setattr("minari.storage.hosting.download_dataset", lambda *_, **__: pytest.fail("Download attempted."))
    return module


@pytest.mark.filterwarnings("ignore:.*is set to None")
def test_minari_dataset_by_id_and_as_an_object(minari):
    env = minari.DataCollector(gymnasium.make("Pendulum-v1", max_episode_steps=6))
    expected = load_for_env(record_episodes(env, 3), "Pendulum-v1")
    dataset = env.create_dataset("local/pendulum-v0")
    assert (load_for_env(dataset, "Pendulum-v1") == expected).all()
    assert len(load_for_env(dataset.filter_episodes(lambda episode: episode.id == 1), "Pendulum-v1")) == 6
    trainer = run_training(demonstrations="minari:local/pendulum-v0", frames=150)
    assert torch.equal(trainer.replay_buffer[:18]["next", "observation"], expected["next", "observation"])
    with pytest.raises(InputError, match=r"'observations' of shape \[4\]"):
        load_for_env(dataset)
    with pytest.raises(InputError, match="no local Minari dataset 'local/absent-v0'"):
        load_for_env("minari:local/absent-v0")
    Path("minari/local/pendulum-v0/data/main_data.hdf5").write_bytes(b"damaged")
    with pytest.raises(InputError, match="Cannot read"):
        load_for_env("minari:local/pendulum-v0", "Pendulum-v1")


@pytest.mark.filterwarnings("ignore:.*is set to None", "ignore:.*env_spec")
def test_minari_dataset_with_nested_spaces(minari):
    box = functools.partial(gymnasium.spaces.Box, -1, 1)
    observation_space = gymnasium.spaces.Dict(arm=gymnasium.spaces.Tuple([box((2,)), gymnasium.spaces.Discrete(3)]))
    action_space = gymnasium.spaces.Dict(grip=box((1,)), move=gymnasium.spaces.Tuple([box((2, 2)), box((3,))]))
    env = gymnasium.wrappers.TimeLimit(AnySpaces(observation_space, action_space), 3)
    collector = minari.DataCollector(env)
    episodes = record_episodes(collector, 2)
    transitions = load_for_env(collector.create_dataset("nested-v0"), env)
    grip, (matrix, vector) = episodes[0]["actions"].values()
    assert np.array_equal(transitions["action"][0], np.r_[grip[0], matrix[0].ravel(), vector[0]])
    assert np.array_equal(transitions["next", "arm/0"][0], episodes[0]["observations"]["arm"][0][1])
    assert (transitions == load_for_env(episodes, env)).all()


def create_counting_trainer(env="Counting-v0", components=None, **settings):
    config = make_tiny_config(env=env, gamma=0.5, **settings)
    return make_trainer(config, **{"demonstrations": record_counting_episodes(env)} | (components or {}))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_envs": 3, "n_step": 3, "buffer_size": 60},
        {"buffer_storage": "disk"},
        {"prioritized": True, "num_envs": 2},
        {"hindsight": True, "prioritized": True, "env": "CountingGoals-v0"},
    ],
    ids=str,
)
def test_every_batch_has_the_exact_demonstration_count(settings, monkeypatch):
    trainer = create_counting_trainer(**settings, demonstration_ratio=0.3, pretrain_updates=4, frames=200)
    compute_loss, counts = trainer.loss_module.qvalue_v2_loss, []

    def count_demonstrations(batch):
        counts.append(int((batch["observation"][:, 0] == ENV_ID).sum()))
        return compute_loss(batch)

    monkeypatch.setattr(trainer.loss_module, "qvalue_v2_loss", count_demonstrations)
    trainer.train()
    assert counts == [16] * 4 + [5] * ((trainer.collected_frames - 100) // 10)


def test_ratio_is_uniform_within_each_segment_and_traces():
    trainer = create_counting_trainer(demonstration_ratio=0.25, num_envs=2, frames=50, recency_bias=0)
    gather = torch.compile(trainer.replay.gather_batch, fullgraph=True, backend="eager")
    trainer.train()
    observations = gather(torch.randint(2**62, (40_000,)))["observation"]
    rows, counts = observations.unique(dim=0, return_counts=True)
    expected = torch.where(rows[:, 0] == ENV_ID, 10_000 / 29, 30_000 / 50)
    assert len(rows) == 79 and ((counts - expected).abs() < 5 * expected.sqrt()).all()


@pytest.mark.parametrize("boundary", [5, 32, 45])
def test_priorities_and_weights_apply_within_each_segment(boundary):
    table, priorities = PriorityTable(100, torch.device("cpu")), torch.rand(80) + 0.2
    priorities[:boundary] *= 50
    table.set_priorities(torch.arange(80), priorities)
    is_first = torch.arange(100_000) % 2 == 0
    slots, weights = table.sample_segments(boundary, torch.tensor(80 - boundary), is_first, None)
    assert torch.equal(slots < boundary, is_first)
    segments = priorities[:boundary], priorities[boundary:]
    expected_counts = torch.cat([50_000 * segment / segment.sum() for segment in segments])
    assert ((slots.bincount() - expected_counts).abs() < 5 * expected_counts.sqrt()).all()
    expected_weights = torch.cat([segment / segment.mean() for segment in segments]) ** -0.4
    torch.testing.assert_close(weights, expected_weights[slots] / expected_weights.max())


@pytest.mark.parametrize(
    ("settings", "components", "message"),
    [
        ({"demonstration_ratio": 0.5}, {"demonstrations": None}, "requires demonstrations"),
        ({"pretrain_updates": 5}, {"demonstrations": None}, "requires stored transitions"),
        ({"pretrain_updates": -1}, {}, "at least 0"),
        ({"demonstration_ratio": 1.5}, {}, "from 0 to 1"),
        ({"demonstration_ratio": 0.01}, {}, "rounds to 0 of 16"),
        ({"demonstration_ratio": 0.5}, {"replay_buffer": ReplayBuffer(storage=LazyTensorStorage(99))}, "built-in"),
    ],
)
def test_invalid_settings_are_refused(settings, components, message):
    with pytest.raises(InputError, match=message):
        create_counting_trainer(components=components, **settings)


def test_pretraining_precedes_the_first_step_and_replaces_random_actions():
    trainer, updates_at_rollouts, actions = create_counting_trainer(pretrain_updates=7, frames=200), [], []
    trainer.loss_module.actor_network.layers[-1].bias.data[0] = 1e4

    def record_rollout(rollout):
        updates_at_rollouts.append(trainer.learner.updates)
        actions.extend(rollout["action"].view(-1).tolist())

    trainer.register_op("batch_process", record_rollout)
    assert trainer.train()["updates"] == 7 + 10
    assert updates_at_rollouts == [7, 7, 7, 12] and len(set(actions)) == 1


def test_run_that_only_pretrains_says_so(capsys):
    create_counting_trainer(pretrain_updates=2, frames=50, quiet=False).train()
    assert "No update was scheduled after pretraining: random_frames is 100." in capsys.readouterr().out


def test_pretraining_shortens_the_default_warm_up():
    assert make_tiny_config(pretrain_updates=1, random_frames=None).resolved().random_frames == 1_000
    assert make_tiny_config(pretrain_updates=1, random_frames=3_000).resolved().random_frames == 3_000


@pytest.mark.parametrize("interrupted_update", [3, 12])
def test_interrupted_pretraining_resumes_exactly(interrupted_update, monkeypatch):
    monkeypatch.setattr("tqc_torchrl.training.trainer._UPDATES_PER_PRETRAINING_ROUND", 4)
    settings = {"pretrain_updates": 12, "demonstration_ratio": 0.5, "frames": 150}
    episodes = record_counting_episodes()
    trainers = [create_counting_trainer(components={"demonstrations": episodes}, out=out, **settings) for out in "ab"]

    def interrupt_at_update():
        if trainers[1].learner.updates == interrupted_update:
            trainers[1].interrupt("test")

    trainers[0].register_op("post_optim", lambda: None)
    trainers[1].register_op("post_optim", interrupt_at_update)
    for trainer in trainers:
        trainer.train()
    assert (trainers[1].collected_frames, trainers[1].learner.updates) == (0, interrupted_update)
    resumed = resume_trainer("b")
    resumed.register_op("post_optim", lambda: None)
    resumed.train()
    assert_identical(resumed.loss_module.state_dict(), trainers[0].loss_module.state_dict())
    assert read_metrics("a") == read_metrics("b")
