"""Errors whose message is written for the user. The command line prints them without a traceback."""


class TQCError(Exception):
    """The base class of every error that this package raises deliberately."""


class InputError(TQCError, ValueError):
    """An invalid setting, environment or file."""


class TrainingError(TQCError, RuntimeError):
    """A run that cannot continue."""


class DivergenceError(TrainingError):
    """An update produced NaN or infinity."""


class WorkerEnvError(TrainingError):
    """An exception that an env raised in a collector worker. Its type and traceback cannot be pickled."""

    def __init__(self, message: str, traceback_text: str = "") -> None:
        super().__init__(message)
        self.traceback_text = traceback_text


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, which may be empty."""
    return str(error).strip().partition("\n")[0]


def summarize_error(error: BaseException) -> str:
    """Return the type of `error` and the first line of its message."""
    return ": ".join(filter(None, [type(error).__name__, get_first_line(error)]))
