"""The ring and the adapter for users' buffers, compared with a reference that keeps Python lists."""

import gc
import io
from collections import Counter
from pathlib import Path

import pytest
import torch
from counting import assert_real
from helpers import assert_identical, make_tiny_config, run_training
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode
from torchrl.data import (
    HERReplayBuffer,
    LazyMemmapStorage,
    LazyTensorStorage,
    ListStorage,
    OfflineToOnlineReplayBuffer,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    TensorDictPrioritizedReplayBuffer,
    TensorDictReplayBuffer,
)
from torchrl.envs.transforms import MultiStepTransform

from tqc_torchrl import make_trainer, resume_trainer
from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.adapters import BufferReplay
from tqc_torchrl.replay.ring import RingReplay
from tqc_torchrl.rollouts import DONE, ENV_INDEX, MASK, REWARD, TERMINATED, TRAJECTORY_ID
from tqc_torchrl.specs import get_observation_fields

FIELDS, GAMMA = get_observation_fields(1), 0.5


class RandomRollouts:
    """Creates rollouts whose observation is a unique transition id, and records the episodes of each env."""

    def __init__(self, env_count, first_id=0):
        self.env_count, self.next_id = env_count, first_id
        self.histories = [[] for _ in range(env_count)]  # (transition id, episode's first id, terminated)
        self._is_done = [True] * env_count

    def create_rollout(self, step_count, is_irregular=True):
        """An irregular rollout has a subset of the envs, masked steps, and episodes interrupted by `is_init`."""
        env_indices = torch.arange(self.env_count)
        if is_irregular:
            env_indices = torch.randperm(self.env_count)[: 1 + int(torch.randint(self.env_count, ()))]
        shape = (len(env_indices), step_count)
        mask, is_init = torch.rand(shape) >= 0.2 * is_irregular, torch.rand(shape) < 0.1 * is_irregular
        done = torch.rand(shape) < 0.15
        terminated, ids = done & (torch.rand(shape) < 0.5), torch.full(shape, torch.nan)
        for step, row in mask.T.nonzero().tolist():
            env_index = int(env_indices[row])
            is_first = is_init[row, step] or self._is_done[env_index]  # Either flag alone must end an episode.
            episode = self.next_id if is_first else self.histories[env_index][-1][1]
            self.histories[env_index].append((self.next_id, episode, bool(terminated[row, step])))
            ids[row, step], self._is_done[env_index] = self.next_id, bool(done[row, step])
            self.next_id += 1
        ids = ids.unsqueeze(-1)
        columns = {"observation": ids, "action": -ids, ("next", "observation"): ids + 0.5, REWARD: ids}
        columns |= {TERMINATED: terminated[..., None], DONE: done[..., None], "is_init": is_init[..., None]}
        columns[ENV_INDEX] = env_indices.unsqueeze(1).expand(shape)
        return TensorDict(columns | ({MASK: mask} if is_irregular else {}), batch_size=shape)

    def get_expected(self, n_step, time_capacity=10**9):
        """Maps each stored id to its (n-step reward, next observation, terminated, step count)."""
        expected = {}
        for history in self.histories:
            stored = history[-time_capacity:]
            for index, (first_id, episode, _) in enumerate(stored):
                window = [entry for entry in stored[index : index + n_step] if entry[1] == episode]
                reward = sum(GAMMA**offset * entry[0] for offset, entry in enumerate(window))
                expected[first_id] = (reward, window[-1][0] + 0.5, window[-1][2], len(window))
        return expected


def summarize_batch(batch):
    assert torch.equal(batch["action"], -batch["observation"])
    steps = batch.get("steps_to_next_obs", torch.ones(len(batch)))
    columns = (batch["observation"], batch[REWARD], batch["next", "observation"], batch[TERMINATED], steps)
    return {row[0]: row[1:] for row in zip(*(column.view(-1).tolist() for column in columns), strict=True)}


def create_replay(capacity, env_count, **options):
    return RingReplay(FIELDS, (1,), capacity, env_count=env_count, gamma=GAMMA, **options)


def fill_replay(replay, env_count, rollout_count=8, **options):
    rollouts = RandomRollouts(env_count)
    for _ in range(rollout_count):
        replay.add_rollout(rollouts.create_rollout(6, **options))
    return rollouts


