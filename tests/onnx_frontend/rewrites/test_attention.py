import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import minigrad as mg
from minigrad.core.router import force_reference
from minigrad.ops.attention import AttentionOptions, attention
from tests.onnx_frontend.graphs import parse_model, randn, to_f32
from tests.onnx_frontend.rewrites.checks import assert_close_to_reference, check_model, count_calls

pytestmark = pytest.mark.kernels

FLOAT32_MIN = np.finfo(np.float32).min
CONSTANTS = {
    "scale": to_f32(0.4),
    "zero": to_f32(0),
    "lowest": to_f32(FLOAT32_MIN),
    "neg_inf": to_f32(-np.inf),
    "fill": to_f32(-3),
}
CONSTANTS |= {"all_true": np.ones((5, 1), bool), "expanded_shape": np.array([2, 1, 1, 1])}
QK_MATMUL = "t = Transpose<perm = [0, 1, 3, 2]>(k) r = MatMul(q, t) "
SOFTMAX, SAFE_SOFTMAX = "p = Softmax(s)", "u = Softmax(s) n = IsNaN(u) p = Where(n, zero, u)"
DECOMPOSITIONS = {
    "unmasked": QK_MATMUL + "s = Div(r, scale) " + SOFTMAX,
    "scaled first": "t = Transpose<perm = [0, 1, 3, 2]>(k) a = Mul(q, scale) b = Mul(scale, t) s = MatMul(a, b) "
    + SOFTMAX,
    "additive mask": QK_MATMUL + "m = Where(mask, zero, lowest) s = Add(m, r) " + SOFTMAX,
    "safe softmax": QK_MATMUL + "m = Where(mask, zero, neg_inf) s = Add(r, m) " + SAFE_SOFTMAX,
    "masked fill": QK_MATMUL + "c = Mul(r, scale) s = Where(mask, c, fill) " + SOFTMAX,
    "inverted mask and two biases": QK_MATMUL
    + "c = Where(mask, fill, r) m = Where(mask, zero, fill) d = Add(c, m) s = Add(d, m) "
    + SOFTMAX,
    "all-true mask": QK_MATMUL
    + "e = Expand(all_true, expanded_shape) m = Where(e, zero, lowest) s = Add(r, m) "
    + SOFTMAX,
    "temperature": QK_MATMUL + "s = Mul(r, temperature) " + SOFTMAX,
    "learned bias": QK_MATMUL + "s = Add(r, temperature) " + SOFTMAX,
    "cast": QK_MATMUL + "s = Cast<to = 1>(r) u = Softmax(s) p = Cast<to = 1>(u)",
}


def make_model(body, opset=18, outputs="y"):
    text = f"(float[B, H, M, D] q, float[C, G, N, D] k, float[C, G, N, E] v, bool[W, X, Y, Z] mask) => ({outputs})"
    return parse_model(f"{text} {{ {body} y = MatMul(p, v) }}", opset, temperature=randn(2, 1, 1), **CONSTANTS)


def make_operands(query_count=5, key_count=7, qk_dim=8, v_dim=8, kv_head_count=2, mask_shape=(2, 1, 1)):
    mask = np.random.default_rng(0).random((*mask_shape, key_count)) < 0.7
    mask[..., 0] = True
    sizes = [(2, query_count, qk_dim), (kv_head_count, key_count, qk_dim), (kv_head_count, key_count, v_dim)]
    return *(randn(2, *size, seed=seed) / 2 for seed, size in enumerate(sizes)), mask


@pytest.mark.parametrize("name", DECOMPOSITIONS)
def test_decompositions_are_fused(device, name):
    counts = count_calls(check_model(make_model(DECOMPOSITIONS[name]), device, *make_operands()))
    assert counts["Attention"] == 1 and not {"MatMul", "Softmax"} & set(counts)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_dtypes_launch_one_forward_and_one_backward_kernel(kernel_device, launches, dtype):
    check_model(make_model(DECOMPOSITIONS["masked fill"]), kernel_device, *make_operands(70, 90, 32, 32), dtype=dtype)
    assert set(launches) == {"attention_kernel", "attention_backward_kernel"}


@given(st.integers(1, 70), st.integers(1, 70), st.sampled_from([(3, 5), (16, 40)]), st.booleans(), st.booleans())
def test_any_sizes(device, query_count, key_count, head_dims, shares_kv, mask_per_query):
    arrays = make_operands(
        query_count,
        key_count,
        *head_dims,
        kv_head_count=1 if shares_kv else 2,
        mask_shape=(1, 2, query_count if mask_per_query else 1),
    )
    check_model(make_model(DECOMPOSITIONS["safe softmax"]), device, *arrays)


