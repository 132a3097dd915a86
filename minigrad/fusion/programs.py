"""A traced function as a program, its gradient as another program, and the autograd Functions that run them.

A gradient program can be differentiated in turn, which gives gradients of any order.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled

from minigrad.core.lazy import LazyModule
from minigrad.core.private import get_fast_apply, has_storage
from minigrad.core.router import Route
from minigrad.fusion.interpreter import LoopRequired, interpret_program
from minigrad.fusion.scalar_ops import inline_calls, make_call
from minigrad.fusion.values import mark_nan_sharing
from minigrad.kernels.codegen import ir
from minigrad.kernels.codegen.ir import Node, Result, Write

if TYPE_CHECKING:
    from minigrad.kernels.codegen.executor import ExecutionPlan

ShapeAndDtype = tuple[tuple[int, ...], torch.dtype]
OptionalTensors = tuple[Tensor | None, ...]

executor = LazyModule("minigrad.kernels.codegen.executor")


def _split_among_ties(is_extremum: Tensor, grad: Tensor, tie_count: Tensor) -> Tensor:
    return grad / tie_count * is_extremum


def _compute_vjp(node: Node, operand_index: int, grad: Node) -> Node | None:
    """Return the gradient of one operand of a "call" or "reduce" `node`, not yet summed over broadcast axes."""
    if node.op == "call":
        derivative = node.detail.get_derivative(operand_index)
        return derivative.formula and derivative(*node.args, grad)
    if node.detail[0] == "sum":
        return grad
    assert node.dtype
    body = node.args[0]
    is_extremum = ir.make_primitive("eq", body, node)
    if body.op == "call" and body.detail.function is mark_nan_sharing:
        is_extremum = ir.make_primitive("bitwise_or", is_extremum, ir.make_primitive("ne", body, body))
    is_extremum = ir.make_cast(is_extremum, node.dtype)
    return make_call(_split_among_ties, is_extremum, grad, ir.make_reduce("sum", is_extremum, node.args[1:]))


def _get_root_nodes(results: Sequence[Result]) -> list[Node]:
    return [node for result in results for write in result.writes for node in (*write.indices, write.value)]


class Program:
    """The graph of a traced function, for fixed input shapes and dtypes. It implements `executor.FusedProgram`.

    Args:
        op: "fuse" or "sapply", for kernel names and error messages.
        inputs: The shape and dtype of each input tensor. The `detail` of a "load" node is an index into these.
        results: The output tensors.
        checks: Whether "check" nodes report errors. A gradient does not repeat the checks of its forward program.
    """

    def __init__(
        self, op: str, inputs: Sequence[ShapeAndDtype], results: Sequence[Result], checks: bool = True
    ) -> None:
        self.op, self.inputs, self.results, self.checks = op, tuple(inputs), tuple(results), checks
        self._gradients: dict[Any, Gradient] = {}

    @cached_property
    def inlined(self) -> tuple[Result, ...]:
        """`results`, with each "call" node replaced by primitives."""
        nodes = iter(inline_calls(_get_root_nodes(self.results)))

        def replace_nodes(write: Write) -> Write:
            return Write(tuple(next(nodes) for _ in write.indices), next(nodes))

        return tuple(result._replace(writes=tuple(map(replace_nodes, result.writes))) for result in self.results)

    def _traverse_nodes(self) -> Iterator[Node]:
        return ir.traverse_postorder(_get_root_nodes(self.inlined))

    def find_loaded_inputs(self) -> set[int]:
        return {node.detail for node in self._traverse_nodes() if node.op == "load"}

    @cached_property
    def differs_from_loop(self) -> bool:
        """Whether it has a 16-bit float, which the loop rounds after each op, or `int ** int`, which may be a float."""
        dtypes = {x[1] for x in (*self.inputs, *self.results)}
        return bool(dtypes & {torch.float16, torch.bfloat16}) or any(
            node.op in ("to_float16", "to_bfloat16") or (node.op == "pow" and node.dtype == torch.int64)
            for node in self._traverse_nodes()
        )

    def get_gradient(self, needs_input_grad: tuple[bool, ...], has_grad: tuple[bool, ...] | None = None) -> "Gradient":
        """Return the cached `Gradient`. By default every result has an upstream gradient."""
        gradient = self._gradients.get((needs_input_grad, has_grad))
        if gradient is None:
            gradient = Gradient(self, needs_input_grad, has_grad or (True,) * len(self.results))
            self._gradients[needs_input_grad, has_grad] = gradient
        return gradient


def find_active_nodes(nodes: Sequence[Node], needs_input_grad: Sequence[bool]) -> set[Node]:
    """Return those of `nodes`, which are in postorder, that depend differentiably on an input that needs a gradient."""
    active = set()
    for node in nodes:
        if node.op == "load" and needs_input_grad[node.detail]:
            active.add(node)
        elif node.op in ("call", "reduce") and node.dtype and node.dtype.is_floating_point:
            active_operands = [k for k, arg in enumerate(node.args) if arg in active]
            if any(node.op == "reduce" or node.detail.get_derivative(k).formula for k in active_operands):
                active.add(node)
    return active


class Gradient:
    """Reverse-mode differentiation of a program.

    Args:
        forward: The program to differentiate.
        needs_input_grad: For each input of `forward`, whether to compute its gradient.
        has_grad: For each result of `forward`, whether it has an upstream gradient.

    Attributes:
        program: Computes the gradients. It takes the inputs of `forward`, then an upstream gradient for each result.
        result_indices: For each argument of `KernelProgram.forward`, the index of its gradient in the results, or -1.
        saves_input: For each input of `forward`, whether `program` loads it.
        non_differentiable: The indices of the results of `forward` that do not require a gradient.
    """

    def __init__(self, forward: Program, needs_input_grad: Sequence[bool], has_grad: Sequence[bool]) -> None:
        nodes = list(ir.traverse_postorder(write.value for result in forward.results for write in result.writes))
        active, input_count = find_active_nodes(nodes, needs_input_grad), len(forward.inputs)
        self.non_differentiable = [
            k for k, result in enumerate(forward.results) if not any(write.value in active for write in result.writes)
        ]

        grad_terms: dict[Node, list[Node]] = {}

        def add_grad_term(node: Node, term: Node | None, consumer_axes: frozenset[Node]) -> None:
            if term:
                grad_terms.setdefault(node, []).append(ir.make_reduce("sum", term, consumer_axes - node.axes))

        for k, result in enumerate(forward.results):
            for indices, value in result.writes if has_grad[k] else ():
                if value in active:
                    add_grad_term(value, ir.make_load(input_count + k, indices, result.dtype), ir.collect_axes(indices))
        writes: dict[int, list[Write]] = {}  # by input index
        for node in reversed(nodes):
            if node in grad_terms:
                grad = reduce(lambda a, b: make_call(torch.add, a, b), grad_terms[node])
                if node.op == "load":
                    writes.setdefault(node.detail, []).append(Write(node.args, grad))
                for k, arg in enumerate(node.args):
                    if arg in active:
                        add_grad_term(arg, _compute_vjp(node, k, grad), ir.collect_axes(node.args))

        input_indices = sorted(writes)
        self.result_indices = [input_indices.index(k) if k in writes else -1 for k in range(-1, input_count)]
        results = [Result(*forward.inputs[k], tuple(writes[k])) for k in input_indices]
        inputs = [*forward.inputs, *((result.shape, result.dtype) for result in forward.results)]
        self.program = Program(forward.op, inputs, results, checks=False)
        loaded_inputs = self.program.find_loaded_inputs()
        self.saves_input = [k in loaded_inputs for k in range(input_count)]

    def predict_execution_plan(
        self, inputs: Sequence[Tensor | None], forward_plan: "ExecutionPlan", device: torch.device
    ) -> "ExecutionPlan":
        """Return the plan of `program` for upstream gradients that have the strides of the forward results."""
        shapes = [shape for shape, _ in self.program.inputs[len(inputs) :]]
        grads = [torch.empty_strided(*x, device="meta") for x in zip(shapes, forward_plan.result_strides, strict=True)]
        return executor.get_execution_plan(self.program, [*inputs, *grads], device)


# A program, the Python numbers that its "number" nodes read, and the device of its results. It is created on every
# call, where a plain tuple is faster than a NamedTuple.
ProgramCall = tuple[Program, Sequence[float], torch.device]


def run_program(
    route: Route, call: ProgramCall, tensors: Sequence[Tensor | None], max_element_count: float = math.inf
) -> Sequence[Tensor]:
    """Compute the results of `call` on `tensors`, with the implementation for a kernel or CPU `route`.

    Raises:
        LoopRequired: On a CPU route, if the results could differ from those of the loop of `sapply`, or a node has more
            than `max_element_count` elements.
    """
    program, numbers, device = call
    if route is Route.KERNELS:  # `launch_program`, inlined to save host time
        return executor.get_execution_plan(program, tensors, device)(tensors, numbers)
    if route is Route.KERNELS_WITH_GRAD:
        return apply_program(call, *tensors)
    if program.differs_from_loop:
        raise LoopRequired
    if route is Route.CPU:
        return interpret_program(call, tensors, max_element_count)
    return apply_interpreted_program(call, max_element_count, *tensors)


def launch_program(call: ProgramCall, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Launch the kernels of `call` on `tensors`, without autograd. An input that is not loaded may be None."""
    program, numbers, device = call
    return executor.get_execution_plan(program, tensors, device)(tensors, numbers)


