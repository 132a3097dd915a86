import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import minigrad as mg
from tests.onnx_frontend.graphs import (
    assert_matches_ort,
    make_tiny_transformer,
    parse_model,
    randn,
    rename_values,
    to_f32,
    to_i64,
)


def get_trainable_names(module):
    return {name for name, weight in module.named_weights().items() if weight.requires_grad}


def test_initializer_is_trainable(device):
    module = mg.load_onnx(parse_model("(float[1, 1] x) => (y) { y = MatMul(x, w) }", w=to_f32([[3]])), device)
    module(torch.tensor([[2.0]], device=device)).backward()
    (weight,) = module.parameters()
    assert weight.grad.tolist() == [[2]]


def test_shapes_scales_and_statistics_are_not_trainable(device):
    proto = parse_model(
        """(float[1, 2, 2, 2] x) => (y) {
            n = BatchNormalization(x, gain, bias, mean, var)
            scales = Concat<axis = 0>(outer, inner)
            big = Resize(n, "", scales)
            flat = Reshape(big, shape)
            y = Add(flat, epsilon)
        }""",
        gain=randn(2), bias=randn(2, seed=1), mean=randn(2, seed=2), var=to_f32([1, 2]), outer=to_f32([1, 1]),
        inner=to_f32([2, 2]), shape=to_i64([-1]), epsilon=to_f32(0.5), unused=randn(3),
    )  # fmt: skip
    module = assert_matches_ort(proto, device, {"x": randn(1, 2, 2, 2)})
    assert dict(module.named_parameters()).keys() == {"gain", "bias"}
    assert module.state_dict().keys() == {"gain", "bias", "mean", "var"}


def test_constants_are_trainable_only_when_used_as_weights():
    proto = parse_model("""(float[1, 2] x) => (y) {
        offset = Constant<value = float[2] {1, 2}>()
        matrix = Constant<value = float[2, 2] {1, 2, 3, 4}>()
        bias = Constant<value_floats = [5.0, 6.0]>()
        gain = Constant<value = float[2] {7, 8}>()
        single = Constant<value = float[1] {9}>()
        a = Add(x, offset) b = MatMul(a, matrix) c = Add(b, bias)
        root = Sqrt(c) d = Div(c, root) e = Mul(d, gain) y = Add(e, single)
    }""")
    assert get_trainable_names(assert_matches_ort(proto, "cpu", {"x": to_f32([[1, 2]])})) == {"matrix", "bias", "gain"}


def test_shared_weights_stay_shared_and_equal_ones_distinct():
    text = "(float[1] x) => (y) { a = Mul(x, u) alias = Identity(u) b = Mul(a, alias) y = Mul(b, v) }"
    module = mg.load_onnx(parse_model(text, u=to_f32([3]), v=to_f32([3])))
    module(torch.ones(1)).backward()
    assert {name: weight.grad.item() for name, weight in module.named_parameters()} == {"u": 18, "v": 9}


@pytest.mark.parametrize(
    ("trainable", "expected"),
    [(None, {"u", "v"}), (False, set()), (["v"], {"v"}), (lambda name: name == "u", {"u"}), ({"t"}, {"t"})],
)
def test_trainable_overrides_the_default(trainable, expected):
    text = "(float[1] x) => (y) { a = Mul(x, u) b = Mul(a, v) y = Mul(b, t) }"
    module = mg.load_onnx(parse_model(text, u=to_f32([2]), v=to_f32([3]), t=to_f32(4)), trainable=trainable)
    assert get_trainable_names(module) == expected
    assert module.state_dict().keys() == {"u", "v"} | expected
    assert module(torch.ones(1)).item() == 24


def test_trainable_must_name_a_float_tensor():
    with pytest.raises(ValueError, match="'nothing'"):
        mg.load_onnx(make_tiny_transformer(), trainable=["nothing"])


def test_dotted_names_are_submodule_paths():
    module = mg.load_onnx(make_tiny_transformer())
    names = {"embed.words.weight", "embed.0.weight", "onnx::MatMul_7"}
    assert module.state_dict().keys() == dict(module.named_parameters()).keys() == names
    assert module.get_parameter("embed.words.weight") is module.embed.words.weight


SPECIAL_NAMES = [
    "a",
    "a.b",
    "a..b",
    ".",
    "forward",
    "training",
    "_tree",
    "a.weight.to",
    "_renamed.weight0",
    "class",
    'x")\n#',
]


@given(st.lists(st.sampled_from(SPECIAL_NAMES) | st.text(min_size=1), min_size=3, max_size=3, unique=True))
@example(["a.b", "a", "a.b.c"])
@example(["forward", "_renamed.weight0", "_renamed.weight1"])
def test_any_name_is_its_state_dict_key(names):
    def load_module(values):
        text = "(float[1] input) => (output) { first = Mul(input, u) second = Add(first, v) output = Div(second, w) }"
        proto = parse_model(text, **{name: to_f32([value]) for name, value in zip("uvw", values, strict=True)})
        return torch.nn.Sequential(mg.load_onnx(rename_values(proto, **dict(zip("uvw", names, strict=True)))))

    source, target = load_module([2, 3, 4]), load_module([0, 0, 1])
    state = source.state_dict()
    assert {key: value.item() for key, value in state.items()} == {f"0.{n}": i + 2 for i, n in enumerate(names)}
    target.load_state_dict(state)
    assert target(torch.ones(1)).item() == 1.25


def test_outputs_do_not_alias_the_model():
    module = mg.load_onnx(parse_model("() => (y, k) { y = Transpose(w) }", w=to_f32([[1, 2]]), k=to_i64([7])))
    for array in module.run({}).values():
        array[:] = 0
    assert [array.tolist() for array in module.run({}).values()] == [[[1], [2]], [7]]


def test_training_leaves_the_proto_unchanged():
    proto = make_tiny_transformer()
    before = proto.SerializeToString()
    for weight in mg.load_onnx(proto).parameters():
        weight.data.fill_(np.pi)
    assert proto.SerializeToString() == before
