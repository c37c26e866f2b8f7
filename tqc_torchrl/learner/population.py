"""One update for many agents: `run_update` is traced for a single agent, and the trace is vectorized with `vmap`.

Tracing turns every tensor that the update touches into an argument. Any of them, hyperparameters included, can
then differ between agents, and no module needs to support `vmap` itself.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from tqc_torchrl.functional import fuse_pairwise_loss
from tqc_torchrl.learner.byte_layout import ByteLayout
from tqc_torchrl.learner.capture import GraphCache
from tqc_torchrl.learner.compilation import CompiledFunction
from tqc_torchrl.learner.diagnostics import DIAGNOSTIC_NAMES, compute_diagnostics
from tqc_torchrl.learner.stepper import TQCStepper
from tqc_torchrl.learner.tracing import get_view_key, trace_function
from tqc_torchrl.learner.update import METRIC_NAMES, Columns, UpdatePlan, run_update
from tqc_torchrl.precision import use_update_precision
from tqc_torchrl.rollouts import NOISE_KEYS

aten = torch.ops.aten


def collect_update_state(stepper: TQCStepper) -> tuple[UpdatePlan, dict[str, Tensor]]:
    """Return the stepper's plan with its scalars as tensors, and each tensor of its update under one name."""
    plan, loss = stepper.create_plan(), stepper.loss
    # The sums of the diagnostics follow those of the metrics.
    plan = plan._replace(metric_sums=plan.metric_sums.new_zeros(len(METRIC_NAMES) + len(DIAGNOSTIC_NAMES)))
    assert plan.adam is not None and plan.polyak is not None, "a population needs the default optimizer and updater"
    state = {"metric_sums": plan.metric_sums, "steps": plan.adam.steps, "hyperparameters": plan.adam.hyperparameters}
    polyak: Any = copy.copy(plan.polyak)
    polyak.tau = state["tau"] = torch.tensor(polyak.tau, device=stepper.device)
    if plan.max_grad_norm is not None:
        state["max_grad_norm"] = torch.tensor(plan.max_grad_norm, device=stepper.device)
    state |= {f"moment.{index}": moment for index, moment in enumerate(plan.adam.exp_avgs + plan.adam.exp_avg_sqs)}
    # The networks are not among a `LossModule`'s children.
    modules = torch.nn.ModuleDict({"loss": loss, "actor": loss.actor_network, "critic": loss.qvalue_network})
    state |= dict(modules.named_parameters()) | dict(modules.named_buffers())
    return plan._replace(polyak=polyak, max_grad_norm=state.get("max_grad_norm")), state  # type: ignore[arg-type]


class Population:
    """The stacked state of `size` agents with the shapes of `template`, and their update.

    `state` maps the names of `collect_update_state` to ``[size, ...]`` tensors. The update changes those in
    `written_names` and only reads the others. `batch_layout` describes one batch, with its policy noise.
    """

    def __init__(
        self, template: TQCStepper, size: int, batch_layout: ByteLayout, compile: bool = True, cuda_graph: bool = True
    ) -> None:
        self.size, self.device, self._tf32, self._batch_layout = size, template.device, template.tf32, batch_layout
        plan, tensors = collect_update_state(template)
        example = batch_layout.view(torch.zeros(batch_layout.size, dtype=torch.uint8, device=self.device))
        with self._create_update_context(), fuse_pairwise_loss() if compile else nullcontext():
            traces = {flag: _trace_update(plan, tensors, example, flag) for flag in (False, True)}
        placeholders = zip(*(trace.graph.find_nodes(op="placeholder") for trace in traces.values()), strict=True)
        nodes_by_name = dict(zip(tensors, placeholders, strict=False))
        self.written_names = [name for name, nodes in nodes_by_name.items() if any(map(_is_written, nodes))]
        used_names = [name for name, nodes in nodes_by_name.items() if any(node.users for node in nodes)]
        self.read_only_names = [name for name in used_names if name not in self.written_names]
        self.state = {name: _stack_copies(tensor.detach(), size) for name, tensor in tensors.items()}
        self._updates = {flag: CompiledFunction(torch.vmap(trace), compile) for flag, trace in traces.items()}
        self._graphs = GraphCache(self.device) if cuda_graph and self.device.type == "cuda" else None

    @torch.no_grad()
    def update(self, batches: Tensor, actor_flags: Sequence[bool], frozen_indices: Sequence[int] = ()) -> Tensor:
        """Run one update for each of `actor_flags` on `batches`, ``[size, updates, batch_layout.size]`` bytes.

        Returns the TD errors, ``[size, updates, batch]``. The agents in `frozen_indices` are left unchanged.
        """
        with self._create_update_context(), self._preserve_agents(frozen_indices):
            self.state["metric_sums"].zero_()
            td_errors = []
            for batch, train_actor in zip(batches.unbind(1), actor_flags, strict=True):
                function = partial(self._run_update, train_actor)
                inputs = {"batch": batch.clone(memory_format=torch.contiguous_format)}
                td_errors.append(self._graphs.run(function, inputs, train_actor) if self._graphs else function(inputs))
            return torch.stack(td_errors, 1)

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.clear()

    def _run_update(self, train_actor: bool, inputs: dict[str, Tensor]) -> Tensor:
        arguments = [*self.state.values(), *self._batch_layout.view(inputs["batch"]).values()]
        with self._graphs.allow_concurrency() if self._graphs else nullcontext():
            return self._updates[train_actor].call_traced(lambda *tensors: tensors, arguments, key=None)[0]

    @contextmanager
    def _create_update_context(self) -> Iterator[None]:
        device_context = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with device_context, use_update_precision(self.device, self._tf32):
            yield

    @contextmanager
    def _preserve_agents(self, indices: Sequence[int]) -> Iterator[None]:
        """Restoring rows afterwards costs nothing while every agent takes part, unlike a mask in the update."""
        tensors = [self.state[name] for name in self.written_names] if indices else []
        index = torch.tensor(indices, dtype=torch.int64).to(self.device, non_blocking=True)
        saved_rows = [tensor.index_select(0, index) for tensor in tensors]
        yield
        for tensor, rows in zip(tensors, saved_rows, strict=True):
            tensor.index_copy_(0, index, rows)


