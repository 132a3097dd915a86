"""Time the replay buffer against TorchRL's (`pip install torchrl`), and a DQN step against torch.compile."""

from minigrad.bench.replay import main

if __name__ == "__main__":
    main()
