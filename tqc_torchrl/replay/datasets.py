"""Reads recorded data (``.npz`` files, dicts of arrays, episode lists, Minari datasets) as flat transitions."""

import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NestedKey, TensorDict, TensorDictBase

from tqc_torchrl.envs.actions import ActionLayout
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra
from tqc_torchrl.replay.transitions import get_next_key
from tqc_torchrl.rollouts import DONE, REWARD, TERMINATED, TRUNCATED
from tqc_torchrl.specs import Field, FieldPath

Arrays: TypeAlias = dict[NestedKey, np.ndarray]

_MINARI_PREFIX = "minari:"
_FLAG_ALIASES = {"terminals": "terminations", "timeouts": "truncations"}  # D4RL's names, and Minari's.
_READ_ERRORS = (OSError, ValueError, TypeError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def read_dataset(
    source: Any, fields: Sequence[Field], action_layout: ActionLayout | None, frame_stack: int
) -> tuple[TensorDictBase, dict[NestedKey, str]]:
    """Return unvalidated transitions with TorchRL's keys, and the name that each column has in `source`."""
    if isinstance(source, TensorDictBase):
        return source, {}
    reader = _ArrayReader(fields, action_layout or {"shape": []}, frame_stack)
    if isinstance(source, str) and source.startswith(_MINARI_PREFIX):
        source = _load_minari_dataset(source.removeprefix(_MINARI_PREFIX))
    if isinstance(source, str | Path):
        path = Path(source).expanduser()
        is_directory = path.is_dir()
        try:
            if is_directory:
                return TensorDict.load_memmap(path, allow_pickle=False), {}
            with np.load(path, allow_pickle=False) as archive:  # Lazy, so unused arrays may have any dtype.
                return reader.read_mapping(archive, str(path)), reader.names
        except InputError:
            raise
        except _READ_ERRORS as error:
            expected = "a saved TensorDict" if is_directory else "an .npz file of numeric arrays"
            raise InputError(f"Cannot read {path} as {expected}: {error}") from error
    if isinstance(source, Mapping):
        return reader.read_mapping(source, "the demonstrations dict"), reader.names
    if hasattr(source, "iterate_episodes"):
        return reader.read_episodes(list(_iterate_minari_episodes(source))), reader.names
    if isinstance(source, Sequence) and all(isinstance(episode, Mapping) for episode in source):
        return reader.read_episodes(source), reader.names
    raise InputError(
        "demonstrations must be a path, a TensorDict, a dict of arrays, a list of such dicts or a MinariDataset; "
        f"got a {type(source).__name__}."
    )


class _ArrayReader:
    """Finds the env's columns among named arrays, and pairs each observation with its successor."""

    def __init__(self, fields: Sequence[Field], action_layout: ActionLayout, frame_stack: int) -> None:
        self._fields, self._frame_stack = fields, frame_stack
        self._next_keys = [get_next_key(field.key) for field in fields]
        self._action_paths = {("action", str(i)): p for i, p in enumerate(_iterate_action_paths(action_layout))}
        self._paths: dict[NestedKey, FieldPath] = {"action": ("actions",), REWARD: ("rewards",)}
        self._paths |= {TERMINATED: ("terminals",), TRUNCATED: ("timeouts",)}
        for field, next_key in zip(fields, self._next_keys, strict=True):
            self._paths |= {field.key: ("observations", *field.path), next_key: ("next_observations", *field.path)}
        self.names = {key: _join_path(path) for key, path in (self._paths | self._action_paths).items()}

    def read_mapping(self, mapping: Mapping[str, Any], label: str) -> TensorDictBase:
        """`mapping` holds either concatenated episodes, or one entry per episode in each array."""
        values = self._select_values(mapping, label)
        rewards = values[REWARD]
        if getattr(rewards, "ndim", None) == 1 or not (
            _get_length(rewards) and any(_get_length(entry) > 1 for entry in rewards)
        ):
            return _create_transitions([self._pair_observations(self._convert_values(values, label), label)])
        self._validate_lengths(values, label, "entry per episode")
        return self._join_episodes([{key: value[i] for key, value in values.items()} for i in range(len(rewards))])

    def read_episodes(self, episodes: Sequence[Mapping[str, Any]]) -> TensorDictBase:
        return self._join_episodes([self._select_values(episode, f"episode {i}") for i, episode in enumerate(episodes)])

    def _join_episodes(self, episodes: Sequence[dict[NestedKey, Any]]) -> TensorDictBase:
        parts = []
        for index, values in enumerate(episodes):
            arrays = self._convert_values(values, label := f"episode {index}")
            for key in (TERMINATED, TRUNCATED):
                if len(steps := np.nonzero(arrays[key][:-1] == 1)[0]):
                    raise InputError(f"{self.names[key]!r} is set at step {steps[0]} of {label}, before its last step.")
            if len(arrays[REWARD]):
                parts.append(self._pair_observations(arrays, label))
        return _create_transitions(parts)

    def _select_values(self, mapping: Mapping[str, Any], label: str) -> dict[NestedKey, Any]:
        values = {key: _find_value(mapping, path) for key, path in self._paths.items()}
        if values["action"] is None or isinstance(values["action"], Mapping | tuple):
            leaves = {key: _find_value(mapping, path) for key, path in self._action_paths.items()}
            if all(path[1:] for path in self._action_paths.values()):
                del values["action"]
                values |= leaves
        optional_keys = [TRUNCATED, *(self._next_keys if all(values[key] is None for key in self._next_keys) else ())]
        if missing := [self.names[key] for key, value in values.items() if value is None and key not in optional_keys]:
            raise InputError(f"{label} lacks the arrays {missing}; it has {sorted(map(str, mapping))}.")
        return {key: value for key, value in values.items() if value is not None}

    def _convert_values(self, values: dict[NestedKey, Any], label: str) -> Arrays:
        """Return numeric arrays in native byte order, with nested actions flattened and `TRUNCATED` filled in."""
        arrays = {}
        for key, value in values.items():
            try:
                array = np.atleast_1d(value.detach().cpu() if isinstance(value, torch.Tensor) else value)
            except _READ_ERRORS as error:
                raise InputError(f"Cannot read {self.names[key]!r} of {label} as an array: {error}") from error
            if array.dtype.kind not in "biufc":
                raise InputError(f"Cannot read {self.names[key]!r} of {label} as numbers: its dtype is {array.dtype}.")
            arrays[key] = np.asarray(array, array.dtype.type)
        observation_keys = () if self._next_keys[0] in arrays else [field.key for field in self._fields]
        step_arrays = {key: array for key, array in arrays.items() if key not in observation_keys}
        self._validate_lengths(step_arrays, label, "row per transition")
        step_count = len(arrays[REWARD])
        if "action" not in arrays:
            leaves = [arrays.pop(key) for key in self._action_paths]
            arrays["action"] = np.hstack([leaf.reshape(step_count, leaf[:1].size) for leaf in leaves])
        return {TRUNCATED: np.zeros_like(arrays[TERMINATED])} | arrays

    def _pair_observations(self, arrays: Arrays, label: str) -> Arrays:
        """Derive absent next observations, stack single frames, and mark the last row as the end of an episode."""
        rows = np.arange(len(arrays[REWARD]))
        is_last = np.isin(rows, [*np.nonzero(arrays[TERMINATED])[0], *np.nonzero(arrays[TRUNCATED])[0], len(rows) - 1])
        for field, next_key in zip(self._fields, self._next_keys, strict=True):
            observations, episode_count = arrays[field.key], int(is_last.sum())
            if next_key not in arrays:
                if len(observations) != len(rows) + episode_count:
                    raise InputError(
                        f"Without next_observations, each episode needs one more observation than actions, but {label} "
                        f"has {len(observations):,} {self.names[field.key]!r} for {len(rows):,} actions in "
                        f"{episode_count:,} episodes. Episodes end at 'terminals' and 'timeouts'."
                    )
                indices = rows + is_last.cumsum() - is_last
                arrays[field.key], arrays[next_key] = observations[indices], observations[indices + 1]
        if self._frame_stack > 1:
            self._stack_frames(arrays, is_last)
        return arrays | {DONE: is_last}

    def _stack_frames(self, arrays: Arrays, is_last: np.ndarray) -> None:
        """As in the env, an episode's first frame pads the stack. Observations that are stacked already are kept."""
        rows, keys = np.arange(len(is_last)), []
        for field, next_key in zip(self._fields, self._next_keys, strict=True):
            if arrays[field.key].shape[1:] == arrays[next_key].shape[1:] == field.shape[1:]:
                keys.append((field.key, next_key))
                is_last = is_last | np.isin(rows, np.nonzero(arrays[field.key][1:] != arrays[next_key][:-1])[0])
        first_rows = np.maximum.accumulate(rows * np.roll(is_last, 1))
        windows = np.maximum(rows[:, None] + np.arange(1 - self._frame_stack, 1), first_rows[:, None])
        for key, next_key in keys:
            arrays[key] = arrays[key][windows]
            arrays[next_key] = np.concatenate([arrays[key][:, 1:], arrays[next_key][:, None]], 1)

    def _validate_lengths(self, values: dict[NestedKey, Any], label: str, unit: str) -> None:
        lengths = {self.names[key]: _get_length(value) for key, value in values.items()}
        if len(set(lengths.values())) > 1:
            raise InputError(f"Each array in {label} must have one {unit}, but their lengths are {lengths}.")


def _create_transitions(parts: Sequence[Arrays]) -> TensorDictBase:
    if not parts:
        return TensorDict(batch_size=[0])
    for index, part in enumerate(parts):
        if any(array.shape[1:] != parts[0][key].shape[1:] for key, array in part.items()):
            raise InputError(f"The arrays of episode {index} have other shapes per step than those of episode 0.")
    columns = {key: torch.from_numpy(np.concatenate([part[key] for part in parts])) for key in parts[0]}
    return TensorDict(columns, batch_size=[len(columns[REWARD])])


def _find_value(mapping: Mapping[str, Any], path: FieldPath) -> Any:
    """Look up `path` as one slash-separated name, or in nested dicts and tuples. Returns None if it is absent."""
    root = path[0] if path[0] in mapping else _FLAG_ALIASES.get(str(path[0]), path[0])
    if (name := _join_path((root, *path[1:]))) in mapping:
        return mapping[name]
    value: Any = mapping
    for key in (root, *path[1:]):
        is_index = isinstance(value, tuple) and key in range(len(value))
        if not (is_index or (isinstance(value, Mapping) and key in value)):
            return None
        value = value[key]
    return value


def _iterate_action_paths(layout: ActionLayout, path: FieldPath = ("actions",)) -> Iterator[FieldPath]:
    if "shape" in layout:
        yield path
        return
    sublayouts = list(layout["dict"].values()) if "dict" in layout else layout["tuple"]
    keys: Any = layout.get("keys", layout.get("dict", range(len(sublayouts))))
    for key, sublayout in zip(keys, sublayouts, strict=True):
        yield from _iterate_action_paths(sublayout, (*path, key))


def _join_path(path: FieldPath) -> str:
    return "/".join(map(str, path))


def _get_length(value: Any) -> int:
    """Return 0 for a scalar."""
    return len(value) if isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0 else 0


def _load_minari_dataset(dataset_id: str) -> Any:
    require_extra("minari", "minari")
    import minari

    try:
        return minari.load_dataset(dataset_id, download=False)
    except FileNotFoundError as error:
        raise InputError(
            f"There is no local Minari dataset {dataset_id!r}. `minari list local` names those in "
            f"MINARI_DATASETS_PATH, and `minari download {dataset_id}` fetches a published one."
        ) from error
    except (*_READ_ERRORS, AssertionError, ImportError) as error:
        raise InputError(f"Cannot read the Minari dataset {dataset_id!r}: {error}") from error


def _iterate_minari_episodes(dataset: Any) -> Iterator[dict[str, Any]]:
    try:
        yield from map(vars, dataset.iterate_episodes())
    except (*_READ_ERRORS, AssertionError) as error:
        raise InputError(f"Cannot read the episodes of the Minari dataset: {error}") from error
