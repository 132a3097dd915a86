"""Enabling and disabling `accelerate`, and its composition with other PyTorch features."""

import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import minigrad as mg
from minigrad.acceleration import eligibility, overrides
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.oracles import assert_equal, run_with_gradients

kernels = pytest.mark.kernels


@pytest.fixture
def inputs(device):
    return torch.randn(3, 2, dtype=torch.float64, device=device), torch.tensor([1, 0, 1], device=device)


def compute_loss(x, index):
    summed = torch.zeros_like(x).scatter_add_(
        0, index[:, None].expand_as(x), x[index] * x.index_select(0, index.flip(0))
    )
    return (summed.index_add(0, index, F.embedding(index, x)) ** 2).sum()


def dump_dispatch_table():
    return [torch._C._dispatch_dump(f"aten::{name}") for name in overrides.OVERRIDES]


def run_index_add(x, index):
    return x.index_add(0, index, x)


@pytest.mark.skipif(INTERPRETED, reason="the interpreter overrides the CPU's kernels")
def test_cpu_kernels_are_not_overridden():
    with mg.accelerate() as run:
        assert_equal(run_index_add(torch.ones(2), torch.tensor([0, 0])), [3, 1])
    assert not run.taken and not run.left
    assert run.report().startswith("No indexing op has run")


@kernels
def test_exit_restores_the_dispatch_table_after_an_exception(inputs):
    before = dump_dispatch_table()
    with pytest.raises(ZeroDivisionError), mg.accelerate() as run:
        assert all(current != original for current, original in zip(dump_dispatch_table(), before, strict=True))
        run_index_add(*inputs)
        raise ZeroDivisionError
    run_index_add(*inputs)
    assert dump_dispatch_table() == before
    assert run.taken == {"index_add": 1}


@kernels
def test_uses_nest_and_overlap(inputs):
    before = dump_dispatch_table()
    bare_call = mg.accelerate()
    run_index_add(*inputs)
    with mg.accelerate() as block:
        with block:
            run_index_add(*inputs)
        bare_call.close()
        bare_call.close()
        run_index_add(*inputs)
    assert dump_dispatch_table() == before
    with block:
        run_index_add(*inputs)
    assert (bare_call.taken, block.taken) == ({"index_add": 2}, {"index_add": 3})


@kernels
def test_as_a_decorator(inputs):
    before, run = dump_dispatch_table(), mg.accelerate()

    @run
    def add_recursively(recurses):
        """Docs."""
        return run_index_add(add_recursively(False) if recurses else inputs[0], inputs[1])

    assert dump_dispatch_table() == before
    add_recursively(True)
    assert dump_dispatch_table() == before
    assert (run.taken, add_recursively.__doc__) == ({"index_add": 2}, "Docs.")


@kernels
def test_a_bare_call_does_not_warn_and_lasts_until_exit(device):
    code = (
        f"import gc, torch, minigrad as mg; mg.accelerate(); gc.collect(); x = torch.ones(2, device='{device}'); "
        "print(torch._C._dispatch_dump('aten::index_add').count('(inactive)') > 0, x[x > 0].tolist())"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "True [1.0, 1.0]\n", "")


@kernels
def test_the_report(inputs):
    x, index = inputs
    with mg.accelerate() as run:
        run_index_add(x, index), x[index > 0], x[index > 0]
    assert [line.split() for line in run.report().splitlines()] == [
        ["index_add", "1", "minigrad"],
        ["index", "2", "PyTorch:", *eligibility.MASK_INDEX.split()],
    ]


