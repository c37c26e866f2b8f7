"""Rollout sources store every real transition and no other, survive rare faults and report persistent ones."""

import errno
import functools
import gc
import os
import pickle
import re
import signal
import subprocess
import sys
from collections import Counter
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import cloudpickle
import gymnasium
import numpy as np
import psutil
import pytest
import torch
from counting import REPLAYS, assert_every_worker_gets_new_weights, assert_no_false_or_lost_row
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import get_subprocess_environment, make_tiny_config, read_metrics, run_training
from tensordict import TensorDict
from torchrl.collectors import Collector, MultiAsyncCollector, MultiSyncCollector
from torchrl.data import Bounded, Composite, LazyTensorStorage, ReplayBuffer, Unbounded
from torchrl.envs import EnvBase, GymEnv, GymWrapper, RenameTransform
from toy_envs import AnySpaces, Counting, Faulty, make_box

from tqc_torchrl import load_policy, make_actor, make_env, make_trainer, resume_trainer
from tqc_torchrl.collectors.exploration import ExplorationPolicy
from tqc_torchrl.collectors.workers import RolloutWorker
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.envs.evaluation import run_episodes
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.rollouts import DONE, ENV_INDEX, IS_INIT, MASK, TRAJECTORY_ID
from tqc_torchrl.training import collector_builder
from tqc_torchrl.training.collector_builder import build_rollout_source
from tqc_torchrl.training.distributed import divide_config

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def make_copying_env():
    return gymnasium.wrappers.TransformObservation(Counting(), np.copy, None)


def make_vector_factory(mode, vector_class=SyncVectorEnv, make=make_copying_env, **settings):
    # A plain SyncVectorEnv would be bypassed in favor of its sub-envs.
    return lambda: VectorWrapper(vector_class([make] * 3, autoreset_mode=mode, **settings))


def make_collector_factory(env, env_count=1, **settings):
    settings = dict(frames_per_batch=50, auto_register_policy_transforms=False) | settings
    return lambda policy: Collector(make_env(env, num_envs=env_count, seed=0), policy, **settings)


def create_source(env, make_collector=None, has_zero_weights=False, **settings):
    factory, config = EnvFactory(env), make_tiny_config(**{"frames": 1000} | settings).resolved()
    actor = make_actor(factory.fields, factory.box, hidden_sizes=[4])
    if has_zero_weights:
        for parameter in actor.parameters():
            torch.nn.init.zeros_(parameter)
    return closing(build_rollout_source(resolve_config(config).collection, factory, actor, 0, 0, make_collector))


def collect_valid_steps(source, frame_count):
    """Returns the valid steps, ordered by env and then by time."""
    steps, rollouts = [], iter(source)
    while sum(map(len, steps)) < frame_count:
        rollout = next(rollouts)
        steps.append(rollout[rollout.get(MASK, torch.ones(rollout.shape, dtype=torch.bool))].exclude(MASK))
    steps = torch.cat(steps)
    return steps[steps[ENV_INDEX].argsort(stable=True)]


def get_worker_processes():
    children = psutil.Process().children(recursive=True)
    return [child for child in children if child.status() != "zombie" and "spawn_main" in " ".join(child.cmdline())]


WORKERS = {
    "process": dict(collector="process", num_envs=4, collector_devices=("cpu", "cpu")),
    "asynchronous": dict(collector="process", num_envs=2, asynchronous=True),
}
IN_PROCESS = {
    "one env": ({}, {}),
    "five envs": (dict(num_envs=5), {}),
    "plain vector": ({}, dict(env=lambda: SyncVectorEnv([Counting] * 3, autoreset_mode="SameStep"))),
    "vector, next step": ({}, dict(env=make_vector_factory(AutoresetMode.NEXT_STEP))),
    "vector, same step": ({}, dict(env=make_vector_factory(AutoresetMode.SAME_STEP))),
    "vector, no autoreset": ({}, dict(env=make_vector_factory(AutoresetMode.DISABLED))),
    "vector, no copy": ({}, dict(env=make_vector_factory(AutoresetMode.SAME_STEP, copy=False))),
    "vector, processes": ({}, dict(env=make_vector_factory(AutoresetMode.NEXT_STEP, AsyncVectorEnv, context="fork"))),
    "wrapped vector": ({}, dict(env=lambda: GymWrapper(make_vector_factory(AutoresetMode.DISABLED)().env))),
    "TorchRL env": (dict(num_envs=3), dict(env=lambda: make_env(Counting))),
    "stock collector": ({}, dict(collector=make_collector_factory(Counting, 2))),
}


