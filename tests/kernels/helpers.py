"""Index distributions, and small blocks that let the interpreter reach every kernel with few indices."""

import importlib
import pkgutil

import torch

from minigrad import kernels
from minigrad.kernels.indexing import scatter_atomic, scatter_strategy
from minigrad.kernels.segment import grouping

DISTRIBUTIONS = ["uniform", "skewed", "sorted", "equal"]
KERNEL_MODULES = [
    importlib.import_module(module.name) for module in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}.")
]


def draw_index(distribution, index_count, row_count):
    index = (torch.rand(index_count, dtype=torch.float64) ** (8 if distribution == "skewed" else 1) * row_count).long()
    return {"sorted": index.sort().values, "equal": torch.full((index_count,), row_count - 1)}.get(distribution, index)


def use_small_radix_blocks(patch_planner):
    """Radix sort any index of more than 64 elements."""
    patch_planner(grouping, "MERGE_CONFIGS", (grouping.SortConfig(64, block_bits=6, num_warps=1),))
    patch_planner(grouping, "RADIX_CONFIGS", (grouping.SortConfig(2**63, block_bits=9, num_warps=4),))
    patch_planner(grouping, "READ_TILE_SIZE", 256)
    patch_planner(grouping, "MAX_READERS", 4)


def use_small_atomic_blocks(patch_planner):
    """Select the ATOMIC or FIXED_POINT strategy for any number of narrow rows."""
    patch_planner(scatter_strategy, "MAX_PRIVATIZED_ELEMENTS", 0)
    patch_planner(scatter_strategy, "BLOCK_REDUCTION_INDEX_THRESHOLD", 0)
    for name, value in {"BLOCK_BITS": 6, "NUM_WARPS": 1, "MAX_TILE_COLUMNS": 4}.items():
        patch_planner(scatter_atomic, name, value)
