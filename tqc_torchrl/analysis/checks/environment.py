"""`check_env`: runs the env checks in dependency order."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from tqc_torchrl.analysis.checks import hidden_state, responses
from tqc_torchrl.analysis.checks.finding import Finding
from tqc_torchrl.analysis.checks.probe import NonFiniteError, Probe, ProbeRollout
from tqc_torchrl.envs.factory import EnvFactory, EnvLike
from tqc_torchrl.envs.validation import EnvContractError
from tqc_torchrl.private_api import set_remaining_steps
from tqc_torchrl.runtime import isolate_process_state

_MAX_EPISODE_LENGTH, _MIN_EPISODE_COUNT, _MIN_STEP_COUNT = 2_100, 4, 4_000
_SHORT_ROLLOUT_LENGTH = 50


def check_env(env: EnvLike, *, action_bounds: Sequence[Any] = (), **env_kwargs: Any) -> list[Finding]:
    """Test `env` with about 20,000 steps of random actions from its entire action space, and return the findings.

    >>> check_env("Pendulum-v1")
    []
    """
    findings = []
    with isolate_process_state(seed=0):
        try:
            with closing(Probe(EnvFactory(env, env_kwargs, action_bounds=action_bounds))) as probe:
                for finding in _run_checks(probe):
                    findings.append(finding)
        except EnvContractError as error:
            findings.append(Finding("api", True, str(error)))
        except NonFiniteError as error:
            findings.append(Finding("non-finite", True, str(error)))
    return findings


def _run_checks(probe: Probe) -> Iterator[Finding]:
    episodes: list[ProbeRollout] = []
    while len(episodes) < _MIN_EPISODE_COUNT or sum(len(episode.rewards) for episode in episodes) < _MIN_STEP_COUNT:
        episodes.append(probe.run_actions(len(episodes), probe.sample_actions(_MAX_EPISODE_LENGTH)))
    bang_bang_actions = np.sign(probe.sample_actions(_SHORT_ROLLOUT_LENGTH))
    for actions in (bang_bang_actions, *(np.full_like(bang_bang_actions, level) for level in (-1, 0, 1))):
        probe.run_actions(0, actions)  # Extreme actions often expose non-finite values.
    nondeterminism = list(_check_determinism(probe))
    findings = [*nondeterminism, *_check_time_limit(probe, episodes), *responses.check_aliasing(probe)]
    if not nondeterminism:  # This check compares rollouts that differ in one action.
        findings += responses.check_delays(probe, episodes)
    yield from findings
    # Images and delayed steps mask the small perturbations on which the remaining checks rely.
    has_images = any(field.is_image for field in probe.env_factory.fields)
    if not (has_images or nondeterminism or any(finding.is_fault for finding in findings)):
        yield from responses.check_action_clipping(probe)
        yield from list(hidden_state.check_hidden_dynamics(probe)) or hidden_state.check_hidden_parameters(probe)


def _check_determinism(probe: Probe) -> Iterator[Finding]:
    for seed in range(3):
        actions = probe.sample_actions(_SHORT_ROLLOUT_LENGTH)
        first = probe.run_actions(seed, actions)
        probe.run_actions(seed + 10, probe.sample_actions(7))  # Changes any state that persists across resets.
        second = probe.run_actions(seed, actions)
        if not np.array_equal(first.observations[0], second.observations[0]):
            difference = "initial observations"
        elif not np.array_equal(first.observations, second.observations, equal_nan=True):
            difference = "observations for the same actions"
        elif not np.array_equal(first.rewards, second.rewards):
            difference = "rewards for the same actions"
        else:
            continue
        is_simulator = probe.env_factory.is_simulator
        advice = (
            "In a batched simulator, GPU physics or a curriculum can cause this, and training is unaffected."
            if is_simulator
            else "Call super().reset(seed=seed), sample only from self.np_random, and clear all state in reset."
        )
        yield Finding(
            "seed",
            not is_simulator,
            f"Two resets with the same seed gave different {difference}. {advice} The checks for delays and hidden "
            "state require reproducible episodes.",
        )
        return


def _check_time_limit(probe: Probe, episodes: Sequence[ProbeRollout]) -> Iterator[Finding]:
    advice = "Report a time limit as truncated, not terminated, so that the critic bootstraps from the final state."
    length_counts = Counter(len(episode.rewards) for episode in episodes)
    max_length = max(length_counts)
    longest_episodes = [episode for episode in episodes if len(episode.rewards) == max_length]
    slightly_shorter_count = sum(length_counts[max_length - offset] for offset in (1, 2, 3))
    has_fixed_horizon = (
        max_length > 1
        and len(longest_episodes) >= 3 * (1 + slightly_shorter_count)
        and all(episode.terminated for episode in longest_episodes)
    )
    if has_fixed_horizon:
        if not _has_time_feature(longest_episodes):
            message = f"{len(longest_episodes)} episodes terminated at exactly step {max_length}, and none was longer."
            yield Finding("time limit", True, f"{message} {advice}")
    elif probe.env is not None and all(_terminates_at_time_limit(probe, seed) for seed in range(3)):
        yield Finding("time limit", True, f"The env terminates when its TimeLimit expires. {advice}")


def _has_time_feature(episodes: Sequence[ProbeRollout]) -> bool:
    """Whether a feature encodes the step index, which makes termination at a fixed step Markovian."""
    observations = np.array([episode.observations[:-1] for episode in episodes])
    increments = np.diff(observations[0], axis=0)
    is_monotonic = (increments > 0).all(0) | (increments < 0).all(0)
    return bool(((observations == observations[0]).all((0, 1)) & is_monotonic).any())


def _terminates_at_time_limit(probe: Probe, seed: int) -> bool:
    """Advances the `TimeLimit` counter, because random actions may never reach the limit."""
    action, terminations = probe.sample_actions(1)[0], []
    for remaining_steps in (2, 1):
        probe.env.reset(seed=seed)
        has_limit = set_remaining_steps(probe.env, remaining_steps)
        terminations.append(has_limit and bool(probe.env.step(probe.to_env_action(action))[2]))
    return terminations == [False, True]