@pytest.mark.parametrize("kind", IN_PROCESS)
def test_in_process_collection_loses_no_transition(kind):
    assert_no_false_or_lost_row("n-step", *IN_PROCESS[kind])


@pytest.mark.parametrize("replay", [name for name in REPLAYS if name != "n-step"])
def test_each_replay_kind_loses_no_transition(replay):
    assert_no_false_or_lost_row(replay, dict(num_envs=5))


@pytest.mark.parametrize("kind", ["process", slow("asynchronous")])
def test_workers_lose_no_transition(kind):
    assert_no_false_or_lost_row("n-step", WORKERS[kind])
    assert not get_worker_processes()


@pytest.mark.parametrize("kind", ["five envs", "TorchRL env", *map(slow, WORKERS)])
def test_every_env_is_stepped_with_new_weights(kind):
    assert_every_worker_gets_new_weights(*IN_PROCESS.get(kind, (WORKERS.get(kind), {})))


class InProcessWorker:
    """A `WorkerHandle` that sends copies of its arguments and results, but starts no process."""

    def __init__(self, device):
        self._worker = RolloutWorker()

    def submit(self, *arguments):
        result = self._worker.execute(*pickle.loads(cloudpickle.dumps(arguments)))
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(result)))
        return future

    def is_alive(self):
        return True

    def request_stop(self):
        self._worker.close()

    def terminate(self, timeout):
        pass


@pytest.fixture
def in_process_workers(monkeypatch):
    monkeypatch.setattr(collector_builder, "ProcessWorker", InProcessWorker)


@pytest.mark.usefixtures("in_process_workers")
@pytest.mark.parametrize(("worker_count", "rank_count"), [(2, 1), (4, 1), (2, 2), (4, 2)])
def test_noise_scales_span_the_envs_of_all_workers_and_ranks(worker_count, rank_count):
    settings = dict(collector="process", workers=worker_count, num_envs=4, frames=1600, frames_per_batch=1600)
    config, factory = resolve_config(make_tiny_config(noise_scales=(0, 0.08), **settings)), EnvFactory("Pendulum-v1")
    actor, deviations = make_actor(factory.fields, factory.box, hidden_sizes=[4]), []
    torch.nn.utils.vector_to_parameters(torch.zeros(26), actor.parameters())  # A standard normal before the tanh.
    for rank in range(rank_count):
        collection = divide_config(config, SimpleNamespace(rank=rank, size=rank_count), ()).collection
        with closing(build_rollout_source(collection, factory, actor, 0, 0, None)) as source:
            deviations += factory.box.to_unit(next(iter(source))["action"]).std((1, 2)).tolist()
    assert deviations == pytest.approx([0.01, 0.03, 0.05, 0.07], rel=0.15)


@pytest.mark.usefixtures("in_process_workers")
def test_env_error_in_a_worker_gives_one_line_and_a_saved_traceback(capsys):
    with pytest.raises(TrainingError) as raised:
        run_training(env="toy_envs:Faulty-v0", env_kwargs=dict(fault="raise", at=120), collector="process")
    pattern = r"The env raised ZeroDivisionError: simulator failure \(.*toy_envs.py.*saved in run.*run/traceback.txt."
    assert re.fullmatch(pattern, str(raised.value)) and "Traceback" not in capsys.readouterr().err
    assert "in step" in Path("run/traceback.txt").read_text() and load_policy("run").metadata["frames"] == 100


@pytest.mark.usefixtures("in_process_workers")
@pytest.mark.parametrize(
    ("error", "message", "has_traceback"),
    [
        (MemoryError(), "worker failed: Out of memory", False),
        (OSError(errno.EMFILE, "Too many open files"), "worker failed: .*Too many open files", False),
        (KeyError("bug"), "worker raised KeyError: 'bug'", True),
    ],
)
def test_worker_prints_a_traceback_only_for_an_unexpected_error(monkeypatch, capsys, error, message, has_traceback):
    monkeypatch.setattr(RolloutWorker, "collect_rollout", Mock(side_effect=error))
    with create_source(Counting, collector="process") as source, pytest.raises(TrainingError, match=message):
        next(iter(source))
    assert ("Traceback" in capsys.readouterr().err) == has_traceback


