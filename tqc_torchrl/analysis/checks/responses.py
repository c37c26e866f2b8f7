"""Checks of how an env responds to a change in a single action."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from tqc_torchrl.analysis.checks.finding import Finding
from tqc_torchrl.analysis.checks.probe import Probe, ProbeRollout

_TRIAL_COUNT = 12
_ACTION_LEVELS = np.linspace(-1, 1, 9)


def check_delays(probe: Probe, episodes: Sequence[ProbeRollout]) -> Iterator[Finding]:
    """Detect an action that affects the observation or the reward only one step later."""
    pairs = []
    for seed in range(_TRIAL_COUNT):
        actions = probe.sample_actions(3 + seed % 3)
        changed_actions = actions.copy()
        changed_actions[-2] = probe.sample_actions(1)[0]
        pair = probe.run_actions(seed, actions), probe.run_actions(seed, changed_actions)
        if all(len(rollout.rewards) == len(actions) for rollout in pair):
            pairs.append(pair)

    def is_delayed(name: str) -> bool:
        differs = np.array([(getattr(a, name)[-2:] != getattr(b, name)[-2:]).reshape(2, -1).any(1) for a, b in pairs])
        return len(pairs) >= _TRIAL_COUNT // 2 and not differs[:, 0].any() and differs[:, 1].mean() >= 0.75

    if is_delayed("observations"):
        is_stale = all(np.array_equal(*episode.observations[:2]) for episode in episodes)
        cause = (
            "and the first step repeats the initial observation. Compute the observation after the physics step."
            if is_stale
            else "as with actuator latency. If that is intended, add the pending action to the observation."
        )
        yield Finding("next observation", is_stale, f"An action affects the observation one step late, {cause}")
    elif is_delayed("rewards"):
        initial_state_varies = len({episode.observations[0].tobytes() for episode in episodes}) > 1
        first_rewards = {episode.rewards[0] for episode in episodes}
        is_shifted = len(first_rewards) == 1 and (initial_state_varies or first_rewards == {0})
        cause = (
            f"and every episode's first reward is {min(first_rewards):g}. Return the reward of this step's action."
            if is_shifted
            else "which is correct only if the reward is meant to depend on the state before the action."
        )
        yield Finding("reward", is_shifted, f"An action affects the reward one step late, {cause}")


def check_action_clipping(probe: Probe) -> Iterator[Finding]:
    """Detect outer ranges of the action space that have no effect, as when the env clips to narrower bounds."""
    clipped_dimensions = []
    for dimension in range(probe.action_size):
        is_flat = np.ones(len(_ACTION_LEVELS) - 1, bool)
        for seed in range(4):
            sequences = np.tile(probe.sample_actions(2 + seed), (len(_ACTION_LEVELS), 1, 1))
            sequences[:, :, dimension] = _ACTION_LEVELS[:, None]
            observations = np.array([probe.run_actions(seed, actions).observations[-1] for actions in sequences])
            is_flat &= (observations[1:] == observations[:-1]).all(1)
        # One inactive half is usually intended, as with a one-directional thruster.
        if not is_flat.all() and ((is_flat[0] and is_flat[-1]) or is_flat.mean() >= 0.75):
            clipped_dimensions.append(dimension)
    if clipped_dimensions:
        yield Finding(
            "action",
            False,
            f"In action dimension {', '.join(map(str, clipped_dimensions))}, the outer part of the declared range has "
            "no effect. The env may clip or scale actions to bounds that differ from its action_space.",
        )


def check_aliasing(probe: Probe) -> Iterator[Finding]:
    """Detect in-place changes to the action or to a previously returned observation."""
    if probe.env is None:
        return
    observation, action = probe.env.reset(seed=0)[0], probe.to_env_action(np.full(probe.action_size, 0.9))
    original_observation, original_action = copy.deepcopy((observation, action))
    probe.env.step(action)
    if not data_equivalence(original_action, action, exact=True):
        yield Finding(
            "action",
            True,
            "step modifies the action in place, so a collector that stores it afterwards stores a different action "
            "than the policy produced. Modify a copy.",
        )
    if not data_equivalence(original_observation, observation, exact=True):
        yield Finding(
            "next observation",
            False,
            "step overwrites the previously returned observation. This package copies observations, but another "
            "collector may store the next observation twice. Return a copy.",
        )
