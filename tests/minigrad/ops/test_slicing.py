import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.oracles import (
    DTYPES,
    LAYOUTS,
    apply_layout,
    assert_equal,
    assert_matches_torch,
    create_sample,
    run_with_gradients,
)

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize(("start", "length"), [(0, 1), (2, 3), (0, 6), (np.int64(5), 1)])
def test_a_slice_is_a_contiguous_copy(ops, device, start, length):
    x = torch.randn(6, 4, device=device)
    assert_matches_torch(lambda x: ops.slice_rows(x, start, length), lambda x: x[start : start + length], x)
    assert ops.slice_rows(x, start, length).untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@pytest.mark.parametrize(
    ("start", "length", "error", "name"),
    [
        (4, 3, IndexError, "length"),
        (-1, 2, IndexError, "start"),
        (0, 0, ValueError, "length"),
        (1.5, 2, TypeError, "start"),
    ],
)
def test_an_invalid_slice_names_its_argument(ops, device, start, length, error, name):
    with pytest.raises(error, match=f"slice_rows: {name}"):
        ops.slice_rows(torch.ones(6, 4, device=device), start, length)


@pytest.mark.parametrize("sizes", [[2, 3], [7, -1], [], 3, [1.5, 4.5]])
def test_invalid_sizes(ops, device, sizes):
    with pytest.raises((TypeError, ValueError), match="sizes"):
        ops.split_rows(torch.ones(6, 4, device=device), sizes)


def test_a_loss_through_a_slice(ops, device):
    w, x, target = torch.randn(3, 2), torch.randn(6, 4), torch.randn(3, 4)

    def compute_loss(w, x, target):
        return F.mse_loss(w @ ops.slice_rows(x, 2, 2), target)

    inputs = w.to(device), x.to(device), target.to(device)
    assert mg.gradcheck(compute_loss, inputs)
    assert_equal(run_with_gradients(compute_loss, *inputs)[2][[0, 1, 4, 5]], torch.zeros(4, 4))
    assert_matches_torch(compute_loss, lambda w, x, t: F.mse_loss(w @ x[2:4], t), *inputs, rtol=0, atol=1e-5)


@given(st.lists(st.sampled_from([0, 1, 3, 8]), min_size=1, max_size=4), st.sampled_from(DTYPES), st.data())
def test_split_matches_pytorch(ops, device, sizes, dtype, data):
    shape = data.draw(st.lists(st.sampled_from([0, 1, 2, 16, 70]), max_size=2))
    dim = data.draw(st.integers(0, len(shape)))
    x = apply_layout(
        create_sample([*shape[:dim], sum(sizes), *shape[dim:]], dtype, device), data.draw(st.sampled_from(LAYOUTS))
    )
    assert_matches_torch(lambda x: ops.split_rows(x, sizes, dim - x.ndim), lambda x: x.split(sizes, dim), x)
    assert all(part.is_contiguous() for part in ops.split_rows(x, sizes, dim))


def test_unused_outputs_get_zero_gradients(ops, device):
    x = torch.ones(6, 2, device=device, requires_grad=True)
    ops.split_rows(x, [1, 0, 2, 3])[2].sum().backward()
    assert_equal(x.grad[:, 0], [0, 1, 1, 0, 0, 0])


def test_more_outputs_than_one_launch_supports(ops, device):
    x = torch.randn(35, 2, device=device)
    assert_matches_torch(lambda x: ops.split_rows(x, [1] * 35), lambda x: x.split(1), x)


def test_a_packed_batch(ops, device):
    packed = torch.randn(20, 6, device=device)
    obs, act, reward = ops.split_rows(ops.gather_rows(packed, [19, 0, 7, 7]), [3, 2, 1], dim=1)
    assert_equal(torch.cat([obs, act, reward], 1), packed[[19, 0, 7, 7]])
    assert (obs.shape, act.shape, reward.shape) == ((4, 3), (4, 2), (4, 1))
