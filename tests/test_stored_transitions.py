"""A seeded property test: with any collector and replay kind, every stored transition is one that the env made."""

import zlib
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from gymnasium.wrappers.vector import DictInfoToList
from helpers import make_tiny_config
from torchrl.collectors import Collector
from torchrl.data import LazyTensorStorage, ReplayBuffer

from tqc_torchrl import make_env, make_trainer
from tqc_torchrl.specs import RESERVED_KEYS, get_observation_fields

GAMMA = 0.5
NAMES = [*sorted(RESERVED_KEYS), "observation", "observation_action", "_reset", "next.a", "a", "a/b", "a.b", "b", 0, 1]
LEAF_SPACES = [
    *(spaces.Box(0, 100, (2,), dtype) for dtype in (np.float16, np.float32, np.float64, np.int32, np.uint8)),
    spaces.Box(0, 100, (), np.float64),
    spaces.Box(0, 100, (2, 1, 3), np.float32),
    spaces.Box(0, 1, (3,), bool),
    spaces.Discrete(4, start=-2),
    spaces.MultiDiscrete([2, 5]),
    spaces.MultiBinary(2),
]


def generate_space(rng, depth=0):
    if depth and (depth == 2 or rng.random() < 0.7):
        return LEAF_SPACES[rng.integers(len(LEAF_SPACES))]
    if depth and rng.random() < 0.5:
        return spaces.Tuple([generate_space(rng, depth + 1) for _ in range(2)])
    indices = rng.choice(len(NAMES), 2 if depth else 5, replace=False)
    return spaces.Dict([(NAMES[index], generate_space(rng, depth + 1)) for index in indices])


