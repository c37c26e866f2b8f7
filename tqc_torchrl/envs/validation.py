"""The env boundary: validates what an env returns against its spaces and the Gymnasium API, and copies it.

Training, evaluation, audits and checks all read envs through this module. Non-finite values pass through:
they are a simulator fault, not a contract violation, and `EnvGroup.step` discards those transitions.
"""

import reprlib
import traceback
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tqc_torchrl.errors import InputError, summarize_error
from tqc_torchrl.specs import Field

SUCCESS_KEYS = ("is_success", "success")
# The names used by Gymnasium 1, by earlier Gymnasium releases and by Stable-Baselines3.
FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation", "terminal_observation")
# Wrappers unpack and stack an env's results, so a malformed result may raise there before it reaches this module.
_RESULT_CONSUMERS = ("gymnasium.wrappers", "gymnasium.core", "gymnasium.vector", "gymnasium.utils", __name__)
_MALFORMED_RESULT_ERRORS = (ValueError, TypeError, LookupError, AttributeError, AssertionError)
_SIGNATURES = {
    "reset": "env.reset(seed=..., options=...) must return (observation, info)",
    "step": "env.step(action) must return (observation, reward, terminated, truncated, info)",
}


class EnvContractError(InputError):
    """An env returned a value that violates its spaces or the Gymnasium API."""


def reset_env(env: Any, **keywords: Any) -> tuple[Any, Any]:
    """Call `env.reset` and return its ``(observation, info)``."""
    try:
        result = env.reset(**keywords)
    except _MALFORMED_RESULT_ERRORS as error:
        _raise_if_malformed_result(error, "reset")
        raise
    return _validate_result(result, 2, "reset")


