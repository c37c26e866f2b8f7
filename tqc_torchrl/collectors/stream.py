"""Steps as fixed-size records on a socket: from a real-time env's process to the learner's."""

import math
import select
import socket
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from tensordict import NestedKey, TensorDictBase
from torch import Tensor

from tqc_torchrl.collectors.direct import ArrayCollector
from tqc_torchrl.collectors.runner import RolloutArrays
from tqc_torchrl.collectors.weight_sync import WeightBuffer
from tqc_torchrl.rollouts import DONE, INFO_VALUES, IS_INIT, MASK, REWARD, TERMINATED, TRUNCATED
from tqc_torchrl.specs import Field

_RECEIVE_BYTES = 1 << 20


class StepCodec:
    """Packs one step of every env, with its acting latency, policy lag and the count of discarded transitions."""

    def __init__(
        self, fields: Sequence[Field], action_shape: Sequence[int], env_count: int, info_count: int = 0
    ) -> None:
        specs: dict[NestedKey, tuple[Any, Sequence[int]]] = {"action": ("f4", action_shape), REWARD: ("f4", (1,))}
        specs |= dict.fromkeys((IS_INIT, TERMINATED, TRUNCATED, DONE), ("?", (1,))) | {MASK: ("?", ())}
        specs |= {key: (field.dtype, field.shape) for field in fields for key in (field.key, ("next", field.key))}
        specs |= {INFO_VALUES: ("f4", (info_count,))} if info_count else {}
        self.env_count, self._names = env_count, {key: f"f{index}" for index, key in enumerate(specs)}
        columns = [(self._names[key], dtype, (env_count, *shape)) for key, (dtype, shape) in specs.items()]
        self.dtype = np.dtype([("latency", "f8"), ("policy_lag", "i8"), ("discarded_count", "i8"), *columns])

    def encode(self, step: RolloutArrays, latency: float, policy_lag: int, discarded_count: int) -> bytes:
        """`step` is a rollout of length 1."""
        values = (step[key][:, 0] for key in self._names)
        return np.array((latency, policy_lag, discarded_count, *values), self.dtype).tobytes()

    def decode(self, records: np.ndarray) -> RolloutArrays:
        return {key: records[name].swapaxes(0, 1).copy() for key, name in self._names.items()}


class StepSender:
    """Sends records without ever blocking, and retains them until a checkpoint holds them."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._connection, self._unsent = connection, deque[memoryview]()
        self._retained = deque[tuple[int, bytes]]()

    @property
    def unsent_count(self) -> int:
        return len(self._unsent)

    def send(self, record: bytes, frames: int, checkpointed_frames: int) -> None:
        """`frames` is the run's frame count after this record."""
        self._retained.append((frames, record))
        self._unsent.append(memoryview(record))
        for _ in range(2):  # A few at a time keep the latency bounded, and still catch up.
            if self._retained and self._retained[0][0] <= checkpointed_frames:
                self._retained.popleft()
        self._send_pending(max_count=32)

    def finish(self, timeout: float) -> None:
        """Send the rest, unless the receiver is gone or takes nothing for `timeout` seconds, and end the stream."""
        self._connection.settimeout(timeout)
        self._send_pending(max_count=math.inf)
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def get_records_after(self, frames: int) -> Iterable[bytes]:
        return (record for record_frames, record in self._retained if record_frames > frames)

    def _send_pending(self, max_count: float) -> None:
        with suppress(OSError):  # The buffer is full, or the receiver has exited, which its exit code shows.
            while self._unsent and (max_count := max_count - 1) >= 0:
                sent_bytes = self._connection.send(self._unsent[0])
                if remainder := self._unsent.popleft()[sent_bytes:]:
                    self._unsent.appendleft(remainder)


class StreamCollector(ArrayCollector):
    """A `RolloutSource` of received steps. A rollout holds all that have arrived: `frames_per_batch` or more.

    Without a `connection`, it yields only what is in `received`. It calls `on_end` before its last rollout.
    """

    envs, is_device_resident, discarded_count = None, False, 0

    def __init__(
        self, codec: StepCodec, connection: socket.socket | None, frames_per_batch: int, frames_before: int
    ) -> None:
        super().__init__(None, codec.env_count, frames_per_batch, total_frames=-1)  # type: ignore[arg-type]
        self.collector, self.received, self.has_ended = self, bytearray(), connection is None
        self.on_end: Callable[[], None] = lambda: None
        self.weight_buffer: WeightBuffer | None = None
        self._codec, self._connection, self._frames = codec, connection, frames_before
        self._min_bytes = math.ceil(frames_per_batch / codec.env_count) * codec.dtype.itemsize
        self._latencies, self._policy_lags = list[float](), list[int]()

    def __iter__(self) -> Iterator[TensorDictBase]:
        if self.weight_buffer is not None:
            self.weight_buffer.header["is_ready"] = 1
        while not self.has_ended or len(self.received) >= self._codec.dtype.itemsize:
            while not self.has_rollout(timeout=None):
                pass
            if self.has_ended:
                self.on_end()
            if len(self.received) >= self._codec.dtype.itemsize:
                yield self._create_rollout(*self._collect(0))
        self.on_end()

    def has_rollout(self, timeout: float | None = 0) -> bool:
        """Receive what has arrived, and return whether the next rollout, or the end of the stream, is here."""
        while (connection := self._connection) and not self.has_ended:
            is_waiting = len(self.received) < self._min_bytes
            if not select.select([connection], [], [], timeout if is_waiting else 0)[0]:
                break
            self.received += (chunk := connection.recv(_RECEIVE_BYTES))
            self.has_ended = not chunk
        return self.has_ended or len(self.received) >= self._min_bytes

    def pop_timing_metrics(self) -> dict[str, float]:
        """Summarize the steps received since the last call."""
        milliseconds, lags = 1e3 * np.array(self._latencies), self._policy_lags
        self._latencies, self._policy_lags = [], []
        if not lags:
            return {}
        latencies = {"latency_p99_ms": np.quantile(milliseconds, 0.99), "latency_max_ms": milliseconds.max()}
        return {name: float(value) for name, value in (latencies | {"policy_lag": np.mean(lags)}).items()}

    def set_weights(self, weights: Mapping[str, Tensor], warming_up: bool) -> None:
        """The env's process ends the warm-up by its own frame count."""
        if self.weight_buffer is not None:
            self.weight_buffer.write(weights, self._frames)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"noise": None}

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        return seed

    def shutdown(self, timeout: float | None = None, close_env: bool = True, raise_on_error: bool = True) -> None:
        """The env belongs to the other process."""

    close = shutdown

    def _collect(self, frame_count: int) -> tuple[RolloutArrays, np.ndarray]:
        size = len(self.received) - len(self.received) % self._codec.dtype.itemsize
        records = np.frombuffer(self.received[:size], self._codec.dtype)
        del self.received[:size]
        self._latencies += records["latency"].tolist()
        self._policy_lags += records["policy_lag"].tolist()
        self.discarded_count = int(records["discarded_count"][-1])
        return self._codec.decode(records), np.arange(self.env_count)
