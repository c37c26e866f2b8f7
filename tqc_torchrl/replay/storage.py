"""The ``[env, time]`` ring of transitions. docs/data-layout.md describes its slots."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.allocation import ColumnAllocator
from tqc_torchrl.replay.priorities import PriorityTable
from tqc_torchrl.replay.transitions import (
    EPISODE_INDEX,
    STEPS_TO_NEXT_OBSERVATION,
    Columns,
    ColumnSpec,
    compute_row_bytes,
    copy_to_device,
    count_episode_boundaries,
    export_tensor,
    is_next_key,
    sum_discounted_rewards,
)
from tqc_torchrl.rollouts import ENV_INDEX, MASK, REWARD

# Bulk writes are split, so that loading a buffer needs no second copy of it.
_MAX_CHUNK_BYTES = 32 << 20


class TransitionRing:
    """One circular buffer of `time_capacity` steps per env, after a segment of demonstrations that is never evicted.

    Step t of env e is in slot ``demonstration_count + (t % time_capacity) * env_count + e`` of every column.
    Time is the outer dimension, so the written slots are a prefix, which a checkpoint saves without a copy.
    One more slot, at the end, receives masked steps. `location` is a device, or a directory for memory-mapped files.
    The columns are allocated on first use. Afterwards only `load_state_dict` can replace a tensor.
    With a `demonstration_ratio` of k / n, any n consecutive samples include exactly k demonstrations.
    """

    def __init__(
        self,
        specs: Mapping[NestedKey, ColumnSpec],
        env_count: int,
        time_capacity: int,
        location: torch.device | Path,
        *,
        demonstration_count: int = 0,
        demonstration_ratio: Fraction | None = None,
        n_step: int = 1,
        gamma: float = 1.0,
        tracks_episodes: bool = False,
        prioritized: bool = False,
        recency_bias: float = 0.0,
    ) -> None:
        self.env_count, self.time_capacity, self.demonstration_count = env_count, time_capacity, demonstration_count
        self.n_step, self.gamma, self.allocator = n_step, gamma, ColumnAllocator(location)
        self.device, self._recency_bias = self.allocator.device, recency_bias
        self.tracks_episodes, self.is_prioritized = tracks_episodes or n_step > 1, prioritized
        self._ratio = None if demonstration_ratio is None else demonstration_ratio.as_integer_ratio()
        self.specs = dict(specs)
        if n_step > 1:
            self.specs[STEPS_TO_NEXT_OBSERVATION] = ColumnSpec((1,), torch.int16)
        if self.tracks_episodes:
            self.specs[EPISODE_INDEX] = ColumnSpec((), torch.int32)
        self.row_bytes = compute_row_bytes(self.specs)
        self.allocator.check_capacity(self.slot_count, self.row_bytes)
        self.columns: Columns = {}
        self.priority_table: PriorityTable | None = None
        self._pending_demonstrations: Columns | None = None
        # These two follow the rollouts' device, so that slots for host rollouts cost no kernel launch.
        self.write_counts = torch.zeros(env_count, dtype=torch.int64)
        self._episode_counts = torch.zeros(env_count, dtype=torch.int64)
        # Sampling reads these two, which stay on the storage's device.
        self._cursors = torch.zeros(env_count, dtype=torch.int64, device=self.device)
        self._cumulative_sizes = torch.zeros(env_count, dtype=torch.int64, device=self.device)

    @property
    def slot_count(self) -> int:
        return self.demonstration_count + self.time_capacity * self.env_count

    def get_sampling_inputs(self) -> list[Tensor | int]:
        """Everything that `select_slots` and `read_transitions` read and that loading or clearing can replace."""
        return [*self.columns.values(), self.demonstration_count, self.time_capacity]

    def get_sizes(self) -> Tensor:
        """The number of stored transitions of each env."""
        return self.write_counts.clamp_max(self.time_capacity)

    def count_transitions(self) -> int:
        return self.demonstration_count + int(self.get_sizes().cpu().numpy().sum())

    def write_rollout(self, rollout: TensorDictBase) -> None:
        """Append the valid steps of an ``[env, time]`` rollout, without reading from the device."""
        if rollout.shape[1] > self.time_capacity:  # Two steps would otherwise share a slot, in undefined order.
            for part in rollout.split(self.time_capacity, 1):
                self.write_rollout(part)
            return
        if self.device.type == "cpu" and not rollout.get("action").is_cpu:
            rollout = rollout.cpu()
        env_indices, mask = rollout.get(ENV_INDEX)[:, 0], rollout.get(MASK, None)
        device = env_indices.device
        self._move_counters(device)
        step_counts = torch.arange(1, rollout.shape[1] + 1, device=device) if mask is None else mask.cumsum(1)
        write_counts = self.write_counts.index_select(0, env_indices).unsqueeze(1) + step_counts
        slots = self._compute_slots(env_indices.unsqueeze(1), write_counts - 1)
        if mask is not None:
            slots = slots.where(mask, self.slot_count)
        values: Columns = {}
        if self.tracks_episodes:
            boundary_counts, totals = count_episode_boundaries(rollout)
            episode_counts = self._episode_counts.index_select(0, env_indices)
            values[EPISODE_INDEX] = (episode_counts.unsqueeze(1) + boundary_counts).int()
            self._episode_counts.index_copy_(0, env_indices, episode_counts + totals)
        if self.n_step > 1:
            values[STEPS_TO_NEXT_OBSERVATION] = torch.ones(*slots.shape, 1, dtype=torch.int16, device=self.device)
        self._write_slots(slots, {key: values[key] if key in values else rollout.get(key) for key in self.specs})
        self.write_counts.index_copy_(0, env_indices, write_counts[:, -1])
        self._publish_counters()

    def set_demonstrations(self, columns: Columns) -> None:
        """The first `demonstration_count` rows of `columns` are written when the columns are allocated."""
        self._pending_demonstrations = columns

    def write_pending_demonstrations(self) -> None:
        """Call this before reading, which may precede the first write."""
        if self._pending_demonstrations is not None:
            self._allocate()

    def write_episodes(self, columns: Columns, episode_indices: Tensor) -> Tensor:
        """Distribute closed episodes over the envs, and return the slots of the rows that fit.

        `episode_indices` numbers the rows' episodes consecutively from 0.
        """
        self._move_counters(torch.device("cpu"))
        env_indices = self.write_counts.argsort(stable=True)[episode_indices % self.env_count]
        columns = columns | {EPISODE_INDEX: self._episode_counts[env_indices] + 1 + episode_indices}
        self._episode_counts += episode_indices[-1] + 2  # A rollout that follows continues none of these episodes.
        return self._append_rows(columns, torch.arange(len(env_indices)), env_indices)

    def select_slots(self, random_integers: Tensor) -> Tensor:
        """Map large non-negative random integers to slots, uniformly apart from the `demonstration_ratio`."""
        collected_count, start = self._cumulative_sizes[-1], self.demonstration_count
        if (is_demonstration := self._assign_demonstrations(random_integers.numel())) is None:
            ranks = random_integers % (collected_count + start)
        else:
            collected_ranks = start + random_integers % collected_count.clamp_min(1)
            ranks = torch.where(is_demonstration.view_as(random_integers), random_integers % start, collected_ranks)
        if self.env_count == 1 and not self._recency_bias:
            return ranks
        ring_ranks = ranks - self.demonstration_count
        env_indices = torch.searchsorted(self._cumulative_sizes, ring_ranks, right=True)
        steps = self._cumulative_sizes[env_indices] - 1 - ring_ranks
        if self._recency_bias:
            # The high bits are independent of the rank. The power is the inverse of the distribution function.
            positions = ((random_integers >> 31).double() / 2**31) ** (1 / (1 + self._recency_bias))
            cursors = self._cursors[env_indices]
            sizes = cursors.clamp_max(self.time_capacity)
            steps = cursors - sizes + (positions * sizes).long()
        slots = self._compute_slots(env_indices, steps)
        return torch.where(ring_ranks < 0, ranks, slots) if self.demonstration_count else slots

    def sample_slots(self, count: int, generator: torch.Generator | None) -> Tensor:
        device = self.device if generator is None else generator.device
        random_integers = torch.randint(2**62, (count,), generator=generator, device=device)
        return self.select_slots(copy_to_device(random_integers, self.device))

    def sample_by_priority(self, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """Return `count` slots and their importance weights. A `demonstration_ratio` takes precedence."""
        assert self.priority_table is not None
        if (is_demonstration := self._assign_demonstrations(count)) is None:
            return self.priority_table.sample_slots(count, generator)
        sizes = self.demonstration_count, self._cumulative_sizes[-1]
        return self.priority_table.sample_segments(*sizes, is_demonstration, generator)

    def read_transitions(self, slots: Tensor) -> Columns:
        """The transitions that start at `slots`. An n-step window stops at the end of its episode and at the cursor."""
        aggregates: Columns = {}
        last_slots = slots
        if self.n_step > 1:
            offsets = torch.arange(self.n_step, device=slots.device)
            later_counts = self._count_later_steps(slots).unsqueeze(1)
            windows = self.advance_slots(slots.unsqueeze(1), offsets.minimum(later_counts))
            episode_indices = self.columns[EPISODE_INDEX][windows]
            is_in_window = (offsets <= later_counts) & (episode_indices == episode_indices[:, :1])
            last_offsets = is_in_window.sum(1, keepdim=True) - 1
            last_slots = windows.gather(1, last_offsets).squeeze(1)
            aggregates[REWARD] = sum_discounted_rewards(self.columns[REWARD][windows, 0], is_in_window, self.gamma)
            # A row that was stored as an n-step transition is an episode of its own, so its offset is 0.
            stored_steps = self.columns[STEPS_TO_NEXT_OBSERVATION][slots]
            aggregates[STEPS_TO_NEXT_OBSERVATION] = stored_steps + last_offsets.to(torch.int16)
        return aggregates | {
            key: column.index_select(0, last_slots if is_next_key(key) else slots)
            for key, column in self.columns.items()
            if key != EPISODE_INDEX and key not in aggregates
        }

    def advance_slots(self, slots: Tensor, step_counts: Tensor) -> Tensor:
        """The slots that are `step_counts` steps after `slots`, in the same env or among the demonstrations."""
        start = self.demonstration_count
        advanced = (slots - start + step_counts * self.env_count) % (self.slot_count - start) + start
        return torch.where(slots < start, slots + step_counts, advanced) if start else advanced

    def get_windows(self, slots: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The ``[slot, offset]`` slots at signed step `offsets` from `slots`, and which hold their env's oldest step.

        A window wraps around within its env's stored steps, or within the demonstrations.
        """
        start, slots = self.demonstration_count, slots.unsqueeze(1)
        env_indices, steps = (slots - start) % self.env_count, (slots - start) // self.env_count + offsets
        cursors = self._cursors[env_indices]
        sizes = cursors.clamp(1, self.time_capacity)
        windows, is_oldest = self._compute_slots(env_indices, steps % sizes), (steps - cursors) % sizes == 0
        if not start:
            return windows, is_oldest
        rows = (slots + offsets) % start
        return torch.where(slots < start, rows, windows), torch.where(slots < start, rows == 0, is_oldest)

    def count_remaining_steps(self, slots: Tensor) -> Tensor:
        """For each slot, the number of later steps of its episode that are stored. Found by binary search."""
        episode_column = self.columns[EPISODE_INDEX]
        episode_indices, limits = episode_column[slots], self._count_later_steps(slots)
        counts = torch.zeros_like(slots)
        for bit in reversed(range(max(self.time_capacity, self.demonstration_count).bit_length())):
            candidates = (counts + (1 << bit)).minimum(limits)
            is_same_episode = episode_column.index_select(0, self.advance_slots(slots, candidates)) == episode_indices
            counts = candidates.where(is_same_episode, counts)
        return counts

    def clear(self) -> None:
        """Remove all transitions, the demonstrations included."""
        self.columns, self.priority_table, self._pending_demonstrations, self.demonstration_count = {}, None, None, 0
        self.write_counts.zero_()
        self._publish_counters()

    def state_dict(self) -> dict[str, Any]:
        """The written slots. For host storage, the columns share memory with the ring."""
        row_count = self.demonstration_count + int(self.get_sizes().max()) * self.env_count
        # Allocating could create files, in a run directory that is not locked yet.
        pending = self._pending_demonstrations
        columns = self.columns if pending is None else {k: pending[k].to(spec.dtype) for k, spec in self.specs.items()}
        state = {
            "columns": {key: export_tensor(column[:row_count]) for key, column in columns.items()},
            "demonstration_count": self.demonstration_count,
            "time_capacity": self.time_capacity,
            "write_counts": self.write_counts.to("cpu", copy=True),
            "episode_counts": self._episode_counts.to("cpu", copy=True),
        }
        if (table := self.priority_table) is not None:
            state["priorities"] = export_tensor(table.priorities[:row_count])
            state["max_td_error"] = float(table.max_td_error)
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Copy in every saved transition, from a ring of any geometry. `time_capacity` grows if it has to."""
        columns = state_dict["columns"]
        if not columns:
            return
        if missing_keys := [key for key in self.specs if key not in columns]:
            raise InputError(
                f"The saved replay buffer lacks {missing_keys}: the observation, n_step or hindsight has changed."
            )
        saved_counts, saved_capacity = state_dict["write_counts"], state_dict["time_capacity"]
        start, sizes = state_dict["demonstration_count"], saved_counts.clamp_max(saved_capacity)
        # All saved rows, env by env, each from its oldest to its newest.
        env_indices = torch.repeat_interleave(sizes)
        steps = torch.arange(len(env_indices)) + (saved_counts - sizes.cumsum(0))[env_indices]
        rows = start + steps % saved_capacity * len(sizes) + env_indices
        episode_counts = state_dict["episode_counts"]
        if len(sizes) != self.env_count:
            is_first = torch.ones(len(rows), dtype=torch.bool)
            if self.tracks_episodes:
                is_first[1:] = (columns[EPISODE_INDEX][rows].diff() != 0) | (env_indices.diff() != 0)
                renumbered = columns[EPISODE_INDEX].clone()
                renumbered[rows] = is_first.cumsum(0, dtype=torch.int32)
                columns = columns | {EPISODE_INDEX: renumbered}
            env_indices = (is_first.cumsum(0) - 1) % self.env_count
            episode_counts = torch.full((self.env_count,), len(rows) + 1)

        time_capacity = max(self.time_capacity, int(env_indices.bincount(minlength=1).max()))
        if (start, time_capacity) != (self.demonstration_count, self.time_capacity):
            self.clear()
            self.allocator.check_capacity(start + time_capacity * self.env_count, self.row_bytes)
            self.demonstration_count, self.time_capacity = start, time_capacity
        # With the same geometry every row returns to its slot, which makes a resumed run bit-identical.
        is_same_geometry = (len(sizes), saved_capacity) == (self.env_count, time_capacity)
        self.write_counts = saved_counts - sizes if is_same_geometry else torch.zeros(self.env_count, dtype=torch.int64)
        self._episode_counts = episode_counts.clone()
        self.set_demonstrations(columns)
        self._allocate()
        slots = self._append_rows(columns, rows, env_indices)
        if self.is_prioritized:
            table = self.priority_table = PriorityTable(self.slot_count, self.device)
            table.max_td_error.fill_(state_dict.get("max_td_error", 1.0))
            slots, rows = (torch.cat([torch.arange(start), indices]) for indices in (slots, rows))
            priorities = state_dict["priorities"][rows] if "priorities" in state_dict else torch.ones(len(rows))
            for chunk in torch.arange(len(rows)).split(1 << 16):
                table.set_priorities(slots[chunk].to(self.device), priorities[chunk].to(self.device, torch.float32))

    def _assign_demonstrations(self, count: int) -> Tensor | None:
        """Return which of `count` samples are demonstrations: all, until a transition has been collected."""
        if self._ratio is None or not self.demonstration_count:
            return None
        numerator, denominator = self._ratio
        is_assigned = torch.arange(count, device=self.device) * numerator % denominator < numerator
        return is_assigned | (self._cumulative_sizes[-1] == 0)

    def _compute_slots(self, env_indices: Tensor, steps: Tensor) -> Tensor:
        return (env_indices + self.demonstration_count).add(steps % self.time_capacity, alpha=self.env_count)

    def _count_later_steps(self, slots: Tensor) -> Tensor:
        """The number of steps between each slot and its env's cursor, or the end of the demonstrations."""
        ring_slots = slots - self.demonstration_count
        counts = (self._cursors[ring_slots % self.env_count] - 1 - ring_slots // self.env_count) % self.time_capacity
        return torch.where(ring_slots < 0, -1 - ring_slots, counts) if self.demonstration_count else counts

    def _append_rows(self, columns: Columns, rows: Tensor, env_indices: Tensor) -> Tensor:
        """Append ``rows[i]`` of `columns` to env ``env_indices[i]``. Returns the slots of the rows that fit."""
        order, row_counts = env_indices.argsort(stable=True), env_indices.bincount(minlength=self.env_count)
        self.write_counts += row_counts
        steps = order.argsort() + (self.write_counts - row_counts.cumsum(0))[env_indices]
        is_kept = steps >= self.write_counts[env_indices] - self.time_capacity
        slots = self._compute_slots(env_indices, steps)[is_kept]
        self._copy_rows(columns, rows[is_kept], slots)
        self._publish_counters()
        return slots

    def _copy_rows(self, columns: Columns, rows: Tensor, slots: Tensor) -> None:
        chunk_size = max(1, _MAX_CHUNK_BYTES // self.row_bytes)
        for start in range(0, len(rows), chunk_size):
            chunk = slice(start, start + chunk_size)
            values = {key: columns[key][rows[chunk]].to(self.device, spec.dtype) for key, spec in self.specs.items()}
            self._write_slots(slots[chunk], values)

    def _write_slots(self, slots: Tensor, values: Columns) -> None:
        self._allocate()
        slots = copy_to_device(slots, self.device)
        if self.device.type == "cpu":
            slot_array = slots.numpy()
            for key, column in self.columns.items():
                column.numpy()[slot_array] = values[key].numpy()  # NumPy copies whole rows, torch single elements.
        else:
            for key, column in self.columns.items():
                column.index_put_((slots,), copy_to_device(values[key], self.device))
        if self.priority_table is not None:
            self.priority_table.reset_priorities(slots.reshape(-1))

    def _allocate(self) -> None:
        if not self.columns:
            self.columns = self.allocator.allocate_columns(self.specs, self.slot_count + 1)
            self.priority_table = PriorityTable(self.slot_count, self.device) if self.is_prioritized else None
        if (columns := self._pending_demonstrations) is not None:
            self._pending_demonstrations, rows = None, torch.arange(self.demonstration_count)
            self._copy_rows(columns, rows, rows)

    def _move_counters(self, device: torch.device) -> None:
        if self.write_counts.device != device:
            self.write_counts = copy_to_device(self.write_counts, device)
            self._episode_counts = copy_to_device(self._episode_counts, device)

    def _publish_counters(self) -> None:
        self._cumulative_sizes.copy_(copy_to_device(self.get_sizes().cumsum(0), self.device))
        if self.tracks_episodes or self._recency_bias:
            self._cursors.copy_(copy_to_device(self.write_counts, self.device))
