"""Finds the runs below a list of directories, and reads their settings and one metric."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tqc_torchrl.analysis.metrics_csv import Curve, read_column_names, read_curve
from tqc_torchrl.errors import InputError
from tqc_torchrl.persistence.experiment_settings import ExperimentSettings, read_experiment_settings
from tqc_torchrl.persistence.run_directory import RunDirectory

# Asynchronous workers and batches of envs overshoot an evaluation's nominal frame.
RELATIVE_FRAME_TOLERANCE = 0.01
_MAX_LISTED_PATHS = 3


@dataclass(frozen=True, eq=False)
class Run:
    """`argument_index` identifies the innermost of the searched directories that contains the run."""

    path: Path
    argument_index: int
    settings: ExperimentSettings
    curve: Curve

    @property
    def last_frame(self) -> float:
        return self.curve["frames"][-1]

    def covers_frame(self, frame: int) -> bool:
        tolerance = RELATIVE_FRAME_TOLERANCE * frame
        return self.curve["frames"][0] - tolerance <= frame <= self.last_frame + tolerance


def read_runs(directories: Sequence[str | Path], metric: str) -> tuple[list[Run], list[str]]:
    """Return each run that has measured `metric` once, and warnings about the runs that are omitted."""
    if not directories:
        raise InputError("Name at least one run directory.")
    runs, unmeasured, visited = [], dict[Path, Path](), set[str]()
    roots, empty_roots = [Path(directory).expanduser() for directory in directories], []
    # Inner directories come first, so that a run belongs to the most specific one.
    for index, root in sorted(enumerate(roots), key=lambda item: -os.path.realpath(item[1]).count(os.sep)):
        if not os.path.exists(root):
            raise InputError(f"{root} does not exist.")
        if root.is_dir() and not any(_find_run_directories(root, set())):
            empty_roots.append(root)
        for directory in _find_run_directories(root, visited):
            if "seeds" in (manifest := directory.read_manifest()):
                members = (member for member in directory.get_members() if not member.manifest_file.exists())
                unmeasured |= {member.path: member.metrics_file for member in members}
            elif curve := read_curve(directory.metrics_file, metric):
                runs.append(Run(directory.path, index, read_experiment_settings(directory, manifest), curve))
            else:
                unmeasured[directory.path] = directory.metrics_file
    if not runs and not unmeasured:
        raise InputError(f"There is no run in {format_paths(directories)}. A run has a config.toml and a run.json.")
    if not runs:
        columns = next((read_column_names(path) for path in unmeasured.values() if path.exists()), None)
        hint = f" The columns of metrics.csv are {', '.join(columns)}." if columns else ""
        raise InputError(f"No run in {format_paths(directories)} has a value of {metric!r}.{hint}")
    copies = _find_copies(runs)
    omitted = {
        "no run": empty_roots,
        f"no value of {metric}": list(unmeasured),
        "a copy of another run": [run.path for run in copies],
    }
    warnings = [f"Omitted ({reason}): {format_paths(paths)}." for reason, paths in omitted.items() if paths]
    return sorted(set(runs) - set(copies), key=lambda run: (run.settings.seed, run.path)), warnings


def format_paths(paths: Sequence[str | Path]) -> str:
    remaining_count = len(paths) - _MAX_LISTED_PATHS
    return "; ".join(map(str, paths[:_MAX_LISTED_PATHS])) + f" and {remaining_count:,} more" * (remaining_count > 0)


def _find_run_directories(root: Path, visited: set[str]) -> Iterator[RunDirectory]:
    """Yield runs and groups. `visited` holds real paths, so a symbolic link can neither repeat a run nor loop."""

    def raise_error(error: OSError) -> None:
        if not isinstance(error, NotADirectoryError):  # A shell pattern such as runs/* also matches files.
            raise InputError(f"Cannot search {error.filename}: {error.strerror}.") from error

    for path, subdirectories, files in os.walk(root, onerror=raise_error, followlinks=True):
        if (real_path := os.path.realpath(path)) in visited:
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        if "run.json" in files and "config.toml" in files:
            yield RunDirectory(path)


def _find_copies(runs: Sequence[Run]) -> list[Run]:
    """Return backups: runs whose curve, including its wall-clock times, is a prefix of another run's."""
    originals, copies = defaultdict[str, list[Run]](list), []
    for run in sorted(runs, key=lambda run: -run.last_frame):
        settings, row_count = run.settings, len(run.curve["frames"])
        candidates = originals[
            repr((settings.env, settings.task, settings.algorithm, settings.learning, settings.seed))
        ]
        if any(
            all(np.array_equal(values, other.curve[name][:row_count]) for name, values in run.curve.items())
            for other in candidates
        ):
            copies.append(run)
        else:
            candidates.append(run)
    return copies
