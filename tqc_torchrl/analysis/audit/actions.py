"""Action-dependent measurements: how the critic ranks actions, and whether dQ/da has the correct sign."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import stats

from tqc_torchrl.analysis.audit.rollouts import ReturnSampler, VisitedState, stack_observations
from tqc_torchrl.analysis.statistics import estimate_mean

CANDIDATE_COUNT, SWEEP_POINT_COUNT = 6, 5
_SWEEP_WIDTH = 1.0  # Half of the normalized action range [-1, 1].
_FAMILYWISE_ERROR_RATE = 0.05


def measure_ranking(sampler: ReturnSampler, states: Sequence[VisitedState], repeats: int) -> dict[str, Any]:
    """Return the Spearman correlation of estimates and returns over candidate actions, averaged over states.

    ``repeatability`` is the split-half correlation of the returns, which approximately bounds any critic's score.
    """
    agent = sampler.agent
    actions = agent.from_unit(sampler.rng.uniform(-1, 1, (len(states) * CANDIDATE_COUNT, agent.box.size)))
    actions[::CANDIDATE_COUNT] = [state.action for state in states]
    start_states = [state for state in states for _ in range(CANDIDATE_COUNT)]
    samples = sampler.sample_returns(start_states, list(actions), repeats)
    estimates = samples.estimates.reshape(-1, CANDIDATE_COUNT)
    returns = samples.returns.reshape(-1, CANDIDATE_COUNT, repeats)
    return {
        "correlation": _estimate_rank_correlation(estimates, returns.mean(-1)),
        "repeatability": _estimate_rank_correlation(returns[..., ::2].mean(-1), returns[..., 1::2].mean(-1)),
        "estimates": estimates,
        "returns": returns.mean(-1),
    }


def measure_sweeps(sampler: ReturnSampler, states: Sequence[VisitedState], repeats: int) -> dict[str, Any]:
    """Vary each action dimension around the deterministic action. Values are relative to the sweep's midpoint."""
    agent, action_size = sampler.agent, sampler.agent.box.size
    zero_noise = np.zeros((len(states), action_size))
    centers = agent.to_unit(agent.sample_actions(stack_observations(states), zero_noise)[0])
    starts = np.clip(centers - _SWEEP_WIDTH / 2, -1, 1 - _SWEEP_WIDTH)
    offsets = np.linspace(0, _SWEEP_WIDTH, SWEEP_POINT_COUNT)
    grid = np.tile(centers[:, None, None], (1, action_size, SWEEP_POINT_COUNT, 1))  # [state, dimension, point, action]
    for dimension in range(action_size):
        grid[:, dimension, :, dimension] = starts[:, dimension, None] + offsets
    actions = agent.from_unit(grid.reshape(-1, action_size))
    start_states = [state for state in states for _ in range(action_size * SWEEP_POINT_COUNT)]
    samples = sampler.sample_returns(start_states, list(actions), repeats)
    estimates, returns = samples.estimates.reshape(grid.shape[:3]), samples.returns.reshape(*grid.shape[:3], repeats)

    # One paired t-test per segment between adjacent points, with a Bonferroni correction.
    return_changes, estimated_signs = np.diff(returns, axis=2), np.sign(np.diff(estimates))
    confidence = 1 - _FAMILYWISE_ERROR_RATE / estimated_signs.size
    margins = _compute_error_margin(return_changes, confidence) + 1e-6 * np.abs(returns).max()
    agreement = estimated_signs * return_changes.mean(-1)
    is_wrong, is_right = agreement < -margins, agreement > margins

    midpoint = [SWEEP_POINT_COUNT // 2]
    estimates, returns = estimates - estimates[:, :, midpoint], returns - returns[:, :, midpoint]
    swept_actions, policy_actions = actions.reshape(grid.shape), agent.from_unit(centers).reshape(-1, action_size)
    curves = [
        {
            "state": state_index,
            "dimension": dimension,
            "policy_action": policy_actions[state_index, dimension],
            "actions": swept_actions[state_index, dimension, :, dimension],
            "estimates": estimates[state_index, dimension],
            "returns": returns[state_index, dimension].mean(-1),
            "margins": _compute_error_margin(returns[state_index, dimension], 0.975),
            "wrong_slope": is_wrong[state_index, dimension],
        }
        for state_index, dimension in np.ndindex(len(states), action_size)
    ]
    return {
        "segments": is_wrong.size,
        "wrong_slopes": is_wrong.sum(),
        "right_slopes": is_right.sum(),
        "wrong_dimensions": np.flatnonzero(is_wrong.any((0, 2))),
        "curves": curves,
    }


def _compute_error_margin(samples: np.ndarray, confidence: float) -> np.ndarray:
    """Return the one-sided Student's t margin of error for the mean over the last axis."""
    count = samples.shape[-1]
    return stats.t.ppf(confidence, count - 1) * samples.std(-1, ddof=1) / np.sqrt(count)


def _estimate_rank_correlation(scores: np.ndarray, returns: np.ndarray) -> dict[str, Any] | None:
    """Return the mean Spearman correlation over the states whose `returns` vary with the action, if any."""
    correlations = [
        stats.spearmanr(state_scores, state_returns).statistic if np.ptp(state_scores) > 0 else 0.0
        for state_scores, state_returns in zip(scores, returns, strict=True)
        if np.ptp(state_returns) > 0
    ]
    return estimate_mean(np.array(correlations), np.arange(len(correlations)), (-1, 1)) if correlations else None
