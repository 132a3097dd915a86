"""The representation of a tensor during tracing, with its elementwise ops, reductions and factories."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from minigrad.fusion.errors import raise_unsupported
from minigrad.fusion.intervals import Interval, check_exact
from minigrad.fusion.scalar_ops import convert_dtype, make_call
from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.formulas import promote_dtypes
from minigrad.kernels.codegen.ir import Node, get_compute_dtype, make_primitive
from minigrad.kernels.runtime.address import wrap_dim

Dims = tuple[Node | None, ...]  # an axis for each dimension, or None for one of size 1

RAGGED = "ragged"  # in a shape, the size of a dimension whose length depends on the data
UNBOUNDED_LIMIT = 2**40  # the limit of a ragged axis that no tensor bounds
NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_SUPPORTED_DTYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool, torch.uint8}
_SUPPORTED_DTYPES |= {torch.int8, torch.int16, torch.int32, torch.int64}
# These ops keep the precision of a Python number. All others first round it to the dtype of a 16-bit tensor operand.
_FULL_PRECISION_OPS = set("add sub mul div truediv true_divide pow multiply divide subtract lerp".split())


class AffineForm(NamedTuple):
    """The integer `start + step * k`, where `k` is the index on the item axis."""

    item_axis: Node
    start: int
    step: int


class Value:
    """A traced tensor or Python number.

    Attributes:
        node: The scalar expression for one element, over the axes in `dims`.
        dims: An axis for each dimension, or None for a dimension of size 1.
        dtype: The dtype in eager PyTorch. `node` holds 16-bit floats in float32.
        is_weak: Whether it is a Python number, which takes a tensor operand's dtype in type promotion.
        affine: Its affine form, if it is an affine function of the item of a range.
        interval: Its bounds, if they are the same on every call.
    """

    __slots__ = ("affine", "dims", "dtype", "interval", "is_weak", "node")

    def __init__(self, node: Node, dims: Dims, dtype: torch.dtype, is_weak: bool = False) -> None:
        self.node, self.dims, self.dtype, self.is_weak = node, dims, dtype, is_weak
        self.affine: AffineForm | None = None
        self.interval: Interval | None = None

    def get_shape(self) -> list[Any]:
        return [1 if axis is None else RAGGED if axis.args else axis.detail.limit for axis in self.dims]

    def get_node_at(self, indices: Sequence[Node | None]) -> Node:
        """Return `node` with `indices` substituted for the axes of the trailing dimensions."""
        pairs = zip(reversed(self.dims), reversed(indices), strict=False)
        return ir.substitute_axes(self.node, {axis: new for axis, new in pairs if axis and new})


def make_dims(shape: Sequence[int]) -> Dims:
    return tuple(None if n == 1 else ir.make_axis(d, n) for d, n in enumerate(shape))


def get_indices(dims: Dims) -> tuple[Node, ...]:
    """Return the index node of each dimension: its axis, or 0 if its size is 1."""
    return tuple(axis or ir.make_size(0) for axis in dims)


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in _SUPPORTED_DTYPES:
        raise_unsupported(f"a tensor of {dtype}", "Use floats of 16 to 64 bits, signed integers, uint8 or bool.")


def make_input(buffer_index: int, shape: Sequence[int], dtype: torch.dtype) -> Value:
    _check_dtype(dtype)
    return Value(ir.make_load(buffer_index, get_indices(dims := make_dims(shape)), dtype), dims, dtype)


def make_number_argument(number_index: int, number_type: type) -> Value:
    """Return the weak value of a Python number that is passed to the kernel on each call."""
    return Value(ir.make_number(number_index, NUMBER_DTYPES[number_type]), (), NUMBER_DTYPES[number_type], is_weak=True)


def as_value(x: Any) -> Value:
    """Return `x` if it is a Value, and a weak constant if it is a Python number."""
    if isinstance(x, Value):
        return x
    if type(x) not in NUMBER_DTYPES:
        raise_unsupported(
            f"a {type(x).__name__} of computed values", "Return the values as a tuple, or combine them one by one."
        )
    return Value(ir.make_constant(x, NUMBER_DTYPES[type(x)]), (), NUMBER_DTYPES[type(x)], is_weak=True)


def make_affine_value(item_axis: Node, start: int, step: int) -> Value:
    last = start + step * (item_axis.detail.limit - 1)
    check_exact(max(abs(start), abs(step), abs(last)))
    start_node, step_node = (ir.make_constant(n, torch.int64) for n in (start, step))
    offset = make_primitive("mul", ir.make_cast(item_axis, torch.int64), step_node)
    value = Value(make_primitive("add", start_node, offset), (), torch.int64, is_weak=True)
    value.affine = AffineForm(item_axis, start, step) if step else None
    value.interval = Interval(min(start, last), max(start, last), torch.int64)
    return value


def get_integer_bounds(x: Any) -> tuple[int, int] | None:
    """Return the minimum and maximum of the integer `x`, if it is a constant or affine in the item."""
    if isinstance(x, int):
        return x, x
    return x.interval[:2] if x.affine else None


def _broadcast_axes(a: Node | None, b: Node | None, values: Sequence[Value]) -> Node | None:
    """Return the axis that `a` and `b` broadcast to. Ragged lengths are compared at run time."""
    if a is None or b is None:
        return a or b
    if not a.args and not b.args and a.detail.limit != b.detail.limit:
        raise RuntimeError(f"shapes {' and '.join(str(v.get_shape()) for v in values if v.dims)} do not broadcast")
    length, other_length = ir.get_axis_length(a), ir.get_axis_length(b)
    if length is not other_length:
        unequal = make_primitive("ne", length, other_length)
        length = ir.make_check(length, unequal, "lengths {} and {} of one item differ", length, other_length)
    elif a.detail.limit <= b.detail.limit:
        return a
    return ir.make_axis(
        a.detail.order, min(a.detail.limit, b.detail.limit), a.detail.typical or b.detail.typical, length
    )


def broadcast_dims(values: Sequence[Value]) -> Dims:
    rank, dims = max(len(value.dims) for value in values), []
    by_descending_axis_count = sorted(values, key=lambda value: -sum(map(bool, value.dims)))
    for d in range(-rank, 0):
        axes = [value.dims[d] for value in by_descending_axis_count if len(value.dims) >= -d]
        dims.append(reduce(lambda a, b: _broadcast_axes(a, b, values), axes))
    return make_orders_distinct(dims)


def make_orders_distinct(dims: Sequence[Node | None]) -> Dims:
    """Return axes of the same lengths as `dims`, renumbered if two have the same `order`."""
    orders = [axis.detail.order for axis in dims if axis]
    if len(set(orders)) == len(orders):
        return tuple(dims)
    return tuple(axis and ir.make_node("axis", axis.args, axis.detail._replace(order=d)) for d, axis in enumerate(dims))


def _make_sample(x: Any, size: int) -> Any:
    """Return a real operand with the rank and dtype of `x`, and `size` elements in each dimension."""
    if not isinstance(x, Value):
        return x
    if x.is_weak:
        return next(number_type(1) for number_type, dtype in NUMBER_DTYPES.items() if dtype == x.dtype)
    device = "cuda" if torch.is_autocast_enabled("cuda") else "cpu"
    return torch.ones([size] * len(x.dims), dtype=x.dtype, device=device)


def infer_dtype(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any], size: int = 1) -> Any:
    """Run `function` on sample operands, so that PyTorch determines the result's dtype or raises its own error."""
    result = function(
        *[_make_sample(x, size) for x in args], **{name: _make_sample(x, size) for name, x in kwargs.items()}
    )
    if isinstance(result, tuple):
        raise_unsupported(
            f"this overload of {function.__name__}", "Compute it outside the function and pass the result in."
        )
    dtype = result.dtype if isinstance(result, Tensor) else NUMBER_DTYPES[type(result)]
    _check_dtype(dtype)
    return dtype