def make_multi_collector_factory(collector_class, **settings):
    makers = [functools.partial(make_env, "toy_envs:Counting-v0", seed=seed) for seed in (1, 2)]
    settings |= dict(frames_per_batch=10, auto_register_policy_transforms=False, num_threads=1)
    return lambda policy: collector_class(makers, policy, **settings)


@pytest.mark.parametrize(
    "collector",
    [
        None,
        make_collector_factory(Counting, 2, frames_per_batch=10),
        make_collector_factory(Counting, 2, frames_per_batch=10, track_traj_ids=False),
        make_collector_factory(Counting, 2, frames_per_batch=10, split_trajs=True),
        slow(make_multi_collector_factory(MultiSyncCollector, cat_results=0)),
        slow(make_multi_collector_factory(MultiAsyncCollector)),
    ],
)
def test_episodes_continue_across_rollouts_under_one_env_index(collector):
    with create_source(Counting, collector, has_zero_weights=True, num_envs=2, frames_per_batch=10) as source:
        steps = collect_valid_steps(source, 200)
        assert source.env_count == 2
    is_init = steps[IS_INIT][:, 0]
    assert torch.equal(is_init, steps["observation"][:, 2] == 0)
    assert torch.equal(steps["observation"][1:][~is_init[1:]], steps["next", "observation"][:-1][~is_init[1:]])
    # An action depends on the noise alone, so shared noise would halve this count. A few floats may collide by chance.
    assert len(steps["action"].unique()) > 0.9 * len(steps)
    if collector is None:
        assert len(steps[TRAJECTORY_ID].unique()) == is_init.sum()


@pytest.mark.slow
def test_set_seed_makes_a_multi_process_collector_reproducible():
    def collect_actions(seed):
        def make_collector(policy):
            collector = make_multi_collector_factory(MultiSyncCollector, cat_results=0)(policy)
            collector.set_seed(seed)
            return collector

        with create_source(Counting, make_collector, has_zero_weights=True) as source:
            return collect_valid_steps(source, 20)["action"]

    first, repeated, other = map(collect_actions, (0, 0, 1))
    assert torch.equal(first, repeated) and (first != other).all()
    assert len(first.unique()) == len(first)


UNUSED_COLLECTOR_SCRIPT = """
import functools
from torchrl.collectors import MultiSyncCollector
from tqc_torchrl import TQCConfig, make_env, make_trainer

if __name__ == "__main__":
    make_collector = functools.partial(
        MultiSyncCollector, [functools.partial(make_env, "Pendulum-v1")], frames_per_batch=50, cat_results=0
    )
    trainer = make_trainer(TQCConfig(env="Pendulum-v1", compile=False, out="run"), collector=make_collector)
    raise SystemExit(7)
"""


@pytest.mark.slow
def test_script_exits_with_an_unused_multi_process_collector():
    Path("script.py").write_text(UNUSED_COLLECTOR_SCRIPT)
    assert subprocess.run([sys.executable, "script.py"], env=get_subprocess_environment(), timeout=300).returncode == 7


def test_collector_that_resets_between_batches_truncates_its_episodes():
    collector = make_collector_factory(Faulty, frames_per_batch=4, reset_at_each_iter=True)
    with create_source(Faulty, collector) as source:
        assert collect_valid_steps(source, 12)[IS_INIT].view(-1).tolist() == [True, False, False, False] * 3


def test_reserved_key_of_a_torchrl_env_is_renamed():
    def make():
        return make_env(Counting).append_transform(RenameTransform(["observation"], ["index"]))

    for collector in (None, make_collector_factory(make)):
        with create_source(make, collector) as source:
            steps = collect_valid_steps(source, 20)
        assert torch.equal(steps["next", "observation_index"][:, 3:], steps["action"]) and "index" not in steps


