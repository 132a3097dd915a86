"""Shape arithmetic: correct at every input size, and computed without device synchronization."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.onnx_frontend.graphs import assert_matches_ort, parse_model, randn, run_model, run_ort, to_f32, to_i64

CONSTANTS = """<int64 zero = {0}, int64 one = {1}, int64[1] at0 = {0}, int64[1] at1 = {1}, int64[1] at2 = {2},
    int64[1] minus1 = {-1}, int64[1] lowest = {-9223372036854775807}, int64[2] pairs = {-1, 2}, int64[2] heads = {2, 2},
    float scale = {0.7}>"""

GRAPH_BODIES = {
    "gather": """s = Shape(x) b = Gather(s, zero) b1 = Unsqueeze(b, at0) t = Concat<axis = 0>(b1, minus1)
        y = Reshape(x, t)""",
    "slice": "s = Shape(x) front = Slice(s, at0, at2) t = Concat<axis = 0>(front, heads) y = Reshape(x, t)",
    "empty slice": "s = Shape(x) none = Slice(s, at1, at1) t = Concat<axis = 0>(none, pairs) y = Reshape(x, t)",
    "heads": """s = Shape<end = 2>(x) t = Concat<axis = 0>(s, heads) h = Reshape(x, t)
        q = Transpose<perm = [0, 2, 1, 3]>(h) k = Transpose<perm = [0, 2, 3, 1]>(h) y = MatMul(q, k)""",
    "squeeze": "a = Unsqueeze(x, at1) b = Squeeze(a, at1) y = Unsqueeze(b, minus1)",
    "one token": "y = Gather<axis = 1>(x, zero)",
    "size times data": "s = Shape<start = 1>(x) f = Cast<to = 1>(s) n = Gather(f, zero) r = Sqrt(n) y = Mul(x, r)",
    "expand": """s = Shape<end = 2>(x) t = Concat<axis = 0>(s, minus1) n = Shape(t)
        ones = ConstantOfShape<value = int64[1] {1}>(n) minus = Mul(ones, minus1) free = Equal(t, minus)
        u = Where(free, ones, t) y = Expand(scale, u)""",
    "range": "s = Shape(x) n = Gather(s, one) r = Range(zero, n, one) y = Gather<axis = 1>(x, r)",
    "float size": """s = Shape<start = 1, end = 2>(x) f = Cast<to = 1>(s) g = Mul(f, scale) h = Floor(g)
        n = Cast<to = 7>(h) y = Slice(x, at0, n, at1)""",
    "pad order": """s = Shape(x) t = Concat<axis = 0>(s, at1) m = Reshape(t, pairs)
        r = Slice(m, minus1, lowest, at0, minus1) p = Transpose(r) u = Reshape(p, minus1) y = ConstantOfShape(u)""",
    "no host implementation": "s = Shape(x) n = ReduceSum(s) y = ConstantOfShape(n)",
    "shape as output": "s = Shape(x) n = Size(x) y = Add(s, n)",
}


def make_shape_model(name):
    return parse_model(f"(float[B, T, 4] x) => (y) {CONSTANTS} {{ {GRAPH_BODIES[name]} }}")


@pytest.mark.parametrize("name", GRAPH_BODIES)
def test_shape_arithmetic_at_several_sizes(name, device):
    sizes = [(1, 1), (2, 5), (3, 10)]
    module = assert_matches_ort(make_shape_model(name), device, *({"x": randn(*size, 4)} for size in sizes))
    assert module(torch.zeros(2, 3, 4, device=device)).device == device
    assert "to_host(" not in module.source


@pytest.mark.parametrize("name", sorted(GRAPH_BODIES.keys() - {"no host implementation"}))
def test_shape_arithmetic_compiles_with_fullgraph(name, device):
    torch.compiler.reset()
    compiled = torch.compile(mg.load_onnx(make_shape_model(name), device), fullgraph=True, backend="eager")
    for size in [(2, 5), (3, 10)]:
        x = randn(*size, 4)
        actual = compiled(torch.tensor(x, device=device)).cpu()
        np.testing.assert_allclose(actual, run_ort(make_shape_model(name), {"x": x})["y"], rtol=1e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", GRAPH_BODIES)
def test_shape_arithmetic_replays_in_a_cuda_graph(name, device):
    module, x = mg.load_onnx(make_shape_model(name), device), torch.zeros(2, 5, 4, device=device)
    module(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = module(x)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(y, module(x))


def test_token_to_matmul(device):
    proto = parse_model(
        "(float[1, 1, 4] x) => (y) { r = Reshape(x, s) y = MatMul(r, w) }", s=to_i64([1, 4]), w=randn(4, 3)
    )
    assert_matches_ort(proto, device, {"x": randn(1, 1, 4)})


def test_data_times_its_own_shape(device):
    module = mg.load_onnx(
        parse_model("(float[N, 2] x) => (y) { s = Shape(x) f = Cast<to = 1>(s) y = Mul(x, f) }"), device
    )
    y = module(torch.ones(3, 2, device=device))
    assert y.device == device
    assert y.tolist() == [[3, 2]] * 3


def test_data_dependent_shape(device):
    proto = parse_model("(int64[2] n) => (y) { m = Abs(n) y = ConstantOfShape(m) }")
    assert run_model(proto, device, n=[-2, 3]).shape == (2, 3)


def test_out_of_bounds_index_into_a_shape(device):
    proto = parse_model("(float[N] x) => (y) { s = Shape(x) y = Gather(s, i) }", i=to_i64(1))
    with pytest.raises(IndexError):
        run_model(proto, device, x=[1])


def test_large_constant_is_not_materialized_at_load():
    module = mg.load_onnx(parse_model("() => (y) { y = ConstantOfShape(s) }", s=to_i64([2**30, 2**30])))
    assert "ConstantOfShape x1" in module.summary()


integer_pairs = st.lists(st.integers(-9, 9).filter(bool) | st.just(2**62), min_size=2, max_size=2).map(to_i64)
float_pairs = st.lists(st.floats(-(2.0**100), 2.0**100, width=32), min_size=2, max_size=2).map(to_f32)


@pytest.mark.parametrize("op_type", ["Add", "Sub", "Mul", "Div", "Mod", "Max", "Min", "Equal", "Less", "Greater"])
@given(a=integer_pairs, b=integer_pairs)
def test_host_integer_arithmetic(op_type, a, b):
    proto = parse_model(f"() => (y) {{ y = {op_type}(a, b) }}", a=a, b=b)
    np.testing.assert_array_equal(run_model(proto, "cpu"), run_ort(proto, {})["y"], strict=True)


@pytest.mark.parametrize("call", ["Add(a, b)", "Mul(a, b)", "Div(a, b)", "Sqrt(a)", "Floor(a)", "Ceil(a)"])
@given(pair=float_pairs)
def test_host_float_arithmetic_rounds_as_float32(call, pair):
    proto = parse_model(f"() => (y) {{ y = {call} }}", a=pair[0], b=pair[1])
    np.testing.assert_array_equal(run_model(proto, "cpu"), run_ort(proto, {})["y"], strict=True)
