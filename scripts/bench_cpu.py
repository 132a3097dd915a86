"""Time each op on the CPU against PyTorch. See `minigrad.bench.cpu`."""

from minigrad.bench.cpu import main

if __name__ == "__main__":
    main()
