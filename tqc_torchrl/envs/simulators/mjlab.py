"""mjlab's manager-based envs. Importing this module does not import mjlab."""

import io
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import torch
from gymnasium.vector import AutoresetMode
from torch import Tensor

from tqc_torchrl.envs.simulators.base import Simulator, SimulatorStep, create_box, reduce_warp_logging
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra

# mjlab's action scales assume PPO's initial policy, a standard normal.
_MAX_JOINT_ACTION = 3.0


class MjlabSimulator(Simulator):
    """Resets finished envs itself, because mjlab's automatic reset overwrites their final observations."""

    autoreset_mode = AutoresetMode.DISABLED

    def __init__(self, env: Any) -> None:
        self.env, self.num_envs, self.max_episode_steps = env, env.num_envs, env.max_episode_length or None
        self.single_action_space = create_box(env.single_action_space.shape)
        limits = torch.cat([_get_action_limits(env, name) for name in env.action_manager.active_terms])
        self.default_action_bounds = (-limits).tolist(), limits.tolist()
        self._read_observation_layout(env.reset()[0])

    def reset(self, seed: int) -> Any:
        with redirect_stdout(io.StringIO()):
            return self.env.reset(seed=seed)[0]

    def step(self, action: Tensor) -> SimulatorStep:
        config = self.env.cfg
        auto_reset, config.auto_reset = config.auto_reset, False
        try:
            observation, reward, terminated, truncated, info = self.env.step(action)
            return SimulatorStep(observation, reward, terminated, truncated, info=info)
        finally:
            config.auto_reset = auto_reset

    def reset_envs(self, mask: Tensor) -> Any:
        env_ids = mask.nonzero()[:, 0]  # mjlab's own step waits for the device in the same way.
        return self.env.reset(env_ids=env_ids)[0] if len(env_ids) else None

    def close(self) -> None:
        self.env.close()


def list_tasks() -> list[str]:
    require_extra("mjlab", "mjlab")
    from mjlab.tasks import registry

    reduce_warp_logging()
    return registry.list_tasks()


def load_task(
    task: str, env_count: int, device: torch.device, max_episode_steps: int | None, overrides: Mapping[str, Any]
) -> MjlabSimulator:
    """`overrides` replace attributes of the task's config, with dicts for nested ones. ``play`` selects that config."""
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks import registry

    config = registry.load_env_cfg(task, play=overrides.get("play", False))
    config.scene.num_envs = env_count
    _apply_overrides(config, {name: value for name, value in overrides.items() if name != "play"})
    if max_episode_steps:  # mjlab rounds the number of steps up.
        config.episode_length_s = (max_episode_steps - 0.5) * config.sim.mujoco.timestep * config.decimation
    with redirect_stdout(io.StringIO()):  # It prints a table for each of its managers.
        return MjlabSimulator(ManagerBasedRlEnv(config, device=str(device)))


def _apply_overrides(config: Any, overrides: Mapping[str, Any]) -> None:
    entries = config if isinstance(config, dict) else vars(config)
    for name, value in overrides.items():
        if name not in entries:
            raise InputError(f"env_kwargs: mjlab's {type(config).__name__} has no {name!r}; it has {list(entries)}.")
        if isinstance(value, Mapping):
            _apply_overrides(entries[name], value)
        else:
            entries[name] = value


def _get_action_limits(env: Any, term_name: str) -> Tensor:
    """Return the largest useful magnitude of each action of a term. The action 0 stays the default pose."""
    from mjlab.envs.mdp.actions import JointPositionAction

    term = env.action_manager.get_term(term_name)
    if not isinstance(term, JointPositionAction):
        return torch.ones(term.action_dim)
    low, high = env.scene[term.cfg.entity_name].data.joint_pos_limits[:, term.target_ids].unbind(-1)
    limits = torch.maximum(high - term.offset, term.offset - low) / term.scale
    return limits[0].abs().nan_to_num(_MAX_JOINT_ACTION).clamp_max(_MAX_JOINT_ACTION).cpu()
