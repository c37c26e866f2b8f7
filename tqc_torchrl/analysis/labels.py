"""Names each run's task and setting. Runs with equal names are independent repetitions of one experiment."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from tqc_torchrl.analysis.discovery import Run

Key = TypeVar("Key", bound=Hashable)


def group_runs(runs: Iterable[Run], get_key: Callable[[Run], Key]) -> dict[Key, list[Run]]:
    groups = defaultdict(list)
    for run in runs:
        groups[get_key(run)].append(run)
    return groups


def _find_differing_names(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the keys whose values are not all equal. A missing key counts as None."""
    names = dict.fromkeys(name for mapping in mappings for name in mapping)
    return [name for name in names if any(mapping.get(name) != mappings[0].get(name) for mapping in mappings)]


def find_varied_names(runs: Sequence[Run]) -> list[str]:
    """Return the learning settings that differ, except where the presets alone cause it, as with d for each task."""
    overridden = _find_differing_names([run.settings.overrides for run in runs])
    return [name for name in _find_differing_names([run.settings.learning for run in runs]) if name in overridden]


def create_task_labels(runs: Sequence[Run]) -> dict[Run, str]:
    """Name a task by its env, and by the env's arguments that differ between its runs."""
    labels: dict[Run, str] = {}
    for env, env_runs in group_runs(runs, lambda run: run.settings.env).items():
        names = sorted(_find_differing_names([run.settings.task for run in env_runs]))
        labels |= {run: ", ".join([env, *_format_settings(run.settings.task, names)]) for run in env_runs}
    return labels


def create_setting_labels(tasks: Mapping[Run, str], prefixes: Mapping[Run, str]) -> dict[Run, str]:
    """Name a setting by its prefix or preset, and by the values that differ between such runs of any one task."""
    labels: dict[Run, str] = {}
    for prefix, prefix_runs in group_runs(tasks, lambda run: prefixes.get(run, "")).items():
        by_algorithm = group_runs(prefix_runs, lambda run: run.settings.algorithm)
        for algorithm, runs in by_algorithm.items():
            parts = {run: [prefix] * bool(prefix) + [algorithm] * (not prefix or len(by_algorithm) > 1) for run in runs}
            varied_names = map(find_varied_names, group_runs(runs, tasks.get).values())
            for name in dict.fromkeys(itertools.chain.from_iterable(varied_names)):
                # A preset's value may depend on the task. Compare relative to it if that matches up more runs.
                actual = [_format_settings(run.settings.learning, [name]) for run in runs]
                relative = [_format_settings(run.settings.overrides, [name]) for run in runs]
                for run, part in zip(runs, min(actual, relative, key=lambda texts: len(set(texts))), strict=True):
                    parts[run] += part
            labels |= {run: ", ".join(parts[run]) for run in runs}
    return labels


def split_repeated_seeds(label: str, runs: list[Run]) -> Iterator[tuple[str, list[Run]]]:
    """Partition `runs` so that no part has a seed twice: a repeated seed is not an independent sample."""
    by_seed = group_runs(runs, lambda run: run.settings.seed).values()
    if (repeats := next((seed_runs for seed_runs in by_seed if len(seed_runs) > 1), None)) is None:
        yield label, runs
        return
    names = _find_differing_names([run.settings.secondary for run in repeats])
    ancestor = Path(os.path.commonpath([os.path.abspath(run.path) for run in repeats]))
    longest = max(repeats, key=lambda run: run.last_frame)

    def get_subdirectory(run: Run) -> tuple[str, ...]:
        parent = Path(os.path.abspath(run.path)).parent
        return parent.relative_to(ancestor).parts[:1] if parent.is_relative_to(ancestor) else ()

    def get_own_path(run: Run) -> tuple[str, ...]:
        stays_in_group = run not in repeats or (run is longest and len(by_seed) > 1)
        return () if stays_in_group else (str(run.path),)

    criteria = (lambda run: _format_settings(run.settings.secondary, names), get_subdirectory, get_own_path)
    get_suffix = next(criterion for criterion in criteria if len(set(map(criterion, repeats))) > 1)
    for suffix, part in group_runs(runs, get_suffix).items():
        yield from split_repeated_seeds(", ".join([label, *suffix]), part)


def _format_settings(values: Mapping[str, Any], names: Iterable[str]) -> tuple[str, ...]:
    return tuple(f"{name}={_format_value(values[name])}" for name in names if values.get(name) is not None)


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_format_value, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(_format_settings(value, sorted(value)))}}}"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)
