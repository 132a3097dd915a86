"""The sums that generated kernels compute for the gradients of broadcast operands."""

import pytest
import torch

import minigrad as mg
from tests.oracles import assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(
    ("shape", "low_shape", "high_shape"),
    [
        ((9, 301), (9, 1), (301,)),
        ((3, 1025), (3, 1), ()),
        ((2, 1024), (2, 1), (2, 1)),
        ((2, 3, 700), (3, 1), (2, 1, 1)),
    ],
)
def test_the_gradient_of_a_broadcast_column_is_summed_by_blocks(kernel_device, shape, low_shape, high_shape):
    x, low, high = (create_sample(size, torch.float32, kernel_device) for size in (shape, low_shape, high_shape))
    assert_matches_torch(mg.clamp, torch.clamp, x, -low.abs(), high.abs() + 1)
    assert_matches_torch(mg.minimum, torch.minimum, x.transpose(0, -1), low.expand(*shape[:-1], 1).transpose(0, -1))


def test_final_sums_share_a_launch(kernel_device):
    def fn(x, row, plane, scale):
        return (x * row + plane) * scale * 3

    inputs = [create_sample(shape, torch.float64, kernel_device) for shape in [(40, 3, 20), (20,), (3, 20), ()]]
    assert_matches_torch(mg.fuse(fn), fn, *inputs)
