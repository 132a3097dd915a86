"""The segmented reduction, with chunks small enough for the interpreter."""

import pytest
import torch

import minigrad as mg
from minigrad.kernels.indexing import scatter, scatter_strategy
from minigrad.kernels.segment import reduce_launch
from tests import oracles
from tests.oracles import REDUCTIONS, assert_equal, create_sample

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("width", [1, 12])
def test_segments_that_cross_lanes_and_chunks(kernel_device, patch_planner, reduce, width):
    patch_planner(scatter_strategy, "BLOCK_REDUCTION_INDEX_THRESHOLD", 2**30)
    patch_planner(scatter, "REWRITE_BASE_BYTES", 0)
    patch_planner(reduce_launch, "MAX_SINGLE_CHUNK_ENTRIES", 0)
    patch_planner(reduce_launch, "NUM_WARPS", 1)
    patch_planner(reduce_launch, "MAX_PROGRAMS", 5)
    lengths = torch.tensor([3, 0, 5, 8, 1, 700, 0, 0, 1, 16, 300, 2, 9, 0])
    index = torch.repeat_interleave(lengths)[torch.randperm(int(lengths.sum()))].to(kernel_device)
    x = create_sample((14, width), torch.float32, kernel_device)
    updates = create_sample((len(index), width), torch.float32, kernel_device)
    updates = {"mul": torch.where(updates < 0, -1.0, 1.0), "max": torch.randn_like(updates)}.get(reduce, updates)
    assert_equal(mg.scatter_rows(x, index, updates, reduce), oracles.scatter_nd(x, index[:, None], updates, reduce))
