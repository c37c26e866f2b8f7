"""Two workers on a Ray that you have started, with `ray start --head`. Any flag of `tqc train` may follow."""

import sys

from tqc_torchrl.cli import main

if __name__ == "__main__":
    main(["train", "--collector", "ray", "--workers", "2", "--num-envs", "4", *sys.argv[1:]])
