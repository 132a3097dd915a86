"""Each pattern-matching pass fuses its decompositions, skips near misses, and preserves outputs and gradients."""

import numpy as np
import pytest
import torch

import minigrad as mg
from minigrad.onnx_frontend import rewrites
from tests.onnx_frontend.graphs import make_tiny_transformer, make_tokens, parse_model, randn, to_f32, to_i64
from tests.onnx_frontend.rewrites.checks import check_model, count_calls

pytestmark = pytest.mark.kernels

SCALARS = {"half": 0.5, "one": 1, "two": 2, "three": 3, "sqrt2": 2**0.5, "inverse": 0.5**0.5, "eps": 1e-5}
SCALARS |= {"cubic": 0.044715, "slope": (2 / np.pi) ** 0.5, "inexact_sqrt2": 1.41}
CONSTANTS = {name: to_f32(value) for name, value in SCALARS.items()} | {"last": to_i64([-1]), "middle": to_i64([1])}


def select_passes(monkeypatch, *names):
    monkeypatch.setattr(rewrites, "PASSES", [function for function in rewrites.PASSES if function.__name__ in names])


def make_model(body, opset=18, **weights):
    return parse_model(f"(float[A, B, 8] x) => (y) {{ {body} }}", opset, **CONSTANTS, **weights)


GELU_DECOMPOSITIONS = {
    "bert": "d = Div(x, sqrt2) e = Erf(d) g = Add(e, one) m = Mul(x, g) y = Mul(m, half)",
    "halved first": "d = Mul(inverse, x) e = Erf(d) g = Add(one, e) m = Mul(half, x) y = Mul(g, m)",
    "halved gate": "d = Div(x, sqrt2) e = Erf(d) g = Add(e, one) m = Mul(half, g) y = Mul(x, m)",
    "bloom": """h = Mul(x, half) k = Mul(cubic, x) c = Mul(k, x) f = Add(one, c) s = Mul(x, slope) a = Mul(s, f)
        t = Tanh(a) g = Add(one, t) y = Mul(h, g)""",
    "gpt-2": """h = Mul(x, half) c = Pow(x, three) k = Mul(c, cubic) s = Add(x, k) a = Mul(s, slope) t = Tanh(a)
        g = Add(t, one) y = Mul(h, g)""",
}


@pytest.mark.parametrize("name", GELU_DECOMPOSITIONS)
def test_gelu(device, monkeypatch, name):
    select_passes(monkeypatch, "fuse_gelu")
    assert count_calls(check_model(make_model(GELU_DECOMPOSITIONS[name]), device, randn(2, 3, 8))) == {"Gelu": 1}


@pytest.mark.parametrize("change", [("sqrt2", "inexact_sqrt2"), ("Mul(x, g)", "Mul(d, g)"), ("m, half", "m, two")])
def test_near_misses_of_gelu_are_not_fused(device, monkeypatch, change):
    select_passes(monkeypatch, "fuse_gelu")
    assert "Gelu" not in count_calls(
        check_model(make_model(GELU_DECOMPOSITIONS["bert"].replace(*change)), device, randn(2, 3, 8))
    )


SUBTRACT_MEAN = "m = ReduceMean(x, last) d = Sub(x, m) "
RMS = "s = Pow(d, two) v = ReduceMean(s, last) e = Add(v, eps) r = Sqrt(e) "
NORM_DECOMPOSITIONS = {
    "layer": (SUBTRACT_MEAN + RMS + "n = Div(d, r) g = Mul(n, w) y = Add(g, b)", {"LayerNorm": 1}),
    "without affine": (SUBTRACT_MEAN + RMS.replace("Pow(d, two)", "Mul(d, d)") + "y = Div(d, r)", {"LayerNorm": 1}),
    "rms": ("d = Neg(x) " + RMS + "i = Div(one, r) n = Mul(d, i) y = Mul(w, n)", {"Neg": 1, "RMSNorm": 1}),
    "reciprocal": ("d = Neg(x) " + RMS + "i = Reciprocal(r) y = Mul(i, d)", {"Neg": 1, "RMSNorm": 1}),
    "over channels": (
        (SUBTRACT_MEAN + RMS).replace("last", "middle") + "n = Div(d, r) y = Mul(n, w)",
        {"LayerNorm": 1},
    ),
    "a scale that broadcasts": (SUBTRACT_MEAN + RMS + "n = Div(d, r) y = Mul(n, rows)", {"LayerNorm": 1}),
    "centered on another axis": (
        SUBTRACT_MEAN.replace("last", "middle") + RMS + "y = Div(d, r)",
        {"ReduceMean": 1, "Sub": 1, "RMSNorm": 1},
    ),
}


