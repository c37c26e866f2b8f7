"""Selects the fastest float32 matrix multiplication for a device, and restores the caller's settings."""

import platform
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch


class SharedContext:
    """A context over a process-wide setting: the first thread to enter applies it, the last to exit restores it."""

    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        self._create_context, self._exit_stack = create_context, ExitStack()
        self._lock, self._entry_count = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._entry_count:
                self._exit_stack.enter_context(self._create_context())
            self._entry_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entry_count -= 1
            if not self._entry_count:
                self._exit_stack.close()


def use_update_precision(device: torch.device, tf32: bool = True) -> AbstractContextManager[None]:
    """Select the matrix multiplication of an update on `device`."""
    if device.type == "cuda":
        return use_tf32_matmul() if tf32 else nullcontext()
    return use_onednn_matmul()


def use_onednn_matmul() -> AbstractContextManager[None]:
    """Dispatch CPU matrix multiplications to oneDNN, on processors where it keeps float32 precision.

    PyTorch's default, MKL, runs at half speed on AMD Zen 5. PyTorch dispatches to oneDNN only if bfloat16
    arithmetic is allowed, which oneDNN uses on processors with AMX and ignores on the others.
    """
    if torch.compiler.is_compiling() or not _is_onednn_exact():
        return nullcontext()
    return _ONEDNN_CONTEXT


def use_tf32_matmul() -> AbstractContextManager[None]:
    """Allow TF32 matrix multiplications on CUDA."""
    return _TF32_CONTEXT


def raise_malloc_trim_threshold() -> None:
    """Stop glibc from returning an update's temporaries to the system, which causes page faults in the next.

    glibc raises its mmap and trim thresholds to the size of the largest block freed so far, up to 32 MB.
    """
    torch.empty(31 << 20, dtype=torch.uint8, device="cpu")


def _restore_precision(backend: Any, precision: str) -> None:
    # The getter reports an inherited value as the backend's own, so try inheritance first.
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


@contextmanager
def _allow_tf32() -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    try:
        is_allowed = matmul.allow_tf32
    except RuntimeError:  # Only `fp32_precision` was set, and Inductor requires both flags to agree.
        is_allowed = False
    with ExitStack() as restore:
        if not is_allowed:
            restore.callback(_restore_precision, matmul, matmul.fp32_precision)
            restore.callback(setattr, matmul, "allow_tf32", False)
            matmul.allow_tf32 = True
        yield


@contextmanager
def _allow_bfloat16() -> Iterator[None]:
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        _restore_precision(matmul, previous)


_TF32_CONTEXT, _ONEDNN_CONTEXT = SharedContext(_allow_tf32), SharedContext(_allow_bfloat16)


@cache
def _is_onednn_exact() -> bool:
    capabilities = torch.cpu.get_capabilities()
    if platform.machine() not in ("x86_64", "AMD64") or capabilities.get("amx_bf16"):
        return False
    # The capability flags cover only known processors, so also test: bfloat16 would round these entries to 1.
    entries = torch.full((2, 256, 256), 1 + 2**-12, dtype=torch.float32, device="cpu")
    with _ONEDNN_CONTEXT, torch.autocast("cpu", enabled=False):
        return torch.bmm(entries, torch.ones_like(entries)).min().item() > 256
