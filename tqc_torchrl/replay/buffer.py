"""A TorchRL `ReplayBuffer` over the ring: the flat view that users see as ``trainer.replay_buffer``."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import RandomSampler, ReplayBuffer, RoundRobinWriter, Storage

from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.hindsight import HindsightRelabeler
from tqc_torchrl.replay.storage import TransitionRing
from tqc_torchrl.replay.transitions import EPISODE_INDEX, STEPS_TO_NEXT_OBSERVATION, Columns, compute_episode_indices
from tqc_torchrl.specs import Field


class RingStorage(Storage):
    """The stored transitions in slot order. An index counts filled slots only, so it runs from 0 to ``len - 1``."""

    def __init__(self, ring: TransitionRing) -> None:
        super().__init__(ring.slot_count)
        self.ring, self.device = ring, ring.device

    def __len__(self) -> int:
        return self.ring.count_transitions()

    def get(self, index: Any) -> TensorDictBase:
        """One-step transitions of a contiguous slice are views, as in TorchRL's tensor storages."""
        slots = self.get_slots(index)
        if not self.ring.columns:
            return TensorDict(batch_size=slots.shape)
        if isinstance(index, slice) and self.ring.n_step == 1 and len(slots) and (slots.diff() == 1).all():
            start, stop = int(slots[0]), int(slots[-1]) + 1
            columns = {key: column[start:stop] for key, column in self.ring.columns.items() if key != EPISODE_INDEX}
        else:
            columns = self.ring.read_transitions(slots.reshape(-1))
        transitions = TensorDict(columns, batch_size=[slots.numel()], device=self.device)
        return transitions.reshape(slots.shape) if slots.ndim else transitions[0]

    def set(self, cursor: Any, data: TensorDictBase, *, set_cursor: bool = True) -> None:
        """Overwrite stored transitions."""
        if self.ring.n_step > 1:
            raise InputError("n-step transitions are computed at sampling time, so they cannot be assigned.")
        slots = self.get_slots(cursor)
        for key, column in self.ring.columns.items():
            if (value := data.get(key, None)) is not None:
                column[slots] = value.to(column)

    def get_slots(self, index: Any) -> Tensor:
        """Convert an integer, a slice, an integer array or a boolean mask to slots."""
        self.ring.write_pending_demonstrations()
        length = len(self)
        if isinstance(index, slice):
            index = torch.arange(*index.indices(length), device=self.device) if range(length)[index] else []
        indices = torch.as_tensor(index, device=self.device)
        indices = indices.nonzero().view(-1) if indices.dtype == torch.bool else indices.long()
        if ((indices >= length) | (indices < -length)).any():
            raise IndexError(f"Index out of range for a replay buffer of {length:,} transitions.")
        indices = indices % max(length, 1)
        dense_count, sparse_slots = self._find_filled_slots()
        if not len(sparse_slots):
            return indices
        return indices.where(indices < dense_count, sparse_slots[(indices - dense_count).clamp_min(0)])

    def get_indices(self, slots: Tensor) -> Tensor:
        """The inverse of `get_slots`."""
        dense_count, sparse_slots = self._find_filled_slots()
        slots = slots.to(self.device)
        return slots.where(slots < dense_count, dense_count + torch.searchsorted(sparse_slots, slots))

    def contains(self, item: Any) -> Any:
        return (item >= 0) & (item < len(self))

    def state_dict(self) -> dict[str, Any]:
        return self.ring.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.ring.load_state_dict(state_dict)
        self.max_size = self.ring.slot_count

    def dumps(self, path: str | Path) -> None:
        Path(path).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), Path(path, "ring.pt"))

    def loads(self, path: str | Path) -> None:
        self.load_state_dict(torch.load(Path(path, "ring.pt"), weights_only=True))

    def _empty(self) -> None:
        self.ring.clear()

    def _find_filled_slots(self) -> tuple[int, Tensor]:
        """The number of leading slots that are all filled, and the filled slots after them."""
        sizes = self.ring.get_sizes().to(self.device)
        min_size, max_size = int(sizes.min()), int(sizes.max())
        is_filled = torch.arange(min_size, max_size, device=self.device).unsqueeze(1) < sizes
        dense_count = self.ring.demonstration_count + min_size * self.ring.env_count
        return dense_count, dense_count + is_filled.view(-1).nonzero().view(-1)


