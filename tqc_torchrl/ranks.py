"""Communication between the processes of a data-parallel run. Outside `torchrun` there is one rank."""

import atexit
import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from tqc_torchrl.errors import TQCError

Value = TypeVar("Value")


class RankGroup:
    """A group of one process, for which every collective is the identity. Rank 0 owns the run directory."""

    rank, size = 0, 1

    def reduce_any(self, flag: bool) -> bool:
        return flag

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's `value` on rank 0, and an empty list elsewhere."""
        return [value]

    def scatter(self, compute_values: Callable[[], Sequence[Value]]) -> Value:
        """Call `compute_values` on rank 0, and return element i on rank i. Its `TQCError` is raised on every rank."""
        return compute_values()[0]

    def broadcast(self, compute_value: Callable[[], Value]) -> Value:
        """Call `compute_value` on rank 0, and return its result on every rank."""
        return self.scatter(lambda: [compute_value()] * self.size)


class DistributedRankGroup(RankGroup):
    """The default `torch.distributed` process group. Host tensors and objects travel through Gloo."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def reduce_any(self, flag: bool) -> bool:
        dist.all_reduce(count := torch.tensor([int(flag)]))
        return bool(count.numpy()[0])

    def gather(self, value: Value) -> list[Value]:
        values: Any = None if self.rank else [None] * self.size
        dist.gather_object(value, values)
        return values or []

    def scatter(self, compute_values: Callable[[], Sequence[Value]]) -> Value:
        results: list[Any] = [None]
        try:
            values: Any = None if self.rank else list(compute_values())
        except TQCError as error:
            dist.scatter_object_list(results, [error] * self.size)
            raise
        dist.scatter_object_list(results, values)
        if isinstance(results[0], TQCError):
            raise results[0]
        return results[0]


def has_multiple_ranks() -> bool:
    """Return whether `torchrun` started this process as one of several."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def join_rank_group(timeout_seconds: float) -> RankGroup:
    """Join the job that `torchrun` started, if it has several ranks, and select this rank's GPU."""
    if not has_multiple_ranks():
        return RankGroup()
    if not dist.is_initialized():
        if has_gpu := torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        dist.init_process_group("cpu:gloo,cuda:nccl" if has_gpu else "gloo", timeout=timedelta(seconds=timeout_seconds))
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return DistributedRankGroup()


def is_communication_error(error: BaseException) -> bool:
    """Gloo reports a lost or silent peer as a plain `RuntimeError`."""
    return isinstance(error, dist.DistError) or (type(error) is RuntimeError and "gloo" in str(error))
