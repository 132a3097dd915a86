"""Time the replay buffer against TorchRL's device buffer and an eager PyTorch one, and time the DQN step."""

import argparse
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import minigrad as mg
from minigrad.bench import cold_start, dqn
from minigrad.bench.harness import MINIGRAD, Run, measure_interleaved

FRAMES = ((4, 84, 84), torch.uint8)


class BufferConfig(NamedTuple):
    fields: Mapping[str, Any]
    capacity: int
    sample_sizes: Sequence[int]  # also used for priority updates
    add_sizes: Sequence[int]


CONFIGS = {
    "vectors": BufferConfig(dqn.FIELDS, 1_000_000, (256, 4096, 65_536), (1, 4096, 65_536)),
    "frames": BufferConfig(dqn.FIELDS | {"obs": FRAMES, "next_obs": FRAMES}, 50_000, (32, 1024), (1, 1024)),
}
ALPHA, BETA, EPS = 0.6, 0.4, 1e-6

_COLD_START_PROGRAM = """
from minigrad.bench import dqn
step = dqn.create_implementation({name!r}, dqn.draw_transitions(1000, device), check=False)
for _ in range(3):
    step()
record_step("third step", torch.zeros(1, device=device))
"""


class EagerReplayBuffer:
    """A full buffer without validation: a tensor per field, and a cumulative sum of the priorities per sample call."""

    def __init__(self, data: Mapping[str, Tensor], prioritized: bool) -> None:
        self.data, self.prioritized = {name: x.clone() for name, x in data.items()}, prioritized
        self.scaled_priorities = torch.ones_like(data["reward"], dtype=torch.float64)

    def sample(self, batch_size: int) -> Any:
        if self.prioritized:
            cumulative = self.scaled_priorities.cumsum(0)
            index = torch.searchsorted(cumulative, torch.rand_like(cumulative[:batch_size]) * cumulative[-1])
            weight = (self.scaled_priorities.min() / self.scaled_priorities[index]) ** BETA
        else:
            index, weight = (
                torch.randint(len(self.scaled_priorities), (batch_size,), device=self.scaled_priorities.device),
                None,
            )
        return {name: x[index] for name, x in self.data.items()}, weight

    def add(self, batch: Mapping[str, Tensor]) -> None:
        for name, x in batch.items():
            self.data[name][: len(x)] = x
        if self.prioritized:
            self.scaled_priorities[: len(x)] = 1

    def update(self, index: Tensor, priorities: Tensor) -> None:
        self.scaled_priorities[index] = (priorities.double() + EPS) ** ALPHA


def _create_torchrl_buffers(data: Mapping[str, Tensor], prioritized: bool) -> dict[str, Any]:
    """Return TorchRL's base `ReplayBuffer`s, which do less per call than the TensorDict ones.

    Only its CUDA builds have GPU sum trees.
    """
    from torchrl import data as rl  # type: ignore[import-not-found]
    from torchrl.data.replay_buffers import samplers  # type: ignore[import-not-found]

    capacity, device = len(data["reward"]), data["reward"].device
    named_samplers = {"TorchRL": rl.RandomSampler()}
    if prioritized:
        tree_devices = {"TorchRL, CPU trees": torch.device("cpu")}
        if samplers.CudaSumSegmentTreeFp32 and device.type == "cuda":
            tree_devices["TorchRL"] = device
        named_samplers = {
            name: rl.PrioritizedSampler(capacity, ALPHA, BETA, EPS, device=tree_device)
            for name, tree_device in tree_devices.items()
        }
    buffers = {
        name: rl.ReplayBuffer(storage=rl.LazyTensorStorage(capacity, device=device), sampler=sampler)
        for name, sampler in named_samplers.items()
    }
    for buffer in buffers.values():
        buffer.extend(_to_tensordict(data))
    return buffers


def _to_tensordict(batch: Mapping[str, Tensor]) -> Any:
    from tensordict import TensorDict  # type: ignore[import-not-found]

    return TensorDict(batch, batch_size=len(batch["reward"]), device=batch["reward"].device)


def _check_sample(buffer: Any, data: Mapping[str, Tensor], priorities: Tensor, batch_size: int) -> None:
    fields, index, weight = buffer.sample_with_weights(batch_size)
    scaled_priorities = (priorities.double() + EPS) ** (ALPHA * buffer.prioritized)
    torch.testing.assert_close(fields, {name: x[index] for name, x in data.items()}, rtol=0, atol=0)
    torch.testing.assert_close(weight, (scaled_priorities.min() / scaled_priorities[index]).pow(BETA).float())


