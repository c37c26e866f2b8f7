"""The `Learner` of an agent whose updates run in a `PopulationServer`, in another process."""

import mmap
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from tqc_torchrl.errors import TrainingError
from tqc_torchrl.learner.byte_layout import ByteLayout
from tqc_torchrl.learner.diagnostics import DIAGNOSTIC_NAMES
from tqc_torchrl.learner.population import collect_update_state
from tqc_torchrl.learner.stepper import TQCStepper
from tqc_torchrl.learner.update import METRIC_NAMES
from tqc_torchrl.rollouts import NOISE_KEYS

# An agent samples its next request while the device runs the previous one.
SLOT_COUNT = 2


class SharedLayout(NamedTuple):
    """What an agent and the server exchange. A slot of shared memory holds a request, and later its result.

    A request is `inputs`, the tensors that the update only reads, and up to `max_updates` times `batch`. A result
    is `outputs`, what the agent needs of the updated tensors, and the TD errors. `state` is all updated tensors.
    """

    inputs: ByteLayout
    batch: ByteLayout
    outputs: ByteLayout
    state: ByteLayout
    max_updates: int
    slot_size: int

    def view_batches(self, slots: Tensor, update_count: int) -> Tensor:
        stop = self.inputs.size + update_count * self.batch.size
        return slots[..., self.inputs.size : stop].unflatten(-1, (update_count, -1))

    def map_slots(self, descriptor: int) -> Tensor:
        """Return the shared memory as ``[agent, slot, slot_size]`` bytes."""
        return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8).view(-1, SLOT_COUNT, self.slot_size)


@dataclass
class _Request:
    slot: Tensor
    replay_index: Tensor
    on_result: list[Callable[[], None]] = field(default_factory=list)


