import pytest
import torch

import minigrad as mg
from tests.minigrad.fusion.checks import assert_matches_eager, check_sapply, create_normal

pytestmark = pytest.mark.kernels

A, B, V = create_normal(6, 5), create_normal(5, 6).T + 0.5, create_normal(20)
END, PTR = torch.tensor([3, 0, 6, 1, 9]), torch.tensor([0, 3, 3, 4, 11, 18])
SRC, DST = torch.tensor([1, 1, 5, 0, -1, 1, 3]), torch.tensor([2, 1, 0, 0, 4, 3, 2], dtype=torch.int32)


def get_factory_options(x):
    return {"dtype": x.dtype, "device": x.device}


EXACT = {
    "column": lambda i, A, B: A[:, i],
    "row": lambda i, A, B: A[i],
    "column prefix": lambda i, A, B: A[:4, i] + B[:4, i],
    "arithmetic": lambda i, A, B: (B[:, i] + A[:, i]) * B[:, i] / A[:, i] - A[:, i],
    "abs": lambda i, A, B: abs(B[:, i]) + A[:, i],
    "scalar and row": lambda i, A, B: A[0, i] + B[i] + 0.1 + i,
    "transposed": lambda i, A, B: A.T[i] * B.t()[i] + B.transpose(0, 1)[i, :],
    "adjacent rows": lambda i, A, B: A[i - 1] - A[i + 1] * B[4 - i] + B[-i, -1],
    "window": lambda i, A, B: A[i : i + 2] * B[1::3],
    "ascending arange": lambda i, A, B: torch.arange(1, 7, **get_factory_options(A)) * A[:, i],
    "descending arange": lambda i, A, B: torch.arange(12, 0, -2, device=A.device) + B[:, i],
    "arange from the item": lambda i, A, B: torch.arange(i, i + 9, 4, device=A.device),
    "constant arange": lambda i, A, B: torch.arange(0.5, 3, 0.25, **get_factory_options(A)),
    "integer powers": lambda i, A, B: A[2**i % 6, 0].long() * (-1) ** (i // 2),
    "python arithmetic": lambda i, A, B: A[i // 2, i % 2] * (i / 4 + 2**i + (i > 2)),
}


@pytest.mark.parametrize("name", EXACT)
def test_float64_results_are_bitwise_equal_to_the_loop(name, device):
    actual = mg.sapply(EXACT[name], range(5), A.to(device), B.to(device))
    assert actual.is_contiguous()
    assert torch.equal(actual.cpu(), torch.stack([EXACT[name](i, A, B) for i in range(5)]))
    check_sapply(EXACT[name], range(5), A, B, device=device)


def sum_in_unrolled_loop(i, A, B):
    total = torch.zeros((), **get_factory_options(A))
    for k in range(4):
        total += A[i, k] * B[k, i].cos()
    return total


REDUCED = {
    "linspace": lambda i, A, B: (
        torch.linspace(-1, i, 6, **get_factory_options(A)) * A[:, i] + torch.linspace(3, 0, 6, **get_factory_options(A))
    ),
    "dot": lambda i, A, B: torch.dot(A[i], B[i]) + A[:, i] @ B[:, 0],
    "matrix times vector": lambda i, A, B: A @ B[i],
    "vector times matrix": lambda i, A, B: (A[:, i] @ B).softmax(0),
    "square matrix twice": lambda i, A, B: A[:5] @ (A[:5].T @ B[i]).tanh(),
    "outer": lambda i, A, B: A[i][:, None] * B[i][None, :] - A[i].mean(),
    "shared total": lambda i, A, B: A[i] / B.abs().sum() + B.amax(0),
    "loop": sum_in_unrolled_loop,
    "fractional powers": lambda i, A, B: A[i] * 2**-i,
    "of a computed value": lambda i, A, B: (A * B).softmax(1)[i, 1:].sum() + (A[i] - B[i])[i],
    "triangle": lambda i, A, B: A[i, : i + 1].sum() + B[i:, i].mean(),
}


@pytest.mark.parametrize("name", REDUCED)
def test_reductions_matvecs_and_loops(name, device):
    check_sapply(REDUCED[name], range(5), A, B, device=device)


@pytest.mark.parametrize("p", [2, 3.0, 5, -1, 0.5, 1.7])
def test_exponent_as_an_argument(p, device):
    check_sapply(lambda i, B, p: B[:, i] ** p, range(5), B, p, device=device)


RAGGED = {
    "columns": lambda i, A, B, v, end, ptr: (A[: end[i], i] + B[: end[i], i]).sum(),
    "rows": lambda i, A, B, v, end, ptr: (A[i, : end[i]] * B[i, : end[i]]).sum() + A[i, end[i] - 4 :].mean(),
    "segments": lambda i, A, B, v, end, ptr: v[ptr[i] : ptr[i + 1]].square().sum(),
    "overlapping": lambda i, A, B, v, end, ptr: (v[end[i] : 19 - ptr[i]] * A[i, 0]).exp().sum(),
    "prefixes": lambda i, A, B, v, end, ptr: A[i, : end[i]] @ v[:5][: end[i]],
    "strided": lambda i, A, B, v, end, ptr: v[ptr[i] :: 3].sum() + v[ptr[i] :][1:-1].sum() + v[ptr[i] :][1],
    "of rows": lambda i, A, B, v, end, ptr: A[end[i] // 2 : end[i]].sum(0),
    "of an indexed row": lambda i, A, B, v, end, ptr: A[end[i] % 2, : end[i]].sin().sum(),
    "softmax": lambda i, A, B, v, end, ptr: v[ptr[i] : ptr[i + 1] + 1].softmax(0) @ v[ptr[i] + 1 : ptr[i + 1] + 2],
    "sparse rows": lambda i, A, B, v, end, ptr: v[end[i] % 4 : i + 1] @ A[end[end[i] % 4 : i + 1] % 6],
    "discounted": lambda i, A, B, v, end, ptr: (v[ptr[i] :] * 0.5 ** torch.arange(20 - ptr[i], device=v.device)).sum(),
    "empty softmax": lambda i, A, B, v, end, ptr: (
        v[: end[i]].logsumexp(0).exp() + A[: end[i], i].softmax(0) @ B[: end[i]]
    ),
    "lengths": lambda i, A, B, v, end, ptr: v[: end[i]].shape[0] * A[i] + v[ptr[i] :].amax(),
}


@pytest.mark.parametrize("name", RAGGED)
def test_ragged_slices(name, device):
    check_sapply(RAGGED[name], range(5), A, B, V, END, PTR, device=device)


def test_many_segments_of_skewed_lengths(device):
    lengths = (torch.rand(1100) ** 8 * 40).long()
    lengths[7] = 2500
    ptr = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    v, segment_ids = create_normal(int(ptr[-1])), torch.repeat_interleave(lengths)
    assert_matches_eager(
        lambda v, ptr: mg.sapply(lambda i, v, ptr: v[ptr[i] : ptr[i + 1]].sin().sum(), range(1100), v, ptr),
        lambda v, ptr: v.new_zeros(1100).index_add(0, segment_ids, v.sin()),
        [v, ptr],
        device,
    )


INDEXED = {
    "rows": lambda i, x, src, dst: x[src[i]],
    "edge dot": lambda i, x, src, dst: (x[src[i]] * x[dst[i]]).sum(),
    "distance": lambda i, x, src, dst: (x[src[i]] - x[dst[i]]).square().sum(),
    "columns": lambda i, x, src, dst: x[1:, dst[i]].exp(),
    "elements": lambda i, x, src, dst: x[src[i], dst[i]] * x[src[src[i]], 0],
    "vectors": lambda i, x, src, dst: x[src[i] % 3 + torch.arange(3, device=x.device)] * x[src[:3], dst[i], None],
    "two vectors": lambda i, x, src, dst: x[src, dst] * i,
}


@pytest.mark.parametrize("name", INDEXED)
def test_reads_at_loaded_indices(name, device):
    check_sapply(INDEXED[name], range(7), A, SRC, DST, device=device)


@pytest.mark.parametrize("items", [range(4, -1, -2), range(2, 3), range(-3, 2), [3, 3, 0], torch.tensor([4, 1, 1])])
def test_item_types(items, device):
    check_sapply(lambda i, A, B: A[i] * i + B[:, i].sum(), items, A, B, device=device)


def test_row_items_closures_and_multiple_results(device):
    rows, weight = A.to(device).requires_grad_(), B.to(device).requires_grad_()

    def fn(row):
        return weight @ row, mg.relu(weight)[0] * row.amax()

    actual, expected = mg.sapply(fn, rows), tuple(map(torch.stack, zip(*map(fn, rows), strict=True)))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(a.sum() + b.sum(), [rows, weight]) for a, b in (actual, expected)))
    ramp = mg.sapply(lambda t: torch.linspace(0, t, 3, device=device), [1.0, 3])
    assert (ramp.device, ramp.tolist()) == (rows.device, [[0, 0.5, 1], [0, 1.5, 3]])


@pytest.mark.parametrize(
    "fn",
    [lambda i, x, index: x[index[i]], lambda i, x, index: x[index[i]] + x[index[i], :1] * 0, lambda i, x, index: x[0]],
)
def test_bfloat16_gradients_accumulate_in_float32(fn, device):
    table = torch.zeros(3, 4, dtype=torch.bfloat16, device=device, requires_grad=True)
    mg.sapply(fn, range(1024), table, torch.zeros(1024, dtype=torch.int64, device=device)).sum().backward()
    assert table.grad[:, 0].tolist() == [1024, 0, 0]


@pytest.mark.parametrize("fn", [INDEXED["edge dot"], lambda i, x, src, dst: x[dst[i] :, 0].tanh().square().sum()])
def test_double_backward(fn, device):
    x, src, dst = A.to(device).requires_grad_(), SRC.to(device), DST.to(device)
    assert torch.autograd.gradgradcheck(lambda x: mg.sapply(fn, range(7), x, src, dst), x, fast_mode=True)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda i, x, index: x[i + 4], "index 6 is out of bounds for dimension 0 with size 6"),
        (lambda i, x, index: x[index[i]], "index 7 is out of bounds for dimension 0 with size 6"),
        (lambda i, x, index: x[0, -index[i]], "index -7 is out of bounds for dimension 1 with size 5"),
        (lambda i, x, index: x[:1][index[i] // 7], "index 1 is out of bounds for dimension 0 with size 1"),
        (lambda i, x, index: x[index[i] :][0], "index 0 is out of bounds for dimension 0 with size 0"),
    ],
)
def test_index_error_reports_the_index(fn, message, device):
    with mg.checked(), pytest.raises(IndexError, match=message):
        mg.sapply(fn, range(3), A.to(device), torch.tensor([0, 7, 1], device=device))
    assert torch.equal(mg.sapply(lambda i, x: x[i], range(6), A.to(device)).cpu(), A)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda i, v, end: (v[: end[i]] * v[:3]).sum(), "lengths 0 and 3"),
        (lambda i, v, end: v[: end[i]].amax(), "amax of 0 values"),
    ],
)
def test_length_error_reports_the_lengths(fn, message, kernel_device):
    with mg.checked(), pytest.raises(IndexError, match=message):
        mg.sapply(fn, range(2), V.to(kernel_device), END.to(kernel_device))


