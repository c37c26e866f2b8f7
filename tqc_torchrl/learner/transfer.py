"""Device-to-host copies that do not block the caller."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


@torch.no_grad()
def copy_to_host(tensors: Sequence[Tensor], device: torch.device) -> Callable[[], list[Tensor]]:
    """Queue a copy of `tensors` behind the work on `device`. The result waits for the copies and returns them."""
    indices_by_dtype = defaultdict(list)
    for index, tensor in enumerate(tensors):
        indices_by_dtype[tensor.dtype].append(index)
    copies: dict[int, Tensor] = {}
    for indices in indices_by_dtype.values():  # One transfer per dtype: each has a fixed cost.
        packed = torch.cat([tensors[index].reshape(-1) for index in indices]).to("cpu", non_blocking=True)
        parts = packed.split([tensors[index].numel() for index in indices])
        copies |= {index: part.view(tensors[index].shape) for index, part in zip(indices, parts, strict=True)}
    event = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait_for_copies() -> list[Tensor]:
        if event is not None:
            event.synchronize()
        return [copies[index] for index in range(len(copies))]

    return wait_for_copies
