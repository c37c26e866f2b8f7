"""Runs a function compiled by Inductor, or eagerly if the machine has no working compiler."""

import logging
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from tqc_torchrl.errors import get_first_line
from tqc_torchrl.functional import fuse_pairwise_loss
from tqc_torchrl.learner.tracing import trace_function
from tqc_torchrl.private_api import (
    BackendCompilerFailed,
    compile_graph,
    enable_autograd_tracing,
    is_compiler_disabled,
    map_tensors,
)

_logger = logging.getLogger(__name__)

# PyTorch's own random kernels are faster on a CPU, and draw the same numbers as an eager run.
_DYNAMO_OPTIONS: dict[str, Any] = {"fallback_random": True}
_TRACE_OPTIONS: dict[str, dict[str, Any]] = {
    # With a C++ wrapper no Python runs between kernels. The pattern matcher would undo `rewrite_matmul`.
    "cpu": {"size_asserts": False, "cpp_wrapper": True, "pattern_matcher": False},
    # Reusing a buffer would make independent kernels wait for each other.
    "cuda": {
        "size_asserts": False,
        "allow_buffer_reuse": False,
        "pattern_matcher": False,
        "triton.autotune_at_compile_time": False,
    },
}
_MAX_PROGRAM_COUNT = 16


class CompiledFunction:
    """Compiles `function` in one of two ways.

    Calling the instance uses `torch.compile`, whose guards follow arbitrary Python code. `call_traced` has no
    per-call overhead and starts faster, but freezes all Python state until `clear_traces`.
    """

    def __init__(self, function: Callable[..., Any], enabled: bool = True) -> None:
        self.is_compiled = enabled and not is_compiler_disabled()
        self._function = function
        self._guarded_function: Callable[..., Any] | None = None
        self._traced_functions: dict[Hashable, Callable[..., Any]] = {}
        self._programs: dict[Hashable, Callable[..., Any]] = {}

    def __call__(self, *arguments: Any) -> Any:
        if self.is_compiled:
            try:
                return self._get_guarded_function()(*arguments)
            except BackendCompilerFailed as error:
                self._disable_compilation(error)
        return self._function(*arguments)

    def call_traced(self, bind: Callable[..., Sequence[Any]], inputs: Sequence[Tensor], key: Hashable) -> Any:
        """Return `function(*bind(*inputs))`. Calls with equal `key` must differ only in the values of `inputs`."""
        if key not in self._traced_functions:
            self._traced_functions[key] = self._compile_trace(lambda *tensors: self._function(*bind(*tensors)), inputs)
        return self._traced_functions[key](*inputs)

    def clear_traces(self) -> None:
        self._traced_functions.clear()

    def _get_guarded_function(self) -> Callable[..., Any]:
        if self._guarded_function is None:
            # Dynamo caches 8 specializations per code object, so each instance compiles its own copy of the code.
            function = self._function
            copy = types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)
            # Without `fullgraph`, a user's module may break the graph, and a ninth specialization runs eagerly.
            compiled = torch.compile(copy, dynamic=False, options=_DYNAMO_OPTIONS)
            self._guarded_function = enable_autograd_tracing(compiled)
        return self._guarded_function

    def _compile_trace(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
        if not self.is_compiled:
            return function
        with fuse_pairwise_loss():
            module, state, outputs = trace_function(function, inputs)
        examples, device_type = [*inputs, *state], inputs[0].device.type
        program_key = (module.code, torch.get_num_threads(), *((t.shape, t.stride(), t.dtype) for t in examples))
        if program_key not in self._programs:
            if len(self._programs) >= _MAX_PROGRAM_COUNT:
                return function
            try:
                with torch.no_grad(), torch.autocast(device_type, enabled=False):
                    self._programs[program_key] = compile_graph(module, examples, _TRACE_OPTIONS[device_type])
            except Exception as error:  # Without Dynamo, nothing wraps the errors of a missing compiler.
                self._disable_compilation(error)
                return function
        program, has_outputs = self._programs[program_key], bool(module.graph.output_node().all_input_nodes)

        def run_program(*tensors: Tensor) -> Any:
            results = iter(program(*tensors, *state))
            return map_tensors(lambda _: next(results), outputs) if has_outputs else outputs

        return run_program

    def _disable_compilation(self, error: Exception) -> None:
        cause = get_first_line(getattr(error, "inner_exception", error))
        _logger.warning("Cannot compile (%s), so the update runs eagerly, which is slower.", cause)
        self.is_compiled = False