@lru_cache(maxsize=4096)
def _bind_arguments(function: Callable[..., Tensor], *specs: tuple[Any, ...]) -> Callable[..., Tensor]:
    """Return `function` as a function of its traced operands alone.

    Each of `specs` holds a keyword, or None for a positional argument, then the type and value if it is a constant.
    """

    def call_function(*operands: Tensor) -> Tensor:
        remaining = iter(operands)
        arguments = [(name, constant[1] if constant else next(remaining)) for name, *constant in specs]
        return function(*[x for name, x in arguments if name is None], **{name: x for name, x in arguments if name})

    return call_function


def _multiply_by_reciprocal(numerator: Tensor, x: Tensor) -> Tensor:
    return x.reciprocal() * numerator


def _prepare_integer_power(base: Value, exponent: Any) -> tuple[Value, Any]:
    """Return the operands of `int ** int`, which in Python is a float if `exponent` is negative.

    If the host cannot determine the sign, the kernel checks that `exponent` is not negative.
    """
    if not isinstance(exponent, Value):
        return base, exponent
    if bounds := get_integer_bounds(exponent):
        if bounds[0] < 0:
            base = Value(convert_dtype(base.node, torch.float64), (), torch.float64, is_weak=True)
        return base, exponent
    power = convert_dtype(exponent.node, torch.int64)
    negative = make_primitive("lt", power, ir.make_constant(0, torch.int64))
    checked = ir.make_check(power, negative, "an integer to the power {} needs a float as its base", power, power)
    return base, Value(ir.make_cast(checked, torch.int64), (), torch.int64, True)