def save_and_load(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def sample_seeded(replay, batch_size=2_000):
    return replay.sample_batch(batch_size, torch.Generator().manual_seed(0))


@pytest.mark.parametrize("seed", range(24))
def test_ring_matches_reference(seed, tmp_path):
    torch.manual_seed(seed)
    env_count, n_step, time_capacity = 1 + seed % 4, (1, 2, 4)[seed % 3], (5, 13, 100)[seed // 8]
    demonstrations = RandomRollouts(1, first_id=5_000)
    replay = create_replay(
        env_count * time_capacity,
        env_count,
        n_step=n_step,
        prioritized=seed % 5 == 0,
        storage_location=tmp_path / "replay" if seed % 7 == 0 else None,
        demonstrations=demonstrations.create_rollout(9, is_irregular=False) if seed % 2 else None,
    )
    rollouts = RandomRollouts(env_count)
    for _ in range(8):
        replay.add_rollout(rollouts.create_rollout(4 + int(torch.randint(8, ()))))
        expected = rollouts.get_expected(n_step, time_capacity) | demonstrations.get_expected(n_step)
        assert len(replay) == len(replay.buffer) == len(expected)
        assert summarize_batch(replay.buffer[:]) == expected
    assert summarize_batch(sample_seeded(replay, 4_000)) == expected
    batch, info = replay.buffer.sample(100, return_info=True)
    assert (batch == replay.buffer[info["index"]]).all()


def test_sampling_is_uniform_over_unequally_filled_envs():
    replay = create_replay(400, 4, demonstrations=RandomRollouts(1, 5_000).create_rollout(5, is_irregular=False))
    fill_replay(replay, 4)
    assert len(replay.ring.get_sizes().unique()) > 1
    counts = Counter(replay.gather_batch(torch.arange(3 * len(replay)))["observation"].view(-1).tolist())
    assert len(counts) == len(replay) and set(counts.values()) == {3}


def test_buffer_indexes_in_collection_order():
    replay = create_replay(300, 3)
    assert len(replay.buffer[:]) == 0
    fill_replay(replay, 3, rollout_count=2, is_irregular=False)
    buffer, ids = replay.buffer, torch.arange(36.0)
    assert isinstance(buffer, ReplayBuffer) and buffer.write_count == 36 and buffer[5].shape == ()
    for index in (slice(None), slice(-7, None), slice(3, 99, 2), slice(9, 2), 5, -1, [4, 2], ids > 30):
        assert torch.equal(buffer[index]["observation"].squeeze(-1), ids[index])
    with pytest.raises(IndexError):
        buffer[36]
    buffer[3] = buffer[7]
    assert buffer[3]["observation"] == 7
    buffer.empty()
    assert len(buffer) == 0


@pytest.mark.parametrize("n_step", [1, 3])
def test_extended_transitions_join_no_collected_episode(n_step):
    source, replay = create_replay(200, 1, n_step=n_step), create_replay(600, 3, n_step=n_step)
    extension = RandomRollouts(1, first_id=5_000)
    source.add_rollout(extension.create_rollout(20, is_irregular=False))
    rollouts = fill_replay(replay, 3, rollout_count=2)
    expected = rollouts.get_expected(n_step) | extension.get_expected(n_step)
    indices = replay.buffer.extend(source.buffer[:])
    assert (replay.buffer[indices] == source.buffer[:]).all()
    replay.add_rollout(rollouts.create_rollout(5))
    assert expected.items() <= summarize_batch(replay.buffer[:]).items()
    with pytest.raises(InputError, match="needs 'action'"):
        replay.buffer.extend(source.buffer[:].exclude("action"))


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"n_step": 3, "prioritized": True}], ids=str)
def test_operator_count_is_independent_of_env_count_and_has_no_host_read(options):
    operator_counts = set()
    for env_count in (2, 64):
        replay, rollouts = create_replay(10_000, env_count, **options), RandomRollouts(env_count)
        replay.add_rollout(rollouts.create_rollout(2, is_irregular=False))
        rollout = rollouts.create_rollout(4)
        with OperatorRecorder() as recorder:
            replay.add_rollout(rollout)
            replay.update_priorities(replay.sample_batch(8)["index"], torch.rand(8))
        assert not {"_local_scalar_dense", "nonzero"} & set(recorder.names)
        operator_counts.add(len(recorder.names))
    assert len(operator_counts) == 1


