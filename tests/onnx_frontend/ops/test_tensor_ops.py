"""Tensor ops, at the opsets and on the inputs that ONNX's node tests do not cover."""

import numpy as np
import onnx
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

shapes = st.lists(st.integers(1, 4), min_size=1, max_size=3)


def make_array_with_ties(shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-2, 3, shape).astype(dtype)


def draw_axis(data, shape):
    return data.draw(st.integers(-len(shape), len(shape) - 1))


@pytest.mark.parametrize(
    ("op_type", "opset", "attributes"),
    [
        ("Elu", 7, {"alpha": 0.5}),
        ("Selu", 7, {}),
        ("Selu", 7, {"alpha": 2.0, "gamma": 3.0}),
        ("Celu", 12, {"alpha": 2.0}),
        ("LeakyRelu", 7, {"alpha": -0.5}),
        ("HardSigmoid", 7, {"alpha": 0.3, "beta": 0.4}),
        ("HardSwish", 14, {}),
        ("Mish", 18, {}),
        ("Softplus", 7, {}),
        ("Softsign", 7, {}),
        ("ThresholdedRelu", 10, {"alpha": 0.5}),
        ("Shrink", 9, {"bias": 1.5, "lambd": 0.5}),
        ("Round", 11, {}),
        ("Clip", 7, {"min": -1.0}),
        ("IsInf", 10, {"detect_negative": 0}),
    ],
)
def test_activations(op_type, opset, attributes, device):
    inputs = {"x": to_f32([-100, -2.5, -0.5, 0, 0.5, 1.5, 30, 100])}
    assert_matches_ort(make_node_model(op_type, inputs, opset=opset, **attributes), device, inputs)


