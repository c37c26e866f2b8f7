"""Episode returns, lengths and `info` values of the training envs, accumulated on the rollouts' device."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from tqc_torchrl.rollouts import DONE, ENV_INDEX, EPISODE_MASK, INFO_VALUES, IS_INIT, MASK, REWARD


class EpisodeStatistics:
    """Keeps the returns of the last `window_size` episodes, and totals since `pop_means`.

    An episode that `IS_INIT` interrupts is not counted. `record_rollout` makes no host read.
    """

    def __init__(self, env_count: int, window_size: int, info_keys: Sequence[str] = ()) -> None:
        self.window_size, self.info_keys = window_size, info_keys
        self.info_columns = [f"{prefix}/{key}" for prefix in ("info", "final_info") for key in info_keys]
        self._state = {
            "running_returns": torch.zeros(env_count, dtype=torch.float64),
            # A ring, whose extra last slot absorbs the steps that end no episode.
            "recent_returns": torch.zeros(window_size + 1, dtype=torch.float64),
            "episode_count": torch.zeros((), dtype=torch.int64),
            "unreported_count": torch.zeros((), dtype=torch.int64),
            "unreported_sum": torch.zeros((), dtype=torch.float64),
            "running_lengths": torch.zeros(env_count, dtype=torch.float64),
            # The sums and the counts of the episode length and of each of `info_columns`.
            "totals": torch.zeros(2, 1 + len(self.info_columns), dtype=torch.float64),
        }

    def record_rollout(self, rollout: TensorDictBase) -> None:
        reward, done, is_start = (rollout.get(key).squeeze(-1) for key in (REWARD, DONE, IS_INIT))
        if reward.device != self._state["running_returns"].device:
            self._state = {name: tensor.to(reward.device) for name, tensor in self._state.items()}
        increments, info_values = torch.stack([reward, torch.ones_like(reward)]), rollout.get(INFO_VALUES, None)
        if (mask := rollout.get(EPISODE_MASK, rollout.get(MASK, None))) is not None:
            increments, done, is_start = torch.where(mask, increments, 0), done & mask, is_start & mask
        state, env_index = self._state, rollout.get(ENV_INDEX)[:, 0]
        initial_sums = torch.stack([state["running_returns"], state["running_lengths"]])[:, env_index]
        returns, lengths = sums = _accumulate_per_episode(increments, done, is_start, initial_sums)
        open_sums = sums[..., -1].masked_fill(done[:, -1], 0)
        state["running_returns"][env_index], state["running_lengths"][env_index] = open_sums

        values = lengths.where(done, math.nan).unsqueeze(-1)
        if info_values is not None:
            step_values = info_values if mask is None else info_values.where(mask.unsqueeze(-1), math.nan)
            values = torch.cat([values, step_values, step_values.where(done.unsqueeze(-1), math.nan)], -1)
        state["totals"][:, : values.shape[-1]] += torch.stack([values.nansum((0, 1)), (~values.isnan()).sum((0, 1))])

        returns, done = returns.flatten(), done.flatten()
        positions = done.cumsum(0)
        count = positions[-1]
        is_recent = done & (positions > count - self.window_size)
        slots = (state["episode_count"] + positions - 1) % self.window_size
        state["recent_returns"].scatter_(0, slots.masked_fill_(~is_recent, self.window_size), returns)
        state["episode_count"] += count
        state["unreported_count"] += count
        state["unreported_sum"] += returns.masked_fill(~done, 0).sum()

    def get_recent_returns(self) -> list[float]:
        return self._state["recent_returns"][:-1].tolist()[: int(self._state["episode_count"].cpu().numpy())]

    def pop_means(self) -> dict[str, float]:
        """Return the means since the last call, by column. Those without a value are omitted."""
        tensors = [self._state[name] for name in ("unreported_sum", "unreported_count", "totals")]
        sums, counts = torch.cat([torch.stack(tensors[:2]).unsqueeze(1), tensors[2]], 1).numpy(force=True).tolist()
        for tensor in tensors:
            tensor.zero_()
        names = ("train_return", "episode_length", *self.info_columns)
        return {name: total / count for name, total, count in zip(names, sums, counts, strict=True) if count}

    def state_dict(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self._state.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Entries that are missing, or sized for another number of envs, start from zero."""
        saved = {name: torch.as_tensor(value, dtype=self._state[name].dtype) for name, value in state_dict.items()}
        self._state |= {name: tensor for name, tensor in saved.items() if tensor.shape == self._state[name].shape}
        if self._state["recent_returns"] is not saved.get("recent_returns"):
            self._state["episode_count"].zero_()
        if "running_lengths" not in saved:  # An older format: the lengths of the open episodes are unknown.
            self._state["running_lengths"].fill_(math.nan)


def _accumulate_per_episode(increments: Tensor, done: Tensor, is_start: Tensor, initial_sums: Tensor) -> Tensor:
    """Return, for each step, the sums of the ``[quantity, env, time]`` `increments` since its episode began."""
    totals = increments.cumsum(-1, dtype=torch.float64)
    is_start = torch.cat([is_start[:, :1], is_start[:, 1:] | done[:, :-1]], 1)
    start_index = torch.where(is_start, torch.arange(done.shape[1], device=done.device), -1).cummax(1).values
    totals_before_start = (totals - increments).gather(-1, start_index.clamp_min(0).expand_as(totals))
    return totals - torch.where(start_index < 0, -initial_sums.unsqueeze(-1), totals_before_start)
