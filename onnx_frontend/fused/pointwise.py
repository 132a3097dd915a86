"""The lowering of a fusion group: its nodes' own lowerings, traced into one kernel with the proxies of `mg.fuse`."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from minigrad.core.router import KERNEL_ROUTES, Route, select_route
from minigrad.fusion import dispatch, programs
from minigrad.fusion.api import trace_program
from minigrad.fusion.errors import FusionError
from minigrad.fusion.proxy import get_dtype_settings
from minigrad.kernels.codegen.formulas import SCALAR_BOUNDS_ARE_STRICT
from minigrad.onnx_frontend.host import Context
from minigrad.onnx_frontend.ops.activations import apply_pytorch_gelu
from minigrad.onnx_frontend.ops.elementwise import ELEMENTWISE_OPS
from minigrad.onnx_frontend.ops.normalization import apply_batch_norm

# The op types that can join a fusion group.
POINTWISE_OPS = {*ELEMENTWISE_OPS, "BatchNormalization", "Cast", "Celu", "Clip", "Elu", "Gelu", "HardSigmoid"}
POINTWISE_OPS |= {"HardSwish", "LeakyRelu", "Mish", "PRelu", "Pow", "Selu", "Softplus", "Softsign", "Swish"}
POINTWISE_OPS |= {"ThresholdedRelu", "Where"}
REDUCTION_OPS = {"GlobalAveragePool", "LayerNorm", "LayerNormalization", "RMSNorm", "RMSNormalization", "Softmax"}
REDUCTION_OPS |= {"ReduceL2", "ReduceMean", "ReduceSum", "ReduceSumSquare"}
MAX_CACHED_PLANS = 256  # per fused op


def _trace_batch_norm(*operands: Tensor, epsilon: float = 1e-5, **unused_attributes: Any) -> Tensor:
    return apply_batch_norm(*operands, epsilon)  # type: ignore[call-arg,arg-type]


def _trace_clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Trace Clip with the derivative of number bounds, which is correct only if no bound requires a gradient."""
    bounds = [bound for bound in (min, max) if bound is not None]
    if not bounds:
        return x
    op_name = "clamp_max" if min is None else "clamp_min" if max is None else "clamp"
    return x.trace.apply_operation(dispatch.get_formula_operation(op_name, True), [x, *bounds], {})


# Replacements for the lowerings that call functions which cannot be traced.
TRACEABLE_LOWERINGS: dict[str, Callable[..., Tensor]] = {
    "BatchNormalization": _trace_batch_norm,
    "Clip": _trace_clip,
    "Gather": lambda table, indices, axis=0: table[indices],
    "Gelu": apply_pytorch_gelu,
}


class PlanCache(dict[Any, Any]):
    """Plans by signature. A signature that the kernels do not support maps to False, so `get` gives None on a miss."""

    def store_plan(self, signature: Any, plan: Any) -> None:
        if len(self) >= MAX_CACHED_PLANS:
            self.clear()
        self[signature] = plan or False


class FusedNode(NamedTuple):
    """One node of a fusion group."""

    eager_function: Callable[..., Any]
    traceable_function: Callable[..., Any]
    input_indices: tuple[int | None, ...]  # into the group's values; None for an omitted input
    attributes: tuple[tuple[str, Any], ...]
    takes_context: bool


def _find_clip_bound_arguments(nodes: Sequence[FusedNode], argument_count: int) -> set[int]:
    """Return the indices of the group's arguments from which the bounds of a Clip are computed."""
    indices: set[int | None] = set()
    for result_index, node in reversed(list(enumerate(nodes, argument_count))):
        if result_index in indices:
            indices.update(node.input_indices)
        elif node.traceable_function is _trace_clip and SCALAR_BOUNDS_ARE_STRICT:
            indices.update(node.input_indices[1:])
    return {index for index in indices if index is not None and index < argument_count}


class FusionGroup:
    """Nodes that run as one kernel if they can be traced, and otherwise one by one.

    Args:
        nodes: in topological order. The group's values are its arguments, followed by the result of each node.
        output_indices: the values that the group returns.
    """

    def __init__(self, nodes: Sequence[FusedNode], output_indices: Sequence[int]) -> None:
        self._output_indices = output_indices
        last_uses = {index: step for step, node in enumerate(nodes) for index in node.input_indices}
        self._steps = []
        for step, node in enumerate(nodes):
            dead_indices = [index for index, last in last_uses.items() if last == step and index not in output_indices]
            self._steps.append((node, dict(node.attributes), [index for index in dead_indices if index is not None]))
        self._plans = PlanCache()

    def evaluate_nodes(self, ctx: Context, is_tracing: bool, *args: Any) -> list[Tensor]:
        """Call each node's lowering, and release each value after its last use."""
        values = list(args)
        for node, attributes, dead_indices in self._steps:
            attributes = {**attributes, "ctx": ctx} if node.takes_context else attributes
            function = node.traceable_function if is_tracing else node.eager_function
            result = function(*[None if index is None else values[index] for index in node.input_indices], **attributes)
            values.append(result[0] if type(result) is list else result)
            for index in dead_indices:
                values[index] = None
        return [values[index] for index in self._output_indices]

    def __call__(self, ctx: Context, args: Sequence[Any]) -> Sequence[Tensor]:
        if len(self._steps) > 1 and (route := select_route(args)) in KERNEL_ROUTES:
            tensors = [x for x in args if isinstance(x, Tensor)]
            signature = [(x.shape, x.dtype) if isinstance(x, Tensor) else (type(x), x) for x in args]
            key = get_dtype_settings(), *ctx.floats.values(), *signature
            plan = self._plans.get(key)
            if plan is None:
                plan = self._build_plan(ctx, args)
                self._plans.store_plan(key, plan)
            if plan:
                program, numbers, bound_indices = plan
                if route is Route.KERNELS:
                    return programs.launch_program((program, numbers, ctx.device), tensors)
                if not (bound_indices and any([args[index].requires_grad for index in bound_indices])):
                    return programs.apply_program((program, numbers, ctx.device), *tensors)
        # A Cast may return its input, and an output must not alias a weight.
        return [y.clone() if id(y) in map(id, args) else y for y in self.evaluate_nodes(ctx, False, *args)]

    def _build_plan(self, ctx: Context, args: Sequence[Any]) -> tuple[programs.Program, list[float], list[int]] | None:
        """Return the traced program, its numbers, and the indices of the tensors that determine a Clip's bounds.

        Returns None if the kernel generator lacks an op for these dtypes.
        """
        indices = _find_clip_bound_arguments([node for node, *_ in self._steps], len(args))
        bound_indices = [index for index in indices if isinstance(args[index], Tensor)]
        try:
            return *trace_program(partial(self.evaluate_nodes, ctx, True), args), bound_indices
        except FusionError:
            return None


# Identical layers share one object, so they are traced once.
get_fusion_group = lru_cache(maxsize=1024)(FusionGroup)


def run_fusion_group(*args: Any, group: FusionGroup, ctx: Context) -> Sequence[Tensor]:
    return group(ctx, args)
