"""What an env returns is validated against its spaces and the Gymnasium API, and copied."""

import json
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from gymnasium.wrappers import FrameStackObservation, TimeLimit
from gymnasium.wrappers.vector import DictInfoToList
from torchrl.data import Composite, Unbounded
from torchrl.envs import GymWrapper, SerialEnv, StepCounter
from toy_envs import AnySpaces, Counting, make_box

from tqc_torchrl import make_env
from tqc_torchrl.envs.actions import get_action_layout, to_env_action
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.envs.snapshot_group import SnapshotEnvGroup
from tqc_torchrl.envs.validation import EnvContractError
from tqc_torchrl.specs import RESERVED_KEYS, get_legacy_key, get_observation_fields, rename_reserved_keys

ZEROS = np.zeros(3, np.float32)
VECTOR, BYTES, MODE = make_box(-9, 9, 3), spaces.Box(0, 255, (2,), np.uint8), spaces.Discrete(3, start=1)


class Scripted(gymnasium.Env):
    action_space = make_box(-1, 1, 1)

    def __init__(self, step_result, space=VECTOR, reset_result=None):
        self.observation_space, self.step_result = space, step_result
        self.reset_result = (space.sample(), {}) if reset_result is None else reset_result

    def reset(self, *, seed=None, options=None):
        return self.reset_result

    def step(self, action):
        return self.step_result


def make_observing_env(observation, space=VECTOR):
    return Scripted((observation, 0.0, False, False, {}), space)


def run_steps(factory, step_count, envs=None):
    """Returns the (observation, step) pairs of random actions."""
    envs, rng, box = envs or factory.create_group(), np.random.default_rng(0), factory.box
    envs.reset(0)
    actions = rng.uniform(box.low.numpy(), box.high.numpy(), (step_count, envs.env_count, box.size))
    results = [(envs.observation, envs.step(action.astype(np.float32))) for action in actions]
    envs.close()
    return results


ENTRY_POINTS = {
    "group": lambda env: run_steps(EnvFactory(env), 1),
    "frame stack": lambda env: run_steps(EnvFactory(env, frame_stack=2), 1),
    "make_env": lambda env: make_env(env).rollout(1),
    "snapshots": lambda env: run_steps(factory := EnvFactory(env), 1, SnapshotEnvGroup(factory, 1)),
}
VIOLATIONS = {
    "broadcastable": (make_observing_env(np.float32([7])), r"shape \(3,\); got shape \(1,\)"),
    "too long": (make_observing_env(np.zeros(5)), r"shape \(3,\); got shape \(5,\)"),
    "transposed": (make_observing_env(np.zeros((3, 2)), make_box(0, 1, 2, 3)), r"\(2, 3\); got shape \(3, 2\)"),
    "None": (make_observing_env(None), "real numbers.*got None"),
    "complex": (make_observing_env(np.full(3, 1j)), "real numbers.*complex128"),
    "ragged": (make_observing_env([1, [2, 3], 4]), "real numbers"),
    "fraction in uint8": (make_observing_env(np.array([0.5, 1]), BYTES), "from 0 to 255.*got 0.5"),
    "overflow in uint8": (make_observing_env([1, 300], BYTES), "from 0 to 255.*got 300"),
    "fraction in Discrete": (make_observing_env(1.5, MODE), "from 1 to 3.*got 1.5"),
    "out of range": (make_observing_env({"mode": 0}, spaces.Dict(mode=MODE)), "'mode' must.*from 1 to 3.*got 0"),
    "MultiDiscrete": (make_observing_env([2, 2], spaces.MultiDiscrete([3, 2])), "from 0 to 1.*got 2"),
    "missing key": (make_observing_env({"other": 1}, spaces.Dict(mode=MODE)), "no entry 'mode'.*'other'"),
    "reset without info": (Scripted(None, make_box(0, 9, 2), np.zeros(2)), r"return \(observation, info\); got an"),
    "tuple without info": (Scripted(None, spaces.Tuple([MODE, MODE]), (1, 2)), "info is a dict; got 2"),
    "four values": (Scripted((ZEROS, 0.0, True, {})), "got 4 values"),
    "vector reward": (Scripted((ZEROS, np.zeros(2), True, False, {})), r"reward must have shape \(\); got shape \(2,"),
    "no reward": (Scripted((ZEROS, None, True, False, {})), "reward must be real numbers"),
    "swapped reward": (Scripted((ZEROS, True, 0.5, False, {})), "terminated flag must be True or False; got 0.5"),
    "no info": (Scripted((ZEROS, 0.0, True, False, None)), "info is a dict; got None"),
}


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("violation", VIOLATIONS)
def test_contract_violation_names_expected_and_actual(violation, entry_point):
    env, message = VIOLATIONS[violation]
    with pytest.raises(EnvContractError, match=message):
        ENTRY_POINTS[entry_point](env)


