"""Time the gathers. Takes the options of `minigrad bench`."""

import sys

from minigrad.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "gather", *sys.argv[1:]]))
