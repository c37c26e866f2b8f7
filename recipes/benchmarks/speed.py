"""The speed benchmark against sb3-contrib, SBX and TorchRL's own loss. Run it on an idle machine.

pip install ".[benchmark]" && python recipes/benchmarks/speed.py

Each measurement is a new process, and the contenders alternate. Results are appended as they arrive, so the
same command resumes an interrupted benchmark.
"""

import csv
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Literal

import tyro
from cases import SUITES
from measure import READY_MESSAGE
from report import COLUMNS, draw_figure, format_table, read_results

Suite = Literal["main", "peers", "mixed-precision", "eager", "shapes", "features"]


def main(
    suites: tuple[Suite, ...] = ("main", "peers"),
    repeats: int = 3,
    device: Literal["cpu", "cuda"] = "cpu",
    out: Path = Path("speed.csv"),
    parallel_starts: int = 1,
    cases: tuple[str, ...] = (),
) -> None:
    """Run the measurements that are missing from `out`, and print a table for each suite.

    Args:
        suites: Names in cases.py.
        repeats: The number of measurements in the main suite. The other suites make one.
        device: The learner's device.
        out: The CSV file, with one row per measurement. The figure is saved in the same directory.
        parallel_starts: How many processes import and compile at once. They are still timed one at a time.
        cases: Restrict the suites to these cases.
    """
    if not out.exists():
        out.write_text(",".join(["case", "contender", *COLUMNS]) + "\n")
    selected = {
        suite: {name: case for name, case in SUITES[suite].items() if name in (cases or [name])} for suite in suites
    }
    scheduled = dict.fromkeys(
        (name, contender, repeat)
        for suite in suites
        for repeat in range(repeats if suite == "main" else 1)
        for name, case in selected[suite].items()
        for contender in case.contenders
    )
    results = read_results(out)
    pending = [(name, contender) for name, contender, repeat in scheduled if repeat >= len(results[name, contender])]
    failures = []
    for start in range(0, len(pending), parallel_starts):
        failures += _run_measurements(pending[start : start + parallel_starts], device, out)
    for suite in suites:
        print(format_table(read_results(out), selected[suite]), end="\n\n")
    draw_figure(read_results(out), out.with_suffix(".png"))
    if failures:
        sys.exit(f"Failed measurements: {failures}")


def _run_measurements(measurements: list[tuple[str, str]], device: str, out: Path) -> list[tuple[str, str]]:
    """Start the processes together, time each in turn, and return the measurements that failed."""
    command = [sys.executable, str(Path(__file__).with_name("measure.py"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, *names, device, str(time.time())], **pipes) for names in measurements]
    logs, failures = [_read_until_ready(process) for process in processes], []
    for (case, contender), process, log in zip(measurements, processes, logs, strict=True):
        log += process.communicate("\n")[0]
        if process.returncode:
            print(f"{contender} failed on {case}:\n{log}", file=sys.stderr)
            failures.append((case, contender))
            continue
        values = json.loads(next(line for line in reversed(log.splitlines()) if line.startswith("{")))
        if len(processes) > 1:
            values.pop("first_update_seconds", None)  # The processes competed for the cores.
        print(f"{case}, {contender}:", {name: round(value, 1) for name, value in values.items()}, file=sys.stderr)
        with out.open("a", newline="") as file:
            cells = [f"{values[name]:.2f}" if name in values else "" for name in COLUMNS]
            csv.writer(file, lineterminator="\n").writerow([case, contender, *cells])
    return failures


def _read_until_ready(process: subprocess.Popen) -> str:
    log = ""
    while (line := process.stdout.readline()) and READY_MESSAGE not in line:
        log += line
    return log


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
