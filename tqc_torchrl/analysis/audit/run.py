"""Entry points of the audit, for a loss and for a saved run."""

import json
import math
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from tensordict.nn import TensorDictModuleBase
from torch import nn

from tqc_torchrl.analysis.audit.actions import CANDIDATE_COUNT, SWEEP_POINT_COUNT, measure_ranking, measure_sweeps
from tqc_torchrl.analysis.audit.agent import FrozenAgent
from tqc_torchrl.analysis.audit.findings import describe_report
from tqc_torchrl.analysis.audit.lag import measure_lag, read_training_history
from tqc_torchrl.analysis.audit.output import validate_output_directory, write_report
from tqc_torchrl.analysis.audit.rollouts import ReturnSampler, ReturnSamples, VisitedState
from tqc_torchrl.analysis.audit.values import (
    measure_bias,
    measure_calibration,
    measure_effective_horizon,
    measure_ensemble,
)
from tqc_torchrl.envs.factory import EnvFactory, EnvLike
from tqc_torchrl.envs.snapshot_group import SnapshotEnvGroup
from tqc_torchrl.errors import InputError
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.runtime import derive_seed, isolate_process_state, seed_everything
from tqc_torchrl.training.progress import Progress
from tqc_torchrl.training.saved_run import SavedRun

_MIN_EFFORT, _MAX_EFFORT = 0.25, 100
_EPISODE_COUNT = 32  # At effort 1.
_STATES_PER_EPISODE, _STATES_PER_EPISODE_WITHOUT_SNAPSHOTS = 4, 64
_BIAS_REPEATS, _RANKING_REPEATS = 3, 4
_EXAMPLE_COUNT, _SWEEP_COUNT = 3, 8
_MEASUREMENTS_REQUIRING_SNAPSHOTS = [
    "the return distribution of single states",
    "action ranking",
    "action sweeps",
    "the correction of the critics' errors for sampling variance",
]


