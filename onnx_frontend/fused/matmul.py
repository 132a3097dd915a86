"""The lowering of a matmul, convolution or max pooling together with its bias and epilogue."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from torch import Tensor

from minigrad.onnx_frontend.fused.pointwise import FusionGroup, PlanCache
from minigrad.onnx_frontend.host import Context
from minigrad.ops.matmul import Linear, MatmulOp, build_matmul_plan, launch_matmul, supports_matmul_kernel


class MatmulSpec:
    """What a `MatmulWithEpilogue` node computes, with its cached plans.

    Args:
        op: the matmul, convolution or pooling.
        epilogue: None, or a group whose first argument is the result of `op`.
        problem_count: the number of weights that `op` is applied to. More than 1 needs a `Linear` and no epilogue.
    """

    def __init__(self, op: MatmulOp, epilogue: FusionGroup | None, problem_count: int) -> None:
        self.op, self.epilogue, self.problem_count = op, epilogue, problem_count
        self.plans = PlanCache()


# Identical layers share one object, so their epilogue is traced once.
get_matmul_spec = lru_cache(maxsize=1024)(MatmulSpec)


def fused_matmul(*args: Any, spec: MatmulSpec, ctx: Context) -> Sequence[Tensor]:
    """Run `matmul_kernel` if it applies, and otherwise PyTorch's op followed by the epilogue.

    Args:
        args: `x` and then, for each problem, the weight, the bias and the epilogue's arguments after its first.

    Returns:
        The outputs of each problem in turn.
    """
    op, epilogue, problem_count = spec.op, spec.epilogue, spec.problem_count
    x, arg_count = args[0], (len(args) - 1) // problem_count
    problems = [args[1:]] if problem_count == 1 else [args[k : k + arg_count] for k in range(1, len(args), arg_count)]
    if op.supports_dtype(x.dtype) and supports_matmul_kernel(args):
        signature = [(a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else (type(a), a) for a in args]
        plan = spec.plans.get(key := (ctx.device, *ctx.floats.values(), *signature))
        if plan is None:
            if signature[1:] == signature[1 : 1 + arg_count] * problem_count:
                plan = build_matmul_plan(op, x, problems, epilogue and partial(epilogue.evaluate_nodes, ctx, True))
            spec.plans.store_plan(key, plan)
        if plan:
            return launch_matmul(plan, x, problems)
    if problem_count > 1:
        assert isinstance(op, Linear)
        return op.compute_grouped_reference(x, problems)
    weight, bias, *epilogue_args = problems[0]
    y = op.compute_reference(x, weight, bias)
    return (y,) if epilogue is None else epilogue(ctx, (y, *epilogue_args))
