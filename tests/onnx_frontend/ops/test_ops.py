"""Edge cases in which ONNX's semantics differ from PyTorch's."""

import numpy as np
import pytest
from hypothesis import assume, given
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


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (12, 0.25), (13, 0.5)])
def test_softmax_follows_its_opset(opset, expected, device):
    proto = parse_model("(float[1, 2, 2] x) => (y) { y = Softmax<axis = 1>(x) }", opset)
    np.testing.assert_array_equal(run_model(proto, device, x=np.zeros((1, 2, 2))), np.full((1, 2, 2), expected))


@pytest.mark.parametrize(("auto_pad", "expected"), [("SAME_UPPER", [3, 5, 3]), ("SAME_LOWER", [1, 3, 5])])
def test_conv_same_padding(auto_pad, expected, device):
    proto = parse_model(
        f'(float[1, 1, 3] x) => (y) {{ y = Conv<auto_pad = "{auto_pad}">(x, w) }}', w=to_f32([[[1, 1]]])
    )
    assert run_model(proto, device, x=[[[1, 2, 3]]]).tolist() == [[expected]]


def test_max_pool_ignores_padding(device):
    proto = parse_model("(float[1, 1, 2] x) => (y) { y = MaxPool<kernel_shape = [2], pads = [0, 1]>(x) }")
    assert run_model(proto, device, x=[[[-1, -2]]]).tolist() == [[[-1, -2]]]


@pytest.mark.kernels
def test_clip_without_a_minimum(device):
    proto = parse_model('(float[2] x) => (y) { y = Clip(x, "", high) }', high=to_f32(0))
    assert run_model(proto, device, x=[-1, 5]).tolist() == [-1, 0]
    assert run_model(
        parse_model("(float[2] x) => (y) { y = Clip<max = 0.0>(x) }", opset=9), device, x=[-1, 5]
    ).tolist() == [-1, 0]


@pytest.mark.kernels
def test_sign_propagates_nan(device):
    actual = run_model(parse_model("(float[4] x) => (y) { y = Sign(x) }"), device, x=[np.nan, -2, 0, 3])
    np.testing.assert_array_equal(actual, [np.nan, -1, 0, 1])


@pytest.mark.kernels
@pytest.mark.parametrize("op_type", ["Max", "Min"])
def test_max_and_min_propagate_nan(op_type, device):
    proto = parse_model(f"(float[2] a, float[2] b) => (y) {{ y = {op_type}(a, b) }}")
    assert np.isnan(run_model(proto, device, a=[np.nan, 1], b=[1, np.nan])).all()


def test_integer_division_truncates(device):
    proto = parse_model("(int64[2] a, int64[2] b) => (y) { y = Div(a, b) }")
    assert run_model(proto, device, a=[-7, 7], b=[2, -2]).tolist() == [-3, -3]


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((3,), (2, 3, 4)), ((2, 3), (3,)), ((2, 1, 2, 3), (5, 3, 4))]
)
def test_integer_matmul(left, right, device):
    a, b = (9 * randn(*left)).astype(np.int32), (9 * randn(*right, seed=1)).astype(np.int32)
    np.testing.assert_array_equal(
        run_model(make_node_model("MatMul", {"a": a, "b": b}), device, a=a, b=b), a @ b, strict=True
    )


def test_negative_step_slice_clamps_its_start(device):
    proto = parse_model(
        "(float[3] x) => (y) { y = Slice(x, start, end, axis, step) }",
        start=to_i64([-9]), end=to_i64([-(2**63)]), axis=to_i64([0]), step=to_i64([-1]),
    )  # fmt: skip
    assert run_model(proto, device, x=[1, 2, 3]).tolist() == [1]


bounds = st.one_of(st.integers(-7, 7), st.sampled_from([-(2**63), 2**62]))


@given(st.integers(1, 5), bounds, bounds, st.sampled_from([-3, -2, -1, 1, 2, 3]), st.sampled_from([0, 1, -1]))
def test_slice_matches_onnx_runtime(device, size, start, end, step, axis):
    inputs = {
        "x": randn(size, 3),
        "start": to_i64([start]),
        "end": to_i64([end]),
        "axis": to_i64([axis]),
        "step": to_i64([step]),
    }
    assert_matches_ort(make_node_model("Slice", inputs), device, inputs)


@given(st.data(), st.sampled_from(["Conv", "MaxPool"]), st.integers(1, 3))
def test_windows_match_onnx_runtime(device, data, op_type, rank):
    def draw_per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    inputs, kernel = {"x": randn(1, 2, *draw_per_axis(5, 8))}, draw_per_axis(2, 3)
    attributes = {"kernel_shape": kernel, "strides": draw_per_axis(1, 2)}
    attributes["auto_pad"] = data.draw(st.sampled_from(["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
    if attributes["auto_pad"] == "NOTSET":
        attributes.update(pads=draw_per_axis(0, 1) + draw_per_axis(0, 1), dilations=draw_per_axis(1, 2))
        if op_type == "MaxPool":
            attributes["ceil_mode"] = data.draw(st.integers(0, 1))
    if op_type == "Conv":
        inputs.update(w=randn(4, 1, *kernel, seed=1), b=randn(4, seed=2))
        attributes["group"] = 2
    assert_matches_ort(make_node_model(op_type, inputs, opset=22, **attributes), device, inputs)


@given(
    st.integers(1, 9),
    st.sampled_from([0.5, 0.7, 1.5, 2.0, 3.0]),
    st.sampled_from(["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]),
    st.sampled_from(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
)
def test_nearest_resize_matches_onnx_runtime(device, size, scale, transform, rounding):
    assume(size * scale >= 1 and int(size * scale) != size)
    inputs = {"x": randn(1, 1, 2, size), "": None, "scales": to_f32([1, 1, 1, scale])}
    proto = make_node_model(
        "Resize", inputs, ["scales"], coordinate_transformation_mode=transform, nearest_mode=rounding
    )
    assert_matches_ort(proto, device, {"x": inputs["x"]})


def test_error_note_names_the_failing_node(device):
    module = mg.load_onnx(
        parse_model("(float[N] x) => (y) { [fold] y = Reshape(x, shape) }", shape=to_i64([2, 2])), device
    )
    with pytest.raises(RuntimeError) as caught:
        module.run({"x": [1, 2, 3]})
    assert caught.value.__notes__ == ["in the Reshape node 'fold'"]
