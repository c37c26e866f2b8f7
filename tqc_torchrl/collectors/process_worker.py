"""A `WorkerHandle` for a local process. This module imports no torch, so a worker sets its signal handlers early."""

import atexit
import multiprocessing
import pickle
import signal
import threading
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import cloudpickle

from tqc_torchrl.errors import InputError
from tqc_torchrl.processes import override_environment


class ProcessWorker:
    def __init__(self, device: str) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, child_connection = context.Pipe()
        # Not a daemon, because an env may start processes of its own.
        self._process = context.Process(target=_serve_requests, args=(child_connection,), name=f"collector-{device}")
        # Without this variable, the new interpreter searches the working directory for standard modules.
        with child_connection, override_environment({"PYTHONSAFEPATH": "1"}):
            self._process.start()
        self._last_future: Future = Future()
        self._last_future.set_result(None)
        atexit.register(self._process.kill)  # Otherwise multiprocessing would wait for it at exit.

    def submit(self, *arguments: Any) -> Future:
        try:
            request = cloudpickle.dumps(arguments)
        except (TypeError, pickle.PicklingError) as error:
            raise InputError(f"The env factory and the actor must be picklable to reach a worker: {error}") from error
        self._last_future = Future()
        # Sending and receiving both block for as long as the worker is stopped.
        threading.Thread(target=self._exchange_messages, args=(request, self._last_future), daemon=True).start()
        return self._last_future

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def request_stop(self) -> None:
        self._last_future.add_done_callback(lambda _: self._connection.close())

    def terminate(self, timeout: float) -> None:
        self._process.join(timeout)
        self._process.kill()
        self._process.join()
        atexit.unregister(self._process.kill)

    def _exchange_messages(self, request: bytes, future: Future) -> None:
        try:
            self._connection.send_bytes(request)
            future.set_result(self._connection.recv())
        except (EOFError, OSError) as error:
            future.set_exception(error)


def _serve_requests(connection: Connection) -> None:
    """Run until the learner closes the connection or dies."""
    # A terminal or a scheduler signals the whole job, and the learner needs its rollout in order to checkpoint.
    for name in ("SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: None)  # Unlike SIG_IGN, not inherited by a simulator's subprocess.
    from tqc_torchrl.collectors.workers import RolloutWorker

    worker = RolloutWorker()
    with suppress(EOFError, ConnectionError):
        while True:
            connection.send(worker.execute(*connection.recv()))
    worker.close()
