"""Runs each agent of a group in a process of its own, as many at a time as the machine's resources allow."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from multiprocessing import forkserver, resource_tracker
from multiprocessing.connection import Connection, wait
from typing import Any

import cloudpickle
import gymnasium

from tqc_torchrl.error_messages import describe_expected_error
from tqc_torchrl.learner.population_server import PopulationServer
from tqc_torchrl.processes import configure_process, override_environment, replace_environment
from tqc_torchrl.training.signals import handle_stop_signals
from tqc_torchrl.training.trainer import TQCTrainer

EXIT_STOPPED = 130
_STOP_SIGNALS = {number for number in signal.Signals if number.name[3:] in ("INT", "TERM", "HUP", "USR1", "USR2")}
# Agents act through NumPy, whose threads would spin on the other agents' cores.
_STARTUP_VARIABLES = {"PYTHONSAFEPATH": "1", "OPENBLAS_NUM_THREADS": "1"}


@dataclass
class Agent:
    """`build_trainer` is pickled, and called in the agent's process."""

    name: str
    env: str
    build_trainer: Callable[..., TQCTrainer]


@dataclass
class Job:
    """Agents that start together. `cost` maps resource names to the amounts that they occupy.

    With `create_server`, the agents share one batched update, which runs in the supervising process.
    """

    agents: list[Agent]
    cost: Counter[str]
    uses_cuda: bool = False
    create_server: Callable[[], PopulationServer] | None = None
    server: PopulationServer | None = None
    processes: dict[str, Any] = field(default_factory=dict)


def run_jobs(jobs: Sequence[Job], budget: Counter[str], should_stop: Callable[[], bool]) -> dict[str, int]:
    """Run `jobs` in order, within `budget`, and return the agents' exit codes.

    A signal stops them all, and so does `should_stop`, which is called whenever an agent exits.
    """
    queue, running, exit_codes = list(jobs), list[Job](), dict[str, int]()
    # Closing the write end stops every agent, as does the death of this process. A forwarded signal would
    # instead arrive as a second Ctrl-C, which aborts.
    stop_reader, stop_writer = multiprocessing.Pipe(duplex=False)
    with stop_reader, handle_stop_signals(lambda _: stop_writer.close()), ExitStack() as cleanup:
        cleanup.callback(lambda: [_join_job(job) for job in running])
        cleanup.callback(stop_writer.close)
        while running or (queue and not stop_writer.closed):
            while queue and not stop_writer.closed and _has_capacity(running, queue[0], budget):
                running.append(queue.pop(0))
                _start_job(running[-1], stop_reader)
            _serve_until_exit(running)
            if should_stop():
                stop_writer.close()
            for job in [job for job in running if not any(p.is_alive() for p in job.processes.values())]:
                running.remove(job)
                exit_codes |= _join_job(job)
        # A stop signal to the whole process group terminates the agents that have not started training.
        stop_codes = {-number for number in _STOP_SIGNALS} if stop_writer.closed else ()
    return {name: EXIT_STOPPED if code in stop_codes else code for name, code in exit_codes.items()}


def _has_capacity(running: Sequence[Job], job: Job, budget: Counter[str]) -> bool:
    return not running or sum((other.cost for other in running), job.cost) <= budget


def _serve_until_exit(jobs: Sequence[Job]) -> None:
    """Run the batched updates of `jobs` until one of their processes exits."""
    servers = [job.server for job in jobs if job.server is not None]
    sentinels = [[p.sentinel for p in job.processes.values() if p.is_alive()] for job in jobs]
    watched = {sentinel for job_sentinels in sentinels for sentinel in job_sentinels}
    while sentinels and all(sentinels):
        connections = [connection for server in servers for connection in server.connections]
        timeouts = [timeout for server in servers if (timeout := server.get_timeout()) is not None]
        ready = set(wait([*watched, *connections], min(timeouts, default=None)))
        for server in servers:
            server.serve(ready)
        if ready & watched:
            return


def _start_job(job: Job, stop_reader: Connection) -> None:
    context = _get_context(job.uses_cuda)
    job.server = job.create_server() if job.create_server else None
    for index, agent in enumerate(job.agents):
        # An id that the caller registered at run time is unknown to a new interpreter.
        env_spec = cloudpickle.dumps(gymnasium.registry.get(agent.env))
        with ExitStack() as stack:
            wrap_learner = stack.enter_context(job.server.connect_client(index)) if job.server else None
            arguments = (agent, wrap_learner, stop_reader, env_spec, dict(os.environ))
            process = context.Process(target=_run_agent, args=arguments)
            with override_environment(_STARTUP_VARIABLES | os.environ):
                process.start()
        job.processes[agent.name] = process


def _join_job(job: Job) -> dict[str, int]:
    if job.server is not None:
        job.server.close()
        job.server = None
    exit_codes = {}
    while job.processes:
        name, process = job.processes.popitem()
        process.join()
        exit_codes[name] = process.exitcode
        process.close()
    return exit_codes


def _get_context(uses_cuda: bool) -> Any:
    """Prefer a fork server with torch imported: each agent then starts at once and shares that memory."""
    if uses_cuda or sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    forkserver.set_forkserver_preload(["tqc_torchrl.training.builders", __name__])
    # The NVML check finds GPUs without initializing CUDA, which would make it unusable after a fork.
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    with override_environment(_STARTUP_VARIABLES | os.environ | variables):
        resource_tracker.ensure_running()
        # The server inherits this mask. It reports the exit codes, so it must survive signals to the process group.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return multiprocessing.get_context("forkserver")


def _run_agent(
    agent: Agent, wrap_learner: Any, stop_reader: Connection, env_spec: bytes, environment: dict[str, str]
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Until training installs its handler.
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    gc.freeze()  # A collection would write to every inherited object, and so copy the shared pages.
    replace_environment(environment)
    with configure_process():
        try:
            if agent.env not in gymnasium.registry and (spec := cloudpickle.loads(env_spec)):
                gymnasium.registry[agent.env] = spec
            trainer = agent.build_trainer(wrap_learner=wrap_learner)
            trainer.progress.prefix = f"{agent.name}: "
            threading.Thread(target=_interrupt_on_stop, args=(trainer, stop_reader), daemon=True).start()
            trainer.train()
        except KeyboardInterrupt:
            sys.exit(EXIT_STOPPED)
        except Exception as error:
            if (message := describe_expected_error(error)) is None:
                raise
            with suppress(OSError):
                print(f"{agent.name}: {message}", file=sys.stderr)
            sys.exit(1)
    sys.exit(0 if trainer.is_finished else EXIT_STOPPED)


def _interrupt_on_stop(trainer: TQCTrainer, stop_reader: Connection) -> None:
    with suppress(OSError):
        stop_reader.poll(None)
    trainer.interrupt("the group was stopped")
