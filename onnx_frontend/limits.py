"""Limits on the time and memory that loading an untrusted file can take."""

MAX_NESTING_DEPTH = 24
"""The maximum depth of nested subgraphs, and of nested function calls."""

MAX_INLINED_NODES = 500_000
"""The maximum number of nodes that the calls of model-local functions may expand to."""

MAX_FOLDED_ELEMENTS = 16
"""The maximum number of elements in an input or output of constant folding."""
