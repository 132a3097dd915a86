"""Convolutions and pooling, with the attribute combinations that ONNX's node tests do not cover."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.onnx_frontend.graphs import randn, to_f32, to_i64
from tests.onnx_frontend.nodes import draw_choice, draw_ints, draw_optional, make_node_case

ranks = st.integers(1, 3)


def draw_window(data, rank, **explicit_only):
    """Draw window attributes. ONNX Runtime ignores dilations with `auto_pad`, so only explicit pads get them."""
    attributes = {"kernel_shape": draw_ints(data, rank, 2, 3), "strides": draw_ints(data, rank, 1, 2)}
    if data.draw(st.booleans()):
        return attributes | {"auto_pad": draw_choice(data, "VALID", "SAME_UPPER", "SAME_LOWER")}
    return (
        attributes | explicit_only | {"pads": draw_ints(data, 2 * rank, 0, 1), "dilations": draw_ints(data, rank, 1, 2)}
    )


@given(st.data(), ranks, st.sampled_from([10, 11, 22]))
def test_conv_transpose(device, data, rank, opset):
    attributes, sizes = draw_window(data, rank), draw_ints(data, rank, 3, 4)
    strides, kernel = attributes["strides"], attributes["kernel_shape"]
    attributes["output_padding"] = [data.draw(st.integers(0, stride - 1)) for stride in strides]
    if "pads" in attributes and data.draw(st.booleans()):
        del attributes["pads"]
        attributes["output_shape"] = [
            (n - 1) * s + data.draw(st.integers(1, 2)) for n, s in zip(sizes, strides, strict=True)
        ]
    inputs = randn(2, 4, *sizes), randn(4, 3, *kernel, seed=1), draw_optional(data, randn(6, seed=2))
    make_node_case("ConvTranspose", *inputs, opset=opset, group=2, **attributes).assert_matches_ort(device)


def test_conv_transpose_same_padding_with_a_stride_beyond_the_kernel(device):
    case = make_node_case(
        "ConvTranspose", to_f32([[[1, 2]]]), to_f32([[[3]]]), to_f32([1]), strides=[3], auto_pad="SAME_UPPER"
    )
    case.assert_outputs_match(device, [to_f32([[[4, 1, 1, 7, 1, 1]]])])


def test_same_padding_counts_the_dilation(device):
    case = make_node_case("Conv", to_f32([[[1, 2, 3]]]), to_f32([[[1, 10]]]), dilations=[2], auto_pad="SAME_UPPER")
    case.assert_outputs_match(device, [to_f32([[[20, 31, 2]]])])


@given(st.data(), ranks, st.integers(0, 1), st.integers(0, 1))
def test_max_pool_with_indices(device, data, rank, ceil_mode, storage_order):
    x, attributes = randn(2, 2, *draw_ints(data, rank, 5, 7)), draw_window(data, rank, ceil_mode=ceil_mode)
    make_node_case("MaxPool", x, outputs=2, storage_order=storage_order, **attributes).assert_matches_ort(device)


@given(st.data(), ranks, st.integers(0, 1), st.integers(0, 1))
def test_average_pool(device, data, rank, ceil_mode, count_include_pad):
    x, attributes = randn(2, 2, *draw_ints(data, rank, 5, 7)), draw_window(data, rank, ceil_mode=ceil_mode)
    make_node_case("AveragePool", x, count_include_pad=count_include_pad, **attributes).assert_matches_ort(device)


def test_average_pool_counts_pads_but_not_the_overhang_of_ceil_mode(device):
    x = randn(1, 1, 6, 6)
    expected = F.avg_pool2d(torch.tensor(x), 3, 2, 1, ceil_mode=True, count_include_pad=True).numpy()
    case = make_node_case(
        "AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, ceil_mode=1, count_include_pad=1
    )
    case.assert_outputs_match(device, [expected])


@given(st.data(), ranks, st.integers(1, 3))
def test_lp_pool(device, data, rank, p):
    make_node_case(
        "LpPool", randn(1, 2, *draw_ints(data, rank, 5, 7)), opset=18, p=p, **draw_window(data, rank)
    ).assert_matches_ort(device)


@pytest.mark.parametrize("op_type", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
@pytest.mark.parametrize("sizes", [(5,), (2, 3, 4)])
def test_global_pools(op_type, sizes, device):
    make_node_case(op_type, randn(2, 3, *sizes), opset=7).assert_matches_ort(device)


def test_max_unpool_restores_each_maximum(device):
    x, window = randn(2, 3, 4, 6), {"kernel_shape": [2, 2], "strides": [2, 2]}
    pooled, indices = make_node_case("MaxPool", x, outputs=2, **window).compute_outputs(device)
    make_node_case("MaxUnpool", pooled, indices, **window).assert_outputs_match(
        device, [np.where(np.isin(x, pooled), x, 0)]
    )


@given(st.data(), st.integers(1, 2), st.integers(1, 2))
def test_deform_conv(device, data, group, offset_group):
    kernel, strides, pads = draw_ints(data, 2, 1, 3), draw_ints(data, 2, 1, 2), draw_ints(data, 4, 0, 1)
    sizes = [(5 + pads[axis] + pads[axis + 2] - kernel[axis]) // strides[axis] + 1 for axis in range(2)]
    tap_count = offset_group * math.prod(kernel)
    inputs = randn(2, 4, 5, 5), randn(2, 4 // group, *kernel, seed=1), randn(2, 2 * tap_count, *sizes, seed=2), randn(2)
    mask = draw_optional(data, randn(2, tap_count, *sizes, seed=3))
    make_node_case(
        "DeformConv", *inputs, mask, group=group, offset_group=offset_group, strides=strides, pads=pads
    ).assert_matches_ort(device)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_without_offsets_is_conv(rank, device):
    x, weight, offset = (
        randn(2, 2, *[4] * rank),
        randn(3, 2, *[2] * rank),
        np.zeros((2, rank * 2**rank, *[2] * rank), "f"),
    )
    (expected,) = make_node_case("Conv", x, weight, dilations=[2] * rank).compute_outputs(device)
    make_node_case("DeformConv", x, weight, offset, dilations=[2] * rank).assert_outputs_match(device, [expected])


@given(st.data(), ranks)
def test_col2im(device, data, rank):
    image, block, strides, pads = (
        draw_ints(data, *spec) for spec in [(rank, 4, 5), (rank, 1, 2), (rank, 1, 2), (2 * rank, 0, 1)]
    )
    block_count = math.prod(
        (image[axis] + pads[axis] + pads[axis + rank] - 2 * block[axis] + 1) // strides[axis] + 1
        for axis in range(rank)
    )
    inputs = randn(2, 2 * math.prod(block), block_count), to_i64(image), to_i64(block)
    make_node_case("Col2Im", *inputs, strides=strides, pads=pads, dilations=[2] * rank).assert_matches_reference(device)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"strides": [0]}, "strides must have a positive entry"),
        ({"pads": [1]}, "pads must have two"),
        ({"pads": [1, 1], "auto_pad": "VALID"}, "cannot be combined"),
        ({"kernel_shape": [3]}, "does not match a weight"),
    ],
)
def test_invalid_window_attributes_raise(attributes, message, device):
    with pytest.raises(ValueError, match=message):
        make_node_case("Conv", randn(1, 1, 5), randn(1, 1, 2), **attributes).compute_outputs(device)