def test_native_autoreset_never_stores_the_reset_observation_as_final():
    def make():
        return GymWrapper(SyncVectorEnv([make_copying_env] * 2, autoreset_mode="SameStep"), native_autoreset=True)

    factory = EnvFactory(make)
    envs = factory.create_group()
    envs.reset(0)
    for _ in range(30):
        step_indices, step = envs.observation[0][:, 2], envs.step(np.full((2, 1), 3, np.float32))
        assert (step.next_observation[0][:, 2] == step_indices + 1)[step.is_valid & ~step.terminated].all()
    assert run_episodes(envs, make_policy(factory), 2, seed=0).lengths.min() >= 1


def test_torchrl_env_may_overwrite_its_tensors_on_reset():
    class InPlace(EnvBase):
        def __init__(self):
            super().__init__()
            self.observation_spec, self.action_spec = Composite(observation=Unbounded(1)), Bounded(-1, 1, (1,))
            self.reward_spec, self.time = Unbounded(1), torch.zeros(1)

        def _reset(self, tensordict):
            return TensorDict(observation=self.time.zero_())

        def _step(self, tensordict):
            flags = dict(terminated=torch.tensor([False]), done=self.time.add_(1) == 3)
            return TensorDict(observation=self.time, reward=torch.ones(1), **flags)

        def _set_seed(self, seed):
            pass

    with create_source(InPlace) as source:
        steps = collect_valid_steps(source, 50)
    assert torch.equal(steps["next", "observation"], steps["observation"] + 1) and steps[DONE].sum() == 16


def make_opaque_vector_env(make):
    """A vector env that is not recognized as a stock one, so that single sub-envs cannot be reset."""
    env = SyncVectorEnv([make] * 2, autoreset_mode="SameStep")
    opaque_env = gymnasium.vector.VectorEnv()
    for name in ("num_envs", "single_observation_space", "single_action_space", "reset", "step", "autoreset_mode"):
        setattr(opaque_env, name, getattr(env, name))
    return opaque_env


FAULTY_SOURCES = {
    "direct": lambda make: create_source(make, num_envs=2),
    "vector": lambda make: create_source(make_vector_factory("NextStep", make=make)),
    "vector without partial reset": lambda make: create_source(make_opaque_vector_env(make)),
    "TorchRL env": lambda make: create_source(lambda: make_env(make), num_envs=2),
    "stock collector": lambda make: create_source(make, make_collector_factory(make, 2, frames_per_batch=10)),
}


@pytest.mark.parametrize("fault", ["reward", "observation", "state", "reset"])
@pytest.mark.parametrize("kind", FAULTY_SOURCES)
def test_rare_non_finite_transition_is_discarded(kind, fault):
    with FAULTY_SOURCES[kind](functools.partial(Faulty, fault, at=20 if fault == "reset" else 23)) as source:
        steps = collect_valid_steps(source, 150)
        assert source.env_count <= source.discarded_count <= 8 * source.env_count
    assert all(column.isfinite().all() for column in steps.values(True, True))
    torch.testing.assert_close(steps["next", "observation"], steps["observation"] + 0.1)
    continues = (steps["observation"][1:] == steps["next", "observation"][:-1]).all(1) & ~steps[DONE][:-1, 0]
    assert torch.equal(steps[IS_INIT][1:, 0], ~continues)


@pytest.mark.parametrize("kind", FAULTY_SOURCES)
def test_persistent_non_finite_rate_raises(kind):
    make = functools.partial(Faulty, "reward", at=30, every=3)
    with FAULTY_SOURCES[kind](make) as source, pytest.raises(TrainingError, match=r"reward is NaN.*more than 5%"):
        collect_valid_steps(source, 500)


def test_env_that_never_recovers_raises():
    make = functools.partial(Faulty, "reset", every=1)
    with create_source(make) as source, pytest.raises(TrainingError, match="observation is NaN"):
        collect_valid_steps(source, 1)


def test_reward_beyond_float32_is_discarded_but_a_terminal_observation_is_not():
    for fault, expected_count in (("overflow", 1), ("terminal", 0)):
        with create_source(functools.partial(Faulty, fault, at=5)) as source:
            assert collect_valid_steps(source, 50)["next", "reward"].isfinite().all()
            assert source.discarded_count == expected_count


