"""The cases of every suite but `matrix`."""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

from minigrad.bench import workloads
from minigrad.bench.fusion_cases import FUSE_SUITE_FUNCTIONS
from minigrad.bench.harness import Case

SUITES = (
    "gather",
    "elementwise",
    "gradient",
    "plan",
    "scatter",
    "graph",
    "other",
    "host",
    "sweep",
    "fuse",
    "fuse-small",
    "sapply",
    "matrix",
)
K, M = 2**10, 2**20
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
MAX_SWEEP_ELEMENT_COUNT = 2**28  # in a table or in its gathered rows


class GatherConfig(NamedTuple):
    row_count: int
    index_count: int
    width: int
    dtype: torch.dtype
    distribution: str = "uniform"


_DTYPE_NAMES = {F32: "f32", F16: "f16", BF16: "bf16"}
_GATHERS = [
    GatherConfig(4 * M, 4 * M, 3, F32),
    GatherConfig(4 * M, 4 * M, 16, F32),
    GatherConfig(M, M, 43, F32),
    GatherConfig(M, M, 128, BF16),
    GatherConfig(50_257, 64 * K, 768, BF16),
    GatherConfig(128_256, 16 * K, 4096, BF16),
]
# The number of index tuples, the table's shape, and the length of a tuple.
_ND_CONFIGS = [(4 * M, (256, 256, 256), 3), (M, (512, 512, 64), 2), (64 * K, (64, 2048, 256), 2)]
_GRADIENTS = [
    config._replace(distribution=distribution)
    for config in [
        GatherConfig(M, M, 16, F32),
        GatherConfig(169_343, 1_166_243, 128, F32),
        GatherConfig(M, M, 128, BF16),
        GatherConfig(50_257, 64 * K, 768, BF16),
        GatherConfig(128_256, 16 * K, 4096, BF16),
    ]
    for distribution in ("uniform", "zipf")
] + [GatherConfig(8, M, 64, F32)]


def _format_count(count: int) -> str:
    return f"{count // M}M" if count % M == 0 else f"{count // K}K" if count % K == 0 else f"{count:,}"


def _format_tensor(*shape: int, dtype: torch.dtype = F32) -> str:
    return f"{' x '.join(map(_format_count, shape))} {_DTYPE_NAMES[dtype]}"


def _sample_sweep(seed: int, count: int) -> Iterator[GatherConfig]:
    """Yield `count` configurations with log-uniform sizes. Half of the widths are rounded to powers of two."""
    rng = random.Random(seed)
    while count:
        index_count, row_count, width = (round(2 ** rng.uniform(*bounds)) for bounds in ((8, 24), (3, 22), (0, 13)))
        width = 2 ** round(math.log2(width)) if rng.random() < 0.5 else width
        if max(index_count, row_count) * width <= MAX_SWEEP_ELEMENT_COUNT:
            distribution = ("uniform", "zipf", "sorted", "equal")[count % 4]
            yield GatherConfig(row_count, index_count, width, rng.choice([F32, F16, BF16]), distribution)
            count -= 1


def _create_elementwise_case(
    suite: str, op_name: str, shape: tuple[int, int], dtype: torch.dtype, *other_roles: str
) -> Case:
    roles, shapes = ("x", *other_roles), {"x": shape, "y": shape, "row": shape[1:], "column": (shape[0], 1)}
    name = f"{op_name} {', '.join(_format_tensor(*shapes[role], dtype=dtype) for role in roles)}"
    return Case(suite, name, workloads.build_elementwise, (op_name, shape, dtype, roles))


