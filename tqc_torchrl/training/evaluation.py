"""Evaluation during training, which never affects the training data."""

import math
from collections.abc import Callable, Collection
from pathlib import Path
from statistics import fmean

from tqc_torchrl.envs.evaluation import run_episodes
from tqc_torchrl.envs.vector import EnvGroup
from tqc_torchrl.persistence.superseded import read_saved_metadata
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.runtime import isolate_process_state


class Evaluator:
    """Runs `episode_count` deterministic episodes on `envs`.

    If `uses_training_envs`, episodes run only once training has ended. Earlier evaluations are then the mean
    return of the latest training episodes. Without `envs`, all are.
    """

    def __init__(
        self, envs: EnvGroup | None, episode_count: int, seed: int, time_limit: int | None, uses_training_envs: bool
    ) -> None:
        self.envs, self.uses_training_envs = envs, uses_training_envs
        self._episode_count, self._seed, self._time_limit = episode_count, seed, time_limit

    def evaluate(
        self, policy: Policy, training_returns: Collection[float], is_final: bool, should_stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        """Return the ``eval_*`` columns that could be measured, or None if `should_stop` interrupted the episodes."""
        if self.envs is None or (self.uses_training_envs and not is_final):
            return {"eval_return": fmean(training_returns)} if training_returns else {}
        # Envs may seed or draw from the global generators, which belong to training.
        with isolate_process_state(self._seed):
            episodes = run_episodes(
                self.envs, policy, self._episode_count, self._seed, time_limit=self._time_limit, should_stop=should_stop
            )
        if episodes is None:
            return None
        mean_return, success_rate = float(episodes.returns.mean()), episodes.success_rate
        return {"eval_return": mean_return} | ({} if success_rate is None else {"eval_success": success_rate})

    def close(self) -> None:
        if self.envs is not None and not self.uses_training_envs:
            self.envs.close()


def read_best_return(path: Path) -> float:
    """Return the evaluation return stored in the policy file at `path`, or -inf if it is missing or damaged.

    The file is the authority, because it can be newer than the checkpoint that a run resumed from.
    """
    return read_saved_metadata(path).get("eval_return", -math.inf)
