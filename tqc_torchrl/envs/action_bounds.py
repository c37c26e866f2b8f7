"""Applies `action_bounds` to an action space. The env still receives actions in its own units."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from torchrl.envs import EnvBase

from tqc_torchrl.errors import InputError


def narrow_action_space(space: Any, bounds: Sequence[Any]) -> Any:
    """Return the intersection of `space` with ``(low, high)``. Per-dimension bounds follow the flattened action."""
    if not bounds:
        return space
    size = spaces.flatdim(space)
    if any(np.size(bound) not in (1, size) for bound in bounds):
        raise InputError(f"action_bounds need 1 or {size} values each for this env; got {list(map(np.size, bounds))}.")
    return _intersect_space(space, *(np.broadcast_to(np.ravel(bound), size) for bound in bounds))


def get_action_space(env: EnvBase) -> spaces.Box:
    """Return the action space of one env of the TorchRL env `env`."""
    spec = env.full_action_spec["action"][(0,) * len(env.batch_size)]
    if not spec.dtype.is_floating_point:
        raise InputError(f"TQC needs continuous actions, but these are discrete ({spec.dtype}).")
    low, high = (bound.expand(spec.shape).double().cpu().numpy() for bound in (spec.space.low, spec.space.high))
    return spaces.Box(low, high, tuple(spec.shape), np.float64)


def apply_action_bounds(env: Any, bounds: Sequence[Any]) -> Any:
    """Return a wrapper of the Gymnasium env or vector env `env` that declares the narrower space."""
    if not isinstance(env, VectorEnv):
        wrapper = gymnasium.Wrapper[Any, Any, Any, Any](env)
        wrapper.action_space = narrow_action_space(env.action_space, bounds)
        return wrapper
    vector_wrapper = VectorWrapper(env)
    vector_wrapper.single_action_space = narrow_action_space(env.single_action_space, bounds)
    vector_wrapper.action_space = batch_space(vector_wrapper.single_action_space, env.num_envs)
    return vector_wrapper


def _intersect_space(space: Any, low: np.ndarray, high: np.ndarray) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        subspaces = list(space.values() if isinstance(space, spaces.Dict) else space)
        offsets = np.cumsum([spaces.flatdim(subspace) for subspace in subspaces])[:-1]
        subspaces = list(map(_intersect_space, subspaces, np.split(low, offsets), np.split(high, offsets)))
        if isinstance(space, spaces.Dict):
            return spaces.Dict(list(zip(space, subspaces, strict=True)))
        return spaces.Tuple(subspaces)
    if not (isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating)):
        return space  # `ActionBox` refuses it, with the reason.
    low, high = np.maximum(space.low, low.reshape(space.shape)), np.minimum(space.high, high.reshape(space.shape))
    if (low > high).any():
        raise InputError(f"action_bounds lie outside the env's action space, {space}.")
    return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), space.shape, space.dtype.type)
