"""Softmax, LogSoftmax, Hardmax, normalization ops, Dropout and losses."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.onnx_frontend.graphs import randn, to_f32, to_i64
from tests.onnx_frontend.nodes import draw_optional, make_node_case


@given(
    st.sampled_from(["Softmax", "LogSoftmax", "Hardmax"]), st.sampled_from([11, 13]), st.sampled_from([None, 0, 1, -1])
)
def test_softmax_family_follows_its_opset(device, op_type, opset, axis):
    make_node_case(op_type, 4 * randn(2, 3, 4), opset=opset, axis=axis).assert_matches_ort(device)


def test_log_softmax_keeps_a_tiny_log_probability(device):
    (actual,) = make_node_case("LogSoftmax", to_f32([0, -30, -np.inf])).compute_outputs(device)
    np.testing.assert_allclose(actual, [-np.exp(-30), -30, -np.inf], rtol=1e-6)


def make_norm_parameters(*shape):
    return randn(*shape, seed=1), randn(*shape, seed=2), randn(*shape, seed=3), randn(*shape, seed=4) ** 2 + 0.1


@pytest.mark.parametrize("opset", [7, 9, 15])
@pytest.mark.parametrize("sizes", [(), (4,), (2, 2, 3)])
def test_batch_normalization(opset, sizes, device):
    make_node_case(
        "BatchNormalization", randn(2, 3, *sizes), *make_norm_parameters(3), opset=opset, epsilon=0.1
    ).assert_matches_ort(device)


def test_non_spatial_batch_normalization(device):
    make_node_case(
        "BatchNormalization", randn(2, 3, 4), *make_norm_parameters(3, 4), opset=7, spatial=0
    ).assert_matches_ort(device)


def test_batch_normalization_in_training_mode(device):
    x, (scale, bias, mean, var) = randn(4, 3, 5), make_norm_parameters(3)
    batch_mean, batch_var = x.mean((0, 2)), x.var((0, 2))
    y = (x - batch_mean[:, None]) / np.sqrt(batch_var[:, None] + 1e-5) * scale[:, None] + bias[:, None]
    expected = [y, 0.75 * mean + 0.25 * batch_mean, 0.75 * var + 0.25 * batch_var, batch_mean, batch_var]
    inputs = x, scale, bias, mean, var
    make_node_case("BatchNormalization", *inputs, opset=9, outputs=5, momentum=0.75).assert_outputs_match(
        device, expected
    )
    make_node_case("BatchNormalization", *inputs, outputs=3, momentum=0.75, training_mode=1).assert_outputs_match(
        device, expected[:3]
    )


@pytest.mark.parametrize(("opset", "scale_count"), [(18, 2), (21, 6)])
def test_group_normalization_follows_its_opset(opset, scale_count, device):
    x, (scale, bias, *_) = randn(2, 6, 5), make_norm_parameters(scale_count)
    groups = x.reshape(2, 2, -1)
    normalized = ((groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)).reshape(
        2, scale_count, -1
    )
    expected = (normalized * scale[:, None] + bias[:, None]).reshape(x.shape)
    make_node_case("GroupNormalization", x, scale, bias, opset=opset, num_groups=2).assert_outputs_match(
        device, [expected]
    )


@pytest.mark.parametrize("shape", [(2, 3, 5), (1, 3, 2, 3, 2)])
def test_instance_normalization(shape, device):
    make_node_case("InstanceNormalization", randn(*shape), *make_norm_parameters(3)[:2], opset=7).assert_matches_ort(
        device
    )


@pytest.mark.parametrize("scale_shape", [(3, 4), (4,), (2, 1, 4)])
def test_layer_and_rms_normalization_broadcast_their_scale(scale_shape, device):
    x, scale = randn(2, 3, 4), randn(*scale_shape, seed=1)
    make_node_case("LayerNormalization", x, scale, axis=1, outputs=3).assert_matches_reference(device)
    make_node_case("RMSNormalization", x, scale, axis=1, opset=23).assert_matches_reference(device)


def test_lrn_with_an_even_window(device):
    x = to_f32([1, 2, 3]).reshape(1, 3, 1, 1)
    make_node_case("LRN", x, size=2, alpha=2.0, beta=1.0).assert_outputs_match(
        device, [x / to_f32([6, 14, 10]).reshape(x.shape)]
    )


def test_lp_normalization_of_zero_and_huge_vectors(device):
    make_node_case("LpNormalization", to_f32([[0, 0], [3e30, -4e30]])).assert_outputs_match(
        device, [to_f32([[0, 0], [0.6, -0.8]])]
    )


@pytest.mark.parametrize(("opset", "mask_type"), [(7, np.float32), (10, bool), (12, bool)])
def test_dropout_is_the_identity_in_inference(opset, mask_type, device):
    make_node_case("Dropout", randn(5), opset=opset, outputs=2).assert_outputs_match(
        device, [randn(5), np.ones(5, mask_type)]
    )


def test_dropout_in_training(device):
    x = randn(10_000)
    unseeded, seeded = (make_node_case("Dropout", x, to_f32(0.25), True, outputs=2, seed=seed) for seed in (None, 3))
    y, mask = unseeded.compute_outputs(device)
    assert mask.mean() == pytest.approx(0.75, abs=0.02)
    np.testing.assert_allclose(y, x * mask / 0.75, rtol=1e-6)
    assert (unseeded.compute_outputs(device)[1] != mask).any()
    seeded.assert_outputs_match(device, seeded.compute_outputs(device))
    with pytest.raises(ValueError, match="ratio"):
        make_node_case("Dropout", x, to_f32(1), True).compute_outputs(device)


@given(
    st.data(),
    st.sampled_from(["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"]),
    st.sampled_from(["none", "sum", "mean"]),
    st.sampled_from([None, 1, -100]),
)
def test_losses(device, data, op_type, reduction, ignore_index):
    labels = to_i64([[0, 3, ignore_index or 2], [1, 1, 2]])
    inputs = randn(2, 4, 3), labels, draw_optional(data, to_f32([0.5, 1, 2, 3]))
    make_node_case(op_type, *inputs, opset=13, reduction=reduction, ignore_index=ignore_index).assert_matches_reference(
        device
    )


@pytest.mark.parametrize("label", [-1, 4])
def test_out_of_range_label_raises(label, device):
    with pytest.raises(IndexError):
        make_node_case("NegativeLogLikelihoodLoss", randn(2, 4), to_i64([0, label])).compute_outputs(device)