def step_env(env: Any, action: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Call `env.step` and return its five values."""
    try:
        result = env.step(action)
    except _MALFORMED_RESULT_ERRORS as error:
        _raise_if_malformed_result(error, "step")
        raise
    if type(result) is tuple and len(result) == 5 and type(result[4]) is dict:
        return result
    return _validate_result(result, 5, "step")


def step_single_env(env: Any, action: Any) -> tuple[Any, float, bool, bool, Any]:
    """`step_env` for an env that is not vectorized, with the reward and the flags as Python scalars."""
    observation, reward, terminated, truncated, info = step_env(env, action)
    if not isinstance(reward, float):
        reward = float(validate_array(reward, (), "reward"))
    if terminated is not False:
        terminated = bool(terminated if type(terminated) is np.bool_ else read_flags(terminated, (), "terminated"))
    if truncated is not False:
        truncated = bool(truncated if type(truncated) is np.bool_ else read_flags(truncated, (), "truncated"))
    return observation, reward, terminated, truncated, info


def validate_array(value: Any, shape: tuple[int, ...], label: str) -> np.ndarray:
    """Return `value` as a real-valued array of `shape`, without copying. Only axes of size 1 may differ."""
    if type(value) is np.ndarray:
        array = value
    elif isinstance(value, torch.Tensor):
        array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    else:
        try:
            array = np.asarray(value)
        except (ValueError, TypeError):  # Ragged sequences.
            array = np.empty((), object)
    if array.dtype.kind not in "fiub":
        raise EnvContractError(f"The env's {label} must be real numbers of shape {shape}; got {_describe(value)}.")
    if array.shape == shape:
        return array
    if array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise EnvContractError(f"The env's {label} must have shape {shape}; got shape {array.shape}.")
    return array.reshape(shape)


def read_flags(value: Any, shape: tuple[int, ...], label: str) -> np.ndarray:
    """Return a boolean copy of `value`, whose elements must be booleans, 0 or 1."""
    array = validate_array(value, shape, f"{label} flag")
    flags = array.astype(bool)
    if array.dtype != bool and (flags != array).any():
        raise EnvContractError(f"The env's {label} flag must be True or False; got {array[flags != array][0]}.")
    return flags


def read_success(info: Any) -> float:
    """Return the success value in one env's `info`, or NaN unless it holds exactly one number."""
    for key in SUCCESS_KEYS if isinstance(info, Mapping) else ():
        try:
            return float(validate_array(info.get(key), (), key))
        except EnvContractError:
            continue
    return np.nan


class FieldValidator:
    """Checks that values of `field` have its shape, and that the cast to its dtype preserves them."""

    def __init__(self, field: Field) -> None:
        self.field = field
        self.label = f"observation {field.name!r}" if field.path else "observation"
        self._min_value: Any = np.reshape(field.starts, field.shape) if field.counts else 0
        self._max_value: Any = self._min_value + np.reshape(field.counts, field.shape) - 1 if field.counts else 255
        self.precision_monitor = PrecisionMonitor(self.label, is_active=field.dtype == "float32")

    def read(self, observation: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        """Return the validated entry of `observation` at the field's path, not yet cast or copied."""
        try:
            value = self.field.read(observation)
        except (LookupError, TypeError) as error:
            raise EnvContractError(
                f"The env's observation has no entry {self.field.name!r}, which its observation space declares; "
                f"got {_describe(observation)}."
            ) from error
        return self.validate(value, batch_shape)

    def validate(self, value: Any, batch_shape: tuple[int, ...] = ()) -> np.ndarray:
        field = self.field
        array = validate_array(value, batch_shape + field.shape, self.label)
        if field.counts or (field.dtype == "uint8" and array.dtype != np.uint8):
            is_valid = (array >= self._min_value) & (array <= self._max_value)
            if array.dtype.kind == "f":
                is_valid &= array == np.floor(array)
            if not is_valid.all():
                index = tuple(np.argwhere(~is_valid)[0])
                low, high = (np.broadcast_to(bound, array.shape)[index] for bound in (self._min_value, self._max_value))
                raise EnvContractError(
                    f"The env's {self.label} must hold integers from {low} to {high}, as its "
                    f"{'discrete' if field.counts else 'uint8'} space declares; got {array[index]} ({array.dtype})."
                )
        return array


class ObservationReader:
    """Copies validated observations into one ``[env_count, *field.shape]`` array per field."""

    def __init__(self, fields: Sequence[Field], env_count: int) -> None:
        self._validators = [FieldValidator(field) for field in fields]
        self._allocations = [((env_count, *field.shape), np.dtype(field.dtype)) for field in fields]
        self._env_count = env_count
        # A single float vector is the common case, and needs only two checks per step.
        is_plain = len(fields) == 1 and not fields[0].path and fields[0].dtype == "float32"
        self._plain_shape = fields[0].shape if is_plain else None

    def allocate(self) -> list[np.ndarray]:
        return [np.empty(shape, dtype) for shape, dtype in self._allocations]

    def write_row(self, arrays: Sequence[np.ndarray], env_index: int, observation: Any) -> None:
        """Copy the `observation` of one env into row `env_index` of `arrays`."""
        if (
            type(observation) is np.ndarray
            and observation.shape == self._plain_shape
            and observation.dtype.kind == "f"
            and (env_index or not self._validators[0].precision_monitor.is_active)
        ):
            arrays[0][env_index] = observation
            return
        for field_index, validator in enumerate(self._validators):
            arrays[field_index][env_index] = value = validator.read(observation)
            if env_index == 0 and validator.precision_monitor.is_active:
                validator.precision_monitor.record(value)

    def read_batch(self, observation: Any, batch_shape: tuple[int, ...] | None = None) -> list[np.ndarray]:
        """Copy a batched `observation`, whose leading shape is `batch_shape` or else ``(env_count,)``."""
        arrays = self.allocate()
        for array, validator in zip(arrays, self._validators, strict=True):
            value = validator.read(observation, (self._env_count,) if batch_shape is None else batch_shape)
            array[:] = value = value.reshape(array.shape)
            validator.precision_monitor.record(value[0])
        return arrays


class PrecisionMonitor:
    """Detects features whose changes the cast to float32 loses to a large offset, such as a Unix time.

    It examines the first consecutive observations of one env. The conditions on magnitude and range exempt bodies
    that come to rest, whose residual motion is also below float32 resolution.
    """

    _CHECK_AT_ROW_COUNTS = (32, 1024)
    _MAX_FEATURE_COUNT = 4096
    _MIN_OFFSET = 16.0
    _MAX_RELATIVE_RANGE = 1e-2
    _FLOAT64_NOISE = 1e-14
    _MIN_LOST_CHANGES = 8

    def __init__(self, label: str, is_active: bool) -> None:
        self.is_active, self._label = is_active, label
        self._rows: list[np.ndarray] = []

    def record(self, value: np.ndarray) -> None:
        if not self.is_active:
            return
        self._rows.append(value.ravel()[: self._MAX_FEATURE_COUNT].copy())
        if len(self._rows) in self._CHECK_AT_ROW_COUNTS:
            rows = np.array(self._rows)
            is_exact = np.can_cast(rows.dtype, np.float32)
            if is_exact or len(rows) == self._CHECK_AT_ROW_COUNTS[-1]:
                self.is_active, self._rows = False, []
            if not is_exact:
                self._check_changes(rows.astype(np.float64))

    @np.errstate(invalid="ignore", over="ignore")
    def _check_changes(self, rows: np.ndarray) -> None:
        offsets, changes = np.abs(rows).min(0), np.diff(rows, axis=0)
        errors = np.abs(np.diff(rows.astype(np.float32), axis=0) - changes)
        is_change = np.abs(changes) > self._FLOAT64_NOISE * offsets
        is_lost = is_change & (errors > np.abs(changes) / 4)
        has_offset = (offsets >= self._MIN_OFFSET) & (np.ptp(rows, axis=0) < self._MAX_RELATIVE_RANGE * offsets)
        is_flattened = has_offset & (is_lost.sum(0) >= np.maximum(self._MIN_LOST_CHANGES, is_change.sum(0) / 2))
        if is_flattened.any():
            index = int(is_flattened.argmax())
            raise EnvContractError(
                f"Element {index} of the env's {self._label} is near {rows[0, index]:.9g} and changes by about "
                f"{np.median(np.abs(changes[is_lost[:, index], index])):.2g} per step, but float32 resolves only "
                f"{np.spacing(np.float32(offsets[index])):.2g} there. Subtract the offset in the env or a wrapper, "
                "or return float32 if these changes do not matter."
            )


def _validate_result(result: Any, length: int, method: str) -> Any:
    if not isinstance(result, tuple | list) or len(result) != length:
        actual = f"{len(result)} values" if isinstance(result, tuple) else _describe(result)
        raise EnvContractError(f"{_SIGNATURES[method]}; got {actual}.")
    # DictInfoToList gives a list with one dict per env.
    if not isinstance(info := result[-1], Mapping | list):
        raise EnvContractError(f"{_SIGNATURES[method]}, where info is a dict; got {_describe(info)}.")
    return result


def _raise_if_malformed_result(error: Exception, method: str) -> None:
    """Raise `EnvContractError` unless `error` comes from the env's own code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    origin = next(frame for frame in reversed(frames) if not frame.f_globals.get("__name__", "").startswith("numpy"))
    if not isinstance(error, InputError) and origin.f_globals.get("__name__", "").startswith(_RESULT_CONSUMERS):
        raise EnvContractError(
            f"{_SIGNATURES[method]}, matching its spaces; {origin.f_code.co_qualname} raised {summarize_error(error)}"
        ) from error


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape} and dtype {value.dtype}"
    if isinstance(value, Mapping):
        return f"a {type(value).__name__} with keys {reprlib.repr(list(value.keys()))}"
    return " ".join(reprlib.repr(value).split())
