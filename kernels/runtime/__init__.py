"""Shared kernel infrastructure: launching, strided iteration, index addressing and index errors."""