@pytest.mark.parametrize(
    "wrap", [lambda env: TimeLimit(env, 5), lambda env: VectorWrapper(SyncVectorEnv([lambda: env]))]
)
def test_violation_that_fails_inside_a_gymnasium_wrapper_is_reported(wrap):
    with pytest.raises(EnvContractError, match=r"must return \(observation, reward.*expected 5, got 4"):
        run_steps(EnvFactory(wrap(VIOLATIONS["four values"][0])), 1)


def test_error_in_the_envs_own_code_propagates():
    class Broken(Scripted):
        def step(self, action):
            return {}["key"]

    with pytest.raises(KeyError):
        run_steps(EnvFactory(TimeLimit(Broken(None), 5)), 1)


@pytest.mark.parametrize(
    ("observation", "space"),
    [([1, 2, 3], VECTOR), (torch.tensor([[1.0, 2, 3]]), VECTOR), ([1.0, 255.0], BYTES), (np.array([3]), MODE)],
)
def test_conversions_that_preserve_values_are_accepted(observation, space):
    env = Scripted((observation, np.float32([2]), np.array([True]), 0, {"success": {"grasp": True}}), space)
    ((_, step),) = run_steps(EnvFactory(env), 1)
    assert step.next_observation[0].ravel().tolist() == np.ravel(np.asarray(observation)).tolist()
    assert (step.reward[0], step.terminated[0], step.truncated[0]) == (2, True, False) and np.isnan(step.success[0])


@pytest.mark.parametrize(
    "factory",
    [
        partial(EnvFactory, Counting, frame_stack=3),
        partial(EnvFactory, Counting, wrappers=["gymnasium.wrappers:FrameStackObservation(stack_size=3)"]),
        partial(EnvFactory, lambda: FrameStackObservation(Counting(), 3)),
        partial(EnvFactory, lambda: SyncVectorEnv([lambda: FrameStackObservation(Counting(), 3)])),
    ],
)
def test_stacked_frames_are_distinct_if_the_env_reuses_its_array(factory):
    for _, step in run_steps(factory(), 20):
        steps = step.next_observation[0][0, :, 2]
        assert steps.tolist() == np.maximum(steps[-1] - [2, 1, 0], 0).tolist()


class Drifting(Scripted):
    def __init__(self, get_value, dtype=np.float64):
        self.observation_space, self.get_value, self.time = spaces.Box(0, 2**62, (2,), dtype), get_value, 0

    def reset(self, *, seed=None, options=None):
        return self.step(None)[0], {}

    def step(self, action):
        self.time += 1
        return np.array([1, self.get_value(self.time)], self.observation_space.dtype), 0.0, False, False, {}


