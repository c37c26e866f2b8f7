"""Prints where the time of one update goes, and how many kernels it launches.

python recipes/benchmarks/profile_update.py --cases small paper fast --device cuda
"""

import tempfile
import time
from collections import Counter
from typing import Any, Literal

import torch
import torch._inductor.config
import tyro
from cases import CASES
from contenders import create_trainer

_UPDATE_COUNT = 32
_MATMUL_MARKERS = ("mm_out", "convolution", "gemm", "gemv", "nvjet", "splitK")


def create_stepper(case_name: str, device: str, **settings: Any) -> Any:
    """Return the stepper of a run that has just made its first updates."""
    with tempfile.TemporaryDirectory() as output_directory:
        trainer = create_trainer(CASES[case_name], device, output_directory, **settings)
        trainer.register_op("post_steps", lambda: trainer.stepper.updates and trainer.request_stop())
        trainer.train()
    return trainer.stepper


def time_update(stepper: Any) -> float:
    """Return the median microseconds per update. The first calls capture the CUDA graphs."""
    durations = []
    for _ in range(9):
        start = time.perf_counter()
        stepper.update_from_replay(_UPDATE_COUNT)["alpha"].item()
        durations.append(1e6 * (time.perf_counter() - start) / _UPDATE_COUNT)
    return sorted(durations)[4]


def describe_update(stepper: Any) -> str:
    total = time_update(stepper)
    with torch.profiler.profile() as profile:
        stepper.update_from_replay(_UPDATE_COUNT)["alpha"].item()
    is_cuda, counts, durations = stepper.device.type == "cuda", Counter[bool](), Counter[bool]()
    for event in profile.events():
        is_fused = "_fused" in event.name
        is_matmul = not is_fused and any(marker in event.name for marker in _MATMUL_MARKERS)
        if is_cuda:
            is_kernel = event.device_type == torch.autograd.DeviceType.CUDA
        else:
            is_kernel = is_fused or (is_matmul and not event.name.startswith("aten::"))
        if is_kernel:
            counts[is_matmul] += 1 / _UPDATE_COUNT
            durations[is_matmul] += (event.device_time if is_cuda else event.cpu_time_total) / _UPDATE_COUNT
    return (
        f"{total:,.0f} µs per update; {counts[True]:.0f} matmul kernels take {durations[True]:,.0f} µs, "
        f"and {counts[False]:.0f} others {durations[False]:,.0f} µs"
    )


def main(
    cases: tuple[str, ...] = ("small", "paper", "fast"),
    device: Literal["cpu", "cuda"] = "cpu",
    mixed_precision: bool = False,
) -> None:
    torch._inductor.config.cpp.enable_kernel_profile = True  # Otherwise compiled CPU kernels emit no events.
    for name in cases:
        stepper = create_stepper(name, device, mixed_precision=mixed_precision)
        print(f"{name}:", describe_update(stepper), flush=True)
        if device == "cuda":
            stepper.concurrent_streams = True
            print(f"{name}, concurrent streams:", describe_update(stepper), flush=True)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
