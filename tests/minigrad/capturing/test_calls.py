"""Arguments, results, signatures and the ways to wrap."""

import copy
import dataclasses
import pickle
from collections import OrderedDict, UserDict, namedtuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import minigrad as mg
from minigrad.capturing import pytree

Pair = namedtuple("Pair", "a b")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    scale: float


def double(x):
    return 2 * x


def test_on_the_cpu_every_call_is_plain():
    calls = []
    f = mg.capture(lambda x: calls.append(x.item()))
    for i in range(4):
        f(torch.tensor(i))
    assert calls == [0, 1, 2, 3]
    assert f.capture_info() == (4, 0, 0)


def test_a_replay_does_not_overwrite_a_result(dev):
    f = mg.capture(double)
    results = [f(torch.tensor([float(i)], device=dev)) for i in range(1, 6)]
    assert [x.tolist() for x in results] == [[2], [4], [6], [8], [10]]
    assert f.capture_info() == (5, 4, 1)


def test_python_runs_twice_for_each_signature(dev):
    shapes, count = [], 0

    @mg.capture
    def f(x):
        nonlocal count
        count += 1
        shapes.append(len(x))
        return x + 1

    for n in (1, 2) * 4:
        assert f(torch.zeros(n, device=dev)).tolist() == [1] * n
    assert (shapes, count) == ([1, 2, 1, 2], 4)


def test_nested_arguments_and_results(dev):
    def f(batch, pair, *, extra):
        total = batch.x * batch.scale + pair.a - pair.b[0] + extra["y"]
        return {"sum": total, "more": OrderedDict(again=total, parts=[Pair(total.long(), None), Batch(-total, 3.0)])}

    captured = mg.capture(f)
    for _ in range(4):
        x, a, b, y = torch.randn(4, 3, device=dev)
        args, extra = (Batch(x, 0.5), Pair(a, [b, "text"])), UserDict(y=y)
        ours, plain = captured(*args, extra=extra), f(*args, extra=extra)
        assert ours["sum"] is ours["more"]["again"]
        assert repr(ours) == repr(plain)
    assert captured.capture_info().replays == 3


@given(
    st.recursive(
        st.none() | st.integers() | st.floats() | st.text(max_size=2) | st.builds(torch.ones, st.just(1)),
        lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.text("ab"), inner),
        max_leaves=8,
    )
)
def test_a_tree_is_rebuilt_from_its_outline(tree):
    tensors = []
    outline = pytree.flatten(tree, tensors)
    assert repr(pytree.rebuild(outline, iter(tensors))) == repr(tree)
    assert {outline} == {pytree.flatten(copy.deepcopy(tree), [])}


def test_numbers_dtypes_and_strides_are_part_of_the_signature(dev):
    def f(x, k):
        return 1 / (x * k), x.is_contiguous(), x * k

    captured, x = mg.capture(f), torch.arange(1, 5, device=dev).view(2, 2)
    cases = [(x, 1), (x, 1.0), (x, True), (x, 0.0), (x, -0.0), (x, np.float32(2)), (x.T, 1), (x.double(), 1)]
    for args in cases * 3:
        assert_close(captured(*args), f(*args), rtol=0, atol=0)
    assert captured.capture_info().graphs == len(cases)


def test_the_same_tensor_twice_is_another_signature(dev):
    f, (x, y) = mg.capture(lambda a, b: a + 1 if a is b else a - b), torch.randn(2, 3, device=dev)
    for _ in range(3):
        assert_close((f(x, x), f(x, y)), (x + 1, x - y))


def test_an_argument_is_changed_in_place(dev):
    f = mg.capture(lambda x, y, z: (x.add_(y), z.data.mul_(2), y[1:]))
    for i in range(4):
        x, y, z = (torch.full((3,), float(k), device=dev) for k in (i, 1, i))
        same, _, view = f(x, y, z)
        assert same is x
        assert view.data_ptr() == y[1:].data_ptr()
        assert (x.tolist(), y.tolist(), z.tolist()) == ([i + 1] * 3, [1] * 3, [2 * i] * 3)
    assert f.capture_info().replays == 3


