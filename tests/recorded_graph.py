"""A CPU emulation of CUDA graphs and streams, with the same hazards.

Capture records each operator with the tensors and Python numbers that it received, and leaves no effect on
them. Replay runs the record and no Python, in the order furthest from the original that the streams allow.
A host read during capture is an error, and so is the destruction of another graph.
"""

import heapq
from contextlib import contextmanager
from graphlib import TopologicalSorter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

HOST_READS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class RecordedStream:
    """An event is the set of recorded calls that a stream's next call has to wait for."""

    current = None

    def __init__(self, *_, **__):
        self.pending = frozenset()

    def record_event(self):
        return self.pending

    def wait_event(self, event):
        self.pending |= event

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


@contextmanager
def use_stream(stream):
    previous, RecordedStream.current = RecordedStream.current, stream
    try:
        yield
    finally:
        RecordedStream.current = previous


class RecordedGraph(TorchDispatchMode):
    active_capture = None

    def __init__(self):
        super().__init__()
        self.calls, self.dependencies, self.overwritten, self.generator_states = [], {}, [], {}
        self.token, self.random_calls = object(), set()
        self.is_invalidated = self.is_complete = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, stream, index = kwargs or {}, RecordedStream.current, len(self.calls)
        if operator in HOST_READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        if (generator := kwargs.get("generator")) is not None:
            self.generator_states.setdefault("stepper", (generator, generator.get_state()))
        for declared, value in zip(operator._schema.arguments, args, strict=False):
            if declared.alias_info and declared.alias_info.is_write:
                self.overwritten += [(tensor, tensor.clone()) for tensor in tree_leaves(value)]
        result = operator(*args, **kwargs)
        if operator.namespace == "aten" and not operator.is_view:
            self.calls.append((operator, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
            self.dependencies[index] = {call for token, call in stream.pending if token is self.token}
            stream.pending = frozenset([(self.token, index)])
            if generator is not None:  # CUDA assigns the generator's offsets in the order of capture.
                self.dependencies[index] |= self.random_calls
                self.random_calls = {index}
        return result

    def register_generator_state(self, generator):
        """Generators are recorded when an operator uses them."""

    def compute_replay_order(self):
        sorter, ready, order = TopologicalSorter(self.dependencies), [], []
        sorter.prepare()
        while sorter.is_active():
            for index in sorter.get_ready():
                heapq.heappush(ready, -index)
            order.append(-heapq.heappop(ready))
            sorter.done(order[-1])
        return order

    def replay(self):
        assert self.is_complete, "replay of a graph whose capture failed, or that was released"
        for operator, args, kwargs, result in map(self.calls.__getitem__, self.compute_replay_order()):
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor):
                    old.copy_(new)

    def reset(self):
        if self.is_complete and RecordedGraph.active_capture is not None:
            RecordedGraph.active_capture.is_invalidated = True
        self.is_complete = False

    __del__ = reset


@contextmanager
def capture_graph(graph, stream, capture_error_mode):
    assert capture_error_mode == "thread_local"
    RecordedGraph.active_capture = graph
    try:
        with torch.random.fork_rng([]), use_stream(stream), graph:
            yield
    finally:
        RecordedGraph.active_capture = None
        for tensor, value in reversed(graph.overwritten):
            tensor.detach().copy_(value)
        for generator, state in graph.generator_states.values():
            generator.set_state(state)
    if graph.is_invalidated:
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")
    graph.is_complete = True


def emulate_cuda_graphs(monkeypatch):
    monkeypatch.setattr(RecordedStream, "current", RecordedStream())
    replacements = dict(CUDAGraph=RecordedGraph, graph=capture_graph, Stream=RecordedStream, stream=use_stream)
    for name, value in (replacements | dict(current_stream=lambda *_: RecordedStream.current)).items():
        monkeypatch.setattr(torch.cuda, name, value)
