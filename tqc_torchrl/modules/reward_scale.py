"""Reward normalization. `normalization` explains the array library argument `xp`."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor, nn

from tqc_torchrl import defaults
from tqc_torchrl.modules.normalization import (
    Array,
    RunningMoments,
    accumulate_moments,
    convert_tensor,
    estimate_initial_limit,
)
from tqc_torchrl.rollouts import ENV_INDEX, IS_INIT, MASK, TRAJECTORY_ID

_OUTLIER_RATIO = 50  # A return sums many rewards, so it tolerates a larger one.
_MAX_SCALED_RETURN = 5.0
_MAX_GROWTH_FACTOR = 2
_ENTROPY_MARGIN = 1.0
_MIN_DEVICE_ENV_CAPACITY = 1 << 16


class RewardScale(RunningMoments):
    """A reward divisor that keeps returns near 1 in any units (Lee et al., 2025, arXiv 2502.15280).

    It is the standard deviation of the running discounted return, or a fifth of that return's largest magnitude
    if that is greater. It is 1 until a nonzero reward is observed. One batch can at most double the largest
    magnitude, so an outlier has a bounded effect, while large rewards that recur soon determine the divisor.

    >>> from tensordict import TensorDict
    >>> scale, next_step = RewardScale(), {"reward": torch.tensor([[50.0]]), "done": torch.tensor([[True]])}
    >>> scale.observe(TensorDict(next=next_step, batch_size=1))
    >>> scale.value
    tensor(10.)
    """

    max_abs_return: Tensor
    min_reward: Tensor
    max_reward: Tensor
    value: Tensor
    host_only_attributes = (*RunningMoments.host_only_attributes, "_returns")

    def __init__(self, gamma: float = defaults.GAMMA) -> None:
        super().__init__(1)
        self.gamma = gamma
        self.register_buffer("max_abs_return", torch.zeros((), dtype=torch.float64))
        self.register_buffer("min_reward", torch.zeros(()))
        self.register_buffer("max_reward", torch.zeros(()))
        self.register_buffer("value", torch.ones(()))
        self._returns = DiscountedReturns()

    def observe(
        self, rollout: TensorDictBase, *, reward_key: NestedKey = "reward", done_key: NestedKey = "done"
    ) -> None:
        """Update the scale from newly collected steps, of shape ``[*envs, time]`` and in time order.

        ``("collector", "env_index")`` or ``("collector", "traj_ids")``, if present, tells the episodes apart.
        Steps whose ``("collector", "mask")`` is false are ignored, and ``"is_init"`` starts a new episode.
        """
        reward = rollout.get(("next", reward_key))
        if not reward.numel():
            return
        env_index = rollout.get(ENV_INDEX, None)
        is_by_env = env_index is not None and rollout.ndim > 1
        episode_ids = None if is_by_env else rollout.get(TRAJECTORY_ID, env_index)
        shape = (-1, rollout.shape[-1] if rollout.ndim else 1)
        with self._edit_statistics(reward.is_cpu or episode_ids is not None) as (xp, state):

            def read(tensor: Tensor | None, dtype: Any) -> Array:
                return None if tensor is None else convert_tensor(xp, tensor, dtype).reshape(shape)

            rewards, is_valid = read(reward, xp.float64), read(rollout.get(MASK, None), xp.bool)
            is_init, continues = read(rollout.get(IS_INIT, None), xp.bool), ~read(rollout["next", done_key], xp.bool)
            discounts = xp.full_like(rewards, self.gamma)
            if is_init is not None:
                discounts = discounts * ~is_init
            if is_valid is not None:
                rewards, discounts = xp.where(is_valid, rewards, 0.0), xp.where(is_valid, discounts, 1.0)
                continues = continues | ~is_valid

            reward_limit, return_limit = self._compute_limits(xp, state, rewards)
            steps = _clip_magnitude(xp, rewards, reward_limit), discounts, continues
            if episode_ids is None:
                returns = self._returns.advance_envs(xp, read(env_index, xp.int64), *steps, return_limit)
            else:
                returns = self._returns.advance_episodes(read(episode_ids, np.int64), *steps, return_limit)
            self._update_value(xp, state, rewards, _clip_magnitude(xp, returns, return_limit), is_valid)

    def clamp_atoms(self, atoms: Tensor, rewards: Tensor, gamma: Tensor) -> Tensor:
        """Clamp scaled `atoms` to the returns that the minimum and maximum reward allow.

        The batch's `rewards` widen the range, because relabeled rewards were never observed.
        """
        entropy_margin = torch.where(self.count > 0, _ENTROPY_MARGIN, torch.inf)
        scaled_horizon = 1 / (1 - gamma).clamp_min(1e-9) / self.value
        minimum = self.min_reward.minimum(rewards.min()) * scaled_horizon - entropy_margin
        maximum = self.max_reward.maximum(rewards.max()) * scaled_horizon + entropy_margin
        return atoms.clamp(minimum.to(atoms.dtype), maximum.to(atoms.dtype))

    def get_extra_state(self) -> dict[str, Tensor]:
        return self._returns.state_dict()

    def set_extra_state(self, state: dict[Any, Any]) -> None:
        self._returns.load_state_dict(state)

    @staticmethod
    def _compute_limits(xp: Any, state: SimpleNamespace, rewards: Array) -> tuple[Array, Array]:
        """Return the magnitudes at which this batch's rewards and returns are clipped."""
        has_scale, return_limit = state.max_abs_return > 0, _MAX_GROWTH_FACTOR * state.max_abs_return
        reward_limit = return_limit + state.max_abs_return
        if xp is np and has_scale:
            return reward_limit, return_limit
        # The first nonzero reward cannot be told from an outlier, so it is held out until a second one arrives.
        held_out = xp.maximum(-state.min_reward, state.max_reward).reshape(1)
        initial_limit = estimate_initial_limit(xp, xp.concatenate([held_out, abs(rewards).reshape(-1)]), _OUTLIER_RATIO)
        return xp.where(has_scale, reward_limit, initial_limit), xp.where(has_scale, return_limit, xp.inf)

    @staticmethod
    def _update_value(xp: Any, state: SimpleNamespace, rewards: Array, returns: Array, is_valid: Array | None) -> None:
        is_valid = None if is_valid is None else is_valid.reshape(-1, 1)
        accumulate_moments(state, returns.reshape(-1, 1) - state.mean, is_valid)
        state.max_abs_return[...] = xp.maximum(state.max_abs_return, abs(returns).max())
        state.min_reward[...] = xp.minimum(state.min_reward, rewards.min())
        state.max_reward[...] = xp.maximum(state.max_reward, rewards.max())
        scale = xp.maximum(xp.sqrt(state.variance[0]), state.max_abs_return / _MAX_SCALED_RETURN)
        scale = scale + (scale == 0) * xp.maximum(-state.min_reward, state.max_reward) / _MAX_SCALED_RETURN
        state.value[...] = scale + (scale == 0)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        for old, new in {
            "largest": "max_abs_return",
            "worst_reward": "min_reward",
            "best_reward": "max_reward",
        }.items():
            if prefix + old in state_dict:
                state_dict[prefix + new] = state_dict.pop(prefix + old)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class DiscountedReturns:
    """The running discounted return of each unfinished episode, by env index or by episode id.

    Both methods take ``[env, time]`` arrays and compute ``returns[t] = discounts[t] * carry[t - 1] + rewards[t]``,
    where ``carry[t] = continues[t] * returns[t]``. The carry into the next call is clipped to ``±limit``.
    """

    _env_returns: Tensor
    _episode_ids: np.ndarray
    _episode_returns: np.ndarray

    def __init__(self) -> None:
        self.load_state_dict({})

    def advance_envs(
        self, xp: Any, env_index: Array | None, rewards: Array, discounts: Array, continues: Array, limit: Array
    ) -> Array:
        index, capacity = slice(len(rewards)), len(rewards)
        if env_index is not None:
            index = env_index[:, 0]
            # Reading the largest index from an accelerator would synchronize.
            capacity = int(index.max()) + 1 if xp is np else max(capacity, _MIN_DEVICE_ENV_CAPACITY)
        if capacity > len(self._env_returns):
            self._env_returns = nn.functional.pad(self._env_returns, (0, capacity - len(self._env_returns)))
        self._env_returns = self._env_returns.to("cpu" if xp is np else rewards.device)
        table = self._env_returns.numpy() if xp is np else self._env_returns
        returns = _scan_returns(xp, table[index], rewards, discounts, continues)
        table[index] = _clip_magnitude(xp, returns[:, -1] * continues[:, -1], limit)
        return returns

    def advance_episodes(
        self, episode_ids: Array, rewards: Array, discounts: Array, continues: Array, limit: Array
    ) -> Array:
        """Handle interleaved episodes on the host: a stable sort makes each contiguous, after its saved return."""
        saved_count = len(self._episode_ids)
        ids = np.append(self._episode_ids, episode_ids)
        order = ids.argsort(kind="stable")
        ids, padding = ids[order], np.ones(saved_count, bool)
        is_last = np.append(ids[1:] != ids[:-1], True)
        continues = np.append(padding, continues)[order]
        steps = np.append(self._episode_returns, rewards)[order], np.append(padding, discounts)[order]
        returns = _scan_returns(np, np.zeros(1), steps[0][None], steps[1][None], (continues & ~is_last)[None])[0]
        is_unfinished = is_last & continues
        self._episode_ids, self._episode_returns = ids[is_unfinished], returns[is_unfinished].clip(-limit, limit)
        return returns[order.argsort()][saved_count:]

    def state_dict(self) -> dict[str, Tensor]:
        return {
            "env_returns": torch.tensor(np.trim_zeros(self._env_returns.cpu().numpy(), "b")),
            "episode_ids": torch.tensor(self._episode_ids),
            "episode_returns": torch.tensor(self._episode_returns),
        }

    def load_state_dict(self, state: dict[Any, Any]) -> None:
        if "env_returns" not in state:  # Version 0.2 saved {episode id: return}, which identifies only a single env.
            returns = torch.tensor(list(state.values()), dtype=torch.float64, device="cpu")
            ids = torch.tensor(list(state), dtype=torch.int64, device="cpu")
            state = {"env_returns": returns[: len(state) == 1], "episode_ids": ids, "episode_returns": returns}
        self._env_returns = state["env_returns"].clone()
        self._episode_ids = state["episode_ids"].cpu().numpy().copy()
        self._episode_returns = state["episode_returns"].cpu().numpy().copy()


def _scan_returns(xp: Any, initial: Array, rewards: Array, discounts: Array, continues: Array) -> Array:
    """Solve the recurrence of `DiscountedReturns` with a parallel prefix scan, in log2(time) steps."""
    factors = xp.concatenate([discounts[:, :1], discounts[:, 1:] * continues[:, :-1]], 1)
    returns = xp.concatenate([rewards[:, :1] + discounts[:, :1] * initial[:, None], rewards[:, 1:]], 1)
    for level in range((returns.shape[1] - 1).bit_length()):
        stride = 1 << level
        returns[:, stride:] += factors[:, stride:] * returns[:, :-stride]
        factors[:, stride:] = factors[:, stride:] * factors[:, :-stride]
    return returns


def _clip_magnitude(xp: Any, values: Array, limit: Array) -> Array:
    return xp.minimum(xp.maximum(values, -limit), limit)
