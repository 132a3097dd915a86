"""Gather, scatter, slice and gather-reduce kernels."""