def test_arguments_that_share_memory_with_what_is_written_run_plainly(dev):
    total = torch.zeros(2, device=dev)
    f = mg.capture(lambda x, y: (total.add_(1), x.add_(1), y.clone())[2])
    for _ in range(3):
        f(torch.zeros(2, device=dev), torch.zeros(2, device=dev))
    x = torch.zeros(2, device=dev)
    assert f(x, x[:]).tolist() == [1, 1]
    assert f(x, total).tolist() == [5, 5]


def test_an_outside_tensor_is_returned_as_itself(dev):
    total = torch.zeros(2, device=dev)
    f = mg.capture(lambda x: total.add_(x))
    for i in range(1, 5):
        assert f(torch.ones(2, device=dev)) is total
        assert total.tolist() == [i, i]


def test_the_cache_is_bounded_and_keeps_what_was_used_last(dev):
    f = mg.capture(double, max_graphs=2)
    for n in (1, 1, 2, 2, 1, 3, 3, 1):
        assert f(torch.ones(n, device=dev)).tolist() == [2] * n
    assert f.capture_info() == (8, 5, 2)
    f.capture_clear()
    assert f.capture_info().graphs == 0


def test_a_number_that_keeps_changing_is_not_recorded_again_and_again(dev):
    runs, x = [], torch.ones(1, device=dev)
    f = mg.capture(lambda x, k: (runs.append(k), x * k)[1], max_graphs=2)
    with pytest.warns(RuntimeWarning, match="run plainly, because its arguments"):
        for k in range(600):
            assert f(x, k // 3).item() == k // 3
    assert len(runs) > 590
    for _ in range(50):
        f(x, -1)
    assert runs.count(-1) < 10


def test_methods_and_nesting(dev):
    inner = mg.capture(double)

    @dataclasses.dataclass
    class Scaler:
        k: float

        @mg.capture(max_graphs=4)
        def apply(self, x):
            """Scale it."""
            return inner(x) * self.k

    one, two, x = Scaler(1.0), Scaler(2.0), torch.ones(1, device=dev)
    for _ in range(3):
        assert (one.apply(x).item(), two.apply(x).item()) == (2, 4)
    one.k = 5.0
    assert one.apply(x).item() == 10
    assert (Scaler.apply.__doc__, Scaler.apply.capture_info().replays, inner.capture_info().graphs) == (
        "Scale it.",
        4,
        0,
    )


def test_a_captured_module_is_the_module(dev):
    net = nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5))
    fast = mg.capture(net).to(dev).eval().requires_grad_(False)
    assert isinstance(fast, nn.Sequential)
    assert (fast[0], net.training, repr(fast), len(fast[:1])) == (net[0], False, repr(net), 1)
    assert list(fast.state_dict()) == ["0.weight", "0.bias"]
    x = torch.randn(2, 3, device=dev)
    for other in (fast, copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), mg.capture(fast)):
        for _ in range(3):
            assert_close(other(x), net(x))
        assert other.capture_info() == (3, 2, 1)
    assert copy.deepcopy(fast)[0].weight is not net[0].weight


def test_transforms_and_compile_see_the_function(dev):
    f, x = mg.capture(lambda x: x.square().sum()), torch.randn(3, device=dev)
    for _ in range(3):
        assert_close(torch.func.grad(f)(x), 2 * x)
    assert_close(torch.compile(lambda x: f(x), backend="eager", fullgraph=True)(x), x @ x)
    assert f.capture_info().graphs == 0


@pytest.mark.parametrize("modes", [(torch.inference_mode, torch.no_grad), (torch.no_grad, torch.inference_mode)])
def test_inference_mode(dev, modes):
    net = nn.Linear(2, 2).to(dev)
    fast = mg.capture(net)
    for mode in modes * 3:
        with mode():
            x = torch.randn(2, device=dev)
            assert_close(y := fast(x), net(x))
            assert y.is_inference() == (mode is torch.inference_mode)
    assert fast.capture_info().replays == 4


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="a function or a module, got int"):
        mg.capture(3)
    with pytest.raises(ValueError, match="max_graphs"):
        mg.capture(double, max_graphs=0)
