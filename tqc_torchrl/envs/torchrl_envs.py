"""TorchRL envs: stepping them as an `EnvGroup`, and wrapping Gymnasium envs as TorchRL envs."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torchrl.data import Composite
from torchrl.envs import EnvBase, GymWrapper, TransformedEnv

from tqc_torchrl.envs.actions import get_action_layout, to_env_action
from tqc_torchrl.envs.autoreset import get_autoreset_mode
from tqc_torchrl.envs.info_values import read_info_tensor
from tqc_torchrl.envs.validation import (
    ObservationReader,
    read_flags,
    read_success,
    reset_env,
    step_single_env,
    validate_array,
)
from tqc_torchrl.envs.vector import EnvGroup, Step
from tqc_torchrl.errors import InputError
from tqc_torchrl.modules.action_box import ActionBox
from tqc_torchrl.private_api import get_wrapped_env, has_native_autoreset
from tqc_torchrl.specs import Field


class TorchRLGroup(EnvGroup):
    """A TorchRL env with any batch shape."""

    def __init__(self, env: EnvBase, fields: Sequence[Field], box: ActionBox, owns_envs: bool) -> None:
        super().__init__(fields, box, env.batch_size.numel(), owns_envs)
        self.env, self._batch_shape = env, tuple(env.batch_size)
        self._action_spec = env.full_action_spec[env.action_key]
        self._state: Any = None
        # Other envs are reset only after their result is copied, because a reset may overwrite their tensors.
        overrides_reset = type(env).step_and_maybe_reset is not EnvBase.step_and_maybe_reset
        self._resets_within_step = overrides_reset or has_native_autoreset(env)

    def _reset_all(self, seed: int) -> None:
        self.env.set_seed(seed)
        self._set_state(self.env.reset())

    def _step_all(self, actions: np.ndarray, is_blocked: np.ndarray) -> Step:
        spec, shape = self._action_spec, self._batch_shape
        self._state["action"] = torch.tensor(actions).to(spec.device, spec.dtype).reshape(spec.shape)
        if self._resets_within_step:
            transition, self._state = self.env.step_and_maybe_reset(self._state)
        else:
            transition = self.env.step(self._state)
            self._state = self.env.step_mdp(transition)
        result = transition["next"]
        self.observation = next_observation = self._reader.read_batch(result, shape)
        reward = validate_array(result["reward"], shape, "reward").astype(float).reshape(-1)
        terminated, done = (read_flags(result[key], shape, key).reshape(-1) for key in ("terminated", "done"))
        success, info_values = self._all_nan, None
        if self.info_keys:
            info_values = read_info_tensor(result, self.info_keys, [self.env_count], torch.device("cpu")).numpy()
        if done.any():
            success, rows = success.copy(), result.select("is_success", "success", strict=False).reshape(-1)
            success[done] = [read_success(rows[index].to_dict()) for index in np.flatnonzero(done).tolist()]
            self._set_state(self._state if self._resets_within_step else self.env.maybe_reset(self._state))
        step = self._create_step(next_observation, reward, terminated, done & ~terminated, success)
        step.info_values = info_values
        return step

    def _reset_selected(self, mask: np.ndarray) -> bool:
        done = self._state["done"]
        self._state["_reset"] = torch.from_numpy(mask).to(done.device).reshape(done.shape)
        self._set_state(self.env.reset(self._state))
        return True

    def _close_envs(self) -> None:
        self.env.close(raise_if_closed=False)

    def _set_state(self, state: Any) -> None:
        self._state, self.observation = state, self._reader.read_batch(state, self._batch_shape)


def wrap_for_torchrl(env: gymnasium.Env, fields: Sequence[Field], box: ActionBox, owns_env: bool) -> EnvBase:
    """Return `env` as a TorchRL env with one validated key per field and one float32 action."""
    wrapped_env = _FlatEnvWrapper(_FlatEnv(env, fields, box, owns_env), device="cpu")
    # GymWrapper adds a dimension to scalars, which the networks do not expect.
    wrapped_env.action_spec = wrapped_env.action_spec.reshape(box.shape)
    specs = dict(wrapped_env.observation_spec.items())
    specs.setdefault("state", specs.get("observation"))
    wrapped_env.observation_spec = Composite({field.key: specs[field.key].reshape(field.shape) for field in fields})
    return wrapped_env


def get_base_env(env: Any) -> Any:
    while isinstance(env, TransformedEnv):
        env = env.base_env
    return env


def validate_torchrl_keys(env: EnvBase) -> None:
    if env.action_keys != ["action"] or env.reward_keys != ["reward"] or "done" not in env.done_keys:
        raise InputError(
            f"The env must have one 'action', one 'reward' and a 'done' at its top level; it has {env.action_keys}, "
            f"{env.reward_keys} and {env.done_keys}. Use RenameTransform, or compose TQCLoss into your own loop."
        )


def validate_wrapped_vector_env(env: Any) -> None:
    """Reject the vector envs whose autoreset steps or reused arrays `GymWrapper` records as transitions."""
    base_env = get_base_env(env)
    vector_env = get_wrapped_env(base_env) if isinstance(base_env, GymWrapper) else None
    if isinstance(vector_env, VectorEnv) and (
        get_autoreset_mode(vector_env) in (None, AutoresetMode.NEXT_STEP)
        or not getattr(vector_env.unwrapped, "copy", True)
    ):
        raise InputError(
            "GymEnv(num_envs=...), and GymWrapper on a next-step or copy=False vector env, give false transitions. "
            "Use make_env(id, num_envs=...), or pass the Gymnasium env or its id itself."
        )


class _FlatEnvWrapper(GymWrapper):
    """Keeps the key "state", which `GymWrapper` renames to "observation"."""

    def read_obs(self, observations: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(array) for key, array in observations.items()}


class _FlatEnv(gymnasium.Wrapper):
    """Takes one flat action, and returns a dict with a validated copy of each field."""

    def __init__(self, env: gymnasium.Env, fields: Sequence[Field], box: ActionBox, owns_env: bool) -> None:
        super().__init__(env)
        self._keys, self._reader = [str(field.key) for field in fields], ObservationReader(fields, 1)
        self._layout, self._action_shape, self._owns_env = get_action_layout(env.action_space), box.shape, owns_env
        self.action_space = spaces.Box(box.low.view(box.shape).numpy(), box.high.view(box.shape).numpy())
        self.observation_space = spaces.Dict({str(field.key): _create_field_space(field) for field in fields})

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = reset_env(self.env, **keywords)
        return self._read_observation(observation), info

    def step(self, action: Any) -> Any:
        env_action = to_env_action(self._layout, np.reshape(action, self._action_shape))
        observation, *other_values = step_single_env(self.env, env_action)
        return self._read_observation(observation), *other_values

    def close(self) -> None:
        if self._owns_env:  # GymWrapper also calls this when it is garbage-collected.
            self.env.close()

    def _read_observation(self, observation: Any) -> dict[str, np.ndarray]:
        arrays = self._reader.allocate()
        self._reader.write_row(arrays, 0, observation)
        return {key: array[0, ...] for key, array in zip(self._keys, arrays, strict=True)}


def _create_field_space(field: Field) -> spaces.Box:
    if field.counts:
        return spaces.Box(min(field.starts), max(np.add(field.starts, field.counts)) - 1, field.shape, np.int64)
    low, high = (0, 255) if field.dtype == "uint8" else (-np.inf, np.inf)
    return spaces.Box(low, high, field.shape, np.dtype(field.dtype).type)
