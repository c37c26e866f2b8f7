"""Progress output: a bar on a terminal, and plain lines in a log or a notebook."""

import sys
import time
from collections.abc import Callable, Mapping

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class Progress:
    """If standard output breaks, as under ``| head``, output ends and `on_broken_output` is called once."""

    def __init__(self, quiet: bool, unit: str = "frames", on_broken_output: Callable[[], None] = lambda: None) -> None:
        self.quiet, self._unit, self._on_broken_output = quiet, unit, on_broken_output
        self.prefix = ""  # Runs that share a terminal set this, and then print lines instead of a bar.
        self._bar: tqdm | None = None

    def print_message(self, message: str) -> None:
        if self.quiet or sys.stdout is None:
            return
        # A path that the stream cannot encode must not count as broken output.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        try:
            tqdm.write((self.prefix + message).encode(encoding, "backslashreplace").decode(encoding))
            sys.stdout.flush()
        except (OSError, ValueError):
            self.quiet = True
            self._on_broken_output()

    def start(self, count: int, total: int) -> None:
        self._count, self._total, self._last_line = count, total, (time.monotonic(), count)
        if not self.quiet and not self.prefix and sys.stderr is not None and sys.stderr.isatty():
            self._bar = tqdm(total=total, initial=count, unit=f" {self._unit}", dynamic_ncols=True)

    def create_subtask(self, unit: str, count: int, total: int) -> "Progress":
        """Return a started `Progress` in another `unit`, with the same output settings."""
        subtask = Progress(self.quiet, unit, self._on_broken_output)
        subtask.prefix = self.prefix
        subtask.start(count, total)
        return subtask

    def advance(self, increment: int) -> None:
        self.update(self._count + increment, {}, force_refresh=False)

    def update(self, count: int, returns: Mapping[str, float], force_refresh: bool) -> None:
        self._count, now, (last_time, last_count) = count, time.monotonic(), self._last_line
        summary = ", ".join(f"{name} {value:,.1f}" for name, value in returns.items())
        if self._bar is not None:
            self._bar.set_postfix_str(summary, refresh=force_refresh)
            self._bar.update(min(count, self._total) - self._bar.n)
        elif force_refresh or now - last_time > _SECONDS_BETWEEN_LINES:
            rate = (count - last_count) / max(now - last_time, 1e-9)
            line = f"{count:,}/{self._total:,} {self._unit}, {rate:,.0f} {self._unit}/s"
            self.print_message(f"{line}, {summary}" if summary else line)
            self._last_line = (now, count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
