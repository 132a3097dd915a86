"""Each threshold and each precondition of `select_scatter_strategy`, from both sides."""

import pytest
import torch

from minigrad.kernels.indexing.scatter_strategy import ScatterStrategy, select_scatter_strategy

SORTED, OVERWRITE, PRIVATIZED = ScatterStrategy.SORTED, ScatterStrategy.OVERWRITE, ScatterStrategy.PRIVATIZED
ATOMIC, FIXED_POINT = ScatterStrategy.ATOMIC, ScatterStrategy.FIXED_POINT

DEFAULT_ARGUMENTS = {
    "reduce": "add",
    "index_count": 2**16,
    "row_count": 100,
    "width": 1,
    "dtype": torch.float32,
    "has_base": True,
    "include_base": True,
    "in_place": False,
    "can_prefill": True,
    "is_grouped": False,
}
# What each strategy needs beyond the defaults.
STRATEGY_ARGUMENTS = {
    OVERWRITE: {"reduce": "none"},
    PRIVATIZED: {},
    ATOMIC: {"reduce": "max"},
    FIXED_POINT: {"row_count": 10_000},
}


def select_with_overrides(strategy, **overrides):
    """Select the strategy for a scatter that `strategy` supports, after applying `overrides` to its arguments."""
    arguments = DEFAULT_ARGUMENTS | STRATEGY_ARGUMENTS[strategy] | overrides
    return select_scatter_strategy(**{"values_dtype": arguments["dtype"]} | arguments)


@pytest.mark.parametrize(
    ("strategy", "overrides", "parameter", "supported", "unsupported", "fallback"),
    [
        (OVERWRITE, {}, "index_count", 2**15 + 1, 2**15, SORTED),
        (OVERWRITE, {}, "row_count", 16 * 2**16, 16 * 2**16 + 1, SORTED),
        (PRIVATIZED, {}, "index_count", 1025, 1024, SORTED),
        (PRIVATIZED, {}, "width", 1, 0, SORTED),
        (PRIVATIZED, {}, "width", 32, 33, SORTED),
        (PRIVATIZED, {"width": 9}, "index_count", 2**16, 2**16 + 1, SORTED),
        (PRIVATIZED, {"index_count": 2**16 + 1}, "width", 8, 9, SORTED),
        (PRIVATIZED, {"width": 4}, "row_count", 2048, 2049, FIXED_POINT),
        (ATOMIC, {}, "index_count", 1025, 1024, SORTED),
        (ATOMIC, {}, "width", 1, 0, SORTED),
        (ATOMIC, {}, "width", 16, 17, SORTED),
        (ATOMIC, {"width": 9}, "index_count", 2**16, 2**16 + 1, SORTED),
        (ATOMIC, {"index_count": 2**16 + 1}, "width", 8, 9, SORTED),
        (FIXED_POINT, {}, "index_count", 1025, 1024, SORTED),
        (FIXED_POINT, {}, "width", 1, 0, SORTED),
        (FIXED_POINT, {}, "width", 16, 17, SORTED),
        (FIXED_POINT, {"width": 9}, "index_count", 2**16, 2**16 + 1, SORTED),
        (FIXED_POINT, {"index_count": 2**16 + 1}, "width", 8, 9, SORTED),
        (FIXED_POINT, {"index_count": 2000, "width": 2}, "row_count", 2**17 + 8000, 2**17 + 8001, SORTED),
        (FIXED_POINT, {"index_count": 2**20, "width": 2}, "row_count", 2**20, 2**20 + 1, SORTED),
        (FIXED_POINT, {}, "index_count", 2**30 - 1, 2**30, SORTED),
    ],
)
def test_size_thresholds(strategy, overrides, parameter, supported, unsupported, fallback):
    assert select_with_overrides(strategy, **overrides, **{parameter: supported}) is strategy
    assert select_with_overrides(strategy, **overrides, **{parameter: unsupported}) is fallback


@pytest.mark.parametrize("strategy", STRATEGY_ARGUMENTS)
@pytest.mark.parametrize(
    "overrides", [{"is_grouped": True}, {"include_base": False}, {"reduce": "mean"}, {"reduce": "mul"}], ids=str
)
def test_scatters_that_only_sorting_supports(strategy, overrides):
    assert select_with_overrides(strategy) is strategy
    assert select_with_overrides(strategy, **overrides) is SORTED


@pytest.mark.parametrize(
    ("strategy", "overrides", "expected"),
    [
        (OVERWRITE, {"in_place": True}, SORTED),
        (OVERWRITE, {"dtype": torch.bool, "width": 1000, "can_prefill": False}, OVERWRITE),
        (PRIVATIZED, {"in_place": True}, PRIVATIZED),
        (PRIVATIZED, {"dtype": torch.float64, "has_base": False, "can_prefill": False}, PRIVATIZED),
        (PRIVATIZED, {"dtype": torch.int32}, ATOMIC),
        (ATOMIC, {"in_place": True}, ATOMIC),
        (ATOMIC, {"reduce": "min", "dtype": torch.float64}, ATOMIC),
        (ATOMIC, {"reduce": "add", "dtype": torch.int64, "has_base": False}, ATOMIC),
        (ATOMIC, {"reduce": "add", "dtype": torch.int8}, SORTED),
        (ATOMIC, {"has_base": False}, SORTED),
        (ATOMIC, {"can_prefill": False}, SORTED),
        (ATOMIC, {"dtype": torch.float16}, SORTED),
        (ATOMIC, {"values_dtype": torch.float16}, SORTED),
        (FIXED_POINT, {"in_place": True}, FIXED_POINT),
        (FIXED_POINT, {"dtype": torch.bfloat16, "has_base": False, "can_prefill": False}, FIXED_POINT),
        (FIXED_POINT, {"dtype": torch.float64}, SORTED),
        (FIXED_POINT, {"values_dtype": torch.float64}, SORTED),
    ],
    ids=str,
)
def test_dtype_and_output_preconditions(strategy, overrides, expected):
    assert select_with_overrides(strategy, **overrides) is expected
