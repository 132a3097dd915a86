"""The ops of the domain `com.microsoft`, compared with ONNX Runtime."""

import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from minigrad.onnx_frontend import UnsupportedOnnxError
from tests.onnx_frontend.graphs import randn, to_f32, to_i64
from tests.onnx_frontend.nodes import draw_choice, draw_optional, make_node_case, make_random_integers

make_microsoft_case = functools.partial(make_node_case, domain="com.microsoft")
X, VECTOR, SECOND_VECTOR = randn(2, 3, 8), randn(8, seed=1), randn(8, seed=2)
UINT8_MATRIX, SCALES = make_random_integers(np.uint8, 8, 4), to_f32([0.01, 0.02, 0.03, 0.04])
IDS, TABLE = np.int32([[1, 5, 2], [0, 3, 3]]), randn(6, 8, seed=3)
FINE_QUANTIZATION, COARSE_QUANTIZATION = (to_f32(0.0131), np.uint8(120)), (to_f32(0.0473), np.uint8(99))
OUTPUTS_WITH_SUM = ["y", "", "", "sum"]

EXAMPLES = [
    make_microsoft_case("Gelu", X),
    make_microsoft_case("BiasGelu", X, VECTOR),
    make_microsoft_case("FastGelu", X),
    make_microsoft_case("FastGelu", X, VECTOR),
    make_microsoft_case("QuickGelu", X),
    make_microsoft_case("QuickGelu", X, alpha=1.0),
    make_microsoft_case(
        "FusedGemm", TABLE, TABLE, to_f32([1]), transB=1, alpha=0.5, activation="LeakyRelu", activation_alpha=0.3
    ),
    make_microsoft_case(
        "FusedConv", X, randn(4, 3, 2), randn(4), activation="Clip", activation_params=[0.0, 1.0], pads=[1, 0]
    ),
    make_microsoft_case(
        "FusedConv", X, randn(3, 3, 1), randn(3), X, activation="HardSigmoid", activation_params=[0.3, 0.4]
    ),
    make_node_case("SimplifiedLayerNormalization", X, VECTOR, epsilon=0.1),
    make_microsoft_case("SkipLayerNormalization", X, X[:1], VECTOR),
    make_microsoft_case(
        "SkipLayerNormalization", X, X**2, VECTOR, SECOND_VECTOR, VECTOR, outputs=OUTPUTS_WITH_SUM, epsilon=0.1
    ),
    make_microsoft_case(
        "SkipSimplifiedLayerNormalization", X, X**2, VECTOR, SECOND_VECTOR, outputs=OUTPUTS_WITH_SUM, epsilon=0.1
    ),
    make_microsoft_case("EmbedLayerNormalization", IDS, None, TABLE, TABLE**2, None, VECTOR, SECOND_VECTOR, outputs=2),
    make_microsoft_case(
        "EmbedLayerNormalization",
        IDS,
        IDS % 2,
        TABLE,
        TABLE**2,
        -TABLE,
        VECTOR,
        SECOND_VECTOR,
        np.int32([[1, 1, 0], [1, 1, 1]]),
        IDS[::-1],
        outputs=3,
    ),
    make_microsoft_case("RotaryEmbedding", X, to_i64([2]), TABLE[:, :2], TABLE[:, 2:4]),
    make_microsoft_case(
        "RotaryEmbedding",
        X,
        to_i64(IDS),
        TABLE[:, :1],
        TABLE[:, 2:3],
        num_heads=2,
        rotary_embedding_dim=2,
        interleaved=1,
    ),
    make_microsoft_case("QuantizeLinear", X, to_f32(0.001), np.int16(3)),
    make_microsoft_case("DequantizeLinear", UINT8_MATRIX, SCALES, UINT8_MATRIX[0], axis=1),
    make_microsoft_case(
        "QLinearAdd", UINT8_MATRIX, *FINE_QUANTIZATION, UINT8_MATRIX[0], *COARSE_QUANTIZATION, *COARSE_QUANTIZATION
    ),
    make_microsoft_case(
        "QLinearMul", UINT8_MATRIX, *FINE_QUANTIZATION, UINT8_MATRIX[0], *FINE_QUANTIZATION, *COARSE_QUANTIZATION
    ),
    make_microsoft_case("QLinearSigmoid", UINT8_MATRIX, *COARSE_QUANTIZATION, *FINE_QUANTIZATION),
    make_microsoft_case("QLinearLeakyRelu", UINT8_MATRIX, *COARSE_QUANTIZATION, *FINE_QUANTIZATION, alpha=0.2),
    make_microsoft_case(
        "QLinearGlobalAveragePool", UINT8_MATRIX.reshape(1, 2, 4, 4), *COARSE_QUANTIZATION, *FINE_QUANTIZATION
    ),
    make_microsoft_case(
        "QLinearConcat",
        *COARSE_QUANTIZATION,
        UINT8_MATRIX,
        *COARSE_QUANTIZATION,
        UINT8_MATRIX,
        *FINE_QUANTIZATION,
        axis=1,
    ),
    make_microsoft_case(
        "QGemm", UINT8_MATRIX, *FINE_QUANTIZATION, UINT8_MATRIX, SCALES, UINT8_MATRIX[0], transA=1, alpha=0.5
    ),
    make_microsoft_case(
        "QGemm",
        UINT8_MATRIX,
        *FINE_QUANTIZATION,
        UINT8_MATRIX,
        *FINE_QUANTIZATION,
        make_random_integers(np.int32, 8) >> 20,
        *COARSE_QUANTIZATION,
        transB=1,
    ),
    make_microsoft_case("DynamicQuantizeMatMul", X, UINT8_MATRIX, SCALES, UINT8_MATRIX[0], randn(4)),
    make_microsoft_case(
        "MatMulIntegerToFloat",
        UINT8_MATRIX.T,
        UINT8_MATRIX,
        to_f32([0.1]),
        SCALES,
        np.uint8([7]),
        UINT8_MATRIX[0],
        randn(4),
    ),
]


