"""Tile configurations of `matmul_kernel`, selected from sizes alone. The thresholds come from a sweep on an H100."""

from typing import NamedTuple

from minigrad.kernels.matmul.geometry import MatmulGeometry
from minigrad.kernels.runtime.launch import cdiv, next_power_of_two

SM_COUNT, MAX_NUM_STAGES = 132, 6
LARGE_M, LARGE_N = 1024, 8192
SMALL_K, LARGE_K, VERY_LARGE_K = 256, 512, 2048


class TileConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int = 1
    num_stages: int = 1
    num_warps: int = 4


# For problems with at least one program per SM.
DEFAULT_CONFIG = TileConfig(64, 128, 64, 3)
LARGE_N_CONFIG = TileConfig(128, 128, 64, 3)
N64_CONFIG = TileConfig(128, 64, 64, 3)
N32_CONFIG = TileConfig(128, 32, 32, 3)
SMALL_K_CONFIG = TileConfig(128, 64, 32, 3)
# Smaller problems are limited by each program's loads, so the tile shrinks until the grid has this many programs.
MIN_PROGRAM_COUNTS = {TileConfig(64, 64, 64, 4): 98, TileConfig(64, 32, 128, 4): 66, TileConfig(64, 16, 128, 4): 48}
SMALLEST_CONFIG = TileConfig(16, 16, 256, 4, 2)
CONFIGS = (LARGE_N_CONFIG, DEFAULT_CONFIG, SMALL_K_CONFIG, N64_CONFIG, N32_CONFIG, SMALLEST_CONFIG, *MIN_PROGRAM_COUNTS)


def _count_programs(geometry: MatmulGeometry, problem_count: int, config: TileConfig) -> int:
    return cdiv(geometry.m, config.block_m) * cdiv(geometry.n, config.block_n) * problem_count


def select_tile_config(geometry: MatmulGeometry, problem_count: int) -> TileConfig:
    """Return the configuration for one launch that computes `problem_count` problems of this geometry."""
    n, k = geometry.n, geometry.k
    if geometry.is_depthwise:
        block_n = min(next_power_of_two(n), 64)
        return TileConfig(1024 // block_n, block_n)
    if _count_programs(geometry, problem_count, DEFAULT_CONFIG) >= SM_COUNT:
        if n <= 32:
            return N32_CONFIG
        if k < SMALL_K:
            return SMALL_K_CONFIG
        return N64_CONFIG if n <= 64 else LARGE_N_CONFIG if n >= LARGE_N else DEFAULT_CONFIG
    config = _select_small_config(geometry, problem_count)
    return config._replace(num_stages=MAX_NUM_STAGES) if k > (config.num_stages - 1) * config.block_k else config


def _select_small_config(geometry: MatmulGeometry, problem_count: int) -> TileConfig:
    for config, min_count in MIN_PROGRAM_COUNTS.items():
        required_count = 2 * min_count if geometry.k >= VERY_LARGE_K and config.block_n == 16 else min_count
        has_enough_programs = _count_programs(geometry, problem_count, config) >= required_count
        if has_enough_programs and config.block_n < 2 * max(geometry.n, 16):
            return config
    return SMALLEST_CONFIG


def is_faster_than_library(geometry: MatmulGeometry) -> bool:
    """Return whether `matmul_kernel` is faster than PyTorch's op followed by a separate kernel for the epilogue.

    cuBLAS is faster on large matrices, unless `n` is not a multiple of 8.
    """
    is_matrix = geometry.n_dim == len(geometry.output_shape) - 1
    is_large = geometry.m >= LARGE_M and geometry.k >= LARGE_K
    return geometry.n > 1 and not (is_matrix and is_large and geometry.n % 8 == 0)
