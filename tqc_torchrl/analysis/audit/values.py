"""On-policy measurements: bias, calibration of the atoms, and diversity of the ensemble."""

from typing import Any

import numpy as np

from tqc_torchrl.analysis.audit.rollouts import ReturnSamples
from tqc_torchrl.analysis.statistics import estimate_mean, estimate_statistic

_QUANTILE_LEVELS = np.linspace(0.1, 0.9, 9)
_UNIT_INTERVAL = (0, 1)


def measure_bias(samples: ReturnSamples, episodes: np.ndarray, drop_per_critic: float) -> dict[str, Any]:
    """Estimate minus Monte Carlo soft return, for the mean of all atoms and for the truncated mean."""
    estimates, returns = samples.estimates, samples.returns.mean(1)
    # A return that bootstraps with weight w contains w times the bias, so the error shows only 1 - w times it.
    errors, observed_weights = estimates - returns, 1 - samples.bootstrap_weights.mean(1)
    pooled_atoms = np.sort(samples.atoms.reshape(len(errors), -1))
    atom_count = pooled_atoms.shape[1]
    atom_weights = np.clip(atom_count - drop_per_critic * samples.atoms.shape[1] - np.arange(atom_count), 0, 1)
    truncation_shifts = pooled_atoms @ atom_weights / atom_weights.sum() - estimates

    def compute_bias(indices: np.ndarray) -> float:
        return errors[indices].sum() / observed_weights[indices].sum()

    bias = estimate_statistic(compute_bias, episodes)
    truncated = estimate_statistic(lambda indices: compute_bias(indices) + truncation_shifts[indices].mean(), episodes)
    return {
        "bias": bias["value"],
        "bias_interval": bias["interval"],
        "truncated_bias": truncated["value"],
        "truncated_bias_interval": truncated["interval"],
        "mean_absolute_return": np.abs(returns).mean(),
        "share_from_critic": 1 - observed_weights.mean(),
        "estimates": estimates,
        "returns": returns,
    }


def measure_effective_horizon(samples: ReturnSamples, gamma: float) -> float:
    """Return the mean discounted number of steps until termination: ``1 / (1 - gamma)`` if no episode terminates."""
    discounted_counts = (1 - gamma**samples.step_counts) / (1 - gamma) if gamma < 1 else samples.step_counts
    return discounted_counts.mean() / (1 - samples.bootstrap_weights.mean())


def measure_calibration(samples: ReturnSamples, episodes: np.ndarray) -> dict[str, Any]:
    """Return the fraction of returns below each quantile of the pooled atoms, which ideally equals its level."""
    quantiles = np.quantile(samples.atoms.reshape(len(episodes), -1), _QUANTILE_LEVELS, axis=1, method="hazen")
    fractions_below = (samples.returns < quantiles[..., None]).mean(-1)
    has_repeats = samples.returns.shape[1] > 1
    return {
        "levels": _QUANTILE_LEVELS,
        "share_below": [estimate_mean(fractions, episodes, _UNIT_INTERVAL) for fractions in fractions_below],
        "share_in_central_80": estimate_mean(fractions_below[-1] - fractions_below[0], episodes, _UNIT_INTERVAL),
        "predicted_std": _estimate_pooled_std(samples.atoms.var(-1).mean(-1), episodes),
        "measured_std": _estimate_pooled_std(samples.returns.var(1, ddof=1), episodes) if has_repeats else None,
    }


def measure_ensemble(samples: ReturnSamples, episodes: np.ndarray) -> dict[str, Any]:
    """Return the quantile crossing rate, the critics' error correlation, and the effective ensemble size."""
    _, critic_count, quantile_count = samples.atoms.shape
    crossing_rates = (np.diff(samples.atoms) < 0).sum((1, 2)) / (critic_count * max(quantile_count - 1, 1))
    result = {"critics": critic_count, "crossing": estimate_mean(crossing_rates, episodes, _UNIT_INTERVAL)}
    if critic_count == 1:
        return result | {"identical": False, "error_correlation": None, "effective_critics": None}
    errors, repeats = samples.atoms.mean(-1) - samples.returns.mean(1, keepdims=True), samples.returns.shape[1]
    # Monte Carlo noise is common to every critic's error, and would inflate the correlation.
    sampling_variance = samples.returns.var(1, ddof=1) / repeats if repeats > 1 else np.zeros(len(errors))
    is_identical = np.ptp(samples.atoms, axis=1).max() <= 1e-6 * np.abs(samples.atoms).max()

    def compute_correlation(indices: np.ndarray) -> float:
        centered = errors[indices] - errors[indices].mean(0)
        between_variance = centered.var(1, ddof=1).mean()
        total_variance = max(np.square(centered).mean() - sampling_variance[indices].mean(), between_variance)
        return 1.0 if is_identical or between_variance == 0 else 1 - between_variance / total_variance

    correlation = estimate_statistic(compute_correlation, episodes, _UNIT_INTERVAL)
    # The effective size decreases monotonically with the correlation, so the interval's ends map to each other.
    size, high, low = (
        critic_count / (1 + (critic_count - 1) * value) for value in (correlation["value"], *correlation["interval"])
    )
    return result | {
        "identical": is_identical,
        "error_correlation": correlation,
        "effective_critics": {"value": size, "interval": [low, high]},
    }


def _estimate_pooled_std(variances: np.ndarray, episodes: np.ndarray) -> dict[str, Any]:
    return estimate_statistic(lambda indices: np.sqrt(variances[indices].mean()), episodes, (0, np.inf))
