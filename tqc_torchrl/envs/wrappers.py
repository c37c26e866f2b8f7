"""Applies time limits, wrappers named by strings, and frame stacking."""

import ast
import copy
from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import DelayObservation, FrameStackObservation, TimeLimit
from torchrl.envs import EnvBase, GymWrapper, ParallelEnv, SerialEnv, StepCounter, TransformedEnv

from tqc_torchrl.envs.imports import ImportScope, get_attribute
from tqc_torchrl.envs.loading import Env
from tqc_torchrl.envs.simulators.base import Simulator
from tqc_torchrl.envs.validation import ObservationReader, reset_env, step_env
from tqc_torchrl.errors import InputError
from tqc_torchrl.private_api import TIME_LIMIT_ATTRIBUTE, get_serial_envs, get_wrapped_env
from tqc_torchrl.specs import Field, get_observation_fields

# These keep references to past observations, which is wrong over an env that reuses its array.
_HISTORY_WRAPPERS = (FrameStackObservation, DelayObservation)
_UNREADABLE_TIME_LIMIT = 1_000_000


def parse_wrapper(text: str) -> tuple[str, str, dict[str, Any]]:
    """Split ``module:Class`` or ``module:Class(name=literal, ...)`` into module, class name and keywords."""
    module_name, _, expression = text.strip().partition(":")
    class_name, parenthesis, arguments = expression.partition("(")
    try:
        call = ast.parse(f"wrapper({arguments if parenthesis else ')'}", mode="eval").body
        names = [*module_name.split("."), *class_name.strip().split(".")]
        is_call = isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and not call.args
        if is_call and all(map(str.isidentifier, names)) and all(item.arg for item in call.keywords):  # type: ignore[attr-defined]
            keywords = {item.arg: ast.literal_eval(item.value) for item in call.keywords}  # type: ignore[attr-defined]
            return module_name, class_name.strip(), keywords
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise InputError(f"A wrapper must be module:Class or module:Class(name=literal, ...); got {text!r}.")


def apply_wrapper(env: Env, text: str, scope: ImportScope) -> Env:
    module_name, class_name, keywords = parse_wrapper(text)
    if isinstance(env, EnvBase):
        raise InputError(f"wrappers require a Gymnasium env; got the TorchRL env {type(env).__name__}. Use transforms.")
    base_class = VectorWrapper if isinstance(env, VectorEnv) else gymnasium.Wrapper
    with scope.import_module(module_name, f"apply the wrapper {text!r}") as module:
        cls = get_attribute(module, class_name)
        if not (isinstance(cls, type) and issubclass(cls, base_class)):
            expected = "gymnasium.vector.VectorWrapper" if base_class is VectorWrapper else "gymnasium.Wrapper"
            raise InputError(f"The wrapper {text!r} must be a subclass of {expected} for this env.")
        return cls(_CopyObservation(env) if issubclass(cls, _HISTORY_WRAPPERS) else env, **keywords)  # type: ignore[arg-type]


def protect_observation_history(env: Any) -> None:
    """Insert a copy below each wrapper of `env` that keeps past observations."""
    if isinstance(env, VectorEnv) and isinstance(env.unwrapped, SyncVectorEnv):
        for sub_env in env.unwrapped.envs:
            protect_observation_history(sub_env)
    while isinstance(env, gymnasium.Wrapper):
        if isinstance(env, _HISTORY_WRAPPERS):
            env.env = _CopyObservation(env.env)
        env = env.env


def stack_frames(env: Any, frame_count: int, observation_keys: Sequence[str]) -> Env:
    fields = get_observation_fields(env.observation_space, observation_keys)
    return FrameStackObservation(_CopyObservation(env, fields), frame_count)


def apply_time_limit(env: Env, max_episode_steps: int) -> Env:
    if isinstance(env, VectorEnv):
        raise InputError("max_episode_steps cannot be applied to a vector env. Give its sub-envs the time limit.")
    if isinstance(env, EnvBase):  # append_transform would modify the user's TransformedEnv.
        return TransformedEnv(env, StepCounter(max_episode_steps), auto_unwrap=False)
    return TimeLimit(env, max_episode_steps)  # type: ignore[arg-type]


def get_time_limit(env: Any) -> int | None:
    """Return the episode length that a `TimeLimit`, a `StepCounter` or the spec of `env` declares, or None."""
    if isinstance(env, Simulator):
        return env.imposed_time_limit or env.max_episode_steps
    if isinstance(env, TransformedEnv):
        limits = [module.max_steps for module in env.transform.modules() if isinstance(module, StepCounter)]
        return min(filter(None, limits), default=None) or get_time_limit(env.base_env)
    if isinstance(env, GymWrapper):
        return get_time_limit(get_wrapped_env(env))
    if isinstance(env, SerialEnv):
        if env.is_closed:
            env.start()
        return max(filter(None, map(get_time_limit, get_serial_envs(env))), default=None)
    if isinstance(env, ParallelEnv):  # The limit is in the worker processes; only the flag that it sets is visible.
        return _UNREADABLE_TIME_LIMIT if "truncated" in env.done_keys else None
    if isinstance(env, gymnasium.Env) and env.has_wrapper_attr(TIME_LIMIT_ATTRIBUTE):
        return env.get_wrapper_attr(TIME_LIMIT_ATTRIBUTE)
    if isinstance(env, VectorEnv):
        base_env = env.unwrapped
        if isinstance(base_env, SyncVectorEnv):
            return max(filter(None, map(get_time_limit, base_env.envs)), default=None)
        if isinstance(base_env, AsyncVectorEnv) and all(base_env.call("has_wrapper_attr", TIME_LIMIT_ATTRIBUTE)):
            return max(base_env.get_attr(TIME_LIMIT_ATTRIBUTE))
        if limit := getattr(base_env, "max_episode_steps", None):
            return int(limit)
    return getattr(getattr(env, "spec", None), "max_episode_steps", None)


class _CopyObservation(gymnasium.Wrapper):
    """Returns a copy of each observation, after validating its `fields`."""

    def __init__(self, env: gymnasium.Env, fields: Sequence[Field] = ()) -> None:
        super().__init__(env)
        self._reader = ObservationReader(fields, 1)

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = reset_env(self.env, **keywords)
        return self._copy_observation(observation), info

    def step(self, action: Any) -> Any:
        observation, *other_values = step_env(self.env, action)
        return self._copy_observation(observation), *other_values

    def _copy_observation(self, observation: Any) -> Any:
        self._reader.write_row(self._reader.allocate(), 0, observation)
        return copy.deepcopy(observation)
