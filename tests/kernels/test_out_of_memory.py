"""Each allocation of a call fails in turn. The failed call has no effect, and the next call is correct."""

import copy
import gc
from contextlib import contextmanager
from functools import partial

import pytest
import torch

import minigrad as mg
from tests.kernels.workloads import create_values, load_model_function
from tests.oracles import run_with_gradients

pytestmark = pytest.mark.gpu

ROW_COUNT = 2**20  # large enough that each tensor needs a new allocation from the driver
STEP_BYTES = 8 << 20  # the increment of the memory limit
assert_identical = partial(torch.testing.assert_close, rtol=0, atol=0)


@contextmanager
def limit_free_memory(nbytes):
    gc.collect()  # garbage collected inside the block would add to the free memory
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def run_with_increasing_memory(call, after_failure):
    """Raise the memory limit until `call` succeeds, and return its result."""
    for step in range(200):
        try:
            with limit_free_memory(step * STEP_BYTES):
                result = call()
        except torch.OutOfMemoryError:
            pass
        else:
            assert step
            return result
        after_failure()
    raise AssertionError("the call ran out of memory at every limit")


def create_operands(device):
    return torch.randn(ROW_COUNT, 8, device=device), torch.randint(ROW_COUNT, (ROW_COUNT,), device=device)


def run_ops(x, index):
    left, _ = mg.split_rows(mg.scatter_rows(x, index, mg.relu(mg.gather_rows(x, index))), [6, 2], dim=1)
    return mg.gather_reduce(left, index, index.flip(0), ROW_COUNT, x[:, 0])


CALLS = {
    "ops": partial(run_with_gradients, run_ops),
    "fuse": partial(run_with_gradients, lambda x, index: mg.sapply(lambda i, x: x[i].exp() * x[0], index, x)),
    "accelerate": mg.accelerate()(partial(run_with_gradients, lambda x, index: x.index_add(0, index, x[index]))),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call(device, name):
    call = partial(CALLS[name], *create_operands(device))
    checksums = []
    result = run_with_increasing_memory(call, lambda: checksums.append([x.sum() for x in call()]))
    assert_identical(result, call())
    assert_identical(checksums, [[x.sum() for x in result]] * len(checksums))


def test_a_sum_in_place(device):
    (x, index), values = create_operands(device), torch.randn(ROW_COUNT, 8, device=device)
    original = x.clone()
    with mg.accelerate():
        run_with_increasing_memory(lambda: x.index_add_(0, index, values), lambda: assert_identical(x, original))
    assert_identical(x, mg.index_add(original, 0, index, values))


def test_a_buffer(device):
    (x, index), buffer = create_operands(device), mg.ReplayBuffer(8 * ROW_COUNT, {"x": (8,)}, device, prioritized=True)
    reference_buffer, host_x = copy.deepcopy(buffer), x.cpu()
    for call in (
        lambda buffer: buffer.add(x=host_x),
        lambda buffer: buffer.__setitem__(index, {"x": host_x}),
        lambda buffer: buffer.update_priorities(index, host_x[:, 0].abs()),
        lambda buffer: buffer.sample(ROW_COUNT),
    ):
        run_with_increasing_memory(
            partial(call, buffer),
            lambda: assert_identical(sample_with_fixed_seed(buffer), sample_with_fixed_seed(reference_buffer)),
        )
        call(reference_buffer)
    assert_identical(buffer.state_dict(), reference_buffer.state_dict())


def sample_with_fixed_seed(buffer):
    return len(buffer) and (len(buffer), buffer.sample(99, generator=torch.Generator(buffer.device)))


def test_an_imported_model(device):
    module = load_model_function(
        "(float[M, 16] x) => (y) { p = MatMul(x, w) r = Relu(p) y = MatMul(r, v) }", w=(16, 32), v=(32, 16)
    )
    x = create_values(ROW_COUNT, 16).half().to(device)
    expected = module(x[:100])
    output = run_with_increasing_memory(lambda: module(x), lambda: assert_identical(module(x[:100]), expected))
    assert_identical(output[:100], expected)


@pytest.mark.parametrize("prior_call_count", [0, 1, 2], ids=["warm-up", "capture", "replay"])
def test_a_captured_step(device, prior_call_count):
    """A call that raises has not updated the parameter, and one that returns has updated it once."""
    x, index = create_operands(device)

    def create_training_step():
        table = torch.nn.Parameter(x[:1000].clone())
        optimizer = torch.optim.SGD([table], 2**-10, momentum=0.5, fused=True)

        def step(index):
            optimizer.zero_grad()
            (mg.relu(mg.gather_rows(table, index % 1000)) * x).sum().backward()
            optimizer.step()

        return step, table

    failure_count = 0
    for free_bytes in range(0, 24 * STEP_BYTES, 2 * STEP_BYTES):
        (step, table), (eager_step, expected) = create_training_step(), create_training_step()
        step = mg.capture(step)
        for _ in range(prior_call_count):
            step(index), eager_step(index)
        try:
            with limit_free_memory(free_bytes):
                step(index)
            eager_step(index)
        except torch.OutOfMemoryError:
            failure_count += 1
        for _ in range(5):
            assert_identical(table, expected)
            step(index), eager_step(index)
        assert step.capture_info().replays
    assert failure_count == 0 if prior_call_count == 2 else 0 < failure_count < 12
