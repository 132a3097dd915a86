"""Time the elementwise ops and slices. Takes the options of `minigrad bench`."""

import sys

from minigrad.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "elementwise", *sys.argv[1:]]))
