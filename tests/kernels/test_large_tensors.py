"""Every kernel on more than 2^31 elements, against PyTorch's ops on much smaller chunks.

Values are small integers, so sums are exact. Each test reserves GPU memory through file locks, across processes.
"""

import gc
import tempfile
from contextlib import ExitStack, suppress
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock, Timeout

import minigrad as mg
from minigrad.embeddings import embedding_bag
from tests.onnx_frontend.graphs import parse_model
from tests.onnx_frontend.rewrites.conftest import launches  # noqa: F401 (a fixture)

pytestmark = pytest.mark.gpu

INT32_LIMIT, WIDTH, CHUNK_ELEMENTS = 2**31, 1024, 2**26
LARGE_COUNT, ROW_COUNT = INT32_LIMIT + 5003, INT32_LIMIT // WIDTH + 67
MAX_MEMORY_LOCKS, GIB_PER_LOCK = 12, 5
HALF = torch.float16


@pytest.fixture
def reserve_memory(device):
    """A function that blocks until it has reserved the given number of GiB for this test."""
    lock_directory = Path(tempfile.gettempdir(), "minigrad-gpu-memory-locks")
    lock_count = min(MAX_MEMORY_LOCKS, (torch.cuda.mem_get_info()[1] >> 30) * 4 // 5 // GIB_PER_LOCK)

    def reserve_gib(gib):
        if (required_count := -(-gib // GIB_PER_LOCK)) > lock_count:
            pytest.skip(f"needs {gib} GiB")
        with FileLock(lock_directory / "queue"):
            locks = cycle([FileLock(lock_directory / str(lock_index)) for lock_index in range(lock_count)])
            while required_count:
                if not (lock := next(locks)).is_locked:
                    with suppress(Timeout):
                        stack.enter_context(lock.acquire(timeout=0.01))
                        required_count -= 1

    with ExitStack() as stack, device:
        yield reserve_gib
        gc.collect()
        torch.cuda.empty_cache()


def create_values(*shape, dtype=HALF):
    return torch.empty(shape, dtype=dtype).random_(-3, 4)


def create_index(bound, index_count, dtype=torch.int64):
    """Return a random index whose last element selects the last row."""
    index = torch.randint(bound, (index_count,), dtype=dtype)
    index[-1] = bound - 1
    return index


def make_row_chunks(x):
    chunk_rows = max(CHUNK_ELEMENTS // x[0].numel(), 1)
    return [slice(start, min(start + chunk_rows, len(x))) for start in range(0, len(x), chunk_rows)]


def assert_chunks_close(actual, expected, atol=0):
    """`expected` maps a slice of the rows to their expected values."""
    max_errors = [
        (actual.detach()[chunk].float() - expected(chunk).detach().float()).abs().max()
        for chunk in make_row_chunks(actual)
    ]
    assert torch.stack(max_errors).max() <= atol


def compute_row_sums(size, index, values):
    """`values` maps a slice of `index` to the rows to add."""
    first = values(slice(1))
    total = first.new_zeros(size, *first.shape[1:])
    for chunk in make_row_chunks(first.expand(len(index), *first.shape[1:])):
        total.index_add_(0, index[chunk], values(chunk))
    return total


def find_last_writers(size, index):
    last = torch.full((size,), -1)
    for chunk in make_row_chunks(index):
        last.scatter_reduce_(0, index[chunk].long(), torch.arange(chunk.start, chunk.stop), "amax")
    return last


@pytest.mark.parametrize(
    "shape", [(ROW_COUNT, WIDTH), (2, INT32_LIMIT // 2 + 8), (LARGE_COUNT,)], ids=["many", "wide", "flat"]
)
def test_the_last_row(reserve_memory, shape):
    reserve_memory(15)
    table = torch.zeros(shape, dtype=torch.int8)
    table[-1] = 7
    last = torch.tensor([shape[0] - 1], dtype=torch.int32 if shape[0] < INT32_LIMIT else torch.int64)
    row = mg.gather_rows(table, last)
    assert (row == 7).all()
    assert torch.equal(mg.slice_rows(table, shape[0] - 1, 1), row)
    doubled = mg.scatter_rows(table, last, row, "add")
    assert (doubled[-1] == 14).all()
    assert not doubled[:-1].any()
    assert torch.equal(mg.minimum(doubled, 7), table)


def test_gathering_rows_and_its_gradient(reserve_memory):
    reserve_memory(20)
    table, index = create_values(ROW_COUNT, WIDTH).requires_grad_(), create_index(ROW_COUNT, ROW_COUNT, torch.int32)
    output = mg.gather_rows(table, index)
    assert_chunks_close(output, lambda chunk: table.detach()[index[chunk]])
    (grad,) = torch.autograd.grad(output, table, table.detach())
    assert torch.equal(grad, compute_row_sums(ROW_COUNT, index, table.detach().__getitem__))


def test_gathering_with_a_large_index(reserve_memory):
    reserve_memory(15)
    table, index = create_values(100_003, dtype=torch.int8), create_index(100_003, LARGE_COUNT, torch.int32)
    assert_chunks_close(mg.gather_rows(table, index), lambda chunk: table[index[chunk]])


@pytest.mark.parametrize(
    ("index_count", "reduce"), [(3000, "add"), (100_000, "add"), (100_000, "none"), (100_000, "mean")]
)
def test_tuples_in_a_large_table(reserve_memory, index_count, reduce):
    reserve_memory(15)
    table, updates = create_values(ROW_COUNT, WIDTH), create_values(index_count)
    rows, columns = ROW_COUNT - 1 - create_index(200, index_count), create_index(WIDTH, index_count)
    tuples = torch.stack([rows, columns], 1)
    assert torch.equal(mg.gather_nd(table, tuples), table[rows, columns])
    output = mg.scatter_nd(table, tuples, updates, reduce)
    tuples[:, 0] -= ROW_COUNT - 200
    expected = mg.scatter_nd(table[-200:].cpu(), tuples.cpu(), updates.cpu(), reduce)
    assert torch.equal(output[-200:].cpu(), expected)
    assert torch.equal(output[:-200], table[:-200])


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_accelerated_sums_in_place(reserve_memory, dtype):
    reserve_memory(15)
    table, index, values = (
        torch.zeros(LARGE_COUNT, dtype=dtype),
        LARGE_COUNT - 1 - create_index(9000, 100_000),
        create_values(100_000, dtype=dtype),
    )
    expected = compute_row_sums(9000, index - (LARGE_COUNT - 9000), values.__getitem__)
    with mg.accelerate() as run:
        table.index_put_((index,), values, accumulate=True)
    assert run.taken == {"_index_put_impl_": 1}
    assert torch.equal(table[-9000:], expected)
    assert not table[:-9000].any()


def test_overwriting_rows(reserve_memory):
    reserve_memory(15)
    table, index, updates = (
        create_values(ROW_COUNT, WIDTH),
        create_index(ROW_COUNT, ROW_COUNT),
        create_values(ROW_COUNT, WIDTH),
    )
    output, last = mg.scatter_rows(table, index, updates), find_last_writers(ROW_COUNT, index)
    assert_chunks_close(output, lambda chunk: torch.where(last[chunk, None] < 0, table[chunk], updates[last[chunk]]))


def test_overwriting_with_a_large_index(reserve_memory):
    reserve_memory(15)
    size = INT32_LIMIT // 2**12
    index, updates = create_index(size, LARGE_COUNT, torch.int32), create_values(LARGE_COUNT, dtype=torch.int8)
    output = mg.scatter_rows(updates[:size], index, updates)
    assert torch.equal(output, updates[find_last_writers(size, index)])


@pytest.mark.parametrize(
    ("size", "dtype", "gib"),
    [(8000, HALF, 15), (2**20, torch.int32, 20), (2**20, torch.int8, 60)],
    ids=["privatized", "atomic", "sorted"],
)
def test_sums_with_a_large_index(reserve_memory, size, dtype, gib):
    reserve_memory(gib)
    index, values = create_index(size, LARGE_COUNT, torch.int32), create_values(LARGE_COUNT, dtype=dtype)
    output = mg.scatter_rows(torch.zeros(size, dtype=dtype), index, values, "add")
    assert torch.equal(output, compute_row_sums(size, index, lambda chunk: values[chunk].int()).to(dtype))


def test_edges_between_large_tables(reserve_memory):
    reserve_memory(25)
    x, weight = create_values(ROW_COUNT, WIDTH), create_values(ROW_COUNT)
    src, dst = create_index(ROW_COUNT, ROW_COUNT), create_index(ROW_COUNT, ROW_COUNT)
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    output = mg.gather_reduce(leaves[0], src, dst, ROW_COUNT, leaves[1])
    assert torch.equal(output, compute_row_sums(ROW_COUNT, dst, lambda chunk: x[src[chunk]] * weight[chunk, None]))
    grad_x, grad_weight = torch.autograd.grad(output, leaves, x)
    assert torch.equal(grad_x, compute_row_sums(ROW_COUNT, src, lambda chunk: x[dst[chunk]] * weight[chunk, None]))
    dots = torch.cat([(x[src[chunk]] * x[dst[chunk]]).sum(1) for chunk in make_row_chunks(x)])
    assert torch.equal(grad_weight, dots)


def test_a_large_number_of_edges(reserve_memory):
    reserve_memory(60)
    size = 2**20
    x, nodes, weight = (
        create_values(size, 1),
        create_index(size, LARGE_COUNT + 1, torch.int32),
        torch.ones((), dtype=HALF, requires_grad=True),
    )
    src, dst, weights = nodes[1:], nodes[:-1], weight.expand(LARGE_COUNT)
    torch.cuda.empty_cache()
    output = mg.gather_reduce(x, src, dst, size, weights)
    assert torch.equal(output, compute_row_sums(size, dst, lambda chunk: x[src[chunk]].int()).half())
    assert_chunks_close(torch.autograd.grad(output, weights, x)[0], lambda chunk: x[src[chunk], 0] * x[dst[chunk], 0])


def test_bags_of_a_large_table(reserve_memory):
    reserve_memory(15)
    table, index = create_values(ROW_COUNT, WIDTH), create_index(ROW_COUNT, 2 * ROW_COUNT).view(ROW_COUNT, 2)
    assert_chunks_close(embedding_bag(index, table, mode="sum"), lambda chunk: table[index[chunk]].sum(1))


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_a_large_number_of_items_in_bags(reserve_memory, mode):
    reserve_memory(15)
    table, index = (
        torch.randperm(100_003).float()[:, None],
        create_index(100_003, ROW_COUNT * WIDTH, torch.int32).view(ROW_COUNT, WIDTH),
    )
    table = table % 7 if mode == "sum" else table
    output = embedding_bag(index, table, mode=mode)
    pool = torch.sum if mode == "sum" else torch.amax
    assert torch.equal(output, torch.cat([pool(table[index[chunk]], 1) for chunk in make_row_chunks(index)]))


@pytest.mark.parametrize("dim", [0, 1])
def test_splitting_and_joining(reserve_memory, dim):
    reserve_memory(15)
    x = create_values(ROW_COUNT, WIDTH).requires_grad_()
    sizes = [x.shape[dim] - 11, 3, 8]
    fields = mg.split_rows(x, sizes, dim)
    for field, view in zip(fields, x.split(sizes, dim), strict=True):
        assert_chunks_close(field, view.__getitem__)
    assert_chunks_close(torch.autograd.grad(fields, x, fields)[0], x.__getitem__)


def test_pointwise_ops_and_their_gradients(reserve_memory):
    reserve_memory(20)
    x, low = create_values(WIDTH, ROW_COUNT).T.requires_grad_(), (create_values(WIDTH) + 0.5).requires_grad_()
    output = mg.maximum(x, low)
    assert_chunks_close(output, lambda chunk: torch.maximum(x[chunk], low))
    grad_x, grad_low = torch.autograd.grad(output, (x, low), x.detach().mul(2**-10))
    assert_chunks_close(grad_x, lambda chunk: x[chunk] * (x[chunk] > low) * 2**-10)
    sums = sum((x.detach()[chunk] * (x[chunk] < low)).sum(0, dtype=torch.float64) for chunk in make_row_chunks(x))
    assert torch.equal(grad_low, (sums * 2**-10).half())


def test_a_fused_function_with_forward_and_backward_reductions(reserve_memory):
    reserve_memory(15)
    x, w, grad_output = (
        create_values(ROW_COUNT, WIDTH).requires_grad_(),
        create_values(WIDTH).requires_grad_(),
        create_values(ROW_COUNT),
    )
    output = mg.fuse(lambda x, w: (x * w).sum(1))(x, w)
    assert torch.equal(output, torch.cat([(x.detach()[chunk] * w.detach()).sum(1) for chunk in make_row_chunks(x)]))
    grad_x, grad_w = torch.autograd.grad(output, (x, w), grad_output)
    assert_chunks_close(grad_x, lambda chunk: grad_output[chunk, None] * w)
    sums = sum(
        (x.detach()[chunk] * grad_output[chunk, None]).sum(0, dtype=torch.float64) for chunk in make_row_chunks(x)
    )
    assert torch.equal(grad_w, sums.half())


def test_sapply_over_a_large_table(reserve_memory):
    reserve_memory(15)
    x, index = create_values(ROW_COUNT, WIDTH).requires_grad_(), create_index(ROW_COUNT, 5000)
    output = mg.sapply(lambda i, x: (2 * x[i]).sum(), index, x)
    assert torch.equal(output, 2 * x[index].sum(1))
    counts = torch.bincount(index, minlength=ROW_COUNT)
    assert_chunks_close(torch.autograd.grad(output.sum(), x)[0], lambda chunk: 2 * counts[chunk, None])


def test_a_buffer_of_large_size(reserve_memory):
    reserve_memory(15)
    count, shape = 2**12 + 1, (INT32_LIMIT // 2**11,)
    buffer, frames = (
        mg.ReplayBuffer(count + 1, {"frame": (shape, torch.int8)}),
        create_values(count, *shape, dtype=torch.int8),
    )
    buffer.add(frame=frames)
    buffer[[count]] = {"frame": frames[:1]}
    assert_chunks_close(buffer[:-1]["frame"], frames.__getitem__)
    assert torch.equal(buffer[-1]["frame"], frames[0])


def test_a_large_buffer_is_sampled_uniformly(reserve_memory):
    """With 32 random bits, a third of these rows would be sampled twice as often as the others."""
    reserve_memory(5)
    third = INT32_LIMIT // 2
    buffer = mg.ReplayBuffer(3 * third, {"third": ((), torch.uint8)})
    for value in torch.arange(3, dtype=torch.uint8):
        buffer.add(third=value.expand(third))
    fields, index, _ = buffer.sample_with_weights(900_000)
    assert len(buffer) == 3 * third
    assert torch.equal(fields["third"].long(), index // third)
    for classes in (index // third, index % 3):
        assert (classes.bincount() - 300_000).abs().max() < 2000


def test_priorities_of_a_large_buffer(reserve_memory):
    reserve_memory(40)
    buffer = mg.ReplayBuffer(LARGE_COUNT, {"x": ((), torch.int8)}, prioritized=True, alpha=1)
    buffer.add(x=torch.zeros((), dtype=torch.int8).expand(LARGE_COUNT))
    last = torch.arange(LARGE_COUNT - 2000, LARGE_COUNT)
    buffer[last] = {"x": (last % 100).to(torch.int8)}
    buffer.update_priorities(last, torch.full((2000,), 1e18))
    fields, index, _ = buffer.sample_with_weights(100_000)
    assert torch.equal(index.unique(), last)
    assert torch.equal(fields["x"].long(), index % 100)


def load_model(text, **shapes):
    """Return the ONNX module, then its weights in float32."""
    weights = {name: create_values(*shape).float() for name, shape in shapes.items()}
    model = parse_model(text, 20, **{name: x.cpu().numpy() for name, x in weights.items()})
    return mg.load_onnx(model, torch.get_default_device(), HALF).requires_grad_(False), *weights.values()


def test_a_matmul_with_a_large_number_of_rows(reserve_memory, launches):  # noqa: F811
    reserve_memory(15)
    text = "(float[M, 64] x) => (y) { p = MatMul(x, w) r = Relu(p) y = Add(r, x) }"
    (module, w), x = load_model(text, w=(64, 64)), create_values(ROW_COUNT * WIDTH // 64, 64)
    assert_chunks_close(module(x), lambda chunk: (x[chunk].float() @ w).relu() + x[chunk])
    assert set(launches) == {"matmul_kernel"}


def test_a_matmul_with_a_large_weight(reserve_memory, launches):  # noqa: F811
    reserve_memory(10)
    module, _ = load_model("(float[M, K] x) => (y) { p = MatMul(x, w) y = Relu(p) }", w=(8, 8))
    x, w = create_values(4, WIDTH), create_values(WIDTH, ROW_COUNT // 8 * 8 + WIDTH * 4)
    module.named_weights()["w"].data = w
    assert torch.equal(
        module(x), torch.cat([(x.float() @ w.T[chunk].T.float()).half().relu() for chunk in make_row_chunks(w.T)], 1)
    )
    assert set(launches) == {"matmul_kernel"}


def test_convolutions_and_pooling(reserve_memory, launches):  # noqa: F811
    """One launch copies both weights, which are at opposite ends of the input's storage."""
    reserve_memory(25)
    text = """(float[N, 16, H, W] x) => (y) {
        a = Conv<pads = [1, 1, 0, 0]>(x, mixing)
        p = MaxPool<kernel_shape = [2, 2], pads = [0, 0, 1, 1]>(a)
        y = Conv<pads = [1, 1, 0, 0], group = 16>(p, depthwise)
    }"""
    module, mixing, depthwise = load_model(text, mixing=(16, 16, 2, 2), depthwise=(16, 1, 2, 2))
    x = create_values(ROW_COUNT, 8, 8, 16).permute(0, 3, 1, 2)
    memory, weights = x.permute(0, 2, 3, 1).view(-1), module.named_weights()
    weights["mixing"].data = memory[: mixing.numel()].view_as(mixing).copy_(mixing)
    weights["depthwise"].data = memory[-depthwise.numel() :].view_as(depthwise).copy_(depthwise)
    output = module(x)
    for chunk in (slice(50), slice(ROW_COUNT // 2, ROW_COUNT // 2 + 50), slice(-100, None)):
        a = F.conv2d(F.pad(x[chunk].cpu().float(), (1, 0, 1, 0)), mixing.cpu())
        p = F.max_pool2d(F.pad(a, (0, 1, 0, 1), value=-np.inf), 2, 1)
        assert torch.equal(output[chunk].cpu(), F.conv2d(F.pad(p, (1, 0, 1, 0)), depthwise.cpu(), groups=16).half())
    assert set(launches) == {"matmul_kernel", "channels_last_kernel"}


def test_attention_and_its_gradient(reserve_memory, launches):  # noqa: F811
    reserve_memory(30)
    text = """(float[B, N, D] x) => (y) {
        t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)
    }"""
    (module,), x = load_model(text), create_values(ROW_COUNT, 32, 32).div_(8).requires_grad_()
    output = module(x)
    (grad,) = torch.autograd.grad(output, x, x.detach())
    for chunk in (slice(50), slice(ROW_COUNT // 2, ROW_COUNT // 2 + 50), slice(-100, None)):
        part = x.detach()[chunk].double().requires_grad_()
        expected = (part @ part.mT).softmax(-1) @ part
        assert_close = partial(torch.testing.assert_close, rtol=0, atol=2e-3, check_dtype=False)
        assert_close((output[chunk], grad[chunk]), (expected, torch.autograd.grad(expected, part, part.detach())[0]))
    assert set(launches) == {"attention_kernel", "attention_backward_kernel"}
