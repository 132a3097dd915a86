"""The CUDA side: one graph, its memory, and recovery from a recording that fails."""

import inspect
import warnings
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from minigrad.capturing import private
from minigrad.core.garbage_collector import pause_garbage_collector
from minigrad.kernels.runtime import index_errors
from minigrad.kernels.runtime.locks import create_lock
from minigrad.kernels.runtime.private import current_device, current_stream

RARE_PRIORITY = -2  # programs ask for 0 or -1, and NCCL for the highest
# Newer PyTorch assigns a generator one of a graph's preallocated states on first use, and deprecates registration.
_PREALLOCATED_STATES = inspect.signature(torch.cuda.CUDAGraph.__new__).parameters.get("num_rng_states")


lock = create_lock(blocks_fork=False)  # one recording or replay at a time
_broken: list[Any] = []  # after a failed recording, PyTorch's allocator of pinned memory still points to the graph


def on_device(x: Tensor) -> bool:
    return x.is_cuda


def idle_device() -> int | None:
    """The current device, if CUDA is in use and no graph is being recorded on the current stream."""
    return current_device() if torch.cuda.is_initialized() and not private.capturing() else None


def free_memory() -> None:
    """The pool of a deleted graph serves nobody until this returns it."""
    with lock:
        torch.cuda.empty_cache()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out 32 streams of each priority in turn. Another thread's work on this one would be recorded."""
    return torch.cuda.Stream(device, priority=RARE_PRIORITY)


@cache
def _workspace_pool(device: torch.device) -> torch.cuda.MemPool:
    """Lasts for ever, since PyTorch may drop a cuBLAS workspace that graphs still use."""
    return torch.cuda.MemPool()


@contextmanager
def aside(device: torch.device) -> Iterator[None]:
    """Run the block on the stream that records, in order with the current one."""
    current, side = torch.cuda.current_stream(device), _side_stream(device)
    with lock, torch.cuda.device(device), torch.cuda.stream(side):
        side.wait_stream(current)
        try:
            yield
        finally:
            current.wait_stream(side)


def _create_graph(generators: list[torch.Generator]) -> torch.cuda.CUDAGraph:
    """Return a graph that can record draws from `generators` and from the default generator."""
    if _PREALLOCATED_STATES is not None:
        return torch.cuda.CUDAGraph(num_rng_states=_PREALLOCATED_STATES.default + len(generators))
    return torch.cuda.CUDAGraph()


def _end(graph: torch.cuda.CUDAGraph) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        graph.capture_end()


_last_streams: dict[int, tuple[int, torch.cuda.Stream]] = {}  # of each device's last replay


class Turns:
    """Orders a device's replays across streams: all graphs share a cuBLAS workspace and their generators' seeds."""

    def __init__(self, device: torch.device, tensors: list[Tensor]) -> None:
        """`tensors` were made on the current stream, and replays use them."""
        self._index, self._tensors, self._handle = device.index, tensors, None
        with lock:
            self.take()

    def take(self) -> None:
        """Hold the `lock` from here until the replay's results are copied."""
        handle, last = current_stream(self._index), _last_streams.get(self._index)
        if last is None or last[0] != handle or self._handle != handle:
            stream = torch.cuda.current_stream(self._index)
            if last is not None:
                stream.wait_stream(last[1])
            for x in self._tensors:
                x.record_stream(stream)
            self._handle, _last_streams[self._index] = handle, (handle, stream)


class Graph:
    def __init__(
        self, device: torch.device, generators: Iterable[torch.Generator] = (), rehearsed: bool = True
    ) -> None:
        """Work that is not `rehearsed` may have to make library handles, and cannot let cuDNN time its algorithms."""
        self._device, self._generators, self._rehearsed = device, list(generators), rehearsed
        self.kept: list[Any] = []  # the outside memory that it uses
        self._graph = _create_graph(self._generators)
        self._pool = torch.cuda.graph_pool_handle()
        self._segments: list[tuple[int, int]] = []
        self.faults = index_errors.DeferredIndexErrors(device)
        self.replay: Callable[[], None] = self._graph.replay

    def record[R](self, work: Callable[[], R]) -> R:
        """Nothing runs on the GPU, whether this returns or raises."""
        with aside(self._device), self._other_seeds(), self.faults.collect_records(), ExitStack() as stack:
            with torch.cuda.use_mem_pool(_workspace_pool(self._device), self._device):
                torch.cuda.current_blas_handle()
            stack.enter_context(pause_garbage_collector())  # destroying another graph would invalidate this capture
            if not self._rehearsed:
                stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
                torch.backends.cudnn.benchmark = False
            result = self._record(work)
        segments = torch.cuda.memory_snapshot(self._pool, include_traces=False)
        self._segments = sorted((s["address"], s["address"] + s["total_size"]) for s in segments)
        return result

    def owns(self, address: int) -> bool:
        """Whether this memory was allocated during the recording."""
        after = bisect(self._segments, address, key=lambda segment: segment[0])
        return after > 0 and address < self._segments[after - 1][1]

    def _record[R](self, work: Callable[[], R]) -> R:
        self._begin(self._graph, self._pool)
        try:
            try:
                result = work()
            except BaseException:
                with suppress(RuntimeError):
                    self._end()
                raise
            self._end()
            return result
        finally:
            # Ending a graph takes the generators out of their recording state, which a failure leaves them in.
            self._begin(last := torch.cuda.CUDAGraph(), None)
            _end(last)

    def _begin(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        with torch.inference_mode(False):  # a generator's tensors are made here, and shared by all graphs
            if _PREALLOCATED_STATES is None:
                with warnings.catch_warnings():  # a release may deprecate it before it has `num_rng_states`
                    warnings.filterwarnings("ignore", ".*register_generator_state")
                    for generator in self._generators:
                        graph.register_generator_state(generator)
            graph.capture_begin(pool, capture_error_mode="thread_local" if self._rehearsed else "relaxed")

    def _end(self) -> None:
        try:
            _end(self._graph)
        except RuntimeError:
            _broken.append(self._graph)
            with suppress(RuntimeError):  # unless PyTorch got as far as this itself
                private.stop_allocating_to_pool(self._device.index, self._pool)
                private.release_pool(self._device.index, self._pool)
            raise

    @contextmanager
    def _other_seeds(self) -> Iterator[None]:
        """While recording, PyTorch refuses a new seed but ignores the present one, which a replay would not set."""
        generators = [torch.cuda.default_generators[self._device.index], *self._generators]
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(generator.initial_seed() ^ 0x5DEECE66D)
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
