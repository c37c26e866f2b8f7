"""`EnvFactory`, which gives every supported kind of env one interface, and `make_env`."""

import copy
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeAlias

import gymnasium
import psutil
import torch
from gymnasium.vector import SyncVectorEnv, VectorEnv
from tensordict import TensorDict, TensorDictBase
from torchrl.envs import EnvBase, SerialEnv

from tqc_torchrl.envs.action_bounds import apply_action_bounds, get_action_space, narrow_action_space
from tqc_torchrl.envs.actions import ActionLayout, flatten_action_space, get_action_layout
from tqc_torchrl.envs.autoreset import VectorGroup
from tqc_torchrl.envs.frame_stack import FrameStack, StackedGroup, StackedSimulatorGroup, stack_fields
from tqc_torchrl.envs.imports import ImportScope
from tqc_torchrl.envs.loading import Env, load_env
from tqc_torchrl.envs.simulators.base import Simulator
from tqc_torchrl.envs.simulators.group import SimulatorGroup
from tqc_torchrl.envs.simulators.loading import (
    BatchRequest,
    adapt_simulator,
    get_factory_arguments,
    has_batch_interface,
    is_simulator,
)
from tqc_torchrl.envs.torchrl_envs import (
    TorchRLGroup,
    get_base_env,
    validate_torchrl_keys,
    validate_wrapped_vector_env,
    wrap_for_torchrl,
)
from tqc_torchrl.envs.validation import EnvContractError
from tqc_torchrl.envs.vector import EnvGroup, GymnasiumGroup
from tqc_torchrl.envs.wrappers import (
    apply_time_limit,
    apply_wrapper,
    get_time_limit,
    protect_observation_history,
    stack_frames,
)
from tqc_torchrl.errors import InputError, summarize_error
from tqc_torchrl.modules.action_box import ActionBox, get_batch_shape
from tqc_torchrl.runtime import get_available_memory
from tqc_torchrl.specs import Field, get_observation_fields, rename_reserved_keys, select_fields

EnvLike: TypeAlias = str | Env | Callable[[], Env]

# Below this, the growth of the process says more about the allocator than about the envs.
_MIN_MEASURED_BYTES = 32 << 20


