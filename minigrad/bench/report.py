"""Formats results as a table per suite, a JSON file and a plot."""

import dataclasses
import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from rich import box
from rich.table import Column, Table

from minigrad.bench.harness import COMPILED, MINIGRAD, Result
from minigrad.bench.matrix import MATRIX_SUITE, SCALING_SUITE, TENTH_SIZE, TINY_SUITE

WORST_CASE_COUNT = 10


def _get_metric(result: Result) -> str:
    return {"host": "host_us", "fuse-small": "wall_us", TINY_SUITE: "wall_us"}.get(result.suite, "device_us")


def compute_speedup(result: Result, baselines: Sequence[str] | None = None, metric: str | None = None) -> float | None:
    """Return minigrad's speed-up over the fastest of `baselines`: by default, the eager ones and torch.compile."""
    metric = metric or _get_metric(result)
    best_time = result.get_best_time([*result.eager_baselines, COMPILED] if baselines is None else baselines, metric)
    return None if best_time is None else best_time / getattr(result.timings[MINIGRAD], metric)


def _list_third_party(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.third_party))


def summarize_speedups(results: Sequence[Result]) -> dict[str, float]:
    """Return the geometric mean of minigrad's speed-up over each group of baselines."""
    ratios = {
        "best PyTorch": [compute_speedup(result) for result in results],
        "best eager": [compute_speedup(result, result.eager_baselines) for result in results],
        **{
            name: [compute_speedup(result, [name]) for result in results]
            for name in (COMPILED, *_list_third_party(results))
        },
        "best PyTorch in wall time": [compute_speedup(result, metric="wall_us") for result in results],
    }
    available = {name: [value for value in values if value is not None] for name, values in ratios.items()}
    return {name: statistics.geometric_mean(values) for name, values in available.items() if values}


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def _select_displayed(results: Sequence[Result]) -> Sequence[Result]:
    """Return all results, or only the worst for a suite of sampled cases."""
    if results[0].suite not in ("sweep", MATRIX_SUITE, TINY_SUITE, SCALING_SUITE):
        return results
    return sorted(results, key=lambda result: compute_speedup(result) or 0)[:WORST_CASE_COUNT]


def _create_empty_table(title: str, headers: Sequence[str], caption: str | None = None) -> Table:
    columns = [Column(header, justify="right") for header in headers]
    return Table("case", *columns, title=title, caption=caption, box=box.SIMPLE_HEAD)


def _create_scaling_table(results: Sequence[Result]) -> Table:
    headers = "us", "grew by", "peak MB", "grew by", "speed-up"
    table = _create_empty_table(f"{SCALING_SUITE}: at ten times the size", headers)
    for result in results:
        large, small = result.timings[MINIGRAD], result.timings[TENTH_SIZE]
        memory_cells = ["", ""]
        if large.peak_bytes and small.peak_bytes:
            memory_cells = [_format_number(large.peak_bytes / 1e6), f"{large.peak_bytes / small.peak_bytes:.1f}x"]
        time_cells = [_format_number(large.device_us), f"{large.device_us / small.device_us:.1f}x"]
        table.add_row(result.name, *time_cells, *memory_cells, f"{compute_speedup(result):.2f}x")
    return table


def create_table(results: Sequence[Result]) -> Table:
    if results[0].suite == SCALING_SUITE:
        return _create_scaling_table(results)
    suite, third_party, displayed = results[0].suite, _list_third_party(results), _select_displayed(results)
    scope = f", the worst {len(displayed)} of {len(results)}" if len(displayed) < len(results) else ""
    speedups = ", ".join(f"{ratio:.2f}x {name}" for name, ratio in summarize_speedups(results).items())
    table = _create_empty_table(
        f"{suite}: {_get_metric(results[0]).removesuffix('_us')} time in us{scope}",
        ("bound", MINIGRAD, "best eager", COMPILED, *third_party, "speed-up", "host", "wall", "peak MB"),
        caption=f"Speed-up by geometric mean: {speedups}",
    )
    for result in displayed:
        timing, metric = result.timings[MINIGRAD], _get_metric(result)
        baseline_times = [
            result.get_best_time(names, metric)
            for names in (result.eager_baselines, [COMPILED], *([name] for name in third_party))
        ]
        details = [timing.host_us, timing.wall_us, None if timing.peak_bytes is None else timing.peak_bytes / 1e6]
        times = map(_format_number, [result.floor_us, getattr(timing, metric), *baseline_times])
        table.add_row(result.name, *times, f"{compute_speedup(result):.2f}x", *map(_format_number, details))
    return table


def write_json(path: Path, suites: dict[str, list[Result]], context: dict[str, Any]) -> None:
    records = {
        suite: {"speedups": summarize_speedups(results), "cases": [dataclasses.asdict(result) for result in results]}
        for suite, results in suites.items()
    }
    path.write_text(json.dumps({**context, "suites": records}, indent=1))


def write_plot(path: Path, suites: dict[str, list[Result]], title: str) -> None:
    """Write a bar chart of the speed-ups, with one subplot per suite."""
    displayed = {suite: _select_displayed(results) for suite, results in suites.items()}
    heights = [len(results) + 1.5 for results in displayed.values()]
    figure = Figure(figsize=(9, 1 + 0.24 * sum(heights)), layout="constrained")
    subplots = figure.subplots(len(displayed), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (suite, results) in zip(subplots, displayed.items(), strict=True):
        ratios, positions = [compute_speedup(result) or 1 for result in results], range(len(results))
        colors = ["C0" if ratio >= 1 else "C3" for ratio in ratios]
        bars = axes.barh(positions, [ratio - 1 for ratio in ratios], left=1, color=colors)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=8)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(positions, [result.name for result in results], fontsize=8)
        axes.set_title(
            suite if len(results) == len(suites[suite]) else f"{suite}, worst cases", loc="left", fontsize=10
        )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.margins(x=0.12)
        axes.invert_yaxis()
    subplots[-1].set_xlabel("speed-up over the fastest of eager PyTorch and torch.compile")
    figure.suptitle(title)
    figure.savefig(path, dpi=110)
