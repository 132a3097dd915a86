"""The template of every generated kernel: a body of statements, executed for each block of rows.

For an elementwise op, a row is one element, in the memory order of the output, and the statements come from a
`Formula`. For a fused function they come from `emitter.py`, and a row may have further axes.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple

import triton
import triton.language as tl

from minigrad.kernels.runtime import device_math, iteration
from minigrad.kernels.runtime.launch import define_kernel

DEFAULT_PROLOGUE = "sync_dependent_launch(DEPENDENT_LAUNCH)"


@triton.jit
def store_flag(plane_ptr: tl.tensor, block_start: tl.tensor, flag: tl.tensor, BLOCK_SIZE: tl.constexpr) -> None:
    """Store a block of booleans in a bit plane, eight per byte, least significant bit first."""
    bits = tl.reshape(tl.broadcast_to(flag, (BLOCK_SIZE,)).to(tl.int32), (BLOCK_SIZE // 8, 8))
    bits = bits << tl.arange(0, 8)[None, :]
    tl.store(plane_ptr + block_start // 8 + tl.arange(0, BLOCK_SIZE // 8), tl.sum(bits, 1).to(tl.uint8))


@triton.jit
def load_flag(plane_ptr: tl.tensor, block_start: tl.tensor, BLOCK_SIZE: tl.constexpr) -> tl.tensor:
    """Load the block of booleans that `store_flag` stored."""
    packed = tl.load(plane_ptr + block_start // 8 + tl.arange(0, BLOCK_SIZE // 8)[:, None]).to(tl.int32)
    return tl.reshape((packed >> tl.arange(0, 8)[None, :]) & 1, (BLOCK_SIZE,)) != 0


@triton.jit
def store_segment_sums(
    sums_ptr: tl.tensor,
    value: tl.tensor,
    block_start: tl.tensor,
    row_count: tl.tensor,
    segment_length: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Store this block's partial sum of `value` for each segment of `segment_length` consecutive rows that it overlaps.

    `sums_ptr` has shape [segment count, partial_count], where `partial_count` is the most blocks that a segment can
    overlap. The last partial sum of a segment that overlaps one block fewer is 0.
    """
    row_index, segment = block_start + tl.arange(0, BLOCK_SIZE), block_start // segment_length
    partial_count = tl.cdiv(segment_length - 1, BLOCK_SIZE) + 1
    while segment * segment_length < tl.minimum(block_start + BLOCK_SIZE, row_count):
        start, end = segment * segment_length, (segment + 1) * segment_length
        partial_index = block_start // BLOCK_SIZE - start // BLOCK_SIZE
        partial_ptr = sums_ptr + segment * partial_count + partial_index
        tl.store(partial_ptr, tl.sum(tl.where((row_index >= start) & (row_index < end), value, 0)))
        tl.store(partial_ptr + 1, 0, mask=(end <= block_start + BLOCK_SIZE) & (partial_index + 2 == partial_count))
        segment += 1


def format_dtype(dtype: tl.dtype) -> str:
    """Return the source text of `dtype`, such as "tl.float32"."""
    return f"tl.{dtype.codegen_name()}"


def indent_statements(statements: Sequence[str]) -> list[str]:
    """Return `statements`, indented by one level."""
    return ["    " + statement for statement in statements]


def format_unsqueeze(dim: int, rank: int) -> str:
    """Return the subscript, such as "[None, :]", that puts a 1-d tensor along dimension `dim` of a tile."""
    return "" if rank == 1 else f"[{', '.join(':' if d == dim else 'None' for d in range(rank))}]"


def generate_kernel(
    name: str,
    per_call_parameters: Sequence[str],
    prologue: Sequence[str],
    body: Sequence[str],
    epilogue: Sequence[str],
    rank: int = 1,
    device_modules: tuple[ModuleType, ...] = (),
) -> Any:
    """Return a kernel that executes `body` for each block of `BLOCK_SIZE` of its `row_count` rows.

    The grid is 1-d. Without an epilogue, program `p` processes block `p`. With one, each program processes
    `blocks_per_program` blocks that are `block_stride` blocks apart, so that it can accumulate over them.

    All statements may read `program`, `row_layout` (a `StridedLayout` over the rows) and `sizes` (a tuple of further
    arguments), and call the device functions of this module, `device_math` and `iteration`.

    Args:
        name: the kernel's name.
        per_call_parameters: the names of its pointers and scalars, as `Launch` requires them.
        prologue: statements that run first. They may reassign `program`, and must synchronize a dependent launch before
            any memory access, as `DEFAULT_PROLOGUE` does.
        body: statements that may also read `block_start`, and the tiles `row_index` and `row_mask`.
        epilogue: statements that run after the program's last block.
        rank: the number of dimensions of a tile. Rows are along the first.
        device_modules: further modules whose device functions the statements call.
    """
    block = [f"row_index = block_start + tl.arange(0, BLOCK_SIZE){format_unsqueeze(0, rank)}"]
    masked_body = ["row_mask = row_index < row_count", *body]
    if rank == 1:  # Full blocks run unmasked, so their accesses vectorize with no divisibility hint on `row_count`.
        unmasked_body = ["row_mask = tl.full((BLOCK_SIZE,), 1, tl.int1)", *body]
        block += ["if block_start + BLOCK_SIZE <= row_count:", *indent_statements(unmasked_body)]
        block += ["elif block_start < row_count:", *indent_statements(masked_body)]
    else:
        block += masked_body
    if epilogue:
        first_block = "program // block_stride * block_stride * blocks_per_program + program % block_stride"
        loop_body = [f"block_start = ({first_block} + step * block_stride) * BLOCK_SIZE", *block, "step += 1"]
        block = ["step = 0", "while step < blocks_per_program:", *indent_statements(loop_body)]
    else:
        block = ["block_start = program * BLOCK_SIZE", *block]
    constexprs = [f"{name}: tl.constexpr" for name in ("OFFSET_DTYPE", "BLOCK_SIZE", "DEPENDENT_LAUNCH")]
    parameters = [*per_call_parameters, "row_count, block_stride, blocks_per_program, row_layout, sizes", *constexprs]
    statements = indent_statements(["program = tl.program_id(0).to(OFFSET_DTYPE)", *prologue, *block, *epilogue])
    source = "\n".join([f"def {name}({', '.join(parameters)}):", *statements, ""])
    return _define_cached_kernel(name, source, device_modules)


