import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad.core.router import force_reference
from minigrad.kernels.matmul import configs, launch
from minigrad.onnx_frontend.fused.matmul import get_matmul_spec
from minigrad.ops import matmul
from tests.onnx_frontend.graphs import parse_model, randn
from tests.onnx_frontend.rewrites.checks import assert_close_to_reference, check_model, count_calls, to_tuple

pytestmark = pytest.mark.kernels

HALF = torch.float16


def make_weights(**shapes):
    return {name: randn(*shape, seed=seed) / 4 for seed, (name, shape) in enumerate(shapes.items())}


def make_linear_model(k=16, n=24):
    text = "(float[A, B, K] x, float[C, D, N] r) => (y) { p = MatMul(x, w) q = Add(b, p) g = Gelu(q) y = Add(g, r) }"
    return parse_model(text, 20, **make_weights(w=(k, n), b=(n,)))


def make_qkv_model():
    nodes = " ".join(f"p{n} = MatMul(x, w{n}) {n} = Add(p{n}, b{n})" for n in "qkv")
    shapes = {f"{kind}{n}": shape for n in "qkv" for kind, shape in (("w", (16, 40)), ("b", (40,)))}
    return parse_model(f"(float[A, B, 16] x) => (q, k, v) {{ {nodes} }}", **make_weights(**shapes))


def make_conv_model():
    text = """(float[N, 3, H, W] x) => (y) {
        a = Conv<pads = [2, 2, 2, 2], strides = [2, 2]>(x, stem)
        n = BatchNormalization(a, gain, shift, mean, var)
        r = Relu(n)
        p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1], strides = [2, 2]>(r)
        b = Conv<pads = [1, 1, 1, 1]>(p, wide, bias)
        s = Sigmoid(b)
        d = Conv<pads = [1, 1, 1, 1], group = 16>(s, depthwise, bias)
        c = Conv<auto_pad = "SAME_UPPER">(d, even)
        t = Add(c, p)
        y = Relu(t)
    }"""
    shapes = {"stem": (8, 3, 5, 5), "wide": (16, 8, 3, 3), "depthwise": (16, 1, 3, 3), "even": (8, 16, 2, 2)}
    return parse_model(
        text, var=1 + np.abs(randn(8)), **make_weights(**shapes, bias=(16,), gain=(8,), shift=(8,), mean=(8,))
    )


@pytest.mark.parametrize("dtype", [torch.float32, HALF, torch.bfloat16])
def test_bias_activation_and_residual_are_fused(device, dtype):
    module = check_model(make_linear_model(), device, randn(2, 5, 16), randn(2, 5, 24), dtype=dtype)
    assert count_calls(module) == {"MatMul+Add+Gelu": 1}


@pytest.mark.parametrize(
    ("proto", "shapes", "expected"),
    [
        (make_linear_model(), [(2, 5, 16), (2, 5, 24)], {"matmul_kernel": 1}),
        (make_qkv_model(), [(2, 5, 16)], {"matmul_kernel": 1}),
        (make_conv_model(), [(2, 3, 14, 11)], {"matmul_kernel": 5, "channels_last_kernel": 3}),
    ],
)
def test_launch_counts(kernel_device, launches, proto, shapes, expected):
    module = check_model(proto, kernel_device, *(randn(*shape) for shape in shapes), dtype=HALF, check_gradients=False)
    launches.clear()
    with torch.no_grad():
        outputs = module(*(torch.randn(shape).to(kernel_device, HALF) for shape in shapes))
    assert launches == expected
    assert all(y.is_contiguous() for y in to_tuple(outputs))


@pytest.mark.parametrize(("proto", "shape"), [(make_qkv_model(), (2, 25, 16)), (make_conv_model(), (2, 3, 14, 11))])
def test_float32_and_gradients(device, proto, shape):
    check_model(proto, device, randn(*shape))


@given(st.integers(1, 3), st.integers(1, 70), st.sampled_from([1, 5, 136]), st.sampled_from([8, 72]), st.booleans())
def test_any_sizes(device, batch_size, m, k, n, broadcasts_residual):
    residual = randn(1 if broadcasts_residual else batch_size, m, n)
    check_model(make_linear_model(k, n), device, randn(batch_size, m, k), residual, dtype=HALF, check_gradients=False)


def test_an_epilogue_that_broadcasts_the_result(device):
    check_model(make_linear_model(), device, randn(1, 5, 16), randn(3, 5, 24), dtype=HALF)


@pytest.mark.parametrize("m", [0, 1, 9])
@pytest.mark.parametrize(
    "body",
    [
        "p = Gemm<transB = 1>(x, transposed, b) y = Relu(p)",
        "t = Transpose(transposed) y = MatMul(x, t)",
        "p = MatMul(x, odd) y = Tanh(p)",
        "p = Gemm<alpha = 0.5>(x, odd, b) y = Tanh(p)",
        "p = MatMul(x, column) y = Tanh(p)",
        "t = Transpose(x) u = Transpose(t) p = Gemm(u, odd, b) r = Reshape(p, flat) y = Relu(r)",
    ],
)
def test_matmul_variants(device, monkeypatch, body, m):
    monkeypatch.setattr(matmul, "MIN_SIZE_FOR_PADDING", 4)
    initializers = make_weights(transposed=(13, 16), odd=(16, 13), b=(13,), column=(16, 1))
    proto = parse_model(f"(float[M, 16] x) => (y) {{ {body} }}", flat=np.array([-1]), **initializers)
    check_model(proto, device, randn(m, 16), dtype=HALF)


