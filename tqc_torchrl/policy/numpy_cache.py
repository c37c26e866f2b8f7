"""Adapts an actor to NumPy inference, which copies the weights, without ever acting on an outdated copy."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from tqc_torchrl.modules.actor import Actor
from tqc_torchrl.modules.numpy_policy import ArrayPolicy
from tqc_torchrl.private_api import get_module_registries

# Beyond this size, comparing the weights at each call costs more than NumPy inference saves.
_MAX_WEIGHT_BYTES = 2**20


class NumpyPolicyCache:
    """Holds `Actor.create_numpy_policy` of the last actor, and rebuilds it after any change to that actor.

    It compares the weights' bytes, because version counters miss writes through ``.data`` or a NumPy view.
    """

    def __init__(self) -> None:
        self._actor: nn.Module | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()  # A copy must observe its own actor's memory.

    def get_policy(self, actor: nn.Module) -> ArrayPolicy | None:
        """Return None if `actor` has to run in torch: if it is custom, large or on an accelerator."""
        if not isinstance(actor, Actor):
            return None
        if actor is not self._actor or not self._is_current():
            self._rebuild(actor)
        return self._policy

    def _is_current(self) -> bool:
        # The addresses come before the contents, because a view of a moved storage is invalid.
        return (
            list(map(id, self._list_members())) == self._member_ids
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
            and self._saved_contents == self._contents
        )

    def _list_members(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._registries)))

    def _rebuild(self, actor: Actor) -> None:
        self._actor = actor
        self._registries = [registry for module in actor.modules() for registry in get_module_registries(module)]
        self._members = self._list_members()  # Keeps their ids from being reused.
        self._member_ids = list(map(id, self._members))
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        storages = [tensor.untyped_storage() for tensor in self._tensors]
        is_supported = all(tensor.is_cpu for tensor in self._tensors) and sum(map(len, storages)) <= _MAX_WEIGHT_BYTES
        views = [torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage) for storage in storages if is_supported]
        self._contents: list[Any] = [view.numpy().data for view in views]
        self._saved_contents = list(map(bytearray, self._contents))  # bytearray compares with memcmp.
        self._policy = actor.create_numpy_policy() if is_supported else None