@pytest.mark.parametrize(
    "env",
    [
        Drifting(lambda time: 5.4e6 + 0.01 * (time % 10)),
        Drifting(lambda time: 48.1 + 1e-7 * time),
        Drifting(lambda time: 1_700_000_000_000 + 20 * time, np.int64),
        Drifting(lambda time: 1.7e9 + time // 50),
        VectorWrapper(SyncVectorEnv([lambda: Drifting(lambda time: 1.7e9 + time)])),
    ],
    ids=["northing", "latitude", "milliseconds", "slow clock", "vector env"],
)
def test_changes_that_float32_would_lose_are_refused(env):
    with pytest.raises(EnvContractError, match=r"Element 1 .* float32 resolves only .* Subtract the offset"):
        run_steps(EnvFactory(env), 1100)


@pytest.mark.parametrize(
    "env",
    [
        Drifting(lambda time: 5.4e6),
        Drifting(lambda time: 5.4e6 + 10.3 * time),
        Drifting(lambda time: 100 + 1e-14 * (time % 3)),
        Drifting(lambda time: 400 * (1 - 0.5**time) + 1e-8 * (time % 3)),
        Drifting(lambda time: 1 - 1e-10 * time),
        "Pusher-v5",
        "Humanoid-v5",
    ],
    ids=["constant", "resolved", "rounding noise", "contact force", "quaternion", "Pusher", "Humanoid"],
)
def test_ordinary_float64_observations_become_float32(env):
    assert run_steps(EnvFactory(env), 1100)[-1][1].next_observation[0].dtype == np.float32


class Clocks(VectorEnv):
    """Two envs that count to 3 and 5, and reset in the same step unless `is_next_step`."""

    num_envs, single_observation_space, single_action_space = 2, make_box(0, 9, 1), make_box(-1, 1, 1)
    observation_space, action_space = make_box(0, 9, 2, 1), make_box(-1, 1, 2, 1)

    def __init__(self, mode=None, final_key=None, is_next_step=False, reward=1.0):
        self.metadata = {} if mode is None else {"autoreset_mode": mode}
        self.final_key, self.is_next_step, self.reward = final_key, is_next_step, reward

    def reset(self, *, seed=None, options=None):
        self.time, self.lengths = np.zeros((2, 1), np.float32), np.float32([[3], [5]])
        return self.time, {}

    def step(self, actions):
        final = (self.time + 1) % (self.lengths + 1)
        truncated = (final == self.lengths)[:, 0]
        self.time = final if self.is_next_step else final % self.lengths
        info = {self.final_key: final, f"_{self.final_key}": truncated} if self.final_key else {}
        return self.time, self.reward * (final[:, 0] > 0), np.zeros(2, bool), truncated, info


@pytest.mark.parametrize(
    "env",
    [
        Clocks(final_key="final_observation"),
        Clocks("SameStep", "final_observation"),
        Clocks(AutoresetMode.NEXT_STEP, "final_obs"),
        Clocks(final_key="terminal_observation"),
        DictInfoToList(Clocks(AutoresetMode.SAME_STEP, "final_obs")),
        Clocks(is_next_step=True),
        Clocks(AutoresetMode.NEXT_STEP, is_next_step=True, reward=0.0),
    ],
)
def test_vector_env_gives_true_final_observations(env):
    results = run_steps(EnvFactory(env), 20)
    for observation, step in results:
        assert (step.next_observation[0] == observation[0] + 1)[step.is_valid].all()
    assert sum(step.is_valid.sum() for _, step in results) == (32 if env.unwrapped.is_next_step else 40)


@pytest.mark.parametrize("env", [Clocks(), Clocks(reward=0.0), Clocks(AutoresetMode.SAME_STEP)])
def test_vector_env_without_final_observations_is_refused(env):
    with pytest.raises(EnvContractError, match=r"without info\['final_obs'\]"):
        run_steps(EnvFactory(env), 4)


@pytest.mark.parametrize("vector_class", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_final_observation_overwritten_by_the_reset_is_never_valid(vector_class):
    envs = EnvFactory(lambda: VectorWrapper(vector_class([Counting] * 2, autoreset_mode="SameStep"))).create_group()
    envs.reset(0)
    with pytest.raises(EnvContractError, match="sub-envs reuse that array"):
        for _ in range(100):
            step = envs.step(np.full((2, 1), 3, np.float32))
            assert (step.next_observation[0][step.is_valid, 2] > 0).all()
    envs.close()


def make_limited_env():
    return TimeLimit(AnySpaces(), 12_000)


@pytest.mark.parametrize(
    "env",
    [
        make_limited_env,
        lambda: gymnasium.Wrapper(make_limited_env()),
        lambda: VectorWrapper(SyncVectorEnv([make_limited_env] * 2)),
        lambda: AsyncVectorEnv([make_limited_env], context="fork"),
        lambda: GymWrapper(make_limited_env()),
        lambda: make_env(make_limited_env, num_envs=2),
        lambda: make_env(AnySpaces).append_transform(StepCounter(12_000)),
        lambda: SerialEnv(2, lambda: make_env(AnySpaces).append_transform(StepCounter(12_000))),
    ],
)
def test_declared_time_limit_is_found(env):
    factory = EnvFactory(env)
    factory.close()
    assert factory.time_limit == 12_000 and EnvFactory(AnySpaces).time_limit is None


def test_action_layout_survives_json():
    locked = spaces.Box(np.array([-1, 0.3]), np.array([1, 0.3]), dtype=np.float64)
    space = spaces.Dict([(np.int64(0), locked), ("0", spaces.Tuple([locked, make_box(0, 1)]))])
    factory = EnvFactory(AnySpaces(action_space=space))
    layout = json.loads(json.dumps(get_action_layout(space)))
    for unit_action in (-torch.ones(5), torch.ones(5)):
        assert space.contains(to_env_action(layout, factory.box.from_unit(unit_action).numpy()))
    assert batch_space(space, 3).contains(to_env_action(layout, factory.box.from_unit(torch.zeros(3, 5)).numpy()))


def test_observation_keys_are_unique_and_never_reserved():
    names = [*RESERVED_KEYS, "observation_action", "_reset", "next.state", "next/state", "a/b", "0", "state"]
    space = spaces.Dict([*((name, VECTOR) for name in names), ("a", spaces.Dict(b=VECTOR)), (0, VECTOR)])
    keys = {field.path: field.key for field in get_observation_fields(space)}
    assert len(set(keys.values())) == len(keys) == len(names) + 2
    assert not any(key in RESERVED_KEYS or key.startswith(("_", "next")) for key in keys.values())
    assert (keys["is_init",], keys["state",], keys["a/b",]) == ("observation_is_init", "state", "a/b")
    assert keys["observation_action",] == "observation_action"
    assert get_observation_fields(space, ["action"])[0].key == keys["action",]
    assert {field.key for field in EnvFactory(make_env(AnySpaces(space))).fields} == set(keys.values())


def test_reserved_keys_of_torchrl_specs_and_legacy_keys():
    spec = Composite(index=Composite(arm=Unbounded(2)), scale=Unbounded(2), state=Unbounded(2))
    fields = rename_reserved_keys(get_observation_fields(spec))
    assert [field.key for field in fields] == [("observation_index", "arm"), "observation_scale", "state"]
    assert [get_legacy_key(field) for field in fields] == [("index", "arm"), "scale", "state"]
    fields = get_observation_fields(spaces.Dict(action=VECTOR, is_init=VECTOR))
    assert [get_legacy_key(field) for field in fields] == ["observation_action", "is_init"]