@pytest.mark.parametrize("config", configs.CONFIGS)
def test_every_tile_config(kernel_device, monkeypatch, config):
    monkeypatch.setattr(launch, "select_tile_config", lambda geometry, problem_count: config)
    get_matmul_spec.cache_clear()
    inputs = randn(2, 75, 200), randn(2, 75, 136)
    check_model(make_linear_model(200, 136), kernel_device, *inputs, dtype=HALF, check_gradients=False)
    get_matmul_spec.cache_clear()


@given(st.data())
def test_any_convolution(device, data):
    rank, channels = data.draw(st.integers(1, 2)), data.draw(st.sampled_from([1, 3, 8, 10]))

    def draw_ints(low, high, count=rank):
        return data.draw(st.lists(st.integers(low, high), min_size=count, max_size=count))

    group = data.draw(st.sampled_from([1, channels]))
    pads, strides, dilations = draw_ints(0, 2, 2 * rank), draw_ints(1, 3), draw_ints(1, 2)
    options = f"pads = {pads}, strides = {strides}, dilations = {dilations}, group = {group}"
    text = f"(float[{', '.join('NCHW'[: 2 + rank])}] x) => (y) {{ c = Conv<{options}>(x, w, b) y = Tanh(c) }}"
    output_channels = channels if group > 1 else 12
    proto = parse_model(
        text, **make_weights(w=(output_channels, channels // group, *draw_ints(1, 3)), b=(output_channels,))
    )
    check_model(
        proto,
        device,
        randn(data.draw(st.integers(1, 2)), channels, *draw_ints(5, 9)),
        dtype=HALF,
        check_gradients=False,
    )


def test_a_patch_embedding_needs_no_copy(kernel_device, launches):
    text = "(float[N, 3, H, W] x) => (y) { y = Conv<strides = [8, 8]>(x, w) }"
    check_model(parse_model(text, **make_weights(w=(16, 3, 8, 8))), kernel_device, randn(2, 3, 16, 24), dtype=HALF)
    assert set(launches) == {"matmul_kernel"}


@pytest.mark.parametrize("change", ["step", "load_state_dict", "data", "replace"])
@pytest.mark.parametrize(("proto", "shape"), [(make_qkv_model(), (2, 5, 16)), (make_conv_model(), (1, 3, 9, 9))])
def test_outputs_reflect_weight_updates(device, proto, shape, change):
    module, x = mg.load_onnx(proto, device, HALF), torch.randn(shape).to(device, HALF)
    with torch.no_grad():
        before = module(x)[-1]
    if change == "step":
        for weight in module.parameters():
            weight.grad = weight.detach().clone()
        torch.optim.SGD(module.parameters(), lr=0.5).step()
    elif change == "data":
        for weight in module.parameters():
            weight.data.mul_(0.5)
    else:
        module.load_state_dict({k: v / 2 for k, v in module.state_dict().items()}, assign=change == "replace")
    with torch.no_grad():
        after = module(x)[-1]
        with force_reference():
            assert_close_to_reference(after, module.float()(x.float())[-1].cpu().double(), HALF)
    assert not torch.allclose(before, after)
    assert all(weight.is_contiguous() for weight in module.parameters())


@pytest.mark.parametrize("body", ["p = MatMul(x, w) y = Add(p, b)", "y = Gemm<transB = 1>(x, v)"])
def test_large_matmuls_on_the_cpu(body):
    proto = parse_model(f"(float[M, K] x) => (y) {{ {body} }}", w=randn(96, 130), v=randn(130, 96), b=randn(130))
    module = check_model(proto, "cpu", x := randn(200, 96))
    with torch.no_grad():
        torch.testing.assert_close(module(torch.tensor(x.T.copy()).T), module(torch.tensor(x)))
        with pytest.raises(RuntimeError):
            module(torch.ones(200, 95))


def test_grouped_matmuls_without_an_onnx_model(kernel_device):
    arrays = make_weights(x=(5, 16), w0=(24, 16), b0=(24,), w1=(24, 16), b1=(24,))
    x, w0, b0, w1, b1 = (torch.tensor(array).to(kernel_device, HALF) for array in arrays.values())
    problems = [(w0, b0), (w1, b1)]
    if not matmul.supports_matmul_kernel([x]):
        pytest.skip("matmul_kernel is tuned only for Hopper GPUs")
    plan = matmul.build_matmul_plan(matmul.Linear(transposed=True), x, problems, lambda y: [y.relu()])
    for actual, (weight, bias) in zip(matmul.launch_matmul(plan, x, problems), problems, strict=True):
        assert_close_to_reference(actual, (x.double() @ weight.double().T + bias.double()).relu().cpu(), HALF)