@kernels
def test_other_threads_are_accelerated_and_may_toggle_acceleration(inputs):
    (x, index), before, results = inputs, dump_dispatch_table(), []

    def index_with_mask():
        for _ in range(30):
            with mg.accelerate():
                results.append(x[index > 0])

    with mg.accelerate() as run:
        thread = threading.Thread(target=run_index_add, args=inputs)
        thread.start()
        thread.join()
    assert run.taken == {"index_add": 1}
    threads = [threading.Thread(target=index_with_mask) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_equal(torch.stack(results), x[::2].expand(120, 2, 2))
    assert dump_dispatch_table() == before


@kernels
def test_minigrad_ops_and_the_reference_do_not_change(device):
    x, index = torch.randn(3, 8, device=device), torch.randint(3, (50,), device=device)

    def compute_ops_loss(ops, x):
        return ops.scatter_rows(x, index, ops.gather_rows(x, index).sin(), "add").square().sum()

    def compute_all_results():
        return [
            *run_with_gradients(lambda x: compute_ops_loss(mg, x), x),
            *run_with_gradients(lambda x: compute_ops_loss(mg.reference, x), x),
            *run_with_gradients(lambda x: checkpoint(compute_ops_loss, mg.reference, x, use_reentrant=False), x),
            torch.func.grad(lambda x: compute_ops_loss(mg, x))(x),
        ]

    expected = compute_all_results()
    with mg.accelerate() as run:
        torch.testing.assert_close(compute_all_results(), expected, rtol=0, atol=0)
    assert not run.taken


def compute_second_derivative(x, index):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(torch.autograd.grad(compute_loss(x, index), x, create_graph=True)[0].square().sum(), x)


def run_in_inference_mode(x, index):
    with torch.inference_mode():
        return compute_loss(x.clone(), index)


def run_under_autocast(x, index):
    with torch.autocast(x.device.type, torch.bfloat16):
        return run_with_gradients(lambda x: (x @ x.T)[index].float(), x.float().round())


def run_with_default_device(x, index):
    with torch.device("meta"):
        return run_with_gradients(compute_loss, x, index)


FEATURES = {
    "double backward": compute_second_derivative,
    "vmap of grad": lambda x, index: torch.vmap(torch.func.grad(compute_loss), (0, None))(
        torch.stack([x, x + 1]), index
    ),
    "jvp": lambda x, index: torch.func.jvp(lambda x: compute_loss(x, index), (x,), (x.cos(),)),
    "checkpoint": lambda x, index: run_with_gradients(
        lambda x: checkpoint(compute_loss, x, index, use_reentrant=False), x
    ),
    "make_fx": lambda x, index: make_fx(compute_loss)(x + 1, 1 - index)(x, index),
    "compile": lambda x, index: run_with_gradients(
        torch.compile(compute_loss, fullgraph=True, backend="aot_eager"), x, index
    ),
    "inference mode": run_in_inference_mode,
    "autocast": run_under_autocast,
    "default device": run_with_default_device,
}


@kernels
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("run_feature", FEATURES.values(), ids=FEATURES)
def test_composes_with_pytorch_features(inputs, no_size_thresholds, run_feature):
    with mg.accelerate() as run:
        actual = run_feature(*inputs)
    torch.testing.assert_close(actual, run_feature(*inputs))
    assert run.taken


@kernels
def test_compile_does_not_trace_the_kernels_at_a_graph_break(inputs):
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    eager = torch.compiler.disable(run_index_add, recursive=False)
    with mg.accelerate() as run:
        out = torch.compile(lambda x, index: eager(x * 2, index) + 1, backend=record_graph)(*inputs)
    torch.testing.assert_close(out, run_index_add(inputs[0] * 2, inputs[1]) + 1)
    assert (len(graphs), run.taken) == (2, {"index_add": 1})


@kernels
def test_a_subclass_sees_only_the_users_calls(inputs):
    function_names = []

    class LoggingTensor(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            function_names.append(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    with mg.accelerate() as run:
        out = run_index_add(inputs[0].as_subclass(LoggingTensor), inputs[1])
    assert (type(out), function_names, run.taken) == (LoggingTensor, ["index_add"], {"index_add": 1})


@pytest.mark.gpu
def test_only_gathers_with_a_speedup_are_overridden(device):
    index = torch.randint(100, (2**16,), device=device)
    for row_count, width, is_overridden in [
        (2**16, 4, True),
        (2**16, 43, True),
        (64, 64, False),
        (2**16, 512, False),
        (2**16, 1, False),
    ]:
        x = torch.randn(100, width, device=device)
        with mg.accelerate() as run:
            outputs = (
                x[index[:row_count]],
                x.index_select(0, index[:row_count]),
                x.gather(0, index[:row_count, None].expand(row_count, width)),
            )
        assert all(torch.equal(output, x[index[:row_count]]) for output in outputs)
        assert run.taken == ({"index": 1, "index_select": 1, "gather": 1} if is_overridden else {})


@pytest.mark.gpu
def test_a_cuda_graph_reads_new_indices(inputs, no_size_thresholds):
    x, index = inputs
    graph, side_stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with mg.accelerate() as run:
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            run_with_gradients(compute_loss, x, index)
        with torch.cuda.graph(graph):
            captured = run_with_gradients(compute_loss, x, index)
    index.copy_(torch.tensor([2, 2, 0]))
    graph.replay()
    torch.testing.assert_close(captured, run_with_gradients(compute_loss, x, index))
    assert not run.left


@pytest.mark.gpu
def test_inductor(inputs):
    with mg.accelerate():
        actual = run_with_gradients(torch.compile(compute_loss, fullgraph=True), *inputs)
    torch.testing.assert_close(actual, run_with_gradients(compute_loss, *inputs))
