import gymnasium
import numpy as np
import pytest
import torch
from counting import assert_goals_are_from_later_in_the_episode
from helpers import make_tiny_config, run_training
from toy_envs import CountingGoals

from tqc_torchrl import make_trainer
from tqc_torchrl.errors import InputError, TrainingError

RADIUS = 0.3


def compute_distance(achieved, desired):
    return np.linalg.norm(achieved - desired, axis=-1)


class Reach(gymnasium.Env):
    """The action is the new position. Options select dense rewards, termination at the goal, and random falls."""

    action_space = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Dict(achieved_goal=action_space, desired_goal=action_space)

    def __init__(self, dense=False, ends_at_goal=False, fall_probability=0.0):
        self.dense, self.ends_at_goal, self.fall_probability = dense, ends_at_goal, fall_probability

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-0.5, 0.5, 2).astype(np.float32)
        return {"achieved_goal": np.zeros(2, np.float32), "desired_goal": self.goal}, {}

    def compute_reward(self, achieved, desired, info):
        distance = compute_distance(achieved, desired)
        return -distance if self.dense else -1.0 * (distance > RADIUS)

    def step(self, action):
        terminated = self.ends_at_goal and compute_distance(action, self.goal) <= RADIUS
        terminated = bool(terminated or self.np_random.random() < self.fall_probability)
        reward = float(Reach.compute_reward(self, action, self.goal, {}))
        return {"achieved_goal": action, "desired_goal": self.goal}, reward, terminated, False, {}


def train_with_hindsight(env, frames=400, **settings):
    settings |= {"hindsight": True, "frames": frames, "random_frames": frames - 50, "max_episode_steps": 10}
    return run_training({"env": env}, **settings)


def is_goal_reached(batch, radius=RADIUS):
    return (batch["next", "achieved_goal"] - batch["desired_goal"]).norm(dim=-1) <= radius


@pytest.mark.parametrize("settings", [{}, {"prioritized": True, "buffer_storage": "disk"}], ids=str)
def test_goals_stay_in_their_episode_after_the_ring_wraps(settings):
    trainer = run_training(
        env="CountingGoals-v0", hindsight=True, num_envs=3, buffer_size=101, random_goal_fraction=0, **settings
    )
    assert_goals_are_from_later_in_the_episode(trainer.replay_buffer.sample(2000))
    assert_goals_are_from_later_in_the_episode(trainer.replay.sample_batch(2000, torch.Generator()))
    assert (trainer.replay_buffer[:]["desired_goal"] == -1).all()


def test_random_goals_are_achieved_goals_of_other_episodes():
    trainer = run_training(env="CountingGoals-v0", hindsight=True, num_envs=3, random_goal_fraction=0.25)
    batch = trainer.replay_buffer.sample(4000)
    batch = batch[batch["desired_goal"][:, 0] >= 0]
    desired, achieved = batch["desired_goal"], batch["next", "achieved_goal"]
    assert (desired != achieved)[:, :2].any(1).float().mean() == pytest.approx(0.25, abs=0.03)
    stored_goals = set(map(tuple, trainer.replay_buffer[:]["next", "achieved_goal"].tolist()))
    assert set(map(tuple, desired.tolist())) <= stored_goals
    assert torch.equal(batch["next", "reward"][:, 0], -(desired != achieved).any(1).float())


@pytest.mark.parametrize("axis", [None, -1], ids=["per row", "batched"])
def test_termination_follows_the_relabeled_goal_and_falls_stay_terminal(axis):
    class EndsAtGoal(CountingGoals):
        def compute_terminated(self, achieved, desired, info):
            return (achieved == desired).all(axis)

    batch = run_training({"env": EndsAtGoal}, hindsight=True).replay_buffer.sample(2000)
    env_id, episode, step = batch["next", "achieved_goal"].long().T
    has_fallen = (step == 1 + (env_id + 3 * episode) % 7) & (episode % 2 == 0)
    is_reached = is_goal_reached(batch, radius=0)
    assert (is_reached & ~has_fallen).any()
    assert torch.equal(batch["next", "terminated"].view(-1), is_reached | has_fallen)


@pytest.mark.parametrize("ends_at_goal", [False, True])
def test_termination_at_a_sparse_goal_is_inferred_without_compute_terminated(ends_at_goal):
    batch = train_with_hindsight(lambda: Reach(ends_at_goal=ends_at_goal)).replay_buffer.sample(2000)
    assert torch.equal(batch["next", "terminated"].view(-1), is_goal_reached(batch) & ends_at_goal)
    assert torch.equal(batch["next", "reward"].view(-1) == 0, is_goal_reached(batch))


