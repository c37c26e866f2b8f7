"""Runs the learning benchmark's suites, each run pinned to its own cores, and appends the curves to a CSV table.

It can be restarted at any time: runs in the table are skipped, and tqc_torchrl's runs resume from their checkpoints.

    python recipes/benchmarks/learning.py final --work runs/learning
"""

import csv
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue

import tyro
from learning_suites import SUITES, Run

BENCHMARK_DIRECTORY = Path(__file__).parent
# Table columns with one value per evaluation, and the metrics.csv columns from which they are read.
CURVES = {"eval_frames": "frames", "returns": "eval_return", "successes": "eval_success", "drops": "drop_per_critic"}
COLUMNS = (*Run._fields, *CURVES)


def main(
    suites: tyro.conf.Positional[list[str]],
    work: Path,
    table: Path = BENCHMARK_DIRECTORY / "results_learning.csv",
    device: str = "cpu",
    cores_per_run: int = 1,
    envs: tuple[str, ...] = (),
    seeds: tuple[int, ...] = (),
) -> None:
    """Execute the suites' runs that are missing from the table.

    Args:
        suites: Names in learning_suites.py.
        work: The directory for runs and logs.
        table: The CSV file, with one row per run.
        device: The learner's device. Concurrent runs share a GPU.
        cores_per_run: The available cores divided by this is the number of concurrent runs.
        envs: Restrict the suites to these envs.
        seeds: Restrict the suites to these seeds.
    """
    if unknown := sorted(set(suites) - SUITES.keys()):
        sys.exit(f"Unknown suite {unknown[0]!r}; the suites are {', '.join(SUITES)}.")
    runs = list(dict.fromkeys(run for suite in suites for run in SUITES[suite]))
    runs = [run for run in runs if run.env in (envs or [run.env]) and run.seed in (seeds or [run.seed])]
    if not runs:
        sys.exit(f"The suites have no run with envs={envs} and seeds={seeds}.")
    work.mkdir(parents=True, exist_ok=True)
    if not table.exists():
        _append_row(table, COLUMNS)
    cores, free_cores = sorted(os.sched_getaffinity(0)), Queue[list[int]]()
    for first in range(0, len(cores) - cores_per_run + 1, cores_per_run):
        free_cores.put(cores[first : first + cores_per_run])

    def execute_run(run: Run) -> None:
        if run in read_table(table):
            return
        run_cores, run_directory = (
            free_cores.get(),
            work / "-".join(map(str, run)).translate(str.maketrans(" :/", "___")),
        )
        try:
            with Path(f"{run_directory}.log").open("a") as log:
                script = BENCHMARK_DIRECTORY / "learning_run.py"
                command = ["taskset", "-c", ",".join(map(str, run_cores)), sys.executable, script]
                subprocess.run([*command, *map(str, run), run_directory, device], stdout=log, stderr=log, check=True)
        finally:
            free_cores.put(run_cores)
        _append_row(table, (*run, *_read_results(run_directory)))
        print(*run, "returns", *read_table(table)[run]["returns"], flush=True)

    with ThreadPoolExecutor(free_cores.qsize()) as pool:
        list(pool.map(execute_run, runs))


def read_table(table: Path) -> dict[Run, dict[str, list[float]]]:
    with table.open() as file:
        return {
            Run(row["setting"], row["env"], int(row["frames"]), int(row["seed"])): {
                name: [float(value) for value in row[name].split()] for name in CURVES
            }
            for row in csv.DictReader(file)
        }


def _read_results(run_directory: Path) -> list[str]:
    with (run_directory / "metrics.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["eval_return"]]
    cells = [[float(row[name]) for row in rows if row.get(name)] for name in CURVES.values()]
    return [" ".join(f"{round(value, 2):g}" for value in cell) for cell in cells]


def _append_row(table: Path, row: tuple) -> None:
    with table.open("a", newline="") as file:
        csv.writer(file, lineterminator="\n").writerow(row)


if __name__ == "__main__":
    tyro.cli(main)
