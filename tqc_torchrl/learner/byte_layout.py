"""Packs tensors of any dtype into one row of bytes, so that they cross a process or device boundary in one copy."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64


@dataclass(frozen=True)
class ByteLayout:
    """`entries` maps each key to its offset, shape and dtype in a row of `size` bytes."""

    entries: dict[Any, tuple[int, tuple[int, ...], torch.dtype]]
    size: int

    @classmethod
    def from_tensors(cls, tensors: Mapping[Any, Tensor], batch_ndim: int = 0) -> "ByteLayout":
        """Describe `tensors` without their first `batch_ndim` dimensions."""
        entries, size = {}, 0
        for key, tensor in tensors.items():
            entries[key] = size, (shape := tuple(tensor.shape[batch_ndim:])), tensor.dtype
            size += math.ceil(math.prod(shape) * tensor.itemsize / _ALIGNMENT) * _ALIGNMENT
        return cls(entries, size)

    def view(self, rows: Tensor) -> dict[Any, Tensor]:
        """Return each tensor as a ``[*batch, *shape]`` view of the uint8 `rows`, ``[*batch, size]``."""
        return {
            key: rows[..., offset : offset + math.prod(shape) * dtype.itemsize]
            .view(dtype)
            .view(rows.shape[:-1] + shape)
            for key, (offset, shape, dtype) in self.entries.items()
        }

    @torch.no_grad()
    def pack(self, tensors: Mapping[Any, Tensor], rows: Tensor) -> Tensor:
        for key, view in self.view(rows).items():
            view.copy_(tensors[key])
        return rows

    @torch.no_grad()
    def unpack(self, rows: Tensor, tensors: Mapping[Any, Tensor]) -> None:
        for key, view in self.view(rows).items():
            tensors[key].copy_(view)
