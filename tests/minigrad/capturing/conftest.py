"""Without a GPU, a stand-in for CUDA graphs lets the same tests run: it replays ATen ops on the recorded memory."""

import contextlib

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from minigrad.capturing import graphs
from minigrad.kernels.runtime import index_errors


def _alias(x):
    return torch.empty(0, dtype=x.dtype).set_(x.untyped_storage(), x.storage_offset(), x.shape, x.stride())


class _Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops, self.made, self.before = [], set(), {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if func is torch.ops.aten._local_scalar_dense.default and graphs.on_device(args[0]):
            raise RuntimeError("operation not permitted when stream is capturing")
        for storage in (x.untyped_storage() for x in operands if graphs.on_device(x)):
            if storage.data_ptr() not in self.made:
                self.before.setdefault(storage.data_ptr(), (storage, storage.clone()))
        result = func(*args, **kwargs)
        given = {x.untyped_storage().data_ptr() for x in operands}
        made = [
            _alias(x) if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() not in given else None
            for x in tree_leaves(result)
        ]
        self.made |= {x.untyped_storage().data_ptr() for x in made if x is not None}
        self.ops.append((func, *tree_map_only(torch.Tensor, _alias, (args, kwargs)), made))
        return result


class TapedGraph:
    def __init__(self, device, generators=(), rehearsed=True):
        self.faults, self._tape = index_errors.DeferredIndexErrors(device), _Tape()

    def record(self, work):
        state = torch.get_rng_state()
        try:
            with self.faults.collect_records(), self._tape:
                return work()
        finally:
            torch.set_rng_state(state)
            for storage, content in self._tape.before.values():
                storage.copy_(content)
            self._tape.before.clear()

    def owns(self, address):
        return address in self._tape.made

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False), torch.inference_mode():
            for func, args, kwargs, made in self._tape.ops:
                for kept, x in zip(made, tree_leaves(func(*args, **kwargs)), strict=True):
                    if kept is not None:
                        kept.copy_(x)


class _Turns:
    def __init__(self, *_):
        pass

    def take(self):
        pass


@pytest.fixture
def dev(device, monkeypatch):
    """A device on which calls are recorded. In the stand-in, int16 tensors play those on the host."""
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "on_device", lambda x: x.dtype != torch.int16)
        monkeypatch.setattr(graphs, "idle_device", lambda: 0)
        monkeypatch.setattr(graphs, "aside", lambda _: contextlib.nullcontext())
        monkeypatch.setattr(graphs, "Turns", _Turns)
        monkeypatch.setattr(graphs, "Graph", TapedGraph)
    else:
        torch.cuda.init()
    return device
