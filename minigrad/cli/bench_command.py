"""`minigrad bench`."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from minigrad.bench import cold_start, harness, matrix
from minigrad.bench.suites import SUITES, generate_cases


def _parse_positive_int(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"expected a positive integer, got {text!r}")
    return int(text)


def _parse_directory(text: str) -> Path:
    if Path(text).exists() and not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a directory")
    return Path(text)


def add_commands(subparsers: Any) -> None:
    parser = subparsers.add_parser("bench", help="time the ops against PyTorch and the bandwidth bound")
    parser.add_argument(
        "suites", nargs="*", choices=SUITES, metavar="SUITE", help=f"{', '.join(SUITES)} (default: all)"
    )
    parser.add_argument(
        "--out",
        type=_parse_directory,
        default=Path("bench-results"),
        help="the directory for the JSON file and the plot",
    )
    parser.add_argument(
        "--shrink", type=_parse_positive_int, help="divide the sizes by this (default: 1 on a GPU, else 256)"
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed for the cases of the sweep and the matrix")
    parser.add_argument("--sweep", type=_parse_positive_int, default=100, metavar="N", help="the number of sweep cases")
    parser.add_argument(
        "--matrix", type=_parse_positive_int, default=160, metavar="N", help="the number of matrix cases"
    )
    parser.add_argument(
        "--jobs", type=_parse_positive_int, default=1, help="compile in this many processes before timing"
    )
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    parser.set_defaults(run=_run_benchmarks)


def _run_benchmarks(args: argparse.Namespace) -> int:
    args.out.mkdir(parents=True, exist_ok=True)
    on_gpu, compile = torch.cuda.is_available(), not args.no_compile
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    suites = dict.fromkeys(args.suites or SUITES)
    shrink = args.shrink or (1 if on_gpu else 256)
    all_cases = [
        *generate_cases(shrink, args.seed, args.sweep),
        *matrix.generate_cases(shrink, args.seed, args.matrix, compile),
    ]
    selected_cases = [case for suite in suites for case in all_cases if case.suite.partition(":")[0] == suite]
    results: dict[str, list[harness.Result]] = {}
    context: dict[str, Any] = {"torch": torch.__version__, "seed": args.seed}
    context["cold_start_s"] = cold_start.measure_cold_starts(suites, device, compile)
    try:
        with Progress(console=Console(stderr=True), transient=True) as progress:
            if args.jobs > 1:
                with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
                    jobs = [pool.submit(harness.precompile_case, case, device, compile) for case in selected_cases]
                    for job in progress.track(as_completed(jobs), len(jobs), description="Compiling"):
                        job.result()
            for case in progress.track(selected_cases, description="Timing"):
                result = harness.run_case(case, device, compile)
                results.setdefault(case.suite, []).append(result)
    finally:  # an interrupted run reports its partial results
        if results:
            _report_results(results, context, device, args.out)
    return 0


def _report_results(
    results: dict[str, list[harness.Result]], context: dict[str, Any], device: torch.device, output_directory: Path
) -> None:
    from minigrad.bench import report  # matplotlib is slow to import

    device_name = "CPU (the reference path)"
    if device.type == "cuda":
        device_name, context["triton"] = torch.cuda.get_device_name(device), version("triton")
    bandwidth = harness.measure_copy_bandwidth(device)
    report.write_json(
        output_directory / "results.json", results, {"device": device_name, "copy_bytes_per_s": bandwidth, **context}
    )
    report.write_plot(output_directory / "speedups.png", results, device_name)
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False, markup=False)
    console.print(f"{device_name}, copying at {bandwidth / 1e9:,.0f} GB/s; torch {torch.__version__}")
    for suite_results in results.values():
        console.print(report.create_table(suite_results))
    for name, steps in context["cold_start_s"].items():
        console.print(f"Cold start, {name}: {', '.join(f'{step} {seconds:.2f} s' for step, seconds in steps.items())}")
    console.print(f"Wrote results.json and speedups.png to {output_directory}")
