"""Device functions that search and update the sum tree of a prioritized replay buffer. See `ReplayStorage.tree`."""

from typing import NamedTuple

import triton
import triton.language as tl

from minigrad.kernels.replay import storage
from minigrad.kernels.runtime.launch import Multiple

ALPHA, BETA, EPS, MAX_PRIORITY = map(tl.constexpr, storage.SETTINGS)
FANOUT = tl.constexpr(storage.FANOUT)


class LevelArgument(NamedTuple):
    """A `TreeLevel` with alignment hints on its offsets."""

    sums_offset: Multiple
    minima_offset: Multiple
    node_count: int


def build_level_arguments(layout: storage.StorageLayout) -> tuple[LevelArgument, ...]:
    """Return the kernel argument `levels`, from the leaves to the root."""
    return tuple(
        LevelArgument(Multiple(sums_offset, storage.FANOUT), Multiple(minima_offset, storage.FANOUT), node_count)
        for sums_offset, minima_offset, node_count in layout.levels
    )


@triton.jit
def compute_power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Return `base ** exponent` for `base >= 0`, with `0 ** 0 == 1`."""
    return tl.exp(tl.where(exponent == 0, 0.0, exponent * tl.log(base)))


@triton.jit
def store_priorities(
    tree_ptr: tl.tensor,
    priorities_ptr: tl.tensor,
    levels: tl.tuple,
    slot: tl.tensor,
    priority: tl.tensor,
    mask: tl.tensor,
) -> None:
    """Store the priority and the leaf of each `slot`. The caller recomputes the ancestors."""
    mass = compute_power(priority.to(tl.float64) + tl.load(tree_ptr + EPS), tl.load(tree_ptr + ALPHA))
    tl.store(priorities_ptr + slot, priority, mask=mask)
    tl.store(tree_ptr + levels[0].sums_offset + slot, mass, mask=mask)


@triton.jit
def recompute_nodes(
    tree_ptr: tl.tensor, levels: tl.tuple, node: tl.tensor, mask: tl.tensor, LEVEL: tl.constexpr
) -> None:
    """Recompute each `node` of `LEVEL` from its children. Loads bypass L1, since other programs write the children."""
    children = node[:, None] * FANOUT + tl.arange(0, FANOUT)[None, :]
    sums = tl.load(tree_ptr + levels[LEVEL - 1].sums_offset + children, mask=mask[:, None], cache_modifier=".cg")
    minima = sums
    if LEVEL > 1:
        minima = tl.load(
            tree_ptr + levels[LEVEL - 1].minima_offset + children, mask=mask[:, None], cache_modifier=".cg"
        )
    tl.store(tree_ptr + levels[LEVEL].sums_offset + node, tl.sum(sums, 1), mask=mask)
    tl.store(
        tree_ptr + levels[LEVEL].minima_offset + node, tl.min(tl.where(minima > 0, minima, float("inf")), 1), mask=mask
    )


@triton.jit
def recompute_ancestors(tree_ptr: tl.tensor, levels: tl.tuple, first: tl.tensor, count: tl.tensor) -> None:
    """In one program, recompute the ancestors of the `count` slots from `first` on, which may wrap around."""
    for level in tl.static_range(1, len(levels)):
        first, count, node_count = first // FANOUT, count // FANOUT, levels[level].node_count
        end = tl.minimum(count + 3, node_count)  # a partly covered node at each end, and one at the wraparound
        start = end * 0
        while start < end:
            offset = start + tl.arange(0, 64)
            node = tl.where(first + offset < node_count, first + offset, first + offset - node_count)
            recompute_nodes(tree_ptr, levels, node, offset < end, level)
            start += 64
        tl.debug_barrier()


@triton.jit
def is_distribution_invalid(tree_ptr: tl.tensor, levels: tl.tuple) -> tl.tensor:
    """Return whether the total mass is zero, or `beta` is negative or not finite."""
    beta = tl.load(tree_ptr + BETA)
    return ~((tl.load(tree_ptr + levels[len(levels) - 1].sums_offset) > 0) & (beta >= 0) & (beta < float("inf")))


@triton.jit
def search_tree(tree_ptr: tl.tensor, levels: tl.tuple, random_bits: tl.tensor) -> tl.tensor:
    """Return a slot for each uniform 63-bit integer in `random_bits`, with probability proportional to its mass.

    At each level the search takes the last child with a nonzero mass whose exclusive prefix sum is at most `target`,
    so a rounding error cannot select an empty slot.
    """
    target = (random_bits >> 10).to(tl.float64) * 2.0**-53 * tl.load(tree_ptr + levels[len(levels) - 1].sums_offset)
    node, child = tl.full(random_bits.shape, 0, tl.int64), tl.arange(0, FANOUT)[None, :]
    for level in tl.static_range(len(levels) - 2, -1, -1):
        masses = tl.load(tree_ptr + levels[level].sums_offset + (node[:, None] * FANOUT + child))
        prefix_sums = tl.cumsum(masses, 1) - masses
        is_candidate = (masses > 0) & (prefix_sums <= target[:, None])
        node = node * FANOUT + tl.max(tl.where(is_candidate, child, 0), 1)
        target -= tl.max(tl.where(is_candidate, prefix_sums, 0.0), 1)
    return node


@triton.jit
def compute_importance_weights(tree_ptr: tl.tensor, levels: tl.tuple, slot: tl.tensor) -> tl.tensor:
    """Return `(minimum nonzero mass / mass of slot) ** beta` as float32."""
    min_mass = tl.load(tree_ptr + levels[len(levels) - 1].minima_offset)
    ratio = min_mass / tl.load(tree_ptr + levels[0].sums_offset + slot)
    return compute_power(ratio, tl.load(tree_ptr + BETA)).to(tl.float32)
