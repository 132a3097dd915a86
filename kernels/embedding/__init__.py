"""Embedding table kernels."""
