"""The edge record of `gather_reduce`. This module imports no Triton, since the reference implementation shares it."""

from typing import NamedTuple

from torch import Tensor


class EdgeList(NamedTuple):
    """Directed edges `src[e] -> dst[e]`. The fields are consecutive arguments of the registered ops, in this order.

    The last four serve the gradient of a maximum or minimum, which counts column `c` of edge `e` only where
    `scale[e] * at_src[src[e], c] == at_dst[dst[e], c]`. The kernels recompute that mask instead of storing it.
    """

    src: Tensor  # [edge_count]
    dst: Tensor  # [edge_count]
    src_groups: Tensor | None = None  # `src` grouped by row (see `kernels/segment/grouping.py`), from an `IndexPlan`
    dst_groups: Tensor | None = None
    at_src: Tensor | None = None  # the input of the forward pass
    at_dst: Tensor | None = None  # its output
    scale: Tensor | None = None  # its edge weights
    reverse: bool = False  # whether the ends are swapped, so that `scale` multiplies `at_dst`

    def swap_ends(self) -> "EdgeList":
        """Return the same edges in the opposite direction."""
        return EdgeList(
            self.dst, self.src, self.dst_groups, self.src_groups, self.at_dst, self.at_src, self.scale, not self.reverse
        )
