"""Real-time training: the env runs in the calling process, and never waits for the learner's."""

import copy
import gc
import json
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from tqc_torchrl.collectors.direct import DirectCollector
from tqc_torchrl.collectors.stream import StepCodec, StepSender
from tqc_torchrl.collectors.weight_sync import WeightBuffer
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.errors import InputError, TQCError, TrainingError
from tqc_torchrl.modules.parameters import get_named_tensors
from tqc_torchrl.rollouts import MASK
from tqc_torchrl.runtime import derive_seed, isolate_process_state
from tqc_torchrl.training.assembly import RunPlan
from tqc_torchrl.training.collector_builder import build_rollout_source
from tqc_torchrl.training.concurrent import create_learner, serialize_job
from tqc_torchrl.training.network_builder import build_loss
from tqc_torchrl.training.signals import handle_stop_signals

# `multiprocessing` would import the user's script again, which may open the robot a second time.
_LEARNER_PROGRAM = """import json, sys
sys.path[:], job, *descriptors = json.loads(sys.argv[1])
from tqc_torchrl.training.concurrent import run_learner_process
run_learner_process(open(job, "r+b"), *descriptors)"""
_POLL_SECONDS = 0.01


class RealtimeTrainer:
    """What `make_trainer` returns for ``realtime=True``.

    The plan's custom components, callbacks included, are copied to the learner process and run there.
    """

    def __init__(self, plan: RunPlan) -> None:
        self.config, self.run, self._factory = plan.config, plan.run, plan.factory
        self._sections, self.is_finished = resolve_config(plan.config), False
        self.collected_frames = plan.checkpoint["frames"] if plan.checkpoint else 0
        self._stop_requested = self._has_run = self._is_closed = False
        with ExitStack() as on_failure:
            on_failure.callback(plan.factory.close)
            if plan.wrap_learner or plan.ranks.size > 1 or plan.factory.is_simulator or "collector" in plan.custom:
                raise InputError(
                    "realtime cannot be combined with a sweep, torchrun, a batched simulator or collector=."
                )
            networks = {name: plan.custom.get(name) for name in ("actor", "critic", "backbone", "loss")}
            actor = copy.deepcopy(build_loss(self._sections.network, plan.factory, **networks).actor_network)
            collection = self._sections.collection
            self._source: Any = build_rollout_source(
                collection, plan.factory, actor.cpu().eval(), plan.config.seed, self.collected_frames, None
            )
            on_failure.callback(self._source.close)
            if not isinstance(self._source.collector, DirectCollector):
                raise InputError(f"realtime requires an env on the CPU, but {plan.factory.name} is on an accelerator.")
            factory = plan.factory
            self._codec = StepCodec(factory.fields, factory.box.shape, self._source.env_count, len(factory.info_keys))
            self._job = serialize_job(plan, self._codec)
            on_failure.pop_all()

    def request_stop(self, reason: str | None = None) -> None:
        """Close the env after its current step. `train` returns once the learner has saved every step."""
        self._stop_requested = True

    def train(self) -> dict[str, float]:
        """Act until `frames`, a stop request or a signal, close the env, and return the learner's final metrics."""
        if self._has_run:
            raise InputError(f"This trainer has run. Use resume_trainer({str(self.run.path)!r}, frames=...).")
        self._has_run = True
        with ExitStack() as stack:
            stack.callback(self.close)
            stack.enter_context(handle_stop_signals(self.request_stop))
            job, weights = (stack.enter_context(tempfile.TemporaryFile(buffering=0)) for _ in range(2))
            connection, learner_connection = map(stack.enter_context, socket.socketpair())
            weight_buffer = WeightBuffer(weights.fileno(), get_named_tensors(self._source.collector.policy.actor))
            job.write(self._job)
            job.seek(0)
            process = _start_learner([job.fileno(), learner_connection.fileno(), weights.fileno()])
            learner_connection.close()
            sender, frames_before = StepSender(connection), self.collected_frames
            try:
                while not (weight_buffer.header["is_ready"] or self._stop_requested) and process.poll() is None:
                    time.sleep(_POLL_SECONDS)
                self._act(sender, weight_buffer, lambda: self._stop_requested or process.poll() is not None)
            finally:
                try:
                    self.close()
                finally:
                    self._wait_for_learner(process, sender)
                    if self.collected_frames > max(frames_before, weight_buffer.header["checkpointed_frames"]):
                        self._save_remaining_steps(sender, weights.fileno())
            job.seek(0)
            if process.returncode:
                raise TrainingError(
                    f"The learner process ended with exit code {process.returncode}. The env is closed, and "
                    f"{self.collected_frames:,} frames are saved in {self.run.path}."
                )
            if isinstance(outcome := pickle.load(job), TQCError):
                raise outcome
            metrics, self.is_finished = outcome
            return metrics

    def close(self) -> None:
        """Close the env, even one that the caller constructed: nothing may keep driving a robot."""
        if not self._is_closed:
            self._is_closed = True
            self._source.close()
            if self._factory.is_instance:
                self._factory.get_probe_env().close()

    def _act(self, sender: StepSender, weight_buffer: WeightBuffer, should_stop: Callable[[], bool]) -> None:
        source, collection = self._source, self._sections.collection
        seed = derive_seed(self.config.seed, "training", self.collected_frames)
        with isolate_process_state(seed, threads=1), _freeze_garbage_collector():
            timer, weight_frames = _LatencyTimer(source.envs), self.collected_frames
            while self.collected_frames < collection.frames and not should_stop():
                is_warming_up = self.collected_frames < collection.warm_up_frames
                if published := weight_buffer.read_if_newer():
                    source.set_weights(published[0], is_warming_up)
                    weight_frames = published[1]
                source.collector.policy.warming_up.fill_(is_warming_up)
                # The runner's arrays avoid a TensorDict, which takes a third of the time between steps.
                step, policy_lag = source.collector.runner.collect_rollout(1), self.collected_frames - weight_frames
                self.collected_frames += int(step[MASK].sum())
                record = self._codec.encode(step, timer.latency, policy_lag, source.discarded_count)
                sender.send(record, self.collected_frames, weight_buffer.header["checkpointed_frames"])
                if sender.unsent_count * source.env_count > max(self._sections.replay.buffer_size, 100_000):
                    raise TrainingError("The learner process is more than buffer_size frames behind the env.")

    def _wait_for_learner(self, process: subprocess.Popen, sender: StepSender) -> None:
        timeout = self._sections.collection.worker_timeout
        try:
            sender.finish(timeout)
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout)
        finally:
            process.kill()
            process.wait()

    def _save_remaining_steps(self, sender: StepSender, weights_descriptor: int) -> None:
        """Add the steps that no checkpoint holds to the last one, in this process and without updates."""
        trainer = create_learner(self._job, None, weights_descriptor)
        trainer.store_records(sender.get_records_after(trainer.collected_frames))


class _LatencyTimer:
    """Measures the time from the end of one step of `envs` to the start of the next."""

    def __init__(self, envs: Any) -> None:
        self.latency, self._step, self._last_end = 0.0, envs.step, 0.0
        envs.step = self._run_timed_step

    def _run_timed_step(self, actions: Any) -> Any:
        start = time.perf_counter()
        result = self._step(actions)
        self.latency, self._last_end = start - (self._last_end or start), time.perf_counter()
        return result


def _start_learner(descriptors: list[int]) -> subprocess.Popen:
    # In a process group of its own, it misses the terminal's Ctrl-C, and stops when the stream of steps ends.
    command = [sys.executable, "-P", "-c", _LEARNER_PROGRAM, json.dumps([sys.path, *descriptors], default=str)]
    return subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL, process_group=0)


@contextmanager
def _freeze_garbage_collector() -> Iterator[None]:
    """A full collection over all that torch has allocated would pause the env for about 100 ms."""
    was_frozen = gc.get_freeze_count() > 0
    gc.freeze()
    try:
        yield
    finally:
        if not was_frozen:
            gc.unfreeze()
