"""`python -m tqc_torchrl`, which behaves as the `tqc` command."""

import os
import sys

if __name__ == "__main__":
    # `python -m` puts the working directory first on sys.path. Keep it only if this package was found there.
    if not sys.flags.safe_path and sys.path[0] != os.path.dirname(os.path.dirname(__file__)):
        del sys.path[0]

    from tqc_torchrl.cli import main

    main()