class RingWriter(RoundRobinWriter):
    """Writes flat transitions, which never join an episode that is being collected."""

    def __init__(self, fields: Sequence[Field]) -> None:
        super().__init__()
        self._fields = fields

    def add(self, data: TensorDictBase) -> Tensor:
        return self.extend(data.unsqueeze(0))[0]

    def extend(self, data: TensorDictBase) -> Tensor:
        ring, transitions = self._storage.ring, data.reshape(-1).detach()
        episode_indices = torch.arange(len(transitions))
        if not len(transitions):
            return episode_indices
        columns = get_ring_columns(transitions, ring)
        if ring.tracks_episodes and STEPS_TO_NEXT_OBSERVATION not in transitions:
            is_first = compute_episode_indices(transitions, self._fields).cpu().diff(prepend=torch.tensor([-1])) != 0
            is_first[:: ring.time_capacity] = True  # A longer episode would overwrite its own start.
            episode_indices = is_first.cumsum(0) - 1
        return self._storage.get_indices(ring.write_episodes(columns, episode_indices))


class RingPrioritizedSampler(RandomSampler):
    """Samples by the ring's `PriorityTable`."""

    is_prioritized = True

    def sample(self, storage: RingStorage, batch_size: int) -> tuple[Tensor, dict[str, Tensor]]:
        storage.ring.write_pending_demonstrations()
        if storage.ring.priority_table is None:
            raise RuntimeError("Cannot sample from an empty storage.")
        slots, weights = storage.ring.priority_table.sample_slots(batch_size, self._rng)
        return storage.get_indices(slots), {"priority_weight": weights}

    def update_priority(self, index: Any, priority: Any, *, storage: RingStorage) -> None:
        slots = storage.get_slots(index)  # Raises for an empty ring, which has no table.
        if storage.ring.priority_table is not None:
            storage.ring.priority_table.update_priorities(slots, torch.as_tensor(priority))


class RingReplayBuffer(ReplayBuffer):
    """Indexing returns the goals that were collected. With a `relabeler`, `sample` returns hindsight goals."""

    def __init__(self, ring: TransitionRing, fields: Sequence[Field], relabeler: HindsightRelabeler | None) -> None:
        sampler = RingPrioritizedSampler() if ring.is_prioritized else RandomSampler()
        super().__init__(storage=RingStorage(ring), sampler=sampler, writer=RingWriter(fields), collate_fn=_identity)
        self._relabeler = relabeler

    @property
    def write_count(self) -> int:
        ring = self.storage.ring
        return ring.demonstration_count + int(ring.write_counts.sum())

    def sample(self, batch_size: int | None = None, return_info: bool = False, **options: Any) -> Any:
        batch, info = super().sample(batch_size, return_info=True, **options)
        if self._relabeler is not None:
            self._relabeler.relabel_batch(batch, self.storage.ring, self.storage.get_slots(info["index"]), self._rng)
        return (batch, info) if return_info else batch


def get_ring_columns(transitions: TensorDictBase, ring: TransitionRing) -> Columns:
    """The columns of flat `transitions` that `ring` stores, apart from the episode index."""
    row_count = len(transitions)
    steps = transitions.get(STEPS_TO_NEXT_OBSERVATION, torch.ones(row_count))
    if ring.n_step == 1 and (steps != 1).any():
        raise InputError(f"The transitions have {STEPS_TO_NEXT_OBSERVATION} above 1, but the buffer has n_step=1.")
    columns = {}
    for key, (shape, _) in ring.specs.items():
        if key != EPISODE_INDEX:
            column = steps if key == STEPS_TO_NEXT_OBSERVATION else transitions.get(key, None)
            if column is None or column.numel() != row_count * torch.Size(shape).numel():
                found = "no such key" if column is None else f"shape {list(column.shape[1:])}"
                raise InputError(f"Each transition needs {key!r} of shape {list(shape)}; found {found}.")
            columns[key] = column.reshape(row_count, *shape)
    return columns


def _identity(batch: TensorDictBase) -> TensorDictBase:
    return batch
