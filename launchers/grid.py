"""Run an ablation: python launchers/grid.py --ablation quick. The same as `ssl3d grid`."""

import sys

from ssl3d.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "grid")
    main()
