"""Compares the saved observation and action spaces with an env's."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.errors import InputError
from tqc_torchrl.specs import Field
from tqc_torchrl.training.sb3.archive import SavedModel, list_buffers

# An entry in the repr of a Dict space's mapping, which is a dict or an OrderedDict of pairs.
_DICT_ENTRY = re.compile(r"""(['"])(.*?)\1[:,] (Box|Discrete|MultiDiscrete|MultiBinary)\(((?:[^()]|\([^()]*\))*)\)""")
_WRAPPER_HINT = "Pass the env_kwargs and wrappers that it was trained with."


class _FieldLayout(NamedTuple):
    """`sizes` are the value counts of a one-hot field, and otherwise its shape."""

    is_one_hot: bool
    sizes: tuple[int, ...]

    def __repr__(self) -> str:
        return f"{'discrete' if self.is_one_hot else 'shape'} {list(self.sizes)}"


def match_fields(model: SavedModel, factory: EnvFactory) -> list[Field]:
    """Return the env's fields in the order in which sb3 concatenated them, which is that of the saved space."""
    saved_layouts = _read_layouts(model.attributes["observation_space"])
    layouts = {field.name: _FieldLayout(bool(field.counts), field.counts or field.shape) for field in factory.fields}
    if saved_layouts != layouts:
        raise InputError(
            f"{model.path} observes {saved_layouts}, but {factory.name} provides {layouts}. {_WRAPPER_HINT}"
        )
    for field in factory.fields:
        if field.is_image or (field.dtype == "uint8" and len(field.shape) == 3):
            raise InputError(f"{model.path} observes the image {field.name!r}. Image policies cannot be imported.")
        if any(field.starts):
            raise InputError(f"{field.name!r} starts at {list(field.starts)}, but sb3 encodes discrete values from 0.")
    fields_by_name = {field.name: field for field in factory.fields}
    return [fields_by_name[name] for name in saved_layouts]


def get_feature_indices(fields: Sequence[Field], saved_order: Sequence[Field]) -> list[int]:
    """Return, for each feature of `fields`, its index among the features of `saved_order`."""
    indices, offset = {}, 0
    for field in saved_order:
        size = sum(field.counts) or field.size
        indices[field], offset = range(offset, offset + size), offset + size
    return [index for field in fields for index in indices[field]]


def validate_action_space(model: SavedModel, factory: EnvFactory) -> None:
    """Both libraries map the same [-1, 1] outputs onto the action box, so other bounds would change every action."""
    space, box = model.attributes["action_space"], factory.box
    if (shape := _get_shape(space)) != box.shape:
        raise InputError(f"{model.path} has actions of shape {list(shape)}, but {factory.name} has {list(box.shape)}.")
    # The bounds stored as text are rounded by the NumPy print options of the process that saved them.
    dtype = np.dtype(space["dtype"])
    buffers = [buffer for buffer in list_buffers(space) if len(buffer) == box.size * dtype.itemsize]
    saved_bounds = np.array([np.frombuffer(buffer, dtype) for buffer in buffers[:2]], float)
    bounds = np.array([box.low.tolist(), box.high.tolist()])
    if not np.allclose(saved_bounds, bounds, rtol=1e-6, atol=0):
        raise InputError(
            f"{model.path} has the action bounds {saved_bounds.round(6).tolist()}, but {factory.name} has "
            f"{bounds.round(6).tolist()}. {_WRAPPER_HINT}"
        )


def _read_layouts(space: dict[str, Any]) -> dict[str, _FieldLayout]:
    kind = space[":type:"].rstrip("'>").rpartition(".")[2]
    if "spaces" in space:
        entries = _DICT_ENTRY.findall(space["spaces"])
        return {name: _parse_layout(kind, arguments) for _, name, kind, arguments in entries}
    if kind in ("Discrete", "MultiDiscrete"):
        return {"observation": _parse_layout(kind, str(space.get("nvec", space.get("n"))))}
    return {"observation": _FieldLayout(False, _get_shape(space))}


def _parse_layout(kind: str, arguments: str) -> _FieldLayout:
    """`arguments` is the text between the parentheses of the space's repr."""
    sizes = arguments.rpartition("(")[2].partition(")")[0] if kind == "Box" else re.split(r", \w+=", arguments)[0]
    return _FieldLayout(kind.endswith("Discrete"), tuple(map(int, re.findall(r"\d+", sizes))))


def _get_shape(space: dict[str, Any]) -> tuple[int, ...]:
    return tuple(space["_shape"] if "_shape" in space else space["shape"])  # The latter before Gym 0.20.
