"""A `WorkerHandle` for an actor on a Ray cluster that the user has started."""

import math
import os
from concurrent.futures import Future
from typing import Any

import ray

from tqc_torchrl.collectors.workers import RolloutWorker
from tqc_torchrl.errors import InputError


class RayWorker:
    """One of `worker_count` actors. It reserves a share of a GPU if `device` is one."""

    def __init__(self, device: str, worker_count: int) -> None:
        gpu_share = _compute_gpu_share(worker_count) if device == "cuda" else 0
        # Reserving CPUs would block forever on a cluster with fewer CPUs than workers.
        actor_class = ray.remote(num_cpus=0, num_gpus=gpu_share, scheduling_strategy="SPREAD")(RolloutWorker)
        self._actor: Any = actor_class.remote()
        self._stop_calls: list[Any] = []

    def submit(self, *arguments: Any) -> Future:
        return self._actor.execute.remote(*arguments).future()

    def is_alive(self) -> bool:
        return True  # Ray fails the pending future of an actor that dies.

    def request_stop(self) -> None:
        if ray.is_initialized():  # Any Ray call after ray.shutdown() would start a new cluster.
            self._stop_calls = [self._actor.close.remote()]

    def terminate(self, timeout: float) -> None:
        if ray.is_initialized():
            ray.wait(self._stop_calls, timeout=timeout)
            ray.kill(self._actor)


def connect_to_ray(address: str) -> None:
    """Join the cluster at `address`, unless this process has joined one already. Never starts a cluster."""
    if ray.is_initialized():
        return
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    if address in ("", "local"):  # ray.init would start a new cluster.
        raise InputError("ray_address must name a running Ray, or be 'auto'. Start one with `ray start --head`.")
    try:
        ray.init(address=address)
    except ConnectionError as error:
        raise InputError(f"Found no running Ray at {address!r}. Start one with `ray start --head`.") from error


def _compute_gpu_share(worker_count: int) -> float:
    if not (gpu_count := ray.cluster_resources().get("GPU", 0)):
        raise InputError("collector_devices names a GPU, but the Ray cluster has none.")
    return math.floor(1e4 / math.ceil(worker_count / gpu_count)) / 1e4  # Ray's resolution is 1e-4.
