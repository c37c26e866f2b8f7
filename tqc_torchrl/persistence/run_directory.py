"""The directory that holds a run.

One rule covers it: validate before any write, write atomically, and never replace later results with earlier ones.
Reading a run's description imports no torch, so the checkpoint modules are imported where they are used.
"""

import atexit
import csv
import io
import itertools
import json
import logging
import math
import os
import re
import shlex
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil
from filelock import FileLock, Timeout

from tqc_torchrl.config.presets import FORMAT_2_VALUES
from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.config.sections import resolve_config
from tqc_torchrl.config.sweep import expand_sweep
from tqc_torchrl.config.toml_file import parse_config, read_table, write_config
from tqc_torchrl.errors import InputError, TrainingError
from tqc_torchrl.files import STAGING_SUFFIX, create_directory, read_bytes, write_bytes_atomically
from tqc_torchrl.persistence.formats import BEST_POLICY, FORMAT_VERSION, LAST_POLICY, validate_format_version

_RUNTIME_KEYS = ("versions", "device", "device_name")
_logger = logging.getLogger(__name__)


class RunDirectory:
    """A run's files. `create` or `reopen` locks the directory for writing, until `unlock`.

    `path` is as the user gave it, and `root` is absolute. The manifest, ``run.json``, holds the format version
    and what the config cannot express.
    """

    def __init__(self, path: str | Path) -> None:
        self._set_paths(Path(path).expanduser())
        self._lock = self._create_lock()
        # Held open while locked: its inode identifies this run, and cannot be reused by another file.
        self._open_manifest: BinaryIO | None = None
        self._metrics_content = bytearray()
        self._damaged_checkpoints: list[Path] = []
        self._resumed_frames = 0
        self._loaded_file_versions: list[tuple[str, int, int]] | None = None

    @classmethod
    @contextmanager
    def reserve_new_run(cls, config: TQCConfig, label: str) -> Iterator["RunDirectory"]:
        """Yield `config.out`, which must hold no run, or else a new directory in ``runs/``.

        The latter is created at once, so that concurrent runs get distinct names. If it is still empty, it is
        removed when the block fails or the interpreter exits.
        """
        if config.out is not None:
            run_directory = cls(config.out)
            run_directory.validate_unused()
            yield run_directory
            return
        stem = re.sub(r"[^\w.-]+", "_", f"{config.env}-{config.preset}-{label}")
        parent = Path("runs")
        created_paths = [] if os.path.lexists(parent) else [parent.absolute()]
        try:
            run_directory = cls(_create_numbered_directory(parent / stem))
        except OSError as error:
            raise InputError(f"Cannot create {parent / stem}: {error.strerror}.") from error
        created_paths.insert(0, run_directory.root)
        atexit.register(_remove_empty_directories, created_paths)
        try:
            yield run_directory
        except BaseException:
            _remove_empty_directories(created_paths)
            raise

    @property
    def resume_hint(self) -> str:
        return f"To continue: tqc resume {shlex.quote(str(self.path))}"

    @property
    def id(self) -> str:
        """Identifies the run in experiment trackers, across resumes. It is available once the directory is locked."""
        return self._manifest["run_id"]

    # Reading. None of these methods changes a file.

    def read_manifest(self) -> dict[str, Any]:
        """Return the manifest with the keys of the current format. Older formats have no ``explicit_keys``."""
        with suppress(PermissionError):  # read_bytes reports it.
            if not (self.config_file.is_file() and self.manifest_file.is_file()):
                raise InputError(f"{self.path} is not a run directory: it needs a config.toml and a run.json.")
        content = read_bytes(self.manifest_file)
        try:
            manifest = json.loads(content)
            version = manifest["format_version"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(f"{self.manifest_file} is damaged.") from error
        validate_format_version(version, self.path)
        components = manifest.setdefault("custom_components", manifest.pop("own_parts", []))
        if not isinstance(components, list) or not all(isinstance(name, str) for name in components):
            raise InputError(f"{self.manifest_file} is damaged: custom_components is {components!r}.")
        return manifest

    def read_config(self) -> TQCConfig:
        is_legacy, values = self.read_manifest()["format_version"] < 3, read_table(self.config_file)
        return parse_config(FORMAT_2_VALUES | values if is_legacy else values, self.config_file)

    def read_single_config(self, function_name: str, **components: object) -> TQCConfig:
        """Return the config of one TQC run. Refuses a None in `components` for which the run had a custom object."""
        manifest = self.read_manifest()
        if "seeds" in manifest:
            raise InputError(f"{self.path} holds a group of runs. Name one, such as {self.get_members()[0].path}.")
        if "algorithm" in manifest:
            raise InputError(
                f"{self.path} holds only a learning curve of {manifest['algorithm']}, for plot and report."
            )
        if missing := [name for name in manifest["custom_components"] if components.get(name, ...) is None]:
            arguments = ", ".join(f"{name}=..." for name in missing)
            raise InputError(
                f"{self.path} was trained with a custom {' and '.join(missing)}: use {function_name}(run, {arguments})."
            )
        return self.read_config()

    def read_member_names(self) -> list[str]:
        manifest = self.read_manifest()
        with suppress(KeyError, TypeError, ValueError, AttributeError):
            if members := expand_sweep(manifest["seeds"], manifest.get("sweep", {})):
                return list(members)
        raise InputError(f"{self.manifest_file} is damaged: it needs valid seeds and sweep entries.")

    def get_members(self) -> list["RunDirectory"]:
        """Return the runs of this group, or this run alone if it is no group."""
        if "seeds" not in self.read_manifest():
            return [self]
        return [RunDirectory(self.path / name) for name in self.read_member_names()]

    def get_untrusted_directory(self) -> Path:
        """Return the directory from which this run's config must not import: the run's, or its group's."""
        parent = self.root.resolve().parent
        with suppress(InputError):
            if self.root.resolve().name in RunDirectory(parent).read_member_names():
                return parent
        return self.root

    def validate_unused(self) -> None:
        if os.path.exists(self.root) and not self.root.is_dir():
            raise InputError(f"{self.path} is a file. Choose a directory for the run.")
        paths = (self.config_file, self.metrics_file, self.checkpoints, self.replay, self.last_policy, self.best_policy)
        # Our own manifest without a config is left by a kill inside `create`, and may be replaced.
        is_foreign = os.path.exists(self.manifest_file) and b"format_version" not in read_bytes(self.manifest_file)
        if is_foreign or any(map(os.path.exists, paths)):
            self.validate_unlocked()
            raise InputError(f"{self.path} already holds a run. Choose another directory, or `tqc resume` this one.")

    def validate_unlocked(self) -> None:
        if not self._lock.is_locked and os.path.exists(self._lock.lock_file):
            self._acquire_lock()
            self._lock.release()

    def load_checkpoint(self) -> dict[str, Any] | None:
        """Return the checkpoint to resume from, or None if the run was killed before its first."""
        from tqc_torchrl.persistence.checkpoints import load_checkpoint

        if "imported_from" in self.read_manifest():
            raise InputError(
                f"{self.path} was imported, so it has no replay or optimizer state to resume. "
                f"To train it further: tqc train --init-from {shlex.quote(str(self.path))}"
            )
        self.validate_unlocked()
        self._loaded_file_versions, self._damaged_checkpoints = self._get_file_versions(), []
        checkpoint = load_checkpoint(self.checkpoints, self._damaged_checkpoints)
        if checkpoint is None and self._had_checkpoint():
            raise InputError(
                f"{self.path} has no checkpoint left, and restarting would replace its results. Restore "
                f"checkpoints/, or start a new run with --init-policy {shlex.quote(str(self.path))}."
            )
        self._resumed_frames = checkpoint["frames"] if checkpoint else 0
        return checkpoint

    # Writing.

    def create(self, config: TQCConfig, **manifest: Any) -> None:
        """Lock the directory, and write the description of a new run."""
        self.validate_unused()
        create_directory(self.root)
        self._acquire_lock()
        self.validate_unused()  # Another process may have run since the first check.
        self._write_description(config, manifest)

    def reopen(self, config: TQCConfig, **manifest_updates: Any) -> None:
        """Lock the directory to continue from the result of `load_checkpoint`, and upgrade its format."""
        manifest = _update_manifest(self.read_manifest(), manifest_updates, self._resumed_frames)
        self._validate_unchanged()
        self._acquire_lock()
        self._validate_unchanged()  # Another process may have run since the first check.
        if "seeds" not in manifest:
            self._prepare_rollback()
        self._write_description(config, manifest)

    def unlock(self) -> None:
        if self._open_manifest is not None:
            self._open_manifest.close()
            self._open_manifest = None
        self._lock.release(force=True)

    def is_lost(self) -> bool:
        """Whether the path of the locked directory now leads to another run, or to none."""
        return self._open_manifest is not None and not _is_same_file(self.manifest_file, self._manifest_stat)

    def verify_ownership(self) -> None:
        """Raise `TrainingError` if the locked directory was deleted, renamed or replaced.

        The paths then point to the renamed directory or to a new one, where the run can be saved.
        """
        if self._open_manifest is None or not self.is_lost():
            return
        old_path, descriptor = self.path, self._open_manifest.fileno()
        for root in (Path(file.path).parent for file in psutil.Process().open_files() if file.fd == descriptor):
            if _is_same_file(root, self._root_stat) and _is_same_file(root / "run.json", self._manifest_stat):
                self._set_paths(root)
                self._write_metrics_file()  # The row that is being appended would be lost.
                raise TrainingError(f"{old_path} was renamed to {self.path} during training.")
        self.unlock()
        self._set_paths(_create_recovery_directory(self._recovery_path))
        self._lock = self._create_lock()
        self.create(self._config, **self._manifest | {"has_checkpoint": False})
        self._write_metrics_file()
        raise TrainingError(f"{old_path} was deleted or replaced during training, so the run moved to {self.path}.")

    def save_checkpoint(self, frames: int, state: dict[str, Any]) -> Path:
        """Write a checkpoint and return its path. It is written even if `verify_ownership` raises."""
        from tqc_torchrl.persistence.checkpoints import save_checkpoint

        try:
            self.verify_ownership()
        finally:
            path = save_checkpoint(self.checkpoints, frames, state)
            if self._open_manifest is not None and not self._manifest.get("has_checkpoint"):
                self._write_manifest(self._manifest | {"has_checkpoint": True})
        return path

    def write_metrics(self, columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> None:
        self._metrics_content = bytearray(_format_csv(columns, [dict(zip(columns, columns, strict=True)), *rows]))
        self.verify_ownership()
        self._write_metrics_file()

    def append_metrics(self, columns: Sequence[str], row: Mapping[str, Any]) -> None:
        self._metrics_content += (line := _format_csv(columns, [row]))
        self.verify_ownership()
        try:
            with self.metrics_file.open("ab") as file:
                file.write(line if file.tell() else self._metrics_content)  # Restores a deleted file.
        except OSError as error:
            raise TrainingError(f"Cannot write {self.metrics_file}: {error.strerror}.") from error

    def _write_metrics_file(self) -> None:
        if self._metrics_content:
            write_bytes_atomically(self.metrics_file, bytes(self._metrics_content))

    def _set_paths(self, path: Path) -> None:
        # Absolute, because an env or a hook may change the working directory.
        self.path, self.root = path, (root := path.absolute())
        self.config_file, self.manifest_file = root / "config.toml", root / "run.json"
        self.metrics_file, self.checkpoints, self.replay = root / "metrics.csv", root / "checkpoints", root / "replay"
        self.last_policy, self.best_policy = root / LAST_POLICY, root / BEST_POLICY

    def _create_lock(self) -> FileLock:
        return FileLock(self.root / ".lock", timeout=0, thread_local=False)

    def _acquire_lock(self) -> None:
        try:
            self._lock.acquire()
        except Timeout as error:
            raise InputError(f"Another process is using {self.path}.") from error
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from error

    def _write_description(self, config: TQCConfig, manifest: dict[str, Any]) -> None:
        for directory, suffix in itertools.product((self.root, self.checkpoints), ("npz", "pt", "toml", "json", "csv")):
            for staging_path in directory.glob(f"*.{suffix}{STAGING_SUFFIX}"):
                staging_path.unlink()
        self._config, self._root_stat = config, self.root.stat()
        # A sibling of the run directory or, because the parent may be replaced too, of its group's directory.
        outer_root = self.get_untrusted_directory().resolve()
        recovery_root = outer_root.parent / f"{outer_root.name}-recovered"
        self._recovery_path = recovery_root / self.root.resolve().relative_to(outer_root)
        if not re.fullmatch(r"[0-9a-f]{32}", str(manifest.get("run_id"))):
            manifest = manifest | {"run_id": uuid.uuid4().hex}
        self._write_manifest(manifest | {"format_version": FORMAT_VERSION})
        write_config(config, self.config_file)  # Last, because its presence makes the directory a run.

    def _write_manifest(self, manifest: dict[str, Any]) -> None:
        if self._open_manifest is not None:
            self._open_manifest.close()  # Windows cannot replace an open file.
            self._open_manifest = None
        write_bytes_atomically(self.manifest_file, json.dumps(manifest, indent=2).encode())
        self._manifest, self._open_manifest = manifest, self.manifest_file.open("rb")
        self._manifest_stat = os.fstat(self._open_manifest.fileno())

    def _get_file_versions(self) -> list[tuple[str, int, int]]:
        paths = [self.manifest_file, *self.root.glob("metrics.csv"), *sorted(self.checkpoints.glob("*.pt"))]
        return [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]

    def _validate_unchanged(self) -> None:
        if self._loaded_file_versions not in (None, self._get_file_versions()):
            raise InputError(f"{self.path} has been trained further since it was loaded. Resume it again.")

    def _had_checkpoint(self) -> bool:
        """Whether the run finished or ever wrote a checkpoint."""
        from tqc_torchrl.persistence.superseded import read_last_logged_frame, read_saved_metadata

        manifest, config, metadata = self.read_manifest(), self.read_config(), read_saved_metadata(self.last_policy)
        total_frames = resolve_config(config).collection.frames
        target_return = math.inf if config.target_return is None else config.target_return
        return bool(
            manifest.get("has_checkpoint")
            or max(metadata.get("frames", 0), read_last_logged_frame(self.metrics_file)) >= total_frames
            or metadata.get("eval_return", -math.inf) >= target_return
            # Older formats have no flag, but saved a policy without an evaluation along with each checkpoint.
            or (manifest["format_version"] < 3 and metadata and "eval_return" not in metadata)
        )

    def _prepare_rollback(self) -> None:
        from tqc_torchrl.persistence.superseded import back_up_later_results

        directory = self.root / "superseded"
        for copy in back_up_later_results(self.last_policy, self.metrics_file, self._resumed_frames, directory):
            _logger.warning("Results from after frame %d are kept in %s.", self._resumed_frames, copy)
        for path in self._damaged_checkpoints:
            path.replace(path.with_suffix(".damaged"))  # Or rotation would retain it instead of an intact one.


def _update_manifest(manifest: dict[str, Any], updates: dict[str, Any], frames: int) -> dict[str, Any]:
    """If `updates` changes the versions or the device, record those that trained the first `frames` frames."""
    previous = {name: manifest[name] for name in _RUNTIME_KEYS if name in manifest}
    if frames and any(updates.get(name, value) != value for name, value in previous.items()):
        history = entries if isinstance(entries := manifest.get("previous_runtimes"), list) else []
        updates = updates | {"previous_runtimes": [*history, previous | {"until_frame": frames}]}
    return manifest | updates


def _is_same_file(path: Path, expected: os.stat_result) -> bool:
    try:
        return os.path.samestat(path.stat(), expected)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        raise TrainingError(f"Cannot access {path}: {error.strerror}.") from error


def _create_numbered_directory(preferred_path: Path) -> Path:
    """Create a new directory, with a numeric suffix if `preferred_path` exists."""
    preferred_path.parent.mkdir(parents=True, exist_ok=True)
    path, suffixes = preferred_path, itertools.count(2)
    while True:
        with suppress(FileExistsError):
            path.mkdir()
            return path
        path = preferred_path.with_name(f"{preferred_path.name}-{next(suffixes)}")


def _remove_empty_directories(paths: list[Path]) -> None:
    """Try each of `paths` once: after its removal, a name may belong to another process."""
    while paths:
        with suppress(OSError):
            paths.pop(0).rmdir()


def _create_recovery_directory(preferred_path: Path) -> Path:
    """Create a new directory, numbered if `preferred_path` exists, or a temporary one if that fails."""
    with suppress(OSError):
        return _create_numbered_directory(preferred_path)
    return Path(tempfile.mkdtemp(prefix="tqc-recovered-"))


def _format_csv(columns: Sequence[str], rows: Sequence[Mapping[str, Any]]) -> bytes:
    text = io.StringIO()
    csv.DictWriter(text, columns, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
