import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.fusion.purity import PurityGuard
from tests.minigrad.fusion.checks import check_fuse, create_normal
from tests.oracles import LAYOUTS, apply_layout

pytestmark = pytest.mark.kernels

X, Y, ROW, COLUMN = (
    create_normal(5, 12),
    create_normal(12, 5).T.contiguous() / 2,
    create_normal(12),
    create_normal(5, 1),
)


def compute_ppo_loss(ratio, advantage, clip=0.2):
    return -torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def normalize_rows(x, weight, bias):
    centered = x - x.mean(-1, keepdim=True)
    return centered * torch.rsqrt(centered.square().mean(-1, keepdim=True) + 1e-5) * weight + bias


def apply_each(module, names, transform=lambda x: x):
    return lambda x, y: [getattr(module, name)(transform(x)) for name in names.split()]


ELEMENTWISE = {
    "arithmetic": lambda x, y: (x + y, x - 2, 3 - x, x * y, x / y, 2 / x, -x, torch.add(x, y, alpha=3), abs(x)),
    "powers": lambda x, y: [x**2, x**3, x**-1, x**-2, x**0, x**5, x.abs() ** 0.5, x.abs() ** y, 2.5**x, x.square()],
    "rounding": lambda x, y: (x.floor(), x.ceil(), x.trunc(), x.round(), x.frac(), x % y, x.fmod(y), x.sign()),
    "quotients": lambda x, y: (x.detach() // y.detach(), torch.div(x, y, rounding_mode="trunc")),
    "selection": lambda x, y: (torch.where(x > y, x, 0.5), x.clamp(-0.3, 0.4), x.clamp(max=y), x.masked_fill(y < 0, 2)),
    "extrema": lambda x, y: (torch.min(x, y), x.max(y), torch.maximum(x, x), x.clamp_min(0), x.where(y > 0, y)),
    "logic": lambda x, y: ((x > 0) & (y <= 0), ~(x == y) | (x != 1), (x >= y) ^ x.isnan(), x.log().isfinite()),
    "exponentials": apply_each(torch, "exp exp2 expm1 sinh cosh tanh asinh sigmoid erf erfc"),
    "logarithms": apply_each(torch, "log log2 log10 log1p sqrt rsqrt reciprocal acosh", lambda x: x.abs() + 1.5),
    "trigonometric": apply_each(torch, "sin cos tan atan asin acos atanh erfinv", lambda x: x / 4),
    "smooth activations": apply_each(
        F, "gelu silu mish softplus elu selu celu softsign logsigmoid tanhshrink", lambda x: x * 9
    ),
    "linear activations": apply_each(F, "relu relu6 leaky_relu hardtanh hardsigmoid hardswish", lambda x: x * 4),
    "options": lambda x, y: (F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.3), F.softplus(x, 2, 1), F.elu(x, 0.7)),
    "binary": lambda x, y: (x.atan2(y), x.logaddexp(y), x.lerp(y, 0.3), x.addcmul(y, y, value=2), x.log().nan_to_num()),
    "casts": lambda x, y: (x.float(), x.half().double(), x.bfloat16() + y, (x * 3).long(), x.bool(), (x > 0) * y),
    "minigrad ops": lambda x, y: (
        mg.relu(x),
        mg.abs(x),
        mg.sign(x),
        mg.minimum(x, y),
        mg.maximum(x, 0.5),
        mg.clamp(x, y, 1),
    ),
    "minigrad selection": lambda x, y: (
        mg.where(x > 0, y, 0),
        mg.select_argmax(x, y, x * 2, None),
        mg.clamp(x, max=0.1),
    ),
    "detached": lambda x, y: (x.detach() * y, x.detach() + 1, torch.zeros_like(x) + y.clone(), x),
    "modules": lambda x, y: (torch.nn.GELU()(x), torch.nn.ReLU(inplace=True)(x + y)),
}


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_elementwise_ops_and_their_gradients(name, device):
    check_fuse(ELEMENTWISE[name], X, Y, device=device, **{"rtol": 1e-6, "atol": 1e-6} if name == "casts" else {})


