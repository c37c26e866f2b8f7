"""Turns the signals that would end the process into a request to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torchrl.checkpoint import StopOnSignal

# A closed terminal and batch schedulers send these, often more than once.
_REPEATABLE_SIGNALS = ("SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")


@contextmanager
def handle_stop_signals(request_stop: Callable[[str], None]) -> Iterator[None]:
    """Call `request_stop` with the signal's name. A second SIGINT or SIGTERM raises `KeyboardInterrupt`."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.enter_context(StopOnSignal(on_request=request_stop))
            for number in signal.Signals:
                # A handler of the caller's, or `nohup`, takes precedence.
                if number.name in _REPEATABLE_SIGNALS and signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, lambda received, _: request_stop(signal.Signals(received).name))
                    stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
