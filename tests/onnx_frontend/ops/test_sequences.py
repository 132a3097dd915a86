"""Sequences and optional values inside a graph, and Scan."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad.onnx_frontend import UnsupportedOnnxError
from tests.onnx_frontend.graphs import assert_matches_ort, parse_model, randn, run_model, to_f32, to_i64

CONSTANTS = {"zero": to_i64(0), "two": to_i64(2), "last": to_i64(-1), "sizes": to_i64([1, 4])}


def make_sequence_model(body, **initializers):
    return parse_model(f"(float[5, N] x) => (y) {{ {body} }}", **CONSTANTS, **initializers)


@pytest.mark.parametrize(
    "body",
    [
        "s = SplitToSequence(x, two) y = SequenceAt(s, last)",
        "s = SplitToSequence(x, sizes) y = SequenceAt(s, zero)",
        "s = SplitToSequence<axis = -1, keepdims = 0>(x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
        "s = SplitToSequence<axis = 1>(x) y = SequenceLength(s)",
        "s = SplitToSequence(x) t = SequenceErase(s, two) u = SequenceErase(t) y = ConcatFromSequence<axis = 1>(u)",
        "n = Neg(x) s = SequenceConstruct(x, x) t = SequenceInsert(s, n, last) y = ConcatFromSequence<axis = 0>(t)",
        "o = Optional(x) y = OptionalGetElement(o)",
        """s = SplitToSequence(x, two)
           t = SequenceMap(s, x) <body = f (float[A, B] a, float[5, B] b) => (float[C, B] c) {
               c = Concat<axis = 0>(a, b) }>
           y = ConcatFromSequence<axis = 0>(t)""",
        """s = SequenceEmpty()
           t = Loop(two, "", s) <body = f (int64 i, bool c, seq(float[N]) u) => (bool d, seq(float[N]) v) {
               d = Identity(c) row = Gather(x, i) v = SequenceInsert(u, row) }>
           y = ConcatFromSequence<axis = -1, new_axis = 1>(t)""",
    ],
    ids=range(9),
)
def test_sequences_match_onnx_runtime(body, device):
    assert_matches_ort(make_sequence_model(body), device, {"x": randn(5, 2)}, {"x": randn(5, 3)})


def test_split_to_sequence_is_differentiable_and_compiles(device):
    module = mg.load_onnx(make_sequence_model("s = SplitToSequence(x, two) y = SequenceAt(s, last)"), device)
    torch.compiler.reset()
    for call in (module, torch.compile(module, fullgraph=True, backend="eager")):
        x = torch.ones(5, 1, device=device, requires_grad=True)
        assert torch.autograd.grad(call(x).sum(), x)[0].flatten().tolist() == [0, 0, 0, 0, 1]


def test_sequence_element_output_does_not_alias_a_weight(device):
    module = mg.load_onnx(
        make_sequence_model("s = SequenceConstruct(w, x) y = SequenceAt(s, zero)", w=to_f32([[1]])), device
    )
    module(torch.ones(5, 1, device=device)).detach().zero_()
    assert module.w.item() == 1


def test_out_of_bounds_position_and_sequence_output_raise(device):
    with pytest.raises(IndexError, match="position 2 is out of bounds for a sequence of 1"):
        run_model(make_sequence_model("s = SequenceConstruct(x) y = SequenceAt(s, two)"), device, x=randn(5, 1))
    with pytest.raises(UnsupportedOnnxError, match="not tensors"):
        mg.load_onnx(make_sequence_model("y = SequenceConstruct(x)"))


SCAN_BODY = "body = f (float[3] a, float[3] item) => (float[3] b, float[3] c) { b = Add(a, item) c = Mul(b, w) }"


@given(st.integers(-2, 1), st.integers(0, 1), st.integers(-2, 1), st.integers(0, 1))
def test_scan_axes_and_directions(device, axis, reverse, out_axis, prepend):
    attributes = f"""num_scan_inputs = 1, scan_input_axes = [{axis}], scan_input_directions = [{reverse}],
        scan_output_axes = [{out_axis}], scan_output_directions = [{prepend}]"""
    proto = parse_model(
        f"(float[3] s, float[3, 3] x) => (t, y) {{ t, y = Scan<{attributes}, {SCAN_BODY}>(s, x) }}", 11, w=randn(3)
    )
    assert_matches_ort(proto, device, {"s": randn(3, seed=1), "x": randn(3, 3, seed=2)})


@pytest.mark.parametrize("reverse", [0, 1])
def test_scan_8_takes_batches_of_uneven_length(reverse, device):
    call = f"Scan<num_scan_inputs = 1, directions = [{reverse}], {SCAN_BODY}>(n, s, x)"
    proto = parse_model(f"(int64[2] n, float[2, 3] s, float[2, 4, 3] x) => (t, y) {{ t, y = {call} }}", 8, w=randn(3))
    assert_matches_ort(proto, device, {"n": to_i64([4, 2]), "s": randn(2, 3), "x": randn(2, 4, 3, seed=1)})


def test_scan_is_differentiable_and_accepts_an_empty_sequence(device):
    proto = parse_model(
        f"(float[3] s, float[T, 3] x) => (t, y) {{ t, y = Scan<num_scan_inputs = 1, {SCAN_BODY}>(s, x) }}", w=randn(3)
    )
    module = mg.load_onnx(proto, device)
    module(torch.zeros(3, device=device), torch.ones(4, 3, device=device))[1].sum().backward()
    assert module.w.grad.tolist() == [1 + 2 + 3 + 4] * 3
    assert module.run({"s": [1, 2, 3], "x": np.zeros((0, 3))})["y"].shape == (0, 3)
