"""Counts the transitions that are discarded for non-finite values, and stops a run whose rate is persistent."""

from tqc_torchrl.errors import TrainingError

_MAX_DISCARD_RATE = 0.05
_BURST_ALLOWANCE = 10
# An env that cannot be reset on its own may stay non-finite until its episode ends. That is one fault, not many.
_REPEAT_WEIGHT = 0.001


class DiscardMonitor:
    """A leaky bucket: each discarded transition adds one, and each valid one removes `_MAX_DISCARD_RATE`."""

    def __init__(self, env_count: int) -> None:
        self.count, self.cause = 0, ""
        self._level, self._capacity = 0.0, _BURST_ALLOWANCE + env_count

    def record(self, count: int, repeat_count: int, cause: str) -> None:
        """Add `count` transitions, of which `repeat_count` only continue an earlier fault."""
        self.count, self.cause = self.count + count, cause
        self._level += count - repeat_count + _REPEAT_WEIGHT * repeat_count

    def check_rate(self, valid_count: int) -> None:
        """Account for `valid_count` new valid transitions. Raises `TrainingError` if discards are persistent."""
        self._level = max(0.0, self._level - _MAX_DISCARD_RATE * valid_count)
        if self._level > self._capacity:
            raise TrainingError(
                f"The {self.cause} is NaN or infinite (in float32) in more than {_MAX_DISCARD_RATE:.0%} of the "
                f"recent steps; {self.count:,} transitions were discarded. Run `tqc check-env` on the env."
            )
