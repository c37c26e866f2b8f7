"""Collects the update requests of agents in other processes, and runs them as one `Population`."""

import os
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tqc_torchrl.learner.byte_layout import ByteLayout
from tqc_torchrl.learner.population import Population, collect_update_state
from tqc_torchrl.learner.population_client import SLOT_COUNT, PopulationClient, SharedLayout
from tqc_torchrl.learner.stepper import TQCStepper

MAX_REQUEST_BYTES = 4 << 20
_MAX_UPDATES_PER_REQUEST = 64
_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS, _DEVICE_POLL_SECONDS = 0.02, 1.0, 0.001


class _Request(NamedTuple):
    arrival_time: float
    slot_index: int
    actor_flags: tuple[bool, ...]


class _Round(NamedTuple):
    start_time: float
    slot_indices: dict[int, int]  # By agent index.
    results: Tensor
    completion: torch.cuda.Event | None


class PopulationServer:
    """Serves `size` clients whose steppers have the shapes of `template`, on the template's device.

    The owner waits on `connections` for up to `get_timeout()` seconds, and then calls `serve`. An agent's results
    depend only on its own requests, never on which other agents share a round. With `sends_critics`, each result
    includes the critics.
    """

    def __init__(
        self, template: TQCStepper, size: int, *, sends_critics: bool, compile: bool, cuda_graph: bool
    ) -> None:
        self._template, self._size, self._sends_critics = template, size, sends_critics
        self._create_population = partial(Population, template, size, compile=compile, cuda_graph=cuda_graph)
        self._population: Population | None = None
        self._clients: dict[int, Connection] = {}
        self._requests: dict[int, deque[_Request]] = {}
        self._rounds: deque[_Round] = deque()
        # A round waits for the agents of the previous one, but only for about as long as a round takes.
        self._awaited_agents, self._wait_seconds, self._last_event_time = set(range(size)), _MAX_WAIT_SECONDS, 0.0

    @property
    def connections(self) -> Collection[Connection]:
        return self._clients.values()

    @contextmanager
    def connect_client(self, agent_index: int) -> Iterator[Callable[[TQCStepper], PopulationClient]]:
        """Yield the `wrap_learner` of an agent, whose process must be started inside the block."""
        self._clients[agent_index], client_end = Pipe()
        with client_end:
            yield partial(PopulationClient, client_end, agent_index, self._template.device)

    def get_timeout(self) -> float | None:
        if self._rounds:
            return _DEVICE_POLL_SECONDS
        return max(0.0, self._last_event_time + self._wait_seconds - time.monotonic()) if self._requests else None

    def serve(self, ready: Collection[Any]) -> None:
        """Read the `ready` connections, deliver finished rounds and start the next. Never waits for an agent."""
        for agent_index in [index for index, connection in self._clients.items() if connection in ready]:
            try:
                message = self._clients[agent_index].recv()
                if message[0] == "connect" and self._population is None:
                    self._allocate(message[1])
                self._handle_message(agent_index, *message)
            except (EOFError, ConnectionError):
                self._clients.pop(agent_index).close()
                self._requests.pop(agent_index, None)
        self._deliver_results()
        while self._requests and len(self._rounds) < SLOT_COUNT:
            if self._awaited_agents & self._clients.keys() - self._requests.keys() and self.get_timeout():
                break
            self._start_round()
            self._deliver_results()

    def close(self) -> None:
        while self._clients:
            self._clients.popitem()[1].close()
        if self._population is not None:
            self._population.close()
            self._population = None
            os.close(self._memory_descriptor)

    def _allocate(self, batch_layout: ByteLayout) -> None:
        template, population = self._template, self._create_population(batch_layout)
        loss, tensors = template.loss, collect_update_state(template)[1]
        published = [*loss.parameters(), *loss.buffers()] if self._sends_critics else [loss.log_alpha]
        published_ids = set(map(id, [*published, *template.get_actor_weights().values(), tensors["metric_sums"]]))
        output_names = [name for name in population.written_names if id(tensors[name]) in published_ids]
        inputs, outputs, state = (
            ByteLayout.from_tensors({name: tensors[name] for name in names})
            for names in (population.read_only_names, output_names, population.written_names)
        )
        max_updates = max(1, min(_MAX_UPDATES_PER_REQUEST, MAX_REQUEST_BYTES // batch_layout.size))
        slot_size = max(inputs.size, outputs.size) + max_updates * batch_layout.size  # TD errors are smaller.
        self._layout = SharedLayout(inputs, batch_layout, outputs, state, max_updates, slot_size)
        # Anonymous memory is freed even after a kill, and is not limited by the size of /dev/shm.
        self._population, self._memory_descriptor = population, os.memfd_create("tqc-population")
        os.ftruncate(self._memory_descriptor, self._size * SLOT_COUNT * slot_size)
        self._slots = self._layout.map_slots(self._memory_descriptor)

    def _handle_message(self, agent_index: int, command: str, *arguments: Any) -> None:
        assert self._population is not None
        connection, layout, device = self._clients[agent_index], self._layout.state, self._population.device
        self._last_event_time = time.monotonic()
        if command == "update":
            self._requests.setdefault(agent_index, deque()).append(_Request(self._last_event_time, *arguments))
        elif command == "connect":
            connection.send(self._layout)
            send_handle(connection, self._memory_descriptor, 0)
        else:
            agent_state = {name: self._population.state[name][agent_index] for name in layout.entries}
            packed = torch.empty(layout.size, dtype=torch.uint8, device="cpu" if command == "upload" else device)
            if command == "upload":
                connection.recv_bytes_into(packed.numpy())
                layout.unpack(packed.to(device), agent_state)
            else:
                connection.send_bytes(layout.pack(agent_state, packed).cpu().numpy().data)

    def _start_round(self) -> None:
        """Run the oldest request, with every request that schedules the same actor updates."""
        assert self._population is not None
        population, layout, start_time = self._population, self._layout, time.monotonic()
        flags = min(queue[0] for queue in self._requests.values()).actor_flags
        slot_indices = {i: q.popleft().slot_index for i, q in self._requests.items() if q[0].actor_flags == flags}
        self._requests = {agent_index: queue for agent_index, queue in self._requests.items() if queue}
        is_cuda, request_size = population.device.type == "cuda", layout.inputs.size + len(flags) * layout.batch.size
        requests = torch.empty(self._size, request_size, dtype=torch.uint8, pin_memory=is_cuda)
        for agent_index, row in enumerate(requests.numpy()):
            # An absent agent needs valid data too: discrete observations are used as indices.
            source_index = agent_index if agent_index in slot_indices else next(iter(slot_indices))
            row[:] = self._slots.numpy()[source_index, slot_indices[source_index], :request_size]
        requests = requests.to(population.device, non_blocking=True)
        layout.inputs.unpack(requests, population.state)
        frozen_indices = sorted(self._clients.keys() - slot_indices.keys())
        td_errors = population.update(layout.view_batches(requests, len(flags)), flags, frozen_indices)
        outputs = layout.outputs.pack(population.state, requests.new_empty(self._size, layout.outputs.size))
        results = torch.cat([outputs, td_errors.float().flatten(1).view(torch.uint8)], 1).to("cpu", non_blocking=True)
        completion = torch.cuda.current_stream(population.device).record_event() if is_cuda else None
        self._rounds.append(_Round(start_time, slot_indices, results, completion))
        self._awaited_agents = set(slot_indices)

    def _deliver_results(self) -> None:
        while self._rounds and (self._rounds[0].completion is None or self._rounds[0].completion.query()):
            start_time, slot_indices, results, _ = self._rounds.popleft()
            for agent_index in slot_indices.keys() & self._clients.keys():
                self._slots.numpy()[agent_index, slot_indices[agent_index], : results.shape[1]] = results[agent_index]
                with suppress(ConnectionError):  # Reading from the connection removes it.
                    self._clients[agent_index].send(None)
            self._last_event_time = time.monotonic()
            self._wait_seconds = min(max(self._last_event_time - start_time, _MIN_WAIT_SECONDS), _MAX_WAIT_SECONDS)
