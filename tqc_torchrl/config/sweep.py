"""A sweep maps setting names to the values to try. Its members are the combinations of those values."""

import itertools
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.suggestions import format_setting_hint
from tqc_torchrl.config.validation import convert_field_types
from tqc_torchrl.errors import InputError

MAX_RUN_COUNT = 10_000
_MAX_LABEL_LENGTH, _MAX_FILE_NAME_BYTES = 32, 255


def create_member_configs(
    config: TQCConfig, seeds: Sequence[int] | None, sweep: Mapping[str, Any] | None
) -> dict[str, TQCConfig]:
    """Map each member's directory name to its unresolved config. Refuses the sweep if any member is invalid."""
    configs = {}
    for name, overrides in expand_sweep(*split_seeds(config, seeds, sweep)).items():
        if len(os.fsencode(name)) > _MAX_FILE_NAME_BYTES:
            raise InputError(f"Too many settings are swept: the directory name {name} is too long.")
        configs[name] = replace(config, **overrides)
        try:
            configs[name].resolved()
        except InputError as error:
            raise InputError(f"{name}: {error}") from error
    return configs


def split_seeds(
    config: TQCConfig, seeds: Sequence[int] | None, sweep: Mapping[str, Any] | None
) -> tuple[list[int], dict[str, list[Any]]]:
    """Return the seeds, which come from `seeds`, `sweep` or `config`, and the rest of the normalized sweep."""
    if seeds is not None and sweep and "seed" in sweep:
        raise InputError("Give the seeds either as seeds or in the sweep, not both.")
    normalized = normalize_sweep({"seed": [config.seed] if seeds is None else seeds, **(sweep or {})})
    return normalized.pop("seed"), normalized


def normalize_sweep(sweep: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Return `sweep` with field names as keys and lists of distinct, typed values."""
    field_names = [field.name for field in fields(TQCConfig) if field.name != "out"]
    normalized: dict[str, list[Any]] = {}
    for key, values in sweep.items():
        if (name := str(key).replace("-", "_")) not in field_names:
            raise InputError(f"Cannot sweep {key!r}. {format_setting_hint(name, field_names)}")
        if name in normalized:
            raise InputError(f"The sweep gives {name} twice.")
        values = list(values) if isinstance(values, Iterable) and not isinstance(values, str | Mapping) else [values]
        normalized[name] = values
    if (run_count := math.prod(map(len, normalized.values()))) > MAX_RUN_COUNT:
        raise InputError(f"The sweep has {run_count:,} runs; the limit is {MAX_RUN_COUNT:,}.")
    for name, values in normalized.items():
        values[:] = [getattr(convert_field_types(TQCConfig(**{name: value})), name) for value in values]
        if not values or len(set(map(repr, values))) < len(values):
            raise InputError(f"{'seeds' if name == 'seed' else name} needs one or more different values, got {values}.")
    return normalized


def expand_sweep(seeds: Sequence[int], sweep: Mapping[str, Sequence[Any]]) -> dict[str, dict[str, Any]]:
    """Map each member's directory name to the settings that it overrides.

    >>> expand_sweep([0], {"n_step": [1, 3]})
    {'n_step=1,seed-0': {'n_step': 1, 'seed': 0}, 'n_step=3,seed-0': {'n_step': 3, 'seed': 0}}
    """
    axes = [
        [
            (f"{_sanitize_name(name)}={label}", name, value)
            for label, value in zip(_create_labels(values), values, strict=True)
        ]
        for name, values in sweep.items()
    ]
    axes.append([(f"seed-{int(seed)}", "seed", seed) for seed in seeds])
    return {
        ",".join(label for label, _, _ in combination): {name: value for _, name, value in combination}
        for combination in itertools.product(*axes)
    }


def _create_labels(values: Sequence[Any]) -> list[str]:
    """Return the values as parts of a file name, or their indices if those would be long or ambiguous."""
    labels = [
        _sanitize_name("x".join(map(str, value)) if isinstance(value, list | tuple) else value) for value in values
    ]
    if len({label.lower() for label in labels}) < len(labels) or max(map(len, labels)) > _MAX_LABEL_LENGTH:
        return [str(index) for index in range(len(values))]
    return labels


def _sanitize_name(value: Any) -> str:
    return re.sub(r"[^\w.+-]+", "_", str(value))
