"""The kernels and the storage layout of `ReplayBuffer`."""
