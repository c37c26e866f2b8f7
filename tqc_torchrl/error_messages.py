"""Decides which errors are reported in one line instead of a traceback. Imports no torch."""

import errno
import os
import traceback

from tqc_torchrl.errors import TQCError, summarize_error

# Closed output streams and exhausted resources, for which a traceback would show only an unrelated call site.
_SYSTEM_ERRNOS = {errno.EPIPE, errno.EIO, errno.EBADF, errno.ENOSPC, errno.EMFILE, errno.ENFILE, errno.ENOMEM}
_PACKAGE_DIRECTORY = os.path.dirname(__file__) + os.sep
_ENVS_DIRECTORY = os.path.join(_PACKAGE_DIRECTORY, "envs", "")
TRACEBACK_FILE = "traceback.txt"


def describe_expected_error(error: Exception) -> str | None:
    """Return a one-line message, or None if the error needs its traceback."""
    notes = getattr(error, "__notes__", [])  # A trainer adds where it saved its state.
    if isinstance(error, TQCError) or (isinstance(error, OSError) and error.errno in _SYSTEM_ERRNOS):
        return " ".join([str(error), *notes])
    # torch raises a RuntimeError when an allocation fails, on any device.
    is_allocation_failure = any(text in str(error) for text in ("can't allocate memory", "out of memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_allocation_failure):
        return " ".join(["Out of memory.", *str(error).splitlines()[:1], *notes])
    if any(TRACEBACK_FILE in note for note in notes) and (description := describe_env_error(error)):
        return " ".join([description, *notes])
    return None


def describe_env_error(error: BaseException) -> str | None:
    """Return the type, message and location of an exception that an env raised, or None for any other."""
    frames = traceback.extract_tb(error.__traceback__)
    own_frames = [frame for frame in frames if frame.filename.startswith(_PACKAGE_DIRECTORY)]
    if isinstance(error, TQCError) or not isinstance(error, Exception) or not own_frames:
        return None
    if own_frames[-1] is frames[-1] or not own_frames[-1].filename.startswith(_ENVS_DIRECTORY):
        return None
    return f"The env raised {summarize_error(error)} ({frames[-1].filename}, line {frames[-1].lineno})."
