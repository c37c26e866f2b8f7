"""Detects whether a model was trained under `VecNormalize`, which sb3 does not record.

The file holds two observations per env. Under `VecNormalize`, ``_last_obs`` is ``_last_original_obs`` standardized and
cast to float32, or equal to it if only rewards are normalized. Without it, ``_last_obs`` is the raw observation that
followed ``_last_original_obs``, after one step or a reset. The dtypes decide for a float64 env. For a float32 env, both
explanations are compared on rollouts of the imported policy.
"""

from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np
from scipy import stats

from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.specs import Field
from tqc_torchrl.training.sb3.archive import SavedModel, get_members, list_buffers, list_literals

_STEP_COUNT, _RESET_COUNT = 1_000, 100
_INVARIANT_TOLERANCE, _INVARIANT_VIOLATION = 1e-5, 1e-3
# Errors follow Student's t. The rollouts predict a standardized value poorly: its statistics cover all of training.
_RAW_DEGREES_OF_FREEDOM, _STANDARDIZED_DEGREES_OF_FREEDOM = 10, 3
_STANDARDIZED_ERROR_SCALES = (0.03, 0.1, 0.3, 1.0)
_MIN_RAW_ERROR_SCALE = 0.01
_MIN_LOG_LIKELIHOOD_RATIO = 3.0


class Samples(NamedTuple):
    """Raw observations as ``[rows, size]``: before and after each step, and after each reset."""

    before: np.ndarray
    after: np.ndarray
    resets: np.ndarray


def find_normalization_evidence(model: SavedModel, factory: EnvFactory, policy: Policy) -> str | None:
    """Return why `model` may depend on `VecNormalize`, or None."""
    if (zoo_statistics := model.path.with_suffix("") / "vecnormalize.pkl").is_file():
        return f"{zoo_statistics} exists"
    last, original = model.get_value("_last_obs"), model.get_value("_last_original_obs")
    if last is None or original is None:  # The model was never trained, or was loaded with an env and saved again.
        if file := next(model.path.parent.glob("*[Nn]ormalize*.pkl"), None):  # It may belong to another model.
            return f"{file} exists"
        return "it lacks the last observations, which would tell" if model.get_value("num_timesteps") else None
    last_buffers, original_buffers = list_buffers(last), list_buffers(original)
    if last_buffers == original_buffers:
        before, after, _ = collect_samples(factory, policy, factory.fields)
        can_repeat = (before == after).all(1).any()
        return None if can_repeat else "its last observation equals the unnormalized one, as with norm_obs=False"
    if "f4" not in list_literals(last):
        return None
    if "f4" not in list_literals(original) or list(map(len, last_buffers)) != list(map(len, original_buffers)):
        return "its last observation was cast to float32"
    fields_by_name, env_count = {field.name: field for field in factory.fields}, model.get_value("n_envs")
    fields, columns = [], []
    for name, *buffers in zip(get_members(last) or fields_by_name, last_buffers, original_buffers, strict=True):
        field = fields_by_name[name]
        if field.dtype == "float32" and len(buffers[0]) == 4 * env_count * field.size:
            fields.append(field)
            columns.append([np.frombuffer(buffer, np.float32).reshape(env_count, -1) for buffer in buffers])
    last_values, original_values = np.concatenate(columns, -1, dtype=float)
    if is_standardized(last_values, original_values, collect_samples(factory, policy, fields)):
        return "its last observation is standardized"
    return None


def collect_samples(factory: EnvFactory, policy: Policy, fields: Sequence[Field]) -> Samples:
    """Run the stochastic `policy` on the raw env, and concatenate `fields` of each observation."""
    indices = [factory.fields.index(field) for field in fields]

    def flatten_fields(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[index].reshape(len(arrays[index]), -1) for index in indices], 1, dtype=float)

    resets, transitions = [], []
    with closing(factory.create_group()) as envs:
        for seed in range(0, _RESET_COUNT, envs.env_count):
            envs.reset(seed)
            resets.append(flatten_fields(envs.observation))
        for _ in range(_STEP_COUNT):
            before = flatten_fields(envs.observation)
            step = envs.step(policy.act_on_fields(envs.observation, deterministic=False))
            pairs = np.stack([before, flatten_fields(step.next_observation)])
            transitions.append(pairs[:, step.is_valid & np.isfinite(pairs).all((0, 2))])
    before, after = np.concatenate(transitions, 1)
    reset_values = np.concatenate(resets)
    return Samples(before, after, reset_values[np.isfinite(reset_values).all(1)])


def is_standardized(last: np.ndarray, original: np.ndarray, samples: Samples) -> bool:
    """Return whether `last` is `original` standardized, rather than its raw successor. Both are ``[envs, size]``."""
    # An element that is equal in both, such as a constant 0, is no evidence for either explanation.
    if not (has_changed := (last != original).any(0)).any():
        return False
    last, original, before, after, resets = (array[:, has_changed] for array in (last, original, *samples))
    raw_values = np.concatenate([before, resets, original])
    mean, scale = raw_values.mean(0), np.sqrt(raw_values.var(0) + 1e-8)

    def standardize(values: np.ndarray) -> np.ndarray:
        return (values - mean) / scale

    expected = standardize(original).clip(-10, 10)  # VecNormalize's default.
    invariants = _find_invariants(standardize(raw_values))
    # An invariant such as cos ** 2 + sin ** 2 = 1 decides, if `last` violates it or a standardized value would.
    for values, result in ((last, True), (expected, False)):
        if (np.abs(_expand_terms(standardize(values)) @ invariants) > _INVARIANT_VIOLATION).any():
            return result

    inputs, last_inputs = (np.c_[np.ones(len(values)), standardize(values)] for values in (before, original))
    dynamics = np.linalg.lstsq(inputs, after, rcond=1e-4)[0]
    raw_likelihood = np.maximum(
        _compute_log_density(last - last_inputs @ dynamics, after - inputs @ dynamics, scale),
        _compute_log_density(last, resets, scale),
    )
    likelihoods = [
        stats.t.logpdf(last, _STANDARDIZED_DEGREES_OF_FREEDOM, expected, error_scale).sum(1)
        for error_scale in _STANDARDIZED_ERROR_SCALES
    ]
    return bool(np.sum(likelihoods, 1).max() - raw_likelihood.sum() > _MIN_LOG_LIKELIHOOD_RATIO)


def _expand_terms(values: np.ndarray) -> np.ndarray:
    return np.c_[np.ones(len(values)), values, values**2]


def _find_invariants(values: np.ndarray) -> np.ndarray:
    """Return, as columns, the linear combinations of `_expand_terms` that are 0 in every row of `values`."""
    terms = _expand_terms(values)
    mean_squares, directions = np.linalg.eigh(terms.T @ terms / len(terms))
    return directions[:, mean_squares < _INVARIANT_TOLERANCE**2]


def _compute_log_density(rows: np.ndarray, samples: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Return the log density of each of `rows`, along the principal axes of `samples`."""
    variances, axes = np.linalg.eigh(np.cov(samples.T) + np.diag((_MIN_RAW_ERROR_SCALE * scale) ** 2))
    return stats.t.logpdf((rows - samples.mean(0)) @ axes, _RAW_DEGREES_OF_FREEDOM, 0, np.sqrt(variances)).sum(1)
