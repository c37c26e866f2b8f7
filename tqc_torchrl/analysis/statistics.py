"""95% confidence intervals."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

UNBOUNDED = (-np.inf, np.inf)
MIN_BOOTSTRAP_SAMPLES = 5

_TAIL_PROBABILITY = 0.025
_RESAMPLE_COUNT, _RESAMPLE_BATCH_SIZE = 10_000, 2_000


class Estimate(NamedTuple):
    """A value and the bounds of its 95% interval, which are infinite if there is a single sample."""

    value: float
    low: float
    high: float


def compute_mean_interval(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the interval of the mean over the first axis: Hesterberg's expanded percentile bootstrap.

    A bootstrap interval lies within the range of the samples, which is too narrow for fewer than five. Those get
    Student's t interval, and a single sample gets an infinite one.
    """
    count, mean = len(samples), samples.mean(0)
    if count == 1:
        return mean - np.inf, mean + np.inf
    critical_value = stats.t.isf(_TAIL_PROBABILITY, count - 1)
    if count < MIN_BOOTSTRAP_SAMPLES:
        margin = critical_value * samples.std(0, ddof=1) / np.sqrt(count)
        return mean - margin, mean + margin
    # A resample's mean is a weighted sum, so one matrix product covers every point of a curve.
    multiplicities = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), _RESAMPLE_COUNT)
    tail = stats.norm.sf(critical_value * np.sqrt(count / (count - 1)))
    low, high = np.quantile(multiplicities @ samples / count, (tail, 1 - tail), axis=0)
    return low, high


def estimate_mean_and_iqm(strata: Sequence[np.ndarray]) -> tuple[Estimate, Estimate]:
    """Return the mean and the interquartile mean of equally weighted `strata`, each of which is resampled separately.

    The intervals generalize `compute_mean_interval`, with Welch-Satterthwaite degrees of freedom.
    """
    strata = [np.sort(samples) for samples in strata]  # The result must not depend on the order of the samples.
    estimates, counts = _compute_mean_and_iqm(*strata), np.array([len(samples) for samples in strata])
    if counts.min() == 1:
        low, high = estimates - np.inf, estimates + np.inf
    elif not any(map(np.ptp, strata)):
        low = high = estimates
    else:
        variances = np.array([samples.var(ddof=1) for samples in strata]) / counts
        shares = variances / variances.sum()
        critical_value = stats.t.isf(_TAIL_PROBABILITY, 1 / (shares**2 / (counts - 1)).sum())
        tail = stats.norm.sf(critical_value / np.sqrt((shares * (counts - 1) / counts).sum()))
        result = stats.bootstrap(
            strata,
            _compute_mean_and_iqm,
            n_resamples=_RESAMPLE_COUNT,
            batch=_RESAMPLE_BATCH_SIZE,
            confidence_level=1 - 2 * tail,
            method="percentile",
            rng=np.random.default_rng(0),
        )
        low, high = result.confidence_interval
        if counts.min() < MIN_BOOTSTRAP_SAMPLES:
            # The mean's standard error is known exactly, so the bootstrap supplies only the IQM's ratio to it.
            standard_errors = np.sqrt(variances.sum()) / len(strata) * result.standard_error / result.standard_error[0]
            low, high = estimates - critical_value * standard_errors, estimates + critical_value * standard_errors
    mean, iqm = (Estimate(*values) for values in np.transpose([estimates, low, high]).tolist())
    return mean, iqm


def _compute_mean_and_iqm(*strata: np.ndarray, axis: int = -1) -> np.ndarray:
    """Return both along a new first axis. For strata of equal size, the IQM is ``stats.trim_mean(pooled, 0.25)``."""
    pooled = np.moveaxis(np.concatenate(strata, axis), axis, -1)
    counts = np.array([samples.shape[axis] for samples in strata])
    weights, order = np.repeat(1 / (counts * len(counts)), counts), pooled.argsort()
    trimmed_weight = (len(weights) // 4) / len(weights)
    kept_weights = np.diff(weights[order].cumsum(-1).clip(trimmed_weight, 1 - trimmed_weight), prepend=trimmed_weight)
    iqm = (np.take_along_axis(pooled, order, -1) * kept_weights).sum(-1) / (1 - 2 * trimmed_weight)
    return np.stack([pooled @ weights, iqm])


def estimate_statistic(
    statistic: Callable[[np.ndarray], float], groups: np.ndarray, bounds: tuple[float, float] = UNBOUNDED
) -> dict[str, Any]:
    """Return the ``value`` and ``interval`` of a function of sample indices. Samples of one group may be correlated.

    The interval is Student's t, with the standard error from a leave-one-group-out jackknife, clipped to the
    statistic's valid range `bounds`. If there is no standard error, as with a single group, it is that entire range.
    """
    indices, group_ids = np.arange(len(groups)), np.unique(groups)
    value, count = float(np.clip(statistic(indices), *bounds)), len(group_ids)
    with np.errstate(divide="ignore", invalid="ignore"):
        replicates = [statistic(indices[groups != group_id]) for group_id in group_ids] if count > 1 else [np.nan]
    if not np.isfinite(replicates).all():
        offsets = np.array(UNBOUNDED)
    elif np.isfinite(bounds).all() and np.ptp(replicates) < 1e-12:
        # All groups agree, which limits the probability of a different group (Clopper-Pearson) but not its value.
        offsets = (1 - _TAIL_PROBABILITY ** (1 / count)) * (np.array(bounds) - value)
    else:
        standard_error = np.std(replicates) * np.sqrt(count - 1)
        offsets = np.array([-1, 1]) * stats.t.isf(_TAIL_PROBABILITY, count - 1) * standard_error
    return {"value": value, "interval": np.clip(value + offsets, *bounds).tolist()}


def estimate_mean(values: np.ndarray, groups: np.ndarray, bounds: tuple[float, float] = UNBOUNDED) -> dict[str, Any]:
    return estimate_statistic(lambda indices: values[indices].mean(), groups, bounds)
