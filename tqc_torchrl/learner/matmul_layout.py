"""Rewrites the matrix products of a trace into equivalent ones that the device's library computes faster."""

from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten

# MKL vectorizes over blocks of 16 output columns, so 25 columns take twice as long as 25 rows.
_COLUMN_BLOCK = 16
_MAX_THIN_SIZE = 64


def rewrite_matmul(call: Callable[..., Any], operator: Any, args: Any, kwargs: Any) -> Any:
    """Return the result of `operator`, with each ATen operation going through `call(operator, *args)`."""
    if operator is aten.addmm.default and not kwargs:  # The bias then fuses with the next kernel.
        return call(aten.add.Tensor, rewrite_matmul(call, aten.mm.default, args[1:], {}), args[0])
    if operator not in (aten.mm.default, aten.bmm.default) or not args[0].is_cpu:
        return call(operator, *args, **kwargs)
    left, right = args
    row_count, column_count = left.shape[-2], right.shape[-1]
    if column_count % _COLUMN_BLOCK == 0 or column_count >= min(row_count, _MAX_THIN_SIZE):
        return call(operator, left, right)

    def transpose(tensor: Any) -> Any:
        return call(aten.transpose.int, tensor, -2, -1)

    product = transpose(call(operator, transpose(right), transpose(left)))
    return call(aten.clone.default, product, memory_format=torch.contiguous_format)
