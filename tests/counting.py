"""Assertions on runs in the counting env, whose observation is (env id, episode, step, last action)."""

import torch
from helpers import make_tiny_config
from toy_envs import Counting

from tqc_torchrl import make_trainer

GAMMA = 0.5
REPLAYS = {
    "plain": {},
    "disk": {"buffer_storage": "disk"},
    "prioritized": {"prioritized": True},
    "n-step": {"n_step": 3},
    "hindsight": {"hindsight": True, "random_goal_fraction": 0, "env": "toy_envs:CountingGoals-v0"},
}


def compute_episode_length(env_id, episode):
    return 1 + (env_id + 3 * episode) % 7


def assert_no_false_or_lost_row(replay, settings, components=None, envs=None, interrupted=False):
    """Trains with `REPLAYS[replay]`, and checks that the buffer holds exactly the transitions of `envs` envs."""
    default_settings = {"env": "toy_envs:Counting-v0", "frames": 600, "gamma": GAMMA}
    trainer = make_trainer(make_tiny_config(**default_settings | REPLAYS[replay] | settings), **(components or {}))
    config = trainer.config
    trainer.train()
    transitions = trainer.replay_buffer[:]
    assert len(transitions) == trainer.collected_frames >= 600
    step_counts = assert_real(transitions, config.n_step)
    if interrupted:
        return

    env_ids, episodes, steps, _ = transitions["observation"].long().T
    assert len(env_ids.unique()) == (envs or max(config.num_envs or 1, trainer.rollout_source.env_count))
    is_complete = (step_counts == config.n_step) | (steps + step_counts == compute_episode_length(env_ids, episodes))
    for env_id in env_ids.unique().tolist():
        is_env = env_ids == env_id
        actual = sorted(zip(episodes[is_env].tolist(), steps[is_env].tolist(), strict=True))
        expected = [
            (episode, step)
            for episode in range(actual[0][0], actual[-1][0] + 1)
            for step in range(compute_episode_length(env_id, episode))
        ]
        assert actual == expected[: len(actual)]
        assert (~is_complete[is_env]).sum() < config.n_step  # Only the end of the run may shorten a window.
    if config.hindsight:
        assert_goals_are_from_later_in_the_episode(trainer.replay_buffer.sample(2000))


def assert_real(transitions, n_step=1):
    """Checks that the env made each of the n-step `transitions`. Returns their step counts."""
    observation, next_observation = transitions["observation"], transitions["next", "observation"]
    step_counts = transitions.get("steps_to_next_obs", torch.ones(len(transitions))).view(-1).long()
    assert torch.equal(next_observation[:, :2], observation[:, :2])
    assert torch.equal(next_observation[:, 2], observation[:, 2] + step_counts)
    assert step_counts.max() == n_step
    reward = sum((offset < step_counts) * GAMMA**offset * (observation[:, 2] + offset + 1) for offset in range(n_step))
    assert torch.equal(transitions["next", "reward"].view(-1), reward)
    assert torch.equal(transitions["action"][step_counts == 1, 0], next_observation[step_counts == 1, 3])
    env_ids, episodes, steps, _ = next_observation.long().T
    is_last = steps == compute_episode_length(env_ids, episodes)
    assert torch.equal(transitions["next", "terminated"].view(-1), is_last & (episodes % 2 == 0))
    return step_counts


def assert_goals_are_from_later_in_the_episode(batch):
    desired, achieved = batch["desired_goal"], batch["next", "achieved_goal"]
    is_relabeled = desired[:, 0] >= 0
    assert 0.75 < is_relabeled.float().mean() < 0.85 and torch.equal(desired, batch["next", "desired_goal"])
    offsets = (desired - achieved)[is_relabeled]
    assert not offsets[:, :2].any() and offsets[:, 2].min() == 0 and offsets[:, 2].max() > 3
    assert torch.equal(batch["next", "reward"][is_relabeled, 0], -(offsets[:, 2] > 0).float())


def assert_every_worker_gets_new_weights(settings, components=None):
    """Saturates the learner's actor at the highest action, then at the lowest, and waits for every env to follow."""
    config = make_tiny_config(env="toy_envs:Counting-v0", frames=10**5, random_frames=0, **settings)
    trainer, latest_actions, switch_frames = make_trainer(config, **(components or {})), {}, []
    biases, expected_actions = (1e8, -1e8), (Counting.action_space.high.item(), Counting.action_space.low.item())

    def set_actor_bias():
        trainer.loss_module.actor_network.layers[-1].bias.data[0] = biases[len(switch_frames)]

    def record_actions(rollout):
        transitions = rollout[rollout.get(("collector", "mask"), torch.ones(rollout.shape, dtype=torch.bool))]
        env_ids = transitions["observation"][:, 0]
        for env_id in env_ids.unique().tolist():
            latest_actions[env_id] = set(transitions["action"][env_ids == env_id].view(-1).tolist())
        if list(latest_actions.values()) == [{expected_actions[len(switch_frames)]}] * config.num_envs:
            switch_frames.append(trainer.collected_frames)
        if len(switch_frames) == 2 or trainer.collected_frames > 5_000:
            trainer.request_stop()

    trainer.register_op("pre_optim_steps", set_actor_bias)
    trainer.register_op("post_steps_log", record_actions)
    trainer.train()
    assert len(switch_frames) == 2
    if not config.asynchronous:
        assert switch_frames[1] == 2 * switch_frames[0] <= 2 * 2 * 52  # Each change affects the next rollout.