def test_falls_are_not_mistaken_for_termination_at_the_goal():
    batch = train_with_hindsight(lambda: Reach(dense=True, fall_probability=0.2)).replay_buffer.sample(2000)
    assert 0.1 < batch["next", "terminated"].float().mean() < 0.3


class DoubledReward(gymnasium.RewardWrapper):
    def reward(self, reward):
        return 2 * reward


class IgnoresComputeTerminated(Reach):
    def compute_terminated(self, achieved, desired, info):
        return compute_distance(achieved, desired) <= RADIUS


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: DoubledReward(Reach()), "reward -2 where compute_reward gives -1"),
        (lambda: gymnasium.wrappers.TransformReward(Reach(), lambda reward: reward or 5), "reward 5 where"),
        (lambda: DoubledReward(Reach(dense=True)), "must override it"),
        (lambda: Reach(dense=True, ends_at_goal=True), "Add compute_terminated"),
        (IgnoresComputeTerminated, "compute_terminated returns True"),
    ],
)
def test_env_that_disagrees_with_its_goal_functions_is_refused(env, message):
    with pytest.raises(TrainingError, match=message):
        train_with_hindsight(env)


def test_reward_wrapper_that_overrides_compute_reward_is_accepted():
    class ConsistentlyDoubled(DoubledReward):
        def compute_reward(self, achieved, desired, info):
            return self.reward(self.unwrapped.compute_reward(achieved, desired, info))

    batch = train_with_hindsight(lambda: ConsistentlyDoubled(Reach())).replay_buffer.sample(500)
    assert batch["next", "reward"].unique().tolist() == [-2, 0]


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"compute_reward": lambda self, achieved, desired: 0}, "compute_reward.*TypeError"),
        ({"compute_reward": lambda self, achieved, desired, info: info["contact"]}, "empty info"),
        ({"compute_reward": lambda self, achieved, desired, info: np.linalg.norm(achieved - desired)}, "axis=-1"),
        ({"compute_reward": lambda self, achieved, desired, info: achieved - desired}, "one reward per row"),
        ({"compute_terminated": lambda self, achieved, desired, info: achieved == desired}, "one boolean per goal"),
        ({"compute_terminated": lambda self, achieved, desired, info: info["fell"]}, "KeyError"),
    ],
)
def test_goal_functions_that_break_the_api_are_refused(methods, message):
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(hindsight=True, max_episode_steps=10), env=type("Broken", (Reach,), methods))


def test_env_without_goals_is_refused():
    with pytest.raises(InputError, match="'achieved_goal' and 'desired_goal'"):
        make_trainer(make_tiny_config(hindsight=True))


def test_non_finite_terminal_observation_is_never_a_goal_or_a_bootstrap_state():
    class Explodes(Reach):
        def step(self, action):
            observation, reward, terminated, *rest = super().step(action)
            return observation | {"achieved_goal": action * (np.nan if terminated else 1)}, reward, terminated, *rest

    batch = train_with_hindsight(lambda: Explodes(fall_probability=0.2)).replay_buffer.sample(2000)
    assert batch["desired_goal"].isfinite().all() and batch["next", "reward"].isfinite().all()
    assert batch["next", "terminated"][batch["next", "achieved_goal"].isnan().any(1)].all()


@pytest.mark.parametrize(
    "env_kwargs",
    [
        {"continuing_task": False},
        {"continuing_task": False, "reward_type": "dense"},
        {"continuing_task": True, "reset_target": True},
    ],
    ids=str,
)
def test_robotics_maze_is_consistent(env_kwargs):
    pytest.importorskip("gymnasium_robotics")
    maze_map = [[1, 1, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1]]  # Small enough for random actions to reach the goal.
    trainer = run_training(
        env="gymnasium_robotics:PointMaze_UMaze-v3",
        env_kwargs=env_kwargs | {"maze_map": maze_map},
        hindsight=True,
        frames=1_500,
        random_frames=1_450,
        noise_correlation=0.9,
        max_episode_steps=200,
    )
    assert is_goal_reached(trainer.replay_buffer[:], 0.46).any()
    batch = trainer.replay_buffer.sample(2000)
    expected = is_goal_reached(batch, 0.45) & (not env_kwargs["continuing_task"])
    assert torch.equal(batch["next", "terminated"].view(-1), expected)