@pytest.mark.parametrize("env_count", [1, 3])
def test_gather_batch_traces_once_while_the_ring_fills(env_count):
    torch.compiler.reset()
    demonstrations = RandomRollouts(1, 5_000).create_rollout(5, is_irregular=False)
    replay = create_replay(30, env_count, n_step=3, demonstrations=demonstrations)
    rollouts, random_integers = fill_replay(replay, env_count, rollout_count=1), torch.randint(2**62, (64,))
    gather_batch = torch.compile(replay.gather_batch, fullgraph=True, backend="aot_eager")
    gather_batch(random_integers)
    with torch.compiler.set_stance("fail_on_recompile"):
        for _ in range(6):
            replay.add_rollout(rollouts.create_rollout(6))
            assert (gather_batch(random_integers) == replay.gather_batch(random_integers)).all()
    assert replay.is_capturable and not create_replay(30, 1, prioritized=True).is_capturable


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("rollout_device", ["cpu", "cuda"])
@pytest.mark.parametrize("prioritized", [False, True])
def test_cuda_ring_matches_reference_without_synchronizing(rollout_device, prioritized):
    replay, rollouts = create_replay(60, 3, n_step=3, device="cuda", prioritized=prioritized), RandomRollouts(3)
    batches = [rollouts.create_rollout(6).to(rollout_device) for _ in range(12)]
    replay.add_rollout(batches[0])
    torch.cuda.set_sync_debug_mode("error")
    try:
        for rollout in batches[1:]:
            replay.add_rollout(rollout)
            batch = replay.sample_batch(4_000, torch.Generator("cuda"))
            replay.update_priorities(batch["index"], torch.ones(4_000, device="cuda"))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    restored = create_replay(60, 3, n_step=3, device="cuda", prioritized=prioritized)
    restored.load_state_dict(save_and_load(replay.state_dict()))
    assert summarize_batch(batch) == summarize_batch(restored.buffer[:]) == rollouts.get_expected(3, 20)


def test_prioritized_sampling_follows_td_errors():
    replay = create_replay(100, 2, prioritized=True)
    rollouts = fill_replay(replay, 2, rollout_count=4, is_irregular=False)
    td_errors = torch.arange(1.0, 49)
    replay.update_priorities(torch.arange(48), td_errors)
    replay.add_rollout(rollouts.create_rollout(1, is_irregular=False))
    priorities = torch.cat([td_errors, torch.tensor([48.0, 48.0])]) ** 0.6  # New transitions get the maximum.
    batch = sample_seeded(replay, 200_000)
    torch.testing.assert_close(batch["index"].bincount() / 200_000, priorities / priorities.sum(), atol=0, rtol=0.15)
    torch.testing.assert_close(batch["priority_weight"], priorities[batch["index"]] ** -0.4)
    assert torch.equal(batch["observation"].view(-1), batch["index"].float())
    assert (sample_seeded(replay) == sample_seeded(replay)).all()
    replay.update_priorities(torch.arange(2), torch.tensor([torch.nan, torch.inf]))
    assert sample_seeded(replay)["priority_weight"].isfinite().all()


def test_training_updates_the_priority_of_the_sampled_transition():
    trainer = run_training(prioritized=True, frames=150, random_frames=100)
    buffer = trainer.replay_buffer
    buffer.storage[:][REWARD][17] = 1e7
    trainer.stepper.update_from_replay(60)
    assert (buffer.sample(200, return_info=True)[1]["index"] == 17).float().mean() > 0.5


