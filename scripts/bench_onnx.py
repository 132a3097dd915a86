"""Time imported models against the PyTorch originals, onnx2torch and ONNX Runtime.

    python scripts/bench_onnx.py calls steps --jobs 5    # on a GPU
    python scripts/bench_onnx.py cpu

It needs transformers, timm, torchvision, onnxscript and onnx2torch, and for `cpu` onnxruntime. MINIGRAD_MINILM
names a local copy of Xenova/all-MiniLM-L6-v2's onnx/model.onnx, which is otherwise downloaded.
"""

import argparse
import contextlib
import copy
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import benchmark_models
import onnx
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

import minigrad as mg
from minigrad.bench.harness import check_output, measure_interleaved

SPAWN = multiprocessing.get_context("spawn")
WARMUP_CALL_COUNT = 3  # enough for a captured or compiled model to replay its CUDA graph
STARTING, PREPARING, TIMING = 1, 2, 3
CUDA, CPU = torch.device("cuda"), torch.device("cpu")

Implementations = dict[str, Callable[[], Any]]
Row = dict[str, Any]


class StageBarrier:
    """Synchronizes the cases' processes, so that no other stage overlaps a cold start or a timing."""

    def __init__(self, manager: Any, process_count: int, jobs: int) -> None:
        self.timing_lock, self._barrier = manager.Lock(), manager.Barrier(process_count)
        self._free_cores, self._stage = manager.Queue(), 0
        cores = sorted(os.sched_getaffinity(0))
        self.cores_per_job = max(len(cores) // jobs, 1)
        for start in range(0, min(self.cores_per_job * jobs, len(cores)), self.cores_per_job):
            self._free_cores.put(cores[start : start + self.cores_per_job])

    def wait_for_stage(self, stage: int) -> None:
        while self._stage < stage:
            self._barrier.wait()
            self._stage += 1

    @contextlib.contextmanager
    def reserve_cores(self) -> Iterator[list[int]]:
        all_cores, reserved_cores = os.sched_getaffinity(0), self._free_cores.get()
        os.sched_setaffinity(0, reserved_cores)
        try:
            yield reserved_cores
        finally:
            os.sched_setaffinity(0, all_cores)
            self._free_cores.put(reserved_cores)


def _get_model_path(directory: Path, name: str, dynamo: bool = True) -> Path:
    return directory / f"{name}.{'dynamo' if dynamo else 'torchscript'}.onnx"


def _draw_inputs(
    name: str, batch_size: int, device: torch.device, dtype: torch.dtype, *token_count: int
) -> list[Tensor]:
    tensors = benchmark_models.draw_inputs(name, batch_size, *token_count).values()
    return [x.to(device, dtype if x.is_floating_point() else None) for x in tensors]


@torch.no_grad()
def _time_first_replay(create_model: Callable[[], Any], inputs: list[Tensor]) -> tuple[float, Any]:
    torch.cuda.synchronize()
    start, model = time.perf_counter(), create_model()
    for _ in range(WARMUP_CALL_COUNT):
        model(*inputs)
    torch.cuda.synchronize()
    return time.perf_counter() - start, model


def _time_minigrad_start(path: Path, name: str, batch_size: int, cores: list[int]) -> float:
    os.sched_setaffinity(0, cores)
    inputs = _draw_inputs(name, batch_size, CUDA, torch.float16)
    return _time_first_replay(lambda: mg.capture(mg.load_onnx(path, CUDA, torch.float16)), inputs)[0]


def _get_onnx2torch_file(directory: Path, name: str, inputs: list[Tensor]) -> tuple[Path, list[Tensor]]:
    """Return a file that onnx2torch can load, and its inputs: a TorchScript export, or the published MiniLM."""
    if name != "minilm":
        return _get_model_path(directory, name, dynamo=False), inputs
    path = os.environ.get("MINIGRAD_MINILM") or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return Path(path), [*inputs, torch.zeros_like(inputs[0])]


def _prepare_onnx2torch_comparison(path: Path, inputs: list[Tensor], row: Row) -> Implementations:
    import onnx2torch

    run_minigrad = partial(mg.load_onnx(path, inputs[0].device), *inputs)
    try:
        run_onnx2torch = partial(onnx2torch.convert(onnx.load(path)).to(inputs[0].device).eval(), *inputs)
        expected = run_onnx2torch()
    except Exception as error:
        row["onnx2torch fails"] = f"{type(error).__name__}: {error}"[:200]
        return {}
    check_output("the older file", run_minigrad(), expected, 1e-2)
    return {"plain fp32, older file": run_minigrad, "onnx2torch fp32": run_onnx2torch}


def prepare_calls(directory: Path, name: str, batch_size: int, row: Row, stages: StageBarrier) -> Implementations:
    torch.set_grad_enabled(False)
    path, cache_directory = _get_model_path(directory, name), directory / f"caches of {name} {batch_size}"
    float32_inputs, half_inputs = (
        _draw_inputs(name, batch_size, CUDA, dtype) for dtype in (torch.float32, torch.float16)
    )
    os.environ["TRITON_CACHE_DIR"] = str(cache_directory / "minigrad")
    with ProcessPoolExecutor(1, SPAWN) as new_process:
        new_process.submit(torch.cuda.init)
        os.environ.update(
            TRITON_CACHE_DIR=str(cache_directory / "baseline"),
            TORCHINDUCTOR_CACHE_DIR=str(cache_directory / "inductor"),
        )
        original = benchmark_models.build_original(name).to(CUDA)
        half_original = copy.deepcopy(original).half()
        stages.wait_for_stage(STARTING)
        time.sleep(0.1 * benchmark_models.NAMES.index(name))  # the slowest to compile go first
        with stages.reserve_cores() as cores:
            minigrad_seconds = new_process.submit(_time_minigrad_start, path, name, batch_size, cores).result()
            compile_seconds, compiled = _time_first_replay(
                partial(torch.compile, half_original, mode="reduce-overhead"), half_inputs
            )
    row["start_s"] = {"minigrad": minigrad_seconds, "compile": compile_seconds}
    stages.wait_for_stage(PREPARING)

    os.environ["TRITON_CACHE_DIR"] = str(cache_directory / "minigrad")
    module, expected = mg.load_onnx(path, CUDA, torch.float16), original(*float32_inputs)
    runs = {
        "captured": partial(mg.capture(module), *half_inputs),
        "plain": partial(module, *half_inputs),
        "plain fp32": partial(mg.load_onnx(path, CUDA), *float32_inputs),
    }
    for label, run in runs.items():
        for _ in range(WARMUP_CALL_COUNT):
            check_output(label, run(), expected, 1e-2)
    baselines = {
        "compile": partial(compiled, *half_inputs),
        "eager": partial(half_original, *half_inputs),
        "eager fp32": partial(original, *float32_inputs),
    }
    return (
        runs | baselines | _prepare_onnx2torch_comparison(*_get_onnx2torch_file(directory, name, float32_inputs), row)
    )


def prepare_steps(directory: Path, name: str, batch_size: int, row: Row, stages: StageBarrier) -> Implementations:
    """Forward, backward and fused AdamW. Neither model has dropout."""
    inputs = _draw_inputs(name, batch_size, CUDA, torch.float32)
    original = benchmark_models.build_original(name).to(CUDA)
    stages.wait_for_stage(PREPARING)

    def create_step(model: nn.Module, autocast: bool) -> Callable[[], Tensor]:
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

        def step() -> Tensor:
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                loss = (model(*inputs).mean(1) - 1).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return step

    implementations: Implementations = {}
    for label, autocast in (("fp32", False), ("bf16", True)):
        eager = create_step(copy.deepcopy(original), autocast)
        uncaptured, captured = (
            create_step(mg.load_onnx(_get_model_path(directory, name), CUDA), autocast) for _ in range(2)
        )
        runs = {f"eager {label}": eager, f"plain {label}": uncaptured, f"captured {label}": mg.capture(captured)}
        for _ in range(WARMUP_CALL_COUNT):
            expected, *losses = (step() for step in runs.values())
            for loss in losses:
                check_output(f"the {label} loss", loss, expected, 1e-3 if autocast else 1e-5)
        implementations |= runs
    return implementations


def prepare_cpu_calls(directory: Path, name: str, batch_size: int, row: Row, stages: StageBarrier) -> Implementations:
    import onnxruntime

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    row["tokens"] = token_count = 16 if batch_size == 2 else benchmark_models.TOKEN_COUNT
    inputs = _draw_inputs(name, batch_size, CPU, torch.float32, token_count)
    path, all_inputs = _get_onnx2torch_file(directory, name, inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feeds = {model_input.name: x.numpy() for model_input, x in zip(session.get_inputs(), all_inputs, strict=True)}
    baselines = {
        "ONNX Runtime": partial(session.run, None, feeds),
        "eager": partial(benchmark_models.build_original(name), *inputs),
    }
    return _prepare_onnx2torch_comparison(path, all_inputs, row) | baselines


SUITES = {"calls": prepare_calls, "steps": prepare_steps, "cpu": prepare_cpu_calls}


def _run_case(suite: str, name: str, batch_size: int, directory: Path, stages: StageBarrier) -> Row:
    row: Row = {"suite": suite, "model": name, "batch": batch_size}
    try:
        implementations = SUITES[suite](directory, name, batch_size, row, stages)
    finally:
        stages.wait_for_stage(TIMING)
    with stages.timing_lock:
        timings = measure_interleaved(implementations, CPU if suite == "cpu" else CUDA)
        row["us"] = {label: timing.wall_us for label, timing in timings.items()}
        row["peak_bytes"] = {label: timing.peak_bytes for label, timing in timings.items()}
        print(json.dumps(row), flush=True)
    return row


def _print_summary(rows: list[Row]) -> None:
    rows = [row for row in rows if row["suite"] == "calls"]
    for label, ratios in {
        "captured against torch.compile": [row["us"]["compile"] / row["us"]["captured"] for row in rows],
        "plain against eager": [row["us"]["eager"] / row["us"]["plain"] for row in rows],
        "start against torch.compile": [row["start_s"]["compile"] / row["start_s"]["minigrad"] for row in rows],
    }.items():
        if ratios:
            print(f"{label}: {statistics.geometric_mean(ratios):.2f}x by geometric mean, at least {min(ratios):.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    parser.add_argument("--models", nargs="+", choices=benchmark_models.NAMES, default=benchmark_models.NAMES)
    parser.add_argument(
        "--jobs", type=int, default=1, help="time this many cold starts at once, on equal partitions of the cores"
    )
    args = parser.parse_args()
    batch_sizes = {"calls": (1, 64), "steps": (1, 64), "cpu": (2, 1, 8)}
    cases = [
        (suite, name, batch_size)
        for suite in dict.fromkeys(args.suites)
        for name in (args.models if suite == "calls" else ["minilm"])
        for batch_size in batch_sizes[suite]
    ]
    export_variants = {
        (name, dynamo) for suite, name, _ in cases for dynamo in (True, name == "minilm") if suite != "cpu"
    }
    with tempfile.TemporaryDirectory() as temporary, SPAWN.Manager() as manager:
        directory, stages = Path(temporary), StageBarrier(manager, len(cases) + 1, args.jobs)
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(stages.cores_per_job)
        with ProcessPoolExecutor(len(cases), SPAWN) as pool:
            jobs = [pool.submit(_run_case, *case, directory, stages) for case in cases]
            with ProcessPoolExecutor(2 * args.jobs, SPAWN) as exporters:
                exports = [
                    exporters.submit(
                        benchmark_models.export_model, name, _get_model_path(directory, name, dynamo), dynamo
                    )
                    for name, dynamo in export_variants
                ]
            stages.wait_for_stage(TIMING)
        for export in exports:
            export.result()
        _print_summary([job.result() for job in jobs])


if __name__ == "__main__":
    main()
