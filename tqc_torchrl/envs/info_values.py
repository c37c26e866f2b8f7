"""Reads the values that `log_info_keys` names from an env's `info`. A missing or non-numeric value is NaN."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor


def read_info_values(info: Any, keys: Sequence[str]) -> list[float]:
    """Return one value per key from the `info` of a single env."""
    return [_convert_to_float(_find_value(info, key)) for key in keys]


def read_info_tensor(info: Any, keys: Sequence[str], shape: Sequence[int], device: torch.device) -> Tensor:
    """Return ``[*shape, len(keys)]`` values from a batched `info`, without a host read. A scalar applies to all."""
    values = torch.full((*shape, len(keys)), math.nan, device=device)
    for index, key in enumerate(keys):
        value = _find_value(info, key)
        if isinstance(value, Tensor) and value.numel() in (1, math.prod(shape)):
            values[..., index] = value.detach().reshape(shape if value.numel() > 1 else ())
        else:
            values[..., index] = _convert_to_float(value)
    return values


def _find_value(info: Any, key: str) -> Any:
    """A slash separates nested keys, but may also be part of one, as in ``info["log"]["Metrics/speed"]``."""
    if not isinstance(info, Mapping):
        return None
    value, parts = info.get(key, None), key.split("/")
    for count in range(1, len(parts)):
        if value is None:
            value = _find_value(info.get("/".join(parts[:count]), None), "/".join(parts[count:]))
    return value


def _convert_to_float(value: Any) -> float:
    if isinstance(value, np.ndarray | np.generic | Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, Real) else math.nan
