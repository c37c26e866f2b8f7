"""Detects changes to the Python state that a trace or a CUDA graph has frozen."""

import dataclasses
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import is_
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.objectives.utils import TargetNetUpdater

_TRAVERSED_TYPES = (nn.Module, torch.optim.Optimizer, TargetNetUpdater)
_LIBRARIES = ("builtins", "torch", "tensordict", "torchrl", "tqc_torchrl")


class StateSnapshot:
    """The attributes, container entries and tensor addresses that are reachable from `roots`.

    It holds a reference to every value, so no object's id or address can be reused by another. Tensor contents
    are not part of it. An object lists attributes that no graph reads in its `host_only_attributes`.
    """

    def __init__(self, roots: Sequence[Any]) -> None:
        self._containers: list[Iterable[Any]] = []
        self._tensors: list[Tensor] = []
        self._visited_ids: set[int] = set()
        for root in roots:
            self._visit(root)
        self._values, self._addresses = self._read_values(roots), self._read_addresses()
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]
        self.has_user_code = any(map(_is_user_code, self._values))

    def has_changed(self, roots: Sequence[Any]) -> bool:
        values = self._read_values(roots)
        if len(values) != len(self._values) or self._read_addresses() != self._addresses:
            return True
        return not all(map(is_, values, self._values)) and not all(map(_is_equal, values, self._values))

    def _read_values(self, roots: Sequence[Any]) -> list[Any]:
        return list(chain(roots, *self._containers))

    def _read_addresses(self) -> list[tuple[int, bool]]:
        return [(tensor.data_ptr(), tensor.requires_grad) for tensor in self._tensors]

    def _visit(self, value: Any) -> None:
        if id(value) in self._visited_ids:
            return
        self._visited_ids.add(id(value))
        children: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, TensorDictBase):  # Its attributes are caches that change on every use.
            children = list(value.values(include_nested=True, leaves_only=True))
        elif isinstance(value, dict | list | tuple):
            self._containers.append(children := value.values() if isinstance(value, dict) else value)
        elif isinstance(value, _TRAVERSED_TYPES) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
            self._containers.append(children := _Attributes(value))
        for child in children:
            self._visit(child)


class _Attributes:
    """A live view of the attribute values of `owner`."""

    def __init__(self, owner: Any) -> None:
        self._attributes, self._excluded_names = vars(owner), getattr(type(owner), "host_only_attributes", ())

    def __iter__(self) -> Any:
        if not self._excluded_names:
            return iter(self._attributes.values())
        return (value for name, value in self._attributes.items() if name not in self._excluded_names)


def _is_user_code(value: Any) -> bool:
    """Return whether `value` is a module or function from elsewhere, which may read state that is not reachable."""
    module_name = getattr(value, "__module__", None) if callable(value) else None
    return module_name is not None and module_name.partition(".")[0] not in _LIBRARIES


def _is_equal(left: Any, right: Any) -> bool:
    if isinstance(left, list | tuple) and type(left) is type(right):
        return len(left) == len(right) and all(map(_is_equal, left, right))
    return left is right or (isinstance(left, int | float | str) and type(left) is type(right) and left == right)
