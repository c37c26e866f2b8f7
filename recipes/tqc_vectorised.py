"""Eight envs in this process. Any flag of `tqc train` may follow."""

import sys

from tqc_torchrl.cli import main

if __name__ == "__main__":
    main(["train", "--num-envs", "8", *sys.argv[1:]])