def test_non_finite_action_never_reaches_the_env():
    with create_source(Faulty) as source, pytest.raises(TrainingError, match="action is NaN"):
        source.collector.policy.actor.layers[-1].bias.data.fill_(torch.nan)
        collect_valid_steps(source, 1)


def make_policy(factory):
    return Policy(make_actor(factory.fields, factory.box, hidden_sizes=[4]), factory.fields, factory.action_layout)


def test_evaluation_replaces_a_non_finite_episode(caplog):
    factory = EnvFactory(Faulty, dict(fault="state", at=13))
    results = run_episodes(factory.create_group(), make_policy(factory), 3, seed=0)
    assert results.lengths.tolist() == [10] * 3 and "in 1 evaluation episodes" in caplog.text
    factory = EnvFactory(Faulty, dict(fault="reward", at=1, every=2))
    with pytest.raises(TrainingError, match=r"reward was NaN.*no episode completed"):
        run_episodes(factory.create_group(), make_policy(factory), 3, seed=0)


def test_evaluation_stops_at_the_next_step_on_request():
    factory = EnvFactory(env := Faulty())
    envs, policy = factory.create_group(), make_policy(factory)
    assert run_episodes(envs, policy, 5, seed=0, should_stop=lambda: env.total_steps == 14) is None
    assert env.total_steps == 14


def test_evaluation_does_not_favor_short_episodes():
    class FixedLength(Counting):
        def __init__(self, step_count):
            super().__init__()
            self.get_episode_length = lambda *_: step_count

    factory = EnvFactory(SyncVectorEnv([lambda: FixedLength(1), lambda: FixedLength(100)]))
    results = run_episodes(factory.create_group(), make_policy(factory), 6, seed=0)
    assert Counter(results.lengths.tolist()) == {1: 3, 100: 3} and results.returns.mean() == (1 + 5050) / 2


class Closable(AnySpaces):
    open_count = 0

    def __init__(self):
        super().__init__()
        Closable.open_count += 1

    def close(self):
        Closable.open_count -= 1


@pytest.mark.parametrize(
    ("wrap", "get_collector"),
    [
        (lambda env: env, lambda env: None),
        (lambda env: SyncVectorEnv([lambda: env]), lambda env: None),
        (GymWrapper, lambda env: None),
        (lambda env: env, make_collector_factory),
        (GymWrapper, make_collector_factory),
    ],
)
@pytest.mark.parametrize("trains", [False, True])
def test_users_env_instance_is_never_closed(wrap, get_collector, trains):
    gc.collect()
    Closable.open_count = 0
    env = wrap(Closable())
    trainer = make_trainer(make_tiny_config(frames=50), env=env, collector=get_collector(env))
    if trains:
        trainer.train()
    del trainer
    gc.collect()
    assert Closable.open_count == 1


def test_factory_constructs_only_the_requested_envs_and_the_group_closes_them():
    gc.collect()
    Closable.open_count = 0
    factory = EnvFactory(Closable)
    with closing(factory.create_group(3)):
        assert factory.get_existing_env() is not None and Closable.open_count == 3
    assert Closable.open_count == 0


def test_envs_that_cannot_fit_in_memory_are_refused_after_a_few():
    class Large(Closable):
        def __init__(self):
            super().__init__()
            self.memory = np.ones(40 << 20, np.uint8)

    with pytest.raises(InputError, match=r"Lower num_envs: stopped after [23] instances.*GB needed"):
        make_trainer(make_tiny_config(num_envs=60_000), env=Large)


@pytest.mark.parametrize(
    "make",
    [
        lambda: GymEnv("Pendulum-v1", num_envs=2),
        lambda: GymWrapper(SyncVectorEnv([Counting] * 2, copy=False, autoreset_mode="SameStep")),
    ],
)
def test_torchrl_envs_that_give_false_transitions_are_refused(make):
    for components in (dict(env=make), dict(collector=lambda policy: Collector(make(), None, frames_per_batch=50))):
        with pytest.raises(InputError, match="false transitions"):
            make_trainer(make_tiny_config(), **components)


