"""Allocation of replay columns in device memory, main memory or memory-mapped files."""

import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from tensordict import NestedKey

from tqc_torchrl.errors import InputError
from tqc_torchrl.replay.transitions import Columns, ColumnSpec
from tqc_torchrl.runtime import get_available_memory

_DIRECTORY_PREFIX = "ring-"


def get_available_bytes(location: torch.device | Path) -> int:
    if isinstance(location, Path):
        return shutil.disk_usage(next(parent for parent in location.absolute().parents if parent.exists())).free
    return get_available_memory(location)


class ColumnAllocator:
    """Allocates on the device `location`, or in files in a private subdirectory of the directory `location`."""

    def __init__(self, location: torch.device | Path) -> None:
        self.location = location
        self.device = torch.empty(0, device="cpu" if isinstance(location, Path) else location).device
        self._directory: tempfile.TemporaryDirectory[str] | None = None

    def check_capacity(self, row_count: int, row_bytes: int) -> None:
        """Raise `InputError` unless `row_count` rows fit."""
        required_bytes, available_bytes = row_count * row_bytes, get_available_bytes(self.location)
        if required_bytes > available_bytes:
            raise InputError(
                f"A replay buffer of {row_count:,} transitions needs {required_bytes / 1e9:,.1f} GB, but "
                f"{self.location} has {available_bytes / 1e9:,.1f} GB free. Lower buffer_size, or set buffer_storage "
                "to 'memory' or 'disk'."
            )

    def allocate_columns(self, specs: Mapping[NestedKey, ColumnSpec], row_count: int) -> Columns:
        """Zero-filled columns. On the host, the operating system commits a page only when it is first written."""
        if isinstance(self.location, Path):
            self.delete_files()
            self.location.mkdir(parents=True, exist_ok=True)
            self._directory = tempfile.TemporaryDirectory(
                prefix=_DIRECTORY_PREFIX, dir=self.location, ignore_cleanup_errors=True
            )
        columns = {}
        for column_index, (key, (shape, dtype)) in enumerate(specs.items()):
            shape, numpy_dtype = (row_count, *shape), torch.empty(0, dtype=dtype).numpy().dtype
            if self._directory is not None:
                path = Path(self._directory.name, f"{column_index}.memmap")
                columns[key] = torch.from_numpy(np.memmap(path, numpy_dtype, "w+", shape=shape))
            elif self.device.type == "cpu":
                columns[key] = torch.from_numpy(np.zeros(shape, numpy_dtype))
            else:
                columns[key] = torch.zeros(shape, dtype=dtype, device=self.device)
        return columns

    def delete_stale_files(self) -> None:
        """Delete the files that a killed process left behind. Call it only while holding the directory's lock."""
        if self._directory is not None:
            directory = Path(self._directory.name)
            for path in set(directory.parent.glob(f"{_DIRECTORY_PREFIX}*")) - {directory}:
                shutil.rmtree(path, ignore_errors=True)

    def delete_files(self) -> None:
        """Delete this allocator's files. Columns that map them stay readable."""
        if self._directory is not None:
            self._directory.cleanup()
            with suppress(OSError):
                Path(self._directory.name).parent.rmdir()
            self._directory = None
