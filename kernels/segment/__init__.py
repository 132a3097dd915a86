"""Sorting an index, and reducing each segment of equal indices in a fixed order."""
