"""Writes an audit's report and figures."""

import json
import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from tqc_torchrl.analysis.audit.plots import render_figures
from tqc_torchrl.errors import InputError
from tqc_torchrl.extras import require_extra
from tqc_torchrl.files import create_directory, write_atomically


def validate_output_directory(directory: Path) -> None:
    """Raise `InputError` if `write_report` would fail. Creates nothing."""
    require_extra("plot", "matplotlib")
    existing = next(path for path in (directory, *directory.absolute().parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        raise InputError(f"Cannot write the audit to {directory}: {existing} is not a writable directory.")


def write_report(report: dict[str, Any], directory: Path) -> None:
    """Replace an earlier audit's files only after all new files have been rendered and staged."""
    # Standard JSON has no infinity, so the end of an unbounded interval is written as null.
    standard_report = json.loads(json.dumps(report), parse_constant=lambda _: None)
    contents = {"report.json": json.dumps(standard_report, indent=1).encode(), **render_figures(report)}
    create_directory(directory)
    if blocked := [name for name in contents if (directory / name).is_dir()]:
        raise InputError(f"Cannot write {directory / blocked[0]}: it is a directory.")
    with ExitStack() as staged_files:
        for name, content in contents.items():
            if content is not None:
                file = staged_files.enter_context(write_atomically(directory / name))
                file.write(content)
                file.flush()
    for name, content in contents.items():
        if content is None:
            (directory / name).unlink(missing_ok=True)  # Stale output of an earlier audit.
