"""Settings and assertions for test_feature_combinations.py. Under torchrun, it runs the function that is named."""

import sys

import numpy as np
import torch
from distributed_checks import assert_same_on_all_ranks
from helpers import run_training

from tqc_torchrl import load_policy, resume_trainer
from tqc_torchrl.persistence.run_directory import RunDirectory

RECURRENT = dict(recurrent="gru", recurrent_size=8, sequence_length=4, burn_in=2)
SOURCE_FRAMES, DEMONSTRATION_COUNT = 200, 30
FINE_TUNING = dict(
    init_from="source",
    init_replay=True,
    demonstrations="demonstrations.npz",
    demonstration_ratio=0.5,
    pretrain_updates=5,
    learning_rate=1e-6,
    batch_size=32,
    frames=200,
    seed=1,
)


def create_prior_knowledge(**settings):
    """Write the run and the demonstrations that `FINE_TUNING` names."""
    run_training(out="source", frames=SOURCE_FRAMES, average_policy=False, **settings)
    rng, count = np.random.default_rng(0), DEMONSTRATION_COUNT
    arrays = dict(observations=rng.uniform(-1, 1, (count + 1, 3)), actions=rng.uniform(-2, 2, (count, 1)))
    np.savez("demonstrations.npz", **arrays, rewards=np.ones(count), terminals=np.arange(count) == count - 1)


def assert_run_is_fine_tuned(run):
    """At the learning rate of `FINE_TUNING`, every weight stays close to that of the source run."""
    checkpoint = RunDirectory(run).load_checkpoint()
    replay = checkpoint["replay"]
    assert checkpoint["learner"]["updates"] > FINE_TUNING["pretrain_updates"]
    assert replay["demonstration_count"] == DEMONSTRATION_COUNT
    assert replay["write_counts"].sum() == SOURCE_FRAMES + checkpoint["frames"]
    assert (replay["columns"]["next", "reward"] == 1).sum() == DEMONSTRATION_COUNT
    actual, expected = (dict(load_policy(path).actor.named_parameters()) for path in (run, "source"))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    assert not any(torch.equal(actual[name], expected[name]) for name in actual if "weight" in name)


def check_two_ranks():
    trainer = run_training(**FINE_TUNING)
    assert_same_on_all_ranks(trainer.loss_module.state_dict())
    (resumed := resume_trainer("run", frames=300)).train()
    assert_same_on_all_ranks(resumed.loss_module.state_dict())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
