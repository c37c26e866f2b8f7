"""Monte Carlo soft returns, from complete episodes and from restored simulator states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tqc_torchrl.analysis.audit.agent import FrozenAgent
from tqc_torchrl.envs.evaluation import MAX_EPISODE_STEPS
from tqc_torchrl.envs.snapshot_group import SnapshotEnvGroup
from tqc_torchrl.envs.snapshots import Snapshot
from tqc_torchrl.envs.vector import EnvGroup
from tqc_torchrl.errors import TrainingError
from tqc_torchrl.objectives.returns import compute_soft_returns


@dataclass
class VisitedState:
    """An on-policy state and action. `soft_return` is the return of the rest of its episode."""

    episode: int
    step: int
    observation: list[np.ndarray]
    action: np.ndarray
    snapshot: Snapshot | None
    soft_return: float = np.nan
    bootstrap_weight: float = np.nan
    remaining_steps: int = 0
    inclusion_probability: float = np.nan  # The sampled fraction of this episode's steps.


class ReturnSamples(NamedTuple):
    """``[pairs, N, M]`` atoms and ``[pairs, repeats]`` Monte Carlo returns of state-action pairs.

    `bootstrap_weights` is the discount on the critic's estimate at the end of each rollout (0 if it terminated),
    and `step_counts` is each rollout's length.
    """

    atoms: np.ndarray
    returns: np.ndarray
    bootstrap_weights: np.ndarray
    step_counts: np.ndarray

    @property
    def estimates(self) -> np.ndarray:
        return self.atoms.mean((1, 2))


class ReturnSampler:
    """Runs `agent` in `envs`. `on_progress` is called with the number of rollouts that have just finished."""

    def __init__(self, agent: FrozenAgent, envs: EnvGroup, seed: int, on_progress: Callable[[int], object]) -> None:
        self.agent, self.rng = agent, np.random.default_rng(seed)
        self._envs, self._seed, self._on_progress = envs, seed, on_progress

    def sample_states(self, episode_count: int, states_per_episode: int) -> list[VisitedState]:
        """Run episodes, and sample steps uniformly from each."""
        states = []
        for first_episode in range(0, episode_count, self._envs.env_count):
            env_count = min(self._envs.env_count, episode_count - first_episode)
            states += self._sample_parallel_episodes(first_episode, env_count, states_per_episode)
        return states

    def subsample_uniformly(self, states: Sequence[VisitedState]) -> list[VisitedState]:
        """Equalize inclusion probabilities by rejection sampling: short episodes, with low returns, are oversampled."""
        min_probability = min(state.inclusion_probability for state in states)
        return [state for state in states if self.rng.random() * state.inclusion_probability < min_probability]

    def get_episode_returns(self, states: Sequence[VisitedState]) -> ReturnSamples:
        """Return one return per state: that of the episode from which it was sampled."""
        returns = np.array([[state.soft_return] for state in states])
        weights = np.array([[state.bootstrap_weight] for state in states])
        step_counts = np.array([[state.remaining_steps] for state in states])
        atoms = self._compute_atoms(states, [state.action for state in states])
        return ReturnSamples(atoms, returns, weights, step_counts)

    def sample_returns(
        self, states: Sequence[VisitedState], actions: Sequence[np.ndarray], repeats: int
    ) -> ReturnSamples:
        """Restore each state, apply its action, then follow the policy. Equal states use common random numbers."""
        envs = self._envs
        assert isinstance(envs, SnapshotEnvGroup)
        seeds = {id(state): self.rng.integers(2**31, size=repeats).tolist() for state in states}
        jobs = [
            (state, action, seed) for state, action in zip(states, actions, strict=True) for seed in seeds[id(state)]
        ]
        results = []
        for start in range(0, len(jobs), envs.env_count):
            chunk = jobs[start : start + envs.env_count]
            envs.restore_states([(state.snapshot, state.observation, seed) for state, _, seed in chunk])  # type: ignore[misc]
            first_actions = [action for _, action, _ in chunk]
            rollouts = self._run_rollouts([seed for *_, seed in chunk], self.agent.horizon, first_actions)
            results += [(returns[0], weights[0], len(returns)) for returns, weights in rollouts]
        returns, weights, step_counts = np.array(results).T.reshape(3, len(states), repeats)
        return ReturnSamples(self._compute_atoms(states, actions), returns, weights, step_counts)

    def _sample_parallel_episodes(self, first_episode: int, env_count: int, sample_size: int) -> list[VisitedState]:
        envs, reservoirs = self._envs, [dict[int, VisitedState]() for _ in range(env_count)]

        def update_reservoirs(step: int, is_running: np.ndarray, actions: np.ndarray) -> None:
            # Reservoir sampling, because an episode's length is unknown until it ends.
            slots = np.full(env_count, step) if step < sample_size else self.rng.integers(step + 1, size=env_count)
            for env_index in np.flatnonzero(is_running & (slots < sample_size)).tolist():
                observation = [array[env_index].copy() for array in envs.observation]
                snapshot = envs.take_snapshot(env_index) if isinstance(envs, SnapshotEnvGroup) else None
                state = VisitedState(first_episode + env_index, step, observation, actions[env_index], snapshot)
                reservoirs[env_index][slots[env_index]] = state

        envs.reset(self._seed + first_episode)
        noise_seeds = self.rng.integers(2**31, size=env_count).tolist()
        rollouts = self._run_rollouts(noise_seeds, MAX_EPISODE_STEPS, None, update_reservoirs)
        for reservoir, (returns, weights) in zip(reservoirs, rollouts, strict=True):
            for state in reservoir.values():
                state.soft_return, state.bootstrap_weight = returns[state.step], weights[state.step]
                state.remaining_steps = len(returns) - state.step
                state.inclusion_probability = len(reservoir) / len(returns)
        return [state for reservoir in reservoirs for state in reservoir.values()]

    def _run_rollouts(
        self,
        noise_seeds: Sequence[int],
        max_steps: int,
        first_actions: Sequence[np.ndarray] | None,
        before_step: Callable[[int, np.ndarray, np.ndarray], None] = lambda *_: None,
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Run one rollout per seed in the first envs. Returns `compute_soft_returns` of each."""
        agent, envs, count = self.agent, self._envs, len(noise_seeds)
        noise = np.zeros((max_steps + 1, envs.env_count, agent.box.size), np.float32)
        for env_index, seed in enumerate(noise_seeds):
            noise[:, env_index] = np.random.default_rng(seed).standard_normal(noise.shape[::2], np.float32)
        is_running, lengths, terminated = np.ones(count, bool), np.zeros(count, int), np.zeros(count, bool)
        final_observation, step_rewards, step_bonuses = [array[:count].copy() for array in envs.observation], [], []
        for step in range(max_steps):
            # A vector env also steps its finished envs, whose observations are arbitrary.
            actions, bonus = agent.sample_actions(envs.observation, noise[step])
            if not np.isfinite(actions[:count][is_running]).all():
                raise TrainingError("An observation or action in the audit is NaN or infinite.")
            if first_actions is not None and step == 0:
                actions[:count] = first_actions
            before_step(step, is_running, actions)
            result = envs.step(actions)
            step_rewards.append(result.reward)
            step_bonuses.append(bonus)
            lengths += is_running
            terminated |= is_running & result.terminated[:count]
            done = is_running & ((result.terminated | result.truncated)[:count] | (step == max_steps - 1))
            for array, next_array in zip(final_observation, result.next_observation, strict=True):
                array[done & ~terminated] = next_array[:count][done & ~terminated]
            if not (is_running := is_running & ~done).any():
                break
        final_actions, final_bonuses = agent.sample_actions(final_observation, noise[-1, :count])
        final_values = agent.compute_atoms(final_observation, final_actions).mean((1, 2))
        rewards, bonuses, rollouts = np.array(step_rewards).T, np.array(step_bonuses).T, []
        for index, length in enumerate(lengths.tolist()):
            entropy = [*bonuses[index, :length].tolist(), float(final_bonuses[index])]
            bootstrap_value = None if terminated[index] else final_values[index]
            episode_rewards = rewards[index, :length].tolist()
            rollouts.append(compute_soft_returns(episode_rewards, entropy, bootstrap_value, agent.gamma, agent.n_step))
        if not all(np.isfinite(returns).all() for returns, _ in rollouts):
            raise TrainingError("A reward or value estimate in the audit is NaN or infinite.")
        self._on_progress(count)
        return rollouts

    def _compute_atoms(self, states: Sequence[VisitedState], actions: Sequence[np.ndarray]) -> np.ndarray:
        return self.agent.compute_atoms(stack_observations(states), np.stack(actions))


def stack_observations(states: Sequence[VisitedState]) -> list[np.ndarray]:
    return [np.stack(arrays) for arrays in zip(*(state.observation for state in states), strict=True)]
