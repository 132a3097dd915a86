"""Implementations composed of PyTorch ops, which `minigrad.reference` exposes."""
