"""Checks and times one case: minigrad and its baselines, in the same process."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import astuple, dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from minigrad.bench import private

MINIGRAD, COMPILED = "minigrad", "torch.compile"
FLUSH_BYTES = 2**28  # several times any GPU's L2 cache
FLUSH_SECONDS = 60e-6  # a lower bound on the duration of one flush
BUDGET_SECONDS = 0.015  # for each implementation and metric
ROUND_COUNT = 3  # odd, so that a median is one of the measurements

Run = Callable[[], Any]


@dataclass
class Workload:
    """A case with its tensors allocated."""

    implementations: dict[str, Callable[[], Run]]  # factories, so that only the timed implementations are set up
    compute_expected: Run  # an independent result, which `MINIGRAD` must match before it is timed
    byte_count: int  # each input read once and each output written once
    third_party: tuple[str, ...] = ()  # implementations that are reported separately from the eager baselines
    context: Callable[[], AbstractContextManager[Any]] = nullcontext  # active while `MINIGRAD` runs
    warmup_call_count: int = 0  # the calls before `MINIGRAD` reaches its steady state

    def warm_up_minigrad(self) -> Run:
        run = self.implementations[MINIGRAD]()
        for _ in range(self.warmup_call_count):
            run()
        return run


@dataclass(frozen=True)
class Case:
    """A picklable description of the workload `build(device, *args)`."""

    suite: str
    name: str
    build: Callable[..., Workload]
    args: tuple[Any, ...] = ()


# The field names of `Timing` and `Result` are keys in results.json.
@dataclass
class Timing:
    device_us: float  # on the GPU, from a cold L2 cache, excluding launch overhead
    host_us: float  # until the call returns
    wall_us: float  # per call, back to back, until the device finishes
    peak_bytes: int | None  # allocated during the call, outputs included


@dataclass
class Result:
    suite: str
    name: str
    floor_us: float  # the bandwidth bound: the time to move `Workload.byte_count` at copy bandwidth
    third_party: tuple[str, ...]
    timings: dict[str, Timing] = field(default_factory=dict)

    def get_best_time(self, names: Sequence[str], metric: str) -> float | None:
        return min((getattr(self.timings[name], metric) for name in names if name in self.timings), default=None)

    @property
    def eager_baselines(self) -> list[str]:
        return [name for name in self.timings if name not in (MINIGRAD, COMPILED, *self.third_party)]


def _synchronize_device(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _time_calls(run: Run, call_count: int, device: torch.device) -> tuple[float, float]:
    """Return the host time and the wall time per call, in seconds."""
    _synchronize_device(device)
    start = time.perf_counter()
    for _ in range(call_count):
        run()
    host_end = time.perf_counter()
    _synchronize_device(device)
    return (host_end - start) / call_count, (time.perf_counter() - start) / call_count


@cache
def _get_flush_buffer(device: torch.device) -> Tensor:
    return torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)


def _measure_device_seconds(run: Run, device: torch.device, host_seconds: float, repeat_count: int) -> float:
    """Return the median time between CUDA events around `run`.

    The L2 flushes before each call also keep the GPU busy while the host enqueues the call.
    """
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeat_count)]
    for start, end in events:
        for _ in range(min(2 + int(1.5 * host_seconds / FLUSH_SECONDS), 16)):
            _get_flush_buffer(device).zero_()
        start.record()
        run()
        end.record()
    _synchronize_device(device)
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def measure_run(run: Run, device: torch.device) -> Timing:
    """Return the times and the peak memory of `run`, after one warm-up call."""
    run()
    peak_bytes = None
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
    host, wall = _time_calls(run, 1, device)
    if device.type == "cuda":
        peak_bytes = torch.cuda.max_memory_allocated(device) - initial_bytes
    if wall > BUDGET_SECONDS:  # too slow to repeat, and the launch overhead is negligible
        return Timing(wall * 1e6, host * 1e6, wall * 1e6, peak_bytes)
    call_count = min(math.ceil(BUDGET_SECONDS / wall / 5), 100)
    host, wall = map(statistics.median, zip(*(_time_calls(run, call_count, device) for _ in range(5)), strict=True))
    on_device = _measure_device_seconds(run, device, host, min(5 * call_count, 15)) if device.type == "cuda" else wall
    return Timing(on_device * 1e6, host * 1e6, wall * 1e6, peak_bytes)


def measure_interleaved(runs: Mapping[str, Run], device: torch.device) -> dict[str, Timing]:
    """Return the median of each metric of each run, over interleaved rounds."""
    rounds = [{name: astuple(measure_run(run, device)) for name, run in runs.items()} for _ in range(ROUND_COUNT)]
    timings = {}
    for name in runs:
        *times, peaks = zip(*(measurements[name] for measurements in rounds), strict=True)
        device_us, host_us, wall_us = map(statistics.median, times)
        timings[name] = Timing(device_us, host_us, wall_us, statistics.median(peaks) if device.type == "cuda" else None)
    return timings


@cache
def measure_copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read and written per second by a large copy."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**24, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / (measure_run(lambda: target.copy_(source), device).device_us / 1e6)


def as_sequence(outputs: Any) -> Sequence[Tensor]:
    return outputs if isinstance(outputs, (tuple, list)) else [outputs]


def check_output(label: str, actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise unless the shapes are equal and each error is at most `tolerance` of the largest expected value."""
    error, scale = (actual.detach().to(expected.dtype) - expected).abs().max(), expected.abs().max()
    if actual.shape != expected.shape or not error <= scale * tolerance:
        raise AssertionError(f"{label}: minigrad's maximum error is {error:.3g}, for values of up to {scale:.3g}")


def _check_outputs(case: Case, actual_outputs: Any, expected_outputs: Any) -> None:
    """Raise unless each error is at most `max(eps, 1e-5)` of the largest expected value. Integers must be equal."""
    for actual, expected in zip(as_sequence(actual_outputs), as_sequence(expected_outputs), strict=True):
        tolerance = max(torch.finfo(actual.dtype).eps, 1e-5) if actual.is_floating_point() else 0
        expected = expected.detach() if tolerance else expected.double()
        check_output(f"{case.suite}: {case.name}", actual, expected, tolerance)


def _build_workload(case: Case, device: torch.device, compile: bool) -> Workload:
    torch.manual_seed(0)
    torch.compiler.reset()
    workload = case.build(device, *case.args)
    if not compile:
        workload.implementations.pop(COMPILED, None)
    return workload


def precompile_case(case: Case, device: torch.device, compile: bool) -> None:
    """Fill the compilers' disk caches. Autotuning results are discarded, since other processes share the GPU."""
    workload = _build_workload(case, device, compile)
    with private.configure_inductor_for_precompilation():
        with workload.context():
            workload.warm_up_minigrad()()
        if COMPILED in workload.implementations:
            workload.implementations[COMPILED]()()
    del workload
    torch.cuda.empty_cache()


def run_case(case: Case, device: torch.device, compile: bool) -> Result:
    """Check minigrad's outputs, then time each implementation. `compile` includes the `torch.compile` baseline."""
    workload = _build_workload(case, device, compile)
    bound_us = workload.byte_count / measure_copy_bandwidth(device) * 1e6
    result = Result(case.suite, case.name, bound_us, workload.third_party)
    expected = workload.compute_expected()
    with workload.context():
        run = workload.warm_up_minigrad()
        _check_outputs(case, run(), expected)
        del expected
        result.timings[MINIGRAD] = measure_run(run, device)
    for name, create_run in workload.implementations.items():
        if name != MINIGRAD:
            result.timings[name] = measure_run(create_run(), device)
    return result
