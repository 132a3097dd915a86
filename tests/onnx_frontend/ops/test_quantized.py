"""Quantization, and ops on quantized tensors."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.onnx_frontend.graphs import parse_model, randn, to_f32
from tests.onnx_frontend.nodes import draw_choice, draw_optional, make_node_case, make_random_integers

int8_dtypes = st.sampled_from([np.uint8, np.int8])


def make_scales(*shape, seed=0):
    return np.abs(randn(*shape, seed=seed)) / 50 + np.float32(0.01)


@given(
    st.sampled_from([np.uint8, np.int8, np.int16, np.uint16]),
    st.sampled_from([((), {}), ((5,), {}), ((3,), {"axis": -1}), ((2, 3, 3), {"block_size": 2})]),
)
def test_quantize_and_dequantize(device, dtype, granularity):
    shape, attributes = granularity
    parameters = make_scales(*shape), make_random_integers(dtype, *shape)
    make_node_case("QuantizeLinear", 3 * randn(2, 5, 3), *parameters, opset=21, **attributes).assert_matches_ort(device)
    make_node_case(
        "DequantizeLinear", make_random_integers(dtype, 2, 5, 3, seed=1), *parameters, opset=21, **attributes
    ).assert_matches_ort(device)


def test_ties_round_to_even_before_the_zero_point_is_added(device):
    case = make_node_case("QuantizeLinear", to_f32([0.5, 1.5, 2.5, -9, np.inf]), to_f32(1), np.uint8(1), opset=10)
    case.assert_outputs_match(device, [np.uint8([1, 3, 3, 0, 255])])


@given(st.sampled_from([-5, 0, 5]), st.sampled_from([0, 1e-3, 1]), st.integers(0, 99))
def test_dynamic_quantize(device, center, spread, seed):
    make_node_case("DynamicQuantizeLinear", center + spread * randn(50, seed=seed), outputs=3).assert_matches_ort(
        device
    )


@given(st.data(), int8_dtypes, int8_dtypes)
def test_matmul_integer_is_exact_under_autocast(device, data, a_dtype, b_dtype):
    """The sums exceed 2**24, above which float32 cannot represent every integer."""
    a, b = make_random_integers(a_dtype, 2, 3, 4000) | 64, make_random_integers(b_dtype, 4000, 5, seed=1) | 64
    a_zero, b_zero = (
        make_random_integers(a_dtype, draw_choice(data, 1, 3)) // 8,
        make_random_integers(b_dtype, draw_choice(data, 1, 5)) // 8,
    )
    expected = (a.astype(np.int32) - a_zero[:, None]) @ (b.astype(np.int32) - b_zero)
    with torch.autocast(device.type, torch.bfloat16):
        make_node_case("MatMulInteger", a, b, a_zero, b_zero).assert_outputs_match(device, [expected])


@given(st.data(), st.sampled_from([(), (4,)]))
def test_quantized_convolutions(device, data, per_filter):
    x, weight = make_random_integers(np.uint8, 2, 4, 6, 5), make_random_integers(np.uint8, 4, 2, 3, 2, seed=1)
    x_zero, weight_zero = np.uint8(120), np.uint8(131)
    attributes = {
        "group": 2,
        "strides": [2, 1],
        "pads": draw_optional(data, [1, 0, 2, 1]),
        "dilations": draw_optional(data, [1, 2]),
    }
    make_node_case("ConvInteger", x, weight, x_zero, weight_zero, **attributes).assert_matches_ort(device)
    inputs = (
        x,
        to_f32(0.021),
        x_zero,
        weight,
        make_scales(*per_filter),
        np.full(per_filter, weight_zero),
        to_f32(0.23),
        np.uint8(99),
    )
    make_node_case(
        "QLinearConv", *inputs, draw_optional(data, np.int32([900, -700, 0, 5])), **attributes
    ).assert_matches_ort(device)


@pytest.mark.parametrize("per_column", [(), (5,)])
def test_qlinear_matmul(per_column, device):
    a, b = make_random_integers(np.uint8, 2, 3, 7), make_random_integers(np.uint8, 7, 5, seed=1)
    inputs = (
        a,
        to_f32(0.021),
        np.uint8(120),
        b,
        make_scales(*per_column),
        make_random_integers(np.uint8, *per_column),
        to_f32(0.23),
        np.uint8(99),
    )
    make_node_case("QLinearMatMul", *inputs).assert_matches_ort(device)


def test_scales_and_quantized_weights_are_buffers(device):
    proto = parse_model(
        """(float[2, 3] x) => (y) {
            steps, x_scale, x_zero = DynamicQuantizeLinear(x)
            sums = MatMulInteger(steps, weight, x_zero)
            product = Cast<to = 1>(sums)
            scale = Mul(x_scale, weight_scale)
            scaled = Mul(product, scale)
            y = Add(scaled, bias)
        }""",
        weight=make_random_integers(np.int8, 3, 4),
        weight_scale=make_scales(4),
        bias=randn(4),
    )
    module = mg.load_onnx(proto, device)
    assert list(dict(module.named_parameters())) == ["bias"]
    assert dict(module.named_buffers()).keys() == {"weight", "weight_scale"}


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="needs opset 29")
@pytest.mark.parametrize(
    ("name", "size"),
    {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17}.items(),
)
def test_dequantize_packed(name, size, device):
    blocks = make_random_integers(np.uint8, 4, size)
    blocks[:, :4] &= 0xBF  # Keeps the scales finite.
    make_node_case(
        "DequantizePacked", blocks.ravel(), opset=29, format=f"gguf:{name}", shape=[2, 64]
    ).assert_matches_reference(device)
