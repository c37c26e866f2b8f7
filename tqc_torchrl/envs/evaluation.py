"""Runs whole episodes with a fixed policy."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple, Protocol, overload

import numpy as np

from tqc_torchrl.envs.vector import EnvGroup
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.runtime import isolate_process_state
from tqc_torchrl.specs import Field

# Ends the evaluation episodes of an env that declares no time limit.
MAX_EPISODE_STEPS = 10_000
_MIN_RETRY_ROUNDS = 10
_logger = logging.getLogger(__name__)


class EpisodeResults(NamedTuple):
    """One entry per episode. `successes` holds the value reported at the last step, or NaN."""

    returns: np.ndarray
    lengths: np.ndarray
    successes: np.ndarray

    @property
    def success_rate(self) -> float | None:
        """None if no episode reported a value. Otherwise, episodes without one count as failures."""
        return None if np.isnan(self.successes).all() else float(np.nan_to_num(self.successes).mean())


class FieldPolicy(Protocol):
    fields: list[Field]

    def act_on_fields(self, arrays: Sequence[np.ndarray]) -> np.ndarray: ...

    def reset(self) -> None: ...


@overload
def run_episodes(
    envs: EnvGroup,
    policy: FieldPolicy,
    count: int,
    seed: int,
    *,
    time_limit: int | None = ...,
    before_step: Callable[[], None] = ...,
) -> EpisodeResults: ...


@overload
def run_episodes(
    envs: EnvGroup,
    policy: FieldPolicy,
    count: int,
    seed: int,
    *,
    time_limit: int | None = ...,
    before_step: Callable[[], None] = ...,
    should_stop: Callable[[], bool],
) -> EpisodeResults | None: ...


def run_episodes(
    envs: EnvGroup,
    policy: FieldPolicy,
    count: int,
    seed: int,
    *,
    time_limit: int | None = None,
    before_step: Callable[[], None] = lambda: None,
    should_stop: Callable[[], bool] = lambda: False,
) -> EpisodeResults | None:
    """Run at least `count` episodes. Returns None as soon as `should_stop()`, which is called at every step.

    Each env contributes equally many: taking the first episodes to finish would favor short ones. An episode with
    a non-finite value is replaced by one with another seed. The global RNGs are left unchanged.
    """
    field_indices = _match_fields(policy.fields, envs.fields)
    env_count, episodes_per_env = envs.env_count, math.ceil(count / envs.env_count)
    rounds, completed_counts, discarded_count = [], np.zeros(env_count, int), 0
    with isolate_process_state(), ExitStack() as cleanup:
        cleanup.callback(policy.reset)
        for round_index in range(episodes_per_env + max(episodes_per_env, _MIN_RETRY_ROUNDS)):
            if not (is_kept := completed_counts < episodes_per_env).any():
                break
            envs.reset(seed + round_index * env_count)
            policy.reset()
            is_running = is_kept.copy()
            returns, lengths, successes = np.zeros(env_count), np.zeros(env_count, int), np.full(env_count, np.nan)
            for _ in range(time_limit or MAX_EPISODE_STEPS):
                if should_stop():
                    return None
                before_step()
                step = envs.step(policy.act_on_fields([envs.observation[index] for index in field_indices]))
                np.add(returns, step.reward, out=returns, where=is_running)
                lengths += is_running
                if (has_ended := is_running & (step.terminated | step.truncated)).any():
                    successes[has_ended] = step.success[has_ended]
                    is_kept[has_ended & step.is_aborted] = False
                    discarded_count += int((has_ended & step.is_aborted).sum())
                    if not (is_running := is_running & ~has_ended).any():
                        break
            completed_counts += is_kept
            rounds.append((returns[is_kept], lengths[is_kept], successes[is_kept]))
    if discarded_count:
        cause = f"The {envs.discard_monitor.cause} was NaN or infinite in {discarded_count} evaluation episodes"
        if not completed_counts.any():
            raise TrainingError(f"{cause}, and no episode completed. Run `tqc check-env` on the env.")
        _logger.warning("%s, which are excluded from the results.", cause)
    return EpisodeResults(*(np.concatenate(column) for column in zip(*rounds, strict=True)))


def _match_fields(policy_fields: Sequence[Field], env_fields: Sequence[Field]) -> list[int]:
    """Return the index in `env_fields` of each policy field. Keys are ignored: older policies use other keys."""
    indices = {replace(field, key=""): index for index, field in enumerate(env_fields)}
    if missing := [field.name for field in policy_fields if replace(field, key="") not in indices]:
        raise InputError(f"The policy reads {missing}, which this env does not provide with the same shape and dtype.")
    return [indices[replace(field, key="")] for field in policy_fields]
