"""Time the indexed reductions: gradients, scatters and gather_reduce. Takes the options of `minigrad bench`."""

import sys

from minigrad.cli import main

if __name__ == "__main__":
    sys.exit(main(["bench", "gradient", "plan", "scatter", "graph", *sys.argv[1:]]))
