"""An interrupt at any line of a mutation leaves the buffer in the state before the call or the state after it."""

import gc
import itertools
import signal
import sys

import pytest
import torch

import minigrad as mg
from minigrad.kernels.replay import storage
from minigrad.replay import reference
from tests.minigrad.replay.list_buffer import assert_identical

pytestmark = pytest.mark.kernels

CAPACITY = 20
# A launch is atomic on a GPU, so the bodies of kernels, which the interpreter runs as Python, are not traced.
LAUNCHERS = {
    "launch_add",
    "launch_setitem",
    "launch_find_last_writers",
    "launch_update_priorities",
    "launch_rebuild_tree",
    "_launch_write",
    "_launch_phases",
    "run_to_completion",
}


def create_batch(start, count):
    values = torch.arange(start, start + count)
    return {"x": values.float(), "y": values}


def create_buffer(device, item_count=17):
    buffer = mg.ReplayBuffer(CAPACITY, {"x": (), "y": ((), torch.int64)}, device, prioritized=True)
    buffer.add(**create_batch(item_count, item_count))
    buffer.update_priorities(slice(item_count), torch.arange(item_count) + 2.0)
    return buffer


def copy_contents(buffer):
    return buffer.state_dict(), buffer._storage.tree.clone()


def is_identical(actual, expected):
    try:
        assert_identical(actual, expected)
    except AssertionError:
        return False
    return True


def is_traced(frame):
    module = frame.f_globals.get("__name__", "")
    if module in (
        "minigrad.kernels.replay.write",
        "minigrad.kernels.replay.last_writer",
        "minigrad.kernels.replay.storage",
    ):
        return frame.f_code.co_name in LAUNCHERS
    # `call_with_lock` has line events before `release`, where Python handles no signal. It is tested with signals.
    return module.startswith("minigrad.replay.") and frame.f_code.co_name != "call_with_lock"


def interrupt_at_line(line_index, mutate, buffer):
    """Return whether `mutate(buffer)` reached that many lines, and thus raised KeyboardInterrupt."""
    line_indices = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(line_indices) == line_index:
            raise KeyboardInterrupt
        return trace if is_traced(frame) else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        mutate(buffer)
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    assert next(line_indices) <= line_index, "the interrupt was suppressed"
    return False


@pytest.fixture
def separate_launches(device, monkeypatch):
    """Give small calls the sequence of launches that large ones have."""
    if create_buffer(device)._uses_kernels:
        monkeypatch.setattr("minigrad.kernels.replay.write.MAX_INCREMENTAL_ROW_COUNT", 0)
        monkeypatch.setattr("minigrad.kernels.replay.last_writer.MAX_SINGLE_PROGRAM_POSITIONS", 2)


@pytest.mark.usefixtures("separate_launches")
@pytest.mark.parametrize("name", ["add", "add_over_capacity", "setitem", "update_priorities", "load_state_dict"])
def test_an_interrupted_mutation_is_atomic(device, name):
    buffer, smaller_state = create_buffer(device), create_buffer(device, 5).state_dict()
    mutate = {
        "add": lambda buffer: buffer.add(**create_batch(100, 6)),
        "add_over_capacity": lambda buffer: buffer.add(**create_batch(100, CAPACITY + 5)),
        "setitem": lambda buffer: buffer.__setitem__([3, 17, -1, 18, 3], create_batch(100, 5)),
        "update_priorities": lambda buffer: buffer.update_priorities([0, -1, 4, 0], [1.0, 50.0, 0.5, 7.0]),
        "load_state_dict": lambda buffer: buffer.load_state_dict(smaller_state),
    }[name]
    initial_tensors = {key: x.clone() for key, x in vars(buffer._storage).items() if isinstance(x, torch.Tensor)}
    before, initial_size = copy_contents(buffer), len(buffer)
    mutate(buffer)
    after, outcomes = copy_contents(buffer), set()
    for line_index in itertools.count():
        for key, x in initial_tensors.items():
            getattr(buffer._storage, key).copy_(x)
        assert len(buffer) == initial_size
        if not interrupt_at_line(line_index, mutate, buffer):
            break
        assert buffer._size_lower_bound <= buffer._storage.counters[storage.SIZE]
        contents = copy_contents(buffer)
        outcomes.add(is_applied := not is_identical(contents, before))
        assert not is_applied or is_identical(contents, after), (
            f"partial update after an interrupt at line {line_index}"
        )
    assert outcomes == {False, True}


@pytest.mark.parametrize("errors", [[KeyboardInterrupt] * 3, [SystemExit], [TimeoutError]])
def test_repeated_interrupts_and_errors_from_signal_handlers(monkeypatch, errors):
    monkeypatch.setattr("minigrad.core.router.HAS_TRITON", False)
    buffer, expected = create_buffer("cpu"), create_buffer("cpu")
    expected.add(**create_batch(100, 6))
    remaining, set_priorities = list(errors), reference._set_priorities

    def raise_or_set_priorities(*args):
        if remaining:
            raise remaining.pop()
        set_priorities(*args)

    monkeypatch.setattr(reference, "_set_priorities", raise_or_set_priorities)
    with pytest.raises(errors[0]):
        buffer.add(**create_batch(100, 6))
    assert_identical(copy_contents(buffer), copy_contents(expected))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_a_signal_does_not_leak_the_lock():
    buffer = mg.ReplayBuffer(1, {"x": ()}, "cpu")
    gc.collect()  # a finalizer that ran during the loop would suppress the interrupt
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for microseconds in range(10, 510):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, microseconds * 1e-6)
                for _ in range(10**6):
                    len(buffer)
            assert not buffer._lock._is_owned()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def test_a_permanent_error_is_retried_once():
    calls = []
    with pytest.raises(ZeroDivisionError):
        storage.run_to_completion(lambda: calls.append(None) or 1 / 0)
    assert len(calls) == 2
