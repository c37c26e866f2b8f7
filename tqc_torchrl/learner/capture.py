"""Captures functions as CUDA graphs."""

import gc
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tqc_torchrl.errors import get_first_line
from tqc_torchrl.learner.streams import create_streams, run_concurrently
from tqc_torchrl.precision import SharedContext
from tqc_torchrl.private_api import foreach_copy_, map_tensors

_logger = logging.getLogger(__name__)

_MAX_GRAPH_COUNT = 32


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class GraphCache:
    """CUDA graphs, one for each key and input layout. The functions may draw random numbers from `generators`.

    A graph freezes all Python state that its function reads, so call `clear` when any of that changes.
    """

    def __init__(self, device: torch.device, generators: Sequence[torch.Generator] = ()) -> None:
        self._device, self._generators, self._stream = device, generators, torch.cuda.Stream(device)
        self.graphs: dict[Hashable, _CapturedGraph] = {}
        self._warm_keys: set[Hashable] = set()
        self._is_capturable, self._is_capturing = True, False
        self.uses_concurrent_streams, self._concurrent_streams = False, list[torch.cuda.Stream]()

    def allow_concurrency(self) -> AbstractContextManager[None]:
        """During a capture with `uses_concurrent_streams`, let this context's independent kernels overlap."""
        is_concurrent = self._is_capturing and self.uses_concurrent_streams
        return run_concurrently(self._concurrent_streams) if is_concurrent else nullcontext()

    def clear(self) -> None:
        for captured in self.graphs.values():
            captured.graph.reset()
        self.graphs.clear()
        self._warm_keys.clear()

    def run(self, function: Callable[[dict[Any, Tensor]], Any], inputs: dict[Any, Tensor], key: Hashable) -> Any:
        """Return `function(inputs)`. Calls with equal `key` must run the same operations."""
        key = (key, *((name, value.shape, value.dtype) for name, value in inputs.items()))
        is_due = key in self._warm_keys and key not in self.graphs
        if is_due and self._is_capturable and len(self.graphs) < _MAX_GRAPH_COUNT:
            self._capture_graph(function, inputs, key)
        if (captured := self.graphs.get(key)) is None:
            # The first call compiles, creates optimizer state and allocates the libraries' workspaces.
            self._warm_keys.add(key)
            with self._use_side_stream():
                return function(inputs)
        if inputs:
            foreach_copy_(captured.inputs, list(inputs.values()))
        captured.graph.replay()
        return map_tensors(Tensor.clone, captured.outputs)  # The next replay overwrites them.

    def _capture_graph(self, function: Callable[..., Any], inputs: dict[Any, Tensor], key: Hashable) -> None:
        static_inputs = {name: value.clone() for name, value in inputs.items()}
        if self.uses_concurrent_streams and not self._concurrent_streams:
            self._concurrent_streams = create_streams(self._device)
        self._is_capturing = True
        try:
            with self._record_graph() as graph:
                outputs = function(static_inputs)
        except RuntimeError as error:
            self._is_capturable = False
            cause = get_first_line(error.__context__ or error)
            _logger.warning("Cannot capture a CUDA graph (%s), so the update runs without one, which is slower.", cause)
            with self._record_graph():  # A failed capture leaves the generators in capture mode; this resets them.
                torch.zeros((), device=self._device)
        else:
            self.graphs[key] = _CapturedGraph(graph, list(static_inputs.values()), outputs)
        finally:
            self._is_capturing = False

    @contextmanager
    def _record_graph(self) -> Iterator[torch.cuda.CUDAGraph]:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators if torch.__version__ < "2.14" else ():  # Later versions do this on use.
            graph.register_generator_state(generator)
        # In the default, global, error mode, a CUDA call from another thread would abort the capture.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        gc.collect()
        with _GARBAGE_COLLECTION_PAUSE, self._use_side_stream(), capture:
            yield graph

    @contextmanager
    def _use_side_stream(self) -> Iterator[None]:
        main_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main_stream)
        with torch.cuda.stream(self._stream):
            yield
        main_stream.wait_stream(self._stream)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Destroying an unreachable CUDA graph during a capture invalidates that capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


_GARBAGE_COLLECTION_PAUSE = SharedContext(_pause_garbage_collection)