REDUCTIONS = {
    "last axis": lambda x, y: (x.sum(-1), (x * y).mean(-1, keepdim=True), x.amax(-1), y.amin(dim=1)),
    "all axes": lambda x, y: (x.sum(), (x * y).mean(), x.amax(), y.min()),
    "first axis": lambda x, y: (x.sum(0), y.amax(axis=0, keepdims=True)),
    "ties": lambda x, y: (x.round().amax(-1) + (x.round() + x - x.detach()).amax(-1), (y * 0).amin()),
    "broadcast result": lambda x, y: (x - x.mean()) / x.std() + y / y.abs().sum(-1, keepdim=True),
    "nested": lambda x, y: (x - x.mean(-1, keepdim=True)).square().sum().sqrt() + y.amax(-1).mean(),
    "softmax": lambda x, y: (x.softmax(-1), F.log_softmax(y, dim=0), torch.logsumexp(x, 1)),
    "norms": lambda x, y: (F.normalize(x), x.var(-1), (y * (y[:, :1] > 0)).norm(dim=-1), F.layer_norm(x, [12], y[0])),
    "losses": lambda x, y: (F.mse_loss(x, y), F.huber_loss(x, y, delta=0.5), F.smooth_l1_loss(x, y, reduction="none")),
    "counts": lambda x, y: ((x > 0).sum(-1), (y > 1).any(1), (x > -9).all(), (x * 9).int().amax(-1)),
    "views": lambda x, y: (x[:, None, :4] * y[None, :, 8:], x.T[::2].unsqueeze(0), x[-1] @ y.T),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_reductions_and_their_gradients(name, device):
    check_fuse(REDUCTIONS[name], X, Y, device=device)


@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 4, 5), (5,), (3, 1, 1)],
        [(2, 3, 8), (2, 1, 8), (3, 1)],
        [(6, 1), (1, 7), ()],
        [(4, 4), (4,), (4, 1)],
        [(), (), ()],
        [(0, 3), (3,), (1,)],
        [(700, 3), (3,), ()],
    ],
)
def test_broadcasting(shapes, device):
    check_fuse(lambda a, b, c: (a * b + c.exp(), b * 2), *(create_normal(*shape) for shape in shapes), device=device)


@pytest.mark.parametrize("shape", [(70, 40), (2, 17_000), (5, 1), (2, 3, 16), (4, 0)])
def test_row_normalization_at_each_class_of_width(shape, device):
    check_fuse(
        normalize_rows, create_normal(*shape), create_normal(shape[-1]), create_normal(shape[-1]) + 1, device=device
    )


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs_and_upstream_gradients(layout, device):
    x, y = apply_layout(X.to(device), layout).requires_grad_(), Y.to(device).requires_grad_()

    def run_with_gradients(fn):
        a, b = fn(x, y)
        return a, b, torch.autograd.grad(a.sum() + b.sum(), [x, y])

    def fn(x, y):
        return x.exp() * y, (x * y).sum(-1)

    actual, expected = run_with_gradients(mg.fuse(fn)), run_with_gradients(fn)
    torch.testing.assert_close(actual, expected)
    assert actual[0].stride() == expected[0].stride()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_low_precision_error_is_within_epsilon_of_float64(dtype, kernel_device):
    inputs = [
        x.to(kernel_device, dtype).requires_grad_()
        for x in (create_normal(300, 24), create_normal(24), create_normal(24))
    ]
    float64_inputs = [x.detach().double().requires_grad_() for x in inputs]
    actual_output, expected_output = mg.fuse(normalize_rows)(*inputs), normalize_rows(*float64_inputs)
    upstream = create_normal(300, 24).exp().to(actual_output)
    actual, expected = (
        torch.autograd.grad(actual_output, inputs, upstream),
        torch.autograd.grad(expected_output, float64_inputs, upstream.double()),
    )
    for a, b in zip([actual_output, *actual], [expected_output, *expected], strict=True):
        assert a.dtype == dtype
        assert (a - b).abs().max() <= max(torch.finfo(dtype).eps, 1e-6) * b.abs().max()


def test_integers_and_promotion(device):
    def fn(n, m, h, flag):
        integer_results = n + m, n // 3, n % -3, n / m, n**2, m**m, n * 0.5, ~n & 6, n.clamp(-2, 2), n.sign(), n.exp()
        return (
            *integer_results,
            h * 2,
            h == 0.1,
            h + n,
            flag + flag,
            flag * n,
            torch.where(flag, 1.0, 0),
            flag > (n > 0),
        )

    n, m = torch.tensor([-7, 0, 5, 2], dtype=torch.int8), torch.tensor([2, 3, 1, 4])
    check_fuse(fn, n, m, torch.tensor([0.1, 1, 2, -3]).half(), n > 3, device=device)


def test_nan_and_inf_affect_only_their_rows(device):
    x = X.clone()
    x[1, 3], x[2, 0] = math.nan, math.inf
    check_fuse(lambda x: (x.amax(-1), x.amin(-1), x.sum(-1), x.amax(), x.relu(), x.clamp(0, 1)), x, device=device)


