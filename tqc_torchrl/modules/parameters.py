"""Parameters and buffers by dotted name: listing them, registering them on a loss, and calling a module with them."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tensordict import TensorDict, TensorDictParams
from torch import Tensor, nn

from tqc_torchrl.private_api import swap_named_tensors

Result = TypeVar("Result")


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return every parameter and buffer of `module`. A tied tensor appears under each of its names."""
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def call_with_params(
    module: nn.Module, params: Mapping[str, Tensor], function: Callable[..., Result], *args: Any, **kwargs: Any
) -> Result:
    """Call `function` while `params` replace the tensors of `module`: `functional_call` for any method."""
    undo_log: list[Any] = []
    try:
        swap_named_tensors(module, params, undo_log)
        return function(*args, **kwargs)
    finally:
        for registry, key, tensor in reversed(undo_log):
            registry[key] = tensor


class ParameterGroup(TensorDictParams):
    """A ``*_params`` group of a loss, which holds the network's own tensor objects.

    Unlike its base class, it supports `torch.func.functional_call`, and a deep copy of the loss keeps the
    group's tensors tied to those of the copied network.
    """

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], batch_size: Sequence[int] = ()) -> "ParameterGroup":
        nested = TensorDict({tuple(name.split(".")): tensor for name, tensor in tensors.items()}, batch_size)
        return cls(nested, no_convert="skip")

    def get_tensors(self) -> dict[str, Tensor]:
        """Return the current tensors by dotted name, including any that are temporarily swapped in."""
        return {**self._parameters, **self._buffers}

    def get_entry(self, name: str) -> "Tensor | _GroupNode | None":
        """Return the tensor with the dotted `name`, or the node whose tensors have that prefix."""
        tensors = self.get_tensors()
        if name in tensors:
            return tensors[name]
        return _GroupNode(self, f"{name}.") if any(key.startswith(f"{name}.") for key in tensors) else None

    def set_entry(self, name: str, tensor: Tensor) -> None:
        (self._parameters if name in self._parameters else self._buffers)[name] = tensor

    def __getattr__(self, name: str) -> Any:
        entry = None if name.startswith("_") else self.get_entry(name)
        return super().__getattr__(name) if entry is None else entry

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "_param_td":  # `TensorDict.to_module` replaces the contents without registering them.
            self._reset_params()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.from_tensors, (self.get_tensors(), self.batch_size)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ParameterGroup":
        return self.from_tensors(copy.deepcopy(self.get_tensors(), memo), self.batch_size)


class _GroupNode(nn.Module):
    """An inner node of a `ParameterGroup`. `functional_call` reaches tensors by attribute, through modules."""

    def __init__(self, group: ParameterGroup, prefix: str) -> None:
        super().__init__()
        object.__setattr__(self, "_location", (group, prefix))

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__") and name != "_location":
            group, prefix = self._location
            if (entry := group.get_entry(prefix + name)) is not None:
                return entry
        raise AttributeError(name)

    def __setattr__(self, name: str, tensor: Any) -> None:
        group, prefix = self._location
        group.set_entry(prefix + name, tensor)
