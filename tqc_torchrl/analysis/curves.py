"""Learning curves of saved runs, grouped into experiments by their configuration."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from tqc_torchrl.analysis.discovery import Run, format_paths, read_runs
from tqc_torchrl.analysis.labels import create_setting_labels, create_task_labels, group_runs, split_repeated_seeds
from tqc_torchrl.analysis.metrics_csv import DEFAULT_METRIC, Curve
from tqc_torchrl.errors import InputError

Axis = Literal["frames", "seconds"]

_MAX_POINT_COUNT = 500
_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Experiment:
    """Runs of one task that differ only in their seed, in the order of their seeds."""

    task: str
    label: str
    metric: str
    runs: list[Run]

    @property
    def curves(self) -> list[Curve]:
        return [run.curve for run in self.runs]

    @property
    def last_common_frame(self) -> int:
        return int(min(run.last_frame for run in self.runs))

    def interpolate_metric(self, axis: Axis) -> tuple[np.ndarray, np.ndarray]:
        """Return the points on `axis` that the runs share, and the ``[runs, points]`` values of the metric there.

        As in a report, a run is omitted if its first value comes after another run's last.
        """
        frame = self.last_common_frame
        curves = [run.curve for run in self.runs if run.covers_frame(frame)]
        end = min(curve[axis][-1] for curve in curves)
        start = min(end, max(curve[axis][0] for curve in curves))
        points = np.unique(np.concatenate([curve[axis] for curve in curves]).clip(start, end))
        if len(points) > _MAX_POINT_COUNT:
            points = np.linspace(start, end, _MAX_POINT_COUNT)
        return points, np.stack([np.interp(points, curve[axis], curve[self.metric]) for curve in curves])


def read_experiments(
    directories: str | Path | Sequence[str | Path], metric: str = DEFAULT_METRIC, labels: Sequence[str] = ()
) -> list[Experiment]:
    """Search `directories` for runs, and group them. `labels` has one entry per directory, or else per setting."""
    directories = [directories] if isinstance(directories, str | Path) else list(directories)
    labels = [labels] if isinstance(labels, str) else list(labels)
    if not all(label.strip() for label in labels):
        raise InputError(f"labels must not be empty, got {labels}.")
    runs, warnings = read_runs(directories, metric)
    is_per_directory = len(labels) == len(directories)
    tasks = create_task_labels(runs)
    settings = create_setting_labels(tasks, {run: labels[run.argument_index] for run in runs if is_per_directory})
    experiments = []
    for (task, label), group in group_runs(runs, lambda run: (tasks[run], settings[run])).items():
        parts = list(split_repeated_seeds(label, group))
        experiments += [Experiment(task, part_label, metric, part) for part_label, part in parts]
        if len(parts) > 1:
            warnings.append(f"{task}: {label} repeats a seed, so it is split: {format_paths([p for p, _ in parts])}.")

    def get_sort_key(experiment: Experiment) -> list[Any]:
        index = labels.index(labels[experiment.runs[0].argument_index]) if is_per_directory else 0
        return [_split_numbers(experiment.task), index, _split_numbers(experiment.label)]

    experiments.sort(key=get_sort_key)
    if labels and not is_per_directory:
        experiments = _rename_settings(experiments, labels, len(directories))
    for warning in warnings:
        _logger.warning("%s", warning)
    return experiments


def _rename_settings(experiments: list[Experiment], labels: list[str], directory_count: int) -> list[Experiment]:
    old_labels = list(dict.fromkeys(experiment.label for experiment in experiments))
    if len(labels) != len(old_labels) or len(set(labels)) < len(labels):
        raise InputError(
            f"labels needs one entry per directory ({directory_count}), or a different one for each setting "
            f"({len(old_labels)}: {'; '.join(old_labels)}); got {labels}."
        )
    return [replace(experiment, label=labels[old_labels.index(experiment.label)]) for experiment in experiments]


def _split_numbers(text: str) -> list[str | float]:
    """Return a sort key under which n_step=3 precedes n_step=10."""
    parts = re.split(r"((?:(?<==)-)?[0-9]+(?:\.[0-9]+)?(?:e[+-]?[0-9]+)?)", text)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)]
