"""What a function reads from outside is followed, or the function is refused."""

import gc
import random
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook as register_hook
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.testing import assert_close

import minigrad as mg
from minigrad.capturing.api import CaptureError
from minigrad.kernels.runtime import index_errors

SCALE = 1.0


def follows(fn, x, change):
    """Replay, change something, and compare with plain calls until replays have resumed."""
    captured = mg.capture(fn)
    for i in range(6):
        if i == 3:
            before = fn(x)
            change()
            assert repr(fn(x)) != repr(before)
        assert_close(captured(x), fn(x))
    assert captured.capture_info().replays == 4


def scaled(x):
    return x * SCALE


def test_a_global_that_a_helper_reads(dev, monkeypatch):
    follows(lambda x: scaled(x), torch.ones(2, device=dev), lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


@pytest.mark.parametrize("tensor", [False, True])
def test_a_closure_variable(dev, tensor):
    k = torch.ones(2, device=dev) if tensor else 1.0

    def change():
        nonlocal k
        k = k + 1

    follows(lambda x: x * k, torch.ones(2, device=dev), change)


def test_an_equal_number_needs_no_new_recording(dev):
    settings, x = types.SimpleNamespace(k=1.5, unread=0), torch.ones(1, device=dev)
    f = mg.capture(lambda x: x * settings.k)
    for i in range(5):
        settings.k, settings.unread = float("1.5"), i
        assert f(x).item() == 1.5
    assert f.capture_info() == (5, 4, 1)


def test_counters_that_nothing_reads_leave_the_other_keys_guarded(dev):
    table, cell, x = {"calls": 0, "k": 1.0}, [0], torch.ones(2, device=dev)

    @mg.capture
    def f(x):
        table["calls"] += 1
        cell[0] += 1
        return x[0] * table["k"]

    for table["k"] in (1.0, 1.0, 1.0, 2.0, 2.0, 2.0):
        assert f(x).item() == table["k"]
    assert f.capture_info().replays == 4


class Slotted:
    __slots__ = ("k",)


class Shared:
    k = 1.0

    @property
    def twice(self):
        return 2 * self.k


@pytest.mark.parametrize("case", ["dict", "list", "slots", "class", "shadow", "array", "host"])
def test_values_in_containers_and_objects(dev, case, monkeypatch):
    table, items, slotted, shared, array = {"a": {"k": 1.0}}, [1.0], Slotted(), Shared(), np.ones(1)
    slotted.k, on_host = 1.0, torch.tensor(1, dtype=torch.int16)
    fn, change = {
        "dict": (lambda x: x * table["a"]["k"], lambda: table["a"].update(k=2.0)),
        "list": (lambda x: x * items[-1], lambda: items.append(2.0)),
        "slots": (lambda x: x * slotted.k, lambda: setattr(slotted, "k", 2.0)),
        "class": (lambda x: x * shared.twice, lambda: monkeypatch.setattr(Shared, "k", 2.0)),
        "shadow": (lambda x: x * shared.twice, lambda: setattr(shared, "k", 2.0)),
        "array": (lambda x: x * float(array[0]), lambda: array.fill(2)),
        "host": (lambda x: x * int(on_host), lambda: on_host.add_(1)),
    }[case]
    captured, x = mg.capture(fn), torch.ones(2, device=dev)
    for i in range(7):
        if i == 3:
            change()
        assert_close(captured(x), fn(x))
    assert captured.capture_info().replays >= 4


CHANGES = {
    "parameter": lambda net: setattr(net[0], "weight", nn.Parameter(net[0].weight + 1)),
    "data": lambda net: setattr(net[0].weight, "data", net[0].weight.data + 1),
    "strides": lambda net: setattr(net[0].weight, "data", net[0].weight.data.T),
    "buffer": lambda net: setattr(net[1], "running_mean", net[1].running_mean + 1),
    "assign": lambda net: net.load_state_dict({k: v + 1 for k, v in net.state_dict().items()}, assign=True),
    "layer": lambda net: net.__setitem__(2, nn.Tanh()),
    "appended": lambda net: net.append(nn.Tanh()),
    "attribute": lambda net: setattr(net[2], "negative_slope", 0.5),
    "hook": lambda net: net[0].register_forward_hook(lambda module, x, y: y + 1),
    "train": lambda net: net[1].train(),
    "dtype": lambda net: net.double(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_changes_to_a_module(dev, change):
    net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.LeakyReLU()).to(dev).eval()
    with torch.no_grad():
        follows(lambda x: net(x.to(net[0].bias.dtype)), torch.randn(4, 3, device=dev), lambda: change(net))


def test_train_and_eval_each_keep_a_recording(dev):
    net, x = mg.capture(nn.Dropout(0.5)), torch.ones(256, device=dev)
    for training in (True, False) * 4:
        assert set(net.train(training)(x).tolist()) == ({0, 2} if training else {1})
    assert net.capture_info() == (8, 6, 2)


def test_grad_mode_and_autocast(dev):
    net, x = nn.Linear(8, 8).to(dev), torch.randn(2, 8, device=dev)
    fast = mg.capture(net)
    for grad, cast in [(False, False), (True, False), (False, True), (True, True)] * 3:
        net.weight.data.mul_(1.5)
        with torch.set_grad_enabled(grad), torch.autocast(dev.type, torch.bfloat16, enabled=cast):
            assert_close(fast(x), net(x))
            assert fast(x).requires_grad == grad
    assert fast.capture_info().graphs == 4


def test_backend_switches_are_part_of_the_signature(dev):
    f, x = mg.capture(lambda x: x @ x), torch.randn(64, 64, device=dev)
    for precision in ("high", "highest") * 2:
        torch.set_float32_matmul_precision(precision)
        assert_close(f(x), x @ x, rtol=1e-6, atol=1e-5)
    with mg.accelerate():
        f(x), f(x)
    assert f.capture_info().graphs == 3


def test_a_graph_keeps_alive_what_it_reads(dev):
    tables = [None] * 5000 + [torch.arange(1024.0, device=dev)]  # too long a list to be looked into
    f, x = mg.capture(lambda x: x + tables[-1]), torch.ones(1024, device=dev)
    expected = [f(x), f(x)][0]
    tables.clear()
    gc.collect()
    junk = [torch.full((1024,), -1.0, device=dev) for _ in range(64)]
    assert_close(f(x), expected)
    assert all(x.eq(-1).all() for x in junk)


def test_a_graph_outlives_a_deleted_variable(dev):
    def make():
        w = torch.arange(1024.0, device=dev)
        f = mg.capture(lambda x: x + w)  # noqa: F821
        expected = [f(x), f(x)][0]
        del w
        return f, expected

    x = torch.ones(1024, device=dev)
    f, expected = make()
    junk = [torch.full((1024,), -1.0, device=dev) for _ in range(64)]
    assert_close(f(x), expected)
    assert all(x.eq(-1).all() for x in junk)


def test_random_numbers_are_fresh_and_follow_the_seed(dev):
    def draws(f):
        torch.manual_seed(3)
        return torch.stack([f() for _ in range(4)])

    def f():
        return torch.rand(5, device=dev)

    captured = mg.capture(f)
    assert len(draws(f).unique()) == 20
    for _ in range(2):
        assert_close(draws(captured), draws(f), rtol=0, atol=0)
    assert captured.capture_info().replays == 7


def test_a_result_stored_on_an_object_is_a_side_effect(dev):
    log = types.SimpleNamespace(last=None)

    @mg.capture
    def f(x):
        log.last = x + 1
        return log.last * 2

    assert [f(torch.tensor(float(i), device=dev)).item() for i in range(4)] == [2, 4, 6, 8]
    assert f.capture_info().replays == 3


def _refused(dev):
    state = types.SimpleNamespace(step=0, hidden=torch.zeros(4, device=dev))
    counter, batches, rng = torch.zeros(1, dtype=torch.int16), iter(range(9)), np.random.default_rng(0)

    def counts(x):
        state.step += 1
        return x * (state.step % 2)

    table, cell = {"step": 0}, [0]

    def counts_in_a_dict(x):
        table["step"] += 1
        return x * table["step"]

    def counts_in_a_list(x):
        cell[0] += 1
        return x * cell[0]

    def catches(x):
        try:
            return x * float(x[0])
        except RuntimeError:
            return x

    def recurs(x):
        state.hidden = state.hidden + x

    return {
        "item": (lambda x: x * x.sum().item(), "waits for the GPU.*item"),
        "branch": (lambda x: x if x.sum() > 0 else -x, "waits for the GPU.*__bool__"),
        "nonzero": (lambda x: x.nonzero(), "shape depends on data"),
        "hidden wait": (lambda x: torch.arange(x.sum().long()), "waits for the GPU"),
        "counter": (counts, "Python value that it reads.*step"),
        "dict": (counts_in_a_dict, "Python value that it reads.*table"),
        "list": (counts_in_a_list, "Python value that it reads.*cell"),
        "caught": (catches, "waits for the GPU"),
        "rebinding": (recurs, "replaces a tensor that it reads.*hidden"),
        "cpu tensor": (lambda x: counter.add_(1), "changes a CPU tensor"),
        "random": (lambda x: x * random.random(), "CPU's random numbers.*random"),
        "numpy": (lambda x: x * rng.random(), "CPU's random numbers.*rng"),
        "iterator": (lambda x: x * next(batches), "iterator.*batches"),
        "object": (lambda x: types.SimpleNamespace(x=x), "returns a SimpleNamespace"),
        "reshaped": (lambda x: x.unsqueeze_(0), "changes the shape"),
    }


@pytest.mark.parametrize("case", _refused("cpu"))
def test_what_cannot_be_replayed_is_refused_and_changes_nothing(dev, case):
    fn, reason = _refused(dev)[case]
    total = torch.zeros((), device=dev)
    f = mg.capture(lambda x: (total.add_(1), fn(x)))
    f(torch.ones(4, device=dev))
    for _ in range(2):
        with pytest.raises(CaptureError, match=reason):
            f(torch.ones(4, device=dev))
    assert total.item() == 1
    good = mg.capture(lambda: torch.rand(2, device=dev) + total)
    assert all(good().ge(1).all() for _ in range(3))


def test_the_functions_own_error_is_its_own(dev):
    f = mg.capture(lambda x: x @ x)
    for _ in range(3):
        with pytest.raises(RuntimeError, match="cannot be multiplied") as caught:
            f(torch.ones(2, 3, device=dev))
        assert not isinstance(caught.value, CaptureError)


def test_a_recording_that_runs_out_of_memory_gives_way_to_a_plain_call(dev):
    total = torch.zeros((), device=dev)

    @mg.capture
    def f():
        total.add_(1)
        if short and index_errors._deferred_errors.get():  # only while it is recorded
            raise torch.OutOfMemoryError

    for i in range(1, 9):
        short = i < 4
        f()
        assert total.item() == i
        assert not (short and f.capture_info().graphs)
    assert f.capture_info().graphs == 1


def test_a_global_that_keeps_changing_is_named(dev, monkeypatch):
    f, x = mg.capture(scaled, max_graphs=2), torch.ones(1, device=dev)
    with pytest.warns(RuntimeWarning, match="`SCALE` keeps changing"):
        for k in range(300):
            monkeypatch.setitem(globals(), "SCALE", float(k))
            assert f(x).item() == k


def test_pytorch_is_left_as_it_was(dev):
    def state():
        hooks = nn.modules.module._global_forward_pre_hooks, _global_optimizer_pre_hooks
        return torch.autograd._engine_run_backward, torch.autograd.is_multithreading_enabled(), *map(len, hooks)

    before, w = state(), torch.ones(1, device=dev, requires_grad=True)
    f = mg.capture(lambda: (w.sum().backward(), w.item()))
    f()
    with pytest.raises(CaptureError):
        f()
    assert (state(), gc.isenabled(), w.grad.item()) == (before, True, 1)


def test_a_hook_for_all_modules(dev):
    def twice(module, args, y):
        return y * 2

    net, handles = nn.Identity(), []
    try:
        follows(lambda x: net(x + 1), torch.ones(2, device=dev), lambda: handles.append(register_hook(twice)))
    finally:
        handles[0].remove()


def test_another_threads_first_call_disturbs_nothing(dev):
    x, inside, leave = torch.ones(2, device=dev), threading.Event(), threading.Event()
    other = threading.Thread(target=mg.capture(lambda: (inside.set(), leave.wait(), None)[2]))
    f = mg.capture(lambda x: x + 1)
    f(x), f(x)
    other.start()
    try:
        inside.wait()
        assert f(x).tolist() == [2, 2]
        assert f.capture_info() == (3, 2, 1)
    finally:
        leave.set()
        other.join()
