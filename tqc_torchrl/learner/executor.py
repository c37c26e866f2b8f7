"""Runs sequences of updates eagerly, compiled, or as CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tqc_torchrl.learner.capture import GraphCache
from tqc_torchrl.learner.compilation import CompiledFunction
from tqc_torchrl.learner.diagnostics import compute_diagnostics
from tqc_torchrl.learner.optimizer import Gradients
from tqc_torchrl.learner.snapshot import StateSnapshot
from tqc_torchrl.learner.update import Columns, UpdatePlan, run_update
from tqc_torchrl.precision import use_update_precision

RANDOM_INTEGER_LIMIT = 2**62
SequenceResult = tuple[Gradients | None, Tensor | None, Tensor | None]


class UpdateExecutor:
    """Calls `run_update` with random numbers from `generator`, on the device of `generator`."""

    def __init__(self, generator: torch.Generator, compile: bool, cuda_graph: bool) -> None:
        self._generator, self._device = generator, generator.device
        self.compiled_update = CompiledFunction(run_update, enabled=compile)
        self.graphs = GraphCache(self._device, [generator]) if cuda_graph and self._device.type == "cuda" else None
        self._snapshot = StateSnapshot(())
        self._dependencies: Sequence[Any] = ()
        self._is_static = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts without traces and graphs, which refer to the original's tensors."""
        return type(self), (self._generator, self.compiled_update.is_compiled, self.graphs is not None)

    @contextmanager
    def create_context(self, plan: UpdatePlan, tf32: bool, other_dependencies: Sequence[Any]) -> Iterator[None]:
        """Enter this around a series of `run_sequence` calls, between which no other code changes `plan`."""
        loss, device_type = plan.loss, self._device.type
        settings = (tf32, torch.get_num_threads(), torch.is_autocast_enabled(device_type))
        # The networks are not among a `LossModule`'s children.
        self._dependencies = [*plan, *settings, loss.actor_network, loss.qvalue_network, *other_dependencies]
        self._dependencies += getattr(plan.replay, "gather_dependencies", ())
        if self.graphs is not None or self.compiled_update.is_compiled:
            self._invalidate_if_changed()
            self._is_static = loss.has_builtin_networks and not self._snapshot.has_user_code
            self._is_static &= plan.reduce_gradients is None
        device_context = torch.cuda.device(self._device) if device_type == "cuda" else nullcontext()
        with torch.enable_grad(), device_context, use_update_precision(self._device, tf32):
            yield

    def run_sequence(
        self,
        plan: UpdatePlan,
        actor_flags: tuple[bool, ...],
        noise_shape: tuple[int, ...],
        columns: Columns,
        finish_update: Callable[[Gradients | None], None] | None,
        has_diagnostics: bool,
    ) -> SequenceResult:
        """Run one update per flag, on ``[updates, *batch, ...]`` `columns` or, without them, on `plan.replay`.

        `finish_update` runs after each update, inside the graph. Without it, the last gradients are returned.
        The second result holds the TD errors for `columns`, and the third the first update's diagnostics, if requested.
        """
        function = partial(self._run_updates, plan, actor_flags, noise_shape, finish_update, has_diagnostics)
        if self.graphs is None:
            return function(columns)
        if not self._is_static:  # A user's code may change Python state during the update itself.
            self._invalidate_if_changed()
        return self.graphs.run(function, columns, key=(actor_flags, noise_shape, has_diagnostics))

    def release_graphs(self) -> None:
        if self.graphs is not None:
            self.graphs.clear()

    def _invalidate_if_changed(self) -> None:
        if self._snapshot.has_changed(self._dependencies):
            self.release_graphs()
            self.compiled_update.clear_traces()
            self._snapshot = StateSnapshot(self._dependencies)

    def _run_updates(
        self,
        plan: UpdatePlan,
        actor_flags: tuple[bool, ...],
        noise_shape: tuple[int, ...],
        finish_update: Callable[[Gradients | None], None] | None,
        has_diagnostics: bool,
        columns: Columns,
    ) -> SequenceResult:
        options: dict[str, Any] = {"generator": self._generator, "device": self._device}
        inputs, td_errors, diagnostics = [], [], None
        with self._allow_concurrency():
            for index in range(len(actor_flags)):
                source = [column[index] for column in columns.values()]
                source = source or [torch.randint(RANDOM_INTEGER_LIMIT, noise_shape[1:-1], **options)]
                inputs.append([torch.randn(noise_shape, dtype=plan.parameters[0].dtype, **options), *source])
        layout = (*columns, *((tensor.shape, tensor.dtype) for tensor in inputs[0]))
        for train_actor, tensors in zip(actor_flags, inputs, strict=True):
            bind_arguments = partial(_bind_arguments, plan, list(columns), train_actor)
            if self._is_static:
                with self._allow_concurrency():
                    result = self.compiled_update.call_traced(bind_arguments, tensors, (train_actor, layout))
            else:
                result = self.compiled_update(*bind_arguments(*tensors))
            if has_diagnostics and diagnostics is None:
                diagnostics = compute_diagnostics(plan, result)
            td_errors.append(result.td_error)
            if finish_update is not None:
                finish_update(result.gradients)
        return None if finish_update else result.gradients, torch.stack(td_errors) if columns else None, diagnostics

    def _allow_concurrency(self) -> AbstractContextManager[None]:
        return nullcontext() if self.graphs is None else self.graphs.allow_concurrency()


def _bind_arguments(plan: UpdatePlan, keys: list[Any], train_actor: bool, noise: Tensor, *source: Tensor) -> Any:
    return plan, dict(zip(keys, source, strict=True)) if keys else source[0], noise, train_actor
