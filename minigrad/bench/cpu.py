"""Time each op on the CPU, and print the ratio of minigrad's time to that of the fastest PyTorch baseline."""

import argparse
import itertools
import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from minigrad.bench import catalog, fusion_cases
from minigrad.bench.catalog import EAGER, Call, OpCalls
from minigrad.bench.harness import MINIGRAD
from minigrad.bench.inputs import Inputs
from minigrad.core.dtypes import upcast

# The row count, index count and width.
SIZES = {"tiny": (16, 16, 8), "mid": (4096, 8192, 64), "narrow": (65536, 131072, 3), "large": (32768, 65536, 256)}
DTYPES = ("float32", "float64", "bfloat16", "float16", "int32")


class CpuCase(NamedTuple):
    build: Callable[[Inputs], OpCalls]
    baselines: Sequence[str] = (EAGER,)  # the first also gives the expected result
    unflattens_table: bool = False  # whether the timed call includes viewing the table as [rows / 4, 4, width]


_ROW_GATHERS, _ROW_SUMS = ("index_select", "x[index]", "F.embedding"), ("index_add", "index_put")
CASES = {
    **{
        api: CpuCase(partial(catalog.build_row_gather, api=api), _ROW_GATHERS)
        for api in ("gather_rows", "index_select", "embedding")
    },
    "gather": CpuCase(catalog.build_gather),
    "gather_nd": CpuCase(catalog.build_gather_nd, ["x[index]"], unflattens_table=True),
    "index_add": CpuCase(catalog.build_index_add, _ROW_SUMS),
    "scatter_add": CpuCase(catalog.build_scatter_add),
    "scatter_rows none": CpuCase(partial(catalog.build_scatter_rows, reduce="none"), ["index_copy", "index_put"]),
    "scatter_rows add": CpuCase(partial(catalog.build_scatter_rows, reduce="add"), _ROW_SUMS),
    **{
        f"scatter_rows {reduce}": CpuCase(
            partial(catalog.build_scatter_rows, reduce=reduce), ["scatter_reduce", "index_reduce"]
        )
        for reduce in ("mul", "max", "mean")
    },
    "scatter_nd add": CpuCase(partial(catalog.build_scatter_nd, reduce="add"), ["index_put"], unflattens_table=True),
    "gather_reduce add": CpuCase(partial(catalog.build_gather_reduce, reduce="add", weighted=True), ["in place"]),
    "gather_reduce mean": CpuCase(partial(catalog.build_gather_reduce, reduce="mean"), ["zeros_like"]),
    "gather_reduce max": CpuCase(partial(catalog.build_gather_reduce, reduce="max"), ["zeros_like"]),
    **{
        f"embedding_bag {mode}": CpuCase(partial(catalog.build_embedding_bag, mode=mode))
        for mode in ("sum", "mean", "max")
    },
    "slice_rows": CpuCase(
        lambda inputs: catalog.build_slice_rows(inputs, 2, len(inputs.x) // 2), ["contiguous subscript"]
    ),
    "split_rows": CpuCase(lambda inputs: catalog.build_split_rows(inputs, [len(inputs.x) // 4] * 4)),
    **{name: CpuCase(partial(catalog.build_elementwise, name=name)) for name in ("relu", "abs", "sign")},
    "minimum": CpuCase(partial(catalog.build_elementwise, name="minimum", roles=("x", "y"))),
    "maximum, a number": CpuCase(catalog.build_scalar_maximum),
    "clamp": CpuCase(catalog.build_clamp),
    "where": CpuCase(partial(catalog.build_elementwise, name="where", roles=("mask", "x", "y"))),
    "select_argmax": CpuCase(catalog.build_select_argmax),
    "fuse": CpuCase(partial(fusion_cases.build_fuse, name="ppo")),
    "sapply": CpuCase(fusion_cases.build_edge_dots),
}


def draw_inputs(
    row_count: int, count: int, width: int, dtype: torch.dtype, strided: bool, requires_grad: bool
) -> Inputs:
    """Return the inputs that all cases of one size share. Their values are 1 or 2, so that sums are exact."""
    inputs = Inputs(torch.device("cpu"), count, width, row_count, dtype, requires_grad=requires_grad)

    def draw_operand(*shape: int) -> Tensor:
        x = torch.randint(1, 3, shape[::-1] if strided else shape).to(dtype)
        inputs.leaves.append((x.t() if strided else x).requires_grad_(requires_grad))
        return inputs.leaves[-1]

    index, inputs.destination_index = torch.randint(row_count, (2, count))
    inputs.index = inputs.source_index = index
    inputs.x = inputs.table = inputs.nd_table = inputs.probability_ratio = draw_operand(row_count, width)
    inputs.y = draw_operand(row_count, width)
    inputs.scores = [inputs.x, inputs.y]
    inputs.updates = draw_operand(count, width)
    inputs.edge_weight = draw_operand(count)
    inputs.element_index = torch.randint(row_count, (count, width))
    inputs.index_tuples = torch.stack([index // 4, index % 4], 1)
    inputs.mask = torch.rand(row_count, width) < 0.5
    inputs.bag_offsets = torch.arange(0, count, 8)
    return inputs


def _prepend_unflatten(call: Call) -> Call:
    fn = call.fn
    return Call(lambda x, *args: fn(x.unflatten(0, (-1, 4)), *args), call.args)


def build_calls(name: str, inputs: Inputs) -> list[Call]:
    """Return minigrad's call, followed by the baselines."""
    case = CASES[name]
    available = case.build(inputs).calls
    calls = [available[implementation] for implementation in (MINIGRAD, *case.baselines)]
    return list(map(_prepend_unflatten, calls)) if case.unflattens_table else calls


def is_supported(name: str, size: str, dtype: torch.dtype, requires_grad: bool) -> bool:
    if name == "sapply" and dtype.itemsize == 2:  # a Python loop, whose backward pass takes minutes on many items
        return size == "tiny" or (size == "mid" and not requires_grad)
    if dtype.is_floating_point:
        return not (requires_grad and name == "sign")
    return not requires_grad and not name.startswith(("gather_reduce", "embedding_bag"))


def time_case(name: str, inputs: Inputs, repeat_count: int) -> tuple[float, float]:
    """Return the CPU seconds of minigrad and of the fastest baseline, each the minimum over interleaved repeats."""
    calls = build_calls(name, inputs)
    outputs, expected = calls[0].compute_outputs(), calls[1].map_tensors(upcast).compute_outputs()
    torch.testing.assert_close(
        list(outputs),
        [value.to(output.dtype) for value, output in zip(expected, outputs, strict=True)],
        rtol=2e-2 if inputs.dtype.itemsize == 2 else 1e-6,
        atol=0,
    )
    grad_outputs = [torch.ones_like(output) for output in outputs]

    def run_with_backward(call: Call) -> None:
        torch.autograd.grad(call.fn(*call.args), inputs.leaves, grad_outputs, allow_unused=True)

    runs = [partial(run_with_backward, call) if inputs.requires_grad else call.create_run() for call in calls]
    best_seconds, call_count = [math.inf] * len(runs), 1
    for _ in range(repeat_count):
        for position, run in enumerate(runs):
            start = time.process_time()
            for _ in range(call_count):
                run()
            best_seconds[position] = min(best_seconds[position], (time.process_time() - start) / call_count)
        call_count = math.ceil(1e-3 / max(min(best_seconds), 1e-6))
    return best_seconds[0], min(best_seconds[1:])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="only the cases that start with one of these")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["float32"])
    parser.add_argument("--strided", action="store_true", help="store the matrices transposed")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args(argv)
    torch.set_num_threads(1)
    columns = list(itertools.product(args.sizes, (False, True)))
    for dtype in (getattr(torch, name) for name in args.dtypes):
        inputs = {
            (size, backward): draw_inputs(*SIZES[size], dtype, args.strided, backward and dtype.is_floating_point)
            for size, backward in columns
        }
        print(f"\n| {dtype} |", " | ".join(size + " + backward" * backward for size, backward in columns), "|")
        print("|---" * (len(columns) + 1) + "|")
        for name in (name for name in CASES if name.startswith(tuple(args.ops) or "")):
            cells = []
            for size, backward in columns:
                if is_supported(name, size, dtype, backward):
                    seconds, baseline_seconds = time_case(name, inputs[size, backward], args.repeats)
                    overhead = f" (+{(seconds - baseline_seconds) * 1e6:.0f} us)" if size == "tiny" else ""
                    cells.append(f"{seconds / baseline_seconds:.2f}{overhead}")
                else:
                    cells.append("")
            print(f"| {name} |", " | ".join(cells), "|", flush=True)
