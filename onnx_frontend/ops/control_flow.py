"""If, Loop and Scan. Reading a condition or a trip count that depends on device data synchronizes with the device."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from torch import Tensor

from minigrad.onnx_frontend.host import Context, Host
from minigrad.onnx_frontend.ops.axes import wrap_axis
from minigrad.onnx_frontend.registry import HostValueCounts, Ints, Number, Subgraph, op


@op("If", outputs=None)
def if_(cond: Number, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Any, ...]:
    return then_branch.run() if cond else else_branch.run()


@op("Loop", outputs=None)
def loop(
    trip_count: Number | None = None,
    cond: Number | None = None,
    *carried: Tensor,
    body: Annotated[Subgraph, HostValueCounts(input_count=2, output_count=1)],
    ctx: Context,
) -> tuple[Tensor, ...]:
    if trip_count is None and cond is None:
        raise ValueError("with neither a trip count nor a condition, the loop would never end")
    iteration_outputs = []
    iteration, keep_going = 0, cond is None or bool(cond)
    # Without a `cond` input this is a counted loop, which ignores the condition that `body` returns.
    while (cond is None or keep_going) and (trip_count is None or iteration < trip_count):
        next_condition, *results = body.run(
            Host((iteration,), (), torch.int64), Host((keep_going,), (), torch.bool), *carried
        )
        iteration_outputs.append(results[len(carried) :])
        iteration, keep_going, carried = iteration + 1, bool(next_condition.item()), tuple(results[: len(carried)])
    return (*carried, *_stack_scan_outputs(iteration_outputs, body, 1 + len(carried), ctx))


@op("Scan", since=9, outputs=None)
def scan(
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
    ctx: Context,
) -> tuple[Tensor, ...]:
    state, scan_inputs = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    sequences = [
        x.unbind(wrap_axis(axis, x.ndim))[:: -1 if reverse else 1]
        for x, axis, reverse in _zip_scan_attributes(scan_inputs, scan_input_axes, scan_input_directions)
    ]
    if any(len(sequence) != len(sequences[0]) for sequence in sequences):
        raise ValueError(f"the scanned inputs differ in length: {[len(sequence) for sequence in sequences]}")
    iteration_outputs = []
    for elements in zip(*sequences, strict=True):
        results = body.run(*state, *elements)
        iteration_outputs.append(results[len(state) :])
        state = results[: len(state)]
    scan_outputs = _zip_scan_attributes(
        _stack_scan_outputs(iteration_outputs, body, len(state), ctx), scan_output_axes, scan_output_directions
    )
    return (*state, *[(x.flip(0) if reverse else x).movedim(0, axis) for x, axis, reverse in scan_outputs])


@op("Scan", since=8, outputs=None)
def scan_batches(
    lengths: Ints | None = None,
    *inputs: Tensor,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
    ctx: Context,
) -> list[Tensor]:
    """In opset 8, axis 0 of every tensor is the batch axis. Outputs of shorter sequences are padded with zeros."""
    state_count, (batch_size, max_length) = len(inputs) - num_scan_inputs, inputs[-1].shape[:2]
    if lengths is not None and (len(lengths) != batch_size or not all(0 <= length <= max_length for length in lengths)):
        raise ValueError(f"expected {batch_size} sequence lengths of at most {max_length}, got {list(lengths)}")
    batch_outputs = []
    for batch_index, length in enumerate(lengths or [max_length] * batch_size):
        sample_inputs = [
            x[batch_index] if index < state_count else x[batch_index, :length] for index, x in enumerate(inputs)
        ]
        results = scan(
            *sample_inputs, body=body, num_scan_inputs=num_scan_inputs, scan_input_directions=directions, ctx=ctx
        )
        padded = [torch.cat([x, x.new_zeros(max_length - length, *x.shape[1:])]) for x in results[state_count:]]
        batch_outputs.append([*results[:state_count], *padded])
    return _stack_scan_outputs(batch_outputs, body, 0, ctx)


def _zip_scan_attributes(
    tensors: Sequence[Tensor], axes: Sequence[int] | None, directions: Sequence[int] | None
) -> list[tuple[Tensor, int, int]]:
    zeros = [0] * len(tensors)
    if not len(tensors) == len(axes or zeros) == len(directions or zeros):
        raise ValueError(f"expected an axis and a direction for each of {len(tensors)} tensors")
    return list(zip(tensors, axes or zeros, directions or zeros, strict=True))


def _stack_scan_outputs(
    iteration_outputs: Sequence[Sequence[Tensor]], body: Subgraph, first_output: int, ctx: Context
) -> list[Tensor]:
    """Stack each scan output over the iterations. `first_output` is the index in `body` of the first scan output."""
    if iteration_outputs:
        return [torch.stack(values) for values in zip(*iteration_outputs, strict=True)]
    return [_create_empty_scan_output(dtype, shape, ctx) for dtype, shape in body.output_types[first_output:]]


def _create_empty_scan_output(dtype: torch.dtype | None, shape: tuple[int, ...], ctx: Context) -> Tensor:
    if dtype is None:
        raise ValueError("the loop ran 0 iterations, and its body does not declare the type of a scan output")
    return ctx.full((0, *shape), 0, dtype)


def run_function_body(*, body: Subgraph) -> tuple[Any, ...]:
    """Run an op that has no lowering as its ONNX function body, which reads the op's inputs from the outer scope."""
    return body.run()