def test_float64_arithmetic_is_exact(device):
    def fn(x, y):
        return x * y + x, x / y - 0.1, 0.3 / x, (x + y) * y / x

    actual = mg.fuse(fn)(X.to(device), Y.to(device))
    torch.testing.assert_close(actual, fn(X, Y), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    "fn", [normalize_rows, lambda x, w, b: F.gelu(x * w + b).amax(-1), lambda x, w, b: (x.tanh() * w).pow(3).mean() * b]
)
def test_double_backward(fn, device):
    inputs = [x.to(device).requires_grad_() for x in (create_normal(2, 3), create_normal(3), create_normal(3) + 1)]
    assert torch.autograd.gradgradcheck(mg.fuse(fn), inputs, fast_mode=True)


def test_python_values_are_never_stale(device):
    config, table, weight = SimpleNamespace(scale=2.0, negate=False), {"shift": 1}, ROW.to(device).requires_grad_()

    def fn(x, power):
        y = (x * config.scale + table["shift"]) ** power * weight / math.sqrt(x.shape[-1])
        return -y if config.negate else y

    fused, x = mg.fuse(fn), X.to(device)
    for config.scale, config.negate, table["shift"], power in [(2.0, False, 1, 2), (np.float32(3), True, 0.5, 5)]:
        weight = (weight.detach() + 1).requires_grad_()
        actual, expected = fused(x, power), fn(x, power)
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), weight) for y in (actual, expected)))


def test_keywords_nested_results_and_nested_functions(device):
    inner = mg.fuse(compute_ppo_loss)

    def fn(x, *, advantage):
        total = x * 0
        for k in range(3):
            total += inner(x, advantage, clip=0.1 * k)
        return {"loss": total.mean(), "parts": [total, None, 7]}

    x, y = X.to(device), Y.to(device)
    torch.testing.assert_close(mg.fuse(fn)(x, advantage=y), mg.reference.fuse(fn)(x, advantage=y))


def test_unused_result_does_not_contribute_to_the_gradient(device):
    x = torch.tensor([0.0, 4.0], device=device, requires_grad=True)
    doubled, _ = mg.fuse(lambda x: (x * 2, x.sqrt()))(x)
    assert torch.autograd.grad(doubled.sum(), x)[0].tolist() == [2, 2]


def test_0d_tensor_may_be_on_the_cpu(device):
    scale = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    mg.fuse(lambda x, scale: x * scale)(X.to(device), scale).sum().backward()
    torch.testing.assert_close(scale.grad, X.sum())


def test_checkpoint_compile_func_inference_mode_and_autocast(device):
    x, y = X.to(device).float().requires_grad_(), Y.to(device).float()

    def fn(x, y):
        return (x.sin() * y).sum(-1)

    fused, expected = mg.fuse(fn), x.detach().cos() * y
    for run in (
        lambda: checkpoint(fused, x, y, use_reentrant=False),
        lambda: torch.compile(fused, backend="aot_eager", fullgraph=True)(x, y),
    ):
        torch.testing.assert_close(torch.autograd.grad(run().sum(), x)[0], expected)
    torch.testing.assert_close(torch.func.grad(lambda x: fused(x, y).sum())(x), expected)
    with torch.inference_mode():
        torch.testing.assert_close(mg.fuse(lambda x: x.tan())(y), y.tan())
    with torch.autocast(device.type, torch.bfloat16):
        for autocast_fn in (lambda x: x.exp().sum(-1), lambda x: x.float() @ x[0].float()):
            assert mg.fuse(autocast_fn)(y.bfloat16()).dtype == autocast_fn(y.bfloat16()).dtype