class KernelProgram(torch.autograd.Function):
    """Runs a program and its gradient on the kernels. Only inputs are saved; backward recomputes the rest."""

    @staticmethod
    def forward(ctx: Any, call: ProgramCall, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        program, numbers, device = call
        plan = executor.get_execution_plan(program, tensors, device)
        gradient = program.get_gradient(ctx.needs_input_grad[1:])
        saved = [x if is_saved else None for x, is_saved in zip(tensors, gradient.saves_input, strict=True)]
        if plan.needs_compilation:  # compile the forward and backward kernels in parallel
            plan.compile_kernels(gradient.predict_execution_plan(saved, plan, device))
        results, ctx.call_and_gradient = plan(tensors, numbers), (call, gradient)
        ctx.save_for_backward(*saved)
        if len(results) > 1:
            ctx.set_materialize_grads(False)
        if gradient.non_differentiable:
            ctx.mark_non_differentiable(*[results[k] for k in gradient.non_differentiable])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> OptionalTensors:
        (program, numbers, device), gradient = ctx.call_and_gradient
        for grad in grads:
            if grad is None or not has_storage(grad) or grad.is_neg():
                gradient = program.get_gradient(ctx.needs_input_grad[1:], tuple([g is not None for g in grads]))
                # `clone` materializes symbolic zeros and lazy negation. A gradient of `is_grads_batched` stays virtual.
                grads = tuple([g if g is None or (has_storage(g) and not g.is_neg()) else g.clone() for g in grads])
                if not all(g is None or has_storage(g) for g in grads):
                    return _interpret_backward(gradient, numbers, device, ctx.saved_tensors, grads)
                break
        call, tensors = (gradient.program, numbers, device), ctx.saved_tensors + grads
        results = [*(apply_program(call, *tensors) if is_grad_enabled() else launch_program(call, tensors)), None]
        return tuple([results[k] for k in gradient.result_indices])


def _interpret_backward(
    gradient: Gradient, numbers: Sequence[float], device: torch.device, saved: OptionalTensors, grads: OptionalTensors
) -> OptionalTensors:
    call, tensors = (gradient.program, numbers, device), saved + grads
    if is_grad_enabled() and all(g is None or has_storage(g) for g in grads):
        results = [*apply_interpreted_program(call, math.inf, *tensors), None]
    else:
        results = [*interpret_program(call, tensors), None]
    return tuple([results[k] for k in gradient.result_indices])


class InterpretedProgram(torch.autograd.Function):
    """`KernelProgram` on PyTorch ops.

    Autograd through the interpreter would propagate NaNs from the padding, and would sum in a nondeterministic order.
    """

    @staticmethod
    def forward(ctx: Any, call: ProgramCall, max_element_count: float, *tensors: Tensor | None) -> tuple[Tensor, ...]:
        results = interpret_program(call, tensors, max_element_count)
        gradient, ctx.call = call[0].get_gradient(ctx.needs_input_grad[2:]), call
        saved = [x if is_saved else None for x, is_saved in zip(tensors, gradient.saves_input, strict=True)]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[results[k] for k in gradient.non_differentiable])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> OptionalTensors:
        program, numbers, device = ctx.call
        gradient = program.get_gradient(ctx.needs_input_grad[2:], tuple([g is not None for g in grads]))
        return None, *_interpret_backward(gradient, numbers, device, ctx.saved_tensors, grads)


apply_program = get_fast_apply(KernelProgram)
apply_interpreted_program = get_fast_apply(InterpretedProgram)