def generate_value(space, rng):
    if isinstance(space, spaces.Dict):
        return {key: generate_value(subspace, rng) for key, subspace in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(generate_value(subspace, rng) for subspace in space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return space.start + rng.integers(getattr(space, "nvec", None) if space.shape else space.n)
    return rng.integers(np.max(getattr(space, "high", 1)) + 1, size=space.shape).astype(space.dtype)


class GeneratedEnv(gymnasium.Env):
    """Everything that it returns is a function of "state": (env id, episode, step, last action)."""

    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, space_seed, reuses_array=True):
        self.random_space, self.reuses_array = generate_space(np.random.default_rng(space_seed)), reuses_array
        goal_space, state_space = (spaces.Box(-np.inf, np.inf, (size,)) for size in (1, 4))
        known_spaces = dict(state=state_space, achieved_goal=goal_space, desired_goal=goal_space)
        self.observation_space = spaces.Dict([*self.random_space.items(), *known_spaces.items()])
        self.state = np.zeros(4, np.float32)

    def reset(self, *, seed=None, options=None):
        self.state[:] = (self.state[0], self.state[1] + 1, 0, 0) if seed is None else (seed % 1_000_003, 0, 0, 0)
        return self.get_observation(self.state), {}

    def step(self, action):
        self.state[2:] = self.state[2] + 1, action[0]
        observation, ending = self.get_observation(self.state), self.get_ending(self.state)
        if ending == "NaN":
            observation["achieved_goal"] = np.float32([np.nan])
        return observation, float(self.state[2]), ending in ("terminated", "both"), ending in ("truncated", "both"), {}

    def compute_reward(self, achieved, desired, info):
        return achieved[..., 0]

    def get_observation(self, state):
        values = generate_value(self.random_space, np.random.default_rng(state[:3].astype(int)))
        goals = dict(achieved_goal=state[2:3].copy(), desired_goal=np.float32([-1]))
        return values | goals | {"state": state if self.reuses_array else state.copy()}

    @staticmethod
    def get_ending(state):
        endings = {"terminated": 0.08, "truncated": 0.08, "both": 0.04, "NaN": 0.02, "": 0.78}
        return np.random.default_rng([*state[:3].astype(int), 1]).choice(list(endings), p=list(endings.values()))


def use_vector_env(mode, wrapper=VectorWrapper):
    return lambda make: dict(
        env=lambda: wrapper(SyncVectorEnv([partial(make, reuses_array=False)] * 3, autoreset_mode=mode))
    )


def use_stock_collector(**settings):
    settings |= dict(frames_per_batch=24, auto_register_policy_transforms=False)
    return lambda make: dict(collector=lambda policy: Collector(make_env(make, num_envs=2, seed=0), policy, **settings))


# Settings, and a function from the env factory to the components.
COLLECTORS = {
    "direct": (dict(num_envs=3), lambda make: {}),
    "next step": ({}, use_vector_env("NextStep")),
    "same step": ({}, use_vector_env("SameStep", DictInfoToList)),
    "no autoreset": ({}, use_vector_env("Disabled")),
    "TorchRL env": (dict(num_envs=2), lambda make: dict(env=lambda: make_env(make))),
    "stock collector": ({}, use_stock_collector()),
    "padded trajectories": ({}, use_stock_collector(split_trajs=True)),
    "processes": (dict(collector="process", workers=1, num_envs=3), lambda make: {}),
    "asynchronous": (dict(collector="process", workers=2, asynchronous=True), lambda make: {}),
}
REPLAYS = {
    "plain": {},
    "disk": dict(buffer_storage="disk"),
    "prioritized": dict(prioritized=True),
    "n-step": dict(n_step=3),
    "hindsight": dict(hindsight=True),
    "user buffer": dict(n_step=2),
}


def iterate_cases():
    for collector_index, (collector, (settings, _)) in enumerate(COLLECTORS.items()):
        for replay_index, replay in enumerate(REPLAYS):
            if replay == "hindsight" and 1 <= collector_index <= 4:
                continue  # Hindsight requires a single Gymnasium env.
            is_quick = "workers" not in settings and (
                collector == "direct" or (collector_index + replay_index) % 3 == 0
            )
            yield pytest.param(collector, replay, marks=[] if is_quick else [pytest.mark.slow])


def assert_transitions_are_real(transitions, env):
    fields = get_observation_fields(env.observation_space)
    columns = {key: value.numpy() for key, value in transitions.items(True, True)}
    step_counts = columns.get("steps_to_next_obs", np.ones(len(transitions))).astype(int).ravel()
    for row, step_count in enumerate(step_counts):
        state, next_state = columns["state"][row], columns["next", "state"][row]
        path = [state + np.float32([0, 0, offset, 0]) for offset in range(1, step_count + 1)]
        assert (next_state[:3] == path[-1][:3]).all()
        *inner_endings, ending = map(env.get_ending, path)
        assert not any(inner_endings) and ending != "NaN" and not (state[2] and env.get_ending(state))
        assert columns["next", "terminated"][row] == (ending in ("terminated", "both"))
        assert columns["next", "reward"][row] == sum(GAMMA**offset * step[2] for offset, step in enumerate(path))
        assert step_count > 1 or columns["action"][row] == next_state[3]
        observation, next_observation = env.get_observation(state), env.get_observation(next_state)
        for field in fields:
            assert np.array_equal(columns[field.key][row], field.read(observation)), field
            assert np.array_equal(columns["next", field.key][row], field.read(next_observation)), field


@pytest.mark.parametrize(("collector", "replay"), list(iterate_cases()))
def test_every_stored_transition_is_real(collector, replay):
    settings, get_components = COLLECTORS[collector]
    make = partial(GeneratedEnv, zlib.crc32(f"{collector} {replay}".encode()))
    components = {"env": make} | get_components(make)
    if replay == "user buffer":
        components["replay_buffer"] = ReplayBuffer(storage=LazyTensorStorage(1000))
    config = make_tiny_config(frames=150, frames_per_batch=20, gamma=GAMMA, **settings, **REPLAYS[replay])
    trainer = make_trainer(config, **components)
    trainer.train()
    transitions = trainer.replay_buffer[:]
    assert len(transitions) == len(transitions["state"][:, :3].unique(dim=0)) == trainer.collected_frames
    assert trainer.stepper.updates >= 5
    assert_transitions_are_real(transitions, make())
