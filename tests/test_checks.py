import gymnasium
import pytest
import torch
from broken_envs import DoneIsTerminal, PointMass, collect_delayed_rewards
from gymnasium.wrappers import TransformObservation
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import GymWrapper, ObservationNorm, RewardScaling
from toy_envs import make_box

from tqc_torchrl import check_collection, check_env, make_env
from tqc_torchrl.cli import main
from tqc_torchrl.errors import InputError

STANDARD_ENVS = "Pendulum-v1 MountainCarContinuous-v0 InvertedPendulum-v5 Reacher-v5 Hopper-v5"
SLOW_STANDARD_ENVS = "InvertedDoublePendulum Pusher Swimmer HalfCheetah Walker2d Ant Humanoid HumanoidStandup"


def summarize(findings):
    return [(finding.kind, "fault" if finding.is_fault else "suspicion") for finding in findings]


@pytest.mark.parametrize(
    "env",
    [
        *STANDARD_ENVS.split(),
        *(pytest.param(f"{name}-v5", marks=pytest.mark.slow) for name in SLOW_STANDARD_ENVS.split()),
    ],
)
def test_standard_envs_have_no_findings(env):
    assert check_env(env) == []


@pytest.mark.parametrize("fault", ["", "observes the step"])
def test_correct_envs_have_no_findings(fault):
    assert check_env(PointMass, fault=fault) == []


@pytest.mark.parametrize(
    ("fault", "kind", "severity"),
    [
        ("late reward", "reward", "fault"),
        ("late observation", "next observation", "fault"),
        ("terminates at limit", "time limit", "fault"),
        ("scales in place", "action", "fault"),
        ("nan reward", "non-finite", "fault"),
        ("inf observation", "non-finite", "fault"),
        ("ignores seed", "seed", "fault"),
        ("global noise", "seed", "fault"),
        ("keeps state", "seed", "fault"),
        ("clips", "action", "suspicion"),
        ("reuses memory", "next observation", "suspicion"),
        ("hides velocity", "hidden state", "suspicion"),
        ("hides goal", "hidden state", "suspicion"),
        ("hides wind", "hidden state", "suspicion"),
    ],
)
def test_each_injected_fault_gives_exactly_its_finding(fault, kind, severity):
    assert summarize(check_env(PointMass, fault=fault)) == [(kind, severity)]


@pytest.mark.parametrize(
    ("method", "corrupt", "kind"),
    [
        ("step", lambda result: result[1:], "api"),
        ("step", lambda result: (result[0][:1], *result[1:]), "api"),
        ("step", lambda result: ({"position": result[0]}, *result[1:]), "api"),
        ("step", lambda result: (result[0], [0.0, 1.0], *result[2:]), "api"),
        ("step", lambda result: (result[0], None, *result[2:]), "api"),
        ("reset", lambda result: result[0], "api"),
        ("reset", lambda result: (result[0] * float("nan"), {}), "non-finite"),
    ],
)
def test_invalid_env_output_is_a_finding(method, corrupt, kind):
    env = PointMass()
    original = getattr(env, method)
    setattr(env, method, lambda *args, **kwargs: corrupt(original(*args, **kwargs)))
    assert summarize(check_env(env)) == [(kind, "fault")]


def test_non_finite_value_in_any_env_of_a_batch_is_a_finding():
    env = gymnasium.vector.SyncVectorEnv([PointMass, lambda: PointMass("inf observation")])
    assert summarize(check_env(env)) == [("non-finite", "fault")]


def test_actuator_latency_is_only_a_suspicion():
    findings = summarize(check_env(PointMass, fault="delayed actuator"))
    assert ("next observation", "suspicion") in findings
    assert all(severity == "suspicion" for _, severity in findings)


def test_time_limit_is_checked_beyond_random_episode_length():
    assert summarize(check_env(DoneIsTerminal(gymnasium.make("InvertedPendulum-v5")))) == [("time limit", "fault")]


