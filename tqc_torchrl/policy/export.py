"""ONNX export."""

import copy
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tqc_torchrl.extras import require_extra
from tqc_torchrl.files import validate_output_file, write_bytes_atomically
from tqc_torchrl.modules.recurrent import compute_next_state, get_memory
from tqc_torchrl.policy.policy import Policy
from tqc_torchrl.processes import suppress_log_warnings
from tqc_torchrl.runtime import isolate_process_state
from tqc_torchrl.specs import Field


def export_onnx(policy: Policy, path: str | Path) -> None:
    """Write the deterministic policy, with its normalization and action bounds, for any batch size.

    There is one ``[batch, *shape]`` input per observation field, named after it, and the output ``action``.
    A recurrent policy also maps ``recurrent_state``, which is zero at the start of an episode, to
    ``next_recurrent_state``.
    """
    require_extra("onnx", "onnx", "onnxscript")
    validate_output_file(path := Path(path).expanduser(), [".onnx"])
    is_recurrent = get_memory(policy.actor) is not None
    fields = [*policy.fields, policy.actor.encoder.fields[-1]] if is_recurrent else policy.fields
    output_names = ["action", "next_recurrent_state"] if is_recurrent else ["action"]
    examples = tuple(torch.zeros(2, *field.shape, dtype=getattr(torch, field.dtype)) for field in fields)
    batch = torch.export.Dim("batch")
    # The exporter warns about its own deprecations, and about optional packages such as torchvision.
    with isolate_process_state(), suppress_log_warnings("torch.onnx"), warnings.catch_warnings(action="ignore"):
        module = _DeterministicPolicy(copy.deepcopy(policy)).cpu().eval()
        program = torch.onnx.export(module, examples, dynamic_shapes=(({0: batch},) * len(examples),), verbose=False)
    assert program is not None
    model = _rename_interface(program.model_proto, _get_input_names(fields, output_names), output_names)
    for node in model.graph.node:
        del node.metadata_props[:]  # Stack traces, which contain local paths.
    write_bytes_atomically(path, model.SerializeToString())


class _DeterministicPolicy(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        actor, action = self.policy.actor, self.policy.compute_actions(tensors)
        return (action,) if get_memory(actor) is None else (action, compute_next_state(actor, tensors, action))


def _get_input_names(fields: Sequence[Field], output_names: Sequence[str]) -> list[str]:
    """Each field's name. One that an output or an earlier field has is prefixed with ``observation_`` until unique."""
    names: list[str] = []
    field_names = {field.name for field in fields}
    for field in fields:
        name = field.name
        while name in (*output_names, *names) or (name != field.name and name in field_names):
            name = f"observation_{name}"
        names.append(name)
    return names


def _rename_interface(model: Any, input_names: Sequence[str], output_names: Sequence[str]) -> Any:
    """Name the inputs and outputs. ONNX has a single namespace, so all other values first get an unused prefix."""
    import onnx

    prefix = "policy/"
    while any(name.startswith(prefix) for name in input_names):
        prefix = f"_{prefix}"
    model = onnx.compose.add_prefix(model, prefix, rename_functions=False)
    graph = model.graph
    for value, name in zip(graph.input, input_names, strict=True):
        graph.node.insert(0, onnx.helper.make_node("Identity", [name], [value.name]))
        value.name = name
    for value, name in zip(graph.output, output_names, strict=True):
        graph.node.append(onnx.helper.make_node("Identity", [value.name], [name]))
        value.name = name
    return model
