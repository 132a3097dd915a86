"""The `matrix` suite: each op through each entry point, on a pairwise-covering sample of sizes, layouts and dtypes."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import minigrad as mg
from minigrad.bench import catalog, fusion_cases
from minigrad.bench.catalog import EAGER, ORACLE, Call, OpCalls
from minigrad.bench.harness import MINIGRAD, Case, Run, Workload
from minigrad.bench.inputs import LAYOUTS, Inputs
from minigrad.bench.workloads import compile_call

MATRIX_SUITE, TINY_SUITE, SCALING_SUITE = "matrix", "matrix: tiny", "matrix: scaling"
TENTH_SIZE = "a tenth"  # in `SCALING_SUITE`, the name of minigrad's timing at a tenth of the size
ELEMENT_COUNTS = {"tiny": 2**10, "mid": 2**21, "large": 2**25}
SCALING_BASE_ELEMENT_COUNT = 2**23
MAX_INDEX_COUNT = 2**22
WIDTHS = (1, 3, 4, 16, 43, 128, 257, 768, 1001)
ROWS_PER_INDEX = (1 / 64, 1 / 4, 2)
CANDIDATE_COUNT = 24
COMPILE_INTERVAL = 11  # one case in this many uses torch.compile, which takes several times as long as all the others

FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
NUMERIC_DTYPES = (*FLOAT_DTYPES, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
ALL_DTYPES = (*NUMERIC_DTYPES, torch.bool)
ONNX_DTYPES = (*FLOAT_DTYPES, torch.int32, torch.int64)


class MatrixOp(NamedTuple):
    """A catalog entry, and the configurations that it supports."""

    build: Callable[[Inputs], OpCalls]
    dtypes: Sequence[torch.dtype] = FLOAT_DTYPES
    baselines: Sequence[str] = (EAGER,)  # in float64, the first gives the expected result unless there is an `ORACLE`
    onnx_op: str | None = None
    onnx_reduction: str | None = None
    accelerated: bool = False  # whether `accelerate` overrides the first baseline
    indexed: bool = True
    supports_zipf: bool = True  # False where PyTorch uses compare-and-swap, in time quadratic in the duplicates
    differentiable: bool = True
    fused: bool = False


def _define_row_gather(
    api: str, dtypes: Sequence[torch.dtype], first: str = "index_select", **options: Any
) -> MatrixOp:
    baselines = tuple(dict.fromkeys([first, "index_select", "F.embedding", "x[index]"]))
    return MatrixOp(partial(catalog.build_row_gather, api=api), dtypes, baselines, **options)


def _define_scatter(build: Callable[..., OpCalls], reduce: str, onnx_op: str | None = None) -> MatrixOp:
    dtypes = {"none": ALL_DTYPES, "mul": FLOAT_DTYPES, "mean": FLOAT_DTYPES}.get(reduce, NUMERIC_DTYPES)
    baselines = {"none": ("index_put", "index_copy"), "add": ("index_add", "scatter_reduce")}.get(
        reduce, ("scatter_reduce",)
    )
    is_sum = reduce == "add"
    return MatrixOp(partial(build, reduce=reduce), dtypes, baselines, onnx_op, reduce, is_sum, supports_zipf=is_sum)


def _define_unindexed(build: Callable[[Inputs], OpCalls], dtypes: Sequence[torch.dtype], **options: Any) -> MatrixOp:
    return MatrixOp(build, dtypes, indexed=False, supports_zipf=False, **options)


def _define_elementwise(name: str, dtypes: Sequence[torch.dtype], onnx_op: str, *roles: str) -> MatrixOp:
    return _define_unindexed(partial(catalog.build_elementwise, name=name, roles=roles), dtypes, onnx_op=onnx_op)


def _build_middle_slice(inputs: Inputs) -> OpCalls:
    return catalog.build_slice_rows(inputs, inputs.count // 4, inputs.count // 2)


def _build_three_way_split(inputs: Inputs) -> OpCalls:
    dim, length = (1, inputs.width) if inputs.width >= 3 else (0, inputs.count)
    return catalog.build_split_rows(inputs, [length // 2, 1, length - length // 2 - 1], dim)


# The order of the ops and of their dtypes determines the seeded sample.
OPS = {
    "gather_rows": _define_row_gather("gather_rows", ALL_DTYPES, "x[index]", onnx_op="Gather", accelerated=True),
    "index_select": _define_row_gather("index_select", ALL_DTYPES, accelerated=True),
    "embedding": _define_row_gather("embedding", FLOAT_DTYPES, "F.embedding", accelerated=True),
    "nn.Embedding": _define_row_gather("nn.Embedding", FLOAT_DTYPES),
    "IndexPlan": _define_row_gather("IndexPlan", FLOAT_DTYPES),
    "gather_nd": MatrixOp(
        catalog.build_gather_nd,
        ALL_DTYPES,
        ("x[index]", "index_select"),
        "GatherND",
        accelerated=True,
        supports_zipf=False,
    ),
    "gather": MatrixOp(catalog.build_gather, ALL_DTYPES, onnx_op="GatherElements", accelerated=True),
    "scatter_add": MatrixOp(
        catalog.build_scatter_add, NUMERIC_DTYPES, onnx_op="ScatterElements", onnx_reduction="add", accelerated=True
    ),
    "index_add": MatrixOp(catalog.build_index_add, NUMERIC_DTYPES, ("index_add", "scatter_reduce"), accelerated=True),
    **{
        f"scatter_rows {reduce}": _define_scatter(catalog.build_scatter_rows, reduce)
        for reduce in ("none", "add", "mul", "min", "mean")
    },
    **{
        f"scatter_nd {reduce}": _define_scatter(catalog.build_scatter_nd, reduce, "ScatterND")
        for reduce in ("none", "add", "max")
    },
    "gather_reduce weighted": MatrixOp(partial(catalog.build_gather_reduce, reduce="add", weighted=True)),
    "gather_reduce mean with plans": MatrixOp(partial(catalog.build_gather_reduce, reduce="mean", planned=True)),
    "gather_reduce max": MatrixOp(partial(catalog.build_gather_reduce, reduce="max"), supports_zipf=False),
    **{
        f"nn.EmbeddingBag {mode}": MatrixOp(partial(catalog.build_embedding_bag_module, mode=mode))
        for mode in ("sum", "mean", "max")
    },
    "slice_rows": _define_unindexed(_build_middle_slice, ALL_DTYPES),
    "split_rows": _define_unindexed(_build_three_way_split, ALL_DTYPES),
    "relu": _define_elementwise("relu", NUMERIC_DTYPES, "Relu", "x"),
    "nn.ReLU": _define_unindexed(catalog.build_relu_module, FLOAT_DTYPES),
    "abs": _define_elementwise("abs", NUMERIC_DTYPES, "Abs", "x"),
    "sign": _define_elementwise("sign", NUMERIC_DTYPES, "Sign", "x")._replace(differentiable=False),
    "minimum": _define_elementwise("minimum", ALL_DTYPES, "Min", "x", "y"),
    "minimum with a column": _define_elementwise("minimum", ALL_DTYPES, "Min", "x", "column"),
    "maximum with a row": _define_elementwise("maximum", ALL_DTYPES, "Max", "x", "row"),
    "clamp": _define_unindexed(partial(catalog.build_clamp, tensor_bounds=True), NUMERIC_DTYPES, onnx_op="Clip"),
    "where": _define_elementwise("where", ALL_DTYPES, "Where", "mask", "x", "y"),
    "select_argmax": _define_unindexed(catalog.build_select_argmax, NUMERIC_DTYPES),
    **{
        f"fuse {name}": _define_unindexed(
            partial(fusion_cases.build_fuse, name=name),
            FLOAT_DTYPES,
            baselines=(EAGER, fusion_cases.NATIVE),
            fused=True,
        )
        for name in ("huber", "gelu", "norm", "softmax")
    },
    "sapply edge dots": MatrixOp(fusion_cases.build_edge_dots, fused=True),
    "sapply ragged sums": _define_unindexed(fusion_cases.build_ragged_sums, FLOAT_DTYPES, fused=True),
}


class Config(NamedTuple):
    op_name: str
    entry_point: str  # "eager", "captured", "accelerate", "compiled" or "ONNX"
    requires_grad: bool
    size: str  # a key of `ELEMENT_COUNTS`
    width: int
    layout: str
    dtype: torch.dtype
    distribution: str
    rows_per_index: float


def _draw_config(op_name: str, compiled: bool, rng: random.Random) -> Config:
    op, size = OPS[op_name], rng.choice(["tiny", "mid", "mid", "large", "large"])
    requires_grad = op.differentiable and rng.random() < 0.5
    dtype = rng.choice(FLOAT_DTYPES if requires_grad else op.dtypes)
    supports_onnx = op.onnx_op is not None and dtype in ONNX_DTYPES
    entry_points = ["eager", "eager", "captured", *["accelerate"] * op.accelerated, *["ONNX"] * supports_onnx]
    width = rng.choice([width for width in WIDTHS if width >= 16 or not op.fused])
    distribution = rng.choice(["uniform", "zipf"]) if op.supports_zipf and dtype in FLOAT_DTYPES else "uniform"
    entry_point = "compiled" if compiled else rng.choice(entry_points)
    rows_per_index = rng.choice(ROWS_PER_INDEX) if op.indexed else 1
    layout = rng.choice(LAYOUTS)
    return Config(op_name, entry_point, requires_grad, size, width, layout, dtype, distribution, rows_per_index)


def sample_configs(seed: int, count: int, compile: bool) -> Iterator[Config]:
    """Cycle through the ops. For each, yield the random candidate that covers the most new pairs of field values."""
    rng, covered_pairs = random.Random(seed), set[Any]()

    def find_new_pairs(config: Config) -> set[Any]:
        return set(itertools.combinations(enumerate(config), 2)) - covered_pairs

    for case_index, op_name in zip(range(count), itertools.cycle(OPS)):
        compiled = compile and case_index % COMPILE_INTERVAL == 0
        candidates = (_draw_config(op_name, compiled, rng) for _ in range(CANDIDATE_COUNT))
        config = max(candidates, key=lambda candidate: len(find_new_pairs(candidate)))
        covered_pairs |= find_new_pairs(config)
        yield config


def _load_onnx_op(op_name: str, tensors: Sequence[Tensor], device: torch.device) -> Call:
    """Return the call of a single-node ONNX model on `tensors`."""
    from onnx import helper
    from onnx_ir.tensor_adapters import from_torch_dtype

    op = OPS[op_name]
    assert op.onnx_op
    inputs = [helper.make_tensor_value_info(f"x{i}", from_torch_dtype(x.dtype), x.shape) for i, x in enumerate(tensors)]
    # `make_node` omits an attribute whose value is None.
    node = helper.make_node(op.onnx_op, [x.name for x in inputs], ["y"], reduction=op.onnx_reduction)
    graph = helper.make_graph([node], op_name, inputs, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
    return Call(mg.load_onnx(model, device), tuple(tensors))


class _Instance(NamedTuple):
    """An op's calls on the seeded inputs of one configuration."""

    minigrad: Call
    baselines: list[Call]
    oracle: Call
    create_run: Callable[[Call], Run]
    byte_count: int  # of the inputs, the outputs and their gradients


