"""Benchmarks on batched simulators. Each measurement runs in its own process, one at a time, and is appended to a CSV.

python recipes/benchmarks/simulators.py --device cuda --fasttd3 path/to/FastTD3

Stages: `overhead` times an iteration without its simulator and updates, `throughput` compares frames per second
with a clone of FastTD3 at its settings, and `learning` compares curves with Playground's tuned PPO and SAC.
On a CPU, each process is pinned to one core and is timed in CPU seconds, which other load does not inflate.
"""

import csv
import json
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro


@dataclass(frozen=True)
class Options:
    device: Literal["cpu", "cuda"] = "cuda"
    stages: tuple[Literal["overhead", "throughput", "learning"], ...] = ("overhead", "throughput", "learning")
    tasks: tuple[str, ...] = ("CheetahRun", "WalkerRun", "HumanoidRun")
    """Playground tasks. `throughput` uses the first; "synthetic" needs no simulator package."""
    contenders: tuple[str, ...] = ("tqc", "sac", "ppo", "fasttd3")
    seeds: tuple[int, ...] = (0,)
    env_counts: tuple[int, ...] = (1_024, 4_096, 16_384)
    """For `overhead`."""
    seconds: float = float("inf")
    """A learning run stops at its first evaluation after this much training time."""
    tqc_settings: str = "{}"
    """JSON settings that replace those of the parallel preset in `overhead` and `learning`."""
    fasttd3: Path | None = None
    """A clone of github.com/younggyoseo/FastTD3."""
    output_directory: Path = Path(__file__).parent


def list_jobs(options: Options, stage: str) -> Iterator[dict[str, Any]]:
    """Yields the keyword arguments of the functions in simulator_runs.py."""
    if stage == "overhead":
        yield from ({"env_count": count, "settings": json.loads(options.tqc_settings)} for count in options.env_counts)
    elif stage == "throughput":
        for name in [name for name in ("tqc", "fasttd3") if name in options.contenders]:
            if name == "fasttd3" and options.fasttd3 is None:
                print("Skipping FastTD3, which needs --fasttd3.")
            else:
                yield {"contender": name, "task": options.tasks[0], "clone": str(options.fasttd3)}
    else:
        limits = {"seconds": options.seconds, "settings": json.loads(options.tqc_settings)}
        for task in options.tasks:
            for seed in options.seeds:
                names = [name for name in ("tqc", "sac", "ppo") if name in options.contenders]
                yield from ({"contender": name, "task": task, "seed": seed} | limits for name in names)


def append_row(path: Path, row: dict[str, Any]) -> None:
    is_new = not path.exists()
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, list(row), lineterminator="\n")
        if is_new:
            writer.writeheader()
        writer.writerow(row)


def main(options: Options) -> None:
    options.output_directory.mkdir(parents=True, exist_ok=True)
    failed_count = 0
    for stage in options.stages:
        for job in list_jobs(options, stage):
            script = Path(__file__).with_name("simulator_runs.py")
            command = [sys.executable, str(script), stage, json.dumps(job | {"device": options.device})]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                for line in process.stdout or ():
                    if line.startswith("{"):
                        print(stage, line, end="", flush=True)
                        append_row(options.output_directory / f"results_simulator_{stage}.csv", json.loads(line))
            failed_count += bool(process.returncode)
    if failed_count:
        sys.exit(f"{failed_count} measurements failed.")


if __name__ == "__main__":
    main(tyro.cli(Options, description=__doc__))