class EnvFactory:
    """Describes an env and constructs instances of it. An env that is passed as an instance is never closed.

    The order from the inside out is: the env, `max_episode_steps`, `wrappers` from first to last, `frame_stack`.
    A single Gymnasium env stacks its own frames. Otherwise, and with `stack_actions`, only its groups do.
    Construction builds one instance to read its spaces; the first `create_*` call uses that instance.
    A simulator is that one instance, built for `batch_request`.
    See `ImportScope` for `untrusted_directory` and `trusted_modules`.
    """

    fields: list[Field]
    box: ActionBox

    def __init__(
        self,
        env: EnvLike,
        env_kwargs: Mapping[str, Any] | None = None,
        *,
        max_episode_steps: int | None = None,
        frame_stack: int = 1,
        stack_actions: bool = False,
        observation_keys: Sequence[str] = (),
        wrappers: Sequence[str] = (),
        action_bounds: Sequence[Any] = (),
        info_keys: Sequence[str] = (),
        batch_request: BatchRequest | None = None,
        untrusted_directory: str | Path | None = None,
        trusted_modules: Sequence[str] = (),
    ) -> None:
        self.is_instance, self.info_keys = is_env_instance(env), tuple(info_keys)
        if self.is_instance and env_kwargs:
            raise InputError("env_kwargs require an env id or factory; got an env instance.")
        if not (self.is_instance or isinstance(env, str) or callable(env)):
            raise InputError(f"env must be an id, a Gymnasium or TorchRL env, or a factory of one; got {env!r}.")
        self._env: Any = env
        self._env_kwargs, self._max_episode_steps = dict(env_kwargs or {}), max_episode_steps
        self._wrappers, self.frame_stack, self._observation_keys = tuple(wrappers), frame_stack, tuple(observation_keys)
        self._stack_actions, self._import_scope = stack_actions, ImportScope(untrusted_directory, trusted_modules)
        self._action_bounds, self._batch_request = tuple(action_bounds), batch_request or BatchRequest()
        self._probe_env: Env | None = None
        self._latest_env: Env | None = None
        self.base_envs: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        probe_env = self.get_probe_env()
        self.is_torchrl, self.is_simulator = isinstance(probe_env, EnvBase), isinstance(probe_env, Simulator)
        self.is_vector = isinstance(probe_env, VectorEnv | Simulator)
        self.name = env if isinstance(env, str) else _get_env_name(probe_env)
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._read_spaces(probe_env)
            self._env_fields, self.stacks_in_group = self.fields, stack_actions or frame_stack > 1
            self.stacks_in_group &= not self._stacks_in_env(probe_env)
            if self.stacks_in_group:
                self.fields = stack_fields(self.fields, frame_stack, self.box.size if stack_actions else None)
            self.time_limit = get_time_limit(probe_env)
            on_failure.pop_all()

    def __getstate__(self) -> dict[str, Any]:
        # A worker constructs its own instances.
        return self.__dict__ | {"_probe_env": None, "_latest_env": None, "base_envs": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, base_envs=weakref.WeakValueDictionary())

    def copy_description(self) -> "EnvFactory":
        """Return a picklable copy that describes the spaces, but cannot construct an env."""
        description = copy.copy(self)
        vars(description).update(_env=None, is_instance=False)
        return description

    def get_probe_env(self) -> Env:
        """Return the instance that the next `create_env` call will return."""
        if self._probe_env is None:
            self._probe_env = self._latest_env = self._construct_env()
        return self._probe_env

    def get_existing_env(self) -> Env:
        """Return the latest instance, which may be in use: callers must not reset or step it."""
        return self.get_probe_env() if self._latest_env is None else self._latest_env

    def create_env(self) -> Env:
        """Return a new instance, or the user's own if `is_instance`."""
        env = self.get_probe_env()
        if not self.is_instance:
            self._probe_env = None
        return env

    def create_group(self, count: int = 1, *, process_count: int = 1) -> EnvGroup:
        """Return `count` instances as one group. Memory must suffice for `process_count` such groups."""
        envs = self._create_unstacked_group(count, process_count)
        envs.info_keys = self.info_keys
        if not self.stacks_in_group:
            return envs
        group_class: Any = StackedSimulatorGroup if isinstance(envs, SimulatorGroup) else StackedGroup
        return group_class(envs, FrameStack(self.fields, self.frame_stack, self.box), self.box)

    def _create_unstacked_group(self, count: int, process_count: int) -> EnvGroup:
        self.validate_env_count(count)
        arguments, count = (self._env_fields, self.box, not self.is_instance), 1 if self.env_count > 1 else count
        if isinstance(simulator := self.get_probe_env(), Simulator):
            self.create_env()
            return SimulatorGroup(simulator, *arguments)
        if self.is_torchrl:
            return TorchRLGroup(self.create_torchrl_env(count), *arguments)
        envs = self._create_envs(count, process_count)
        if not self.is_vector:
            return GymnasiumGroup(envs, *arguments)
        # Stepping the sub-envs directly is faster, and correct for sub-envs that reuse their observation array.
        if type(envs[0]) is SyncVectorEnv:
            return GymnasiumGroup(envs[0].envs, *arguments)
        return VectorGroup(envs[0], *arguments)

    def create_torchrl_env(self, count: int = 1) -> EnvBase:
        """Return `count` instances as one TorchRL env."""
        self.validate_env_count(count)
        if self.is_vector:
            raise InputError(
                "A Gymnasium vector env cannot become a TorchRL env. Pass a function that builds one env, and set "
                "num_envs."
            )
        envs = self._create_envs(1 if count == 1 else count + 1, 1)  # SerialEnv reads the specs from an extra one.

        def take_env() -> EnvBase:
            env: Any = envs.pop() if envs else self.create_env()
            return env if self.is_torchrl else wrap_for_torchrl(env, self._env_fields, self.box, not self.is_instance)

        return take_env() if count == 1 else SerialEnv(count, [take_env] * count)

    def create_example_batch(self) -> TensorDictBase:
        """Return two rows of zeros, with the observation fields and an action."""
        zeros = {field.key: torch.zeros(2, *field.shape, dtype=getattr(torch, field.dtype)) for field in self.fields}
        return TensorDict(zeros | {"action": torch.zeros(2, *self.box.shape)}, batch_size=[2])

    def shares_env_with(self, other: "EnvFactory") -> bool:
        """Return whether both factories have produced the same env, under any wrappers."""
        return not set(self.base_envs).isdisjoint(other.base_envs)

    def validate_env_count(self, count: int) -> None:
        if count == self.env_count:
            return
        if count > 1 and (self.is_vector or self.env_count > 1):
            raise InputError(f"The env is already a batch of {self.env_count}, so leave num_envs and workers at 1.")
        if count > 1 and self.is_instance:
            raise InputError(f"num_envs={count} requires an env id or factory; got an instance of {self.name}.")

    def close(self) -> None:
        """Close the instance built to read the spaces, unless a `create_*` call has taken it."""
        if self._probe_env is not None and not self.is_instance:
            _close_envs([self.create_env()])

    def _construct_env(self) -> Env:
        if self.is_instance:
            env = self._env
        elif isinstance(self._env, str):
            env = load_env(
                self._env, self._env_kwargs, self._max_episode_steps, self._import_scope, self._batch_request
            )
        else:
            env = self._env(**get_factory_arguments(self._env, self._batch_request) | self._env_kwargs)
        if is_simulator(env):
            return self._construct_simulator(env)
        if not isinstance(env, Env):
            raise InputError(f"The env factory must return a Gymnasium or TorchRL env; got {type(env).__name__}.")
        base_env = get_base_env(env) if isinstance(env, EnvBase) else env.unwrapped  # type: ignore[union-attr]
        if id(base_env) in self.base_envs:
            raise InputError("The env factory returned the same env twice. Build a new one, or pass the env itself.")
        self.base_envs[id(base_env)] = base_env

        if not self.is_instance:
            protect_observation_history(env)
        if self._max_episode_steps:
            env = apply_time_limit(env, self._max_episode_steps)
        for wrapper in self._wrappers:
            env = apply_wrapper(env, wrapper, self._import_scope)
        if self._action_bounds and not isinstance(env, EnvBase):
            env = apply_action_bounds(env, self._action_bounds)
        return stack_frames(env, self.frame_stack, self._observation_keys) if self._stacks_in_env(env) else env

    def _stacks_in_env(self, env: Any) -> bool:
        """A wrapper, unlike a group, is part of the env's snapshots."""
        return self.frame_stack > 1 and isinstance(env, gymnasium.Env) and not self._stack_actions

    def _construct_simulator(self, env: Any) -> Simulator:
        if self._wrappers and not isinstance(env, gymnasium.Env | VectorEnv):
            raise InputError(f"wrappers require a Gymnasium env; got {type(env).__name__}.")
        for wrapper in self._wrappers:
            env = apply_wrapper(env, wrapper, self._import_scope)
        simulator = adapt_simulator(env)
        if self._max_episode_steps not in (None, simulator.max_episode_steps):
            simulator.imposed_time_limit = self._max_episode_steps
        return simulator

    def _read_spaces(self, env: Env) -> None:
        names = self._observation_keys
        self.action_layout: ActionLayout
        if isinstance(env, EnvBase):
            validate_torchrl_keys(env)
            validate_wrapped_vector_env(env)
            fields = rename_reserved_keys(get_observation_fields(env.observation_spec))
            self.fields = select_fields(fields, names) if names else fields
            if self._action_bounds:
                self.box = ActionBox(narrow_action_space(get_action_space(env), self._action_bounds))
            else:
                self.box = ActionBox(env.full_action_spec, get_batch_shape(env.observation_spec))
            self.action_layout = {"shape": list(self.box.shape), "dtype": "float32"}
            self.env_count = env.batch_size.numel()
            return
        prefix, self.env_count = ("single_", env.num_envs) if isinstance(env, VectorEnv | Simulator) else ("", 1)
        observation_space, action_space = (
            _get_space(env, f"{prefix}{kind}_space") for kind in ("observation", "action")
        )
        if isinstance(env, Simulator):
            action_space = narrow_action_space(action_space, self._action_bounds or env.get_default_action_bounds())
        self.fields = get_observation_fields(observation_space, names)
        self.action_layout = get_action_layout(action_space)
        self.box = ActionBox(flatten_action_space(action_space))

    def _create_envs(self, count: int, process_count: int) -> list[Any]:
        """Construct `count` instances, and extrapolate their memory use from the first few."""
        envs, process = [self.create_env()], psutil.Process()
        initial_bytes, available_bytes = process.memory_info().rss, get_available_memory()
        try:
            while len(envs) < count:
                envs.append(self.create_env())
                used_bytes = process.memory_info().rss - initial_bytes
                required_bytes = used_bytes / (len(envs) - 1) * (count - 1) * process_count
                if used_bytes >= _MIN_MEASURED_BYTES and required_bytes > available_bytes:
                    raise MemoryError(
                        f"about {required_bytes / 1e9:.1f} GB needed, {available_bytes / 1e9:.1f} GB free"
                    )
        except Exception as error:
            _close_envs(envs)
            reason = error if isinstance(error, InputError) else summarize_error(error)
            raise InputError(f"Lower num_envs: stopped after {len(envs):,} instances. {reason}") from error
        return envs


