"""The JSON header of a policy file: its schema, validation and migration from older formats."""

import json
import math
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, get_args

import numpy as np

from tqc_torchrl.envs.actions import ActionLayout
from tqc_torchrl.errors import InputError
from tqc_torchrl.layer_options import Activation, ActorNorm
from tqc_torchrl.modules.layers import append_block_sizes
from tqc_torchrl.persistence.formats import FORMAT_VERSION, validate_format_version
from tqc_torchrl.specs import Field

Schema = Mapping[str, Callable[[Any], object]]

_MAX_FIELD_SIZE = 2**26


@dataclass(frozen=True)
class NetworkHeader:
    """The arguments that rebuild an actor from `make_actor`. `shape` is that of the action.

    `recurrent_size` is 0 for an actor without a GRU.
    """

    hidden_sizes: tuple[int, ...]
    residual_blocks: int
    norm: ActorNorm
    activation: Activation
    normalize: bool
    damp_rare: bool
    shape: tuple[int, ...]
    custom_backbone: bool
    recurrent_size: int


@dataclass(frozen=True)
class PolicyHeader:
    """`network` is None if the weights belong to a custom actor."""

    fields: list[Field]
    action_layout: ActionLayout
    frame_stack: int
    network: NetworkHeader | None
    metadata: dict[str, Any]

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION, **asdict(self)}, default=np.generic.item)


def parse_header(text: str, parameter_count: int, path: Path) -> PolicyHeader:
    """Parse a header of any format. Its sizes must fit the file's `parameter_count`, which limits what is allocated."""
    try:
        values = json.loads(text)
        validate_format_version(values["format_version"], path)
        values = _select_valid(_migrate(values), _HEADER_SCHEMA)
        fields = [Field(**_to_tuples(_select_valid(field, _FIELD_SCHEMA))) for field in values["fields"]]
        network = values["network"] and NetworkHeader(**_to_tuples(_select_valid(values["network"], _NETWORK_SCHEMA)))
        header = PolicyHeader(fields, values["action_layout"], values["frame_stack"], network, values["metadata"])
        _validate_sizes(header, parameter_count)
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} has a damaged header: {cause}.") from error
    return header


def _migrate(values: dict[str, Any]) -> dict[str, Any]:
    version = values["format_version"]
    if version < 3:
        values |= {"action_layout": values["layout"], "metadata": values["notes"]}
        if isinstance(network := values["network"], dict):
            network |= {"activation": "relu", "custom_backbone": False}
            network |= {"norm": "none", "damp_rare": False} if version == 1 else {}
    if isinstance(values["network"], dict):
        values["network"] = {"recurrent_size": 0, "residual_blocks": 0} | values["network"]
    return values


def _select_valid(values: dict[str, Any], schema: Schema) -> dict[str, Any]:
    for name, is_valid in schema.items():
        if not is_valid(values[name]):
            raise ValueError(f"{name} is {reprlib.repr(values[name])}")
    return {name: values[name] for name in schema}


def _validate_sizes(header: PolicyHeader, parameter_count: int) -> None:
    if len({field.key for field in header.fields}) < len(header.fields):
        raise ValueError("two fields have the same key")
    for field in header.fields:
        is_stacked = header.frame_stack == 1 or field.shape[:1] == (header.frame_stack,)
        is_consistent = is_stacked and {len(field.counts), len(field.starts)} in ({0}, {field.size})
        if max(field.size, sum(field.counts)) > _MAX_FIELD_SIZE or not is_consistent:
            raise ValueError(f"the shape {field.shape} of {field.name!r} is too large or inconsistent")
    action_size = _get_action_size(header.action_layout)
    if (network := header.network) is None:
        return
    if action_size != math.prod(network.shape):
        raise ValueError(f"action_layout does not match the action shape {network.shape}")
    # A lower bound on the actor's size. An image's encoder has more weights than one of its planes has pixels.
    pixel_count = sum(math.prod(sorted(field.shape)[-2:]) for field in header.fields if field.is_image)
    feature_size = sum(sum(field.counts) or field.size for field in header.fields if not field.is_image)
    if network.residual_blocks and not network.hidden_sizes:
        raise ValueError("residual_blocks requires a hidden layer")
    hidden_sizes = append_block_sizes(network.hidden_sizes, network.residual_blocks)
    layer_sizes = [0 if network.custom_backbone else feature_size, *hidden_sizes, 2 * action_size]
    minimum_count = pixel_count + 3 * network.recurrent_size**2
    if minimum_count + sum((inputs + 1) * outputs for inputs, outputs in pairwise(layer_sizes)) > parameter_count:
        raise ValueError(f"its sizes require more than the file's {parameter_count:,} weights")


def _get_action_size(layout: ActionLayout) -> int:
    if "shape" in layout:
        shape = _select_valid(layout, _BOX_SCHEMA)["shape"]
        if "low" in layout:
            bounds = np.array([layout["low"], layout["high"]]).astype(float, casting="safe")
            if bounds.shape != (2, *shape):
                raise ValueError(f"the bounds in action_layout do not have the shape {shape}")
        return math.prod(shape)
    return sum(map(_get_action_size, dict(layout["dict"]).values() if "dict" in layout else layout["tuple"]))


def _to_tuples(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _to_tuples(item) for name, item in value.items()}
    return tuple(map(_to_tuples, value)) if isinstance(value, list) else value


def _is_int(value: Any) -> bool:
    return type(value) is int and abs(value) < 2**62


def _is_size(value: Any) -> bool:
    return _is_int(value) and value > 0


def _is_list_of(is_valid: Callable[[Any], object], max_length: float = math.inf) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and len(value) <= max_length and all(map(is_valid, value))


def _is_instance(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


def _is_metadata(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    numbers = {name: value.get(name, 1) for name in ("frames", "eval_return", "alpha")}
    return all(type(number) in (int, float) for number in numbers.values()) and 0 <= numbers["alpha"] < math.inf


_is_shape = _is_list_of(_is_size, 32)
_HEADER_SCHEMA: Schema = {
    "fields": lambda value: value and _is_list_of(_is_instance(dict))(value),
    "action_layout": _is_instance(dict),
    "frame_stack": _is_size,
    "network": lambda value: value is None or (value and isinstance(value, dict)),
    "metadata": _is_metadata,
}
_FIELD_SCHEMA: Schema = {
    "key": lambda value: isinstance(value, str) or (value and _is_list_of(_is_instance(str))(value)),
    "path": _is_list_of(_is_instance(str, int)),
    "shape": _is_shape,
    "dtype": ("float32", "uint8", "int64").__contains__,
    "counts": _is_list_of(_is_size),
    "starts": _is_list_of(_is_int),
}
_NETWORK_SCHEMA: Schema = {
    "hidden_sizes": _is_list_of(_is_size, 1_000),
    "residual_blocks": lambda value: _is_int(value) and 0 <= value <= 1_000,
    "norm": get_args(ActorNorm).__contains__,
    "activation": get_args(Activation).__contains__,
    "normalize": _is_instance(bool),
    "damp_rare": _is_instance(bool),
    "shape": _is_shape,
    "custom_backbone": _is_instance(bool),
    "recurrent_size": lambda value: _is_int(value) and value >= 0,
}
_BOX_SCHEMA: Schema = {
    "shape": _is_list_of(lambda value: _is_int(value) and value >= 0, 32),
    "dtype": lambda value: isinstance(value, str) and np.dtype(value).kind == "f",
}
