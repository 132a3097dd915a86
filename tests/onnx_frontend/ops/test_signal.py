"""Fourier transforms, window functions and mel filters."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.onnx_frontend.graphs import randn, to_f32, to_i64
from tests.onnx_frontend.nodes import draw_choice, draw_optional, make_node_case


def to_real_pairs(spectrum):
    return to_f32(np.stack([spectrum.real, spectrum.imag], -1))


def to_complex(pairs):
    return pairs.astype(np.float64) @ np.array([1, 1j])[: pairs.shape[-1]]


@given(
    st.data(),
    st.sampled_from(["fft", "ifft", "rfft", "irfft"]),
    st.sampled_from([None, 3, 8]),
    st.sampled_from([None, 0, -2]),
)
def test_dft(device, data, kind, length, axis):
    x, opset = randn(3, 5, 6, {"rfft": 1, "irfft": 2}.get(kind) or draw_choice(data, 1, 2)), draw_choice(data, 17, 20)
    dim = {None: 1 if opset == 17 else 2, 0: 0, -2: 2}[axis]
    expected = to_real_pairs(
        getattr(np.fft, kind)(to_complex(x).real if kind == "rfft" else to_complex(x), length, dim)
    )
    inputs, attributes = ([x, length], {"axis": axis}) if opset == 17 else ([x, length, axis], {})
    case = make_node_case(
        "DFT", *inputs, opset=opset, inverse=int(kind[0] == "i"), onesided=int("r" in kind), **attributes
    )
    case.assert_outputs_match(device, [expected[..., :1] if kind == "irfft" else expected])


@given(st.data(), st.integers(1, 2), st.integers(1, 5), st.integers(4, 7))
def test_stft(device, data, component_count, step, length):
    x, window, onesided = (
        randn(2, 20, component_count),
        draw_optional(data, randn(length, seed=1)),
        int(component_count == 1),
    )
    frames = np.lib.stride_tricks.sliding_window_view(to_complex(x), length, 1)[:, ::step]
    expected = np.fft.fft(frames if window is None else frames * window)[..., : length // 2 + 1 if onesided else length]
    frame_length = length if window is None else draw_optional(data, length)
    make_node_case("STFT", x, step, window, frame_length, onesided=onesided).assert_outputs_match(
        device, [to_real_pairs(expected)]
    )


def test_onesided_dft_of_a_complex_signal_raises(device):
    with pytest.raises(ValueError, match="needs a real signal"):
        make_node_case("DFT", randn(1, 4, 2), onesided=1).compute_outputs(device)


@given(st.sampled_from(["HannWindow", "HammingWindow", "BlackmanWindow"]), st.integers(2, 30), st.integers(0, 1))
def test_windows(device, op_type, size, periodic):
    make_node_case(op_type, to_i64(size), opset=17, periodic=periodic).assert_matches_ort(device)


@given(st.integers(1, 40), st.sampled_from([16, 400, 512]), st.sampled_from([0, 20, 125]))
def test_mel_weight_matrix(device, bin_count, length, lower_edge_hertz):
    make_node_case(
        "MelWeightMatrix", bin_count, length, 16000, to_f32(lower_edge_hertz), to_f32(7600), opset=17
    ).assert_matches_ort(device)
