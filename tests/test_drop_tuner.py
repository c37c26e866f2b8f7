import copy

import pytest
import torch
from exact_task import make_exact_loss
from helpers import make_tiny_config, read_metrics, run_training

from tqc_torchrl import DropTuner, make_env, make_trainer
from tqc_torchrl.rollouts import ENV_INDEX, MASK, TRAJECTORY_ID


def collect_rollout(loss, num_envs=1, step_count=108, **env_kwargs):
    env = make_env("Drift-v0", num_envs=num_envs, seed=0, **env_kwargs)
    return env.rollout(step_count, loss.actor_network, break_when_any_done=False)


def tune_drop(loss, num_envs=1, target_bias=0.0, **env_kwargs):
    env = make_env("Drift-v0", num_envs=num_envs, seed=0, **env_kwargs)
    tuner = DropTuner(loss, target_bias=target_bias, interval=100, rate=0.5)
    for _ in range(4):
        tuner.observe(env.rollout(108, loss.actor_network, break_when_any_done=False))
    return loss.top_quantiles_to_drop_per_net


def compute_drop(rollouts, frame_count, state=None):
    """The d of an unbiased critic after one adjustment. It depends on every episode boundary in `rollouts`."""
    loss = make_exact_loss()
    tuner = DropTuner(loss, interval=frame_count)
    if state is not None:
        tuner.load_state_dict(state)
    torch.manual_seed(0)
    for rollout in rollouts:
        tuner.observe(rollout)
    assert loss.top_quantiles_to_drop_per_net != 2
    return loss.top_quantiles_to_drop_per_net


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize(("bias", "low", "high"), [(5.0, 3.8, 4.0), (-5.0, 0.0, 0.2), (0.0, 1.5, 2.5)])
def test_drop_follows_the_critic_bias(bias, low, high, num_envs):
    assert low <= tune_drop(make_exact_loss(bias), num_envs=num_envs) <= high


@pytest.mark.parametrize(("target_bias", "low", "high"), [(-0.5, 3.8, 4.0), (0.5, 0.0, 0.2)])
def test_unbiased_critic_is_moved_toward_the_target_bias(target_bias, low, high):
    assert low <= tune_drop(make_exact_loss(), target_bias=target_bias) <= high


def test_terminations_do_not_count_as_bias():
    assert tune_drop(make_exact_loss(hazard=0.2), num_envs=3, hazard=0.2) == pytest.approx(2, abs=0.5)


def test_drop_stays_within_its_range():
    assert tune_drop(make_exact_loss(5.0, drop=8)) == pytest.approx(25 / 3)
    assert tune_drop(make_exact_loss(-5.0, drop=0.5)) == 0


def test_result_is_independent_of_env_subsets_and_masked_steps():
    rollout = collect_rollout(make_exact_loss(), num_envs=3, step_count=20)
    indexed = rollout.clone().set(ENV_INDEX, torch.arange(3).unsqueeze(1).expand(3, 20))
    indexed[MASK] = torch.ones(3, 20, dtype=torch.bool)
    padding = indexed[:, :2].clone().set(MASK, torch.zeros(3, 2, dtype=torch.bool))
    padding["next", "reward"].fill_(torch.nan)
    padded = torch.cat([indexed[:, :5], padding, indexed[:, 5:]], 1)
    parts = [padded[2:, :9], padded[:2, :13], padded[2:, 9:], padded[:2, 13:]]
    assert compute_drop(parts, 60) == compute_drop([rollout], 60)


def test_is_init_and_unflagged_resets_truncate_the_episode():
    rollout = collect_rollout(make_exact_loss(), step_count=20)
    assert not rollout["next", "done"][2:4].any()
    truncated, interrupted = rollout.clone(), rollout.clone()
    truncated["next", "done"][2] = True
    interrupted["is_init"] = (torch.arange(20) == 3).unsqueeze(1)
    assert compute_drop([interrupted], 20) == compute_drop([truncated], 20) != compute_drop([rollout], 20)
    assert compute_drop([rollout[:3], rollout], 23) == compute_drop([truncated[:3], rollout], 23)


def test_current_and_format_2_state_dicts_load():
    loss = make_exact_loss()
    rollout, tuner = collect_rollout(loss, step_count=20), DropTuner(loss, interval=20)
    rollout[TRAJECTORY_ID] = torch.zeros(20, dtype=torch.int64)
    tuner.observe(rollout[:7])
    legacy_state = {"drop": 2, "recent": [rollout[:7].select(*loss.in_keys, TRAJECTORY_ID).to_dict()], "new_rows": 7}
    for state in (copy.deepcopy(tuner.state_dict()), legacy_state):
        assert compute_drop([rollout[7:]], 20, state) == compute_drop([rollout], 20)


def test_drop_is_logged_and_ignores_warm_up_frames():
    run_training(auto_drop=True, frames=3_200, random_frames=1_500, updates_per_frame=0.02, drop_per_critic=1)
    assert [row["drop_per_critic"] for row in read_metrics("run")][:2] == ["1.0", "1.0"]
    assert float(read_metrics("run")[-1]["drop_per_critic"]) > 1


def test_fine_tuning_starts_from_the_tuned_drop():
    drop = run_training(frames=1_200, out="source").loss_module.top_quantiles_to_drop_per_net
    trainer = make_trainer(make_tiny_config(init_from="source"))
    assert trainer.config.auto_drop and trainer.loss_module.top_quantiles_to_drop_per_net == drop > 0
    trainer = make_trainer(make_tiny_config(init_from="source", drop_per_critic=2))
    assert not trainer.config.auto_drop and trainer.loss_module.top_quantiles_to_drop_per_net == 2
