"""Process-level resources: devices, memory, CPUs and random number generators."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import psutil
import torch
from torchrl.checkpoint import GlobalRNGState

from tqc_torchrl.errors import InputError

Stream = Literal["networks", "training", "collection", "evaluation", "test", "audit", "learner", "exploration", "rank"]
_STREAMS = get_args(Stream)  # Append only: a stream's position determines its seeds.
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def derive_seed(seed: int, stream: Stream, frames: int = 0) -> int:
    """Return an independent seed per run and stream. It is below 2**31, so env i can use the result plus i."""
    return int(np.random.SeedSequence([seed, _STREAMS.index(stream), frames]).generate_state(1)[0]) // 2


@contextmanager
def isolate_process_state(seed: int | None = None, threads: int | None = None) -> Iterator[None]:
    """Run in torch's default dtype and gradient mode, and optionally with seeded generators and a thread count.

    The caller's generators, thread count, default dtype and gradient mode are restored on exit.
    """
    random_state, thread_count = GlobalRNGState().state_dict(), torch.get_num_threads()
    default_dtype = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float32)
        if threads:
            torch.set_num_threads(threads)
        if seed is not None:
            seed_everything(seed)
        with torch.inference_mode(False), torch.enable_grad():
            yield
    finally:
        GlobalRNGState().load_state_dict(random_state)
        torch.set_default_dtype(default_dtype)
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # Otherwise torch would defer the seed, past any restore.
        torch.cuda.manual_seed_all(seed)


def get_random_state(device: torch.device) -> dict[str, Any]:
    """Return the global generator states. Only `device` is saved among GPUs, so a run can move between machines."""
    state = {name: value for name, value in GlobalRNGState().state_dict().items() if name != "torch_cuda"}
    return state | ({"learner_gpu": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {})


def restore_random_state(state: dict[str, Any], device: torch.device) -> None:
    GlobalRNGState().load_state_dict(state)
    if device.type == "cuda" and "learner_gpu" in state:
        torch.cuda.set_rng_state(state["learner_gpu"], device)


def resolve_device(name: str) -> torch.device:
    """Return the indexed device for `name`. "cuda" is torch's current device, and "auto" prefers it to the CPU."""
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if name in ("auto", "cuda") and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name not in ("auto", *available):
        raise InputError(f"There is no device {name!r}; this machine has {', '.join(available)}.")
    return torch.device("cpu" if name == "auto" else name)


def get_available_memory(device: torch.device | str = "cpu") -> int:
    """Return the bytes that can still be allocated on `device`, within `ulimit -v` and cgroup limits."""
    if torch.device(device).type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    process, limits = psutil.Process(), [psutil.virtual_memory().available]
    memory = process.memory_info()
    if psutil.LINUX and (address_space := process.rlimit(psutil.RLIMIT_AS)[0]) >= 0:
        limits.append(address_space - memory.vms)
    # A cgroup's own usage includes reclaimable page cache, so only this process's resident memory is subtracted.
    for name in ("memory.max", "memory.limit_in_bytes"):
        limits += [values[0] - memory.rss for values in _read_cgroup_limits("memory", name)]
    return max(0, min(limits))


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, within its affinity mask and cgroup quota."""
    process = psutil.Process()
    counts = [len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1]
    quotas = _read_cgroup_limits("cpu", "cpu.max") + _read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    return min(counts + [math.ceil(quota / period) for quota, period in quotas if quota > 0])


def _read_cgroup_limits(controller: str, *file_names: str) -> list[list[int]]:
    """Return the integers in `file_names` for each cgroup (v1 or v2) of this process that sets them, with ancestors."""
    directories, limits = {_CGROUP_ROOT, _CGROUP_ROOT / controller}, []
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                directories |= {_CGROUP_ROOT / controllers / ancestor for ancestor in (group, *group.parents)}
    for directory in directories:
        with suppress(OSError, ValueError):  # A missing file or "max" means no limit.
            limits.append([int(word) for name in file_names for word in (directory / name).read_text().split()])
    return limits
