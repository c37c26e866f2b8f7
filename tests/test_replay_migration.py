"""Replay contents of format 1 and 2 checkpoints."""

import shutil
from collections import Counter

import gymnasium
import pytest
import torch
from helpers import ROOT
from tensordict import TensorDict
from test_replay import FIELDS, GAMMA, RandomRollouts, create_replay, sample_seeded, summarize_batch
from torchrl.data import LazyTensorStorage, ReplayBuffer

from tqc_torchrl import resume_trainer
from tqc_torchrl.persistence.replay_migration import migrate_replay, rename_legacy_keys
from tqc_torchrl.replay.adapters import BufferReplay
from tqc_torchrl.replay.ring import RingReplay
from tqc_torchrl.rollouts import DONE, REWARD, TERMINATED, TRAJECTORY_ID
from tqc_torchrl.specs import get_observation_fields


def load_fixture(name):
    """The resumed trainer, and the replay state, stored rows and pending rows of its checkpoint."""
    shutil.copytree(ROOT / "tests/fixtures" / name / "run", "run")
    checkpoint = torch.load("run/checkpoints/000000000250.pt", weights_only=True)
    saved, pending = checkpoint["replay"], checkpoint["hooks"]["storing"]["waiting"]
    rows, pending = (columns and TensorDict(columns).auto_batch_size_(1) for columns in (saved["rows"], pending))
    return resume_trainer("run", frames=400), saved, rows, pending


def count_rows(transitions, keys):
    return Counter(
        map(tuple, torch.cat([transitions[key].double().view(len(transitions), -1) for key in keys], 1).tolist())
    )


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "tests/fixtures").glob("format-[12]*")))
def test_stored_run_keeps_every_transition_and_resumes(name):
    trainer, _, rows, pending = load_fixture(name)
    restored, keys = trainer.replay_buffer[:], list(rows.exclude("steps_left").keys(True, True))
    assert count_rows(rows, keys) <= count_rows(restored, keys)
    start_keys = ["observation", "action"]
    pending_counts = Counter() if pending is None else count_rows(pending, start_keys)
    assert count_rows(restored, start_keys) == count_rows(rows, start_keys) + pending_counts
    trainer.train()
    assert len(trainer.replay_buffer) == min(400, trainer.config.buffer_size)


def test_stored_priorities_stay_with_their_transitions():
    trainer, saved, rows, _ = load_fixture("format-2-prioritized")
    weights = (saved["priorities"] / saved["priorities"].min()) ** -0.4
    expected = dict(zip(rows["action"].view(-1).tolist(), weights.tolist(), strict=True))
    batch = sample_seeded(trainer.replay, 20_000)
    actual = dict(zip(batch["action"].view(-1).tolist(), batch["priority_weight"].tolist(), strict=True))
    assert len(set(actual.values())) > 20 and actual == pytest.approx(expected, rel=1e-5)


def test_stored_hindsight_rows_keep_their_episodes():
    trainer, _, rows, pending = load_fixture("format-2-hindsight")
    trajectory_ids = pending[TRAJECTORY_ID]
    pending["steps_left"] = (trajectory_ids == trajectory_ids[:, None]).triu(1).sum(1)
    expected = {}
    for part in (rows, pending):
        for index, steps_left in enumerate(part["steps_left"].tolist()):
            goals = part["next", "achieved_goal"][index : index + steps_left + 1].tolist()
            expected[tuple(part["action"][index].tolist())] = {
                *map(tuple, [*goals, part["desired_goal"][index].tolist()])
            }
    batch, actual = sample_seeded(trainer.replay, 200_000), {action: set() for action in expected}
    for action, goal in zip(batch["action"].tolist(), batch["desired_goal"].tolist(), strict=True):
        actual[tuple(action)].add(tuple(goal))
    assert actual == expected


def create_legacy_checkpoint(write_count, capacity, demonstration_count, excluded_keys):
    """A buffer in which write number i is transition id i, with two pending transitions of one episode."""
    ids = torch.arange(write_count + 2.0).unsqueeze(1)
    flags = torch.zeros_like(ids, dtype=torch.bool)
    columns = {"observation": ids, "action": -ids, ("next", "observation"): ids + 0.5, REWARD: ids}
    columns |= {TERMINATED: flags, DONE: flags, TRAJECTORY_ID: torch.full((len(ids),), 7)}
    written, pending = TensorDict(columns, batch_size=[len(ids)]).split(write_count)
    written["steps_to_next_obs"] = torch.full((write_count, 1), 3, dtype=torch.int16)
    rows = written[-capacity:].apply(lambda column: column.roll(write_count % len(column), 0)).exclude(*excluded_keys)
    replay = {"rows": dict(rows.items(True, True)), "written": write_count, "sampler": {}}
    return {"replay": replay, "prefilled": demonstration_count, "hooks": {"storing": {"waiting": pending.to_dict()}}}


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize("write_count", [20, 34, 75])
@pytest.mark.parametrize("has_user_buffer", [False, True])
def test_wrapped_buffer_with_demonstrations_migrates(has_user_buffer, write_count, env_count):
    checkpoint = create_legacy_checkpoint(write_count, 30, 10, () if has_user_buffer else ("collector", DONE))
    replay = create_replay(30, env_count, n_step=3)
    if has_user_buffer:
        buffer = ReplayBuffer(storage=LazyTensorStorage(30))
        replay = BufferReplay(buffer, FIELDS, (1,), env_count=env_count, n_step=3, gamma=GAMMA)
    replay.load_state_dict(migrate_replay(checkpoint))
    stored_ids = range(write_count)[-30:]
    assert {i: (i, i + 0.5, False, 3) for i in stored_ids}.items() <= summarize_batch(replay.buffer[:]).items()
    replay.flush()
    pending = (write_count + GAMMA * (write_count + 1), write_count + 1.5, False, 2)
    assert summarize_batch(replay.buffer[:])[write_count] == pending

    replay.add_rollout(RandomRollouts(env_count, first_id=1_000).create_rollout(60, is_irregular=False))
    remaining_ids = {i for i in summarize_batch(replay.buffer[:]) if i < 1_000}
    assert remaining_ids == {i for i in stored_ids if i < 10}


def test_observation_key_that_became_reserved_is_renamed():
    checkpoint = create_legacy_checkpoint(20, 30, 0, ("collector", DONE))
    checkpoint["hooks"]["storing"]["waiting"] = None
    rows = checkpoint["replay"]["rows"]
    rows["scale"], rows["next", "scale"] = rows.pop("observation"), rows.pop(("next", "observation"))
    (field,) = get_observation_fields(gymnasium.spaces.Dict(scale=gymnasium.spaces.Box(0, 99, (1,))))
    state, replay = migrate_replay(checkpoint), RingReplay([field], (1,), 30, n_step=3)
    rename_legacy_keys(state, [field])
    replay.load_state_dict(state)
    assert field.key != "scale" and torch.equal(replay.buffer[:]["next", field.key], rows["next", "scale"])
