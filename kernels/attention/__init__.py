"""Tiled attention kernels, forward and backward."""
