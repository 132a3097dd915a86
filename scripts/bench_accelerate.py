"""Time `mg.accelerate()` and `mg.nn` against PyTorch. See `minigrad.bench.training`."""

from minigrad.bench.training import main

if __name__ == "__main__":
    main()
