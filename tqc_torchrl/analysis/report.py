"""`report_runs`: the final results of saved runs, per task and across tasks."""

import logging
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tqc_torchrl.analysis.curves import Experiment, read_experiments
from tqc_torchrl.analysis.discovery import RELATIVE_FRAME_TOLERANCE, Run, format_paths
from tqc_torchrl.analysis.labels import find_varied_names
from tqc_torchrl.analysis.metrics_csv import DEFAULT_METRIC
from tqc_torchrl.analysis.statistics import estimate_mean_and_iqm
from tqc_torchrl.analysis.tables import ALL_TASKS, Report, ReportRow, ScoreRange
from tqc_torchrl.errors import InputError

_KNOWN_SCORE_RANGES = {"eval_success": (0.0, 1.0)}
_logger = logging.getLogger(__name__)


def report_runs(
    directories: str | Path | Sequence[str | Path],
    *,
    metric: str = DEFAULT_METRIC,
    frames: int | None = None,
    labels: Sequence[str] = (),
    score_ranges: Mapping[str, ScoreRange] | None = None,
) -> Report:
    """Find the runs below `directories`, group them by their settings, and summarize a column of ``metrics.csv``.

    Each row is measured at `frames`; by default, at the last frame that all of its runs reached. `labels` has one
    entry per directory, or else per setting. `score_ranges` maps a task to the values that are normalized to 0 and 1
    in the rows across tasks. Omitted runs are logged as warnings.

    >>> print(report_runs("runs").format_table("latex"))  # doctest: +SKIP
    """
    if frames is not None and not frames >= 1:
        raise InputError(f"frames must be at least 1, got {frames}.")
    return summarize_experiments(read_experiments(directories, metric, labels), frames, score_ranges or {})


def summarize_experiments(
    experiments: Sequence[Experiment], frames: int | None, score_ranges: Mapping[str, ScoreRange]
) -> Report:
    _validate_score_ranges(score_ranges, list(dict.fromkeys(experiment.task for experiment in experiments)))
    metric, measured = experiments[0].metric, []
    if frames and not any(run.covers_frame(frames) for experiment in experiments for run in experiment.runs):
        all_frames = np.concatenate([curve["frames"] for experiment in experiments for curve in experiment.curves])
        raise InputError(
            f"No run has a value of {metric} at frames={frames:,}: "
            f"the values span frames {all_frames.min():,.0f} to {all_frames.max():,.0f}."
        )
    for experiment in experiments:
        frame = frames or experiment.last_common_frame
        runs = [run for run in experiment.runs if run.covers_frame(frame)]
        if omitted := [run.path for run in experiment.runs if run not in runs]:
            _logger.warning("Omitted (no value of %s at frame %s): %s.", metric, f"{frame:,}", format_paths(omitted))
        elif frames is None:
            _warn_if_truncated(experiment, frame)
        if runs:
            measured.append((_measure_runs(experiment, runs, frame), runs))
    rows = [row for row, _ in measured]
    tasks = list(dict.fromkeys(row.task for row in rows))
    for task in tasks:
        task_frames = [row.frames or 0 for row in rows if row.task == task]
        if not math.isclose(min(task_frames), max(task_frames), rel_tol=RELATIVE_FRAME_TOLERANCE):
            _logger.warning(
                "%s: the rows end at different frames. `tqc report --frames %d` aligns them.", task, min(task_frames)
            )
    if len(tasks) == 1:
        return Report(metric, rows, {})
    ranges = {
        task: score_ranges.get(task) or _KNOWN_SCORE_RANGES.get(metric) or _find_score_range(measured, task, metric)
        for task in tasks
    }
    aggregate_rows = _aggregate_tasks(measured, ranges)
    return Report(metric, rows + aggregate_rows, ranges if aggregate_rows else {})


def _validate_score_ranges(score_ranges: Mapping[str, ScoreRange], tasks: list[str]) -> None:
    for task, bounds in score_ranges.items():
        if task not in tasks:
            raise InputError(f"score_ranges names {task!r}, but the tasks are {'; '.join(tasks)}.")
        if len(bounds) != 2 or not np.isfinite(bounds).all() or bounds[0] == bounds[1]:
            raise InputError(f"score_ranges needs two different finite numbers for {task}, got {bounds}.")
    if score_ranges and (missing := [task for task in tasks if task not in score_ranges]):
        raise InputError(f"score_ranges needs an entry for every task, but has none for {'; '.join(missing)}.")


def _warn_if_truncated(experiment: Experiment, frame: int) -> None:
    last_frame = int(max(run.last_frame for run in experiment.runs))
    if shorter := [run.path for run in experiment.runs if not run.covers_frame(last_frame)]:
        _logger.warning(
            "%s: %s is measured at frame %s, because some runs end early: %s. `tqc report --frames %d` omits them.",
            *(experiment.task, experiment.label, f"{frame:,}", format_paths(shorter), last_frame),
        )


def _measure_runs(experiment: Experiment, runs: list[Run], frame: int) -> ReportRow:
    values, seconds = (
        np.array([np.interp(frame, run.curve["frames"], run.curve[name]) for run in runs])
        for name in (experiment.metric, "seconds")
    )
    mean, iqm = estimate_mean_and_iqm([values])
    return ReportRow(experiment.task, experiment.label, frame, float(seconds.mean()), mean, iqm, values.tolist())


def _find_score_range(measured: list[tuple[ReportRow, list[Run]]], task: str, metric: str) -> ScoreRange:
    """Return the extremes of the task's curves, up to the frame at which each is reported."""
    values: list[np.ndarray] = []
    for row, runs in measured:
        if row.task == task:
            values += [np.array(row.values), *(run.curve[metric][run.curve["frames"] <= row.frames] for run in runs)]
    all_values = np.concatenate(values)
    return float(all_values.min()), float(all_values.max())


def _aggregate_tasks(measured: list[tuple[ReportRow, list[Run]]], ranges: dict[str, ScoreRange]) -> list[ReportRow]:
    by_setting, aggregate_rows = defaultdict(list), []
    for row, runs in measured:
        by_setting[row.setting].append((row, runs[0]))
    for setting, entries in by_setting.items():
        rows, first_runs = zip(*entries, strict=True)
        if missing := [task for task in ranges if all(row.task != task for row in rows)]:
            _logger.warning("%s has no row across tasks, because it has no run of %s.", setting, format_paths(missing))
            continue
        if names := find_varied_names(first_runs):
            _logger.warning("%s is aggregated across tasks that differ in %s.", setting, ", ".join(names))
        scores = [_normalize_values(row.values, *ranges[row.task]) for row in rows]
        mean, iqm = estimate_mean_and_iqm(scores)
        aggregate_rows.append(ReportRow(ALL_TASKS, setting, None, None, mean, iqm, np.concatenate(scores).tolist()))
    return aggregate_rows


def _normalize_values(values: list[float], low: float, high: float) -> np.ndarray:
    return (np.array(values) - low) / ((high - low) or 1)
