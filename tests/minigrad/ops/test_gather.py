import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad import indexing
from tests import oracles
from tests.oracles import DTYPES, LAYOUTS, apply_layout, assert_equal, assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels
shapes = st.lists(st.sampled_from([1, 2, 3, 8]), min_size=1, max_size=3)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_of_every_dtype(ops, device, dtype):
    index = torch.tensor([[5, 0, -1], [2, 2, -6]], device=device)
    assert_matches_torch(ops.gather_rows, lambda x, i: x[i], create_sample((6, 8), dtype, device), index)


@given(shapes, st.lists(st.integers(0, 4), max_size=2), st.sampled_from(LAYOUTS), st.booleans())
def test_rows_of_any_shape_and_layout(ops, device, shape, index_shape, layout, is_int32):
    x = apply_layout(create_sample(shape, torch.float32, device), layout)
    index = torch.randint(-shape[0], shape[0], index_shape, dtype=torch.int32 if is_int32 else torch.int64)
    assert_matches_torch(ops.gather_rows, lambda x, i: x[i.long()], x, apply_layout(index.to(device), layout))


@given(shapes, st.data())
def test_gather_nd_matches_the_oracle(ops, device, shape, data):
    batch = data.draw(st.integers(0, len(shape) - 1))
    length = data.draw(st.integers(1, len(shape) - batch))
    outer = shape[:batch] + data.draw(st.lists(st.integers(0, 4), max_size=2))
    layout = data.draw(st.sampled_from(LAYOUTS))
    indices = torch.stack([torch.randint(-n, n, outer) for n in shape[batch : batch + length]], -1).to(device)
    x, indices = apply_layout(create_sample(shape, torch.float32, device), layout), apply_layout(indices, layout)
    # Gathering the flat indices gives the source of every value, and so the destination of every gradient.
    sources = oracles.gather_nd(torch.arange(x.numel()).view(shape), indices, batch)
    assert_matches_torch(lambda x: ops.gather_nd(x, indices, batch), lambda x: x.flatten()[sources], x)


def test_tuples_read_planes_rows_or_elements(ops, device):
    data = torch.arange(24.0, device=device).view(2, 3, 4)
    assert_equal(ops.gather_nd(data, [[1], [1]]), data[[1, 1]])
    assert_equal(ops.gather_nd(data, [[1, 2], [0, -1]]), [[20, 21, 22, 23], [8, 9, 10, 11]])
    assert_equal(ops.gather_nd(data, [[1, 2, 3], [1, 2, 3]]), [23, 23])
    assert_equal(ops.gather_nd(torch.tensor([[1, 2], [3, 4]], device=device), [[1], [0]], batch_dims=1), [2, 3])


