import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests import oracles
from tests.oracles import DTYPES, LAYOUTS, REDUCTIONS, apply_layout, assert_equal, assert_matches_torch, create_sample

pytestmark = pytest.mark.kernels
shapes = st.lists(st.sampled_from([1, 3, 4]), min_size=1, max_size=3)
INF, NAN = math.inf, math.nan


@pytest.mark.parametrize("reduce", REDUCTIONS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_reduction_and_dtype(ops, device, dtype, reduce):
    x, updates = create_sample((6, 4), dtype, device), create_sample((10, 4), dtype, device)
    index = torch.tensor([0, 2, 2, -1, 5, 2, 3, 0, 2, -4], device=device)
    if (dtype, reduce) == (torch.bool, "mean"):
        with pytest.raises(TypeError, match="mean of bool"):
            ops.scatter_rows(x, index, updates, reduce)
    else:
        expected = oracles.scatter_nd(x, index[:, None], updates, reduce)
        assert_equal(ops.scatter_rows(x, index, updates, reduce), expected)


@given(shapes, st.sampled_from(REDUCTIONS), st.data())
def test_scatter_nd_matches_the_oracle(ops, device, shape, reduce, data):
    length, outer = data.draw(st.integers(1, len(shape))), data.draw(st.lists(st.integers(0, 3), max_size=2))
    indices = torch.stack([torch.randint(-n, n, outer) for n in shape[:length]], -1).to(device)
    inputs = (
        create_sample(shape, torch.float32, device),
        indices,
        create_sample(outer + shape[length:], torch.float32, device),
    )
    inputs = [apply_layout(x, data.draw(st.sampled_from(LAYOUTS))) for x in inputs]
    original = inputs[0].clone()
    assert_equal(ops.scatter_nd(*inputs, reduce), oracles.scatter_nd(*inputs, reduce))
    assert_equal(inputs[0], original)


def test_scatter_then_gather_returns_the_updates(ops, device):
    indices, updates = torch.tensor([[1, 2], [0, 0], [-1, 1]], device=device), torch.randn(3, 4, device=device)
    assert_equal(ops.gather_nd(ops.scatter_nd(torch.zeros(2, 3, 4, device=device), indices, updates), indices), updates)


@pytest.mark.parametrize(
    ("reduce", "torch_reduce"), [("add", "sum"), ("mul", "prod"), ("max", "amax"), ("min", "amin")]
)
def test_gradients_at_ties_and_zeros_match_pytorch(ops, device, reduce, torch_reduce):
    index = torch.randint(0, 7, (20,), device=device)
    assert_matches_torch(
        lambda x, i, u: ops.scatter_rows(x, i, u, reduce),
        lambda x, i, u: x.scatter_reduce(0, i[:, None].expand_as(u), u, torch_reduce),
        create_sample((8, 4), torch.float64, device),
        index,
        create_sample((20, 4), torch.float64, device),
        rtol=1e-14,
        atol=0,
    )


def test_only_the_last_duplicate_is_written_and_gets_the_gradient(ops, device):
    output, x_grad, updates_grad = oracles.run_with_gradients(
        lambda x, u: ops.scatter_rows(x, [1, 0, 1], u) * 1,
        torch.zeros(4, device=device),
        torch.tensor([1.0, 2, 3], device=device),
    )
    assert_equal(output, [2, 3, 0, 0])
    assert_equal(x_grad, [0, 0, 0, 1])
    assert_equal(updates_grad, [0, -2, -1])


def test_a_product_that_underflows_keeps_its_gradients(ops, device):
    updates = torch.full((2,), 2.0**-100, device=device, requires_grad=True)
    ops.scatter_rows(torch.ones(1, device=device), [0, 0], updates, "mul").backward()
    assert_equal(updates.grad, [2.0**-100] * 2)


@pytest.mark.parametrize("reduce", ["max", "min"])
def test_nan_is_never_dropped(ops, device, reduce):
    x, updates = torch.tensor([NAN, 1, 1, 1], device=device), torch.tensor([1, NAN, 1, NAN, 1, 1], device=device)
    assert_equal(ops.scatter_rows(x, [0, 1, 1, 2, 3, 3], updates, reduce), [NAN, NAN, NAN, 1])


def test_a_call_does_not_mutate_its_input(ops, device):
    x, one = torch.tensor([5.0], device=device), torch.tensor([1.0], device=device)
    assert [ops.scatter_rows(x, [0], one, "add").item() for _ in range(2)] == [6, 6]


@given(shapes, st.sampled_from(LAYOUTS), st.sampled_from([1, -2]), st.data())
def test_index_add(ops, device, shape, layout, alpha, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    index = torch.randint(0, shape[dim], (data.draw(st.integers(0, 6)),), device=device)
    x = create_sample(shape, torch.float32, device)
    source = create_sample(x.index_select(dim, index).shape, torch.float32, device)
    assert_matches_torch(
        lambda x, i, s: ops.index_add(x, dim, i, s, alpha=alpha),
        lambda x, i, s: x.index_add(dim, i, s, alpha=alpha),
        *(apply_layout(t, layout) for t in (x, index, source)),
    )


@given(shapes, st.booleans(), st.data())
def test_scatter_add(ops, device, shape, expanded, data):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = [size if expanded else data.draw(st.integers(1, size)) for size in shape]
    index_shape[dim] = 5
    storage_shape = [5 if d == dim % len(shape) else 1 for d in range(len(shape))] if expanded else index_shape
    index = torch.randint(0, shape[dim], storage_shape, device=device).expand(index_shape)
    x, src = create_sample(shape, torch.float32, device), create_sample(index_shape, torch.float32, device)
    assert_matches_torch(
        lambda *a: ops.scatter_add(a[0], dim, *a[1:]), lambda x, *a: x.scatter_add(dim, *a), x, index, src
    )


def test_pytorchs_corner_cases(ops, device):
    x, zero = torch.ones(2, 3, device=device), torch.tensor(0, device=device)
    for args in [(x, zero.view(1, 1), x * 2), (x, zero[None][:0], x), (x[0, 0], zero, x[0, 0])]:
        assert_equal(ops.scatter_add(args[0], 0, *args[1:]), args[0].scatter_add(0, *args[1:]))
    assert_equal(ops.index_add(x[0, 0], 0, zero, x[0, 0], alpha=0.5), torch.tensor(1.5))
    assert_equal(ops.index_add(x.int(), 0, zero, x[:1].int(), alpha=3), [[4, 4, 4], [1, 1, 1]])
    assert_equal(ops.index_add(x.half(), 0, zero, x[:1].half(), alpha=0.25), [[1.25] * 3, [1] * 3])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_sums_accumulate_in_float32(ops, device, dtype):
    table = torch.zeros(3, 2, dtype=dtype, device=device, requires_grad=True)
    for n in (1024, 4096):
        (grad,) = torch.autograd.grad(
            ops.embedding(torch.ones(n, dtype=torch.int64, device=device), table).sum(), table
        )
        assert_equal(grad, [[0, 0], [n, n], [0, 0]])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_sums_are_within_one_rounding(ops, device, dtype):
    index = (torch.rand(3000, device=device) ** 4 * 40).long()
    x, updates = torch.rand(40, 4, device=device).to(dtype), torch.rand(3000, 4, device=device).to(dtype)
    expected = oracles.compute_row_sums(index, updates, 40) + x.double().cpu()
    error = (ops.scatter_rows(x, index, updates, "add").double().cpu() - expected).abs() / expected
    assert error.max() <= torch.finfo(dtype).eps / 2 + 1e-6


def test_extreme_values_do_not_affect_other_rows(ops, device):
    index = torch.arange(3000, device=device) % 6
    updates = torch.tensor([2.0**100, 2.0**-100, INF, 1, NAN, 1], device=device)[index]
    expected = [500 * 2.0**100, 500 * 2.0**-100, INF, 500, NAN, 500]
    assert_equal(ops.scatter_rows(torch.zeros(6, device=device), index, updates, "add"), expected)


def test_sums_are_bitwise_deterministic(ops, device):
    updates = torch.tensor([1e8, 1, -1e8], device=device).repeat(4096)
    index, x = torch.zeros(len(updates), dtype=torch.int64, device=device), torch.zeros(1, device=device)
    repeat_count = 20 if x.is_cuda else 2  # the interpreter is slow, and runs programs sequentially
    assert len({ops.scatter_rows(x, index, updates, "add").item() for _ in range(repeat_count)}) == 1


@pytest.mark.parametrize("source_shape", [(2, 1), (3, 1), (2, 4), (3, 4)])
def test_scatter_add_gives_no_gradient_to_the_source_beyond_the_index(ops, device, source_shape):
    source = torch.ones(source_shape, device=device, requires_grad=True)
    output = ops.scatter_add(torch.zeros(2, 1, device=device), 0, torch.tensor([[1], [1]], device=device), source)
    output.backward(torch.tensor([[5.0], [7.0]], device=device))
    expected = torch.zeros(source_shape)
    expected[:2, 0] = 7
    assert_equal(output, [[0], [2]])
    assert_equal(source.grad, expected)
