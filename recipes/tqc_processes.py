"""Four envs in two worker processes. Add --asynchronous to collect while the learner updates."""

import sys

from tqc_torchrl.cli import main

if __name__ == "__main__":
    main(["train", "--collector", "process", "--workers", "2", "--num-envs", "4", *sys.argv[1:]])
