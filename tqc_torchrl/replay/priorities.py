"""Proportional prioritized replay (Schaul et al., 2016) on plain tensors, without TorchRL's C++ segment trees."""

import torch
from torch import Tensor

from tqc_torchrl.replay.transitions import copy_to_device, draw_uniform

_PRIORITY_EXPONENT, _IMPORTANCE_EXPONENT, _EPSILON = 0.6, 0.4, 1e-8
_BLOCK_SIZE = 32


class PriorityTable:
    """A two-level sum tree: one priority per slot, and the sum and minimum of each block of slots.

    A slot with priority 0 is empty and is never sampled. No method reads from the device.
    """

    def __init__(self, slot_count: int, device: torch.device) -> None:
        block_count = slot_count // _BLOCK_SIZE + 1
        self.priorities = torch.zeros(block_count * _BLOCK_SIZE, dtype=torch.float32, device=device)
        self.max_td_error = torch.ones((), dtype=torch.float32, device=device)
        self._slot_count = slot_count
        self._block_sums = torch.zeros(block_count, dtype=torch.float64, device=device)
        self._block_minima = torch.full((block_count,), torch.inf, dtype=torch.float32, device=device)

    def reset_priorities(self, slots: Tensor) -> None:
        """Give newly written `slots` the highest priority so far."""
        self.set_priorities(slots, (self.max_td_error**_PRIORITY_EXPONENT).expand(len(slots)))

    def update_priorities(self, slots: Tensor, td_error: Tensor) -> None:
        device = self.priorities.device
        slots = copy_to_device(slots, device).reshape(-1)
        td_error = copy_to_device(td_error.detach(), device).float().reshape(-1).expand(len(slots))
        td_error = td_error.abs().where(td_error.isfinite(), self.max_td_error)
        self.max_td_error = torch.maximum(self.max_td_error, td_error.max())
        self.set_priorities(slots, (td_error + _EPSILON) ** _PRIORITY_EXPONENT)

    def set_priorities(self, slots: Tensor, priorities: Tensor) -> None:
        """Slot `slot_count`, where the ring writes masked steps, keeps priority 0."""
        # "amax" makes the result deterministic when a slot occurs twice.
        self.priorities.scatter_reduce_(0, slots, priorities, "amax", include_self=False)
        self.priorities[self._slot_count :].zero_()
        block_indices = slots // _BLOCK_SIZE
        blocks = self.priorities.view(-1, _BLOCK_SIZE).index_select(0, block_indices)
        self._block_sums.index_copy_(0, block_indices, blocks.sum(1).double())
        self._block_minima.index_copy_(0, block_indices, blocks.masked_fill(blocks == 0, torch.inf).amin(1))

    def sample_slots(self, count: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """`count` slots drawn in proportion to their priority, and their importance weights, which are at most 1."""
        slots = self._draw_slots(count, generator, self._block_sums)
        return slots, (self.priorities[slots] / self._block_minima.min()) ** -_IMPORTANCE_EXPONENT

    def sample_segments(
        self, boundary: int, second_size: Tensor, is_first: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        """Like `sample_slots`, from the slots below `boundary` where `is_first`, and elsewhere from the others.

        `second_size` of those are filled. The weights correct the bias within each segment, and keep their ratio.
        """
        block, offset = divmod(boundary, _BLOCK_SIZE)
        shared_block = self.priorities.view(-1, _BLOCK_SIZE)[block]
        is_below = torch.arange(_BLOCK_SIZE, device=shared_block.device) < offset
        slots, ratios, min_ratios = [], [], []
        for is_included, excluded_blocks, size in (
            (is_below, slice(block, None), boundary),
            (~is_below, slice(block), second_size.clamp_min(1)),
        ):
            sums, minima, part = self._block_sums.clone(), self._block_minima.clone(), shared_block * is_included
            sums[excluded_blocks], minima[excluded_blocks] = 0, torch.inf
            sums[block], minima[block] = part.sum(), part.masked_fill(part == 0, torch.inf).min()
            slots.append(self._draw_slots(len(is_first), generator, sums, (block, part)))
            mean = (sums.sum() / size).float()
            ratios.append(self.priorities[slots[-1]] / mean)
            min_ratios.append(minima.min() / mean)
        weights = (torch.where(is_first, ratios[0], ratios[1]) / torch.minimum(*min_ratios)) ** -_IMPORTANCE_EXPONENT
        return torch.where(is_first, slots[0], slots[1]), weights

    def _draw_slots(
        self,
        count: int,
        generator: torch.Generator | None,
        block_sums: Tensor,
        override: tuple[int, Tensor] | None = None,
    ) -> Tensor:
        """`override` is the index of a block, and priorities that replace its own."""
        # Fractions in (0, 1] with a left-sided search never select an entry of zero mass.
        fractions = 1 - draw_uniform(2 * count, generator, self.priorities.device)
        block_masses = block_sums.cumsum(0)
        block_indices = torch.searchsorted(block_masses, fractions[:count] * block_masses[-1])
        blocks = self.priorities.view(-1, _BLOCK_SIZE).index_select(0, block_indices)
        if override is not None:
            blocks = torch.where(block_indices.unsqueeze(1) == override[0], override[1], blocks)
        masses = blocks.cumsum(1, dtype=torch.float64)
        offsets = torch.searchsorted(masses, fractions[count:, None] * masses[:, -1:]).view(-1)
        return block_indices * _BLOCK_SIZE + offsets