@pytest.mark.parametrize("kind", ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"])
@given(data=st.data(), shape=shapes, opset=st.sampled_from([7, 11, 18]), keepdims=st.integers(0, 1))
def test_reductions(kind, device, data, shape, opset, keepdims):
    axes = data.draw(st.lists(st.integers(0, len(shape) - 1), unique=True))
    inputs, attributes = {"x": np.abs(randn(*shape)) + 0.5}, {"keepdims": keepdims}
    if axes and opset == 18:
        inputs["axes"] = to_i64(axes) - len(shape)
    elif axes:
        attributes["axes"] = axes
    assert_matches_ort(make_node_model(f"Reduce{kind}", inputs, opset=opset, **attributes), device, inputs)


@given(st.data(), shapes, st.sampled_from(["ArgMax", "ArgMin"]), st.integers(0, 1), st.integers(0, 1))
def test_argmax_and_argmin_break_ties(device, data, shape, op_type, keepdims, last):
    inputs = {"x": make_array_with_ties(shape)}
    attributes = {"axis": draw_axis(data, shape), "keepdims": keepdims, "select_last_index": last}
    assert_matches_ort(make_node_model(op_type, inputs, **attributes), device, inputs)


@given(st.data(), shapes, st.sampled_from([7, 10, 11]))
def test_top_k_breaks_ties_by_index(device, data, shape, opset):
    axis = draw_axis(data, shape)
    k = data.draw(st.integers(1, shape[axis]))
    attribute_text = {7: f", k = {k}", 10: "", 11: f", largest = {data.draw(st.integers(0, 1))}"}[opset]
    call = f"TopK<axis = {axis}{attribute_text}>({'x' if opset == 7 else 'x, k'})"
    proto = parse_model(f"(float{shape} x) => (values, indices) {{ values, indices = {call} }}", opset, k=to_i64([k]))
    assert_matches_ort(proto, device, {"x": make_array_with_ties(shape)})


@given(st.data(), shapes, st.integers(0, 1), st.booleans())
def test_unique(device, data, shape, sort, flat):
    attribute_text = "" if flat else f", axis = {draw_axis(data, shape)}"
    proto = parse_model(
        f"(float{shape} x) => (y, a, b, c) {{ y, a, b, c = Unique<sorted = {sort}{attribute_text}>(x) }}", 11
    )
    assert_matches_ort(proto, device, {"x": np.abs(make_array_with_ties(shape))})


@given(st.data(), shapes, st.integers(0, 1), st.integers(0, 1), st.sampled_from([np.float32, np.int32]))
def test_cumulative_sums(device, data, shape, exclusive, reverse, dtype):
    inputs = {"x": make_array_with_ties(shape, dtype), "axis": to_i64(draw_axis(data, shape))}
    assert_matches_ort(
        make_node_model("CumSum", inputs, opset=11, exclusive=exclusive, reverse=reverse), device, inputs
    )


@given(st.data(), shapes, st.sampled_from(["constant", "reflect", "edge", "wrap"]))
def test_pad_matches_numpy(device, data, shape, mode):
    x = randn(*shape)
    pads = [[data.draw(st.integers(-((size - 1) // 2), 5)) for _ in range(2)] for size in shape]
    cropped = x[tuple(slice(max(-a, 0), size + min(b, 0)) for size, (a, b) in zip(shape, pads, strict=True))]
    expected = np.pad(cropped, np.maximum(pads, 0), mode, **{"constant_values": 7} if mode == "constant" else {})
    inputs = {"x": x, "pads": to_i64(pads).T.reshape(-1), "value": to_f32(7)}
    np.testing.assert_array_equal(
        run_model(make_node_model("Pad", inputs, opset=19, mode=mode), device, **inputs), expected
    )


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Pad<pads = [0, 1, 0, -1, 0, 0, 2, 1], value = 1.5>(x)"),
        (7, "y = Slice<starts = [1, -2], ends = [100, -1], axes = [1, 3]>(x)"),
        (7, "a, y = Split<axis = 1, split = [1, 3]>(x)"),
        (7, "u = Unsqueeze<axes = [0, 5]>(x) y = Squeeze<axes = [1]>(u)"),
        (7, "y = DepthToSpace<blocksize = 2>(x)"),
        (11, 'y = DepthToSpace<blocksize = 2, mode = "CRD">(x)'),
        (7, "y = SpaceToDepth<blocksize = 2>(x)"),
        (7, "n = Neg(x) y = Mean(x, n, x)"),
        (7, "s = Constant<value = float[4, 1, 1] {1, 2, -3, 0}>() y = PRelu(x, s)"),
        (9, "r = Relu(x) y = NonZero(r)"),
        (9, "c = Constant<value = bool[3] {1, 0, 1}>() y = Compress<axis = 1>(x, c)"),
        (9, "f = Flatten<axis = 2>(x) y = EyeLike<k = -1, dtype = 7>(f)"),
        (10, "n = Constant<value = int64[1] {3}>() y = ReverseSequence<batch_axis = 0, time_axis = 1>(x, n)"),
        (14, "k = Constant<value = int64 {-1}>() y = Trilu<upper = 0>(x, k)"),
    ],
)
def test_older_opsets(opset, body, device):
    assert_matches_ort(
        parse_model(f"(float[1, 4, 2, 4] x) => (y) {{ {body} }}", opset), device, {"x": randn(1, 4, 2, 4)}
    )


@pytest.mark.parametrize(("opset", "last"), [(9, [0, 0, 0]), (11, [0, 0, 5])])
def test_one_hot_counts_from_the_end_since_opset_11(opset, last, device):
    proto = parse_model(
        "(int64[3] i) => (y) { y = OneHot(i, depth, values) }", opset, depth=to_i64(3), values=to_f32([0, 5])
    )
    assert run_model(proto, device, i=[1, 3, -1]).tolist() == [[0, 5, 0], [0, 0, 0], last]


def test_a_zero_remainder_has_the_sign_of_the_divisor(device):
    inputs = {"a": to_f32([4, -4, 0.0, -0.0, 3]), "b": to_f32([-2, 2, -1, 1, -np.inf])}
    actual = run_model(make_node_model("Mod", inputs, opset=28), device, **inputs)
    assert actual.tobytes() == to_f32([-0.0, 0.0, -0.0, 0.0, -np.inf]).tobytes()


def test_dividing_the_minimum_integer_by_minus_one_wraps(device):
    minimum = -(2**63)
    assert run_model(parse_model("(int64 a) => (y) { y = Div(a, b) }", b=to_i64(-1)), device, a=minimum) == minimum
    assert run_model(parse_model("() => (y) { y = Div(a, b) }", a=to_i64(minimum), b=to_i64(-1)), device) == minimum


def test_scatter_with_empty_tuples_updates_the_whole_tensor(device):
    inputs = {"data": to_f32([1, 2]), "indices": np.zeros((2, 0), np.int64), "updates": to_f32([[10, 20], [100, 200]])}
    assert run_model(make_node_model("ScatterND", inputs, reduction="add"), device, **inputs).tolist() == [111, 222]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("body", "reference", "copies"),
    [
        ("y = Slice(x, one, three)", lambda x: x[1:3], True),
        ("y = Slice(x, one, three, one)", lambda x: x[:, 1:3], True),
        ("y = Slice(x, three, one)", lambda x: x[3:1], False),
        ("y = Slice(x, one, three, one, three)", lambda x: x[:, 1:3:3], False),
        ("a, y = Split<axis = 1, num_outputs = 2>(x)", lambda x: x[:, 2:], True),
    ],
)
def test_slices_are_views_unless_a_gradient_is_needed(body, reference, copies, device):
    module = mg.load_onnx(
        parse_model(f"(float[4, 4] x) => (y) {{ {body} }}", one=to_i64([1]), three=to_i64([3])), device
    )
    x = torch.randn(4, 4, device=device)
    assert module(x)._base is x
    y, expected = module(x.requires_grad_()), reference(x)
    assert torch.equal(y, expected)
    assert (y.untyped_storage().data_ptr() != x.data_ptr()) == copies
    assert torch.equal(*(torch.autograd.grad(z.square().sum(), x)[0] for z in (y, expected)))


@pytest.mark.parametrize(
    "body",
    [
        "y = Pad(x, pads, half)",
        'y = Pad<mode = "reflect">(x, pads)',
        "y = CumSum<exclusive = 1, reverse = 1>(x, one)",
        "y, i = TopK(x, two)",
        "y = ReduceL2(x)",
        "y = ReduceLogSumExp(x)",
        "y = PRelu(x, half)",
        "y = Mod(x, half)",
        "y = HardSigmoid(x)",
    ],
)
def test_gradients_and_tracing(body, device):
    constants = {"pads": to_i64([1, 0, 0, 2]), "half": to_f32(0.5), "one": to_i64(1), "two": to_i64([2])}
    module = mg.load_onnx(parse_model(f"(float[N, 3] x) => (y) {{ {body} }}", **constants), device, torch.float64)
    x = torch.tensor(randn(2, 3), device=device, dtype=torch.float64)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="eager")(x), module(x))
    assert module.half()(x.half()).dtype == torch.float16
    assert torch.autograd.gradcheck(module.double(), x.requires_grad_())


DECOMPOSED_LOG_SOFTMAX = """(float[2, 2] x) => (y) <int64[1] rows = {{0}}, int64[1] columns = {{1}}> {{
    maximum = ReduceMax(x, columns) d = Sub(x, maximum) e = Exp(d)
    total = ReduceSum(e, {}) l = Log(total) y = Sub(d, l)
}}"""


def test_decomposed_log_softmax_keeps_small_log_probabilities(device, tmp_path):
    module = mg.load_onnx(parse_model(DECOMPOSED_LOG_SOFTMAX.format("columns")), device)
    actual = module.run({"x": [[0, -30], [1, 1]]})["y"]
    np.testing.assert_allclose(actual, [[-np.exp(-30), -30], [-np.log(2), -np.log(2)]], rtol=1e-6)
    module.save_onnx(tmp_path / "stable.onnx")
    assert onnx.load(tmp_path / "stable.onnx").graph.node[-1].op_type == "LogSoftmax"


def test_log_softmax_pattern_with_mismatched_axes_is_not_rewritten(device):
    assert_matches_ort(parse_model(DECOMPOSED_LOG_SOFTMAX.format("rows")), device, {"x": randn(2, 2)})