def build_elementwise(
    function: Callable[..., Any], conditions: Sequence[int | str], *args: Any, **kwargs: Any
) -> Value:
    """Apply `function` with broadcasting and type promotion.

    `conditions` holds the indices and keywords of the arguments that are not promoted, such as the mask of `where`.
    """
    if function is operator.pow and all(as_value(x).is_weak and not as_value(x).dtype.is_floating_point for x in args):
        args = _prepare_integer_power(*args)
    arguments: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    values = [x for _, x in arguments if isinstance(x, Value)]
    # Python's operators on numbers return a number. PyTorch's functions always return a tensor.
    is_weak = all(value.is_weak for value in values) and function.__module__ == "_operator"
    dtype = infer_dtype(function, args, kwargs)
    promoted = [x for key, x in arguments if isinstance(x, Value) and key not in conditions]
    common_dtype = promote_dtypes([_make_sample(x, 1) for x in promoted]) if promoted else dtype
    if is_weak and common_dtype.is_floating_point:
        common_dtype = torch.float64
    common_dtype = common_dtype if dtype == torch.bool else dtype
    keeps_precision, dims = function.__name__ in _FULL_PRECISION_OPS, broadcast_dims(values)

    def convert_operand(key: int | str, x: Value) -> Node:
        if key in conditions or x.dtype == common_dtype:
            return x.get_node_at(dims)
        return convert_dtype(x.get_node_at(dims), get_compute_dtype(common_dtype) if keeps_precision else common_dtype)

    if function is operator.truediv and args[0].is_weak and not is_weak:
        function = _multiply_by_reciprocal  # PyTorch's implementation of number / tensor
    specs = [
        (key if isinstance(key, str) else None, *(() if isinstance(x, Value) else (type(x), x))) for key, x in arguments
    ]
    node = make_call(
        _bind_arguments(function, *specs), *[convert_operand(key, x) for key, x in arguments if isinstance(x, Value)]
    )
    return Value(convert_dtype(node, get_compute_dtype(dtype)), dims, dtype, is_weak)


def guard_number(x: Value, invalid: Value, message: str) -> Value:
    """Return the weak value `x`, with a run-time check that reports `message` for any item where `invalid` is true."""
    one = ir.make_size(1)
    valid = ir.make_cast(ir.make_check(one, invalid.node, message, one, one), torch.bool)
    return Value(make_call(torch.where, valid, x.node, ir.make_constant(0, x.dtype)), (), x.dtype, is_weak=True)