def _instantiate_op(config: Config, count: int, device: torch.device, upcast: bool = False) -> _Instance:
    torch.manual_seed(0)
    op, row_count = OPS[config.op_name], _compute_row_count(config, count)
    options = config.dtype, config.distribution, config.requires_grad, config.layout
    inputs = Inputs(device, count, config.width, row_count, *options, as_parameters=True, upcast=upcast)
    calls = op.build(inputs).calls
    baselines = [calls[name] for name in op.baselines if name in calls]
    outputs = baselines[0].compute_outputs()
    grad_outputs = [inputs.draw_values(*output.shape) for output in outputs] if config.requires_grad else []
    arguments = {*calls[MINIGRAD].tensors, *baselines[0].tensors}
    byte_count = sum(x.nbytes for x in (*arguments, *outputs, *grad_outputs, *inputs.leaves))
    create_run = partial(Call.create_run, leaves=inputs.leaves, grad_outputs=grad_outputs)
    return _Instance(calls[MINIGRAD], baselines, calls.get(ORACLE, baselines[0]), create_run, byte_count)


def build_workload(device: torch.device, config: Config, count: int) -> Workload:
    """A captured call reads its inputs in place, as it would a module's weights. Its outputs are copied."""
    instance, entry_point = _instantiate_op(config, count, device), config.entry_point

    def create_minigrad_run() -> Run:
        call = instance.baselines[0] if entry_point == "accelerate" else instance.minigrad
        if entry_point == "ONNX":
            call = _load_onnx_op(config.op_name, call.tensors, device)
        elif entry_point == "compiled":
            call = compile_call(call, wrap=True)
        run = instance.create_run(call)
        return mg.capture(run) if entry_point == "captured" else run

    def compute_expected() -> Any:
        # On the CPU, fused functions and `accelerate` run eager PyTorch, and round as it does.
        upcast = device.type != "cpu" or not (OPS[config.op_name].fused or entry_point == "accelerate")
        reference = _instantiate_op(config, count, device, upcast)
        return reference.create_run(reference.oracle)()

    baselines = {
        f"eager {number}": partial(instance.create_run, call) for number, call in enumerate(instance.baselines, 1)
    }
    return Workload(
        {MINIGRAD: create_minigrad_run, **baselines},
        compute_expected,
        instance.byte_count,
        context=mg.accelerate if entry_point == "accelerate" else nullcontext,
        warmup_call_count=0 if entry_point == "eager" else 2,
    )


