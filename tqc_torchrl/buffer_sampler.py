"""The sampling half of the `Replay` interface, for any TorchRL replay buffer."""

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import PrioritizedSampler, RandomSampler, ReplayBuffer

from tqc_torchrl.errors import InputError


class BufferSampler:
    """Samples batches of an exact size from `buffer`, whose sampler may return fewer rows than requested.

    `buffer` is a `ReplayBuffer`, or an object with its `sample`, `batch_size` and `__len__`, such as
    `OfflineToOnlineReplayBuffer`.
    """

    is_capturable = False

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer

    def __len__(self) -> int:
        return len(self.buffer)

    @property
    def is_prioritized(self) -> bool:
        sampler = getattr(self.buffer, "sampler", None)
        return isinstance(sampler, PrioritizedSampler) or getattr(sampler, "is_prioritized", False)

    @property
    def fixed_batch_size(self) -> int | None:
        """The buffer's own batch size, which overrides the learner's."""
        return self.buffer.batch_size

    @property
    def transition_bytes(self) -> int | None:
        """The size of a row, or None if the rows of a sample are not independent, so that it cannot be split."""
        is_independent = type(getattr(self.buffer, "sampler", None)) in (RandomSampler, PrioritizedSampler)
        if not is_independent or self.fixed_batch_size:
            return None
        return self.buffer.storage.get(0).bytes()

    def sample_batch(self, batch_size: int, generator: torch.Generator | None = None) -> TensorDictBase:
        """Return `batch_size` rows. The buffer draws them with its own generator, so `generator` is unused."""
        parts = [self._sample_rows(batch_size)]
        while (missing_count := batch_size - sum(map(len, parts))) > 0:
            parts.append(self._sample_rows(missing_count))
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        return rows if len(rows) == batch_size else rows[:batch_size]

    def update_priorities(self, index: Tensor, td_error: Tensor) -> None:
        # A diverged update would otherwise leave NaN in the sampler's sum tree, and so in the checkpoint.
        self.buffer.update_priority(index, td_error.nan_to_num(nan=1.0, posinf=1.0, neginf=1.0))

    def _sample_rows(self, row_count: int) -> TensorDictBase:
        # A sampler may depend on the buffer's own batch size, and TorchRL warns about any other.
        requested_count = self.fixed_batch_size or row_count
        if isinstance(self.buffer, ReplayBuffer):
            rows, info = self.buffer.sample(requested_count, return_info=True)
        else:
            rows, info = self.buffer.sample(requested_count), {}
        if not isinstance(rows, TensorDictBase) or not rows.numel():
            raise InputError(f"replay_buffer.sample({requested_count}) must return a non-empty TensorDict.")
        if self.is_prioritized:
            index = torch.stack(info["index"], -1) if isinstance(info["index"], tuple) else info["index"]
            rows.update({"index": torch.as_tensor(index), "priority_weight": torch.as_tensor(info["priority_weight"])})
        return rows if rows.ndim == 1 else rows.reshape(-1)