@cache
def _define_cached_kernel(name: str, source: str, device_modules: tuple[ModuleType, ...]) -> Any:
    global_names = {"store_flag": store_flag, "load_flag": load_flag, "store_segment_sums": store_segment_sums}
    for module in (device_math, iteration, *device_modules):
        global_names |= {key: value for key, value in vars(module).items() if not key.startswith("_")}
    return define_kernel(name, source, **global_names)


class Input(NamedTuple):
    """An operand of a formula kernel: a strided tensor or a Python number."""

    name: str
    dtype: tl.dtype  # the promoted dtype, to which it is rounded first
    compute_dtype: tl.dtype
    is_number: bool = False


class Output(NamedTuple):
    """A contiguous output of a formula kernel. By default it holds the value of `expression` for each row.

    Attributes:
        accumulator_dtype: if set, the output has shape [program count, BLOCK_SIZE] and holds the sum of each program's
            blocks.
        is_segmented: if set, the output holds what `store_segment_sums` stores.
    """

    name: str
    expression: str
    accumulator_dtype: tl.dtype | None = None
    is_segmented: bool = False


@cache
def generate_formula_kernel(
    name: str,
    inputs: tuple[Input, ...],
    loaded_flags: tuple[str, ...],
    statements: tuple[str, ...],
    stored_flags: tuple[str, ...],
    outputs: tuple[Output, ...],
) -> Any:
    """Return a kernel that loads `inputs` and `loaded_flags`, runs `statements`, and stores the flags and `outputs`.

    Its per-call arguments are the input tensors, the outputs, the flags (one bit plane each) and the input numbers.
    `sizes` holds the number of bytes in a bit plane, then the segment length of each output with `is_segmented`.
    """
    tensors = [x for x in inputs if not x.is_number]
    numbers = [x for x in inputs if x.is_number]

    def assign_input(x: Input, value: str) -> str:
        return f"{x.name} = round_to_dtype({value}, {format_dtype(x.dtype)}).to({format_dtype(x.compute_dtype)})"

    prologue, body, epilogue = [DEFAULT_PROLOGUE], [], []
    for x in numbers:
        dtype = "tl.float64" if x.dtype.is_floating() else "tl.int64"
        prologue.append(assign_input(x, f"tl.full((BLOCK_SIZE,), {x.name}_value, {dtype})"))
    for i, x in enumerate(tensors):
        body.append(assign_input(x, f"tl.load({x.name}_ptr + compute_offset(row_index, row_layout, {i}), row_mask, 0)"))
    for i, flag in enumerate(loaded_flags):
        body.append(f"{flag} = load_flag(flags_ptr + sizes[0] * {i}, block_start, BLOCK_SIZE)")
    body += statements
    for i, flag in enumerate(stored_flags):
        body.append(f"store_flag(flags_ptr + sizes[0] * {i}, block_start, {flag}, BLOCK_SIZE)")
    size_indices = count(1)
    for y in outputs:
        pointer = f"{y.name}_ptr"
        if y.is_segmented:
            length = f"sizes[{next(size_indices)}]"
            body.append(f"store_segment_sums({pointer}, {y.expression}, block_start, row_count, {length}, BLOCK_SIZE)")
        elif y.accumulator_dtype is None:
            value = f"round_to_dtype({y.expression}, {pointer}.dtype.element_ty)"
            body.append(f"tl.store({pointer} + row_index, {value}, row_mask)")
        else:
            prologue.append(f"{y.name} = tl.full((BLOCK_SIZE,), 0, {format_dtype(y.accumulator_dtype)})")
            body.append(f"{y.name} += {y.expression}")
            epilogue.append(f"tl.store({pointer} + program * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE), {y.name})")
    body = [re.sub(r"\b(where|abs)\(", r"tl.\1(", statement) for statement in body]  # the functions of formulas

    parameters = [f"{x.name}_ptr" for x in tensors] + [f"{y.name}_ptr" for y in outputs]
    parameters += ["flags_ptr", *(f"{x.name}_value" for x in numbers)]
    return generate_kernel(name, parameters, prologue, body, epilogue)