@pytest.mark.parametrize("make", [Counting, make_vector_factory(AutoresetMode.NEXT_STEP), lambda: make_env(Counting)])
def test_evaluation_on_the_only_instance_loses_no_transition(make):
    assert_no_false_or_lost_row("n-step", dict(eval_every=100), dict(env=make()))


def test_frames_warm_up_and_updates_do_not_depend_on_num_envs():
    settings = dict(frames=640, random_frames=320, frames_per_batch=64, updates_per_frame=0.25, learning_rate=1e-9)
    for num_envs in (1, 8, 64):
        actions = []
        trainer = make_trainer(make_tiny_config(num_envs=num_envs, out=f"run{num_envs}", **settings))
        trainer.loss_module.actor_network.layers[-1].bias.data.copy_(torch.tensor([50.0, -20.0]))  # The highest action.
        trainer.register_op("batch_process", lambda rollout, actions=actions: actions.append(rollout["action"]))
        trainer.train()
        assert (trainer.collected_frames, trainer.stepper.updates) == (640, 80)
        warm_up_actions, policy_actions = torch.stack(actions).chunk(2)
        assert (policy_actions == 2).all() and (warm_up_actions < 2).all()
        assert warm_up_actions.std().item() == pytest.approx(4 / 12**0.5, rel=0.1)


def test_env_seeds_are_distinct_within_and_across_runs():
    trainers = [run_training(env="Counting-v0", num_envs=4, seed=seed, frames=50, out=f"run{seed}") for seed in (0, 1)]
    assert len(torch.cat([trainer.replay_buffer[:]["observation"][:, 0] for trainer in trainers]).unique()) == 8


def test_exploration_uses_its_own_generator_and_resumes_exactly():
    with create_source("Pendulum-v1", noise_correlation=0.5) as source:
        global_state = torch.get_rng_state()
        collect_valid_steps(source, 100)
        torch.save(source.state_dict(), "state.pt")
        expected_steps = collect_valid_steps(source, 150)
        assert torch.equal(torch.get_rng_state(), global_state)
    torch.manual_seed(0)
    with create_source("Pendulum-v1", noise_correlation=0.5) as source:
        source.load_state_dict(torch.load("state.pt", weights_only=True))
        assert (collect_valid_steps(source, 150) == expected_steps).all()


@pytest.mark.parametrize("warming_up", [False, True])
def test_correlated_noise_keeps_the_action_density(warming_up):
    actor, observation = make_actor(1, 1, hidden_sizes=[]).requires_grad_(False), torch.zeros(20_000, 1)
    policy = ExplorationPolicy(actor, ActionBox(make_box(-1, 1, 1)), correlation=0.9)
    policy.warming_up.fill_(warming_up)
    batches = (policy(TensorDict(observation=observation, batch_size=[20_000])) for _ in range(30))
    *_, previous_actions, actions = (batch["action"].view(-1) for batch in batches)
    expected = torch.rand(20_000) * 2 - 1 if warming_up else actor.sample([observation])[0].view(-1)
    levels = torch.linspace(0.05, 0.95, 10)
    torch.testing.assert_close(actions.quantile(levels), expected.quantile(levels), atol=0.04, rtol=0)
    assert np.corrcoef(previous_actions, actions)[0, 1] == pytest.approx(0.89, abs=0.03)


@pytest.mark.parametrize(("env", "expected"), [("MountainCarContinuous-v0", 0.9), ("HalfCheetah-v5", 0)])
def test_default_warm_up_is_correlated_only_for_few_action_dimensions(env, expected):
    assert make_trainer(make_tiny_config(env=env)).config.warm_up_correlation == expected


def test_warm_up_correlation_ends_with_the_warm_up():
    settings = {"frames": 2_000, "random_frames": 1_000, "updates_per_frame": 0.002, "initial_alpha": 1}
    actions = run_training(warm_up_correlation=0.9, **settings).replay_buffer[:]["action"].view(2, -1)
    warm_up, training = (np.corrcoef(row[:-1], row[1:])[0, 1] for row in actions)
    assert warm_up == pytest.approx(0.89, abs=0.05) and abs(training) < 0.4