@pytest.mark.parametrize("name", ["additive mask", "safe softmax", "unsafe softmax"])
def test_a_fully_masked_query_matches_the_original_graph(device, name):
    """Its probabilities are uniform with a finite mask value, 0 with a safe softmax, and otherwise NaN."""
    *tensors, mask = make_operands(mask_shape=(2, 1, 5))
    mask[0, 0, 3] = False
    body = DECOMPOSITIONS.get(name) or DECOMPOSITIONS["safe softmax"].replace(SAFE_SOFTMAX, SOFTMAX)
    check_model(make_model(body), device, *tensors, mask, check_gradients=name == "additive mask")


def test_softmax_on_another_axis(device):
    check_model(make_model(QK_MATMUL + "p = Softmax<axis = 2>(r)"), device, *make_operands())
    check_model(make_model(QK_MATMUL + "p = Softmax<axis = 2>(r)", opset=11), device, *make_operands())
    check_model(make_model(QK_MATMUL + "p = Softmax<axis = 3>(r)", opset=11), device, *make_operands())


@pytest.mark.parametrize(
    ("body", "outputs"),
    [(DECOMPOSITIONS["unmasked"], "y, p"), (QK_MATMUL + "a = Add(r, temperature) s = Mul(a, scale) " + SOFTMAX, "y")],
)
def test_unsupported_subgraphs_are_not_fused(device, body, outputs):
    assert "Attention" not in count_calls(check_model(make_model(body, outputs=outputs), device, *make_operands()))


def test_second_derivatives_of_self_attention(device):
    module = mg.load_onnx(make_model(DECOMPOSITIONS["unmasked"]), device)
    x, *_, mask = (torch.tensor(array, device=device) for array in make_operands())

    def compute_second_derivative():
        leaf = x.clone().requires_grad_()
        (grad,) = torch.autograd.grad(module(leaf, leaf, leaf, mask).square().sum(), leaf, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), leaf)[0]

    with force_reference():
        expected = compute_second_derivative().cpu().double()
    assert_close_to_reference(compute_second_derivative(), expected, torch.float32)


def test_autocast(device):
    module = mg.load_onnx(make_model(DECOMPOSITIONS["additive mask"]), device)
    inputs = [torch.tensor(array, device=device) for array in make_operands()]
    with torch.autocast(device.type, torch.bfloat16):
        y = module(*inputs)
    assert y.dtype == torch.bfloat16
    assert_close_to_reference(y, module(*inputs).cpu().double(), torch.bfloat16)


@pytest.mark.gpu
def test_gradients_of_long_sequences_are_deterministic(device):
    module = mg.load_onnx(make_model(DECOMPOSITIONS["additive mask"]), device, torch.bfloat16)
    *tensors, mask = (torch.tensor(array, device=device) for array in make_operands(1500, 1500, 64, 64))
    tensors = [x.bfloat16().requires_grad_() for x in tensors]
    runs = [torch.autograd.grad(module(*tensors, mask).square().sum(), tensors) for _ in range(5)]
    assert all(torch.equal(a, b) for run in runs[1:] for a, b in zip(run, runs[0], strict=True))


@pytest.mark.parametrize("call", ["(q, k, v)", "<is_causal = 1>(q, k, v)", "<scale = 0.3>(q, k, v, mask)"])
def test_the_attention_op_uses_the_deterministic_backward_kernel(kernel_device, launches, call):
    inputs = "float[B, H, M, D] q, float[B, G, N, D] k, float[B, G, N, E] v, bool[W, X, Y, Z] mask"
    *arrays, mask = make_operands(kv_head_count=1, mask_shape=(2, 1, 5))
    mask[0, 0, 1] = False
    check_model(parse_model(f"({inputs}) => (y) {{ y = Attention{call} }}", 23), kernel_device, *arrays, mask)
    assert launches["attention_backward_kernel"]


def test_attention_without_an_onnx_model(device):
    *qkv, mask = (torch.tensor(array, device=device) for array in make_operands())
    qkv = [x.requires_grad_() for x in qkv]
    reference_qkv = [x.detach().cpu().double().requires_grad_() for x in qkv]
    output = attention(*qkv, None, mask, AttentionOptions(scale=0.4, fill_value=-np.inf))
    expected = torch.nn.functional.scaled_dot_product_attention(*reference_qkv, mask.cpu(), scale=0.4)
    grads = torch.autograd.grad(output.square().sum(), qkv)
    expected_grads = torch.autograd.grad(expected.square().sum(), reference_qkv)
    for actual, reference in zip([output, *grads], [expected, *expected_grads], strict=True):
        assert_close_to_reference(actual.detach(), reference.detach(), torch.float32)
