"""Resize, grid sampling and ops on boxes."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.onnx_frontend.graphs import randn, to_f32, to_i64
from tests.onnx_frontend.nodes import draw_choice, draw_ints, draw_optional, make_node_case

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
scales = st.sampled_from([0.3, 0.5, 0.75, 1.0, 1.5, 2.0, 3.0])
flags = st.integers(0, 1)


@given(
    st.data(), st.sampled_from(["linear", "cubic"]), st.sampled_from([*TRANSFORMS, "tf_crop_and_resize"]), flags, flags
)
def test_resize_filters(device, data, mode, transform, antialias, exclude_outside):
    # For transforms that use the output length, the reference in onnx 1.23 computes it from a scale without rounding.
    uses_length = transform in ("pytorch_half_pixel", "align_corners", "tf_crop_and_resize")
    by_sizes = uses_length or data.draw(st.booleans())
    target = [None, to_i64(draw_ints(data, 2, 2, 12))] if by_sizes else [to_f32([data.draw(scales), data.draw(scales)])]
    make_node_case(
        "Resize",
        randn(2, 6, 2, 8),
        to_f32([0.1, -0.21, 0.9, 1.13]) if transform == "tf_crop_and_resize" else None,
        *target,
        axes=[3, 1],
        mode=mode,
        antialias=antialias,
        exclude_outside=exclude_outside,
        coordinate_transformation_mode=transform,
        cubic_coeff_a=draw_choice(data, -0.5, -0.75),
        extrapolation_value=7.0,
        keep_aspect_ratio_policy=None
        if uses_length or not by_sizes
        else draw_choice(data, "stretch", "not_larger", "not_smaller"),
    ).assert_matches_reference(device)


@given(
    st.data(), st.sampled_from(["nearest", "linear", "cubic"]), st.sampled_from(TRANSFORMS), st.sampled_from(ROUNDINGS)
)
def test_resize_to_sizes(device, data, mode, transform, rounding):
    inputs = randn(1, 2, 4, 8), None, None, to_i64([1, 2, draw_choice(data, 1, 2, 8), draw_choice(data, 1, 4, 16)])
    make_node_case(
        "Resize", *inputs, mode=mode, coordinate_transformation_mode=transform, nearest_mode=rounding
    ).assert_matches_ort(device)


@given(scales, st.sampled_from(["linear", "cubic"]), st.sampled_from(TRANSFORMS))
def test_resize_by_scales(device, scale, mode, transform):
    inputs = randn(1, 2, 5, 7), None, to_f32([1, 1, scale, 1.7])
    make_node_case("Resize", *inputs, mode=mode, coordinate_transformation_mode=transform).assert_matches_ort(device)


@given(scales, scales, st.sampled_from(["nearest", "linear"]))
def test_resize_of_opset_10(device, height_scale, width_scale, mode):
    make_node_case(
        "Resize", randn(1, 2, 10, 7), to_f32([1, 1, height_scale, width_scale]), opset=10, mode=mode
    ).assert_matches_ort(device)


def test_symmetric_resize_at_integer_coordinates(device):
    """ONNX's reference is off by one pixel here, where a coordinate is an integer except for rounding error."""
    attributes = {"mode": "linear", "coordinate_transformation_mode": "half_pixel_symmetric"}
    make_node_case("Resize", randn(1, 1, 7, 8), None, to_f32([1, 1, 0.5, 0.3]), **attributes).assert_matches_ort(device)


def test_resize_of_opset_11_with_empty_inputs(device):
    inputs = randn(1, 1, 4, 4), to_f32([]), to_f32([]), to_i64([1, 1, 3, 2])
    make_node_case(
        "Resize", *inputs, opset=11, coordinate_transformation_mode="tf_half_pixel_for_nn"
    ).assert_matches_ort(device)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_upsample(mode, device):
    x, factors = randn(1, 2, 3, 4), [1.0, 1.0, 2.0, 1.5]
    make_node_case("Upsample", x, opset=7, scales=factors, mode=mode).assert_matches_ort(device)
    make_node_case("Upsample", x, to_f32(factors), opset=9, mode=mode).assert_matches_ort(device)


