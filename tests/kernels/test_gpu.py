"""Properties that need a GPU: CUDA graphs, device selection, memory use, and the determinism of large sums."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

import minigrad as mg
from tests.kernels.helpers import DISTRIBUTIONS, draw_index
from tests.oracles import REDUCTIONS, assert_equal, run_with_gradients

pytestmark = pytest.mark.gpu


def run_step(x, index, weight):
    rows = mg.clamp(mg.gather_rows(x, index), -1.0, 1.0)
    left, right = mg.split_rows(mg.scatter_rows(x, index, rows, "mean"), [3, 5], dim=1)
    return mg.gather_reduce(mg.relu(left), index, index.flip(0), 50, weight), mg.slice_rows(right, 2, 2)


def create_step_inputs(device, index_count=3000):
    return (
        torch.randn(50, 8, device=device),
        torch.randint(0, 50, (index_count,), device=device),
        torch.rand(index_count, device=device),
    )


@pytest.mark.parametrize(
    ("index_count", "row_count", "width", "dtype"),
    [
        (65_536, 50_257, 768, torch.bfloat16),
        (1_000_003, 9, 43, torch.float16),
        (5_000_000, 100_000, 1, torch.float32),
        (30_000, 70_000, 16, torch.float32),
        (1500, 300, 1030, torch.bfloat16),
    ],
)
def test_large_sums_are_accurate_and_deterministic(ops, device, index_count, row_count, width, dtype):
    table = torch.zeros(row_count, width, dtype=dtype, device=device, requires_grad=True)
    grad_output = (torch.rand(index_count, width, device=device) / 16).to(dtype)
    # The reference uses PyTorch's deterministic sum, which takes seconds on long segments.
    for distribution in DISTRIBUTIONS if ops is mg else DISTRIBUTIONS[: index_count < 100_000]:
        index = draw_index(distribution, index_count, row_count).to(device)
        output = ops.gather_rows(table, index)
        first, *others = (torch.autograd.grad(output, table, grad_output, retain_graph=True)[0] for _ in range(20))
        assert all(torch.equal(first, other) for other in others)
        expected = torch.zeros_like(table, dtype=torch.float64).index_add_(0, index, grad_output.double())
        info = torch.finfo(dtype)
        torch.testing.assert_close(first.double(), expected, rtol=info.eps / 2 + 2e-6, atol=info.tiny * info.eps)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_large_scatters_match_the_cpu(device, reduce):
    index = draw_index("skewed", 200_000, 30_000)
    x, updates = (torch.rand(length, 24, dtype=torch.float64) / 100 + 0.995 for length in (30_000, 200_000))
    actual = mg.scatter_rows(x.to(device), index.to(device), updates.to(device), reduce)
    torch.testing.assert_close(actual.cpu(), mg.scatter_rows(x, index, updates, reduce), rtol=1e-10, atol=0)


def test_ops_do_not_synchronize(device):
    x, index, weight = create_step_inputs(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        run_with_gradients(run_step, x, index, weight)
        plan = mg.IndexPlan(index, 50)
        for reduce in REDUCTIONS:
            run_with_gradients(
                lambda x, r=reduce: mg.scatter_rows(x, plan, mg.embedding(plan, x, 0, 9.0, 2, True), r), x
            )
        output = mg.gather_rows(x, [1])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_equal(output, x[1:2])


@pytest.mark.parametrize("index_count", [100, 3000, 70_000])
def test_a_graph_replay_reads_updated_inputs(device, index_count):
    static_inputs, new_inputs = create_step_inputs(device, index_count), create_step_inputs(device, index_count)
    expected = run_with_gradients(run_step, *new_inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run_with_gradients(run_step, *static_inputs)
    for target, source in zip(static_inputs, new_inputs, strict=True):
        target.copy_(source)
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


def test_a_host_index_raises_during_graph_capture(device):
    x = torch.ones(3, device=device)
    with pytest.raises(RuntimeError, match="graph capture"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        mg.gather_rows(x + 1, [1])


def test_a_captured_loss_through_a_slice_matches_the_cpu(device):
    def compute_loss(w, x, target):
        return F.mse_loss(w @ mg.slice_rows(x, 2, 2), target)

    inputs = torch.randn(3, 2), torch.randn(6, 4), torch.randn(3, 4)
    gpu_inputs, graph = [x.to(device) for x in inputs], torch.cuda.CUDAGraph()
    run_with_gradients(compute_loss, *gpu_inputs)
    with torch.cuda.graph(graph):
        results = run_with_gradients(compute_loss, *gpu_inputs)
    graph.replay()
    torch.testing.assert_close([x.cpu() for x in results], run_with_gradients(compute_loss, *inputs), rtol=0, atol=1e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    inputs = create_step_inputs("cuda:0")
    results = run_with_gradients(run_step, *(x.to("cuda:1") for x in inputs))
    assert {x.device.index for x in results} == {1}
    torch.testing.assert_close(results, run_with_gradients(run_step, *inputs), rtol=0, atol=0, check_device=False)


def test_a_launch_switches_to_its_tensors_device(device, monkeypatch):
    """Mocks the current device, so that one GPU is enough."""
    from minigrad.kernels.runtime import launch, private

    device_stack, device_guard_class = [], torch.cuda.device

    class MockDeviceGuard(device_guard_class):
        def __enter__(self):
            device_stack.append(self.idx)

        def __exit__(self, *_):
            device_stack.pop()

    inputs = create_step_inputs(device)
    expected = run_with_gradients(run_step, *inputs)
    monkeypatch.setattr(torch.cuda, "device", MockDeviceGuard)
    for module in (launch, private):
        monkeypatch.setattr(module, "current_device", lambda: device_stack[-1] if device_stack else 1)
    torch.testing.assert_close(run_with_gradients(run_step, *inputs), expected, rtol=0, atol=0)


def measure_peak_bytes(fn):
    fn()
    torch.cuda.reset_peak_memory_stats()
    allocated_bytes = torch.cuda.memory_allocated()
    fn()
    return torch.cuda.max_memory_allocated() - allocated_bytes


def test_no_large_tensor_is_copied_or_retained(device):
    x = torch.randn(4096, 1024, device=device).bfloat16().T.requires_grad_()
    index, size = torch.randint(0, 1024, (20_000,), device=device), x.nbytes
    assert measure_peak_bytes(lambda: mg.gather_rows(x, index[:8])) < size / 64
    assert measure_peak_bytes(lambda: mg.minimum(x, x[0])) <= size * (1 + 2 / 16)  # the output, and 2 bits per element
    assert measure_peak_bytes(lambda: mg.gather_reduce(x, index, index, 1024)) < 3 * size  # messages would take 20x
    table, grad_output = torch.zeros(2**20, 64, device=device).bfloat16().requires_grad_(), x.detach()[index, :64]
    output = mg.gather_rows(table, index)
    backward_bytes = measure_peak_bytes(lambda: torch.autograd.grad(output, table, grad_output, retain_graph=True))
    assert backward_bytes < 1.05 * table.nbytes


def test_a_split_is_one_forward_and_one_backward_launch(device):
    x = torch.randn(64, 26, device=device, requires_grad=True)
    grad_output = [torch.ones(64, width, device=device) for width in (17, 6, 2, 1)]
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        torch.autograd.grad(mg.split_rows(x, [17, 6, 2, 1], dim=1), x, grad_output)
        torch.cuda.synchronize()
    assert [e.name for e in trace.events() if e.device_type.name == "CUDA"] == ["split_kernel", "join_kernel"]
