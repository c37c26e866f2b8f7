"""Describes an observation as a flat list of arrays, from a TorchRL spec or a Gymnasium space."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from gymnasium import spaces
from tensordict import NestedKey
from torchrl.data import Binary, Categorical, Composite, MultiCategorical, NonTensor, TensorSpec

from tqc_torchrl.errors import InputError

ObservationSpec: TypeAlias = int | TensorSpec | spaces.Space | Sequence["Field"]
FieldPath: TypeAlias = tuple[str | int, ...]

# TorchRL's transforms and collectors add these to the observation spec. They do not describe the task.
_BOOKKEEPING_KEYS = {"step_count", "is_init", "episode_reward", "traj_count", "policy_version"}
_GROUP_KEYS = {"next", "collector"}
_LEGACY_RESERVED_KEYS = _GROUP_KEYS | {"action", "reward", "done", "terminated", "truncated", "index", "td_error"}
# Top-level keys that this package or TorchRL reads or writes. Every key that starts with "_" is reserved too.
RESERVED_KEYS = frozenset(
    _LEGACY_RESERVED_KEYS
    | _BOOKKEEPING_KEYS
    | {"action_noise", "action_log_prob", "sample_log_prob", "loc", "scale"}
    | {"state_action_value", "state_value", "shifted_valid"}
    | {"priority_weight", "steps_to_next_obs", "steps_left", "gamma", "nonterminal", "original_reward"}
)
_KEY_PREFIX = "observation_"
_MIN_IMAGE_SIDE = 16


@dataclass(frozen=True)
class Field:
    """One array of an observation.

    `key` locates it in a TensorDict and is unique; `path` locates it in the env's own observation. Element i of
    a discrete field takes `counts[i]` consecutive values, beginning at `starts[i]`.
    """

    key: NestedKey
    path: FieldPath
    shape: tuple[int, ...]
    dtype: Literal["float32", "uint8", "int64"] = "float32"
    counts: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        """The name used in flags and messages, such as ``arm/joints``."""
        return _join_path(self.path)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)

    @property
    def channels_last(self) -> bool:
        return len(self.shape) > 2 and self.shape[-1] < min(self.shape[-3:-1])

    @property
    def is_image(self) -> bool:
        sides = self.shape[-3:-1] if self.channels_last else self.shape[-2:]
        has_image_layout = self.dtype == "uint8" or len(self.shape) > 2
        return has_image_layout and not self.counts and len(sides) == 2 and min(sides) >= _MIN_IMAGE_SIDE

    def read(self, observation: Any) -> Any:
        """Return the entry of `observation` at `path`, unvalidated."""
        for key in self.path:
            observation = observation[key]
        return observation


def get_observation_fields(spec: ObservationSpec, names: Sequence[str] = ()) -> list[Field]:
    """Return the fields of `spec`, or only those in `names`. An int stands for one ``observation`` vector.

    The keys of a TorchRL spec stay as they are, so that modules can read that env's TensorDicts directly.
    """
    if isinstance(spec, int):
        fields = [Field("observation", (), (spec,))]
    elif isinstance(spec, spaces.Space):
        fields = rename_reserved_keys(list(_iterate_space_fields(spec, (), names)))
    elif isinstance(spec, Composite):
        fields = [
            _create_spec_field(leaf, key, (key,) if isinstance(key, str) else key, spec.ndim)
            for key, leaf in spec.items(include_nested=True, leaves_only=True)
            if key not in _BOOKKEEPING_KEYS and leaf is not None and not isinstance(leaf, NonTensor)
        ]
    elif isinstance(spec, TensorSpec):
        fields = [_create_spec_field(spec, "observation", (), 0)]
    else:
        fields = list(spec)
    fields = [field for field in (select_fields(fields, names) if names else fields) if 0 not in field.shape]
    if not fields:
        raise InputError("The observation is empty: TQC needs at least one observation element.")
    return fields


def rename_reserved_keys(fields: Sequence[Field]) -> list[Field]:
    """Prefix each reserved or repeated key with ``observation_``, as often as needed to make it unique."""
    used_roots = {_split_key(field.key)[0] for field in fields}
    used_keys, renamed_fields = set(), []
    for field in fields:
        root, *nested_keys = _split_key(field.key)
        is_reserved = root in RESERVED_KEYS or root.startswith("_") or re.split("[./]", root)[0] in _GROUP_KEYS
        if is_reserved or field.key in used_keys:
            while root in used_roots:
                root = _KEY_PREFIX + root
            used_roots.add(root)
            field = replace(field, key=(root, *nested_keys) if nested_keys else root)
        used_keys.add(field.key)
        renamed_fields.append(field)
    return renamed_fields


def get_legacy_key(field: Field) -> NestedKey:
    """Return the key under which formats 1 and 2 stored `field`."""
    if not isinstance(field.key, str):
        return tuple(map(str, field.path))
    return _KEY_PREFIX + field.name if field.name in _LEGACY_RESERVED_KEYS else field.name


def select_fields(fields: Sequence[Field], names: Sequence[str]) -> list[Field]:
    """Return the fields in `names`. The name of a nested space selects all its fields."""
    for name in names:
        if not any(_is_within(field.name, name) for field in fields):
            raise InputError(f"The observation has no part {name!r}; it has {[field.name for field in fields]}.")
    return [field for field in fields if any(_is_within(field.name, name) for name in names)]


def convert_dict_key(key: Any) -> str | int:
    """Convert the key of a `Dict` space to an equal value that JSON preserves."""
    key = key.item() if isinstance(key, np.generic) else key
    if not isinstance(key, str | int):
        raise InputError(f"The keys of a Dict space must be strings or integers; got {key!r}.")
    return key


def _join_path(path: FieldPath) -> str:
    return "/".join(map(str, path)) or "observation"


def _split_key(key: NestedKey) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _is_within(name: str, group: str) -> bool:
    return f"{name}/".startswith(f"{group}/")


def _iterate_space_fields(space: spaces.Space, path: FieldPath, selected_names: Sequence[str]) -> Iterator[Field]:
    name = _join_path(path)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _iterate_space_fields(subspace, (*path, convert_dict_key(key)), selected_names)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        starts = np.ravel(space.start).tolist()
        yield Field(name, path, counts.shape, "int64", tuple(counts.ravel().tolist()), tuple(starts))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        yield Field(name, path, space.shape, "uint8" if space.dtype == np.uint8 else "float32")
    elif not selected_names or any(_is_within(name, group) for group in selected_names):
        raise InputError(
            f"The observation {name!r} is a {type(space).__name__} space, which has no fixed size. "
            "Name the other parts in observation_keys, or encode it as a Box."
        )


def _create_spec_field(spec: TensorSpec, key: NestedKey, path: tuple[str, ...], batch_ndim: int) -> Field:
    shape = tuple(spec.shape[batch_ndim:])
    if isinstance(spec, Categorical) and not isinstance(spec, Binary):
        sizes = spec.nvec if isinstance(spec, MultiCategorical) else torch.tensor(spec.n)
        counts = tuple(sizes.expand(spec.shape)[(0,) * batch_ndim].flatten().tolist())
        return Field(key, path, shape, "int64", counts, (0,) * len(counts))
    return Field(key, path, shape, "uint8" if spec.dtype == torch.uint8 else "float32")
