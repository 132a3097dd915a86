"""On the kernels, `sapply` raises for host state that the Python loop would read or change per item."""

import collections
import dataclasses
import datetime
import functools
import itertools
import logging
import math
import os
import queue
import random
import statistics
import time
import uuid
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch

import minigrad as mg
from minigrad.core import router
from minigrad.fusion.host_state import StateLog
from minigrad.kernels.runtime.index_errors import INTERPRETED
from tests.minigrad.fusion.checks import check_sapply, create_normal

pytestmark = pytest.mark.kernels

ITEM_COUNT = 40
global_count = 0


@dataclasses.dataclass(slots=True)
class SlotCounter:
    count: int = 0

    def read(self, x):
        return x * 2

    def reverse(self, x):
        return -x


def make_stateful_functions():
    """Functions whose first two results may be equal, so that comparing two runs cannot detect them."""
    python_generator, numpy_generator, legacy_generator = (
        random.Random(0),
        np.random.default_rng(0),
        np.random.RandomState(0),
    )
    counter, stack, deque, fifo = itertools.count(), [2] * 50 + [1] * 9, collections.deque(range(50)), queue.Queue()
    generator, history, count = (k // 9 for k in range(50)), [], 0
    state, table = SimpleNamespace(inner=SimpleNamespace(count=0)), {"count": 0}
    draw = functools.partial(numpy_generator.integers, 0, 2)
    seen, histogram, array = set(), collections.Counter(), np.zeros(1000)
    slots, module, counter_class = SlotCounter(), ModuleType("settings"), type("Counter", (), {"count": 0})
    module.count, tensors = 0, collections.deque(torch.arange(3.0))
    for k in range(50):
        fifo.put(k // 9)

    def increment_nonlocal():
        nonlocal count
        count += 1
        return count // 9

    def increment_attribute():
        state.inner.count += 1
        return state.inner.count // 9

    def increment_count(owner):
        owner.count += 1
        return owner.count // 9

    def increment_array():
        array[0] += 1
        return int(array[0]) // 9

    def increment_element():
        table["count"] += 1
        return table["count"] // 9

    def extend_alias():
        alias = history
        alias += [0]
        return len(alias) // 9

    def increment_array_alias():
        alias = array
        alias += 1
        return int(alias[0]) // 9

    class Sequence:
        @property
        def next_value(self):
            return next(counter)

    sequence, weight = Sequence(), torch.ones(())

    return {
        "list alias": extend_alias,
        "array alias": increment_array_alias,
        "property": lambda: sequence.next_value,
        "property in an eager op": lambda: weight * sequence.next_value,
        "zip": lambda: sum(value for _, value in zip([0], counter, strict=False)),
        "map": lambda: sum(map(lambda _: next(counter), [0])),
        "random.Random": lambda: python_generator.random() < 0.9,
        "random.choice": lambda: python_generator.choice([1, 2]),
        "numpy.Generator": lambda: numpy_generator.normal(),
        "numpy.RandomState": lambda: legacy_generator.rand(),
        "partial": lambda: draw(),
        "next": lambda: next(counter) // 9,
        "generator": lambda: next(generator),
        "pop": lambda: stack.pop(),
        "popleft": lambda: deque.popleft() // 9,
        "queue": lambda: fifo.get(),
        "append": lambda: history.append(0) or len(history) // 9,
        "nonlocal": increment_nonlocal,
        "attribute": increment_attribute,
        "element": increment_element,
        "set.add": lambda: seen.add(len(seen)) or len(seen) // 9,
        "Counter.update": lambda: histogram.update("a") or histogram["a"] // 9,
        "dict.update": lambda: table.update(count=table["count"] + 1) or table["count"] // 9,
        "setattr": lambda: setattr(slots, "count", slots.count + 1) or slots.count // 9,
        "slot": lambda: increment_count(slots),
        "module attribute": lambda: increment_count(module),
        "class attribute": lambda: increment_count(counter_class),
        "array element": increment_array,
        "rotated tensors": lambda: tensors.rotate() or tensors[0],
        "shared generator after a local one": lambda: random.Random(0) and python_generator.random() < 0.9,
    }


@pytest.mark.parametrize("name", make_stateful_functions())
def test_host_state_raises_on_kernels_and_is_per_item_on_the_cpu(name, device):
    get_number, get_expected = make_stateful_functions()[name], make_stateful_functions()[name]
    ones = torch.ones(ITEM_COUNT, dtype=torch.float64, device=device)
    run = functools.partial(mg.sapply, lambda i, x: x[i] * get_number(), range(ITEM_COUNT), ones)
    if INTERPRETED or device.type == "cuda":
        for _ in range(2):
            with pytest.raises(mg.FusionError, match="all items"):
                run()
    else:
        assert run().tolist() == [get_expected() for _ in range(ITEM_COUNT)]


def increment_global(i, x):
    global global_count
    global_count += 1
    return x[i] * (global_count // 9)


class RandomScale:
    def __init__(self):
        self.is_positive = random.random() < 0.99


class Noise(torch.nn.Module):
    def forward(self, x):
        return x * random.gauss(0, 1)


HOOKED_LAYER, BUFFER = torch.nn.Identity(), mg.ReplayBuffer(2, {"x": ()}, "cpu")
HOOKED_LAYER.register_forward_hook(lambda module, args, output: output * (random.random() < 0.99))
BUFFER.add(x=[1.0, 2.0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda i, x: x[i] * random.random(),
        lambda i, x: x[i] * np.random.rand(),
        lambda i, x: x[i] * np.random.default_rng().beta(2, 2),
        lambda i, x: x[i] * sum(random.random() for _ in range(2)),
        lambda i, x: x[i] * os.urandom(1)[0],
        lambda i, x: x[i] * (uuid.uuid4().int % 2),
        lambda i, x: x[i] * time.time(),
        lambda i, x: x[i] * time.perf_counter_ns(),
        lambda i, x: x[i] * datetime.datetime.now().second,
        lambda i, x: torch.nn.Sequential(Noise())(x[i]),
        lambda i, x: mg.fuse(lambda y: y * random.random())(x[i]),
        lambda i, x: x[i] * RandomScale().is_positive,
        lambda i, x: x[i] * statistics.NormalDist().samples(1)[0],
        lambda i, x: x[i] * (random.Random().random() < 0.99),
        lambda i, x: x[i] * (random.SystemRandom().random() < 0.99),
        lambda i, x: x[i] * (np.random.default_rng().random() < 0.99),
        increment_global,
        lambda i, x: HOOKED_LAYER(x[i]),
        lambda i, x: x[i] * BUFFER.sample(1)["x"][0],
    ],
)
def test_random_sources_clocks_and_global_stores_raise(fn, device):
    with pytest.raises(mg.FusionError, match="all items"):
        mg.sapply.source(fn, range(3), torch.ones(3, device=device))


def test_local_state_and_unexecuted_draws_are_accepted(device):
    layer, options = torch.nn.Linear(2, 3), SimpleNamespace(noisy=False, scale=None)

    def fn(i, x):
        terms, table = [], {}
        for k in range(3):
            terms.append(x[i] * k)
            table[k] = k + 0.5
        if options.scale is None:
            options.scale = 2.0
        noise = random.random() if options.noisy else 0
        return terms.pop() * table[1] * options.scale * next(layer.parameters()).shape[0] + noise

    check_sapply(fn, range(4), create_normal(4), device=device)
    assert "def sapply" in mg.sapply.source(fn, range(4), create_normal(4))


SHARED_ARRAY, SHARED_LIST, SHARED_OBJECT = np.array([1.0, 2.0]), [1.0, 2.0, 3.0], SlotCounter()


def extend(factor, x):
    return factor * x


def fill_local_array(i, x):
    array = np.empty(8)
    array[0] = 2
    return x[i] * float(array[0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda i, x: x[i] * float(np.append(SHARED_ARRAY, 1).sum()),
        lambda i, x: x[i] * float(np.insert(SHARED_ARRAY, 0, 1).sum()),
        lambda i, x: x[i] * sum(itertools.islice(SHARED_LIST, 2)),
        lambda i, x: x[i] * next(iter(SHARED_LIST)),
        lambda i, x: SHARED_OBJECT.reverse(SHARED_OBJECT.read(x[i])),
        lambda i, x: extend(2, x[i]),
        lambda i, x: x[i] * random.Random(0).random(),
        lambda i, x: x[i] * np.random.default_rng(0).normal(),
        lambda i, x: logging.getLogger(__name__).debug("tracing") or x[i],
        fill_local_array,
    ],
)
def test_deterministic_functions_are_accepted(fn, device):
    check_sapply(fn, range(4), create_normal(4), device=device)
    assert "def sapply" in mg.sapply.source(fn, range(4), create_normal(4))


def test_a_function_of_tensor_ops_is_traced_once(monkeypatch):
    logs, weight = [], torch.ones(3)
    monkeypatch.setattr(StateLog, "take_snapshots", lambda log: logs.append(log))

    def fn(i, x):
        return sum(torch.relu(mg.abs(x[i]).float()) * weight.exp().sum() * math.sqrt(k) for k in range(len(x)))

    mg.sapply.source(fn, range(3), torch.ones(3))
    assert not logs


def test_without_triton_the_loop_runs_once_per_item(device, monkeypatch):
    monkeypatch.setattr(router, "HAS_TRITON", False)
    ones, counter = torch.ones(ITEM_COUNT, device=device), itertools.count()
    assert mg.sapply(lambda i: ones[i] * next(counter), range(3)).tolist() == [0, 1, 2]
    assert mg.sapply(lambda i, x: x[i] * next(counter), range(3), ones).tolist() == [3, 4, 5]
    assert mg.fuse(lambda x: x.cumsum(0))(ones[:3]).tolist() == [1, 2, 3]
