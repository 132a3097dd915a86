"""Attention, RotaryEmbedding and Einsum."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from tests.onnx_frontend.graphs import randn, to_i64
from tests.onnx_frontend.nodes import draw_choice, draw_optional, make_node_case, make_random_integers


@given(st.data(), st.sampled_from([1, 2, 4]), st.sampled_from(["none", "past", "lengths"]), st.sampled_from([1, 4]))
def test_attention(device, data, kv_heads, cache, outputs):
    key_count = 7 if cache == "past" else 5
    mask = randn(*draw_choice(data, (3, key_count), (2, 1, 3, key_count), (4, 3, key_count - 1)), seed=5)
    inputs = [randn(2, 4, 3, 8), randn(2, kv_heads, 5, 8, seed=1), randn(2, kv_heads, 5, 6, seed=2)]
    inputs.append(draw_choice(data, None, mask, mask > 0))
    if cache == "past":
        inputs += [randn(2, kv_heads, 2, 8, seed=3), randn(2, kv_heads, 2, 6, seed=4)]
    if cache == "lengths":
        inputs += [None, None, to_i64([2, 4])]
    make_node_case(
        "Attention",
        *inputs,
        opset=25,
        outputs=outputs,
        is_causal=draw_choice(data, 0, 1),
        left_window_size=draw_optional(data, 1),
        right_window_size=draw_optional(data, 1),
        scale=draw_optional(data, 0.2),
        softcap=draw_optional(data, 1.5),
        qk_matmul_output_mode=draw_choice(data, 1, 2, 3),
    ).assert_matches_reference(device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("softcap", [0.0, 2.0])
def test_fully_masked_query_gives_zeros_and_finite_gradients(dtype, softcap, device):
    mask = np.array([[True, False], [False, False]])
    case = make_node_case(
        "Attention",
        *(randn(1, 2, 2, 8, seed=seed) for seed in range(3)),
        mask,
        opset=23,
        softcap=softcap,
        initializer_indices=range(4),
    )
    module = mg.load_onnx(case.proto, device, dtype)
    y = module()
    y.sum().backward()
    assert y[:, :, 0].all() and not y[:, :, 1].any()
    assert [weight.grad.isfinite().all().item() for weight in module.parameters()] == [True] * 3


def test_past_key_without_past_value_raises(device):
    with pytest.raises(ValueError, match="past_key and past_value go together"):
        make_node_case("Attention", *[randn(1, 1, 2, 4)] * 3, None, randn(1, 1, 2, 4), opset=23).compute_outputs(device)


@given(st.sampled_from([(2, 3, 16), (2, 2, 3, 8)]), st.sampled_from([4, 8]), st.integers(0, 1))
def test_rotary_embedding(device, shape, rotary_size, interleaved):
    inputs = (
        randn(*shape),
        randn(9, rotary_size // 2, seed=1),
        randn(9, rotary_size // 2, seed=2),
        to_i64([[0, 8, 2], [5, 5, 1]]),
    )
    make_node_case(
        "RotaryEmbedding", *inputs, opset=23, num_heads=2, rotary_embedding_dim=rotary_size, interleaved=interleaved
    ).assert_matches_ort(device)


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij, bjk -> bki", [(2, 3, 4), (2, 4, 5)]),
        ("...ij,...jA", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ii", [(3, 3)]),
        ("i,j,j", [(2,), (3,), (3,)]),
        ("ij->ji", [(2, 3)]),
    ],
)
def test_einsum(equation, shapes, dtype, device):
    """The integer results exceed what float64 holds exactly."""
    operands = [make_random_integers(np.int32, *shape).astype(dtype) // 4 for shape in shapes]
    make_node_case("Einsum", *operands, equation=equation).assert_outputs_match(
        device, [np.asarray(np.einsum(equation, *operands))]
    )
