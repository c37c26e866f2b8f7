"""Protects a policy and metrics that are newer than the checkpoint from which a run resumes."""

import itertools
import re
from pathlib import Path
from typing import Any

from tqc_torchrl.errors import InputError
from tqc_torchrl.files import create_directory, read_bytes, write_bytes_atomically
from tqc_torchrl.persistence.policy_file import read_policy_metadata


def read_saved_metadata(policy_path: Path) -> dict[str, Any]:
    """Return the policy's metadata, or an empty dict if the file is missing or unreadable."""
    try:
        return read_policy_metadata(policy_path)
    except InputError:
        return {}


def read_last_logged_frame(metrics_path: Path) -> int:
    content = read_bytes(metrics_path) if metrics_path.exists() else b""
    return max(map(int, re.findall(rb'^"?(\d{1,18})', content, re.MULTILINE)), default=0)


def back_up_later_results(policy_path: Path, metrics_path: Path, checkpoint_frames: int, directory: Path) -> list[Path]:
    """Copy each file that is ahead of `checkpoint_frames` into `directory`, and return the copies."""
    frames_by_path = {
        policy_path: read_saved_metadata(policy_path).get("frames"),
        metrics_path: read_last_logged_frame(metrics_path),
    }
    copies = []
    for path, frames in frames_by_path.items():
        if path.exists() and (frames is None or frames > checkpoint_frames):
            content, stem = read_bytes(path), f"{path.stem}-{'unknown' if frames is None else int(frames)}"
            stems = itertools.chain([stem], (f"{stem}-{index}" for index in itertools.count(2)))
            candidates = (directory / f"{name}{path.suffix}" for name in stems)
            copies.append(next(copy for copy in candidates if not copy.exists() or read_bytes(copy) == content))
            create_directory(directory)
            write_bytes_atomically(copies[-1], content)
    return copies
