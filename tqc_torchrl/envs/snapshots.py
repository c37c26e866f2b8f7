"""Copies the state of one Gymnasium env into another, wrappers included.

`copy.deepcopy` would rebuild a MuJoCo env from its arguments, and `set_state` omits the solver's state, so this
module traverses the attributes. That cannot reach every simulator: see `SnapshotEnvGroup.verify_snapshot_restore`.
"""

import copy
import random
from collections import deque
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from tqc_torchrl.envs.validation import ObservationReader

AttributePath = tuple[Any, ...]

_VALUE_TYPES = (type(None), bool, int, float, complex, str, bytes, np.generic, torch.Tensor)
_GENERATOR_TYPES = (np.random.Generator, np.random.RandomState, random.Random)
_STATELESS_TYPES = (type, ModuleType, FunctionType, MethodType, gymnasium.Space, EnvSpec, ObservationReader)
# Larger arrays are assumed to be constant data, such as a mesh, which would be copied for every rollout.
_MAX_STATE_BYTES = 1 << 20


class Snapshot(NamedTuple):
    """`seed` began the episode. Resetting with it repeats whatever the reset randomized, such as masses."""

    seed: int
    values: dict[AttributePath, Any]


class _ItemKey(NamedTuple):
    """A path element that indexes a list or dict. A plain string names an attribute."""

    key: Any


def take_snapshot(env: gymnasium.Env, seed: int) -> Snapshot:
    values: dict[AttributePath, Any] = {}
    _collect_state(env, (), values, set())
    return Snapshot(seed, copy.deepcopy(values))


def restore_snapshot(env: gymnasium.Env, snapshot: Snapshot, rng_seed: int | None = None) -> None:
    """Restore `snapshot` into `env`. With `rng_seed`, reseeds its generators instead of restoring them."""
    import mujoco  # Imported late: see envs.loading.

    env.reset(seed=snapshot.seed)
    for index, ((*parent_path, key), value) in enumerate(snapshot.values.items()):
        parent: Any = env
        for parent_key in parent_path:
            parent = _get_children(parent)[parent_key]
        if isinstance(value, mujoco.MjData):
            data = _get_children(parent)[key]
            mujoco.mj_copyData(data, data.model, value)
        elif isinstance(value, _GENERATOR_TYPES):
            _set_generator_state(_get_children(parent)[key], value, None if rng_seed is None else [rng_seed, index])
        elif isinstance(key, _ItemKey):
            parent[key.key] = copy.deepcopy(value)
        else:
            vars(parent)[key] = copy.deepcopy(value)


def _collect_state(parent: Any, path: AttributePath, values: dict[AttributePath, Any], visited_ids: set[int]) -> None:
    import mujoco

    visited_ids.add(id(parent))
    for key, child in _get_children(parent).items():
        if isinstance(child, (mujoco.MjData, *_GENERATOR_TYPES)):
            if id(child) not in visited_ids:
                visited_ids.add(id(child))
                values[*path, key] = child
        elif _is_plain_data(child):
            if not isinstance(parent, tuple):
                values[*path, key] = child
        elif id(child) not in visited_ids and _may_hold_state(child):
            _collect_state(child, (*path, key), values, visited_ids)


def _may_hold_state(value: Any) -> bool:
    return not isinstance(value, _STATELESS_TYPES) and "render" not in type(value).__name__.lower()


def _get_children(parent: Any) -> dict[Any, Any]:
    if isinstance(parent, dict | list | tuple):
        items = parent.items() if isinstance(parent, dict) else enumerate(parent)
        return {_ItemKey(key): child for key, child in items}
    return getattr(parent, "__dict__", {})


def _is_plain_data(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        while isinstance(value.base, np.ndarray):
            value = value.base
        # A view into a simulator's memory must not be replaced by a copy.
        return value.base is None and value.dtype != object and value.nbytes <= _MAX_STATE_BYTES
    if isinstance(value, dict | list | tuple | set | deque):
        return all(map(_is_plain_data, value.values() if isinstance(value, dict) else value))
    return isinstance(value, _VALUE_TYPES)


def _set_generator_state(generator: Any, saved: Any, seed: list[int] | None) -> None:
    """Set the state in place, because several objects may share one generator."""
    if isinstance(generator, np.random.Generator):
        bit_generator = saved.bit_generator if seed is None else type(saved.bit_generator)(seed)
        generator.bit_generator.state = bit_generator.state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state((saved if seed is None else np.random.RandomState(seed)).get_state())
    else:
        generator.setstate((saved if seed is None else random.Random(str(seed))).getstate())
