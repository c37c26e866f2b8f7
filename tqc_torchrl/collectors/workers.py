"""Collection in worker processes or Ray actors, each of which runs a `RolloutRunner`.

TorchRL's multi-process collectors take up to a minute to notice a dead worker, and never notice a stopped one.
"""

import faulthandler
import math
import pickle
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

import numpy as np
import torch

from tqc_torchrl.collectors.direct import ArrayCollector
from tqc_torchrl.collectors.exploration import ExplorationPolicy, split_noise_scales
from tqc_torchrl.collectors.runner import RolloutArrays, RolloutRunner
from tqc_torchrl.envs.factory import EnvFactory
from tqc_torchrl.error_messages import describe_env_error, describe_expected_error
from tqc_torchrl.errors import InputError, TQCError, TrainingError, WorkerEnvError, summarize_error
from tqc_torchrl.modules.parameters import get_named_tensors
from tqc_torchrl.runtime import seed_everything

_STARTUP_SECONDS = 300  # For the imports of many workers that share few cores.
_WATCHDOG_GRACE_SECONDS = 1  # Lets a hung worker print its stack before it is killed.
_POLL_SECONDS = 0.25
_SHUTDOWN_SECONDS = 5


class RolloutWorker:
    """The object that lives in a worker."""

    def __init__(self) -> None:
        self._runner: Any = None

    def execute(self, timeout: float, method: str, *arguments: Any) -> Any:
        """Return the result of `method`, or its failure as a `TQCError`. Exit if it takes over `timeout` seconds."""
        # This timer runs outside the interpreter, so it fires even while a C call holds the GIL.
        faulthandler.dump_traceback_later(timeout, exit=True, file=2)
        try:
            return getattr(self, method)(*arguments)
        except TQCError as error:
            return error
        except Exception as error:
            return self._convert_error(error)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def initialize(
        self,
        factory: EnvFactory,
        policy: ExplorationPolicy,
        device: str,
        env_count: int,
        host_workers: int,
        seed: int,
        noise_scales: Sequence[float],
    ) -> None:
        torch.set_num_threads(1)
        seed_everything(seed)
        policy.noise.set_seed(seed)
        policy.noise_scales = noise_scales
        envs = factory.create_group(env_count, process_count=host_workers)
        self._runner = RolloutRunner(envs, policy.to(device), seed)

    def collect_rollout(self, step_count: int, weights: bytes | None, seed: int | None) -> tuple[RolloutArrays, int]:
        """Return the rollout, and the number of transitions that this worker has discarded in all."""
        runner = self._runner
        if seed is not None:
            runner.reset_seed = seed
        if weights is not None:
            for tensor, array in zip(get_named_tensors(runner.policy).values(), pickle.loads(weights), strict=True):
                tensor.detach().copy_(torch.from_numpy(array))
        return runner.collect_rollout(step_count), runner.envs.discard_monitor.count

    def close(self) -> None:
        if self._runner is not None:
            self._runner.envs.close()

    def __repr__(self) -> str:
        return "collector"  # Ray prefixes the worker's output with this.

    def _convert_error(self, error: Exception) -> TrainingError:
        """Return a picklable error. Only one that would have a traceback without workers prints it."""
        if message := describe_expected_error(error):
            return TrainingError(f"A collector worker failed: {message}")
        # Until the workers have started, there is no run directory to hold the traceback.
        if self._runner is not None and (message := describe_env_error(error)):
            return WorkerEnvError(message, "".join(traceback.format_exception(error)))
        traceback.print_exception(error)
        return TrainingError(f"A collector worker raised {summarize_error(error)}")


class WorkerHandle(Protocol):
    """The connection to one `RolloutWorker`."""

    def submit(self, *arguments: Any) -> Future:
        """Call `RolloutWorker.execute`. The future fails if the worker has died."""

    def is_alive(self) -> bool: ...

    def request_stop(self) -> None:
        """Ask the worker to close its envs after its current call."""

    def terminate(self, timeout: float) -> None:
        """Wait up to `timeout` seconds for the requested stop, and then kill the worker."""


