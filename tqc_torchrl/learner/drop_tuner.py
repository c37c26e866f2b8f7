"""Self-tuning truncation, after Dorka et al. (Adaptively Calibrated Critics) and Kuznetsov et al. (2110.13523)."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tqc_torchrl.errors import InputError
from tqc_torchrl.objectives.loss import TQCLoss
from tqc_torchrl.objectives.returns import compute_soft_returns
from tqc_torchrl.rollouts import ENV_INDEX, IS_INIT, MASK, TRAJECTORY_ID, count_frames

_MAX_DROPPED_FRACTION = 1 / 3


class DropTuner:
    """Raises the loss's d while its critics overestimate recent returns, and lowers it while they underestimate.

    Every `interval` frames it measures the bias over the last `window` frames, and changes d by `rate` times the
    mean error divided by the mean absolute error, so the reward scale does not matter. d stays between 0 and a third
    of the quantiles, or its initial value if that is larger. `n_step` must match the replay's.

    >>> from tqc_torchrl import QuantileCritic, make_actor, make_env
    >>> env = make_env("Pendulum-v1")
    >>> loss = TQCLoss(make_actor(3, env.action_spec), QuantileCritic(3, env.action_spec, hidden_sizes=[32]))
    >>> DropTuner(loss, interval=100).observe(env.rollout(100, loss.actor_network))
    >>> loss.top_quantiles_to_drop_per_net  # An untrained critic predicts about 0, and every reward is negative.
    2.25
    """

    def __init__(
        self,
        loss: TQCLoss,
        *,
        target_bias: float = 0.0,
        n_step: int = 1,
        interval: int = 1_000,
        window: int = 3_000,
        rate: float = 0.25,
    ) -> None:
        if min(n_step, interval, window) < 1 or not rate > 0:
            raise InputError(
                f"n_step, interval and window must be >= 1 and rate > 0, got {n_step, interval, window, rate}."
            )
        self.loss, self.n_step, self.interval, self.window, self.rate = loss, n_step, interval, window, rate
        self.target_bias = target_bias
        self._initial_drop = loss.top_quantiles_to_drop_per_net
        self._recent_rollouts: list[TensorDictBase] = []  # Each is flattened, in collection order.
        self._new_frame_count = 0

    def observe(self, batch: TensorDictBase, synchronize: Callable[[], object] | None = None) -> None:
        """Records a rollout that the current policy has just collected, with time along the last dimension.

        `synchronize` is called before the critics are read, for a learner that updates them asynchronously.
        """
        frame_count = count_frames(batch)
        self._recent_rollouts.append(self._flatten_rollout(batch))
        self._new_frame_count += frame_count
        if self._new_frame_count >= self.interval:
            if synchronize is not None:
                synchronize()
            transitions = TensorDict.cat([rollout.to(self.loss.device) for rollout in self._recent_rollouts])
            transitions = transitions[transitions[MASK]][-max(self.window, frame_count) :].clone()
            self._recent_rollouts, self._new_frame_count = [transitions], 0
            self._adjust_drop(transitions)

    def state_dict(self) -> dict[str, Any]:
        return {
            "drop": self.loss.top_quantiles_to_drop_per_net,
            "recent_rollouts": [rollout.to_dict() for rollout in self._recent_rollouts],
            "new_frame_count": self._new_frame_count,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Also loads the layout of formats 1 and 2."""
        is_legacy = "recent" in state_dict
        self.loss.top_quantiles_to_drop_per_net = state_dict["drop"]
        self._new_frame_count = state_dict["new_rows" if is_legacy else "new_frame_count"]
        saved = state_dict["recent" if is_legacy else "recent_rollouts"]
        rollouts = [TensorDict(columns).auto_batch_size_(1) for columns in saved]
        if is_legacy:  # If an observation key has been renamed since, the window starts empty.
            rollouts = [rollout for rollout in rollouts if all(key in rollout for key in self.loss.in_keys)]
        self._recent_rollouts = [self._flatten_rollout(rollout) for rollout in rollouts]

    def _flatten_rollout(self, batch: TensorDictBase) -> TensorDictBase:
        """A flat copy of the loss's inputs, with defaults for the rollout keys that a user's batch lacks."""
        rollout = batch.select(*self.loss.in_keys, strict=False).detach()
        device = rollout[self.loss.tensor_keys.action].device
        if (env_indices := batch.get(ENV_INDEX, None)) is None:
            if (trajectory_ids := batch.get(TRAJECTORY_ID, None)) is not None:
                env_indices = -1 - trajectory_ids  # Each trajectory counts as an env that no rollout names.
            else:
                env_indices = torch.arange(batch.shape[:-1].numel(), device=device).view(*batch.shape[:-1], 1)
        is_valid = torch.ones(batch.shape, dtype=torch.bool, device=device)
        rollout[ENV_INDEX] = env_indices.expand(batch.shape)
        rollout[IS_INIT] = batch.get(IS_INIT, ~is_valid).reshape(*batch.shape, 1)
        rollout[MASK] = batch.get(MASK, is_valid)
        return rollout.reshape(-1, batch.shape[-1]).transpose(0, 1).reshape(-1).clone()

    def _find_episode_ends(self, transitions: TensorDictBase) -> Tensor:
        """Marks the last transition of each episode, in `transitions` that are sorted by env and then by time."""
        env_indices = transitions[ENV_INDEX]
        is_last = transitions["next", self.loss.tensor_keys.done].view(-1) | transitions[IS_INIT].view(-1).roll(-1)
        is_last |= env_indices != env_indices.roll(-1)
        # Successive `env.rollout` calls reset the env without setting any flag.
        for key, next_value in transitions["next"].items(include_nested=True, leaves_only=True):
            if (value := transitions.get(key, None)) is not None:
                is_last |= (next_value != value.roll(-1, 0)).reshape(len(is_last), -1).any(1)
        is_last[-1] = True
        return is_last

    @torch.no_grad()
    def _adjust_drop(self, transitions: TensorDictBase) -> None:
        loss, keys = self.loss, self.loss.tensor_keys
        transitions = transitions[transitions[ENV_INDEX].argsort(stable=True)]
        is_last = self._find_episode_ends(transitions)
        transitions = transitions.exclude(ENV_INDEX[0])
        quantiles = loss.quantiles(transitions)
        # Unfinished episodes bootstrap from the critics, so that a time limit does not count as bias.
        next_batch, entropy_bonus = loss.explore(transitions["next"])
        final_values = loss.quantiles(next_batch[is_last]).mean((0, -1)).tolist()
        rewards, bonuses = transitions["next", keys.reward].view(-1).tolist(), entropy_bonus.tolist()
        terminated, gamma = transitions["next", keys.terminated].view(-1).tolist(), float(loss.value_estimator.gamma)
        returns, observed_returns, start = [], [], 0
        for end, final_value in zip((is_last.nonzero().view(-1) + 1).tolist(), final_values, strict=True):
            bootstrap_value = None if terminated[end - 1] else final_value
            episode = rewards[start:end], [0, *bonuses[start:end]]
            episode_returns, bootstrap_weights = compute_soft_returns(*episode, bootstrap_value, gamma, self.n_step)
            returns.append(episode_returns)
            observed_returns.append(episode_returns - bootstrap_weights * final_value)
            start = end
        # The bootstrap value has the critics' own bias, so only the rest of a return can reveal it.
        target_error = self.target_bias * np.abs(np.concatenate(observed_returns)).mean()
        errors = quantiles.mean((0, -1)).cpu().numpy() - np.concatenate(returns) - target_error
        if (mean_abs_error := np.abs(errors).mean()) > 0:
            quantile_count = quantiles.shape[-1]
            max_drop = min(max(self._initial_drop, _MAX_DROPPED_FRACTION * quantile_count), quantile_count - 1)
            drop = loss.top_quantiles_to_drop_per_net + self.rate * errors.mean() / mean_abs_error
            loss.top_quantiles_to_drop_per_net = float(np.clip(drop, 0, max_drop))
