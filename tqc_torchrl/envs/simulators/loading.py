"""Constructs simulators by name, and recognizes the envs that are simulators."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from torch import Tensor
from torchrl.envs import EnvBase, IsaacLabWrapper, MJLabWrapper, MujocoPlaygroundWrapper, TransformedEnv
from torchrl.envs.transforms import Compose, TensorDictPrimer, Transform, VecGymEnvTransform

from tqc_torchrl.envs.simulators import mjlab, playground
from tqc_torchrl.envs.simulators.base import Simulator, is_defined_in
from tqc_torchrl.envs.simulators.tensor_env import TensorEnvSimulator, get_env_attribute
from tqc_torchrl.envs.simulators.torchrl_env import TorchRLSimulator
from tqc_torchrl.envs.validation import reset_env
from tqc_torchrl.errors import InputError
from tqc_torchrl.private_api import get_wrapped_env
from tqc_torchrl.runtime import resolve_device

_SUITES = {"mjlab": mjlab, "playground": playground}
# What TorchRL itself puts around a batched Gymnasium env.
_WRAPPER_TRANSFORMS = (Compose, VecGymEnvTransform, TensorDictPrimer)


class BatchRequest(NamedTuple):
    """The env count and the device for a constructor that takes them. None keeps the constructor's own count."""

    env_count: int | None = None
    device: str = "auto"


def load_suite_task(
    name: str, env_kwargs: Mapping[str, Any], max_episode_steps: int | None, request: BatchRequest
) -> Simulator | None:
    """Construct ``mjlab/Task`` or ``playground/Task``. Returns None for any other `name`."""
    suite_name, separator, task = name.partition("/")
    if not separator or suite_name not in _SUITES or name in gymnasium.registry:
        return None
    suite = _SUITES[suite_name]
    if task not in (tasks := suite.list_tasks()):
        matches = " or ".join(f"{suite_name}/{match}" for match in difflib.get_close_matches(task, tasks, 3, 0.0))
        raise InputError(f"Unknown env {name!r}. Did you mean {matches}?")
    if "render_mode" in (overrides := dict(env_kwargs)):
        raise InputError(f"Cannot render {name}: video requires a single Gymnasium env.")
    env_count = overrides.pop("num_envs", request.env_count or 1)
    if not isinstance(env_count, int) or env_count < 1:
        raise InputError(f"num_envs must be a positive integer; got {env_count!r}.")
    return suite.load_task(task, env_count, resolve_device(request.device), max_episode_steps, overrides)


def get_factory_arguments(factory: Callable[..., Any], request: BatchRequest) -> dict[str, Any]:
    """Return `request` as keyword arguments for `factory`, which are none unless it has a `num_envs` parameter."""
    try:
        parameters = inspect.signature(factory).parameters
    except (TypeError, ValueError):
        return {}
    if "num_envs" not in parameters:
        return {}
    is_required = parameters["num_envs"].default is inspect.Parameter.empty
    arguments: dict[str, Any] = {"num_envs": request.env_count or 1} if request.env_count or is_required else {}
    return arguments | ({"device": str(resolve_device(request.device))} if "device" in parameters else {})


def get_registered_arguments(env_id: str, request: BatchRequest) -> dict[str, Any]:
    """Return `request` as keyword arguments for ``gymnasium.make(env_id)``."""
    if (spec := gymnasium.registry.get(env_id)) is None or spec.entry_point is None:
        return {}
    if "env_cfg_entry_point" in spec.kwargs:  # Isaac Lab's envs take one config object.
        from isaaclab_tasks.utils import parse_env_cfg

        return {"cfg": parse_env_cfg(env_id, device=str(resolve_device(request.device)), num_envs=request.env_count)}
    factory = spec.entry_point if callable(spec.entry_point) else load_env_creator(spec.entry_point)
    if getattr(getattr(factory, "func", None), "__module__", "").startswith("mani_skill"):
        return {"num_envs": request.env_count or 1}
    return get_factory_arguments(factory, request)


def has_batch_interface(env: Any) -> bool:
    """Whether `env` is an instance that may be a simulator. mjlab's envs have no base class from Gymnasium."""
    if isinstance(env, type | str) or not (hasattr(env, "step") and hasattr(env, "reset")):
        return False
    return isinstance(get_env_attribute(env, "num_envs"), Integral)


def is_simulator(env: Any) -> bool:
    """Whether `adapt_simulator` applies. An env with `num_envs` is reset, to see whether it returns tensors."""
    if isinstance(env, EnvBase):
        wrapper, _ = _split_transforms(env)
        if isinstance(wrapper, MujocoPlaygroundWrapper) and wrapper.batch_size.numel() > 1:
            raise InputError(
                "TorchRL's batched MujocoPlaygroundEnv resets every env when one finishes, which gives false "
                "transitions. Use env='playground/Task', or a PlaygroundSimulator."
            )
        return isinstance(wrapper, IsaacLabWrapper | MJLabWrapper)
    if isinstance(env, Simulator):
        return True
    if type(env) in (SyncVectorEnv, AsyncVectorEnv) or not has_batch_interface(env):
        return False
    observation = reset_env(env)[0]
    while isinstance(observation, Mapping) and len(observation):
        observation = next(iter(observation.values()))
    return isinstance(observation, Tensor)


def adapt_simulator(env: Any) -> Simulator:
    if isinstance(env, Simulator):
        return env
    if not isinstance(env, EnvBase):
        return mjlab.MjlabSimulator(env) if is_defined_in(env, "mjlab.") else TensorEnvSimulator(env)
    wrapper, transforms = _split_transforms(env)
    base = adapt_simulator(get_wrapped_env(wrapper))
    if isinstance(wrapper, IsaacLabWrapper):
        base.default_action_bounds = (-1.0, 1.0)
    # Stepping the simulator directly keeps its final observations, which IsaacLabWrapper drops.
    names = set(wrapper.observation_spec.keys()) - {"final"}
    if not transforms and names == set(getattr(base.single_observation_space, "spaces", ["observation"])):
        return base
    return TorchRLSimulator(
        env, base, isinstance(wrapper, MJLabWrapper) and not get_wrapped_env(wrapper).cfg.auto_reset
    )


def _split_transforms(env: EnvBase) -> tuple[EnvBase, list[Transform]]:
    """Return the base env, and the transforms that the user added."""
    transforms = []
    while isinstance(env, TransformedEnv):
        transforms += [module for module in env.transform.modules() if isinstance(module, Transform)]
        env = env.base_env
    return env, [transform for transform in transforms if not isinstance(transform, _WRAPPER_TRANSFORMS)]
