"""Heuristic tests for partial observability."""

from collections.abc import Iterator
from itertools import combinations_with_replacement

import numpy as np

from tqc_torchrl.analysis.checks.finding import Finding
from tqc_torchrl.analysis.checks.probe import Probe

_TRIAL_COUNT, _PERTURBATION_SCALE, _MAX_PERTURBED_STEPS, _MAX_PERTURBED_VALUES = 5, 0.003, 8, 48
_EPISODE_COUNT, _EPISODE_LENGTH, _MAX_MODEL_INPUTS = 400, 16, 32


def check_hidden_dynamics(probe: Probe) -> Iterator[Finding]:
    """Detect unobserved state that actions change, such as a velocity.

    The dynamics are locally linear in small perturbations of earlier actions. If the observation is Markovian, a linear
    regression on the last observation therefore explains the change in the next observation and reward.
    """
    action_size = probe.action_size
    step_count = int(np.clip(_MAX_PERTURBED_VALUES // action_size, 2, _MAX_PERTURBED_STEPS))
    rollout_count, is_unexplained = 3 * step_count * action_size + 10, []
    for seed in range(_TRIAL_COUNT):
        actions = 0.5 * probe.sample_actions(step_count + 1)
        perturbations = _PERTURBATION_SCALE * probe.sample_actions(rollout_count * step_count)
        perturbations = perturbations.reshape(rollout_count, step_count, action_size)
        rollouts = [probe.run_actions(seed, actions + np.pad(offset, ((0, 1), (0, 0)))) for offset in perturbations]
        if all(len(rollout.rewards) == step_count + 1 and not rollout.terminated for rollout in rollouts):
            observations = np.array([rollout.observations[-2] for rollout in rollouts], float)
            targets = np.array([[*rollout.observations[-1], rollout.rewards[-1]] for rollout in rollouts], float)
            targets[:, :-1] -= observations
            # Variance that the perturbations do not explain either comes from rounding or contacts.
            noise_floor = _compute_unexplained_variance(perturbations.reshape(rollout_count, -1), targets)
            is_unexplained.append(_compute_unexplained_variance(observations, targets) > 0.02 + 50 * noise_floor)
    if len(is_unexplained) >= 3 and (indices := np.flatnonzero(np.mean(is_unexplained, 0) > 0.7)).size:
        yield Finding(
            "hidden state",
            False,
            f"{_get_target_name(probe, indices[0], len(is_unexplained[0]))} depends on earlier actions through state "
            "that is not in the observation. Add that state, such as a velocity, or set frame_stack.",
        )


def check_hidden_parameters(probe: Probe) -> Iterator[Finding]:
    """Detect an unobserved per-episode parameter, such as a goal: a one-step model's residuals then autocorrelate."""
    if sum(field.size for field in probe.env_factory.fields) + probe.action_size > _MAX_MODEL_INPUTS:
        return  # With more inputs, the quadratic model's own error dominates.
    rollouts = [probe.run_actions(seed, probe.sample_actions(_EPISODE_LENGTH)) for seed in range(_EPISODE_COUNT)]
    rollouts = [rollout for rollout in rollouts if len(rollout.rewards) == _EPISODE_LENGTH and not rollout.terminated]
    if len(rollouts) < _EPISODE_COUNT // 4:
        return
    observations = np.array([rollout.observations for rollout in rollouts], float)
    inputs = _standardize(np.concatenate([observations[:, :-1], [rollout.actions for rollout in rollouts]], -1))
    targets = np.concatenate([np.diff(observations, axis=1), [rollout.rewards[:, None] for rollout in rollouts]], -1)
    left, right = np.transpose(list(combinations_with_replacement(range(inputs.shape[1]), 2)))
    features = np.concatenate([inputs, np.abs(inputs), inputs[:, left] * inputs[:, right]], 1)
    residuals = _compute_residuals(features, _standardize(targets)).reshape(targets.shape)
    window = _EPISODE_LENGTH // 4
    autocovariance = (residuals[:, :window].mean(1) * residuals[:, -window:].mean(1)).mean(0)
    is_persistent = (autocovariance > 0.05) & (autocovariance > 0.25 * np.square(residuals).mean((0, 1)))
    if (indices := np.flatnonzero(is_persistent)).size:
        yield Finding(
            "hidden state",
            False,
            f"{_get_target_name(probe, indices[0], len(is_persistent))} varies between episodes in a way that the "
            "observation does not explain. If reset samples a goal or a parameter, add it to the observation.",
        )


def _get_target_name(probe: Probe, index: int, target_count: int) -> str:
    return "The reward" if index == target_count - 1 else f"The next {probe.get_feature_name(index)}"


def _standardize(values: np.ndarray) -> np.ndarray:
    rows = values.reshape(-1, values.shape[-1])
    return (rows - rows.mean(0)) / np.where(np.ptp(rows, axis=0) > 0, rows.std(0), np.inf)


def _compute_residuals(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    inputs = _standardize(inputs)
    return targets - inputs @ np.linalg.lstsq(inputs, targets, rcond=1e-7)[0]


def _compute_unexplained_variance(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """1 - R² of a linear regression, for each target."""
    return np.square(_compute_residuals(inputs, _standardize(targets))).mean(0)
