"""uint16, uint32 and uint64 over their whole range, against NumPy."""

import numpy as np
import pytest
import torch

import minigrad as mg
from tests.onnx_frontend.graphs import parse_model, to_i64

pytestmark = pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])


def make_operands(dtype):
    """Return all pairs from a set of random values and values near the bounds and midpoint of `dtype`."""
    maximum = np.iinfo(dtype).max
    edge_values = np.array([0, 1, 2, 3, 15, 16, 63, 64, maximum // 2, maximum // 2 + 1, maximum - 1, maximum], dtype)
    values = np.concatenate([edge_values, np.random.default_rng(0).integers(0, maximum, 4, dtype)])
    return np.meshgrid(values, values[1:])


CASES = {
    "Add(a, b)": np.add,
    "Sub(a, b)": np.subtract,
    "Mul(a, b)": np.multiply,
    "Div(a, b)": np.floor_divide,
    "Mod(a, b)": np.mod,
    "Max(a, b)": np.maximum,
    "Less(a, b)": np.less,
    "Equal(a, b)": np.equal,
    "BitwiseXor(a, b)": np.bitwise_xor,
    "BitwiseNot(a)": lambda a, b: ~a,
    'BitShift<direction = "RIGHT">(b, a)': lambda a, b: b >> a,
    'BitShift<direction = "LEFT">(b, a)': lambda a, b: b << a,
    "Abs(a)": lambda a, b: a,
    "Sign(a)": lambda a, b: np.sign(a),
    "Clip(a, seven)": lambda a, b: np.maximum(a, 7),
    "Cast<to = 11>(a)": lambda a, b: a.astype(np.float64),
    "ArgMax<axis = 1, keepdims = 0>(a)": lambda a, b: a.argmax(1),
    "ReduceMax<keepdims = 0>(a)": lambda a, b: a.max(),
    "ReduceSum<keepdims = 0>(a)": lambda a, b: a.sum(dtype=a.dtype),
    "Gather(b, rows)": lambda a, b: b[[10, 0]],
    "Concat<axis = 0>(a, b)": lambda a, b: np.concatenate([a, b]),
    "Transpose(a)": lambda a, b: a.T,
    "Unique(a)": lambda a, b: np.unique(a),
    "Add(seven, largest)": lambda a, b: a.dtype.type(6),
    "Max(seven, largest)": lambda a, b: a.max(),
}


def load_module(dtype, body, device):
    constants = {"seven": np.array(7, dtype), "largest": np.array(np.iinfo(dtype).max, dtype), "rows": to_i64([10, 0])}
    return mg.load_onnx(parse_model(f"({dtype}[M, N] a, {dtype}[M, N] b) => (y) {{ {body} }}", **constants), device)


@pytest.mark.parametrize("call", CASES)
def test_matches_numpy(call, dtype, device):
    a, b = make_operands(dtype)
    actual = load_module(dtype, f"y = {call}", device).run({"a": a, "b": b})["y"]
    np.testing.assert_array_equal(actual, CASES[call](a, b), strict=True)


def test_shapes_stay_on_the_host_and_the_module_compiles(dtype, device):
    module = load_module(dtype, "s = Shape(a) t = Add(s, s) u = Sub(t, s) m = Min(a, b) y = Reshape(m, u)", device)
    a, b = make_operands(dtype)
    torch.compiler.reset()
    actual = torch.compile(module, fullgraph=True, backend="eager")(*(torch.from_numpy(x).to(device) for x in (a, b)))
    np.testing.assert_array_equal(actual.cpu().numpy(), np.minimum(a, b), strict=True)
    assert "to_host(" not in module.source