@pytest.mark.parametrize(("env", "feature_count"), [("Pendulum-v1", 2), ("HalfCheetah-v5", 8)])
def test_missing_velocities_are_reported_as_hidden_state(env, feature_count):
    partial_env = TransformObservation(
        gymnasium.make(env), lambda observation: observation[:feature_count], make_box(-1e9, 1e9, feature_count)
    )
    assert summarize(check_env(partial_env)) == [("hidden state", "suspicion")]


def test_torchrl_env_is_checked():
    assert summarize(check_env(make_env(PointMass, fault="terminates at limit"))) == [("time limit", "fault")]


def make_collector(env):
    return Collector(env, frames_per_batch=200, total_frames=600, auto_register_policy_transforms=False)


def make_modified_collector(modify):
    def collector(create_env):
        batch = make_env(create_env).rollout(300, break_when_any_done=False)
        modify(batch)
        return [batch]

    return collector


def make_vector_collector(create_env):
    return make_collector(
        GymWrapper(gymnasium.vector.SyncVectorEnv([create_env] * 2, copy=False, autoreset_mode="Disabled"))
    )


@pytest.mark.parametrize(
    ("collector", "expected"),
    [
        (None, []),
        (lambda create_env: make_collector(make_env(create_env, num_envs=2)), []),
        (collect_delayed_rewards, [("reward", "fault")]),
        (make_modified_collector(lambda rows: rows["action"].div_(2)), [("action", "fault")]),
        (make_modified_collector(lambda rows: rows.set("action", rows["action"].roll(1, 0))), [("action", "fault")]),
        (
            make_modified_collector(lambda rows: rows["next", "terminated"].copy_(rows["next", "done"])),
            [("time limit", "fault")],
        ),
        (make_modified_collector(lambda rows: rows["next", "reward"][5].fill_(torch.nan)), [("non-finite", "fault")]),
        (
            make_modified_collector(lambda rows: rows["next", "observation"][:-1].copy_(rows["observation"][1:])),
            [("next observation", "fault")],
        ),
        (
            lambda create_env: make_collector(make_env(create_env).append_transform(RewardScaling(0, 0.1))),
            [("reward", "suspicion")],
        ),
        (
            lambda create_env: make_collector(
                make_env(create_env).append_transform(ObservationNorm(1.0, 2.0, in_keys=["observation"]))
            ),
            [("rows", "suspicion")],
        ),
    ],
)
def test_collected_rows_are_compared_with_recorded_steps(collector, expected):
    assert set(summarize(check_collection(PointMass, collector))) == set(expected)


def test_invalid_rows_of_wrapped_vector_env_are_found():
    assert any(finding.is_fault for finding in check_collection(PointMass, make_vector_collector))


@pytest.mark.slow
def test_worker_processes_are_recorded():
    def collector(create_env):
        return MultiSyncCollector([lambda: make_env(create_env)] * 2, frames_per_batch=200, total_frames=600)

    assert check_collection("Pendulum-v1", collector) == []


def test_replay_buffer_is_checked_by_its_samples():
    buffer, collector = ReplayBuffer(storage=LazyTensorStorage(5_000)), make_modified_collector(lambda rows: None)
    assert check_collection(PointMass, collector, buffer) == []
    buffer.append_transform(lambda rows: rows.set("action", rows["action"] * 2))
    (finding,) = check_collection(PointMass, collector, buffer)
    assert (finding.kind, finding.is_fault, len(buffer)) == ("action", True, 0)
    assert "buffer" in finding.message


def test_nonempty_replay_buffer_is_rejected_unchanged():
    buffer = ReplayBuffer(storage=LazyTensorStorage(100))
    buffer.extend(make_env(PointMass).rollout(10))
    with pytest.raises(InputError, match="must be empty"):
        check_collection(PointMass, replay_buffer=buffer)
    assert len(buffer) == 10


def test_command_exit_code_is_nonzero_only_for_faults(capsys):
    env = "broken_envs:PointMass-v0"
    main(["check-env", env, "--env-kwargs", "fault=clips"])
    assert capsys.readouterr().out.startswith("Suspicion (action):")
    with pytest.raises(SystemExit) as exit_info:
        main(["check-env", env, "--collector", "broken_envs:collect_delayed_rewards"])
    assert exit_info.value.code == 1 and capsys.readouterr().out.startswith("Fault (reward):")
