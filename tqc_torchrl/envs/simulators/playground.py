"""MuJoCo Playground's envs, exchanging arrays through DLPack. Importing this module does not import JAX."""

import os
from collections import UserDict
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from tqc_torchrl.envs.simulators.base import Simulator, SimulatorStep, create_box, reduce_warp_logging
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra


class _LazyTensorDict(UserDict):
    """Converts a JAX array only when it is read. A robot task has dozens of metrics, which few runs log."""

    def __getitem__(self, key: str) -> Any:
        value = self.data[key]
        return _LazyTensorDict(value) if isinstance(value, Mapping) else torch.from_dlpack(value)


class PlaygroundSimulator(Simulator):
    """Batches the Playground env `env`, and adds a time limit and resets, all in one compiled function.

    A reset can cost hundreds of physics steps, so each env's initial state is redrawn once per time limit, and an
    episode that terminates sooner restarts from it. An env whose observation is not finite is truncated.
    """

    default_action_bounds = (-1.0, 1.0)

    def __init__(
        self,
        env: Any,
        num_envs: int,
        device: torch.device | str = "cpu",
        episode_length: int = 1_000,
        action_repeat: int = 1,
    ) -> None:
        import jax

        self.env, self.num_envs, self._jax, self._action_repeat = env, num_envs, jax, action_repeat
        self.max_episode_steps: int = max(1, episode_length // action_repeat)
        self.single_action_space = create_box((env.action_size,))
        self._jax_device = _get_jax_device(torch.device(device))
        self._draw_states = jax.jit(jax.vmap(self._reset_env))
        self._step_envs = jax.jit(jax.vmap(self._step_env))
        self._read_observation_layout(self.reset(0))

    def reset(self, seed: int) -> Any:
        jax = self._jax
        self._key, self._step_count = jax.device_put(jax.random.PRNGKey(seed), self._jax_device), 0
        self._state = self._initial_state = self._draw_initial_states()
        self._elapsed_steps = jax.numpy.zeros(self.num_envs, "int32", device=self._jax_device)
        return jax.tree.map(torch.from_dlpack, self._state.obs)

    def step(self, action: Tensor) -> SimulatorStep:
        jax_action = self._jax.dlpack.from_dlpack(action.contiguous())
        self._step_count += 1
        if self._step_count % self.max_episode_steps == 0:
            self._initial_state = self._draw_initial_states()
        # Holding the outputs until the next step keeps JAX from reusing their memory while torch still reads it.
        self._state, self._elapsed_steps, self._outputs = self._step_envs(
            self._state, self._elapsed_steps, jax_action, self._initial_state
        )
        tensors = self._jax.tree.map(torch.from_dlpack, self._outputs._replace(info=None))
        return tensors._replace(info=_LazyTensorDict(self._outputs.info))

    def _draw_initial_states(self) -> Any:
        self._key, key = self._jax.random.split(self._key)
        return self._draw_states(self._jax.random.split(key, self.num_envs))

    def _reset_env(self, key: Any) -> Any:
        with self._jax.default_matmul_precision("highest"):  # Playground advises against TF32 in the physics.
            return self._remove_weak_types(self.env.reset(key))

    def _step_env(self, state: Any, elapsed_steps: Any, action: Any, initial_state: Any) -> tuple[Any, Any, Any]:
        jax, jnp, reward, is_done = self._jax, self._jax.numpy, 0.0, False
        with jax.default_matmul_precision("highest"):
            for _ in range(self._action_repeat):
                state = self.env.step(state, action)
                reward, is_done = reward + jnp.where(is_done, 0, state.reward), is_done | (state.done > 0)
        is_finite = jnp.stack([jnp.isfinite(array).all() for array in jax.tree.leaves(state.obs)]).all()
        # The tasks also report a diverged simulation as done, but that is no terminal state.
        terminated = is_done & is_finite
        truncated = ~terminated & (~is_finite | (elapsed_steps + 1 >= self.max_episode_steps))
        must_reset = terminated | truncated
        # `Data.where` knows which of Warp's arrays all envs share.
        next_state = jax.tree.map(
            lambda initial, current: jnp.where(must_reset, initial, current),
            initial_state.replace(data=None),
            state.replace(data=None),
        ).replace(data=state.data.where(must_reset, initial_state.data))
        if "rng" in state.info:  # Otherwise episodes from one initial state would repeat their commands and noise.
            next_state.info["rng"] = state.info["rng"]
        columns: tuple[Any, Any, Any] = reward, terminated, truncated
        outputs = SimulatorStep(next_state.obs, *columns, state.obs, info=state.metrics)
        return self._remove_weak_types(next_state), jnp.where(must_reset, 0, elapsed_steps + 1), outputs

    def _remove_weak_types(self, state: Any) -> Any:
        """A state whose types differ between `reset` and `step` would compile the step twice."""
        return self._jax.tree.map(
            lambda array: self._jax.numpy.asarray(array, self._jax.numpy.result_type(array)), state
        )


def list_tasks() -> list[str]:
    require_extra("playground", "mujoco_playground")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The learner shares the GPU.
    from mujoco_playground import registry

    return list(registry.ALL_ENVS)


def load_task(
    task: str, env_count: int, device: torch.device, max_episode_steps: int | None, overrides: Mapping[str, Any]
) -> PlaygroundSimulator:
    """`overrides` replace entries of the task's config. ``impl`` selects the physics back end."""
    import jax
    from mujoco_playground import registry

    config = registry.get_default_config(task)
    config.impl = get_default_backend(device)
    try:
        config.lock().update_from_flattened_dict(dict(_flatten(overrides)))  # Unlocked, it accepts any key.
    except (KeyError, TypeError) as error:
        raise InputError(f"env_kwargs do not fit the config of {task}, which has {list(config)}: {error}") from error
    if config.impl == "warp":
        require_extra("playground", "warp")
        reduce_warp_logging()
    if max_episode_steps:
        config.episode_length = max_episode_steps * config.action_repeat
    with jax.default_device(_get_jax_device(device)):
        env = registry.load(task, config)
        return PlaygroundSimulator(env, env_count, device, config.episode_length, config.action_repeat)


def get_default_backend(device: torch.device) -> str:
    """Warp is Playground's own default, but is slow on a CPU."""
    return "warp" if device.type == "cuda" and find_spec("warp") else "jax"


def _flatten(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from _flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]


def _get_jax_device(device: torch.device) -> Any:
    import jax

    try:
        return jax.local_devices(backend=device.type)[device.index or 0]
    except (RuntimeError, IndexError) as error:
        raise InputError(f'JAX cannot use {device}. Install "jax[cuda13]" for it, or pass --device cpu.') from error
