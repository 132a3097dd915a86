"""Arithmetic on the items of `sapply` gives the values of the Python loop, or an error."""

import operator
import random

import pytest
import torch

import minigrad as mg
from minigrad.fusion import intervals
from minigrad.kernels.runtime.index_errors import INTERPRETED

pytestmark = [pytest.mark.kernels, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # NumPy's, in the interpreter

EXACT = {
    "index arithmetic": (lambda i: i // 3 * 7 + i % 4 - abs(-i) + ~i + (i & 5) + (i | 9) + (i ^ -3), range(-20, 20)),
    "random number generator": (lambda i: (i * 1103515245 + 12345) % 2**31 * 48271 % (2**31 - 1), range(40)),
    "largest power": (lambda i: 2**i % 1000 + 2 ** (i % 63) // 2**50, range(63)),
    "float powers": (lambda i: 1 / 2.0**i + 2**-i, range(70)),
    "range that skips zero": (lambda i: 1 / (2 * i - 9) + 100 // (2 * i - 9), range(40)),
    "divisor that is never zero": (lambda i: 1 / (i - 2.5) + 7 % (i * i - 2), range(40)),
    "negative base": (lambda i: (i - 5.0) ** (i % 3 * 1.0), range(40)),
    "large integers": (lambda i: (i + 2**62) % 1000 + (i + 2**62 > 2**62 + 3) + (i + 2**62 > 0.5), range(40)),
    "list of items": (lambda i: i * i % 97 / (i - 1), [3 * 10**9, -5, 0] * 12),
    "mixed items": (lambda i: i * i + 1 / i, [3, -0.5] * 16),
}
INEXACT = {
    "power": (lambda i: 1 / 2**i, range(70)),
    "product with a number": (lambda i: i * 6364136223846793005 % 1000, range(40)),
    "product of items": (lambda i: i * i % 1000, range(2**32, 2**32 + 40)),
    "sum": (lambda i: (i // 1 + (2**63 - 5)) % 1000, range(40)),
    "difference": (lambda i: (-(2**63) + 5 - i) % 1000, range(40)),
    "negation": (lambda i: -i % 1000, [-(2**63)] * 40),
    "fixed power": (lambda i: i**3 % 1000, range(2**21, 2**21 + 40)),
    "shift": (lambda i: (1 << i) % 1000, range(70)),
    "large operand": (lambda i: i % 2**70, range(40)),
    "large range": (lambda i: i % 1000, range(2**63, 2**63 + 40)),
    "large list element": (lambda i: i % 1000, [2**70] * 40),
    "quotient": (lambda i: (i + 2**53) / 3 % 8, range(40)),
    "comparison with a float": (lambda i: i + 2**53 > 2.0**53, range(40)),
    "mixed items": (lambda i: i * i % 10, [2**30 + 1, 0.5] * 20),
    "exponents of both signs": (lambda i: 3 ** (i - 1) % 10, range(39)),
}
INVALID = {
    "division": (lambda i: 1 / i, ZeroDivisionError, "by zero"),
    "floor division": (lambda i: 1 // (i % 3), ZeroDivisionError, "by zero"),
    "remainder": (lambda i: i % 0, ZeroDivisionError, "by zero"),
    "float division": (lambda i: 1.0 / (i - 2.0), ZeroDivisionError, "by zero"),
    "zero base": (lambda i: i**-1, ZeroDivisionError, "negative power"),
    "float overflow": (lambda i: 1e30**i, OverflowError, "overflows float64"),
}


def apply_to_ones(expression, items, device):
    return mg.sapply(lambda i, one: one * expression(i), items, torch.ones((), dtype=torch.float64, device=device))


@pytest.mark.parametrize("name", EXACT)
def test_exact_arithmetic_equals_python(name, device):
    expression, items = EXACT[name]
    expected = torch.tensor([expression(i) for i in items], dtype=torch.float64)
    torch.testing.assert_close(apply_to_ones(expression, items, device).cpu(), expected, rtol=1e-15, atol=0)


@pytest.mark.parametrize("name", INEXACT)
def test_inexact_integers_raise_on_kernels_and_are_exact_on_the_cpu(name, device):
    expression, items = INEXACT[name]
    if INTERPRETED or device.type == "cuda":
        with pytest.raises(mg.FusionError, match=r"may exceed 2\*\*|shift"):
            apply_to_ones(expression, items, device)
    else:
        assert apply_to_ones(expression, items, device).tolist() == [expression(i) for i in items]


@pytest.mark.parametrize("name", INVALID)
def test_arithmetic_errors_are_raised(name, device):
    expression, python_error, message = INVALID[name]
    on_kernels = INTERPRETED or device.type == "cuda"
    expected = (mg.FusionError, IndexError) if on_kernels else python_error
    with mg.checked(), pytest.raises(expected, match=message if on_kernels else None):
        apply_to_ones(expression, range(40), device)


def test_complex_power_and_zero_length_divisor_raise_index_errors(kernel_device):
    with mg.checked(), pytest.raises(IndexError, match="fractional power"):
        apply_to_ones(lambda i: (i - 2) ** 0.5, range(4), kernel_device)
    with mg.checked(), pytest.raises(IndexError, match="by zero"):
        mg.sapply(lambda i, x: x[i] * (1 / x[:i].shape[0]), range(4), torch.ones(4, device=kernel_device))


def test_each_call_is_checked_with_its_own_numbers(kernel_device):
    assert apply_to_ones(lambda i: i * i * 5, [1, 2], kernel_device).tolist() == [5, 20]
    for expression, items in [(lambda i: i * i * 2**62, [1, 2]), (lambda i: i * i * 5, [1, 2**31])]:
        with pytest.raises(mg.FusionError, match="may exceed"):
            apply_to_ones(expression, items, kernel_device)


@pytest.mark.parametrize("name", "add sub mul truediv floordiv mod pow and_ or_ xor neg abs invert".split())
def test_intervals_enclose_every_result(name):
    function, generator, checked_count = getattr(operator, name), random.Random(name), 0
    for _ in range(300):
        scales = [generator.choice([1, 0.5]) for _ in range(1 if name in ("neg", "abs", "invert") else 2)]
        columns = [sorted(generator.randint(-9, 9) * scale for _ in range(4)) for scale in scales]
        dtypes = [torch.int64 if scale == 1 else torch.float64 for scale in scales]
        operands = [intervals.enclose_numbers(x, t, t == torch.int64) for x, t in zip(columns, dtypes, strict=True)]
        for numbers in zip(*[generator.sample(column, 4) for column in columns], strict=True):
            try:
                result = function(*numbers)
            except (TypeError, ZeroDivisionError):
                continue
            dtype = torch.int64 if type(result) is int else torch.float64
            interval, errors = intervals.analyze_operation(function, dtype, *operands)
            assert (
                intervals.NEGATIVE_BASE in errors
                if type(result) is complex
                else interval.low <= result <= interval.high
            )
            checked_count += 1
    assert checked_count > 100