def _build_scaling_workload(device: torch.device, config: Config, count: int) -> Workload:
    workload = build_workload(device, config, 10 * count)
    workload.implementations[TENTH_SIZE] = build_workload(device, config, count).implementations[MINIGRAD]
    workload.third_party = (TENTH_SIZE,)
    return workload


def _compute_row_count(config: Config, count: int) -> int:
    return max(int(count * config.rows_per_index), 8)


def _format_case_name(config: Config, count: int) -> str:
    dtype, rows = str(config.dtype).removeprefix("torch."), f"{count:,}"
    if OPS[config.op_name].indexed:
        rows += f" {config.distribution} of {_compute_row_count(config, count):,}"
    passes = " and backward" if config.requires_grad else ""
    return f"{config.op_name}{passes}, {config.entry_point}, {rows} x {config.width:,} {dtype}, {config.layout}"


def generate_cases(shrink: int, seed: int, case_count: int, compile: bool) -> Iterator[Case]:
    """Yield `case_count` sampled cases, then a scaling case for each of the first `case_count` ops."""
    for config in sample_configs(seed, case_count, compile):
        is_tiny = config.size == "tiny"
        count = max(min(ELEMENT_COUNTS[config.size] // config.width, MAX_INDEX_COUNT) // (1 if is_tiny else shrink), 8)
        yield Case(
            TINY_SUITE if is_tiny else MATRIX_SUITE, _format_case_name(config, count), build_workload, (config, count)
        )
    for op_name, op in itertools.islice(OPS.items(), case_count):
        config = Config(op_name, "eager", op.differentiable, "large", 128, "dense", torch.float32, "uniform", 1 / 4)
        count = max(SCALING_BASE_ELEMENT_COUNT // config.width // shrink, 8)
        yield Case(SCALING_SUITE, _format_case_name(config, 10 * count), _build_scaling_workload, (config, count))