@pytest.mark.parametrize("single_pass", [True, False])
@pytest.mark.parametrize("name", NORM_DECOMPOSITIONS)
def test_normalization(device, monkeypatch, name, single_pass):
    body, expected = NORM_DECOMPOSITIONS[name]
    if single_pass:
        select_passes(monkeypatch, "fuse_normalization")
    module = check_model(
        make_model(body, w=randn(8, seed=1), b=randn(8, seed=2), rows=randn(3, 1)), device, randn(2, 3, 8)
    )
    assert count_calls(module) == expected if single_pass else count_calls(module).total() == 1


def test_common_subexpressions_and_identities_are_eliminated(device, monkeypatch):
    select_passes(monkeypatch, "simplify_graph")
    body = """i = Identity(x) d = Dropout(i) c = Constant<value = float {2}>() a = Mul(d, two) b = Mul(x, c)
        other = Mul(x, three) s = Sum(a, b, other) first = Constant<value = int64 {-1}>()
        g = Gather<axis = 1>(s, first) y = Neg(g)"""
    assert count_calls(check_model(make_model(body), device, randn(2, 3, 8))) == {
        "Mul": 2,
        "Sum": 1,
        "Select": 1,
        "Neg": 1,
    }


def test_random_ops_are_not_merged(device):
    proto = make_model("a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)")

    assert mg.load_onnx(proto, device)(torch.zeros(2, 3, 8, device=device)).abs().min() > 0


@pytest.mark.parametrize(
    ("inner", "outer"), [([-1, 3, 4], [2, 2, 4, 3]), ([-1, 4, 3], [2, 2, 4, 3]), ([0, 6, 4], [-1])]
)
def test_a_transpose_via_3d_reshapes(device, inner, outer):
    text = """(float[2, 2, 3, 4] x) => (y) { a = Reshape(x, inner) b = Transpose<perm = [0, 2, 1]>(a)
        y = Reshape(b, outer) }"""
    module = check_model(parse_model(text, inner=to_i64(inner), outer=to_i64(outer)), device, randn(2, 2, 3, 4))
    assert count_calls(module) == {"SwapLastAxes": 1}


@pytest.mark.parametrize("pass_name", [*(function.__name__ for function in rewrites.PASSES), "all"])
def test_each_pass_preserves_a_transformer(device, monkeypatch, pass_name):
    if pass_name != "all":
        select_passes(monkeypatch, pass_name)
    module = check_model(make_tiny_transformer(), device, *make_tokens(2, 5))
    assert ("Attention" in count_calls(module)) == (pass_name in ("fuse_attention", "all"))


def test_subgraphs_are_rewritten_too(device):
    text = f"""(float[A, B, 8] x, bool c) => (z) {{ i = Identity(x) n = Neg(i) duplicate = Neg(x)
        z = If(c) <then_branch = a() => (y) {{ {GELU_DECOMPOSITIONS["bert"]} }},
            else_branch = b() => (u) {{ u = Add(duplicate, n) }}> }}"""
    for condition in (True, False):
        module = check_model(parse_model(text, **CONSTANTS), device, randn(2, 3, 8), condition)
    assert "gelu" in module.source and "erf" not in module.source