def test_resized_integers_round_and_saturate(device):
    x = np.uint8([[0, 255, 255, 0, 0, 13]])
    make_node_case("Resize", x, None, to_f32([1, 2]), mode="cubic").assert_matches_reference(device)


def test_resize_needs_scales_or_sizes(device):
    with pytest.raises(ValueError, match="either 2 scales or 2 sizes"):
        make_node_case("Resize", randn(2, 2), None, to_f32([2, 2]), to_i64([4, 4])).compute_outputs(device)


@given(st.data(), st.integers(1, 3), st.sampled_from(["zeros", "border", "reflection"]), flags)
def test_grid_sample(device, data, rank, padding_mode, align_corners):
    mode = draw_choice(data, "linear", "nearest", *["cubic"] * (rank == 2))
    inputs = randn(2, 2, *draw_ints(data, rank, 2, 4)), randn(2, *[2] * rank, rank, seed=1)
    case = make_node_case("GridSample", *inputs, mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    if rank == 1:  # ONNX Runtime takes only images and volumes.
        case.assert_matches_reference(device)
    else:
        case.assert_matches_ort(device)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_grid_sample_of_opset_16(mode, device):
    make_node_case("GridSample", randn(1, 2, 4, 5), randn(1, 3, 3, 2), opset=16, mode=mode).assert_matches_ort(device)


@given(st.data(), st.integers(2, 3), flags)
def test_affine_grid(device, data, rank, align_corners):
    inputs = randn(2, rank, rank + 1), to_i64([2, 1, *draw_ints(data, rank, 1 + align_corners, 4)])
    make_node_case("AffineGrid", *inputs, align_corners=align_corners).assert_matches_ort(device)


def make_regions(count, seed):
    """Return boxes of which some cross the border of a 6x8 image at `spatial_scale=0.5`."""
    generator = np.random.default_rng(seed)
    start = generator.uniform(-5, 12, (count, 2))
    return to_f32(np.hstack([start, start + generator.uniform(0.1, 12, (count, 2))]))


@given(st.data(), st.sampled_from([10, 16]), st.sampled_from(["avg", "max"]), st.integers(0, 2), st.integers(0, 99))
def test_roi_align(device, data, opset, mode, sampling_ratio, seed):
    transform = draw_optional(data, "output_half_pixel") if opset == 16 else None
    inputs = randn(2, 3, 6, 8) - 1, make_regions(4, seed), to_i64([1, 0, 0, 1])
    attributes = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": sampling_ratio}
    make_node_case(
        "RoiAlign", *inputs, opset=opset, mode=mode, coordinate_transformation_mode=transform, **attributes
    ).assert_matches_ort(device)


def test_roi_align_without_regions(device):
    case = make_node_case("RoiAlign", randn(1, 3, 4, 4), make_regions(0, 0), to_i64([]), output_height=2)
    case.assert_outputs_match(device, [np.zeros((0, 3, 2, 1), np.float32)])


@given(st.integers(0, 99))
def test_max_roi_pool(device, seed):
    rois = np.hstack([to_f32([[1], [0], [1]]), make_regions(3, seed)])
    make_node_case(
        "MaxRoiPool", randn(2, 3, 6, 8), rois, opset=7, pooled_shape=[2, 4], spatial_scale=0.5
    ).assert_matches_ort(device)


@given(st.data(), flags, st.integers(0, 99))
def test_non_max_suppression(device, data, center_point_box, seed):
    boxes = np.abs(make_regions(40, seed)).reshape(2, 20, 4)
    limits = (
        to_i64([draw_choice(data, 0, 3, 2**62)]),
        draw_optional(data, to_f32([0.3])),
        draw_optional(data, to_f32([-0.5])),
    )
    tied_scores = randn(2, 3, 20, seed=seed).round(1)
    make_node_case(
        "NonMaxSuppression", boxes, tied_scores, *limits, center_point_box=center_point_box
    ).assert_matches_ort(device)
