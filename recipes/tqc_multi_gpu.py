"""The learner on one GPU, and a collector worker on each of two others.

Without them, try: --device cpu --collector-devices cpu cpu
"""

import sys

from tqc_torchrl.cli import main

if __name__ == "__main__":
    devices = ["--device", "cuda:0", "--collector-devices", "cuda:1", "cuda:2"]
    main(["train", "--collector", "process", *devices, "--num-envs", "8", *sys.argv[1:]])