def test_batched_torchrl_env():
    from recipes.tqc_batched_env import make_pendulums

    rollouts = []
    settings = dict(frames=4096, random_frames=1024, updates_per_frame=0.01, max_episode_steps=3)
    config = make_tiny_config(observation_keys=("th", "thdot"), **settings)
    trainer = make_trainer(config, env=lambda: make_pendulums(1024, "cpu"))
    trainer.register_op("batch_process", rollouts.append)
    trainer.train()
    steps = torch.cat(rollouts, 1)
    assert steps.shape == (1024, 4) and len(steps["th"][:, 0].unique()) > 1000
    assert torch.equal(steps["next", "th"][:, :2], steps["th"][:, 1:3])
    assert steps["next", "truncated"][:, 2].all() and not torch.equal(steps["next", "th"][:, 2], steps["th"][:, 3])
    assert load_policy("run").act(dict(th=0.1, thdot=0.0)).shape == (1,)


@pytest.mark.parametrize(
    ("fault", "asynchronous", "message"),
    [
        ("stop", False, "worker 0 did not respond within worker_timeout=5 s"),
        slow("stop", True, r"worker \d did not respond"),
        slow("die", False, r"worker 0 died\."),
        slow("die", True, r"worker \d died"),
        slow("hang", False, "worker 0 .*did not respond"),
        slow("raise", False, r"env raised ZeroDivisionError: simulator failure.*run/traceback\.txt"),
    ],
)
def test_worker_failure_ends_the_run(tmp_path, fault, asynchronous, message):
    env = dict(env="toy_envs:Faulty-v0", env_kwargs=dict(fault=fault, at=120, marker=str(tmp_path / "marker")))
    workers = dict(collector="process", workers=1 + asynchronous, asynchronous=asynchronous, worker_timeout=5)
    with pytest.raises(TrainingError, match=message):
        run_training(frames=10**6, **workers, **env)
    assert not get_worker_processes() and load_policy("run").metadata["frames"] >= 100


@pytest.mark.slow
def test_workers_ignore_job_signals_and_report_discards():
    with create_source(functools.partial(Faulty, "reward", at=70), collector="process") as source:
        (worker,) = get_worker_processes()
        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1):
            os.kill(worker.pid, signal_number)
        assert len(collect_valid_steps(source, 99)) == 99 and source.discarded_count == 1


@pytest.mark.slow
def test_workers_resume_with_fresh_episodes(caplog):
    run_training(env="toy_envs:Counting-v0", collector="process", n_step=3)
    trainer = resume_trainer("run", frames=400)
    trainer.train()
    assert "fresh episodes" in caplog.text and len(trainer.replay_buffer) == 400
    assert [row["frames"] for row in read_metrics("run")] == ["300", "400"]


@pytest.mark.slow
def test_interpreter_exits_if_a_trainer_with_workers_is_never_closed():
    code = "from helpers import *; trainer = make_trainer(make_tiny_config(collector='process'))"
    subprocess.run([sys.executable, "-c", code], env=get_subprocess_environment(), check=True, timeout=300)


@pytest.mark.parametrize(
    ("settings", "components", "message"),
    [
        (dict(num_envs=2), dict(env=Counting()), "num_envs=2 requires an env id or factory"),
        (dict(collector="process"), dict(env=Counting()), "Workers require an env id or factory"),
        (dict(num_envs=2), dict(env=make_vector_factory(AutoresetMode.NEXT_STEP)), "already a batch of 3"),
        (dict(collector="process", collector_devices=("cuda:99",)), {}, "cuda:99"),
        (dict(collector="process", workers=1000), {}, "1000 worker processes need at least"),
        (dict(num_envs=2), dict(env=functools.cache(Counting)), "same env twice"),
        (dict(collector="ray", ray_address="local"), {}, "ray start"),
        ({}, dict(collector=lambda policy: [policy]), "must be or return a TorchRL collector; got list"),
        (
            dict(env="Counting-v0"),
            dict(collector=make_collector_factory(Counting, replay_buffer=ReplayBuffer(storage=LazyTensorStorage(9)))),
            "yields None.*replay_buffer=",
        ),
    ],
)
def test_invalid_collection_setup_is_refused(settings, components, message, monkeypatch):
    monkeypatch.setattr("tqc_torchrl.training.collector_builder.get_available_memory", lambda: 10**10)
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(**settings), **components)
