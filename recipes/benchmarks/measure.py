"""Times one contender on one case and prints the results as JSON. speed.py runs it in a subprocess.

After start-up and compilation it prints READY_MESSAGE and waits for a line on standard input, so that several
processes can start in parallel and still be timed one at a time.
"""

import json
import resource
import sys
import time

from cases import CASES, RANDOM_FRAMES
from contenders import CONTENDERS

READY_MESSAGE = "ready for timing"
_WARM_UP_SECONDS, _TIMED_SECONDS = 1.0, 4.0


def wait_for_turn() -> None:
    print(READY_MESSAGE, flush=True)
    sys.stdin.readline()


class Timer:
    """Excludes the first round, which compiles, and a warm-up. Then it lets whole rounds run for a few seconds."""

    def __init__(self) -> None:
        self.first_round: tuple[float, int] | None = None
        self.timed_rounds: list[tuple[float, int]] = []
        self._warm_up_end = 0.0

    def record_round(self, frames: int) -> bool:
        if self.first_round is None:
            self.first_round = time.time(), frames
            wait_for_turn()
            self._warm_up_end = time.time() + _WARM_UP_SECONDS
        if (now := time.time()) < self._warm_up_end:
            return False
        self.timed_rounds.append((now, frames))
        return now - self.timed_rounds[0][0] > _TIMED_SECONDS


def measure_contender(case_name: str, contender: str, device: str, launch_time: float) -> dict[str, float]:
    case, timer = CASES[case_name], Timer()
    if contender == "limit":
        from limit import count_update_flops, measure_peak_flops

        wait_for_turn()
        return {"updates_per_second": measure_peak_flops(device) / count_update_flops(case)}
    run_updates = CONTENDERS[contender](case, device, timer)
    (start_time, start_frames), (end_time, end_frames) = timer.timed_rounds[0], timer.timed_rounds[-1]
    results = {"frames_per_second": (end_frames - start_frames) / (end_time - start_time)}
    if run_updates is None:
        return results
    for _ in range(4 * (device != "cpu")):  # A trainer releases its CUDA graphs when it ends.
        run_updates()
    start_time, update_count = time.time(), 0
    while time.time() - start_time < _TIMED_SECONDS / 2:
        update_count += run_updates()
    update_rate = update_count / (time.time() - start_time)
    first_round_time, first_round_frames = timer.first_round
    later_update_count = (first_round_frames - RANDOM_FRAMES) * case.updates_per_frame - 1
    return results | {
        "updates_per_second": update_rate,
        "first_update_seconds": first_round_time - launch_time - later_update_count / update_rate,
        "peak_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
    }


if __name__ == "__main__":
    print(json.dumps(measure_contender(*sys.argv[1:4], float(sys.argv[4]))))
