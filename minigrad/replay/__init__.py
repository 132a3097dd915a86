"""`ReplayBuffer`, a ring buffer for reinforcement learning whose state is on the device."""
