"""Checkpoint files: atomic writes, rotation, checksum verification and loading as plain data.

TorchRL's checkpoints load a truncated tensor as zeros, or fall back to an older checkpoint silently.
"""

import errno
import logging
import pickle
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

import torch

from tqc_torchrl.errors import InputError, TQCError, TrainingError, get_first_line
from tqc_torchrl.files import create_directory, write_atomically
from tqc_torchrl.persistence.formats import FORMAT_VERSION, validate_format_version
from tqc_torchrl.persistence.migrations import migrate_checkpoint
from tqc_torchrl.persistence.safe_loading import find_unloadable_value, load_data

_RETAINED_CHECKPOINT_COUNT = 2
_ALLOWED_CONTENT = "tensors, NumPy arrays, numbers, strings and standard containers"
_logger = logging.getLogger(__name__)


def validate_checkpoint_state(state: dict[str, Any], error_type: type[TQCError] = InputError) -> None:
    """Refuse a state that `load_checkpoint` could not load back."""
    if unloadable := find_unloadable_value(state):
        key_path, value = unloadable
        raise error_type(
            f"Cannot checkpoint state{key_path}, of type {type(value).__name__}: "
            f"a state_dict may hold only {_ALLOWED_CONTENT}."
        )


def save_checkpoint(directory: Path, frames: int, state: dict[str, Any]) -> Path:
    """Write a checkpoint, delete all but the latest two, and return its path."""
    validate_checkpoint_state(state, TrainingError)  # Or rotation would replace the loadable checkpoints.
    create_directory(directory)
    path = directory / f"{frames:012d}.pt"
    with write_atomically(path) as file:
        torch.save({"format_version": FORMAT_VERSION, **state}, file)
    for old_path in list_checkpoints(directory)[_RETAINED_CHECKPOINT_COUNT:]:
        old_path.unlink()
    return path


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoint files, newest first."""
    try:
        return sorted((path for path in directory.iterdir() if re.fullmatch(r"\d{12}\.pt", path.name)), reverse=True)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}.") from error


def load_checkpoint(directory: Path, damaged_paths: list[Path] | None = None) -> dict[str, Any] | None:
    """Return the newest intact checkpoint in the current format, or None if there is no checkpoint file.

    Its tensors are memory-mapped. No file is changed. Newer, damaged files are appended to `damaged_paths`.
    """
    damaged_paths = [] if damaged_paths is None else damaged_paths
    for path in list_checkpoints(directory):
        if (state := _read_checkpoint_file(path)) is None:
            damaged_paths.append(path)
            continue
        validate_format_version(state["format_version"], path)
        for damaged_path in damaged_paths:
            _logger.warning("%s is damaged; using %s instead.", damaged_path, path.name)
        try:
            return migrate_checkpoint(state)
        except KeyError as error:
            raise InputError(f"{path} is no checkpoint of this package: it lacks the key {error}.") from error
    if damaged_paths:
        raise InputError(f"Every checkpoint is damaged: {', '.join(map(str, damaged_paths))}.")
    return None


def _read_checkpoint_file(path: Path) -> dict[str, Any] | None:
    """Return None if the file's content is corrupt. Any other failure is raised with its own cause."""
    try:
        if not _verify_checksums(path):
            return None
        state = load_data(path)
    except pickle.UnpicklingError as error:
        name = re.search(r"GLOBAL (\S+)", str(error))
        raise InputError(
            f"{path} holds {name[1] if name else 'a pickled object'}, but only {_ALLOWED_CONTENT} are loaded. "
            "If the class is yours, allow it with torch.serialization.add_safe_globals."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except MemoryError as error:
        raise InputError(f"Cannot read {path}: out of memory.") from error
    except RuntimeError as error:
        # torch reports both a malformed archive and a failed allocation or mmap as a RuntimeError.
        message = get_first_line(error)
        if re.search("PytorchStreamReader|inline_container", message) and "allocat" not in message:
            return None
        raise InputError(f"Cannot read {path}: {message}") from error
    return state if isinstance(state, dict) and "format_version" in state else None


def _verify_checksums(path: Path) -> bool:
    """torch.load ignores the CRCs that torch.save writes."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch reads an entry that is marked as a directory as empty, whatever its checksum.
            return archive.testzip() is None and not any(entry.external_attr & 0x10 for entry in archive.infolist())
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OverflowError, OSError) as error:
        # zipfile wraps some I/O errors in BadZipFile. EINVAL is a seek to a corrupt offset.
        cause = error if isinstance(error, OSError) else error.__context__
        if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
            raise cause from None
        return False
