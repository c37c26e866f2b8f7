"""Batched tensor envs with the reset conventions of Isaac Lab, ManiSkill and Gymnasium, and a check of replay."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

TIME_LIMIT = 7


def get_terminal_step(env_id, episode):
    """The step at which an episode terminates, unless `TIME_LIMIT` comes first."""
    return 1 + (env_id + 3 * episode) % 11


def get_reward(env_id, step):
    return step + (env_id % 5) / 8


class CountingBatch(gymnasium.Env):
    """Observes (env id, episode, step, last action), and never resets itself. Like a simulator, it reuses tensors.

    The env `nan_env` has a NaN observation from step 2 of its second episode until that episode ends.
    """

    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012
    instance_count = 0

    def __init__(self, num_envs=8, device="cpu", nan_env=-1):
        CountingBatch.instance_count += 1
        self.num_envs, self.device, self.nan_env, self.is_closed = num_envs, device, nan_env, False
        box = spaces.Box(-np.inf, np.inf, (4,))
        self.single_observation_space = spaces.Dict(policy=box, critic=box)
        self.single_action_space = spaces.Box(-np.inf, np.inf, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.state = torch.zeros(num_envs, 4, device=device)
        self.state[:, 0] = torch.arange(num_envs)
        self.observation = {"policy": self.state.clone(), "critic": self.state.clone()}
        self.reward = torch.zeros(num_envs, device=device)
        self.terminated, self.truncated = torch.zeros(2, num_envs, dtype=torch.bool, device=device)
        self.has_finite_actions = torch.ones((), dtype=torch.bool, device=device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.state[:, 1] = -1
        return self.reset_rows((options or {}).get("reset_mask", torch.ones_like(self.terminated))), {}

    def step(self, action):
        self.has_finite_actions &= action.isfinite().all()
        env_id, episode, step, last_action = self.state.unbind(1)
        step += 1
        last_action.copy_(action[:, 0])
        action.fill_(-99)
        self.reward.copy_(get_reward(env_id, step))
        self.terminated.copy_((step >= get_terminal_step(env_id, episode)) & (env_id != self.nan_env))
        self.truncated.copy_(step >= TIME_LIMIT)
        return self.observe(), self.reward, self.terminated, self.truncated, {}

    def reset_rows(self, mask):
        self.state[:, 1] += mask
        self.state[:, 2:] *= ~mask[:, None]
        return self.observe()

    def observe(self):
        env_id, episode, step, _ = self.state.unbind(1)
        is_nan = (env_id == self.nan_env) & (episode == 1) & (step >= 2)
        self.observation["policy"].copy_(self.state.masked_fill(is_nan[:, None], torch.nan))
        self.observation["critic"].copy_(-self.state)
        return dict(self.observation)

    def copy_observation(self):
        return {name: tensor.clone() for name, tensor in self.observation.items()}

    def close(self):
        self.is_closed = True


class IsaacLab2Batch(CountingBatch):
    """Isaac Lab 2's `ManagerBasedRLEnv.step`: a same-step reset that loses the final observation, and no metadata."""

    metadata = {"render_modes": []}  # noqa: RUF012
    max_episode_length = TIME_LIMIT

    def step(self, action):
        super().step(action)
        extras = self.get_extras()
        return self.reset_rows(self.terminated | self.truncated), self.reward, self.terminated, self.truncated, extras

    def get_extras(self):
        return {}


class IsaacLab3Batch(IsaacLab2Batch):
    """Isaac Lab 3 adds ``extras["final_obs"]`` if `cfg.compute_final_obs`, which is off by default."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012

    def __init__(self, num_envs=8, device="cpu", nan_env=-1, cfg=None):
        super().__init__(cfg.num_envs if cfg else num_envs, device, nan_env)
        self.cfg = SimpleNamespace(compute_final_obs=False)

    def get_extras(self):
        return {"final_obs": self.copy_observation()} if self.cfg.compute_final_obs else {}


class ManiSkillBatch(CountingBatch):
    """ManiSkill's `BaseEnv`: no automatic reset, whatever its metadata says, and partial resets by ``env_idx``."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012
    elapsed_steps = property(lambda self: self.state[:, 2].int())

    def reset(self, *, seed=None, options=None):
        mask = torch.zeros_like(self.terminated)
        mask[(options or {}).get("env_idx", slice(None))] = True
        return super().reset(seed=seed, options={"reset_mask": mask})


class ManiSkillVectorBatch(ManiSkillBatch):
    """`ManiSkillVectorEnv`: a same-step reset, with ``final_observation`` and ``final_info``."""

    auto_reset = True

    def step(self, action):
        super().step(action)
        info = {"final_observation": self.copy_observation(), "final_info": {"success": self.terminated.clone()}}
        return self.reset_rows(self.terminated | self.truncated), self.reward, self.terminated, self.truncated, info


class NextStepBatch(CountingBatch):
    """Gymnasium's default: the step after the last of an episode only resets."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def reset(self, **keywords):
        self.terminated.zero_(), self.truncated.zero_()
        return super().reset(**keywords)

    def step(self, action):
        was_done = self.terminated | self.truncated
        super().step(action)
        for column in (self.reward, self.terminated, self.truncated):
            column.masked_fill_(was_done, 0)
        return self.reset_rows(was_done), self.reward, self.terminated, self.truncated, {}


class PointBatch(gymnasium.Env):
    """Moves points toward the origin, and leaves its time limit to `gymnasium.make`."""

    def __init__(self, num_envs=8):
        self.num_envs, self.generator = num_envs, torch.Generator()
        self.observation_space = self.action_space = spaces.Box(-np.inf, np.inf, (num_envs, 2))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.position = torch.randn(self.num_envs, 2, generator=self.generator)
        return self.position, {}

    def step(self, action):
        self.position, never = 0.9 * self.position + 0.3 * action, torch.zeros(self.num_envs, dtype=torch.bool)
        return self.position, -self.position.norm(dim=1), never, never, {}


gymnasium.register("CountingBatch-v0", IsaacLab2Batch)
gymnasium.register("PointBatch-v0", PointBatch, max_episode_steps=10)


def count_false_transitions(batch, gamma, n_step, nan_env=-1):
    """Counts the n-step transitions in `batch` that the counting envs cannot have produced."""
    env_id, episode, step, _ = batch["policy"].unbind(1)
    step_count, terminated = batch["steps_to_next_obs"][:, 0], batch["next", "terminated"][:, 0]
    last_step, final = step + step_count, batch["next", "policy"]
    offsets = torch.arange(n_step)
    rewards = (
        get_reward(env_id[:, None], step[:, None] + 1 + offsets) * gamma**offsets * (offsets < step_count[:, None])
    )
    has_true_next = (final[:, :3] == torch.stack([env_id, episode, last_step], 1)).all(1)
    has_true_next &= (final == -batch["next", "critic"]).all(1)
    has_true_next &= (step_count > 1) | (final[:, 3] == batch["action"][:, 0])
    is_true = (batch["policy"] == -batch["critic"]).all(1) & (last_step <= TIME_LIMIT)
    is_true &= has_true_next | (terminated & final.isnan().all(1))
    is_true &= torch.isclose(rewards.sum(1), batch["next", "reward"][:, 0])
    is_true &= ~terminated | (last_step == get_terminal_step(env_id, episode))
    is_true &= terminated | (last_step < get_terminal_step(env_id, episode)) | (env_id == nan_env)
    return int((~is_true).sum())
