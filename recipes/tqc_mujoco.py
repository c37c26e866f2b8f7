"""Train TQC on a Gymnasium MuJoCo task. This is `tqc train`: see --help for the flags.

python recipes/tqc_mujoco.py --env Hopper-v5 --preset paper --frames 1e6 --out runs/hopper
"""

import sys

from tqc_torchrl.cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