def _trace_update(plan: UpdatePlan, state: dict[str, Tensor], batch: Columns, train_actor: bool) -> GraphModule:
    """Return the update as a graph from the values of `state` and `batch` to a list that holds the TD error.

    Its only side effects are the final copies into the state.
    """

    def update(*columns: Tensor) -> Tensor | None:
        source = dict(zip(batch, columns, strict=True))
        with torch.enable_grad():
            result = run_update(plan, source, torch.stack([source[key] for key in NOISE_KEYS]), train_actor)
        if train_actor:  # `vmap` does not support foreach operators.
            diagnostics = compute_diagnostics(plan, result, foreach=False)
            plan.metric_sums.add_(torch.nn.functional.pad(diagnostics, (len(METRIC_NAMES), 0)))
        return result.td_error

    columns = [column.clone() for column in batch.values()]
    update(*columns)  # The first call may initialize the loss.
    module, used_tensors, _ = trace_function(update, columns)
    indices = {get_view_key(tensor): index for index, tensor in enumerate(state.values())}
    for node, tensor in zip(module.graph.find_nodes(op="placeholder")[len(columns) :], used_tensors, strict=True):
        is_literal = all(user.target is aten.lift_fresh.default for user in node.users)
        if not is_literal and get_view_key(tensor) not in indices:  # Every agent would use the template's value.
            raise RuntimeError(f"The update uses a {list(tensor.shape)} tensor that is no parameter or buffer.")

    def call_module(*arguments: Tensor) -> Any:
        tensors = [arguments[indices[key]] if (key := get_view_key(t)) in indices else t for t in used_tensors]
        return module(*arguments[len(state) :], *tensors)

    # `vmap` cannot write a batched value into a tensor that the update created, so remove in-place operators.
    arguments = [tensor.detach().clone() for tensor in state.values()] + columns
    functional_module, literals, _ = trace_function(torch.func.functionalize(call_module), arguments)
    _adapt_to_vmap(functional_module, literals)
    return functional_module


def _adapt_to_vmap(module: GraphModule, literals: Sequence[Tensor]) -> None:
    """Also turns the last arguments of `module`, which are `literals`, into constants."""
    graph = module.graph
    for node, literal in zip(graph.find_nodes(op="placeholder")[::-1], literals[::-1], strict=False):
        module.register_buffer(node.name, literal)
        node.op, node.target = "get_attr", node.name
    for node in list(graph.nodes):
        # A tensor that is contiguous for one agent may not be so under `vmap`.
        if (name := str(node.target)) in ("aten.view.default", "aten._unsafe_view.default"):
            node.target = aten.reshape.default
        elif name == "aten.as_strided.default":
            with graph.inserting_before(node):
                node.update_arg(0, graph.call_function(_copy_contiguous, node.args[:1] * 2))
        elif name == "aten.copy.default":  # `vmap` would run it agent by agent.
            node.target = _copy_contiguous
    graph.eliminate_dead_code()
    module.recompile()


def _copy_contiguous(destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(destination.dtype).expand_as(destination).clone(memory_format=torch.contiguous_format)


def _is_written(placeholder: Node) -> bool:
    return any(user.target is aten.copy_.default and user.args[0] is placeholder for user in placeholder.users)


def _stack_copies(tensor: Tensor, count: int) -> Tensor:
    """Keep the strides of `tensor`, which may have been chosen for speed."""
    strides = torch.empty_like(tensor, device="meta").stride()
    return tensor.new_empty_strided((count, *tensor.shape), (max(1, tensor.numel()), *strides)).copy_(tensor)