@pytest.mark.gpu
def test_gradients_are_deterministic_across_threads_streams_and_cuda_graphs(device):
    inputs = [
        x.to(device).float().requires_grad_()
        for x in (create_normal(5000, 300), create_normal(300), create_normal(300))
    ]
    fused, gradients = mg.fuse(normalize_rows), []

    def compute_gradients():
        return torch.autograd.grad(fused(*inputs).square().sum(), inputs)

    def run_on_new_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            gradients.extend(compute_gradients() for _ in range(5))
            torch.cuda.current_stream().synchronize()

    torch.cuda.synchronize()
    threads = [threading.Thread(target=run_on_new_stream) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = compute_gradients()
    graph.replay()
    torch.testing.assert_close(gradients, [replayed] * 20, rtol=0, atol=0)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(device):
    x = torch.zeros(2**21 + 1, 1024, dtype=torch.int8, device=device)
    x[-1, -1] = 3
    incremented, row_maxima, total = mg.fuse(lambda x: (x + 1, x.amax(-1), x.sum()))(x)
    assert (incremented[-1, -1], incremented[0, 0], row_maxima[-1], row_maxima.sum(), total) == (4, 1, 3, 3, 3)
    assert mg.sapply(lambda i, x, index: x[index[i], -2:].sum(), range(1), x, torch.tensor([2**21], device=device)) == 3


def test_few_long_rows(device):
    check_fuse(lambda x: x.square().mean(-1), create_normal(2, 33_000), device=device)


def test_autocast_block_applies_only_to_its_ops(device):
    def fn(x, y):
        with torch.autocast(device.type, torch.bfloat16):
            inner = x @ y
        return inner, x @ y

    actual = mg.fuse(fn)(X.to(device).float(), ROW.to(device).float())
    assert [y.dtype for y in actual] == [torch.bfloat16, torch.float32]


def test_16_bit_floats_match_pytorch_dtypes_limits_and_casts(device):
    def fn(h):
        return h.softmax(0, torch.float32), (h * 3).half().float(), (h * math.inf).nan_to_num(), h.shape

    h = torch.tensor([0.1001, -7.3, 0], dtype=torch.float16, device=device)
    torch.testing.assert_close(mg.fuse(fn)(h), fn(h))


def test_integer_limits_and_infinity(device):
    def fn(n, x):
        return n // -3, n // 100, n.logsumexp(0), F.huber_loss(x, x.detach().sign(), reduction="none")

    check_fuse(
        fn, torch.tensor([127, -127, 0], dtype=torch.int8), torch.tensor([math.inf, -0.5]).double(), device=device
    )


def test_keyword_arguments_and_numpy_aliases(device):
    def fn(x, y):
        sums = torch.sum(input=x, axis=0), x.softmax(axis=1), x.matmul(other=y[0]), x[None, :, None].squeeze((0, 2))
        return *sums, x.permute(dims=(1, 0)).clone(memory_format=torch.contiguous_format), torch.outer(x[0], vec2=y[1])

    check_fuse(fn, X, Y, device=device)


GAIN = 2.0


def apply_gain(x, offset=1):
    return x * GAIN + offset


def test_cached_trace_is_invalidated_when_a_value_changes(device, monkeypatch):
    def fn(x, y, power):
        return {"first": apply_gain(x) * scale - y**power}

    scale, fused, x, y = 1.0, mg.fuse(fn), X.to(device), Y.to(device)

    def check_two_calls(*args):
        for _ in range(2):
            torch.testing.assert_close(fused(*args), fn(*args))

    check_two_calls(x, x, 2)
    check_two_calls(x, y, 2)
    check_two_calls(x, y, 3)
    scale = 5
    check_two_calls(x, y, 3)
    monkeypatch.setitem(globals(), "GAIN", -1.0)
    check_two_calls(x, y, 3)
    monkeypatch.setattr(apply_gain, "__defaults__", (4,))
    check_two_calls(x, y, 3)
    monkeypatch.setattr(apply_gain, "__code__", (lambda x, offset: x - offset).__code__)
    check_two_calls(x, y, 3)
    scale = y
    check_two_calls(x, y, 3)


def test_purity_guard_accepts_only_pure_functions():
    count, options = 0, {"scale": 2}

    def increment_count(x):
        nonlocal count
        count += 1
        return x

    impure = [
        increment_count,
        lambda x: x * options["scale"],
        lambda x: x * torch.rand(()).item(),
        lambda x: print(x) or x,
    ]
    impure += [lambda x: x * np.pi, lambda x: [x * torch.get_num_threads() for _ in range(2)], torch.nn.GELU()]
    assert [PurityGuard(fn, []).is_pure for fn in impure] == [False] * len(impure)
    assert [
        PurityGuard(fn, [0.2]).is_pure
        for fn in (compute_ppo_loss, normalize_rows, apply_gain, lambda x: F.gelu(x) / math.pi)
    ] == [True] * 4
    assert not PurityGuard(compute_ppo_loss, [options]).is_pure


def test_first_call_under_anomaly_detection(device):
    # No other test uses this slope, so its derivative is recorded here.
    with torch.autograd.set_detect_anomaly(True):
        check_fuse(lambda x: F.leaky_relu(x, 0.123), X, device=device)
        assert torch.is_anomaly_enabled()
