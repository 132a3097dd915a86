"""If and Loop."""

import pickle

import pytest
import torch

import minigrad as mg
from tests.onnx_frontend.graphs import assert_matches_ort, parse_model, randn, run_model, to_f32, to_i64


def test_if_selects_the_branch_on_each_call(device):
    proto = parse_model("""(bool c, float[2] x) => (y) {
        outer = Neg(x)
        y = If(c) <then_branch = yes () => (float[2] a) { a = Add(outer, outer) },
                   else_branch = no () => (float[2] b) { b = Mul(outer, x) }>
    }""")
    module = mg.load_onnx(proto, device)
    actual = [module.run({"c": c, "x": [1, 3]})["y"].tolist() for c in (True, False, True)]
    assert actual == [[-2, -6], [-1, -9], [-2, -6]]


def test_if_on_a_shape_stays_on_the_host(device):
    proto = parse_model("""(float[N, 2] x) => (y) <int64[1] two = {2}, int64[1] rest = {-1}> {
        n = Shape<end = 1>(x)
        c = Equal(n, two)
        target = If(c) <then_branch = yes () => (int64[K] a) { a = Identity(rest) },
                        else_branch = no () => (int64[K] b) { b = Concat<axis = 0>(two, n) }>
        y = Reshape(x, target)
    }""")
    module = assert_matches_ort(proto, device, {"x": randn(2, 2)}, {"x": randn(3, 2)})
    assert "to_host(" not in module.source


def make_counting_loop():
    return parse_model("""(int64 n, float x) => (y, trace) <float one = {1}, bool go = {1}> {
        y, trace = Loop(n, go, x) <body = step (int64 i, bool c, float v) => (bool d, float w, int64 j) {
            d = Identity(c)
            w = Add(v, one)
            j = Identity(i)
        }>
    }""")


@pytest.mark.parametrize("trips", [0, 1, 3])
def test_loop_runs_trip_count_iterations(trips, device):
    outputs = mg.load_onnx(make_counting_loop(), device).run({"n": trips, "x": 0})
    assert outputs["y"] == trips
    assert outputs["trace"].tolist() == list(range(trips))
    assert outputs["trace"].dtype == "int64"


def test_while_loop_with_a_nested_if(device):
    proto = parse_model("""(float x, float limit) => (y) <float two = {2}, bool go = {1}> {
        y = Loop("", go, x) <body = step (int64 i, bool c, float v) => (bool d, float w) {
            small = Less(v, two)
            w = If(small) <then_branch = yes () => (float a) { a = Add(v, x) },
                           else_branch = no () => (float b) { b = Mul(v, two) }>
            d = Less(w, limit)
        }>
    }""")
    assert_matches_ort(proto, device, {"x": to_f32(0.5), "limit": to_f32(20)}, {"x": to_f32(3), "limit": to_f32(1)})


def test_loop_without_trip_count_or_condition_raises(device):
    proto = parse_model("""(float x) => (y) { y = Loop("", "", x) <body = step (int64 i, bool c, float v) => (d, w) {
        d = Identity(c) w = Neg(v) }> }""")
    with pytest.raises(ValueError, match="never end"):
        run_model(proto, device, x=1)


def test_gradient_through_a_loop(device):
    proto = parse_model(
        """(float[1] x) => (y) { y = Loop(n, "", x) <body = step (int64 i, bool c, float[1] v) => (d, u) {
            d = Identity(c) u = Mul(v, w) }> }""",
        n=to_i64(3),
        w=to_f32([2]),
    )
    module = mg.load_onnx(proto, device)
    module(torch.ones(1, device=device)).backward()
    assert module.w.grad.item() == 3 * 2**2
    assert "to_host(" not in module.source


def test_branch_weights_with_the_same_name_stay_distinct(device):
    proto = parse_model("""(bool c, float[1] x) => (y) {
        y = If(c) <then_branch = yes () => (a) <float[1] w = {2}> { a = Mul(x, w) },
                   else_branch = no () => (b) <float[1] w = {5}> { b = Mul(x, w) }>
    }""")
    module = pickle.loads(pickle.dumps(mg.load_onnx(proto, device)))
    assert {key: value.item() for key, value in module.state_dict().items()} == {"w": 2, "w#2": 5}
    assert [module.run({"c": c, "x": [1]})["y"].item() for c in (True, False)] == [2, 5]
