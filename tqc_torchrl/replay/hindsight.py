"""Hindsight experience replay (Andrychowicz et al., 2017, arXiv 1707.01495), with future and random goals."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.storage import TransitionRing
from tqc_torchrl.replay.transitions import draw_uniform, get_next_key
from tqc_torchrl.rollouts import MASK, REWARD, TERMINATED
from tqc_torchrl.specs import Field

_RELABEL_PROBABILITY = 0.8  # The paper's k = 4.
_TOLERANCE = 1e-5  # Relative. Goals and rewards are stored in float32, and the env may compute in float64.
_MAX_UNEXPLAINED_TERMINATIONS = 10


class GoalFunctions:
    """A goal env's `compute_reward` and optional `compute_terminated`, on batches, with their results validated."""

    def __init__(self, env: gymnasium.Env, goal_shape: tuple[int, ...]) -> None:
        self._reward_function = env.get_wrapper_attr("compute_reward")
        self._terminated_function: Callable[..., Any] | None = None
        self._is_termination_batched = False
        # Reached and distant goals, in a batch whose length no goal dimension shares.
        desired = np.zeros((max(goal_shape, default=0) + 2, *goal_shape), np.float32)
        achieved = desired.copy()
        achieved[1::2] = 1e3
        with np.errstate(all="ignore"):
            self.compute_rewards(achieved, desired)
            if env.has_wrapper_attr("compute_terminated"):
                self._probe_terminations(env.get_wrapper_attr("compute_terminated"), achieved, desired)

    @property
    def has_terminations(self) -> bool:
        """Whether `compute_terminated` exists and can return True."""
        return self._terminated_function is not None

    def compute_rewards(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if not len(achieved):
            return np.zeros(0)
        try:
            result = self._reward_function(achieved, desired, np.full(len(achieved), {}))
            rewards = np.asarray(result, np.float64).reshape(-1)
        except Exception as error:
            raise InputError(
                "hindsight needs compute_reward(achieved_goal, desired_goal, info) to accept batches of goals and "
                f"empty info dicts, but it raised {error!r}."
            ) from error
        if len(rewards) != len(achieved):
            raise InputError(
                f"compute_reward returned {len(rewards)} values for a batch of {len(achieved)} goals. "
                "It must return one reward per row: reduce over axis=-1 only."
            )
        return rewards

    def compute_terminations(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if (function := self._terminated_function) is None or not len(achieved):
            return np.zeros(len(achieved), bool)
        try:
            if self._is_termination_batched:
                results = function(achieved, desired, np.full(len(achieved), {}))
            else:
                results = [function(*goals, {}) for goals in zip(achieved, desired, strict=True)]
            return np.asarray(results, bool).reshape(len(achieved))
        except NotImplementedError:  # The abstract method of gymnasium-robotics' GoalEnv.
            return np.zeros(len(achieved), bool)
        except Exception as error:
            raise InputError(
                "hindsight needs compute_terminated(achieved_goal, desired_goal, info) to return one boolean per "
                f"goal, given an empty info dict, but calling it raised {error!r}."
            ) from error

    def _probe_terminations(self, function: Callable[..., Any], achieved: np.ndarray, desired: np.ndarray) -> None:
        """Use one call per batch only if that matches one call per row, which it does not in the robotics mazes."""
        self._terminated_function = function
        expected = self.compute_terminations(achieved, desired)
        self._is_termination_batched = True
        try:
            self._is_termination_batched = np.array_equal(self.compute_terminations(achieved, desired), expected)
        except InputError:
            self._is_termination_batched = False
        if not expected.any():
            self._terminated_function = None


class HindsightRelabeler:
    """Replaces the goal of most sampled transitions with one that their episode achieved at or after that step.

    `random_goal_fraction` of the new goals come from any stored step instead. Only those can lie behind an obstacle
    that the episode did not pass.
    `check_transitions` compares collected rewards and terminations with the env's goal functions, so that
    relabeled and collected transitions describe the same task.
    """

    def __init__(self, env: Any, fields: Sequence[Field], random_goal_fraction: float) -> None:
        self._random_goal_fraction = random_goal_fraction
        named_fields = {field.name: field for field in fields}
        has_goals = isinstance(env, gymnasium.Env) and {"achieved_goal", "desired_goal"} <= named_fields.keys()
        if not (has_goals and env.has_wrapper_attr("compute_reward")):
            raise InputError(
                "hindsight needs a Gymnasium env with 'achieved_goal' and 'desired_goal' in a Dict observation, and "
                "a compute_reward(achieved_goal, desired_goal, info) method that takes batches."
            )
        achieved, desired = named_fields["achieved_goal"], named_fields["desired_goal"]
        if achieved.shape != desired.shape:
            raise InputError(
                f"hindsight needs goals of one shape, but achieved_goal has {achieved.shape} and desired_goal has "
                f"{desired.shape}."
            )
        self._functions = GoalFunctions(env, desired.shape)
        self._achieved_key, self._desired_key = get_next_key(achieved.key), desired.key
        self._next_keys = [get_next_key(field.key) for field in fields]
        # For an env without compute_terminated: how collected transitions that reached their goal ended, and
        # the rewards of other terminations that exceed every non-terminal reward.
        self._terminal_success_count = self._continuing_success_count = 0
        self._max_continuing_reward = -np.inf
        self._top_terminal_rewards: list[float] = []

    def check_transitions(self, transitions: TensorDictBase) -> None:
        """Raise `InputError` if the goal functions do not reproduce `transitions`, which may have any batch shape."""

        def read_column(key: Any) -> np.ndarray:
            return transitions.get(key).flatten(0, transitions.ndim - 1).cpu().numpy()

        achieved = read_column(self._achieved_key)
        is_valid = np.isfinite(achieved).reshape(len(achieved), -1).all(1)
        if transitions.get(MASK, None) is not None:
            is_valid &= read_column(MASK)
        achieved, rewards = achieved[is_valid], read_column(REWARD)[is_valid, 0]
        terminated = read_column(TERMINATED)[is_valid, 0]
        # An env that changes its goal in mid-episode may report the new goal on this step or on the next.
        goals = [read_column(key)[is_valid] for key in (self._desired_key, get_next_key(self._desired_key))]

        if (row := _find_mismatch(self._functions.compute_rewards, achieved, goals, rewards)) is not None:
            expected = self._functions.compute_rewards(achieved[[row]], goals[0][[row]])[0]
            raise InputError(
                f"hindsight: the env returned reward {rewards[row]:g} where compute_reward gives {expected:g}. "
                "Make compute_reward return the reward of step(): a wrapper that changes rewards must override it."
            )
        if self._functions.has_terminations:
            # Terminations that compute_terminated does not predict have another cause, such as a fall.
            achieved, goals = achieved[~terminated], [goal[~terminated] for goal in goals]
            outcomes = np.zeros(len(achieved))
            if _find_mismatch(self._functions.compute_terminations, achieved, goals, outcomes) is not None:
                raise InputError(
                    "hindsight: the env continued an episode where compute_terminated returns True. Make "
                    "compute_terminated agree with step(): a wrapper that changes terminations must override it."
                )
        else:
            self._record_terminations(goals[0], rewards, terminated)

    def relabel_batch(
        self, batch: TensorDictBase, ring: TransitionRing, slots: Tensor, generator: torch.Generator | None
    ) -> None:
        """Relabel, in place, the `batch` that was read from `slots` of `ring`."""
        selection, fractions = draw_uniform(2 * len(slots), generator, slots.device).view(2, -1)
        offsets = (fractions * (ring.count_remaining_steps(slots) + 1)).long()
        goal_slots = ring.advance_slots(slots, offsets)
        is_random = selection < _RELABEL_PROBABILITY * self._random_goal_fraction
        goal_slots[is_random] = ring.sample_slots(int(is_random.sum()), generator)
        new_goals = ring.columns[self._achieved_key][goal_slots]
        # A terminal observation may be non-finite. It cannot be a goal, and its transition must stay terminal.
        is_selected = (selection < _RELABEL_PROBABILITY) & _is_finite(new_goals)
        terminal_rows = batch[TERMINATED].view(-1).nonzero().view(-1)
        for key in self._next_keys:
            is_selected[terminal_rows] &= _is_finite(batch[key][terminal_rows])
        rows = is_selected.nonzero().view(-1)
        new_goals = new_goals[rows].to(batch[self._desired_key].dtype)

        achieved, desired = batch[self._achieved_key][rows].cpu().numpy(), new_goals.cpu().numpy()
        rewards = self._functions.compute_rewards(achieved, desired)
        if not np.isfinite(rewards).all():
            raise InputError("hindsight: compute_reward returned NaN or infinity for a goal that an episode achieved.")
        # Reaching the collected goal no longer terminates, reaching the new goal does, and a fall still does.
        terminated = batch[TERMINATED][rows, 0].cpu().numpy()
        collected_goals = batch[self._desired_key][rows].cpu().numpy()
        terminated[terminated] = ~self._predict_terminations(achieved[terminated], collected_goals[terminated])
        terminated |= self._predict_terminations(achieved, desired)
        for key, values in ((REWARD, rewards), (TERMINATED, terminated)):
            batch[key][rows, 0] = torch.from_numpy(values).to(batch[key])
        batch[self._desired_key][rows] = batch[get_next_key(self._desired_key)][rows] = new_goals

    def state_dict(self) -> dict[str, Any]:
        return {
            "terminal_success_count": self._terminal_success_count,
            "continuing_success_count": self._continuing_success_count,
            "max_continuing_reward": self._max_continuing_reward,
            "top_terminal_rewards": self._top_terminal_rewards,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self._terminal_success_count = state_dict["terminal_success_count"]
        self._continuing_success_count = state_dict["continuing_success_count"]
        self._max_continuing_reward = state_dict["max_continuing_reward"]
        self._top_terminal_rewards = list(state_dict["top_terminal_rewards"])

    def _predict_terminations(self, achieved: np.ndarray, desired: np.ndarray) -> np.ndarray:
        if self._terminal_success_count and not self._continuing_success_count:
            return self._is_success(self._functions.compute_rewards(achieved, desired), desired)
        return self._functions.compute_terminations(achieved, desired)

    def _is_success(self, rewards: np.ndarray, desired: np.ndarray) -> np.ndarray:
        """Whether `rewards` equal the reward for being exactly at the goal, as sparse rewards do near it."""
        return np.isclose(rewards, self._functions.compute_rewards(desired, desired), _TOLERANCE, 0)

    def _record_terminations(self, desired: np.ndarray, rewards: np.ndarray, terminated: np.ndarray) -> None:
        """Infer whether reaching the goal terminates. Dense rewards do not reveal the threshold, so that raises."""
        is_success = self._is_success(rewards, desired)
        self._terminal_success_count += int((is_success & terminated).sum())
        self._continuing_success_count += int((is_success & ~terminated).sum())
        self._max_continuing_reward = max([self._max_continuing_reward, *rewards[~terminated].tolist()])
        candidates = sorted(self._top_terminal_rewards + rewards[terminated & ~is_success].tolist())
        self._top_terminal_rewards = [
            reward for reward in candidates[-_MAX_UNEXPLAINED_TERMINATIONS:] if reward > self._max_continuing_reward
        ]
        if len(self._top_terminal_rewards) == _MAX_UNEXPLAINED_TERMINATIONS and self._max_continuing_reward > -np.inf:
            raise InputError(
                "hindsight: the env terminates near its goal, but has no compute_terminated that says where. "
                "Add compute_terminated(achieved_goal, desired_goal, info) to the env."
            )


def _is_finite(column: Tensor) -> Tensor:
    return column.isfinite().unsqueeze(-1).flatten(1).all(1)


def _find_mismatch(
    function: Callable[[np.ndarray, np.ndarray], np.ndarray],
    achieved: np.ndarray,
    candidate_goals: Sequence[np.ndarray],
    outcomes: np.ndarray,
) -> int | None:
    """The first row whose outcome `function` gives for no candidate goal, allowing for rounding at a threshold."""
    rows = np.flatnonzero(~np.isclose(function(achieved, candidate_goals[0]), outcomes, _TOLERANCE, 0))
    for goals in candidate_goals:
        if not len(rows):
            break
        position, goal = achieved[rows], goals[rows]
        margin = _TOLERANCE * np.maximum(abs(position), abs(goal)) * np.sign(position - goal)
        margin = margin.astype(position.dtype) if position.dtype.kind == "f" else 0
        results = np.array([function(shifted, goal) for shifted in (position - margin, position, position + margin)])
        slack = _TOLERANCE * (abs(outcomes[rows]) + 0.1)
        rows = rows[~((results.min(0) - slack <= outcomes[rows]) & (outcomes[rows] <= results.max(0) + slack))]
    return int(rows[0]) if len(rows) else None
