"""Constructs the env that a string names: a Gymnasium id, ``module:id`` or ``module:function``."""

import difflib
import inspect
import logging
import typing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from types import ModuleType
from typing import Any, TypeAlias

import gymnasium
from gymnasium.vector import VectorEnv
from torchrl.envs import EnvBase

from tqc_torchrl.envs.imports import ImportScope, get_attribute, is_user_file
from tqc_torchrl.envs.simulators.base import Simulator
from tqc_torchrl.envs.simulators.loading import (
    BatchRequest,
    get_factory_arguments,
    get_registered_arguments,
    load_suite_task,
)
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra

Env: TypeAlias = gymnasium.Env | VectorEnv | EnvBase | Simulator

# Their functions return envs, but import or call whatever their arguments name.
_INDIRECT_FACTORY_MODULES = ("gymnasium.envs.registration", "tqc_torchrl")
_logger = logging.getLogger(__name__)


def load_env(
    name: str, env_kwargs: Mapping[str, Any], max_episode_steps: int | None, scope: ImportScope, request: BatchRequest
) -> Any:
    """Construct the env `name`. For an id, `max_episode_steps` replaces the registered time limit."""
    module_name, _, local_name = name.rpartition(":")
    if name.startswith("dm_control/"):
        require_extra("dm-control", "shimmy", "dm_control")
        module_name = "shimmy"
    with _suppress_mujoco_deprecations(), scope.import_module(module_name, f"make the env {name!r}") as module:
        if simulator := load_suite_task(local_name, env_kwargs, max_episode_steps, request):
            return simulator
        factory = _find_factory(module, local_name)
        if factory is None:
            time_limit = {"max_episode_steps": max_episode_steps} if max_episode_steps else {}
            defaults = {"disable_env_checker": True} | get_registered_arguments(local_name, request)
            return _make_registered_env(name, local_name, {**defaults, **env_kwargs, **time_limit})
        if not scope.is_trusted(module_name) and not _is_evidently_env_factory(factory):
            raise InputError(
                f"The stored config names {name!r}, which is not evidently an env factory, so it is not called. "
                f"If you trust it, pass --env {name}."
            )
        return factory(**get_factory_arguments(factory, request) | dict(env_kwargs))


def _find_factory(module: ModuleType | None, name: str) -> Any:
    """Return the attribute `name` of `module`, or None if `name` is to be read as a Gymnasium id."""
    try:
        factory = get_attribute(module, name) if module else None
    except AttributeError:
        return None
    # An id may omit its version, and so equal the name of its own entry point.
    entry_points = (factory, f"{getattr(factory, '__module__', '')}:{name}")
    is_id = any(spec.name == name and spec.entry_point in entry_points for spec in gymnasium.registry.values())
    return factory if callable(factory) and not is_id else None


def _make_registered_env(name: str, env_id: str, keywords: Mapping[str, Any]) -> gymnasium.Env:
    try:
        return gymnasium.make(env_id, **keywords)
    except (gymnasium.error.UnregisteredEnv, gymnasium.error.DeprecatedEnv) as error:
        known_ids = {known_id.lower(): known_id for known_id in gymnasium.registry}
        matches = [known_ids[match] for match in difflib.get_close_matches(env_id.lower(), known_ids, n=3)]
        hint = "Name your own as my_module:MyEnv-v0 or my_module:function."
        raise InputError(
            f"Unknown env {name!r}. " + (f"Did you mean {' or '.join(matches)}?" if matches else hint)
        ) from error


def _is_evidently_env_factory(factory: Any) -> bool:
    """Accept env classes, functions annotated to return an env, and functions in the user's own files."""
    while isinstance(factory, partial):
        factory = factory.func
    factory = inspect.unwrap(factory)
    if not inspect.isfunction(factory):
        return _is_env_class(factory)
    if factory.__module__.startswith(_INDIRECT_FACTORY_MODULES):
        return False
    with suppress(NameError, TypeError):  # An annotation may not be resolvable at run time.
        if _is_env_class(typing.get_type_hints(factory).get("return")):
            return True
    return is_user_file(factory.__code__.co_filename)


def _is_env_class(annotation: Any) -> bool:
    cls = typing.get_origin(annotation) or annotation
    return isinstance(cls, type) and issubclass(cls, Env)


@contextmanager
def _suppress_mujoco_deprecations() -> Iterator[None]:
    """Gymnasium's HalfCheetah model triggers one per instance, which MuJoCo would log to the working directory."""
    # Imported late: MuJoCo may load OSMesa, after which importing Triton (as TorchRL does) crashes.
    import mujoco

    previous_handler = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(_log_unless_deprecation)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(previous_handler)


def _log_unless_deprecation(message: str) -> None:
    if "is deprecated" not in message:
        _logger.warning("MuJoCo: %s", message)