def make_env(env: EnvLike, *, num_envs: int = 1, seed: int | None = None, **env_kwargs: Any) -> EnvBase:
    """Return a TorchRL env with validated float32 observations, and true transitions for any `num_envs`.

    `env` is a Gymnasium id, a Gymnasium or TorchRL env, or a function that builds one.

    >>> make_env("Pendulum-v1", num_envs=2, seed=0).rollout(3)["observation"].shape
    torch.Size([2, 3, 3])
    """
    torchrl_env = EnvFactory(env, env_kwargs).create_torchrl_env(num_envs)
    if seed is not None:
        torchrl_env.set_seed(seed)
    return torchrl_env


def is_env_instance(env: object) -> bool:
    return isinstance(env, Env) or has_batch_interface(env)


def _get_env_name(env: Any) -> str:
    if isinstance(env, Simulator):
        return _get_env_name(env.env) if hasattr(env, "env") else type(env).__name__
    if isinstance(env, EnvBase):
        return type(get_base_env(env)).__name__
    return env.spec.id if getattr(env, "spec", None) else type(getattr(env, "unwrapped", env)).__name__


def _get_space(env: Any, attribute: str) -> gymnasium.Space:
    if not isinstance(space := getattr(env, attribute, None), gymnasium.Space):
        raise EnvContractError(f"The env's {attribute} must be a Gymnasium space; got {type(space).__name__}.")
    return space


def _close_envs(envs: Sequence[Any]) -> None:
    for env in envs:
        env.close(raise_if_closed=False) if isinstance(env, EnvBase) else env.close()
