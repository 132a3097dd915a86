import numpy as np
import onnx
import pytest
import torch

import minigrad as mg
from minigrad.onnx_frontend.fused.pointwise import POINTWISE_OPS, REDUCTION_OPS
from minigrad.onnx_frontend.rewrites import pointwise
from tests.onnx_frontend.graphs import parse_model, randn, to_f32, to_i64
from tests.onnx_frontend.rewrites.checks import check_model, count_calls

pytestmark = pytest.mark.kernels

BINARY_OPS = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul PRelu Sub Sum RMSNormalization"
CALLS = {
    **{name: f"{name}(u)" for name in (POINTWISE_OPS | REDUCTION_OPS) - {"LayerNorm", "RMSNorm"}},
    **{name: f"{name}(u, w)" for name in BINARY_OPS.split()},
    **{name: f"{name}(flag, other)" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"Bitwise{name}(integers, integers)" for name in ("And", "Or", "Xor")},
    **{name: f"{name}(u, last)" for name in REDUCTION_OPS if name.startswith("Reduce")},
    "Acosh": "Acosh(large)",
    "BatchNormalization": "BatchNormalization(u, gain, gain, var, var)",
    "BitwiseNot": "BitwiseNot(integers)",
    "Cast": "Cast<to = 7>(large)",
    "Clip": "Clip(u, half, three)",
    "LayerNormalization": "LayerNormalization(u, w, w)",
    "Not": "Not(flag)",
    "Pow": "Pow(u, three)",
    "Where": "Where(flag, u, w)",
}


@pytest.mark.parametrize("name", sorted(CALLS))
def test_every_fusible_op_is_fused(kernel_device, launches, name):
    text = f"""(float[2, 3, 8] x) => (y) {{ u = Sigmoid(x) large = Add(u, three) flag = Greater(u, half)
        other = Less(x, w) integers = Cast<to = 6>(large) y = {CALLS[name]} }}"""
    initializers = {
        "w": randn(8) + 3,
        "gain": randn(3),
        "var": to_f32([1, 2, 3]),
        "half": to_f32(0.5),
        "three": to_f32(3),
    }
    proto = parse_model(text, onnx.defs.onnx_opset_version(), last=to_i64([-1]), **initializers)
    module = check_model(proto, kernel_device, randn(2, 3, 8), check_gradients=False)
    assert count_calls(module).total() == 1 and set(launches) == {"fuse_kernel"}


def make_embedding_model():
    text = """(int64[B, T] ids) => (y) <int64 zero = {0}, int64 one = {1}> {
        sizes = Shape(ids) length = Gather(sizes, one) positions = Range(zero, length, one)
        words = Gather(table, ids) position_rows = Gather(position_table, positions)
        x = Add(words, position_rows) y = LayerNormalization(x, gain, shift) }"""
    shapes = {"table": (10, 8), "position_table": (6, 8), "gain": (8,), "shift": (8,)}
    return parse_model(text, **{name: randn(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())})


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_embedding_sum(device, dtype):
    module = check_model(make_embedding_model(), device, to_i64([[0, 9, 9, -1], [3, 3, 3, 1]]), dtype=dtype)
    assert count_calls(module) == {"Gather+Add+LayerNormalization": 1}


def test_an_index_error_names_its_node(device):
    module = mg.load_onnx(make_embedding_model(), device)
    with pytest.raises(IndexError, match="index 6 is out of bounds for dimension 0 with size 6"):
        module(torch.zeros(1, 7, dtype=torch.int64, device=device))
    for _ in range(3):
        module.run({"ids": [[1, 2]]})
    with pytest.raises(IndexError, match="index 10 is out of bounds") as caught:
        module.run({"ids": [[1, 10]]})
    assert "Gather" in caught.value.__notes__[0]


def test_a_bias_a_residual_and_a_norm(device):
    text = """(float[B, T, 8] x, float[B, T, 8] r) => (y, s) { a = Add(x, shift) s = Add(a, r)
        y = LayerNormalization(s, gain, shift) }"""
    module = check_model(
        parse_model(text, gain=randn(8), shift=randn(8, seed=1)), device, randn(2, 3, 8), randn(2, 3, 8, seed=2)
    )
    assert count_calls(module) == {"Add+LayerNormalization": 1}


def test_fusion_creates_no_cycle_through_an_unfusible_op(device):
    text = "(float[4, 4] x) => (y) { a = Exp(x) b = Neg(a) t = Transpose(b) c = Add(t, a) y = Tanh(c) }"
    assert count_calls(check_model(parse_model(text), device, randn(4, 4))) == {
        "Exp+Neg": 1,
        "Transpose": 1,
        "Add+Tanh": 1,
    }


def test_a_norm_that_is_expanded(device):
    text = """(float[B, T, 8] x) => (y) { n = ReduceL2(x, axes) c = Clip(n, min_norm) s = Shape(x) e = Expand(c, s)
        y = Div(x, e) }"""
    module = check_model(parse_model(text, axes=to_i64([1]), min_norm=to_f32(1e-12)), device, randn(2, 3, 8))
    assert count_calls(module) == {"ReduceL2+Clip+Expand+Div": 1}


def test_a_large_group_is_split(device, monkeypatch):
    monkeypatch.setattr(pointwise, "MAX_GROUP_SIZE", 4)
    nodes = " ".join(f"x{n + 1} = {'Tanh(x%d)' % n if n % 2 else 'Add(x%d, x0)' % n}" for n in range(10))  # noqa: UP031
    assert count_calls(check_model(parse_model(f"(float[N] x0) => (x10) {{ {nodes} }}"), device, randn(5))).total() == 3


def test_integer_division_runs_op_by_op(device):
    text = "(int32[N] a, int32[N] b) => (y) { n = Neg(a) y = Div(n, b) }"
    check_model(parse_model(text), device, np.int32([7, -7]), np.int32([2, 2]), check_gradients=False)


def test_an_output_never_aliases_a_weight(device):
    text = "(float[3] x) => (y, c) { c = Cast<to = 1>(w) y = Add(x, c) }"
    module = mg.load_onnx(parse_model(text, w=randn(3)), device)
    assert module(torch.ones(3, device=device))[1].data_ptr() != module.w.data_ptr()
