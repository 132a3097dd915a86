"""Time the host overhead of a small call, and a cold start. Takes the options of `minigrad bench`."""

import sys

from minigrad.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "host", *sys.argv[1:]]))
