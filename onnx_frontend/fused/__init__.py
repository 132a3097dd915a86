"""The lowerings of the nodes that `rewrites/` creates. Each selects an implementation at run time."""