class WorkerCollector(ArrayCollector):
    """Starts one worker per entry of `devices`, which steps `envs_per_worker` envs with the policy on that device.

    A synchronous rollout holds all the envs. If `asynchronous`, it holds those of one worker, and the workers keep
    collecting between rollouts. A worker that dies, or needs over `timeout` seconds, causes a `TrainingError`.
    `host_workers` is the number of workers that are known to share one machine's memory.
    """

    def __init__(
        self,
        factory: EnvFactory,
        policy: ExplorationPolicy,
        start_worker: Callable[[str], WorkerHandle],
        *,
        devices: Sequence[str],
        envs_per_worker: int,
        frames_per_batch: int,
        total_frames: int,
        asynchronous: bool,
        timeout: float,
        seed: int,
        host_workers: int = 1,
    ) -> None:
        if factory.is_instance:
            raise InputError(f"Workers require an env id or factory; got an instance of {factory.name}.")
        self._rows_per_worker = envs_per_worker * factory.env_count
        super().__init__(policy, len(devices) * self._rows_per_worker, frames_per_batch, total_frames)
        self._asynchronous, self._timeout = asynchronous, timeout
        self._workers: list[WorkerHandle] = []
        self._stop_workers = weakref.finalize(self, _stop_workers, self._workers)
        self._pending_calls: dict[int, tuple[Future, float]] = {}  # With deadlines, in the order of submission.
        self._unsent_weights: dict[int, bytes] = {}
        self._unsent_seeds: dict[int, int] = {}
        self._discarded_counts: dict[int, int] = {}
        try:
            self._workers.extend(map(start_worker, devices))
            noise_scales = split_noise_scales(policy.noise_scales, len(devices))
            for index, device in enumerate(devices):
                arguments = factory, policy, device, envs_per_worker, host_workers, seed + index * self._rows_per_worker
                self._submit(index, _STARTUP_SECONDS, "initialize", *arguments, noise_scales[index])
            while self._pending_calls:
                self._receive_result()
        except BaseException:
            self.shutdown()
            raise

    @property
    def discarded_count(self) -> int:
        return sum(self._discarded_counts.values())

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Each worker's next rollout starts new episodes, in env i with ``seed + i``."""
        self._unsent_seeds = dict(enumerate(range(seed, seed + self.env_count, self._rows_per_worker)))
        return seed + self.env_count

    def update_policy_weights_(self, *args: Any, **kwargs: Any) -> None:
        """Copy the weights of `policy`, which each worker receives with its next request."""
        weights = pickle.dumps([tensor.numpy(force=True) for tensor in get_named_tensors(self.policy).values()])
        self._unsent_weights = dict.fromkeys(range(len(self._workers)), weights)

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        self._stop_workers()

    def _collect(self, frame_count: int) -> tuple[RolloutArrays, np.ndarray]:
        step_count = math.ceil(frame_count / (self._rows_per_worker if self._asynchronous else self.env_count))
        self._request_rollouts(step_count)
        results = dict(sorted(self._receive_result() for _ in range(1 if self._asynchronous else len(self._workers))))
        if self._asynchronous:
            self._request_rollouts(step_count)
        rollouts = [arrays for arrays, _ in results.values()]
        self._discarded_counts |= {index: count for index, (_, count) in results.items()}
        env_indices = np.arange(self.env_count).reshape(-1, self._rows_per_worker)[list(results)].ravel()
        return {key: np.concatenate([arrays[key] for arrays in rollouts]) for key in rollouts[0]}, env_indices

    def _request_rollouts(self, step_count: int) -> None:
        for index in range(len(self._workers)):
            if index not in self._pending_calls:
                weights, seed = self._unsent_weights.pop(index, None), self._unsent_seeds.pop(index, None)
                self._submit(index, _WATCHDOG_GRACE_SECONDS, "collect_rollout", step_count, weights, seed)

    def _submit(self, index: int, extra_seconds: float, *arguments: Any) -> None:
        future = self._workers[index].submit(self._timeout, *arguments)
        self._pending_calls[index] = future, time.monotonic() + self._timeout + extra_seconds

    def _receive_result(self) -> tuple[int, Any]:
        """Wait for any pending call, and return its worker's index and its result."""
        while True:
            for index, (future, deadline) in self._pending_calls.items():
                self._check_worker(index, future, deadline)
            for index, (future, _) in self._pending_calls.items():
                if future.done() and future.exception() is None:
                    del self._pending_calls[index]
                    if isinstance(result := future.result(), TQCError):
                        raise result
                    return index, result
            wait([future for future, _ in self._pending_calls.values()], _POLL_SECONDS, FIRST_COMPLETED)

    def _check_worker(self, index: int, future: Future, deadline: float) -> None:
        remaining_seconds, worker = deadline - time.monotonic(), self._workers[index]
        is_done = future.done()
        if future.exception() if is_done else remaining_seconds < 0 or not worker.is_alive():
            worker.terminate(0)
            cause = f"did not respond within worker_timeout={self._timeout:g} s"
            if remaining_seconds > _WATCHDOG_GRACE_SECONDS:
                cause = "died"
            elif is_done:  # Its watchdog also ends it by exiting.
                cause = f"died, or {cause}"
            raise TrainingError(f"Collector worker {index} {cause}.")


def _stop_workers(workers: Sequence[WorkerHandle]) -> None:
    deadline = time.monotonic() + _SHUTDOWN_SECONDS
    for worker in workers:
        worker.request_stop()
    for worker in workers:
        worker.terminate(max(0.0, deadline - time.monotonic()))
