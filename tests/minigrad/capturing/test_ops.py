"""Our own kernels inside `capture`, and what only a GPU can show."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import minigrad as mg
from minigrad.capturing.api import CaptureError
from minigrad.kernels.runtime import index_errors

gpu = pytest.mark.gpu


def test_a_loss_through_a_slice_equals_the_cpus(dev):
    def loss_and_grads(w, x, t):
        loss = mse_loss(w @ mg.slice_rows(x, 2, 2), t)
        return loss.detach(), *torch.autograd.grad(loss, (w, x))

    captured = mg.capture(loss_and_grads)
    for _ in range(4):
        w, x, t = torch.randn(3, 2, requires_grad=True), torch.randn(6, 4, requires_grad=True), torch.randn(3, 4)
        loss = (w @ x[2:4] - t).square().mean()
        ours = captured(*(v.detach().to(dev).requires_grad_(v.requires_grad) for v in (w, x, t)))
        assert_close([v.cpu() for v in ours], [loss, *torch.autograd.grad(loss, (w, x))], rtol=0, atol=1e-5)
        assert not ours[2][[0, 1, 4, 5]].any()
    assert captured.capture_info().replays == 3


def test_a_packed_buffer_is_gathered_and_split(dev):
    packed = torch.randn(20, 6, device=dev)

    @mg.capture
    def fields(index):
        parts = mg.split_rows(mg.gather_rows(packed, index), [3, 2, 1], dim=1)
        return dict(zip(["obs", "act", "reward"], parts, strict=True))

    for rows in ([1, 2, 3, 4], [5, 5, 5, 5], [19, 0, 7, 7]):
        expected = {"obs": packed[rows, :3], "act": packed[rows, 3:5], "reward": packed[rows, 5:]}
        assert_close(fields(torch.tensor(rows, device=dev)), expected, rtol=0, atol=0)
    assert fields.capture_info().replays == 2


@gpu
def test_sampling_draws_what_was_added_after_the_recording(dev):
    buffer = mg.ReplayBuffer(8, {"x": ()}, device=dev)
    buffer.add(x=torch.ones(1, device=dev))
    sample = mg.capture(lambda: buffer.sample(256)["x"])
    assert all(sample().eq(1).all() for _ in range(3))
    buffer.add(x=torch.full((1,), 2.0, device=dev))
    torch.manual_seed(1)
    first, second = sample(), sample()
    assert set(first.tolist()) == {1, 2}
    assert not first.equal(second)
    torch.manual_seed(1)
    assert sample().equal(first)
    assert sample.capture_info() == (6, 5, 1)


@pytest.mark.kernels
def test_deferred_faults_are_raised_later_and_once(kernel_device):
    deferred, x = index_errors.DeferredIndexErrors(kernel_device), torch.ones(3, 2, device=kernel_device)
    with mg.checked(), deferred.collect_records():
        for rows in ([0, 1], [0, 5]):
            mg.gather_rows(x, torch.tensor(rows, device=kernel_device))
    with pytest.raises(IndexError, match=r"gather_rows: index 5 .* size 3"):
        deferred.raise_first_error()
    deferred.raise_first_error()


@gpu
@pytest.mark.parametrize(
    "op",
    [
        mg.gather_rows,
        lambda x, index: mg.scatter_rows(x, index + 0, x[:2], "add"),
        lambda x, index: mg.sapply(lambda i, x: x[i], index, x),
    ],
)
def test_a_bad_index_in_a_checked_replay_is_the_same_index_error(dev, op):
    f, x = mg.capture(op), torch.randn(3, 2, device=dev)
    good, bad = torch.tensor([[0, 2], [1, 7]], device=dev)
    with mg.checked():
        with pytest.raises(IndexError) as plain:
            op(x, bad)
        f(x, good)
        for _ in range(2):
            with pytest.raises(IndexError) as ours:
                f(x, bad)
            assert str(ours.value) == str(plain.value)
            assert_close(f(x, good), op(x, good))
    assert f.capture_info().graphs == 1


@gpu
def test_a_step_through_plans_and_fused_functions(dev):
    plan = mg.IndexPlan(torch.randint(50, (3000,), device=dev), 50)
    cost = mg.fuse(lambda x, t: (x - t).abs().clamp(max=1))
    tables = [nn.Parameter(torch.ones(50, 8, device=dev)) for _ in range(2)]

    def make(table):
        optimizer = torch.optim.AdamW([table], 0.1)

        def step(t):
            optimizer.zero_grad()
            cost(mg.gather_rows(table, plan), t).mean().backward()
            optimizer.step()

        return step

    steps = mg.capture(make(tables[0])), make(tables[1])
    for t in torch.randn(4, 3000, 8, device=dev):
        steps[0](t), steps[1](t)
    assert_close(*tables, rtol=1e-4, atol=1e-4)
    assert steps[0].capture_info().replays == 3


@gpu
def test_an_explicit_generator(dev):
    generator = torch.Generator(dev)

    def f():
        return torch.rand(5, device=dev, generator=generator)

    found = []
    for draw in (f, captured := mg.capture(f), captured):
        generator.manual_seed(4)
        found.append([draw() for _ in range(4)])
    assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


@gpu
@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: x[x > 0], "waits for the GPU"),
        (lambda x: torch.cuda.synchronize(), "waits for the GPU"),
        (lambda x: x + torch.ones(4).to(x.device), "between the CPU and the GPU"),
        (lambda x: x + torch.tensor([1.0], device=x.device), "between the CPU and the GPU"),
        (lambda x: x.to("cpu", non_blocking=True), "to the CPU"),
        (lambda x: x * torch.rand(()), "CPU's random numbers"),
        (lambda x: (torch.manual_seed(0), torch.rand_like(x))[1], "seeds a generator"),
    ],
)
def test_after_a_refusal_the_allocator_and_the_generator_work(dev, fn, reason):
    f, x = mg.capture(lambda x: fn(x + torch.rand_like(x))), torch.ones(4, device=dev)
    f(x)
    state = torch.cuda.get_rng_state()
    with pytest.raises(CaptureError, match=reason):
        f(x)
    assert torch.cuda.get_rng_state().equal(state)
    reserved = torch.cuda.memory_reserved()
    assert torch.rand(1 << 26, device=dev).max() < 1
    assert torch.ones(4).pin_memory().to(dev, non_blocking=True).sum() == 4
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < reserved + (1 << 26)
    good = mg.capture(torch.rand_like)
    assert len(torch.stack([good(x) for _ in range(4)]).unique()) == 16


@gpu
def test_a_single_number_on_the_cpu_is_part_of_the_signature(dev):
    f, x = mg.capture(lambda x, k: x * k), torch.ones(2, device=dev)
    assert [f(x, torch.tensor(k))[0].item() for k in (1.0, 1.0, 1.0, 2.0)] == [1, 1, 1, 2]


@gpu
def test_threads_on_their_own_streams_share_one_recording(dev):
    w, barrier = torch.eye(512, device=dev), threading.Barrier(4)
    f = mg.capture(lambda x: x @ w @ w @ w)

    def work(k):
        with torch.cuda.stream(torch.cuda.Stream()):
            xs = [torch.full((512, 512), 100.0 * k + i, device=dev) for i in range(50)]
            barrier.wait()
            return torch.stack([f(x) for x in xs]).equal(torch.stack(xs))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))
    assert f.capture_info().graphs == 1


@gpu
def test_inside_pytorchs_own_graph_the_function_is_recorded_there(dev):
    f, x, graph = mg.capture(lambda x: 2 * x), torch.ones(2, device=dev), torch.cuda.CUDAGraph()
    f(x), f(x)
    with torch.cuda.graph(graph):
        y = f(x)
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6, 6]


@gpu
def test_100000_replays_leave_memory_flat(dev):
    net, x = nn.Linear(8, 8).to(dev), torch.randn(4, 8, device=dev)
    optimizer = torch.optim.Adam(net.parameters())

    @mg.capture
    def step(x):
        optimizer.zero_grad()
        (loss := net(x + torch.rand_like(x)).square().mean()).backward()
        optimizer.step()
        return loss

    def memory_after(calls):
        for _ in range(calls):
            step(x)
        torch.cuda.synchronize()
        gc.collect()
        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    assert memory_after(10) == memory_after(100_000)
    assert optimizer.state[net.weight]["step"] == 100_010
    assert step.capture_info() == (100_010, 100_009, 1)


@gpu
def test_evicted_and_deleted_recordings_free_their_memory(dev):
    size, f = 1 << 26, mg.capture(lambda n: torch.ones(n, dtype=torch.uint8, device=dev).max(), max_graphs=2)
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for n in range(size, size + 5):
        f(n), f(n)
    assert before + 2 * size <= torch.cuda.memory_reserved() < before + 4 * size
    del f
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < before + size


@gpu
def test_memory_runs_out_while_recording(dev):
    size, limit = 1 << 30, torch.cuda.set_per_process_memory_fraction
    f = mg.capture(lambda x: x + torch.ones(size, dtype=torch.uint8, device=dev).max())
    x = torch.zeros((), device=dev)
    torch.cuda.empty_cache()
    limit((torch.cuda.memory_reserved() + 1.5 * size) / torch.cuda.mem_get_info()[1])
    try:
        assert [f(x).item() for _ in range(3)] == [1] * 3
    finally:
        limit(1.0)
    assert [f(x).item() for _ in range(4)] == [1] * 4
    assert f.capture_info().graphs == 1


@gpu
def test_graphs_share_one_cublas_workspace_that_outlasts_each(dev):
    layer, x = nn.Linear(8192, 16).to(dev).requires_grad_(False), torch.randn(16, 8192, device=dev)
    first, second = (mg.capture(lambda x: layer(x) + x @ x.T) for _ in range(2))
    expected = [first(x), first(x)][0]
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does before each of its recordings
    second(x)
    before = torch.cuda.memory_reserved()
    second(x)
    assert torch.cuda.memory_reserved() < before + (16 << 20)
    del first
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    assert_close(second(x), expected)


@gpu
def test_a_foreign_kernel_may_write_to_an_argument(dev):
    @triton.jit
    def add_one(x_ptr):
        tl.store(x_ptr, tl.load(x_ptr) + 1)

    f, x = mg.capture(lambda x: (add_one[(1,)](x), None)[1]), torch.zeros(1, device=dev)
    for i in range(1, 5):
        f(x)
        assert x.item() == i
    assert f.capture_info().replays == 3


@gpu
def test_our_kernels_only_read_their_arguments(dev):
    f, x = mg.capture(lambda a, b: mg.minimum(a, b)), torch.randn(4, device=dev)
    for _ in range(3):
        assert_close(f(x[:2], x[2:]), x.view(2, 2).amin(0))
    assert f.capture_info().replays == 2


@gpu
@pytest.mark.parametrize("way", ["around", "inside", "checked"])
def test_a_step_under_accelerate_has_the_plain_steps_bits(dev, way):
    batches, start = torch.randint(50, (5, 40_000), device=dev), torch.randn(50, 8, device=dev)

    def train(wrap):
        table = nn.Parameter(start.clone())
        optimizer = torch.optim.Adam([table], 0.1, fused=True)

        def step(ids):
            optimizer.zero_grad()
            messages = table[ids] * nn.functional.embedding(ids.flip(0), table)
            torch.zeros_like(table).index_add_(0, ids, messages).sin().mean().backward()
            optimizer.step()

        step = wrap(mg.accelerate()(step) if way == "inside" else step)
        with nullcontext() if way == "inside" else mg.accelerate(), mg.checked() if way == "checked" else nullcontext():
            for ids in batches:
                step(ids)
        return table.grad, table, step

    *ours, step = train(mg.capture)
    assert_close(ours, list(train(lambda step: step)[:2]), rtol=0, atol=0)
    assert step.capture_info().replays == 4


@gpu
@pytest.mark.parametrize("backend", ["MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_attention_drops_what_a_plain_call_drops(dev, backend):
    x = torch.randn(2, 2, 64, 64, device=dev).bfloat16().requires_grad_()

    def attend(x):
        out = nn.functional.scaled_dot_product_attention(x / 8, x, x, dropout_p=0.5)
        return out.detach(), torch.autograd.grad(out.sum(), x)[0], torch.rand(3, device=dev)

    found = []
    with sdpa_kernel(getattr(SDPBackend, backend)):
        for f in (attend, captured := mg.capture(attend)):
            torch.manual_seed(1)
            found.append([f(x) for _ in range(4)])
    assert_close(*found)
    assert captured.capture_info().replays == 3


@gpu
def test_a_kernel_may_first_be_compiled_while_recording(dev):
    """The graph's copy of an argument is aligned, whatever the argument is."""
    x = torch.arange(4097, device=dev, dtype=torch.int16)[1:].view(-1, 8)
    f = mg.capture(mg.fuse(lambda x: x * 3 - 1))
    assert all(f(x).equal(x * 3 - 1) for _ in range(3))
    assert f.capture_info().replays == 2
