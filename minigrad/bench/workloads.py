"""The workloads of the suites: catalog entries on contiguous inputs, with `torch.compile` as a further baseline."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import minigrad as mg
from minigrad.bench import catalog, fusion_cases
from minigrad.bench.catalog import EAGER, Call, OpCalls
from minigrad.bench.harness import COMPILED, MINIGRAD, Run, Workload
from minigrad.bench.inputs import Inputs

# torch.compile adds float16 by compare-and-swap, in time quadratic in the duplicates of one index. With more
# duplicates than this, it can take minutes.
MAX_CONTENDED_DUPLICATE_COUNT = 2048

# The builder and the baseline of each op in the `host` suite.
HOST_OPS: dict[str, tuple[Callable[[Inputs], OpCalls], str]] = {
    "gather_rows": (catalog.build_row_gather, "index_select"),
    "index_select": (partial(catalog.build_row_gather, api="index_select"), "index_select"),
    "embedding": (partial(catalog.build_row_gather, api="embedding"), "F.embedding"),
    "slice_rows": (partial(catalog.build_slice_rows, start=8, length=16), "subscript"),
    "relu": (partial(catalog.build_elementwise, name="relu"), EAGER),
    "minimum": (partial(catalog.build_elementwise, name="minimum", roles=("x", "y")), EAGER),
    "clamp": (partial(catalog.build_clamp, bounds=(-1.0, 1.0)), EAGER),
    "index_add": (catalog.build_index_add, "index_add"),
}


def compile_call(call: Call, wrap: bool = False) -> Call:
    """Return `call` under `torch.compile`. With `wrap`, compile a Python function that calls `call.fn`."""
    fn = call.fn
    return Call(torch.compile((lambda *args: fn(*args)) if wrap else fn, dynamic=False), call.args)


def _draw_grad_outputs(inputs: Inputs, op: OpCalls) -> list[Tensor]:
    return [inputs.draw_values(*output.shape) for output in op.calls[EAGER].compute_outputs()]


def _upcast_leaf(x: Tensor) -> Tensor:
    return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x


def _create_workload(
    op: OpCalls,
    baselines: Mapping[str, str] = {EAGER: EAGER},
    grad_outputs: Sequence[Tensor] = (),
    *,
    upcast: bool = True,
    wrap: bool = False,
    oracle: Callable[..., Any] | None = None,
) -> Workload:
    """Return the workload that times `op`.

    Args:
        op: A catalog entry.
        baselines: The catalog's name for each baseline, by its name in the report. The last is also compiled.
        grad_outputs: If given, each call includes the backward pass.
        upcast: Whether the expected result is computed in float64.
        wrap: See `compile_call`.
        oracle: Computes the expected result. Default: the last baseline.
    """
    calls = {MINIGRAD: op.calls[MINIGRAD]} | {label: op.calls[name] for label, name in baselines.items()}
    *_, last = calls.values()
    calls[COMPILED] = compile_call(last, wrap)
    if fusion_cases.NATIVE in op.calls:
        calls[fusion_cases.NATIVE] = op.calls[fusion_cases.NATIVE]

    def create_run(call: Call) -> Run:
        if not grad_outputs:
            return partial(call.fn, *call.args)  # adds no Python frame to the host time
        return call.create_run([x for x in call.tensors if x.requires_grad], grad_outputs)

    def compute_expected() -> Any:
        call = Call(oracle or last.fn, last.args)
        return create_run(call.map_tensors(_upcast_leaf) if upcast else call)()

    implementations: dict[str, Callable[[], Run]] = {name: partial(create_run, call) for name, call in calls.items()}
    return Workload(implementations, compute_expected, op.byte_count, tuple(calls.keys() & {fusion_cases.NATIVE}))


def build_gather_rows(device: torch.device, count: int, row_count: int, width: int, dtype: torch.dtype) -> Workload:
    op = catalog.build_row_gather(Inputs(device, count, width, row_count, dtype))
    return _create_workload(op, {"index_select": "index_select", "x[index]": "x[index]"}, upcast=False)


def _draw_nd_inputs(device: torch.device, count: int, shape: Sequence[int], tuple_length: int) -> Inputs:
    inputs = Inputs(device, count, shape[-1])
    inputs.nd_table = inputs.draw_operand(*shape)
    inputs.index_tuples = torch.stack(
        [torch.randint(size, (count,), device=device) for size in shape[:tuple_length]], 1
    )
    return inputs


def build_gather_nd(device: torch.device, count: int, shape: Sequence[int], tuple_length: int) -> Workload:
    op = catalog.build_gather_nd(_draw_nd_inputs(device, count, shape, tuple_length))
    return _create_workload(op, {"x[index]": "x[index]"}, upcast=False)


def build_scatter_nd(
    device: torch.device, count: int, shape: Sequence[int], tuple_length: int, reduce: str
) -> Workload:
    inputs = _draw_nd_inputs(device, count, shape, tuple_length)
    inputs.updates = inputs.draw_operand(count, *shape[tuple_length:])
    baselines = {EAGER: "linearized" if reduce == "max" else "index_put"}
    oracle = partial(mg.reference.scatter_nd, reduce=reduce)
    return _create_workload(catalog.build_scatter_nd(inputs, reduce), baselines, oracle=oracle)


def build_elementwise(
    device: torch.device, name: str, shape: tuple[int, int], dtype: torch.dtype, roles: Sequence[str]
) -> Workload:
    """Forward and backward."""
    inputs = Inputs(device, *shape, dtype=dtype, requires_grad=True)
    op = catalog.build_elementwise(inputs, name, roles)
    return _create_workload(op, grad_outputs=_draw_grad_outputs(inputs, op), wrap=True)


def build_slice_rows(device: torch.device, shape: tuple[int, int], start: int, length: int) -> Workload:
    """Forward and backward."""
    inputs = Inputs(device, *shape, requires_grad=True)
    op = catalog.build_slice_rows(inputs, start, length)
    return _create_workload(op, grad_outputs=_draw_grad_outputs(inputs, op), upcast=False)


def build_split_rows(device: torch.device, shape: tuple[int, int], sizes: Sequence[int], dim: int) -> Workload:
    """Forward and backward."""
    inputs = Inputs(device, *shape, requires_grad=True)
    op = catalog.build_split_rows(inputs, sizes, dim)
    return _create_workload(op, {EAGER: "narrow"}, _draw_grad_outputs(inputs, op), upcast=False)


def build_small_call(device: torch.device, name: str, requires_grad: bool) -> Workload:
    """A forward call on tensors so small that host time dominates."""
    inputs = Inputs(device, count=64, width=16, row_count=64, requires_grad=requires_grad)
    inputs.table, inputs.updates = inputs.x, inputs.y
    build, baseline = HOST_OPS[name]
    op = build(inputs)._replace(byte_count=2 * inputs.x.nbytes)
    return _create_workload(op, {EAGER: baseline}, upcast=False, wrap=True)


def build_gather_gradient(
    device: torch.device, row_count: int, count: int, width: int, dtype: torch.dtype, distribution: str, suite: str
) -> Workload:
    """Only the backward pass of a row gather, through autograd.

    The suite "plan" uses an `IndexPlan`, and the suite "gradient" adds the third-party libraries that are installed.
    """
    inputs = Inputs(device, count, width, row_count, dtype, distribution)
    inputs.table = table = torch.zeros(row_count, width, dtype=dtype, device=device, requires_grad=True)
    index, grad_output = inputs.index, inputs.draw_values(count, width)
    available = catalog.build_row_gather(inputs, "IndexPlan" if suite == "plan" else "gather_rows").calls
    # The backward pass of `index_select` is `index_add`.
    calls = {
        MINIGRAD: available[MINIGRAD],
        "index_add": available["index_select"],
        "F.embedding": available["F.embedding"],
    }
    if suite != "plan" and (dtype != torch.float16 or index.bincount().max() <= MAX_CONTENDED_DUPLICATE_COUNT):
        calls[COMPILED] = compile_call(available["index_select"])
    if suite != "plan" and "x[index]" in available:
        calls["x[index]"] = available["x[index]"]

    def create_backward_run(call: Call) -> Run:
        return partial(torch.autograd.grad, call.fn(*call.args), table, grad_output, retain_graph=True)

    def create_liger_run() -> Run:
        from liger_kernel.ops.experimental.embedding import LigerEmbeddingFunction

        return create_backward_run(Call(LigerEmbeddingFunction.apply, (table, index)))

    def create_flag_gems_run() -> Run:
        from flag_gems.ops import embedding_backward

        return partial(embedding_backward, grad_output, index, row_count)

    def compute_expected() -> Tensor:
        return torch.zeros_like(table, dtype=torch.float64).index_add_(0, index, grad_output.double())

    libraries = [("Liger", "liger_kernel", create_liger_run), ("FlagGems", "flag_gems", create_flag_gems_run)]
    uses_libraries = suite == "gradient" and device.type == "cuda"
    third_party = {name: create for name, package, create in libraries if uses_libraries and find_spec(package)}
    implementations = {name: partial(create_backward_run, call) for name, call in calls.items()} | third_party
    return Workload(
        implementations, compute_expected, index.nbytes + grad_output.nbytes + table.nbytes, tuple(third_party)
    )


def _create_adjacency_matrix(rows: Tensor, columns: Tensor, node_count: int) -> Tensor:
    order = (rows * node_count + columns).argsort()
    row_offsets = torch.searchsorted(rows[order], torch.arange(node_count + 1, device=rows.device), out_int32=True)
    values = torch.ones(len(rows), device=rows.device)
    with warnings.catch_warnings(action="ignore"):  # "Sparse CSR tensor support is in beta state"
        return torch.sparse_csr_tensor(row_offsets, columns[order].int(), values, (node_count, node_count))


def build_gather_reduce(
    device: torch.device, node_count: int, edge_count: int, width: int, distribution: str, weighted: bool
) -> Workload:
    """Forward and backward, with plans. `distribution` applies to the destinations; the sources are uniform."""
    inputs = Inputs(device, edge_count, width, node_count, distribution=distribution, requires_grad=True)
    src, dst, x = inputs.source_index, inputs.destination_index, inputs.table.detach()
    inputs.edge_weight = torch.rand(edge_count, device=device, requires_grad=True)  # even if unused: same `grad_output`
    op = catalog.build_gather_reduce(inputs, "add", weighted, planned=True)
    (grad_output,) = _draw_grad_outputs(inputs, op)
    workload = _create_workload(op, {EAGER: "zeros_like"}, [grad_output])

    def create_cusparse_run() -> Run:
        forward, backward = (
            _create_adjacency_matrix(dst, src, node_count),
            _create_adjacency_matrix(src, dst, node_count),
        )
        return lambda: (forward @ x, backward @ grad_output)

    if device.type == "cuda" and not weighted:
        workload.implementations["cuSPARSE"], workload.third_party = create_cusparse_run, ("cuSPARSE",)
    return workload


def build_fuse(device: torch.device, name: str, shape: tuple[int, int], dtype: torch.dtype) -> Workload:
    """Forward and backward."""
    inputs = Inputs(device, *shape, dtype=dtype, requires_grad=True)
    op = fusion_cases.build_fuse(inputs, name)
    # PPO's gradient is discontinuous at bounds that round differently in float64. The CPU path rounds as eager does.
    upcast = name != "ppo" and device.type != "cpu"
    return _create_workload(op, grad_outputs=_draw_grad_outputs(inputs, op), upcast=upcast)


def build_ragged_sums(device: torch.device, shape: tuple[int, int], length_distribution: str) -> Workload:
    return _create_workload(fusion_cases.build_ragged_pair_sums(Inputs(device, *shape), length_distribution))


def build_edge_dots(device: torch.device, node_count: int, edge_count: int, width: int, distribution: str) -> Workload:
    """Forward and backward. `distribution` applies to the destinations; the sources are uniform."""
    inputs = Inputs(device, edge_count, width, node_count, distribution=distribution, requires_grad=True)
    inputs.index, _ = inputs.source_index, inputs.destination_index  # both are drawn before the table
    op = fusion_cases.build_edge_dots(inputs)
    return _create_workload(op, grad_outputs=_draw_grad_outputs(inputs, op))


def build_segment_sums(device: torch.device, segment_count: int, max_length: int) -> Workload:
    """Forward and backward."""
    inputs = Inputs(device, segment_count, max_length, requires_grad=True)
    op = fusion_cases.build_segment_sums(inputs)
    return _create_workload(op, grad_outputs=_draw_grad_outputs(inputs, op))


def build_column_arithmetic(device: torch.device, shape: tuple[int, int]) -> Workload:
    return _create_workload(fusion_cases.build_column_arithmetic(Inputs(device, *shape)), upcast=False)
