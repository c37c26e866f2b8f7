"""Accumulates episode returns and update metrics into the rows of ``metrics.csv``."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tqc_torchrl.learner.diagnostics import DIAGNOSTIC_NAMES
from tqc_torchrl.learner.stepper import METRIC_NAMES
from tqc_torchrl.training.episodes import EpisodeStatistics

COLUMNS = (
    *("frames", "updates", "seconds", "eval_return", "eval_success", "train_return"),
    *(*METRIC_NAMES, "drop_per_critic", "discarded_transitions"),
    *(*DIAGNOSTIC_NAMES, "learning_rate", "episode_length", "frames_per_second"),
)
_SECONDS_RESOLUTION = 1e-3
_logger = logging.getLogger(__name__)


class MetricsRecorder:
    """`rows` omit the columns that were not measured."""

    def __init__(self, episodes: EpisodeStatistics, extra_columns: Sequence[str] = ()) -> None:
        self.columns = (*COLUMNS, *extra_columns, *episodes.info_columns)
        self.rows: list[dict[str, float]] = []
        self.episodes = episodes
        self._metric_sums, self._update_count = np.zeros(len(METRIC_NAMES)), 0
        self._samples: dict[str, list[float]] = {}
        self._seconds, self._timer_start = 0.0, time.monotonic()

    def record_updates(self, update_counts: Sequence[int], mean_metrics: np.ndarray) -> None:
        """Add one row of `mean_metrics`, ordered as `METRIC_NAMES`, per entry of `update_counts`."""
        self._metric_sums += np.array(update_counts) @ mean_metrics
        self._update_count += sum(update_counts)

    def record_samples(self, values: Mapping[str, float]) -> None:
        """The next row holds the mean of each column's samples. NaN denotes a missing value."""
        for name, value in values.items():
            if not math.isnan(value):
                self._samples.setdefault(name, []).append(value)

    def add_row(self, values: dict[str, float]) -> dict[str, float]:
        """Append `values` with the means since the previous row, and return the new row."""
        row = values | {"seconds": round(self._get_seconds(), 3)}
        if self._update_count:
            row |= zip(METRIC_NAMES, (self._metric_sums / self._update_count).tolist(), strict=True)
        row |= {name: sum(samples) / len(samples) for name, samples in self._samples.items()}
        row |= self.episodes.pop_means()
        previous = self.rows[-1] if self.rows else {"frames": 0, "seconds": 0}
        if row["frames"] > previous["frames"]:
            seconds = max(row["seconds"] - previous["seconds"], _SECONDS_RESOLUTION)
            row["frames_per_second"] = round((row["frames"] - previous["frames"]) / seconds, 3)
        self._metric_sums, self._update_count, self._samples = np.zeros(len(METRIC_NAMES)), 0, {}
        self.rows.append(row)
        if "train_return" in row and not any("train_return" in earlier for earlier in self.rows[:-1]):
            self._warn_about_missing_info()
        return row

    def get_latest_values(self) -> dict[str, float]:
        """Return the most recent value of every column, or NaN if it has never been measured."""
        return {
            name: next((row[name] for row in reversed(self.rows) if name in row), math.nan) for name in self.columns
        }

    def start_timer(self) -> None:
        self._timer_start = time.monotonic()

    @contextmanager
    def pause_timer(self) -> Iterator[None]:
        """Exclude the block from the ``seconds`` column."""
        self._seconds = self._get_seconds()
        try:
            yield
        finally:
            self.start_timer()

    def state_dict(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "seconds": self._get_seconds(),
            "episodes": self.episodes.state_dict(),
            "metric_sums": self._metric_sums.tolist(),
            "update_count": self._update_count,
            "samples": self._samples,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.rows, self._seconds = state_dict["rows"], state_dict["seconds"]
        # Earlier rows keep their columns, even if log_info_keys has changed since.
        self.columns = tuple(dict.fromkeys([*self.columns, *(name for row in self.rows for name in row)]))
        self.episodes.load_state_dict(state_dict["episodes"])
        self._metric_sums, self._update_count = np.array(state_dict["metric_sums"]), state_dict["update_count"]
        self._samples = state_dict.get("samples", {})
        self.start_timer()

    def _warn_about_missing_info(self) -> None:
        for key in self.episodes.info_keys:
            if not any(f"info/{key}" in row for row in self.rows):
                _logger.warning("log_info_keys has %r, but no info so far has had a number under that key.", key)

    def _get_seconds(self) -> float:
        return self._seconds + time.monotonic() - self._timer_start
