"""Records the operators that a function dispatches as an FX graph.

Unlike Dynamo, this interprets no bytecode and installs no guards: recording takes about as long as one eager
call, and the compiled graph is called directly. The graph freezes all Python state, as a CUDA graph does.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from tqc_torchrl.learner.matmul_layout import rewrite_matmul
from tqc_torchrl.private_api import TorchDispatchMode, get_written_tensors, list_tensors, map_tensors


class Trace(NamedTuple):
    """`module` maps ``(*inputs, *state)`` to the tensors in `outputs`, and updates `state` in place."""

    module: fx.GraphModule
    state: list[Tensor]
    outputs: Any


def trace_function(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Trace:
    """Record `function(*inputs)` and undo its effects. Every other tensor that it uses becomes part of the state."""
    recorder = _GraphRecorder(inputs)
    try:
        with recorder:
            outputs = function(*inputs)
    finally:
        for tensor, original in recorder.backups:
            tensor.copy_(original)
    recorder.graph.output([recorder.get_node(tensor) for tensor in list_tensors(outputs)])
    return Trace(fx.GraphModule(torch.nn.Module(), recorder.graph), recorder.state, outputs)


def get_view_key(tensor: Tensor) -> tuple[Any, ...]:
    """Return a key that is equal for tensors that view the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


class _GraphRecorder(TorchDispatchMode):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.state = fx.Graph(), list[Tensor]()
        self.backups: list[tuple[Tensor, Tensor]] = []
        self._nodes = WeakIdKeyDictionary()
        self._state_nodes: dict[tuple[Any, ...], fx.Node] = {}
        self._unwritten_state: dict[int, list[Tensor]] = {}
        self._placeholders: list[fx.Node] = []
        for tensor in inputs:
            self._nodes[tensor] = self._add_placeholder()
            self._back_up_on_write(tensor)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return rewrite_matmul(self._record_call, function, args, kwargs or {})

    def get_node(self, tensor: Tensor) -> fx.Node:
        if tensor in self._nodes:
            return self._nodes[tensor]
        # Several Python objects may wrap one parameter, and the compiler must see a single input.
        key = get_view_key(tensor)
        if key not in self._state_nodes:
            self._state_nodes[key] = self._add_placeholder()
            self.state.append(tensor.detach())
            self._back_up_on_write(self.state[-1])
        return self._state_nodes[key]

    def _back_up_on_write(self, tensor: Tensor) -> None:
        self._unwritten_state.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def _add_placeholder(self) -> fx.Node:
        with self.graph.inserting_after(self._placeholders[-1] if self._placeholders else None):
            self._placeholders.append(self.graph.placeholder(f"input_{len(self._placeholders)}"))
        return self._placeholders[-1]

    def _record_call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.Tag.data_dependent_output in function.tags:
            raise RuntimeError(f"Cannot trace {function}, which reads a tensor's value on the host.")
        node = self.graph.call_function(function, *map_tensors(self.get_node, (args, kwargs)))
        for written in get_written_tensors(function, args, kwargs):
            originals = self._unwritten_state.pop(written.untyped_storage().data_ptr(), ())
            self.backups += [(tensor.data, tensor.clone()) for tensor in originals]
        result = function(*args, **kwargs)
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, list | tuple):
            for index, item in enumerate(result):
                if item is not None:
                    self._nodes[item] = self.graph.call_function(operator.getitem, (node, index))
        return result
