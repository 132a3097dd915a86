"""The kernel variants that only very large tensors select, run on small tensors."""

import pytest
import torch
import triton.language as tl

import minigrad as mg
from minigrad.kernels.indexing import scatter_strategy
from tests.kernels.helpers import KERNEL_MODULES, draw_index, use_small_radix_blocks
from tests.oracles import assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels


def patch_all_modules(patch_planner, name, value):
    modules = [module for module in KERNEL_MODULES if hasattr(module, name)]
    assert modules
    for module in modules:
        patch_planner(module, name, value)


@pytest.mark.parametrize(
    ("max_privatized_elements", "max_fixed_point_elements"),
    [(0, 0), (120, 0), (0, 120)],
    ids=["sorted", "privatized", "fixed point"],
)
def test_64_bit_offsets_and_wide_keys(kernel_device, patch_planner, max_privatized_elements, max_fixed_point_elements):
    patch_planner(scatter_strategy, "MAX_PRIVATIZED_ELEMENTS", max_privatized_elements)
    patch_planner(scatter_strategy, "MAX_FIXED_POINT_ELEMENTS", max_fixed_point_elements)
    patch_all_modules(patch_planner, "select_offset_dtype", lambda *_: tl.int64)
    patch_all_modules(patch_planner, "compute_key_shift", lambda index_count, row_count: index_count.bit_length())
    use_small_radix_blocks(patch_planner)
    index = draw_index("skewed", 2500, 30).to(kernel_device)

    def bind_ops(ops):
        def fn(x, index, weight):
            rows = ops.relu(ops.slice_rows(ops.gather_rows(x, index), 1, 2, dim=1))
            return rows, ops.gather_reduce(x, index[:9], index[9:18], 30, weight)

        return fn

    x, weight = create_sample((30, 4), torch.float32, kernel_device), create_sample((9,), torch.float32, kernel_device)
    assert_matches_torch(bind_ops(mg), bind_ops(mg.reference), x, index, weight)