@pytest.mark.parametrize("prioritized", [False, True])
@pytest.mark.parametrize(("capacity", "new_capacity"), [(30, 30), (300, 300), (300, 900)])
def test_restored_ring_continues_bit_identically(capacity, new_capacity, prioritized):
    original, restored = (
        create_replay(size, 3, n_step=3, prioritized=prioritized) for size in (capacity, new_capacity)
    )
    rollouts = fill_replay(original, 3)
    original.update_priorities(sample_seeded(original, 50)["index"], 5 * torch.rand(50))
    state = save_and_load(original.state_dict())
    restored.load_state_dict(state)
    for column in state["columns"].values():
        column.zero_()  # The ring must not share memory with a checkpoint.
    rollout = rollouts.create_rollout(3)
    for replay in (original, restored):
        replay.add_rollout(rollout)
    assert (sample_seeded(original) == sample_seeded(restored)).all()
    assert_identical(original.state_dict() | {"time_capacity": new_capacity // 3}, restored.state_dict())


@pytest.mark.parametrize(("new_capacity", "new_env_count"), [(300, 3), (9, 3), (30, 2), (30, 7)])
def test_ring_of_another_geometry_loads_every_transition(new_capacity, new_env_count):
    demonstrations = RandomRollouts(1, 5_000).create_rollout(5, is_irregular=False)
    original = create_replay(30, 3, n_step=3, prioritized=True, demonstrations=demonstrations)
    fill_replay(original, 3)
    original.update_priorities(sample_seeded(original, 50)["index"], torch.rand(50))
    restored = create_replay(new_capacity, new_env_count, n_step=3, prioritized=True)
    restored.load_state_dict(original.state_dict())
    assert summarize_batch(restored.buffer[:]) == summarize_batch(original.buffer[:])
    weights = [
        dict(zip(batch["observation"].view(-1).tolist(), batch["priority_weight"].tolist(), strict=True))
        for batch in (sample_seeded(original, 20_000), sample_seeded(restored, 20_000))
    ]
    assert weights[0] == pytest.approx(weights[1])


def test_state_size_follows_the_stored_transitions():
    replay = create_replay(10**6, 4)
    fill_replay(replay, 4, is_irregular=False)
    torch.save(replay.state_dict(), file := io.BytesIO())
    assert len(file.getvalue()) < 17 * len(replay) + 4_000


@pytest.mark.parametrize("storage", ["device", "disk"])
def test_oversized_buffer_is_refused_with_its_size(tmp_path, storage):
    with pytest.raises(InputError, match=r"needs 33,000,000\.0 GB"):
        make_trainer(make_tiny_config(frames=10**15, buffer_size=10**15, buffer_storage=storage))
    assert not (tmp_path / "run").exists()
    assert make_trainer(make_tiny_config(buffer_size=10**15)).replay_buffer.storage.max_size <= 1_000


def test_runs_of_similar_length_have_equal_capacity():
    trainers = [make_trainer(make_tiny_config(frames=frames, out=f"run-{frames}")) for frames in (150, 900)]
    assert [trainer.replay_buffer.storage.max_size for trainer in trainers] == [1_000, 1_000]


def test_full_buffer_holds_the_latest_transitions():
    transitions = run_training(env="Counting-v0", buffer_size=120).replay_buffer[:]
    assert_real(transitions)
    assert len(transitions) == 120 and transitions["observation"][:, 1].min() > 30


def test_disk_buffer_is_mapped_in_the_run_directory_and_resumes(tmp_path):
    trainer, paths = make_trainer(make_tiny_config(buffer_storage="disk")), []
    trainer.register_op("post_steps", lambda: paths.extend((tmp_path / "run/replay").rglob("*.memmap")))
    trainer.train()
    assert paths and not (tmp_path / "run/replay").exists()
    resumed = resume_trainer("run", frames=400)
    resumed.train()
    assert (resumed.replay_buffer[:300] == trainer.replay_buffer[:]).all()


def test_disk_files_of_another_ring_are_deleted_only_once_training_starts(tmp_path):
    first, second, third = (create_replay(30, 1, storage_location=tmp_path / "replay") for _ in range(3))
    fill_replay(first, 1)
    paths = set(tmp_path.rglob("*.memmap"))
    second.load_state_dict(first.state_dict())
    second.close()
    assert set(tmp_path.rglob("*.memmap")) == paths
    fill_replay(third, 1)
    assert not paths & set(tmp_path.rglob("*.memmap"))


USER_BUFFERS = {
    "tensor": lambda size: ReplayBuffer(storage=LazyTensorStorage(size)),
    "memmap": lambda size: TensorDictReplayBuffer(storage=LazyMemmapStorage(size), batch_size=8),
    "list": lambda size: ReplayBuffer(storage=ListStorage(size)),
    "without replacement": lambda size: ReplayBuffer(
        storage=LazyTensorStorage(size), sampler=SamplerWithoutReplacement()
    ),
    "prioritized": lambda size: TensorDictPrioritizedReplayBuffer(alpha=1, beta=1, storage=LazyTensorStorage(size)),
}


@pytest.mark.parametrize("n_step", [1, 4])
@pytest.mark.parametrize("kind", USER_BUFFERS)
def test_user_buffer_matches_reference_across_a_checkpoint(kind, n_step):
    if kind == "prioritized":
        pytest.importorskip("torchrl._torchrl", exc_type=ImportError)
    original, restored = (
        BufferReplay(USER_BUFFERS[kind](500), FIELDS, (1,), env_count=3, n_step=n_step, gamma=GAMMA) for _ in range(2)
    )
    rollouts = fill_replay(original, 3, rollout_count=4)
    restored.load_state_dict(save_and_load(original.state_dict()))
    for _ in range(4):
        restored.add_rollout(rollouts.create_rollout(5))
    restored.flush()
    transitions = restored.buffer[:]
    assert len(transitions) == rollouts.next_id and summarize_batch(transitions) == rollouts.get_expected(n_step)
    episodes = {entry[0]: entry[1] for history in rollouts.histories for entry in history}
    pairs = {(episodes[int(row["observation"])], int(row[TRAJECTORY_ID])) for row in transitions}
    assert len(pairs) == len(set(episodes.values())) == len(transitions[TRAJECTORY_ID].unique())
    assert (transitions[DONE] >= transitions[TERMINATED]).all()
    batch_size = restored.fixed_batch_size or 32
    assert {len(restored.sample_batch(batch_size)) for _ in range(10)} == {batch_size}


class UnloadableSampler(RandomSampler):
    def state_dict(self):
        return {"schedule": range(3)}


@pytest.mark.parametrize(
    ("create_buffer", "message"),
    [
        (lambda storage: ReplayBuffer(storage=storage, transform=MultiStepTransform(3, 0.9)), "Set n_step instead"),
        (lambda storage: HERReplayBuffer(storage=storage, reward_fn=lambda rows: rows["reward"]), "Set hindsight"),
        (lambda storage: OfflineToOnlineReplayBuffer(ReplayBuffer(), online_storage=storage), "OfflineToOnline"),
        (lambda storage: ReplayBuffer(storage=storage, sampler=UnloadableSampler()), "UnloadableSampler cannot"),
        (lambda storage: ReplayBuffer(storage=LazyTensorStorage(100, ndim=2)), "one-dimensional"),
    ],
)
def test_unsupported_user_buffer_is_refused_before_training(create_buffer, message):
    with pytest.raises(InputError, match=message):
        make_trainer(make_tiny_config(), replay_buffer=create_buffer(LazyTensorStorage(100)))


def test_buffer_round_trips_through_torchrl_serialization(tmp_path):
    original, from_files, from_state = (create_replay(30, 3, n_step=3, prioritized=True) for _ in range(3))
    fill_replay(original, 3)
    original.buffer.dumps(tmp_path / "buffer")
    from_files.buffer.loads(tmp_path / "buffer")
    from_state.buffer.load_state_dict(original.buffer.state_dict())
    for restored in (from_files, from_state):
        assert (restored.buffer[:] == original.buffer[:]).all()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's memory map")
@pytest.mark.parametrize("kind", ["ring", "list", "without replacement"])
def test_resumed_replay_does_not_map_the_checkpoint(tmp_path, kind):
    def create_components():
        return {} if kind == "ring" else {"replay_buffer": USER_BUFFERS[kind](500)}

    run_training(create_components(), frames=150, n_step=3, prioritized=kind == "ring")
    trainer = resume_trainer("run", frames=200, **create_components())
    gc.collect()
    assert str(tmp_path / "run/checkpoints") not in Path("/proc/self/maps").read_text()
    trainer.train()
    assert len(trainer.replay_buffer) == 200


@pytest.mark.slow
def test_multi_env_n_step_sampling_compiles_into_the_update():
    trainer = run_training(compile=True, preset="small", n_step=3, num_envs=3, buffer_size=200)
    with torch.compiler.set_stance("fail_on_recompile"):
        trainer.stepper.update_from_replay(3)
    assert trainer.stepper.is_compiled and trainer.replay.is_capturable


@pytest.mark.parametrize("seed", range(6))
def test_recency_bias_weights_each_env_by_position_in_time(seed):
    torch.manual_seed(seed)
    env_count, recency_bias, time_capacity = 1 + seed % 3, 1 + seed % 2, (7, 100)[seed // 3]
    replay = create_replay(env_count * time_capacity, env_count, recency_bias=recency_bias)
    histories = [history[-time_capacity:] for history in fill_replay(replay, env_count).histories]
    counts = Counter(sample_seeded(replay, 100_000)["observation"].view(-1).tolist())
    assert counts.keys() <= {entry[0] for history in histories for entry in history}
    for history in filter(None, histories):
        frequencies = torch.tensor([counts[entry[0]] for entry in history]).cumsum(0) / 100_000
        positions = torch.arange(1, len(history) + 1) / len(history)
        expected = positions ** (1 + recency_bias) * len(history) / len(replay)
        torch.testing.assert_close(frequencies, expected, atol=0.01, rtol=0)