def generate_cases(shrink: int, seed: int, sweep_count: int) -> Iterator[Case]:
    """Yield the cases, with the numbers of rows and indices divided by `shrink`."""

    def shrink_size(size: int) -> int:
        return max(size // shrink, min(size, 8))

    def create_gather_case(suite: str, config: GatherConfig) -> Case:
        count, row_count = shrink_size(config.index_count), shrink_size(config.row_count)
        name = f"gather {_format_count(count)} of {_format_tensor(row_count, config.width, dtype=config.dtype)}"
        return Case(suite, name, workloads.build_gather_rows, (count, row_count, config.width, config.dtype))

    def create_gradient_case(suite: str, config: GatherConfig) -> Case:
        config = config._replace(row_count=shrink_size(config.row_count), index_count=shrink_size(config.index_count))
        table = _format_tensor(config.row_count, config.width, dtype=config.dtype)
        name = f"{_format_count(config.index_count)} {config.distribution} into {table}"
        return Case(suite, name, workloads.build_gather_gradient, (*config, suite))

    yield from (create_gather_case("gather", config) for config in _GATHERS)
    for count, (row_count, *inner_shape), tuple_length in _ND_CONFIGS:
        count, nd_shape = shrink_size(count), (shrink_size(row_count), *inner_shape)
        table, args = _format_tensor(*nd_shape), (count, nd_shape, tuple_length)
        yield Case("gather", f"gather_nd {_format_count(count)} of {table}", workloads.build_gather_nd, args)
        for reduce in ("none", "add", "max"):
            name = f"{reduce} {_format_count(count)} into {table}"
            yield Case("scatter", name, workloads.build_scatter_nd, (*args, reduce))

    large_shape = (shrink_size(16 * K), 4096)
    large_tensor, quarter = _format_tensor(*large_shape), large_shape[0] // 4
    yield _create_elementwise_case("elementwise", "relu", large_shape, F32)
    yield _create_elementwise_case("elementwise", "abs", large_shape, F32)
    yield _create_elementwise_case("elementwise", "minimum", large_shape, F32, "y")
    yield _create_elementwise_case("elementwise", "maximum", large_shape, F32, "row")
    yield Case(
        "elementwise", f"four slices of {large_tensor}", workloads.build_split_rows, (large_shape, [quarter] * 4, 0)
    )

    for config in _GRADIENTS:
        yield create_gradient_case("gradient", config)
        if config.width * config.dtype.itemsize >= 256:
            yield create_gradient_case("plan", config)

    node_count, edge_count = shrink_size(169_343), shrink_size(1_166_243)
    for distribution in ("uniform", "zipf"):
        name = f"{_format_count(edge_count)} {distribution} edges, {_format_tensor(node_count, 128)}"
        graph = node_count, edge_count, 128, distribution
        yield Case("graph", name, workloads.build_gather_reduce, (*graph, False))
        yield Case("other", f"{name}, weighted", workloads.build_gather_reduce, (*graph, True))

    odd_shape, packed_shape = (shrink_size(30_001), 1001), (shrink_size(M), 42)
    yield create_gather_case("other", GatherConfig(100_000, 30_000, 257, F16))
    yield create_gather_case("other", GatherConfig(30_522, 4096, 384, F32))
    yield _create_elementwise_case("other", "relu", odd_shape, BF16)
    yield _create_elementwise_case("other", "minimum", odd_shape, F16, "column")
    yield _create_elementwise_case("other", "abs", (shrink_size(256), 1024), F32)
    yield Case("other", f"one slice of {large_tensor}", workloads.build_slice_rows, (large_shape, quarter, quarter))
    name = f"five fields of {_format_tensor(*packed_shape)}"
    yield Case("other", name, workloads.build_split_rows, (packed_shape, [17, 6, 1, 17, 1], 1))

    for name in workloads.HOST_OPS:
        yield Case("host", name, workloads.build_small_call, (name, False))
        yield Case("host", f"{name}, with grad", workloads.build_small_call, (name, True))

    for suite, shape in (("fuse", large_shape), ("fuse-small", (16, 256))):
        for name in FUSE_SUITE_FUNCTIONS:
            yield Case(suite, f"{name} {_format_tensor(*shape)}", workloads.build_fuse, (name, shape, F32))
    for name, shape, dtype in [
        ("softmax", odd_shape, F32),
        ("gelu", large_shape, BF16),
        ("norm", (shrink_size(128 * K), 768), BF16),
        ("loss", large_shape, F32),
    ]:
        yield Case(
            "other", f"fused {name} {_format_tensor(*shape, dtype=dtype)}", workloads.build_fuse, (name, shape, dtype)
        )

    item_count = shrink_size(64 * K)
    for distribution in ("uniform", "heavy-tailed"):
        name = f"ragged sums, {distribution}, {_format_tensor(item_count, 2048)}"
        yield Case("sapply", name, workloads.build_ragged_sums, ((item_count, 2048), distribution))
    for distribution in ("uniform", "zipf"):
        name = f"edge dots, {_format_count(edge_count)} {distribution}, {_format_tensor(node_count, 128)}"
        yield Case("sapply", name, workloads.build_edge_dots, (node_count, edge_count, 128, distribution))
    yield Case(
        "other", f"sapply, {_format_count(item_count)} segments", workloads.build_segment_sums, (item_count, 256)
    )
    shape = (large_shape[0], 1000)
    yield Case("other", f"sapply, columns of {_format_tensor(*shape)}", workloads.build_column_arithmetic, (shape,))

    yield from (create_gradient_case("sweep", config) for config in _sample_sweep(seed, sweep_count))