@given(shapes, st.sampled_from(LAYOUTS), st.data())
def test_index_select_and_gather(ops, device, shape, layout, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    x = apply_layout(create_sample(shape, torch.float32, device), layout)
    index = torch.randint(0, shape[dim], (data.draw(st.integers(0, 5)),), device=device)
    assert_matches_torch(lambda x, i: ops.index_select(x, dim, i), lambda x, i: x.index_select(dim, i), x, index)
    index_shape = [data.draw(st.integers(1, size)) for size in shape]
    index_shape[dim] = 5
    index = apply_layout(torch.randint(0, shape[dim], index_shape, device=device), layout)
    assert_matches_torch(lambda x, i: ops.gather(x, dim, i), lambda x, i: x.gather(dim, i), x, index)


@pytest.mark.parametrize("columns", [8, 5])
def test_gather_with_an_expanded_index(ops, device, columns):
    index = torch.tensor([3, 0, 3], device=device)[:, None].expand(3, columns)
    x = create_sample((4, 8), torch.float32, device)
    assert_matches_torch(lambda x, i: ops.gather(x, 0, i), lambda x, i: x.gather(0, i), x, index)


def test_onnx_ops_wrap_negative_indices(device):
    x = torch.arange(6.0, device=device).view(2, 3)
    assert_equal(indexing.take(x, [[-1], [0]], 1), [[[2], [0]], [[5], [3]]])
    assert_equal(indexing.take_along(x, [[-1], [0]], 1), [[2], [3]])
    assert_equal(indexing.scatter_along(x, [[-1], [0]], x[:, 1:2], 1, "add"), [[0, 1, 3], [7, 4, 5]])


def test_empty_and_zero_dimensional(ops, device):
    zero, empty_index = torch.tensor(0, device=device), torch.zeros(0, dtype=torch.int64, device=device)
    scalar, ones = torch.tensor(2.0, device=device), torch.ones(3, 2, device=device)
    for x, index in [
        (ones, zero),
        (ones, empty_index),
        (ones[:0], empty_index),
        (ones[:, :0], zero[None]),
        (ones[0], zero),
    ]:
        assert_matches_torch(ops.gather_rows, lambda x, i: x[i], x, index)
    for x in (scalar, ones[0]):
        assert_matches_torch(lambda x, i: ops.index_select(x, 0, i), lambda x, i: x.index_select(0, i), x, zero)
        assert_matches_torch(lambda x, i: ops.gather(x, 0, i), lambda x, i: x.gather(0, i), x, zero)
    assert ops.gather(ones, 0, empty_index).shape == (0,)


def test_broadcast_data_and_the_gradient_of_a_sum(ops, device):
    row = torch.arange(4.0, device=device, requires_grad=True)
    ops.gather_rows(row.expand(5, 4), [1, 1, 4]).sum().backward()
    assert_equal(row.grad, [3, 3, 3, 3])


def test_outputs_do_not_alias_inputs(ops, device):
    x = torch.zeros(3, 2, device=device, requires_grad=True)
    ops.gather_rows(x, [0, 1, 2]).add_(1).sum().backward()
    assert_equal(x, torch.zeros(3, 2))
    assert_equal(x.grad, torch.ones(3, 2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x, i: ops.gather_rows(x, i([0, 2])), "gather_rows: index 2 .* size 2"),
        (lambda ops, x, i: ops.gather_rows(x, i([-3])), "gather_rows: index -3 .* size 2"),
        (lambda ops, x, i: ops.gather_rows(x, i([2**32])), "index 4294967296"),
        (lambda ops, x, i: ops.gather_rows(x[:0], i([0])), "gather_rows: .* size 0"),
        (lambda ops, x, i: ops.gather_rows(x[:, :0], i([2])), "gather_rows: index 2"),
        (lambda ops, x, i: ops.gather_nd(x, i([[0, 2]])), "gather_nd: index 2 .* dimension 1 with size 2"),
        (lambda ops, x, i: ops.scatter_nd(x, i([[0, 2]]), x[0, :1]), "scatter_nd: index 2 .* dimension 1"),
        (lambda ops, x, i: ops.scatter_rows(x, i([1, 7]), x, "add"), "scatter_rows: index 7"),
        (lambda ops, x, i: ops.index_select(x, 0, i([-1])), "index_select: index -1"),
        (lambda ops, x, i: ops.index_add(x, 1, i([0, -1]), x), "index_add: index -1"),
        (lambda ops, x, i: ops.gather(x, 1, i([[-1]])), "gather: index -1"),
        (lambda ops, x, i: ops.scatter_add(x, 1, i([[2]]), x), "scatter_add: index 2"),
        (lambda ops, x, i: ops.embedding(i([-1]), x), "embedding: index -1"),
        (lambda ops, x, i: ops.gather_reduce(x, i([2]), i([0]), 5), "gather_reduce: index 2 .* size 2"),
        (lambda ops, x, i: ops.gather_reduce(x, i([0]), i([5]), 5), "gather_reduce: index 5 .* size 5"),
        (lambda ops, x, i: mg.IndexPlan(i([0, 4]), 4), "IndexPlan: index 4 .* size 4"),
    ],
)
def test_an_index_error_names_the_index_and_leaves_the_device_usable(ops, device, call, message):
    x = torch.ones(2, 2, device=device)
    with mg.checked(), pytest.raises(IndexError, match=message):
        call(ops, x, lambda values: torch.tensor(values, device=device))
    assert_equal(ops.gather_rows(x, [1]), [[1, 1]])


def test_an_index_on_the_host_is_checked_there(ops, device):
    with pytest.raises(IndexError, match="index 3"):
        ops.gather_rows(torch.ones(2, device=device), torch.tensor([3]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, i: mg.gather_rows(x, i.float()), TypeError, "int32 or int64"),
        (lambda x, i: mg.gather_rows(x, i.bool()), TypeError, "int32 or int64"),
        (lambda x, i: mg.gather_rows([1, 2], i), TypeError, "must be a tensor"),
        (lambda x, i: mg.gather_rows(x[0, 0], i), IndexError, "0 dimensions"),
        (lambda x, i: mg.gather_nd(x, i), ValueError, "1 to 2 components"),
        (lambda x, i: mg.gather_nd(x, i[:, None], 1), ValueError, "batch dimensions"),
        (lambda x, i: mg.gather_nd(x, i[:, None], 2), ValueError, "batch_dims"),
        (lambda x, i: mg.index_select(x, 2, i), IndexError, "dim 2"),
        (lambda x, i: mg.index_select(x, 0, i[None]), IndexError, "vector"),
        (lambda x, i: mg.gather(x, 0, i[None]), ValueError, "does not fit"),
        (lambda x, i: mg.gather(x, 1, i[None], sparse_grad=True), NotImplementedError, "sparse_grad"),
        (lambda x, i: mg.scatter_rows(x, i, x), ValueError, r"shape \[3, 2\], got \[2, 2\]"),
        (lambda x, i: mg.scatter_rows(x, i, x[i].double()), TypeError, "float64"),
        (lambda x, i: mg.scatter_rows(x, i, x[i], "sum"), ValueError, "reduce must be one of"),
    ],
)
def test_invalid_arguments(device, call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 2, device=device), torch.tensor([0, 1, 0], device=device))
