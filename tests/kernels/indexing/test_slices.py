import pytest
import torch

import minigrad as mg
from minigrad.kernels.indexing import slices
from tests.oracles import assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("sizes", [[5, 1, 0, 3], [4, 8]])
def test_narrow_fields_in_a_grid_of_several_periods(kernel_device, patch_planner, sizes):
    for name, value in {"BLOCK_SIZE": 16, "NARROW_BLOCK_SIZE": 32, "MIN_PERIOD_COUNT": 2}.items():
        patch_planner(slices, name, value)
    x = create_sample((7, 11, sum(sizes)), torch.float32, kernel_device)
    assert_matches_torch(lambda x: mg.split_rows(x, sizes, 2), lambda x: x.split(sizes, 2), x)
    assert_matches_torch(lambda x: mg.slice_rows(x, 2, 3, 2), lambda x: x[..., 2:5], x)