@pytest.mark.parametrize("case", EXAMPLES, ids=lambda case: case.proto.graph.node[0].op_type)
def test_examples(case, device):
    case.assert_matches_ort(device)


@given(st.fixed_dictionaries(dict.fromkeys(["transA", "transB", "transBatchA", "transBatchB"], st.integers(0, 1))))
def test_fused_matmul(device, flags):
    make_microsoft_case(
        "FusedMatMul", randn(3, 3, 3, 3), randn(3, 3, 3, 3, seed=1), alpha=0.5, **flags
    ).assert_matches_ort(device)


def draw_mask(data, key_count):
    """Draw a padding mask that never masks the first key, so that no causal query is fully masked."""
    ends = np.int32([key_count - 1, key_count])
    return draw_choice(data, None, ends, np.int32(np.arange(key_count) < ends[:, None]))


@given(st.data(), st.integers(0, 1), st.booleans())
def test_attention(device, data, causal, cached):
    key_count, past = (5, randn(2, 2, 2, 2, 4, seed=4)) if cached else (3, None)
    inputs = (
        X,
        randn(8, 24, seed=1) / 3,
        randn(24),
        draw_mask(data, key_count),
        past,
        None if cached else draw_optional(data, randn(1, 2, 3, 3)),
    )
    make_microsoft_case(
        "Attention", *inputs, outputs=1 + cached, num_heads=2, unidirectional=causal, scale=draw_optional(data, 0.3)
    ).assert_matches_ort(device)


def test_attention_with_starts_and_unequal_widths(device):
    inputs = X, randn(8, 14, seed=1), randn(14), np.int32([3, 2, 1, 0])
    make_microsoft_case("Attention", *inputs, num_heads=2, qkv_hidden_sizes=[4, 4, 6]).assert_matches_ort(device)


@given(st.data(), st.integers(0, 1), st.booleans())
def test_multi_head_attention(device, data, causal, cached):
    key_count, past = (5, randn(2, 2, 2, 2, 4, seed=4)) if cached else (3, [])
    inputs = (
        X,
        X[::-1],
        X**2,
        draw_optional(data, randn(24)),
        draw_mask(data, key_count),
        draw_optional(data, randn(2, 2, 3, key_count)),
        *past,
    )
    make_microsoft_case(
        "MultiHeadAttention", *inputs, outputs=1 + 2 * cached, num_heads=2, unidirectional=causal
    ).assert_matches_ort(device)


@given(st.data(), st.sampled_from([(3, 0, [2, 2]), (1, 4, [4, 2]), (2, 3, [4])]), st.booleans(), st.integers(0, 1))
def test_group_query_attention(device, data, sizes, packed, rotary):
    """The cases are a prompt, one decoded token for rows of unequal length, and a second prompt."""
    length, past_length, last_positions = sizes
    x, past = randn(len(last_positions), length, 128), randn(2, len(last_positions), 2, past_length, 16, seed=1)
    for row, end in enumerate(last_positions):
        past[:, row, :, end + 1 - length :] = 0
    tables = randn(2, 6, 8, seed=2) / 2 if rotary else []
    make_microsoft_case(
        "GroupQueryAttention",
        *([x, None, None] if packed else np.split(x, [64, 96], 2)),
        *past,
        np.int32(last_positions),
        np.int32(past_length + length),
        *tables,
        outputs=3,
        num_heads=4,
        kv_num_heads=2,
        do_rotary=rotary,
        rotary_interleaved=draw_choice(data, 0, 1),
        local_window_size=draw_optional(data, 2),
        softcap=draw_optional(data, 2.0),
    ).assert_matches_ort(device)


@given(st.data(), st.sampled_from([4, 8]), st.sampled_from([40, 48]))
def test_matmul_n_bits(device, data, bits, inner_size):
    zero_points = draw_optional(data, make_random_integers(np.uint8, 5, -(-3 * bits // 8), seed=1))
    inputs = (
        randn(2, inner_size),
        make_random_integers(np.uint8, 5, 3, 2 * bits),
        randn(5, 3) / 2**bits,
        zero_points,
        None,
        draw_optional(data, randn(5)),
    )
    make_microsoft_case(
        "MatMulNBits", *inputs, initializer_indices=[1, 2], K=inner_size, N=5, bits=bits, block_size=16
    ).assert_matches_ort(device)


def test_unsupported_attribute_value_is_named_in_the_error(device):
    with pytest.raises(UnsupportedOnnxError, match="do_rotary=1"):
        make_microsoft_case("Attention", X, randn(8, 24), num_heads=2, do_rotary=1).compute_outputs(device)