def audit(
    loss: TQCLoss,
    env: EnvLike,
    *,
    out: str | Path | None = None,
    n_step: int = 1,
    effort: float = 1.0,
    seed: int = 0,
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare the critics of `loss` with Monte Carlo returns of its actor on `env`, and return the report.

    If `out` is given, ``report.json`` and the figures are written to that directory. `n_step` must be the value used
    in training. `effort` scales the number of rollouts. The loss is left unchanged.

    >>> print(*audit(loss, "Hopper-v5", out="audit")["findings"], sep="\\n")  # doctest: +SKIP
    """
    _validate_arguments(effort, seed, n_step, out)
    with isolate_process_state(derive_seed(seed, "audit")), closing(EnvFactory(env)) as env_factory:
        report = _measure_loss(loss, env_factory, n_step, effort, seed, quiet)
    return _finish_report(report | {"run": None, "frames": None, "lag": None, "target_bias": None}, out)


def audit_run(
    run: str | Path,
    *,
    effort: float = 1.0,
    seed: int = 0,
    quiet: bool = False,
    env: EnvLike | None = None,
    actor: TensorDictModuleBase | None = None,
    critic: TensorDictModuleBase | Sequence[TensorDictModuleBase] | None = None,
    backbone: Callable[..., nn.Module] | None = None,
    loss: Callable[..., TQCLoss] | None = None,
) -> dict[str, Any]:
    """`audit` a run's latest checkpoint, and write the results to its ``audit`` directory.

    Pass the custom `env`, `actor`, `critic`, `backbone` or `loss` with which the run was trained, if any.

    >>> audit_run("runs/hopper")["bias"]  # doctest: +SKIP
    """
    saved_run = SavedRun(run, "audit_run", env, actor=actor, critic=critic, backbone=backbone, loss=loss)
    out, n_step = saved_run.directory.root / "audit", saved_run.n_step
    _validate_arguments(effort, seed, n_step, out)
    with isolate_process_state(derive_seed(seed, "audit")), closing(saved_run.create_env_factory()) as env_factory:
        trained_loss, history = saved_run.load_loss(env_factory), read_training_history(saved_run)
        report = _measure_loss(trained_loss, env_factory, n_step, effort, seed, quiet)
    # A member of a group is named by its seed alone, so the group's name is included.
    directory = saved_run.directory
    name = str(directory.root.resolve().relative_to(directory.get_untrusted_directory().resolve().parent))
    lag = history and measure_lag(history, report, n_step)
    training = {"run": name, "frames": saved_run.checkpoint_frames, "lag": lag, "target_bias": saved_run.target_bias}
    return _finish_report(report | training, out)


def _validate_arguments(effort: float, seed: int, n_step: int, out: str | Path | None) -> None:
    if not _MIN_EFFORT <= effort <= _MAX_EFFORT:
        raise InputError(f"effort must be from {_MIN_EFFORT} to {_MAX_EFFORT}, got {effort}.")
    if seed < 0 or n_step < 1:
        raise InputError(f"seed must be at least 0 and n_step at least 1, got {seed} and {n_step}.")
    if out is not None:
        validate_output_directory(Path(out).expanduser())


def _measure_loss(
    loss: TQCLoss, env_factory: EnvFactory, n_step: int, effort: float, seed: int, quiet: bool
) -> dict[str, Any]:
    seed_everything(audit_seed := derive_seed(seed, "audit"))
    with closing(Progress(quiet, "rollouts")) as progress:
        agent = FrozenAgent(loss, env_factory, n_step)
        measure = _measure_with_snapshots if _supports_snapshots(env_factory) else _measure_without_snapshots
        measurements = measure(agent, env_factory, effort, audit_seed, progress)
    settings = {"env": env_factory.name, "gamma": agent.gamma, "drop_per_critic": agent.drop_per_critic}
    return settings | {"effort": effort, "seed": seed} | measurements


def _finish_report(report: dict[str, Any], out: str | Path | None) -> dict[str, Any]:
    report = json.loads(json.dumps(report, default=lambda array: array.tolist()))
    report = {"findings": describe_report(report)} | report
    if out is not None:
        write_report(report, Path(out).expanduser())
    return report


def _supports_snapshots(env_factory: EnvFactory) -> bool:
    if env_factory.is_torchrl or env_factory.is_vector or env_factory.stacks_in_group:
        return False
    if not env_factory.is_instance:
        with closing(env_factory.create_env()):
            try:
                env_factory.get_probe_env()
            except Exception:  # An env that owns a device may raise anything when a second instance is created.
                return False
    with closing(SnapshotEnvGroup(env_factory, 2)) as envs:
        return envs.verify_snapshot_restore()


def _measure_with_snapshots(
    agent: FrozenAgent, env_factory: EnvFactory, effort: float, seed: int, progress: Progress
) -> dict[str, Any]:
    episode_count = example_repeats = math.ceil(_EPISODE_COUNT * effort)
    ranked_state_count, sweep_repeats = max(6, math.ceil(12 * effort)), max(6, math.ceil(8 * effort))
    swept_state_count = max(1, _SWEEP_COUNT // agent.box.size)
    extra_rollout_count = (
        _EXAMPLE_COUNT * example_repeats
        + ranked_state_count * CANDIDATE_COUNT * _RANKING_REPEATS
        + swept_state_count * agent.box.size * SWEEP_POINT_COUNT * sweep_repeats
    )
    progress.start(0, episode_count * (1 + _STATES_PER_EPISODE * _BIAS_REPEATS) + extra_rollout_count)
    with closing(SnapshotEnvGroup(env_factory, extra_rollout_count)) as envs:
        sampler = ReturnSampler(agent, envs, seed, progress.advance)
        states = sampler.sample_states(episode_count, _STATES_PER_EPISODE)
        progress.advance((episode_count * _STATES_PER_EPISODE - len(states)) * _BIAS_REPEATS)  # Short episodes.
        samples = sampler.sample_returns(states, [state.action for state in states], _BIAS_REPEATS)
        report = _measure_values(agent, samples, states)
        # An env may truncate episodes itself. Prefer the states whose returns bootstrap least.
        shuffled = sampler.rng.permutation(len(states))
        states = [states[i] for i in sorted(shuffled, key=lambda i: samples.bootstrap_weights[i].max().round(1))]
        example_states = states[:_EXAMPLE_COUNT]
        examples = sampler.sample_returns(example_states, [state.action for state in example_states], example_repeats)
        report["distribution"]["examples"] = [
            {"step": state.step, "atoms": atoms, "returns": returns}
            for state, atoms, returns in zip(example_states, examples.atoms, examples.returns, strict=True)
        ]
        report["ranking"] = measure_ranking(sampler, states[:ranked_state_count], _RANKING_REPEATS)
        report["sweeps"] = measure_sweeps(sampler, states[:swept_state_count], sweep_repeats)
    return {"method": "restored states", "left_out": []} | report


def _measure_without_snapshots(
    agent: FrozenAgent, env_factory: EnvFactory, effort: float, seed: int, progress: Progress
) -> dict[str, Any]:
    episode_count = math.ceil(_EPISODE_COUNT * effort)
    progress.start(0, episode_count)
    with closing(env_factory.create_group()) as envs:
        sampler = ReturnSampler(agent, envs, seed, progress.advance)
        states = sampler.subsample_uniformly(
            sampler.sample_states(episode_count, _STATES_PER_EPISODE_WITHOUT_SNAPSHOTS)
        )
    omitted = {"left_out": _MEASUREMENTS_REQUIRING_SNAPSHOTS, "ranking": None, "sweeps": None}
    return {"method": "whole episodes"} | omitted | _measure_values(agent, sampler.get_episode_returns(states), states)


def _measure_values(agent: FrozenAgent, samples: ReturnSamples, states: list[VisitedState]) -> dict[str, Any]:
    if samples.bootstrap_weights.min() == 1:
        raise InputError("With gamma=1 and episodes that never terminate, the return has no finite value to audit.")
    episodes = np.array([state.episode for state in states])
    return measure_bias(samples, episodes, agent.drop_per_critic) | {
        "effective_horizon": measure_effective_horizon(samples, agent.gamma),
        "distribution": measure_calibration(samples, episodes) | {"examples": []},
        "ensemble": measure_ensemble(samples, episodes),
    }