class PopulationClient:
    """Samples batches and noise with `stepper`, an ordinary one on the CPU, and copies the results back into it.

    After the first update, the stepper's critics and optimizer state are current only after `state_dict`.
    """

    is_asynchronous = True

    def __init__(self, connection: Connection, agent_index: int, device: torch.device, stepper: TQCStepper) -> None:
        self._connection, self._agent_index, self._stepper = connection, agent_index, stepper
        self.loss, self.device = stepper.loss, device
        self.get_actor_weights = stepper.get_actor_weights
        self.set_learning_rate_scale = stepper.set_learning_rate_scale
        self.get_learning_rate = stepper.get_learning_rate
        self.diagnostics: Tensor | None = None
        self._tensors = collect_update_state(stepper)[1]
        self._layout: SharedLayout | None = None
        self._requests: deque[_Request] = deque()
        self._request_count, self._is_server_stale, self._is_stepper_stale = 0, True, False
        self._actor_metrics = torch.zeros(len(METRIC_NAMES) - 1)

    @property
    def updates(self) -> int:
        return self._stepper.updates

    def update_normalizers(self, rollout: TensorDictBase) -> None:
        if self._stepper.replay.is_prioritized:  # Priorities must be current before the rollout is stored.
            self._receive_results()
        self._stepper.update_normalizers(rollout)

    def update_from_replay(self, updates: int) -> TensorDictBase:
        """Submit `updates` updates. The returned metrics are filled in later: read them with `copy_to_host`."""
        is_first_call, layout = self._layout is None, self._layout or self._connect()
        flags = [self._stepper.trains_actor(self.updates + offset) for offset in range(updates)]
        means, sums = torch.full((len(METRIC_NAMES),), torch.nan), torch.zeros_like(self._tensors["metric_sums"])
        self.diagnostics = diagnostics = torch.full((len(DIAGNOSTIC_NAMES),), torch.nan)

        def add_metrics() -> None:
            sums.add_(self._tensors["metric_sums"])

        def average_metrics() -> None:
            if any(flags):
                self._actor_metrics = sums[1 : len(means)] / sum(flags)
                diagnostics.copy_(sums[len(means) :] / sum(flags))
            means[0], means[1:] = sums[0] / updates, self._actor_metrics

        for start in range(0, updates, layout.max_updates):
            self._submit(layout, tuple(flags[start : start + layout.max_updates])).on_result.append(add_metrics)
        self._requests[-1].on_result.append(average_metrics)
        if is_first_call:  # As with a stepper, the first call includes the compilation.
            self._receive_results()
        return TensorDict(dict(zip(METRIC_NAMES, means.unbind(0), strict=True)))

    def update_with_hooks(self, trainer: Any) -> TensorDictBase:
        raise TrainingError("A batched update cannot run hooks between its updates.")

    def apply_trainer_settings(self, trainer: Any) -> None:
        if trainer.clip_norm is not None:
            raise TrainingError("A batched update takes max_grad_norm from the config, not Trainer.clip_norm.")

    def copy_to_host(self, tensors: Sequence[Tensor]) -> Callable[[], list[Tensor]]:
        copies, request_count = [tensor.detach().clone() for tensor in tensors], self._request_count

        def copy_updated_tensors() -> None:
            for copy, tensor in zip(copies, tensors, strict=True):
                if id(tensor) not in self._local_tensor_ids:  # The normalizers may have seen another rollout by now.
                    copy.copy_(tensor.detach())

        def wait() -> list[Tensor]:
            self._receive_results(max_pending=self._request_count - request_count)
            return copies

        if self._requests:
            self._requests[-1].on_result.append(copy_updated_tensors)
        return wait

    def state_dict(self) -> dict[str, Any]:
        self._download_state()
        return self._stepper.state_dict() | {"actor_metrics": self._actor_metrics}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Call this after loading the loss. The results of pending updates are discarded."""
        with suppress(EOFError, OSError):  # Restoring a backup needs no server.
            while self._requests:
                self._requests.popleft()
                self._connection.recv()
        self._requests.clear()
        self._stepper.load_state_dict(state_dict)
        self._actor_metrics, self._is_server_stale, self._is_stepper_stale = state_dict["actor_metrics"], True, False

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> SharedLayout:
        example = self._sample_batches(1, torch.Generator())[0]
        with _report_lost_server():
            self._connection.send(("connect", batch_layout := ByteLayout.from_tensors(example, batch_ndim=1)))
            layout = self._connection.recv()
            descriptor = recv_handle(self._connection)
        self._slots = layout.map_slots(descriptor)[self._agent_index]
        os.close(descriptor)
        if layout.batch != batch_layout:
            raise TrainingError("This run's replay has other columns than its group's. Resume with --no-batch-agents.")
        self._local_tensor_ids = {id(t) for name, t in self._tensors.items() if name not in layout.outputs.entries}
        self._layout = layout
        return layout

    def _sample_batches(self, count: int, generator: torch.Generator) -> tuple[dict[Any, Tensor], Tensor]:
        """Return ``[count, batch, ...]`` columns with policy noise, and the replay indices."""
        loss, shape = self.loss, (count, self._stepper.batch_size)
        rows = self._stepper.replay.sample_batch(count * shape[1], generator)
        batches = rows.select(*loss.in_keys, *loss.optional_keys, strict=False)
        for key in NOISE_KEYS:
            batches.set(key, torch.randn(len(rows), loss.noise_size or 0, generator=generator))
        columns = batches.items(include_nested=True, leaves_only=True, sort=True)
        return {key: column.unflatten(0, shape) for key, column in columns}, rows["index"]

    def _submit(self, layout: SharedLayout, actor_flags: tuple[bool, ...]) -> _Request:
        self._receive_results(max_pending=0 if self._stepper.replay.is_prioritized else SLOT_COUNT - 1)
        columns, replay_index = self._sample_batches(len(actor_flags), self._stepper.generator)
        slot = self._slots[slot_index := self._request_count % SLOT_COUNT]
        self._stepper.create_plan()  # Writes the current learning rates into their tensor.
        layout.inputs.pack(self._tensors, slot)
        layout.batch.pack(columns, layout.view_batches(slot, len(actor_flags)))
        with _report_lost_server():
            if self._is_server_stale:
                self._connection.send(("upload",))
                packed = layout.state.pack(self._tensors, torch.empty(layout.state.size, dtype=torch.uint8))
                self._connection.send_bytes(packed.numpy().data)
            self._connection.send(("update", slot_index, actor_flags))
        self._requests.append(_Request(slot, replay_index))
        self._request_count, self._is_server_stale, self._is_stepper_stale = self._request_count + 1, False, True
        self._stepper.updates += len(actor_flags)
        return self._requests[-1]

    def _receive_results(self, max_pending: int = 0) -> None:
        while len(self._requests) > max_pending:
            with _report_lost_server():
                self._connection.recv()
            assert self._layout is not None
            request, outputs = self._requests.popleft(), self._layout.outputs
            outputs.unpack(request.slot, self._tensors)
            if self._stepper.replay.is_prioritized:
                td_error = request.slot[outputs.size :].view(torch.float32)[: len(request.replay_index)]
                self._stepper.replay.update_priorities(request.replay_index, td_error.clone())
            for callback in request.on_result:
                callback()

    def _download_state(self) -> None:
        self._receive_results()
        if self._is_stepper_stale and self._layout is not None:
            packed = torch.empty(self._layout.state.size, dtype=torch.uint8)
            with _report_lost_server():
                self._connection.send(("download",))
                self._connection.recv_bytes_into(packed.numpy())
            self._layout.state.unpack(packed, self._tensors)
            self._is_stepper_stale = False


@contextmanager
def _report_lost_server() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise TrainingError("The process that runs the group's batched update has ended.") from error
