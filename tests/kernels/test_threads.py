"""Concurrent threads, each on its own stream, get results that are bitwise equal to those of one thread."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import minigrad as mg
from tests.kernels.processes import run_in_subprocess
from tests.kernels.workloads import WORKLOADS, assert_matches_cpu, create_values, prepare_workload
from tests.oracles import run_with_gradients

pytestmark = pytest.mark.gpu

THREAD_COUNT = 4
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


def run_in_threads(run_task):
    """Call `run_task(thread_index)` concurrently in each thread, and return the results."""
    barrier = threading.Barrier(THREAD_COUNT)

    def run_thread(thread_index):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            barrier.wait()
            result = run_task(thread_index)
        stream.synchronize()
        return result

    torch.cuda.synchronize()
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        return list(pool.map(run_thread, range(THREAD_COUNT)))


def clone_after_delay(*tensors):
    """Return copies that are written after a delay, so that a kernel on the wrong stream reads them too early."""
    torch.cuda._sleep(10**6)
    return [x.clone() for x in tensors]


def roll_inputs(inputs, thread_index):
    return [x.roll(thread_index, 0) if x.is_floating_point() and x.ndim else x for x in inputs]


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_kernel(device, name):
    fn, inputs = prepare_workload(name, device)
    results = run_in_threads(
        lambda thread_index: [fn(*clone_after_delay(*roll_inputs(inputs, thread_index))) for _ in range(3)]
    )
    assert_matches_cpu(results[0][0], fn, inputs)
    for thread_index, outputs in enumerate(results):
        assert_identical(outputs, [fn(*roll_inputs(inputs, thread_index))] * 3)


def check_first_calls(names):
    calls = [prepare_workload(name, "cuda") for name in names]
    orders = [np.roll(range(len(calls)), thread_index // 2) for thread_index in range(THREAD_COUNT)]
    results = run_in_threads(
        lambda thread_index: {i: calls[i][0](*clone_after_delay(*calls[i][1])) for i in orders[thread_index]}
    )
    assert_identical(results, [{i: fn(*inputs) for i, (fn, inputs) in enumerate(calls)}] * THREAD_COUNT)


@pytest.mark.parametrize("names", [("gather", "fuse", "relu", "buffer"), ("matmul", "slices", "bags")], ids=" ".join)
def test_first_calls(names):
    assert run_in_subprocess(check_first_calls, names) == 0


def sum_messages(x, index):
    return torch.zeros_like(x).index_add_(0, index.flip(0), x[index])


def test_each_thread_enters_and_exits_accelerate(device):
    x, index = torch.randn(500, 16, device=device), torch.randint(500, (40_000,), device=device)
    run = mg.accelerate()(
        lambda thread_index: run_with_gradients(sum_messages, *clone_after_delay(x + thread_index, index))
    )
    assert_identical(
        run_in_threads(lambda thread_index: [run(thread_index) for _ in range(20)]),
        [[run(thread_index)] * 20 for thread_index in range(THREAD_COUNT)],
    )
    with mg.accelerate() as statistics:
        run_in_threads(run)
    assert statistics.taken["index_add_"] == THREAD_COUNT


def test_threads_capture_their_own_steps_while_others_run(device):
    index, start = torch.randint(500, (3000,), device=device), torch.randn(500, 16, device=device)

    def train_tables(wrap, thread_index):
        outputs = []
        for _ in range(3):
            table = torch.nn.Parameter(start + thread_index)

            def step(scale, table=table):
                (grad,) = torch.autograd.grad((mg.relu(mg.gather_rows(table, index)) * scale).sum(), table)
                table.data.sub_(grad)

            step = wrap(step) if thread_index else step
            for i in range(5):
                step(*clone_after_delay(start[i] / 100))
            outputs.append(table)
        return outputs

    assert_identical(
        run_in_threads(partial(train_tables, mg.capture)),
        [train_tables(lambda step: step, thread_index) for thread_index in range(THREAD_COUNT)],
    )


def test_the_capture_stream_is_not_in_the_pytorch_stream_pool(device):
    streams = []
    f, x = mg.capture(lambda x: (streams.append(torch.cuda.current_stream()), x + 1)[1]), torch.ones(1, device=device)
    f(x), f(x)
    assert streams[0] != streams[1]
    assert streams[1] not in [torch.cuda.Stream(priority=p) for p in (0, -1, -100) for _ in range(64)]


@pytest.mark.parametrize("mode", ["call", "run", "captured"])
def test_one_imported_model(device, mode):
    from tests.onnx_frontend.graphs import parse_model

    text = """(int64[N] i, float[N, 40] r) => (y) {
        x = Gather(table, i) p = MatMul(x, w)
        s = Shape(r) c = Cast<to = 1>(s) m = ReduceMax(c) q = Add(p, r) y = Mul(q, m)
    }"""
    table, w, r = create_values(50, 72), create_values(72, 40), create_values(30, 40).half()
    module = mg.load_onnx(parse_model(text, 20, table=table.numpy(), w=w.numpy()), device, torch.float16)
    call = mg.capture(module) if mode == "captured" else module
    indices = torch.randint(50, (THREAD_COUNT, 12, 30))

    @torch.no_grad()
    def run_task(thread_index):
        if mode == "run":
            return [torch.from_numpy(module.run({"i": i.numpy(), "r": r.numpy()})["y"]) for i in indices[thread_index]]
        return [call(*clone_after_delay(i.to(device), r.to(device))).cpu() for i in indices[thread_index]]

    expected = ((table[indices] @ w + r) * 40).half()
    assert_identical(torch.stack([torch.stack(outputs) for outputs in run_in_threads(run_task)]), expected)
