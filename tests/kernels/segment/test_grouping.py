"""The block sort, the merge and the radix sort, against a stable argsort."""

import numpy as np
import pytest
import torch

from minigrad.kernels.indexing.scatter import group_index
from minigrad.kernels.segment import grouping
from tests.kernels.helpers import DISTRIBUTIONS, draw_index, use_small_radix_blocks
from tests.oracles import assert_equal

pytestmark = pytest.mark.kernels


def assert_groups_correct(index, row_count, device):
    groups = group_index(index.to(device), (row_count,), "gather_rows", 0).cpu()
    entries = groups[: 8 * len(index)].view(torch.int64)
    occupancy = groups[grouping.align_workspace_size(8 * len(index)) :][:row_count]
    order = torch.from_numpy(np.argsort(index.numpy(), kind="stable"))
    assert_equal(entries, index[order] << 32 | order)
    assert_equal(occupancy, torch.zeros(row_count, dtype=torch.uint8).index_fill(0, index, 1))


@pytest.mark.parametrize(
    ("index_count", "row_count"),
    [(0, 5), (1, 1), (64, 9), (512, 9), (513, 40_000), (1025, 2), (2049, 700), (1100, 2**22 + 1)],
)
def test_block_sort_and_merge(kernel_device, index_count, row_count):
    assert_groups_correct(draw_index("uniform", index_count, row_count), row_count, kernel_device)


@pytest.mark.parametrize(
    ("distribution", "row_count"),
    [("uniform", 1), ("uniform", 16), ("skewed", 200), ("equal", 200), ("sorted", 200), ("uniform", 3000)],
)
def test_radix_passes(kernel_device, patch_planner, distribution, row_count):
    use_small_radix_blocks(patch_planner)
    patch_planner(grouping, "MAX_DIGIT_BITS", 4)
    assert_groups_correct(draw_index(distribution, 1500, row_count), row_count, kernel_device)


@pytest.mark.parametrize("position", [1, 256, 1024, 1499])
def test_radix_sort_detects_a_single_descent(kernel_device, patch_planner, position):
    use_small_radix_blocks(patch_planner)
    index = torch.full((1500,), 3)
    index[position:] = 2
    assert_groups_correct(index, 4, kernel_device)


@pytest.mark.gpu
@pytest.mark.parametrize("index_count", [8193, 32_768, 65_536, 65_537, 500_000, 3_000_001])
def test_default_block_sizes(device, index_count):
    for row_count in (8, 50_257, 2**24):
        for distribution in DISTRIBUTIONS:
            assert_groups_correct(draw_index(distribution, index_count, row_count), row_count, device)


def test_entries_of_more_than_63_bits_raise():
    with pytest.raises(ValueError, match="too many"):
        grouping.compute_key_shift(2**32, 2**32)
