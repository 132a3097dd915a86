"""A forked child inherits free locks and no partial update."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import torch
from torch.utils.data import DataLoader

import minigrad as mg
from minigrad.capturing import graphs, private
from minigrad.kernels.runtime import locks

TIMEOUT = 60

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning"),
]


@contextmanager
def repeat_in_threads(*functions):
    stop = threading.Event()

    def call_until_stopped(function):
        while not stop.is_set():
            function()

    threads = [threading.Thread(target=call_until_stopped, args=(function,), daemon=True) for function in functions]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join(TIMEOUT)
    assert not any(thread.is_alive() for thread in threads)


def is_true_in_child(predicate):
    process = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not predicate()), daemon=True)
    process.start()
    process.join(TIMEOUT)
    process.kill()
    return process.exitcode == 0


def is_free(lock):
    """Uses a new thread, since the owner can always acquire a reentrant lock."""
    results = []
    thread = threading.Thread(target=lambda: results.append(lock.acquire(blocking=False)))
    thread.start()
    thread.join()
    return results == [True]


def test_a_forked_worker_samples_while_a_thread_adds():
    buffer = mg.ReplayBuffer(4, {"x": (), "y": ()}, "cpu", prioritized=True)

    def add_batch():
        values = torch.rand(4)
        buffer.add(x=values, y=values)

    add_batch()
    options = {"num_workers": 1, "timeout": TIMEOUT, "multiprocessing_context": "fork"}
    loader = DataLoader([16], batch_size=None, collate_fn=buffer.sample, **options)
    with repeat_in_threads(add_batch):
        for _ in range(5):
            (batch,) = loader
            assert batch["x"].shape == (16,) and torch.equal(batch["x"], batch["y"])


def test_a_forked_child_accelerates_while_a_thread_toggles_acceleration():
    run = mg.accelerate()
    run.close()

    def enable_and_disable():
        with run:
            return bool(run.report())

    with repeat_in_threads(enable_and_disable):
        assert all(is_true_in_child(enable_and_disable) for _ in range(3))


def test_a_forked_child_inherits_no_lock_of_a_recording_thread():
    captured = mg.capture(abs)

    def hold_capture_locks():
        with captured._graph_cache._lock, graphs.lock, private._lock:
            time.sleep(0.01)
        time.sleep(0.001)

    with repeat_in_threads(hold_capture_locks):
        assert is_true_in_child(
            lambda: captured.capture_clear() is None and is_free(graphs.lock) and is_free(private._lock)
        )


@pytest.mark.parametrize("order", [1, -1])
def test_fork_waits_for_nested_locks_in_either_order(order):
    outer, inner = [locks.create_lock(), locks.create_lock()][::order]
    counts = [0, 0]

    def increment_both():
        with outer:
            counts[0] += 1
            time.sleep(0.01)
            with inner, locks.create_lock():
                counts[1] += 1
        time.sleep(0.001)

    with repeat_in_threads(increment_both):
        for _ in range(3):
            assert is_true_in_child(lambda: counts[0] == counts[1] and is_free(outer) and is_free(inner))


def test_fork_does_not_wait_for_a_lock_that_user_code_holds():
    lock, acquired, forked = locks.create_lock(blocks_fork=False), threading.Event(), threading.Event()

    def hold_until_forked():
        with lock:
            acquired.set()
            forked.wait(TIMEOUT)

    with repeat_in_threads(hold_until_forked):
        acquired.wait()
        assert is_true_in_child(lambda: is_free(lock))
        assert not is_free(lock)
        forked.set()


def test_the_forking_thread_keeps_its_own_lock():
    with (lock := locks.create_lock()):
        assert is_true_in_child(lambda: not is_free(lock) and lock.release() is None and is_free(lock))
    assert is_free(lock)


def test_locks_work_without_fork_and_import_no_library():
    program = f"""
import os, runpy, sys, threading
del os.register_at_fork, os.fork
with runpy.run_path({locks.__file__!r})["create_lock"]():
    print(sorted({{"torch", "triton"}} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
