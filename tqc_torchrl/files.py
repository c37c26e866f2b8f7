"""Atomic file writes: whenever the process dies, a path holds either its old or its complete new content."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tqc_torchrl.errors import InputError, TrainingError

STAGING_SUFFIX = ".partial"


def create_directory(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create {path}: {error.strerror}.") from error


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    """Yield a staging file that replaces `path` after the block succeeds and the data is synced to disk."""
    staging_path = path.with_name(path.name + STAGING_SUFFIX)
    try:
        with staging_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        staging_path.replace(path)
    except (OSError, RuntimeError) as error:
        # torch.save reports a failed write as a RuntimeError, raised while handling the OSError.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        raise TrainingError(f"Cannot write {path}: {cause.strerror}. Existing files are unchanged.") from error
    finally:
        with suppress(OSError):
            staging_path.unlink()


def write_bytes_atomically(path: Path, content: bytes) -> None:
    with write_atomically(path) as file:
        file.write(content)


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error


def validate_output_file(path: Path, suffixes: Sequence[str]) -> None:
    """Refuse an output path that has the wrong suffix or cannot be written, before any work is done."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"The file name must end in {' or '.join(suffixes)}, got {path}.")
    if os.path.isdir(path):
        raise InputError(f"Cannot write {path}: it is a directory.")
    if not (os.path.isdir(path.parent) and os.access(path.parent, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write {path}: {path.parent} is not a writable directory.")
