"""Kills a run in ./run 50 times, and prints the number of staging files after each kill. Arguments are `train`'s flags.

Each command is forked from this process, so the imports, which take several seconds, run only once.
"""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch._dynamo  # noqa: F401  (the optimizers import it on first use)

import tqc_torchrl.training.builders  # noqa: F401
from tqc_torchrl.cli import main


def run_command(arguments, output_descriptor):
    os.dup2(output_descriptor, sys.stdout.fileno())
    main(arguments)


if __name__ == "__main__":
    generator = random.Random(0)
    for kill_index in range(50):
        arguments = ["resume", "run"] if kill_index else ["train", *sys.argv[1:], "--out", "run"]
        read_descriptor, write_descriptor = os.pipe()
        process = multiprocessing.get_context("fork").Process(target=run_command, args=(arguments, write_descriptor))
        process.start()
        os.close(write_descriptor)
        with open(read_descriptor) as output:
            assert output.readline().startswith("Training on"), f"command {kill_index} failed"
            time.sleep(generator.uniform(0, 0.15))
            deadline = time.monotonic() + 2 * (kill_index % 2)  # Every other kill waits for a save to begin.
            while time.monotonic() < deadline and not any(Path("run/checkpoints").glob("*.partial")):
                pass
            process.kill()
            process.join()
        print(len(list(Path("run").rglob("*.partial"))), flush=True)
