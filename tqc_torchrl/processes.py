"""Process-wide settings for the command line and the processes of a group. Imports no torch."""

import ctypes.util
import logging
import os
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from multiprocessing import resource_tracker


@contextmanager
def configure_process() -> Iterator[None]:
    """Keep the working directory off the import path, here and in child processes, and tolerate closed streams."""
    original_path = sys.path[:]
    extension_log = logging.getLogger("torch.utils.cpp_extension")
    defaults = {"PYTHONSAFEPATH": "1", "RL_LOGGING_LEVEL": "WARNING"}
    with override_environment(defaults | os.environ), _guard_standard_streams():
        sys.path[:] = [entry for entry in sys.path if entry not in ("", os.curdir)]
        extension_log.addFilter(_is_relevant_record)
        try:
            yield
        finally:
            extension_log.removeFilter(_is_relevant_record)
            sys.path[:] = original_path


def replace_environment(variables: Mapping[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set `variables`, and restore the whole environment on exit."""
    original = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        replace_environment(original)


@contextmanager
def suppress_log_warnings(logger_name: str) -> Iterator[None]:
    """Let the logger `logger_name` emit only errors."""
    logger = logging.getLogger(logger_name)
    original_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(original_level)


def start_resource_tracker() -> None:
    """Start multiprocessing's tracker with the job's stop signals blocked. If one kills it, exit prints tracebacks."""
    if os.name == "posix":
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2})
        try:
            with override_environment({"PYTHONSAFEPATH": "1"}):
                resource_tracker.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def select_headless_renderer() -> None:
    """Set MUJOCO_GL, which MuJoCo reads on import. OSMesa needs neither a display nor a graphics driver."""
    if sys.platform == "linux" and not {"DISPLAY", "MUJOCO_GL"} & os.environ.keys():
        for backend, library in (("osmesa", "OSMesa"), ("egl", "EGL")):
            if ctypes.util.find_library(library):
                os.environ.setdefault("MUJOCO_GL", backend)


def _is_relevant_record(record: logging.LogRecord) -> bool:
    return "No CUDA runtime" not in str(record.msg)


@contextmanager
def _guard_standard_streams() -> Iterator[None]:
    # A closed descriptor would be reused by the next opened file, into which native code would then print.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    with open(descriptor, "w") as null_stream, ExitStack() as redirections:
        for stream, redirect in ((sys.stdout, redirect_stdout), (sys.stderr, redirect_stderr)):
            if stream is None:
                redirections.enter_context(redirect(null_stream))
        try:
            yield
        finally:
            for stream in (sys.stdout, sys.stderr):
                try:
                    stream.flush()
                except OSError:  # Or the interpreter's own flush at exit would fail, and print the exception.
                    with suppress(OSError):
                        os.dup2(descriptor, stream.fileno())
