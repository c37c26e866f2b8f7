"""Measures a group of agents with one batched update, and with separate processes.

    python recipes/benchmarks/agents.py --agents 32 --config.device cuda
    python recipes/benchmarks/agents.py --agents 3 --config.device cpu --config.frames 6000

It prints the wall time, start-up included, and the updates per second summed over agents, fitted between 20% and
90% of all updates.
"""

import csv
import tempfile
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import tyro

from tqc_torchrl.config.schema import TQCConfig
from tqc_torchrl.training.sweep import train_sweep

DEFAULT_CONFIG = TQCConfig(frames=21_000, random_frames=1_000, eval_episodes=0, quiet=True)
POLL_SECONDS = 0.1


def count_updates(directory: Path) -> int:
    total = 0
    for path in directory.glob("*/metrics.csv"):
        total += max((int(row["updates"] or 0) for row in csv.DictReader(path.read_text().splitlines())), default=0)
    return total


def measure_group(config: TQCConfig, agent_count: int, batch_agents: bool) -> tuple[float, float]:
    """Return the wall time in seconds, and the steady updates per second."""
    first_time_by_count: dict[int, float] = {}
    is_done, start = threading.Event(), time.monotonic()
    with tempfile.TemporaryDirectory() as directory:

        def record_progress() -> None:
            while not is_done.wait(POLL_SECONDS):
                first_time_by_count.setdefault(count_updates(Path(directory)), time.monotonic())

        (thread := threading.Thread(target=record_progress)).start()
        try:
            train_sweep(replace(config, out=directory), seeds=range(agent_count), batch_agents=batch_agents)
        finally:
            is_done.set()
            thread.join()
        seconds, total = time.monotonic() - start, count_updates(Path(directory))
    counts = [count for count in first_time_by_count if 0.2 * total <= count <= 0.9 * total]
    return seconds, np.polyfit([first_time_by_count[c] for c in counts], counts, 1)[0] if len(counts) > 1 else np.nan


def main(
    agents: int = 32,
    modes: tuple[Literal["batched", "separate"], ...] = ("batched", "separate"),
    config: TQCConfig = DEFAULT_CONFIG,
) -> None:
    for mode in modes:
        seconds, rate = measure_group(config, agents, batch_agents=mode == "batched")
        print(f"{agents} agents, {config.preset}, {mode}: {seconds:,.0f} s in all, {rate:,.0f} updates/s", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