def cast_value(x: Value, dtype: torch.dtype) -> Value:
    return Value(x.node, x.dims, dtype) if dtype == x.dtype else round_value(x, dtype)


def round_value(x: Value, dtype: torch.dtype) -> Value:
    """Apply an explicit cast. It rounds even if `x.dtype == dtype`, since 16-bit floats are held in float32."""
    _check_dtype(dtype)
    return Value(convert_dtype(x.node, dtype), x.dims, dtype)


def match_result_dtype(function: Callable[..., Any], result: Value, *args: Any, **kwargs: Any) -> Value:
    """Convert `result`, computed by the decomposition of `function`, to the dtype that `function` returns."""
    if function.__name__ in ("layer_norm", "rms_norm"):
        args = args[0], [2] * len(args[1]), *args[2:]
    dtype = infer_dtype(function, args, kwargs, size=2)
    return Value(convert_dtype(result.node, get_compute_dtype(dtype)), result.dims, dtype)


def mark_nan_sharing(x: Tensor) -> Tensor:
    """Mark the operand of `max()` or `min()`, whose NaNs share the gradient. In `amax` a NaN makes the gradient NaN."""
    return x.clone()


def build_reduction(name: str, x: Value, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Value:
    """Reduce `x` over `dim`. `name` is "sum", "mean", "amax", "amin", "max", "min" or "amax_allow_empty"."""
    if name in ("max", "min"):
        return build_reduction(f"a{name}", Value(make_call(mark_nan_sharing, x.node), x.dims, x.dtype))
    name, may_be_empty = ("amax", True) if name == "amax_allow_empty" else (name, False)
    reduced_dims = [dim] if isinstance(dim, int) else list(dim or range(len(x.dims)))
    options = {"dim": reduced_dims, "keepdim": keepdim} | ({"dtype": dtype} if dtype else {})
    result_dtype = infer_dtype(getattr(torch, name), [x], options, size=2)
    reduced_dims = [wrap_dim(name, d, max(len(x.dims), 1)) for d in reduced_dims]
    axes = [axis for d, axis in enumerate(x.dims) if axis and d in reduced_dims]
    accumulator_dtype = get_compute_dtype(result_dtype) if result_dtype.is_floating_point else torch.int64
    body = convert_dtype(cast_value(x, result_dtype).node, accumulator_dtype)
    if name in ("amax", "amin"):
        checked_axes = [] if may_be_empty else axes
        if any(not axis.detail.limit for axis in checked_axes):
            raise IndexError(f"{name}: a dimension to reduce has size 0")
        node = ir.make_reduce(name[1:], body, axes)
        for axis in (axis for axis in checked_axes if axis.args):
            length = axis.args[0]
            is_empty = make_primitive("eq", length, ir.make_size(0))
            checked_length = ir.make_check(length, is_empty, f"{name} of {{}} values", length, length)
            is_valid = ir.make_cast(checked_length, torch.bool)
            node = make_call(torch.where, is_valid, node, ir.make_constant(0, node.dtype or result_dtype))
    else:
        node = ir.make_reduce("sum", body, axes)
        for axis in axes if name == "mean" else ():
            node = make_call(torch.div, node, convert_dtype(ir.get_axis_length(axis), get_compute_dtype(result_dtype)))
    dims = tuple(
        None if d in reduced_dims else axis for d, axis in enumerate(x.dims) if keepdim or d not in reduced_dims
    )
    return Value(convert_dtype(node, get_compute_dtype(result_dtype)), dims, result_dtype)


def build_matvec(function: Callable[..., Any], a: Value, b: Value) -> Value:
    """Return `function(a, b)` for `torch.matmul`, `mv` or `dot`, where at least one operand is a vector."""
    if len(a.dims) > 1 and len(b.dims) > 1:
        raise_unsupported("a matmul of two matrices", "Compute it with PyTorch and pass the result in.")
    dtype, dim = infer_dtype(function, [a, b], {}, size=2), -2 if len(b.dims) > 1 else -1
    if (a.dims[-1] is None) != (b.dims[dim] is None):
        raise RuntimeError(f"shapes {a.get_shape()} and {b.get_shape()} cannot be multiplied")
    a = Value(a.node, (*a.dims, None), a.dtype) if dim == -2 else a
    dims = broadcast_dims([a, b])
    products = Value(make_call(torch.mul, *(cast_value(x, dtype).get_node_at(dims) for x in (a, b))), dims, dtype)
    return build_reduction("sum", products, dim, dtype=dtype)


def as_scalar(x: Any) -> Value:
    if (value := as_value(x)).dims:
        raise TypeError(f"expected a single number, got a tensor of shape {value.get_shape()}")
    return value


def fill_dims(dims: Dims, fill: Any, dtype: torch.dtype | None) -> Value:
    """Return a tensor over `dims` with the elements of `fill`. `dtype` defaults as in `torch.full`."""
    fill = as_value(fill)
    default_dtype = torch.get_default_dtype() if fill.is_weak and fill.dtype.is_floating_point else fill.dtype
    return Value(cast_value(fill, dtype or default_dtype).node, dims, dtype or default_dtype)


def get_static_length(start: Any, stop: Any, step: float) -> int | None:
    """Return the length of the range from `start` to `stop` if it is the same for every item, and otherwise None."""
    is_affine = isinstance(start, Value) and isinstance(stop, Value) and start.affine and stop.affine
    if is_affine and start.affine.step == stop.affine.step:
        start, stop = start.affine.start, stop.affine.start
    return None if isinstance(start, Value) or isinstance(stop, Value) else math.ceil((stop - start) / step)


def _compute_arange_element(k: Tensor, start: Tensor, step: Tensor) -> Tensor:
    return start + k * step


def _compute_arange_length(start: Tensor, stop: Tensor, step: Tensor) -> Tensor:
    return ((stop - start) / step).ceil().clamp(min=0).long()


def arange(start: Any, end: Any = None, step: Any = 1, *, dtype: Any = None) -> Value:
    start, end = (0, start) if end is None else (start, end)
    if isinstance(step, Value):
        raise_unsupported("an arange whose step is computed", "Write start + step * torch.arange(count).")
    operands, count = [as_scalar(x) for x in (start, end, step)], get_static_length(start, end, step) if step else -1
    if count is not None and count < 0:
        raise RuntimeError(f"arange: step {step} is zero or has the wrong sign for start and end")
    compute_dtype = torch.float64 if any(x.dtype.is_floating_point for x in operands) else torch.int64
    if count is None:
        length = ir.make_cast(
            make_call(_compute_arange_length, *(convert_dtype(x.node, torch.float64) for x in operands)), None
        )
        dims: Dims = (ir.make_axis(0, UNBOUNDED_LIMIT, 256, length),)
    else:
        dims = make_dims([count])
    node = make_call(
        _compute_arange_element,
        *(convert_dtype(x, compute_dtype) for x in (*get_indices(dims), operands[0].node, operands[2].node)),
    )
    return fill_dims(dims, Value(node.detail.inline_formula(node.args), (), compute_dtype, is_weak=True), dtype)


def _compute_linspace_element(k: Tensor, start: Tensor, end: Tensor, last: Tensor) -> Tensor:
    step = (end - start) / last
    return torch.where(last == 0, start, torch.where(2 * k < last, start + k * step, end - (last - k) * step))


def linspace(start: Any, end: Any, steps: int, *, dtype: Any = None) -> Value:
    if not isinstance(steps, int):
        raise_unsupported("a linspace whose number of steps is computed", "Scale torch.arange(steps) instead.")
    dims, operands = make_dims([steps]), [as_scalar(x).node for x in (start, end, steps - 1)]
    node = make_call(
        _compute_linspace_element, *(convert_dtype(x, torch.float64) for x in (*get_indices(dims), *operands))
    )
    return fill_dims(dims, Value(node, (), torch.float64, is_weak=True), dtype)