def test_invalid_items_raise(device):
    with pytest.raises(ValueError, match="no items"):
        mg.sapply(lambda i, x: x[i], [], A.to(device))
    with pytest.raises(TypeError, match="sequence of numbers"):
        mg.sapply(lambda i, x: x, ["a"], A.to(device))


def test_under_compile_and_func(device):
    x = A.to(device).requires_grad_()

    def compute_total(x):
        return mg.sapply(lambda i, x: x[i, :i].square().sum(), range(6), x).sum()

    expected = 2 * x.detach().tril(-1)
    for fullgraph in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(compute_total, backend="aot_eager", fullgraph=fullgraph)
        torch.testing.assert_close(torch.autograd.grad(compiled(x), x)[0], expected)
    torch.testing.assert_close(torch.func.grad(compute_total)(x), expected)


@pytest.mark.parametrize(
    "fn",
    [lambda x: mg.sapply(INDEXED["edge dot"], range(7), x, SRC.to(x.device), DST.to(x.device)), mg.fuse(torch.sin)],
)
def test_batched_gradients(fn, device):
    actual = torch.autograd.functional.jacobian(fn, A.to(device), vectorize=True)
    torch.testing.assert_close(actual.cpu(), torch.func.jacrev(fn)(A))


@pytest.mark.parametrize(
    "fn",
    [
        lambda i, x, q, ptr: (x[ptr[i] : ptr[i + 1] + 1] @ q[i]).amax(),
        lambda i, x, q, ptr: (x - q[i]).square().sum(1).amin(),
        lambda i, x, q, ptr: q[i] * x.sum(1).amax() + x.sum(0).amin(),
    ],
)
@pytest.mark.parametrize("width", [8, 300])
def test_extremum_of_rounded_sums_receives_the_gradient(fn, width, device):
    check_sapply(fn, range(5), create_normal(20, width), create_normal(5, width), PTR, device=device)


def test_nans_share_the_gradient_of_max(device):
    x = A.clone()
    x[1, :2] = torch.nan
    check_sapply(lambda i, x: x[i].max() + x[i + 1].min(), range(5), x, device=device)


@pytest.mark.gpu
def test_gradients_are_deterministic_without_synchronization(device):
    x = torch.randn(500, 48, device=device, requires_grad=True)
    src, dst = (torch.rand(2, 100_000, device=device) ** 4 * 500).long()

    def fn(i, x, src, dst):
        return (x[src[i]] * x[dst[i]]).sum() + x[src[i]].tanh().sum() + x[dst[i] : dst[i] + 3, 0].sum()

    def compute_gradient():
        return torch.autograd.grad(mg.sapply(fn, range(len(src)), x, src, dst).square().sum(), x)[0]

    first = compute_gradient()
    torch.cuda.set_sync_debug_mode("error")
    try:
        others = [compute_gradient() for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(first, other) for other in others)
