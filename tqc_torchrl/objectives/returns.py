"""Monte Carlo soft returns, against which the critics' estimates are compared."""

from collections.abc import Sequence

import numpy as np


def compute_soft_returns(
    rewards: Sequence[float],
    entropy_bonuses: Sequence[float],
    bootstrap_value: float | None,
    gamma: float,
    n_step: int = 1,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the soft return from each of T consecutive steps, and the weight of `bootstrap_value` in it.

    `entropy_bonuses` holds ``-alpha * log_prob`` at the T + 1 states. The first action is given, so it has no bonus,
    and n-step targets include only every n-th bonus. `bootstrap_value` is the critics' estimate at the last state,
    or None if the episode terminated there.

    >>> compute_soft_returns([1, 1], [9, 2, 4], bootstrap_value=8, gamma=0.5)
    (array([5.5, 7. ]), array([0.25, 0.5 ]))
    """
    step_count = len(rewards)
    reward_sums, bonus_sums = [0.0] * step_count + [bootstrap_value or 0.0], [0.0] * (step_count + 1)
    last_bonus_index = step_count - (bootstrap_value is None)
    for step in reversed(range(step_count)):
        reward_sums[step] = rewards[step] + gamma * reward_sums[step + 1]
        if step + n_step <= last_bonus_index:
            bonus_sums[step] = gamma**n_step * (entropy_bonuses[step + n_step] + bonus_sums[step + n_step])
    weights = np.zeros(step_count) if bootstrap_value is None else gamma ** np.arange(step_count, 0, -1.0)
    return np.add(reward_sums, bonus_sums)[:-1], weights
