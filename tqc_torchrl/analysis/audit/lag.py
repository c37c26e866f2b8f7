"""Distinguishes a critic that still lags its policy's value from one that has converged to a biased value."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from tqc_torchrl.analysis.metrics_csv import read_curve
from tqc_torchrl.errors import InputError
from tqc_torchrl.training.saved_run import SavedRun

_MAX_INITIAL_WEIGHT = 0.05
_MIN_EXPLAINED_FRACTION = 0.5  # Of the bias, for the policy's improvement to count as its cause.
_MIN_WINDOW_FRACTION, _WINDOW_TIME_CONSTANTS = 0.25, 2
_MIN_TREND_POINTS, _TREND_SIGNIFICANCE = 3, 0.05


class TrainingHistory(NamedTuple):
    """`returns` are the logged training returns, and `return_updates` the update count at each."""

    update_count: int
    target_rate: float
    has_pretrained_critics: bool
    return_updates: np.ndarray
    returns: np.ndarray


def read_training_history(run: SavedRun) -> TrainingHistory | None:
    """Return the history up to the checkpoint that `run` has loaded, or None without a readable log of updates."""
    try:
        updates, returns = (read_curve(run.directory.metrics_file, name) for name in ("updates", "train_return"))
    except InputError:  # The audit itself needs only the checkpoint.
        return None
    if updates is None:
        return None
    if not (update_count := int(np.interp(run.checkpoint_frames, updates["frames"], updates["updates"]))):
        return None
    frames, values = (returns["frames"], returns["train_return"]) if returns else np.empty((2, 0))
    is_included = frames <= run.checkpoint_frames
    return_updates = np.interp(frames[is_included], updates["frames"], updates["updates"])
    return TrainingHistory(
        update_count, run.target_rate, run.has_pretrained_critics, return_updates, values[is_included]
    )


def measure_lag(history: TrainingHistory, report: dict[str, Any], n_step: int) -> dict[str, Any]:
    """Return the transient that can explain the measured bias as ``cause``, or None, with the evidence.

    The target critics apply one Bellman backup per ``1 / target_rate`` updates, and each backup removes
    ``n_step / effective_horizon`` of their error.
    """
    backup_count = max(1, report["effective_horizon"] / n_step)
    time_constant = backup_count / history.target_rate
    initial_weight = 0 if history.has_pretrained_critics else math.exp(-history.update_count / time_constant)
    window = max(_MIN_WINDOW_FRACTION * history.update_count, _WINDOW_TIME_CONSTANTS * time_constant)
    return_gain = _estimate_return_gain(history, window)
    value_scale = max(report["mean_absolute_return"], np.abs(report["estimates"]).mean())
    bias, cause = report["bias"], None
    # Neither initial values of 0 nor an improving policy can make a critic overestimate a positive return.
    if initial_weight > _MAX_INITIAL_WEIGHT and (bias < 0 or np.mean(report["returns"]) < 0):
        cause = "initialization"
    elif bias < 0 and (return_gain or 0) * value_scale >= _MIN_EXPLAINED_FRACTION * -bias:
        cause = "improvement"
    return {
        "cause": cause,
        "updates": history.update_count,
        "time_constant": time_constant,
        "initial_weight": initial_weight,
        "window": min(window, history.update_count),
        "return_gain": return_gain,
        # Every backup after the first step adds the truncation's shift again.
        "truncation_effect": (report["truncated_bias"] - bias) * (backup_count - 1),
    }


def _estimate_return_gain(history: TrainingHistory, window: float) -> float | None:
    """Return the trend's rise over the last `window` updates, relative to the largest absolute return there.

    It is 0 if the rise is not significant, and None if there are too few returns.
    """
    in_window = history.return_updates >= history.update_count - window
    updates, returns = history.return_updates[in_window], history.returns[in_window]
    if len(set(updates)) < _MIN_TREND_POINTS:
        return None
    trend = stats.linregress(updates, returns, alternative="greater")
    is_significant = trend.pvalue < _TREND_SIGNIFICANCE
    return trend.slope * np.ptp(updates) / np.abs(returns).max() if is_significant else 0.0
