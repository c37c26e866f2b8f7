"""Runs independent CUDA kernels concurrently, by distributing them over streams during a graph capture.

An update consists of about a hundred kernels that each occupy a small part of a GPU. Its target, critic and
actor passes are independent, and so are the weight gradient and the optimizer step of each layer.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from tqc_torchrl.private_api import TorchDispatchMode, get_written_tensors, intercept_triton_launches, list_tensors

_STREAM_COUNT = 8


def create_streams(device: torch.device) -> list[torch.cuda.Stream]:
    # High-priority streams come from a separate pool, so other threads are unlikely to hold the same ones.
    streams = [torch.cuda.Stream(device, priority=-1) for _ in range(_STREAM_COUNT)]
    for stream in streams:
        with torch.cuda.stream(stream):  # cuBLAS allocates a workspace for each stream on first use.
            matrix = torch.zeros(8, 8, device=device)
            torch.addmm(matrix[0], matrix @ matrix, matrix)
    return streams


@contextmanager
def run_concurrently(streams: Sequence[torch.cuda.Stream]) -> Iterator[None]:
    """Launch each kernel on one of `streams`, after only those kernels that access the same storages."""
    scheduler = _StreamScheduler(streams)
    try:
        with scheduler, intercept_triton_launches(scheduler.launch):
            yield
    finally:
        scheduler.join_streams()


class _StreamScheduler(TorchDispatchMode):
    """Sets of kernels are bit masks over the kernel indices."""

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__()
        self._streams, self._main_stream = streams, torch.cuda.current_stream()
        self._last_kernels: dict[int, int] = {}  # By stream index.
        self._events: list[Any] = []
        self._ancestors: list[int] = []  # Each kernel and all that complete before it starts.
        self._writers: dict[int, int] = {}  # By storage address.
        self._readers: dict[int, int] = {}
        self._tensors: list[Tensor] = []  # The allocator must not reuse their memory before the streams are joined.

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function.is_view:
            return function(*args, **kwargs)
        written = get_written_tensors(function, args, kwargs)
        return self.launch(lambda: function(*args, **kwargs), list_tensors((args, kwargs)), written)

    def launch(self, run_kernel: Callable[[], Any], accessed: list[Tensor], written: list[Tensor]) -> Any:
        """Call `run_kernel` on a stream. It may modify `written`, which is part of `accessed`, and its result."""
        required = 0
        for tensors, accesses in ((accessed, self._writers), (written, self._readers)):
            for address in _get_addresses(tensors):
                required |= accesses.get(address, 0)
        stream_index, ancestors = self._choose_stream(required), 0
        stream = self._streams[stream_index]
        if stream_index in self._last_kernels:
            ancestors = self._ancestors[self._last_kernels[stream_index]]
        else:
            stream.wait_stream(self._main_stream)
        while missing := required & ~ancestors:
            stream.wait_event(self._events[latest := missing.bit_length() - 1])
            ancestors |= self._ancestors[latest]
        with torch.cuda.stream(stream):
            result = run_kernel()

        kernel_index = self._last_kernels[stream_index] = len(self._events)
        self._events.append(stream.record_event())
        self._ancestors.append(ancestors | 1 << kernel_index)
        self._tensors += [*accessed, *list_tensors(result)]
        for address in _get_addresses(accessed):
            self._readers[address] = self._readers.get(address, 0) | 1 << kernel_index
        for address in _get_addresses([*written, *list_tensors(result)]):
            self._writers[address], self._readers[address] = self._ancestors[-1], 0
        return result

    def join_streams(self) -> None:
        for stream_index in self._last_kernels:
            self._main_stream.wait_stream(self._streams[stream_index])
        self._tensors.clear()

    def _choose_stream(self, required: int) -> int:
        """Prefer a stream that adds no dependency: its last kernel is required anyway, or it is unused."""
        last_kernels = self._last_kernels
        if candidates := [index for index, kernel in last_kernels.items() if required >> kernel & 1]:
            return max(candidates, key=last_kernels.__getitem__)
        if len(last_kernels) < len(self._streams):
            return len(last_kernels)
        return min(last_kernels, key=lambda index: (self._ancestors[last_kernels[index]] & ~required).bit_count())


def _get_addresses(tensors: Sequence[Tensor]) -> list[int]:
    return [tensor.untyped_storage().data_ptr() for tensor in tensors]
