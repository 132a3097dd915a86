"""Profiles the steady-state call of an imported model, by step."""

import itertools
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch

from minigrad.bench.harness import FLUSH_BYTES, FLUSH_SECONDS, measure_run
from minigrad.capturing.api import capture
from minigrad.onnx_frontend.errors import escape_unprintable
from minigrad.onnx_frontend.lowering.codegen import GeneratedCode
from minigrad.onnx_frontend.module import OnnxModule
from minigrad.onnx_frontend.rewrites.mutable_graph import get_node_label

CALL_COUNT = 3
MAX_PADDING_SECONDS = 0.05  # of GPU work that is enqueued before a profiled call


def _record_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def _trace_timestamps(
    run: Callable[[], Any], code: GeneratedCode, get_timestamp: Callable[[], Any]
) -> list[tuple[str | None, Any]]:
    """Return the step name and `get_timestamp()` at the start of each line of `code`. A None name ends a step."""
    timestamps: list[tuple[str | None, Any]] = []

    def trace_line(frame: FrameType, event: str, _: Any) -> Any:
        node = code.nodes_by_line.get(frame.f_lineno) if event == "line" else None
        if node is not None or (timestamps and timestamps[-1][0]):
            timestamps.append((None if node is None else escape_unprintable(get_node_label(node)), get_timestamp()))
        return trace_line

    previous_tracer = sys.gettrace()
    sys.settrace(lambda frame, *_: trace_line if frame.f_globals is code.namespace else None)
    try:
        run()
    finally:
        sys.settrace(previous_tracer)
    return timestamps


def _time_steps(
    run: Callable[[], Any], code: GeneratedCode, device: torch.device, host_seconds: float
) -> list[tuple[str, float]]:
    """Return each step's name and microseconds. Padding work keeps a GPU from waiting for the host."""
    if device.type != "cuda":
        intervals = itertools.pairwise(_trace_timestamps(run, code, time.perf_counter))
        return [(name, (end - start) * 1e6) for (name, start), (_, end) in intervals if name]
    with torch.cuda.device(device):
        scratch = torch.empty(FLUSH_BYTES // 4, device=device)
        for _ in range(int(min(4 * host_seconds, MAX_PADDING_SECONDS) / FLUSH_SECONDS) + 8):
            scratch.zero_()
        idle_events, timestamps = [_record_event() for _ in range(8)], _trace_timestamps(run, code, _record_event)
        torch.cuda.synchronize()
    event_overhead = statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(idle_events))
    intervals = itertools.pairwise(timestamps)
    return [
        (name, max(start.elapsed_time(end) - event_overhead, 0) * 1e3) for (name, start), (_, end) in intervals if name
    ]


@torch.no_grad()
def profile_module(module: OnnxModule, feeds: dict[str, np.ndarray]) -> list[str]:
    """Return the report's lines: the time of a whole call, then that of each kind of step in descending order."""
    device, program = module._context.device, module._program.optimized
    inputs = [spec.convert_array(feeds[spec.name], module._context) for spec in module._program.inputs]
    call_timing = measure_run(lambda: module(*inputs), device)
    lines = [f"a call: {call_timing.wall_us:,.0f} us"]
    if device.type == "cuda" and program.is_static:
        captured = capture(module)
        captured(*inputs)
        lines.append(f"captured: {measure_run(lambda: captured(*inputs), device).wall_us:,.0f} us")

    nanoseconds, counts = Counter[str](), Counter[str]()
    for _ in range(CALL_COUNT):
        for name, us in _time_steps(lambda: module(*inputs), program.code, device, call_timing.host_us / 1e6):
            nanoseconds[name] += round(us * 1e3)
            counts[name] += 1
    lines.append(f"{'GPU us' if device.type == 'cuda' else 'us':>10} {'share':>6} {'times':>6}  step")
    for name, ns in nanoseconds.most_common():
        fraction = ns / (nanoseconds.total() or 1)
        lines.append(f"{ns / 1e3 / CALL_COUNT:>10,.0f} {fraction:>6.0%} {counts[name] // CALL_COUNT:>6}  {name}")
    return lines
