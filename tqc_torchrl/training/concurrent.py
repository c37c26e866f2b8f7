"""The learner process of a real-time run: the ordinary loop, fed by a stream of steps."""

import os
import pickle
import socket
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import cloudpickle
import torch
from tensordict import TensorDictBase

from tqc_torchrl.collectors.stream import StepCodec, StreamCollector
from tqc_torchrl.collectors.weight_sync import WeightBuffer
from tqc_torchrl.error_messages import describe_expected_error
from tqc_torchrl.errors import InputError, TQCError, TrainingError
from tqc_torchrl.persistence.run_directory import RunDirectory
from tqc_torchrl.runtime import get_cpu_count
from tqc_torchrl.training.assembly import RunPlan, assemble_trainer
from tqc_torchrl.training.trainer import TQCTrainer

_NICENESS = 10  # The env's process must get a CPU first.


class ConcurrentTrainer(TQCTrainer):
    """Treats the update schedule as an upper limit: a round of updates ends when the next rollout has arrived."""

    extra_columns = ("latency_p99_ms", "latency_max_ms", "policy_lag", "update_ratio")
    rollout_source: Any
    _round_start, _is_storing_only = 0, False

    def store_records(self, records: Iterable[bytes]) -> None:
        """Store encoded steps and write a checkpoint. The updates that they are due are left to a resumed run."""
        self.rollout_source.received += b"".join(records)
        self._is_storing_only, self.callbacks, self.progress.quiet = True, [], True
        self.config = replace(self.config, quiet=True, tensorboard=False, wandb=None, mlflow=None)
        self.train()

    def save_last_policy(self, **metadata: float) -> None:
        if not (self._is_storing_only and self.run.last_policy.exists()):  # That file may be newer than the checkpoint.
            super().save_last_policy(**metadata)

    def finish_iteration(self, rollout: TensorDictBase | None) -> None:
        if not self._is_storing_only:
            super().finish_iteration(rollout)

    def run_updates(self, rollout: TensorDictBase | None, total: int | None = None) -> bool:
        self._round_start = self.learner.updates
        return super().run_updates(rollout, total)

    def count_pending_updates(self) -> int:
        # Before its first rollout, a resumed run's env is waiting for the learner.
        is_behind = self.rollout_source.has_rollout() or not self.rollout_source.weight_buffer.header["is_ready"]
        if self.learner.updates > self._round_start and is_behind:
            return 0
        return super().count_pending_updates()

    def pop_extra_metrics(self) -> dict[str, float]:
        previous = (self.metrics.rows or [{"frames": 0, "updates": 0}])[-1]
        update_ratio = (self.learner.updates - previous["updates"]) / max(1, self.collected_frames - previous["frames"])
        return self.rollout_source.pop_timing_metrics() | {"update_ratio": update_ratio}


class _CheckpointReporter:
    def __init__(self, weight_buffer: WeightBuffer) -> None:
        self._header = weight_buffer.header

    def on_checkpoint(self, trainer: TQCTrainer, path: Path) -> None:
        self._header["checkpointed_frames"] = trainer.collected_frames


def create_learner(job: bytes, connection: socket.socket | None, weights_descriptor: int) -> ConcurrentTrainer:
    """Build the trainer from the latest checkpoint, if there is one. `job` is the result of `serialize_job`."""
    fields, path, codec = pickle.loads(job)
    run = RunDirectory(path)
    # A new run is on disk already if this call recovers it, with `connection` None.
    is_new = fields["is_new"] and (connection is not None or not run.config_file.exists())
    checkpoint = None if is_new else run.load_checkpoint()
    plan = RunPlan(**fields | {"run": run, "is_new": is_new, "checkpoint": checkpoint})
    source = StreamCollector(
        codec, connection, fields["config"].frames_per_batch, checkpoint["frames"] if checkpoint else 0
    )
    trainer: Any = assemble_trainer(plan, source, ConcurrentTrainer)
    source.weight_buffer = WeightBuffer(weights_descriptor, trainer.learner.get_actor_weights())
    source.on_end = trainer.request_stop
    trainer.callbacks = [_CheckpointReporter(source.weight_buffer), *trainer.callbacks]
    return trainer


def serialize_job(plan: RunPlan, codec: StepCodec) -> bytes:
    """Pickle what the learner needs. It gets the env's description, but never the env or a way to construct it."""
    custom = {name: component for name, component in plan.custom.items() if name != "env"}
    fields = vars(plan) | {
        "run": None,
        "checkpoint": None,
        "custom": custom,
        "factory": plan.factory.copy_description(),
    }
    try:
        return cloudpickle.dumps((fields, plan.run.root, codec))
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise InputError(f"realtime copies the custom components to the learner process, but: {error}") from error


def run_learner_process(job: BinaryIO, connection_descriptor: int, weights_descriptor: int) -> None:
    """Train as the file `job` says, and then replace its content with the outcome."""
    os.nice(_NICENESS)
    torch.set_num_threads(max(1, min(torch.get_num_threads(), get_cpu_count() - 1)))
    try:
        connection = socket.socket(fileno=connection_descriptor)
        trainer = create_learner(job.read(), connection, weights_descriptor)
        outcome: Any = trainer.train(), trainer.is_finished
    except TQCError as error:
        outcome = error
    except Exception as error:
        if (message := describe_expected_error(error)) is None:
            raise
        outcome = TrainingError(f"The learner process failed: {message}")
    job.seek(0)
    job.write(pickle.dumps(outcome))
    job.flush()
