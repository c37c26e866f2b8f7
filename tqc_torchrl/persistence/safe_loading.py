"""`torch.load(weights_only=True)`, extended to plain NumPy data and the standard containers."""

import io
import pickle
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch

# Booleans, numbers and strings. Object and structured dtypes could hold arbitrary objects.
_PLAIN_DTYPES = frozenset(type(np.dtype(code)) for code in "?SU" + np.typecodes["AllInteger"] + "efdFD")
_NUMPY_CONSTRUCTORS = (np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.float64(0).__reduce__()[0])
_BUILTIN_TYPES = (bytes, dict, float, frozenset, int, list, range, slice)


def load_data(source: Path | io.BytesIO) -> Any:
    """Load a `torch.save` archive onto the CPU. Raises `pickle.UnpicklingError` if it holds anything but data.

    A path is memory-mapped.
    """
    # The restricted unpickler fills only lists and dicts, so deques and defaultdicts load as those first.
    placeholders: dict[int, tuple[Any, Any]] = {}

    def create_deque_placeholder(items: Iterable[Any] = (), maxlen: int | None = None) -> list[Any]:
        placeholder = list(items)
        placeholders[id(placeholder)] = placeholder, deque(maxlen=maxlen)
        return placeholder

    def create_defaultdict_placeholder(default_factory: Any = None) -> dict[Any, Any]:
        placeholder: dict[Any, Any] = {}
        placeholders[id(placeholder)] = placeholder, defaultdict(default_factory)
        return placeholder

    def replace_placeholders(value: Any) -> Any:
        _, container = placeholders.get(id(value), (None, value))
        if type(value) in (dict, OrderedDict):
            container.update({key: replace_placeholders(item) for key, item in value.items()})
        elif type(value) is list:
            items = [replace_placeholders(item) for item in value]
            container.clear()
            container.extend(items)
        elif type(value) is tuple:
            return tuple(map(replace_placeholders, value))
        return container

    allowed: list[Any] = [*_PLAIN_DTYPES, *_NUMPY_CONSTRUCTORS, *_BUILTIN_TYPES]
    allowed += [(create_deque_placeholder, "collections.deque")]
    allowed += [(create_defaultdict_placeholder, "collections.defaultdict")]
    # safe_globals removes its entries on exit, even those that the caller had added before.
    already_allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([entry for entry in allowed if entry not in already_allowed]):
        data = torch.load(source, map_location="cpu", mmap=isinstance(source, Path), weights_only=True)
    return replace_placeholders(data) if placeholders else data


def find_unloadable_value(value: Any, key_path: str = "") -> tuple[str, Any] | None:
    """Return the key path and value of the first entry that `load_data` would reject, or None."""
    if value is None or type(value) in (bool, int, float, str, torch.Tensor):
        return None
    if type(value) is np.ndarray and type(value.dtype) in _PLAIN_DTYPES:
        return None
    if type(value) in (dict, OrderedDict):
        children = [(key, child) for key, item in value.items() for child in (key, item)]
    elif type(value) in (list, tuple):
        children = list(enumerate(value))
    else:
        try:
            torch.save(value, archive := io.BytesIO())
            load_data(io.BytesIO(archive.getvalue()))
        except (pickle.PickleError, AttributeError, TypeError):
            return key_path, value
        return None
    return next(filter(None, (find_unloadable_value(child, f"{key_path}[{key!r}]") for key, child in children)), None)