def generate_cases(
    kind: str, prioritized: bool, device: torch.device, shrink: int, torchrl: bool
) -> Iterator[tuple[str, dict[str, Run]]]:
    """Yield each case's name and implementations. The cases share buffers, so time each before advancing."""
    fields, capacity, sample_sizes, add_sizes = CONFIGS[kind]
    capacity //= shrink
    buffer = mg.ReplayBuffer(capacity, fields, device, prioritized=prioritized)
    data = {
        name: torch.empty(capacity, *shape, dtype=dtype, device=device).random_()
        for name, (shape, dtype) in buffer.fields.items()
    }
    buffer.add(**data)
    eager_buffer, baselines = (
        EagerReplayBuffer(data, prioritized),
        _create_torchrl_buffers(data, prioritized) if torchrl else {},
    )
    priorities, label = torch.rand(capacity, device=device), f"{kind}, {'prioritized' if prioritized else 'uniform'}"

    def create_update_runs(index: Tensor) -> dict[str, Run]:
        values = priorities[index]
        runs = {MINIGRAD: buffer.update_priorities, "by hand": eager_buffer.update}
        runs |= {name: baseline.update_priority for name, baseline in baselines.items()}
        return {name: partial(run, index, values) for name, run in runs.items()}

    if prioritized:
        for run in create_update_runs(torch.arange(capacity, device=device)).values():
            run()
    for batch_size in (batch_size for batch_size in sample_sizes if batch_size <= capacity):
        if prioritized:
            yield (
                f"{label}: update {batch_size:,}",
                create_update_runs(torch.randint(capacity, (batch_size,), device=device)),
            )
        _check_sample(buffer, data, priorities, batch_size)
        runs: dict[str, Run] = {
            MINIGRAD: partial(buffer.sample_with_weights if prioritized else buffer.sample, batch_size)
        }
        runs |= {
            name: partial(baseline.sample, batch_size, return_info=prioritized) for name, baseline in baselines.items()
        }
        yield f"{label}: sample {batch_size:,}", runs | {"by hand": partial(eager_buffer.sample, batch_size)}
    for batch_size in (batch_size for batch_size in add_sizes if batch_size <= capacity):
        batch = {name: x[:batch_size] for name, x in data.items()}
        runs = {MINIGRAD: partial(buffer.add, **batch), "by hand": partial(eager_buffer.add, batch)}
        yield (
            f"{label}: add {batch_size:,}",
            runs | {name: partial(x.extend, _to_tensordict(batch)) for name, x in baselines.items()},
        )


def profile_kernels(run: Run) -> list[tuple[str, float]]:
    """Return the name and microseconds of each kernel or copy in one call of `run`."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        run()
        torch.cuda.synchronize()
    return [(event.name, event.device_time) for event in trace.events() if event.device_type.name == "CUDA"]


def _print_buffer_table(args: argparse.Namespace, device: torch.device) -> None:
    shrink = 1 if device.type == "cuda" else 200
    print("Microseconds per call: wall (device), then the peak KiB allocated")
    for kind in CONFIGS:
        for prioritized in (False, True):
            for case, runs in generate_cases(kind, prioritized, device, shrink, not args.no_torchrl):
                timings = measure_interleaved(runs, device)
                cells = [
                    f"{name} {timing.wall_us:,.1f} ({timing.device_us:,.1f}) {(timing.peak_bytes or 0) / 1024:,.0f}"
                    for name, timing in sorted(timings.items(), key=lambda item: item[0] != MINIGRAD)
                ]
                print(f"{case:38}", " | ".join(cells), flush=True)


def _print_step_table(names: Sequence[str], device: torch.device) -> None:
    data = dqn.draw_transitions(1_000_000 if device.type == "cuda" else 1000, device)
    runs = {name: dqn.create_implementation(name, data) for name in names}
    print("DQN step: microseconds of wall time and of host time, and launches")
    for name, timing in measure_interleaved(runs, device).items():
        launch_count = len(profile_kernels(runs[name])) if device.type == "cuda" else ""
        print(f"{name:28} {timing.wall_us:9,.1f} {timing.host_us:9,.1f} {launch_count:4}", flush=True)


def _print_cold_start_table(names: Sequence[str], device: torch.device) -> None:
    print("Seconds from `import torch` to the end of the third step, in new processes with empty caches, concurrently")
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        results = pool.map(lambda name: cold_start.time_program(_COLD_START_PROGRAM.format(name=name), device), names)
        for name, seconds in zip(names, results, strict=True):
            print(f"{name:28} {seconds['third step']:9.2f}", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["buffer", "step", "cold"], help="one table, not all three")
    parser.add_argument("--no-torchrl", action="store_true", help="skip TorchRL")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.add_argument("--autotune", action="store_true", help="add torch.compile's max-autotune mode")
    args = parser.parse_args(argv)
    device = torch.empty(0, device="cuda" if torch.cuda.is_available() else "cpu").device
    excluded_prefixes = ("compile",) * args.no_compile + ("autotune",) * (not args.autotune)
    names = [name for name in dqn.IMPLEMENTATIONS if not name.startswith(excluded_prefixes)]
    torch.manual_seed(0)
    if args.only in (None, "buffer"):
        _print_buffer_table(args, device)
    if args.only in (None, "step"):
        _print_step_table(names, device)
    if args.only in (None, "cold"):
        _print_cold_start_table(names, device)
