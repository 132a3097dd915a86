"""Gather and scatter ops."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.onnx_frontend.graphs import (
    assert_matches_ort,
    make_node_model,
    parse_model,
    randn,
    run_model,
    to_f32,
    to_i64,
)

parametrize_constant_indices = pytest.mark.parametrize("constant", [False, True], ids=["run-time", "constant"])


def run_indexing_op(op_type, device, constant, attributes=None, **inputs):
    constants = ["indices"] if constant else []
    proto = make_node_model(op_type, inputs, constants, **attributes or {})
    return run_model(proto, device, **{name: array for name, array in inputs.items() if name not in constants})


@pytest.mark.kernels
@parametrize_constant_indices
@pytest.mark.parametrize(
    "tuples", [[[1], [0], [1]], [[1, 2], [0, 0], [1, 2]], [[1, 2, 3], [-1, 0, -4]]], ids=["planes", "rows", "elements"]
)
def test_gather_nd(tuples, constant, device):
    data = randn(2, 3, 4)
    actual = run_indexing_op("GatherND", device, constant, data=data, indices=to_i64(tuples))
    np.testing.assert_array_equal(actual, np.stack([data[tuple(row)] for row in tuples]), strict=True)


@pytest.mark.kernels
@parametrize_constant_indices
def test_gather_nd_batch_dims(constant, device):
    inputs = {"data": to_f32([[1, 2], [3, 4]]), "indices": to_i64([[1], [0]])}
    assert run_indexing_op("GatherND", device, constant, {"batch_dims": 1}, **inputs).tolist() == [2, 3]


@pytest.mark.kernels
@parametrize_constant_indices
@pytest.mark.parametrize("tuples", [[[2], [0]], [[2, 1], [0, 3]]], ids=["rows", "elements"])
def test_scatter_then_gather_returns_the_updates(tuples, constant, device):
    data, indices = randn(3, 4), to_i64(tuples)
    updates = randn(*data[tuple(indices.T)].shape, seed=1)
    scattered = run_indexing_op("ScatterND", device, constant, data=data, indices=indices, updates=updates)
    np.testing.assert_array_equal(
        run_indexing_op("GatherND", device, constant, data=scattered, indices=indices), updates
    )
    data[tuple(indices.T)] = updates
    np.testing.assert_array_equal(scattered, data)


@pytest.mark.kernels
@pytest.mark.parametrize("reduction", ["max", "min"])
def test_scatter_propagates_nan(reduction, device):
    inputs = {"data": to_f32([np.nan, 1]), "indices": to_i64([[0], [1]]), "updates": to_f32([1, np.nan])}
    assert np.isnan(run_indexing_op("ScatterND", device, False, {"reduction": reduction}, **inputs)).all()


@pytest.mark.kernels
@parametrize_constant_indices
def test_out_of_bounds_tuple_raises_and_leaves_the_device_usable(constant, device):
    data = to_f32([[1, 2], [3, 4]])
    with pytest.raises(IndexError, match="2"):
        run_indexing_op("GatherND", device, constant, data=data, indices=to_i64([[0, 2]]))
    assert run_indexing_op("GatherND", device, constant, data=data, indices=to_i64([[1, 0]])).tolist() == [3]


@pytest.mark.kernels
def test_gradient_of_a_table_sums_duplicates(device):
    module = mg.load_onnx(parse_model("(int64[N] i) => (y) { y = Gather(table, i) }", table=randn(3, 2)), device)
    module(torch.tensor([2, 0, -1], device=device)).sum().backward()
    assert module.table.grad.tolist() == [[1, 1], [0, 0], [2, 2]]


@given(st.data())
def test_gather_matches_onnx_runtime(device, data):
    shape = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    index_shape = data.draw(st.lists(st.integers(0, 3), max_size=2))
    indices = np.asarray(np.random.default_rng(0).integers(-shape[axis], shape[axis], index_shape))
    inputs = {"data": randn(*shape), "indices": indices}
    assert_matches_ort(make_node_model("Gather", inputs, axis=axis), device, inputs)


@pytest.mark.parametrize(
    ("body", "invalid_index"),
    [
        ("i = Constant<value_ints = [0, -4]>() y = Gather(table, i)", -4),
        (f"i = Constant<value_ints = {[0] * 20 + [3]}>() y = Gather(table, i)", 3),
        ("i = Shape(x) y = GatherElements(table, i)", 5),
        ("n = Size(x) r = Range(zero, n, one) i = Unsqueeze(r, first) y = Gather(table, i)", 4),
        ("i = Constant<value = int64[2, 2] {0, 4, 1, 0}>() m = Expand(x, wide) y = GatherND(m, i)", 1),
        ("i = Shape(x) u = Cast<to = 1>(i) y = ScatterElements(table, i, u)", 5),
    ],
    ids=["constant", "large constant", "shape", "range", "tuples", "scatter"],
)
def test_out_of_bounds_host_index_raises_before_the_launch(body, invalid_index, device):
    constants = {"table": randn(3), "zero": to_i64(0), "one": to_i64(1), "first": to_i64([0]), "wide": to_i64([1, 5])}
    proto = parse_model(f"(float[N] x) => (y) {{ {body} }}", **constants)
    for target_device in (device, "meta"):  # A meta tensor has no values, so only the host check can raise.
        with pytest.raises(IndexError, match=f"index {invalid_index} is out of bounds"):
            mg.load_onnx(proto, target_device)(torch.zeros(5, device=target_device))


def test_index_expanded_to_an_empty_tensor_is_not_checked(device):
    text = "(float[N] x) => (y) { s = Shape(x) i = Expand(nine, s) y = Gather(x, i) }"
    assert run_model(parse_model(text, nine=to_i64([9])), device, x=[]).shape == (0,)
